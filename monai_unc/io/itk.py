"""Reading NRRD and MetaImage, each as one file or as a header with data files, through SimpleITK."""

import math
import os
import re
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

import numpy as np
import SimpleITK as sitk

from monai_unc.errors import UncertaintyError, dimensions
from monai_unc.io.binary import unpacked_size
from monai_unc.io.scan import LPS_TO_RAS, Geometry, ItkGrid, Scan, check_voxels

_LONGEST_LINE = 2**20
_MOST_FILES = 2**16
_NUMBERED_FILES = re.compile(r"([^%]*%\d{0,2}d[^%]*?)\s+(-?\d{1,9})\s+(-?\d{1,9})\s+(-?[1-9]\d{0,8})(\s+\d)?")

MM_PER_UNIT = {"m": 1000.0, "cm": 10.0, "mm": 1.0, "um": 1e-3, "nm": 1e-6}
_UNIT_SPELLINGS = {
    "m": "met(er|re)s?",
    "cm": "centimet(er|re)s?",
    "mm": r"millimet(er|re)s?|pixels?|voxels?|px|unknown|\?*",
    "um": "[µμ\udcb5]m|microns?|micromet(er|re)s?",
    "nm": "nanomet(er|re)s?",
}
#: ITK turns NRRD's anatomical spaces into LPS, but not those with a time axis.
_SIGNS_TO_LPS = {"right-anterior-superior-time": (-1, -1, 1, 1), "left-anterior-superior-time": (1, -1, 1, 1)}


@dataclass(frozen=True)
class _TextHeader:
    """The text header of an NRRD or MetaImage file.

    Attributes:
        fields: by name, in lower case and without spaces.
        data_files: empty if the voxels follow the header.
        size: the header's length in bytes.
    """

    is_nrrd: bool
    fields: dict[str, str]
    data_files: list[Path]
    size: int

    @classmethod
    def read(cls, path: Path) -> "_TextHeader":
        """Parse a file's header. NRRD's ends with an empty line, MetaImage's with ``ElementDataFile``."""
        fields = {}
        with path.open("rb") as stream:
            is_nrrd = stream.read(4) == b"NRRD"
            stream.seek(0)
            separator, key = (": ", "datafile") if is_nrrd else ("=", "elementdatafile")
            lines = (os.fsdecode(line.strip()) for line in iter(lambda: stream.readline(_LONGEST_LINE), b""))
            for line in lines:
                if "\0" in line or (is_nrrd and not line):
                    break
                name, _, value = line.partition(separator)
                fields[name.lower().replace(" ", "")] = value.strip()
                if key in fields and (not is_nrrd or _is_list(fields[key])):
                    break
            stated = fields.get(key, "")
            names = list(islice(lines, _MOST_FILES)) if _is_list(stated) else _data_file_names(stated)
            files = [path.parent / name for name in names if name and "\0" not in name]
            return cls(is_nrrd, fields, files if is_nrrd else list(map(_or_gzipped, files)), stream.tell())

    @property
    def units(self) -> list[str]:
        """The units that the header states for its axes, if any."""
        if not self.is_nrrd:
            return self.fields.get("distanceunits", "").split()
        return re.findall(r'"([^"]*)"', self.fields.get("spaceunits") or self.fields.get("units", ""))

    def is_packed(self, file: Path) -> bool:
        """Whether the voxels in this file are compressed with gzip or zlib."""
        if self.is_nrrd:
            return self.fields.get("encoding", "").lower() in ("gzip", "gz")
        return self.fields.get("compresseddata", "").startswith(("T", "t", "1")) or (
            file.suffix == ".gz" and file in self.data_files
        )

    @property
    def is_text(self) -> bool:
        """Whether the voxels are written as numerals."""
        encoding = self.fields.get("encoding" if self.is_nrrd else "binarydata", "")
        return encoding.lower() in ("ascii", "text", "txt", "false")


def _is_list(stated: str) -> bool:
    """Whether the header's data file field announces a list of files on the lines that follow."""
    return stated.split()[:1] == ["LIST"]


def _data_file_names(stated: str) -> list[str]:
    """Expand the header's data file field: one name, a numbered pattern with its range, or ``LOCAL`` for none."""
    if match := _NUMBERED_FILES.fullmatch(stated):
        first, last, step = map(int, match.group(2, 3, 4))
        return [match[1] % number for number in range(first, last + (1 if step > 0 else -1), step)[:_MOST_FILES]]
    return [] if stated.upper() == "LOCAL" else [stated]


def _or_gzipped(file: Path) -> Path:
    """Return the data file, or its ``.gz`` if only that exists, as MetaImage's reader does."""
    packed = Path(f"{file}.gz")
    return packed if packed.is_file() and not file.is_file() else file


def recognises(start: bytes) -> bool:
    return start.startswith(b"NRRD") or re.match(rb"([^\0]*\n)?\s*NDims\s*=", start) is not None


def data_files(path: Path) -> list[Path]:
    return _TextHeader.read(path).data_files if path.is_file() else []


def geometry(path: Path) -> Geometry:
    header = _TextHeader.read(path)
    return image_geometry(_open(path, header), _unit(header))


def read(path: Path) -> Scan:
    header = _TextHeader.read(path)
    reader = _open(path, header)
    unit = _unit(header)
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
    reader = _open(path, _TextHeader.read(path))
    return {key: reader.GetMetaData(key) for key in reader.GetMetaDataKeys()}


def image_voxels(image: sitk.Image, grid: Geometry) -> np.ndarray:
    """Copy a SimpleITK image's voxels to float32 ``(C, i, j, k)``."""
    voxels = sitk.GetArrayViewFromImage(image)
    if voxels.dtype.kind not in "iuf":
        raise UncertaintyError("the voxels are not real numbers.")
    # SimpleITK's arrays are (t, k, j, i, components).
    voxels = voxels.reshape(-1, *grid.shape[::-1], image.GetNumberOfComponentsPerPixel())
    return voxels.transpose(0, 4, 3, 2, 1).reshape(-1, *grid.shape).astype(np.float32)


def image_geometry(image: sitk.Image | sitk.ImageFileReader, unit: str = "mm") -> Geometry:
    """Return the grid of a SimpleITK image, or of an opened file, whose lengths are in ``unit``."""
    stored_dims = image.GetDimension()
    if not 2 <= stored_dims <= 4:
        raise UncertaintyError(f"the image is {dimensions(image.GetSize())}, neither 2D nor 3D.")
    dims = min(stored_dims, 3)
    affine = np.eye(4)
    direction = np.reshape(image.GetDirection(), (stored_dims, stored_dims))
    if direction[dims:, :dims].any():
        raise UncertaintyError("the time axis is not the last; save the scan with its three spatial axes first.")
    affine[:dims, :dims] = direction[:dims, :dims] * image.GetSpacing()[:dims]
    affine[:dims, 3] = image.GetOrigin()[:dims]
    if image.HasMetaDataKey("NRRD_space"):
        affine = np.diag(_SIGNS_TO_LPS.get(image.GetMetaData("NRRD_space"), (1, 1, 1, 1))) @ affine
    in_mm = affine.copy()
    in_mm[:dims] *= MM_PER_UNIT[unit]
    return replace(Geometry.from_affine(image.GetSize()[:dims], LPS_TO_RAS @ in_mm), itk=ItkGrid(affine, unit))


def _open(path: Path, header: _TextHeader) -> sitk.ImageFileReader:
    """Open a file with SimpleITK, and read only its header."""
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


def _unit(header: _TextHeader) -> str:
    """Return the header's unit of length. ITK ignores it, and would take a scan in cm for one a tenth the size."""
    stated = header.units[:3] if "spaceunits" in header.fields else list(filter(None, header.units))[:3]
    units = {_unit_symbol(spelling) for spelling in stated}
    if len(units) > 1 or "" in units:
        raise UncertaintyError(f"the header's units ({', '.join(stated)}) are not one known length; state them in mm.")
    return units.pop() if units else "mm"


def _unit_symbol(spelling: str) -> str:
    """Return the key of `MM_PER_UNIT` that a header's word stands for, or "" if it is no known length."""
    for unit, pattern in _UNIT_SPELLINGS.items():
        if re.fullmatch(f"{unit}|{pattern}", spelling.lower()):
            return unit
    return ""


def _check_complete(path: Path, header: _TextHeader, reader: sitk.ImageFileReader) -> None:
    """Refuse a file that is corrupt, or holds fewer voxels than its header claims.

    ITK reads no checksum, and gives zeros for compressed data that is too short.
    """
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
