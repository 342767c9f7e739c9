"""Reading NRRD and MHA, through SimpleITK."""

import re
from pathlib import Path

import numpy as np
import SimpleITK as sitk

from monai_unc.errors import UncertaintyError, dimensions
from monai_unc.io.compressed import unpacked_size
from monai_unc.io.limits import check_voxels
from monai_unc.io.scan import LPS_TO_RAS, Geometry, Scan


def geometry(path: Path) -> Geometry:
    return _geometry(_open(path))


def read(path: Path) -> Scan:
    reader = _open(path)
    grid = _geometry(reader)
    _check_payload(path)
    try:
        image = reader.Execute()
    except RuntimeError:
        raise UncertaintyError("the file is truncated or corrupt.") from None
    voxels = sitk.GetArrayViewFromImage(image)
    if voxels.dtype.kind not in "iuf":
        raise UncertaintyError("the voxels are not real numbers.")
    # SimpleITK's arrays are (t, k, j, i, components).
    voxels = voxels.reshape(-1, *grid.shape[::-1], image.GetNumberOfComponentsPerPixel())
    return Scan(voxels.transpose(0, 4, 3, 2, 1).reshape(-1, *grid.shape).astype(np.float32), grid)


def _open(path: Path) -> sitk.ImageFileReader:
    reader = sitk.ImageFileReader()
    reader.SetFileName(str(path))
    try:
        reader.ReadImageInformation()
    except RuntimeError:
        raise UncertaintyError(f"the file is damaged, or not in the {path.suffix} format.") from None
    if not 2 <= reader.GetDimension() <= 4:
        raise UncertaintyError(f"the image is {dimensions(reader.GetSize())}, neither 2D nor 3D.")
    components = reader.GetNumberOfComponents()
    check_voxels([*reader.GetSize(), components] if components > 1 else reader.GetSize(), "the header claims")
    return reader


def _check_payload(path: Path) -> None:
    """Both formats have a header of text lines. NRRD's ends with an empty one, MHA's with ``ElementDataFile``."""
    fields = {}
    with path.open("rb") as stream:
        while b"elementdatafile" not in fields and (line := stream.readline().strip().lower()):
            name, *value = re.split(rb"\s*[:=]\s*", line, maxsplit=1)
            fields[name.replace(b" ", b"")] = b"".join(value)
        if b"datafile" in fields or fields.get(b"elementdatafile", b"local") != b"local":
            raise UncertaintyError("the voxels are in another file; save the scan as a single file.")
        if fields.get(b"compresseddata") == b"true" or fields.get(b"encoding") in (b"gzip", b"gz"):
            unpacked_size(stream)


def _geometry(reader: sitk.ImageFileReader) -> Geometry:
    stored = reader.GetDimension()
    dims = min(stored, 3)
    affine = np.eye(4)
    direction = np.reshape(reader.GetDirection(), (stored, stored))
    affine[:dims, :dims] = direction[:dims, :dims] * reader.GetSpacing()[:dims]
    affine[:dims, 3] = reader.GetOrigin()[:dims]
    return Geometry.from_affine(reader.GetSize()[:dims], LPS_TO_RAS @ affine)
