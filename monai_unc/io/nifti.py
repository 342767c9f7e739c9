"""Reading NIfTI-1, NIfTI-2 and their ``.hdr``/``.img`` pairs."""

import math
from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np

from monai_unc.errors import UncertaintyError, dimensions
from monai_unc.io.compressed import unpacked_size
from monai_unc.io.limits import check_voxels
from monai_unc.io.scan import Geometry, Scan, check_affine

_MM_PER_UNIT = {1: 1000.0, 3: 0.001}  # NIfTI's codes for metres and microns; the rest mean mm
_MOST_DEFLATE_RATIO = 1032
_GEOMETRY_FIELDS = (
    *("qform_code", "quatern_b", "quatern_c", "quatern_d", "qoffset_x", "qoffset_y", "qoffset_z"),
    *("sform_code", "srow_x", "srow_y", "srow_z"),
)


def geometry(path: Path) -> Geometry:
    return _geometry(_open(path))


def read(path: Path) -> Scan:
    image = _open(path)
    grid = _geometry(image)
    _check_complete(image)
    if image.get_data_dtype().kind not in "iuf":
        raise UncertaintyError(f"the voxels are {image.header.get_value_label('datatype')}, not real numbers.")
    if sum(size > 1 for size in image.shape[3:]) > 1:
        raise UncertaintyError(f"the image is {dimensions(image.shape)}, with more than one axis beyond space.")
    data = np.asarray(image.dataobj, dtype=np.float32).reshape(*grid.shape, -1)
    return Scan(np.moveaxis(data, -1, 0), grid)


def _open(path: Path) -> Any:
    image = nib.load(path, mmap=False)
    if not isinstance(image, nib.Nifti1Pair):
        raise UncertaintyError("the file is in the old Analyze format, which records no orientation.")
    if len(image.shape) < 2 or min(image.shape) < 1:
        raise UncertaintyError(f"the header claims {dimensions(image.shape)} voxels, which is not an image.")
    data_file = Path(image.file_map["image"].filename or path)
    capacity = data_file.stat().st_size * (_MOST_DEFLATE_RATIO if _is_gzip(data_file) else 2)
    if _expected_bytes(image) > capacity:
        raise UncertaintyError(
            f"the header claims {dimensions(image.shape)} voxels, far more than the file holds; "
            "it is truncated or damaged."
        )
    check_voxels(image.shape, "the image has")
    return image


def _is_gzip(path: Path) -> bool:
    return path.suffix.lower() == ".gz"


def _expected_bytes(image: Any) -> int:
    return image.dataobj.offset + math.prod(int(size) for size in image.shape) * image.get_data_dtype().itemsize


def _check_complete(image: Any) -> None:
    """nibabel allocates what the header claims before it finds out that the file is shorter."""
    path = Path(image.file_map["image"].filename)
    size = path.stat().st_size
    if _is_gzip(path):
        with path.open("rb") as stream:
            size = unpacked_size(stream)
    if size < _expected_bytes(image):
        raise UncertaintyError(
            f"the file is truncated: the header claims {dimensions(image.shape)} voxels, more than the file holds."
        )


def _geometry(image: Any) -> Geometry:
    source = image.header
    unit = int(source["xyzt_units"]) % 8
    mm = _MM_PER_UNIT.get(unit, 1.0)
    affine = _affine(source)
    affine[:3] *= mm
    lengths = nib.affines.voxel_sizes(affine)
    stated = source["pixdim"][1:4].astype(float) * mm
    spacing = np.where(np.isclose(stated, lengths, rtol=1e-5, atol=0), stated, lengths)

    header = nib.Nifti1Header() if max(image.shape) < 2**15 else nib.Nifti2Header()
    for name in _GEOMETRY_FIELDS:
        header[name] = source[name]
    header["pixdim"][:4] = source["pixdim"][:4]
    header["xyzt_units"] = unit
    shape = tuple(int(size) for size in (*image.shape, 1)[:3])
    return Geometry(shape, affine, tuple(spacing.tolist()), header, min(len(image.shape), 3))


def _affine(header: Any) -> np.ndarray:
    """The sform, else the qform. They may differ by a rigid motion, as after registration, and by nothing else."""
    qform, _ = header.get_qform(coded=True)
    sform, _ = header.get_sform(coded=True)
    if qform is None and sform is None:
        raise UncertaintyError("the header has no orientation: qform_code and sform_code are both 0.")
    affine = np.array(qform if sform is None else sform, dtype=float)
    check_affine(affine)
    if qform is not None and sform is not None:
        q_axes, s_axes = qform[:3, :3], sform[:3, :3]
        volume_ratio = np.linalg.det(s_axes) / np.linalg.det(q_axes)
        if volume_ratio < 0 or (np.sum(q_axes * s_axes, axis=0) < 0).sum() > 1:
            codes = ["".join(map(str, nib.aff2axcodes(form))) for form in (qform, sform)]
            raise UncertaintyError(
                f"the qform ({codes[0]}) and sform ({codes[1]}) disagree about left and right, or another direction."
            )
        # Under gantry tilt the qform holds either the step between slices or their distance.
        same_lengths = np.isclose(nib.affines.voxel_sizes(qform), nib.affines.voxel_sizes(sform), rtol=0.01)
        if not (same_lengths.all() or (same_lengths.sum() == 2 and np.isclose(volume_ratio, 1, rtol=0.01))):
            raise UncertaintyError("the qform and sform disagree about the voxel size.")
    return affine
