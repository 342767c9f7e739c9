"""Reading NIfTI-1, NIfTI-2 and their ``.hdr``/``.img`` pairs."""

from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np
from nibabel.affines import voxel_sizes

from monai_unc.errors import UncertaintyError
from monai_unc.io.binary import VoxelBlock, first_bytes, is_gzip, open_unpacked
from monai_unc.io.scan import Geometry, Scan, check_affine, spans_space

#: NIfTI's codes for metres and microns; the rest mean mm.
MM_PER_UNIT = {1: 1000.0, 3: 0.001}
_QUATERNION = ("quatern_b", "quatern_c", "quatern_d")
_GEOMETRY_FIELDS = (
    *("qform_code", *_QUATERNION, "qoffset_x", "qoffset_y", "qoffset_z"),
    *("sform_code", "srow_x", "srow_y", "srow_z"),
)
_ROUNDING = 1e-3  # of a voxel size: up to here pixdim is the same number, and the one that nnU-Net takes
_SFORM_TOLERANCE = 0.051  # up to here pixdim yields to the sform
_SCANNER_CODE = 1


def header_geometry(source: Any) -> tuple[Geometry, list[str]]:
    """Return the grid that nibabel's NIfTI header describes, and notes on any conflict that had to be settled."""
    stored_shape = source.get_data_shape()
    shape = tuple(int(size) for size in (*stored_shape, 1)[:3])
    header = nib.Nifti1Header() if max(stored_shape) < 2**15 else nib.Nifti2Header()
    for name in _GEOMETRY_FIELDS:
        header[name] = source[name]
    header["pixdim"][:4] = source["pixdim"][:4]
    header["xyzt_units"] = unit = int(source["xyzt_units"]) % 8

    mirrored = (source["pixdim"][1:4] < 0)[np.array(shape) > 1].any()
    source = source.copy()
    source["pixdim"][1:4] = np.abs(source["pixdim"][1:4])
    quaternion = np.array([source[name] for name in _QUATERNION], float)
    if 1 + 3e-7 < quaternion @ quaternion < 1.03:  # a half turn, rounded up; nibabel fails on it and ITK scales it
        for name, part in zip(_QUATERNION, quaternion / np.linalg.norm(quaternion), strict=True):
            source[name], header[name] = part, part * (1 + 6e-8)  # float32 must not round it below 1
    qform, sform = _forms(source)
    if qform is None:
        header["qform_code"] = 0
    if sform is None:
        header["sform_code"] = 0
        if mirrored:
            raise UncertaintyError(
                "a voxel size is negative and no sform says whether that mirrors the scan; correct the header."
            )

    pixdim = source["pixdim"][1:4].astype(float)
    affine, notes = _choose_affine(
        qform, sform, pixdim, axes=3 if shape[2] > 1 else 2, sform_code=int(source["sform_code"])
    )
    mm_per_unit = MM_PER_UNIT.get(unit, 1.0)
    affine[:3] *= mm_per_unit
    lengths = voxel_sizes(affine)
    spacing = np.where(np.isclose(pixdim * mm_per_unit, lengths, rtol=_ROUNDING, atol=0), pixdim * mm_per_unit, lengths)
    return Geometry(shape, affine, tuple(spacing.tolist()), header, min(len(stored_shape), 3)), notes


def _forms(header: Any) -> tuple[Any, Any]:
    """Return the qform and the sform, with None for one that is unset or holds no grid. At least one is there."""
    if not (header["qform_code"] or header["sform_code"]):
        raise UncertaintyError("the header has no orientation: qform_code and sform_code are both 0.")
    try:
        qform = header.get_qform() if header["qform_code"] else np.zeros((4, 4))
    except ValueError:  # the quaternion is no rotation
        qform = np.zeros((4, 4))
    sform = header.get_sform() if header["sform_code"] else np.zeros((4, 4))
    if not spans_space(qform):
        check_affine(sform)
        return None, sform
    return qform, sform if spans_space(sform) else None


def _choose_affine(
    qform: Any, sform: Any, pixdim: np.ndarray, axes: int, sform_code: int
) -> tuple[np.ndarray, list[str]]:
    """Choose the sform unless it lacks the voxel size, and return the affine with notes on the choice.

    The forms may differ by a rigid motion, as after registration.
    """
    if sform is None:
        return qform, []
    if qform is not None:
        _check_directions(qform, sform)
    lengths = voxel_sizes(sform)
    stated, in_sform = (" x ".join(f"{size:.4g}" for size in sizes[:axes]) for sizes in (pixdim, lengths))
    if _same_sizes(sform, pixdim, axes, _SFORM_TOLERANCE):
        if qform is None or _same_sizes(sform, pixdim, axes, 0.01):
            return sform, []
        return sform, [f"The voxel size was taken from the sform ({in_sform}), though the qform has {stated}."]
    never_filled_in = pixdim == 1
    if qform is None and (never_filled_in | np.isclose(pixdim, lengths, rtol=_SFORM_TOLERANCE))[:axes].all():
        return sform, []
    if np.allclose(lengths[:axes], 1, atol=_ROUNDING):
        scaled = sform @ np.diag([*pixdim / lengths, 1])
        note = f"The sform has no voxel size, so it was taken from pixdim ({stated})."
        if qform is None:
            return scaled, [note]
        # MONAI takes the qform here. So does ITK, unless the sform is the scanner's.
        if sform_code != _SCANNER_CODE or np.allclose(scaled, qform, atol=0.01 * pixdim.min()):
            return qform, [note]
    raise UncertaintyError(
        f"the {'pixdim' if qform is None else 'qform'} and sform disagree about the voxel size "
        f"({stated} against {in_sform}); correct the wrong one in the header."
    )


def _check_directions(qform: np.ndarray, sform: np.ndarray) -> None:
    """Refuse a qform and sform that mirror each other, or point opposite ways along more than one axis."""
    q_axes, s_axes = qform[:3, :3], sform[:3, :3]
    if np.linalg.det(s_axes) * np.linalg.det(q_axes) < 0 or (np.sum(q_axes * s_axes, axis=0) < 0).sum() > 1:
        codes = ["".join(map(str, nib.aff2axcodes(form))) for form in (qform, sform)]
        raise UncertaintyError(
            f"the qform ({codes[0]}) and sform ({codes[1]}) disagree about left and right, or another direction."
        )


def _same_sizes(sform: np.ndarray, pixdim: np.ndarray, axes: int, tolerance: float) -> bool:
    """Whether the sform and ``pixdim`` give the same voxel size, within a relative tolerance.

    Under gantry tilt ``pixdim`` holds either the step between slices or their distance.
    """
    same = np.isclose(pixdim, voxel_sizes(sform), rtol=tolerance, atol=0)
    same_volume = np.isclose(abs(np.linalg.det(sform[:3, :3])) / pixdim.prod(), 1, rtol=tolerance)
    return bool(same[:axes].all() or (same.sum() == 2 and same_volume))


def recognises(start: bytes) -> bool:
    return _magic(start) is not None


def data_files(path: Path) -> list[Path]:
    """Return the ``.img`` file of a pair, which need not exist, or nothing for a single file."""
    if path.suffix.lower() != ".hdr":
        return []
    candidates = [
        path.with_suffix(suffix.upper() if path.suffix.isupper() else suffix) for suffix in (".img", ".img.gz")
    ]
    if existing := list(filter(Path.is_file, candidates)):
        return existing[:1]
    return [] if _magic(first_bytes(path)) in (b"n+1", b"n+2") else candidates[:1]


def geometry(path: Path) -> Geometry:
    return header_geometry(_open(path).header)[0]


def read(path: Path) -> Scan:
    block = _open(path)
    grid, notes = header_geometry(block.header)
    return Scan(block.read(), grid, notes)


def _magic(start: bytes) -> bytes | None:
    """Return the NIfTI-1 or NIfTI-2 magic string in a file's first bytes, or None if there is none."""
    candidates = (start[344:348], start[4:8])
    return next((magic for magic in (b"n+1", b"ni1", b"n+2", b"ni2") if magic + b"\0" in candidates), None)


def _open(path: Path) -> VoxelBlock:
    """Parse the header and locate the voxels.

    ``nibabel.load`` will not do, as it goes by the ending and fails on a rounded quaternion.
    """
    with open_unpacked(path, is_gzip(path)) as stream:
        start = stream.read(nib.Nifti2Header.sizeof_hdr)
    magic = _magic(start)
    if magic is None:
        if nib.AnalyzeHeader.may_contain_header(start):
            raise UncertaintyError("the file is in the old Analyze format, which records no orientation.")
        raise UncertaintyError("the file cannot be read, as it is damaged or not an image; export the scan again.")
    header_class = nib.Nifti2Header if magic.endswith(b"2") else nib.Nifti1Header
    header = header_class(start[: header_class.sizeof_hdr])
    signed = header_class(start[: header_class.sizeof_hdr], check=False)["pixdim"][1:4]
    header["pixdim"][1:4][signed < 0] *= -1  # nibabel drops the sign, but ITK mirrors by it, so outputs need it
    if pair := data_files(path):
        return VoxelBlock(header, pair[0], pair[0].suffix.lower() == ".gz")
    header.set_data_offset(header.get_data_offset() or header_class.single_vox_offset)
    return VoxelBlock(header, path, is_gzip(path))
