"""Reading NRRD and MetaImage, each as one file or as a header with data files, through SimpleITK."""

import math
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import SimpleITK as sitk

from monai_unc.errors import UncertaintyError, dimensions
from monai_unc.scans.compressed import unpacked_size
from monai_unc.scans.limits import check_voxels
from monai_unc.scans.scan import LPS_TO_RAS, Geometry, ItkGrid, Scan
from monai_unc.scans.text_header import TextHeader

MM_PER_UNIT = {"m": 1000.0, "cm": 10.0, "mm": 1.0, "um": 1e-3, "nm": 1e-6}
_SPELLINGS = {
    "m": "met(er|re)s?",
    "cm": "centimet(er|re)s?",
    "mm": r"millimet(er|re)s?|pixels?|voxels?|px|unknown|\?*",
    "um": "[µμ\udcb5]m|microns?|micromet(er|re)s?",
    "nm": "nanomet(er|re)s?",
}
#: ITK turns NRRD's anatomical spaces into LPS, but not those with a time axis.
_SIGNS_TO_LPS = {"right-anterior-superior-time": (-1, -1, 1, 1), "left-anterior-superior-time": (1, -1, 1, 1)}


def recognises(start: bytes) -> bool:
    return start.startswith(b"NRRD") or re.match(rb"([^\0]*\n)?\s*NDims\s*=", start) is not None


def data_files(path: Path) -> list[Path]:
    return TextHeader.read(path).data_files if path.is_file() else []


def geometry(path: Path) -> Geometry:
    header = TextHeader.read(path)
    return image_geometry(_open(path, header), _unit(header))


def read(path: Path) -> Scan:
    header = TextHeader.read(path)
    reader, unit = _open(path, header), _unit(header)
    grid = image_geometry(reader, unit)
    _check_complete(path, header, reader)
    try:
        image = reader.Execute()
    except RuntimeError:
        raise UncertaintyError("the file is truncated or corrupt.") from None
    notes = [] if unit == "mm" else [f"The header's lengths are in {unit}, and were converted to mm."]
    return Scan(image_voxels(image, grid), grid, notes)


def header_fields(path: Path) -> dict[str, str]:
    """Read the header's keys and values, among them those that the program which wrote it has added."""
    reader = _open(path, TextHeader.read(path))
    return {key: reader.GetMetaData(key) for key in reader.GetMetaDataKeys()}


def image_voxels(image: sitk.Image, grid: Geometry) -> np.ndarray:
    """A copy, ``(C, i, j, k)`` in float32."""
    voxels = sitk.GetArrayViewFromImage(image)
    if voxels.dtype.kind not in "iuf":
        raise UncertaintyError("the voxels are not real numbers.")
    # SimpleITK's arrays are (t, k, j, i, components).
    voxels = voxels.reshape(-1, *grid.shape[::-1], image.GetNumberOfComponentsPerPixel())
    return voxels.transpose(0, 4, 3, 2, 1).reshape(-1, *grid.shape).astype(np.float32)


def image_geometry(image: sitk.Image | sitk.ImageFileReader, unit: str = "mm") -> Geometry:
    stored = image.GetDimension()
    if not 2 <= stored <= 4:
        raise UncertaintyError(f"the image is {dimensions(image.GetSize())}, neither 2D nor 3D.")
    dims = min(stored, 3)
    affine = np.eye(4)
    direction = np.reshape(image.GetDirection(), (stored, stored))
    if direction[dims:, :dims].any():
        raise UncertaintyError("the time axis is not the last; save the scan with its three spatial axes first.")
    affine[:dims, :dims] = direction[:dims, :dims] * image.GetSpacing()[:dims]
    affine[:dims, 3] = image.GetOrigin()[:dims]
    if image.HasMetaDataKey("NRRD_space"):
        affine = np.diag(_SIGNS_TO_LPS.get(image.GetMetaData("NRRD_space"), (1, 1, 1, 1))) @ affine
    in_mm = affine.copy()
    in_mm[:dims] *= MM_PER_UNIT[unit]
    return replace(Geometry.from_affine(image.GetSize()[:dims], LPS_TO_RAS @ in_mm), itk=ItkGrid(affine, unit))


def _open(path: Path, header: TextHeader) -> sitk.ImageFileReader:
    reader = sitk.ImageFileReader()
    reader.SetImageIO("NrrdImageIO" if header.is_nrrd else "MetaImageIO")
    reader.SetFileName(str(path))
    try:
        reader.ReadImageInformation()
    except RuntimeError as error:
        if "number of domain axes" in str(error):
            raise UncertaintyError(
                "the header's axes do not match its space; give each spatial axis a direction, and a channel or time "
                "axis the kind `list`."
            ) from None
        raise UncertaintyError(f"the file is damaged, or not in the {path.suffix} format.") from None
    components = reader.GetNumberOfComponents()
    check_voxels([*reader.GetSize(), components] if components > 1 else reader.GetSize(), "the header claims")
    return reader


def _unit(header: TextHeader) -> str:
    """ITK ignores it, and would take a scan in cm for one a tenth the size."""
    stated = header.units[:3] if "spaceunits" in header.fields else list(filter(None, header.units))[:3]
    units = {
        next((unit for unit, other in _SPELLINGS.items() if re.fullmatch(f"{unit}|{other}", each.lower())), "")
        for each in stated
    }
    if len(units) > 1 or "" in units:
        raise UncertaintyError(f"the header's units ({', '.join(stated)}) are not one known length; state them in mm.")
    return units.pop() if units else "mm"


def _check_complete(path: Path, header: TextHeader, reader: sitk.ImageFileReader) -> None:
    """ITK reads no checksum, and gives zeros for compressed data that is too short."""
    size = 0
    for file in header.data_files or [path]:
        with file.open("rb") as stream:
            stream.seek(max(int(header.fields.get("headersize", 0)), 0 if header.data_files else header.size))
            for _ in range(int(header.fields.get("lineskip", 0))):
                stream.readline()
            size += unpacked_size(stream) if header.is_packed(file) else file.stat().st_size - stream.tell()
    voxel_bytes = sitk.Image([1, 1], reader.GetPixelID()).GetSizeOfPixelComponent() * reader.GetNumberOfComponents()
    if size < math.prod(reader.GetSize()) * (1 if header.is_text else voxel_bytes):
        raise UncertaintyError(
            f"the file is truncated: the header claims {dimensions(reader.GetSize())} voxels, more than are stored."
        )
