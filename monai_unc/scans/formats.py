"""Which files are images, and which module reads each.

A reader has four functions: ``recognises(start)`` for a file's first bytes, and ``data_files``, ``geometry`` and
``read`` for its path.
"""

from pathlib import Path
from types import ModuleType

from monai_unc.scans import itk, mgh, nifti, picture, tiff
from monai_unc.scans.binary import first_bytes

READERS: dict[str, ModuleType] = {
    ".nii.gz": nifti,
    ".nii": nifti,
    ".hdr": nifti,
    ".nrrd": itk,
    ".nhdr": itk,
    ".mha": itk,
    ".mhd": itk,
    ".mgz": mgh,
    ".mgh": mgh,
    ".tif": tiff,
    ".tiff": tiff,
    ".png": picture,
    ".jpg": picture,
    ".jpeg": picture,
    ".bmp": picture,
}
ENDINGS = tuple(READERS)


def ending(path: Path) -> str | None:
    """In lower case; None for a file that is not an image."""
    return next((each for each in ENDINGS if path.name.lower().endswith(each)), None)


def stem(path: Path) -> str:
    known = ending(path)
    return path.name[: -len(known)] if known else path.stem


def reader(path: Path) -> ModuleType | None:
    """The content decides, as files get renamed. Where it says nothing, the ending's reader names the fault."""
    known = ending(path)
    if known is None:
        return None
    start = first_bytes(path)
    return next((each for each in (READERS[known], *READERS.values()) if each.recognises(start)), READERS[known])


def with_data_file(path: Path) -> list[Path]:
    """The file, then those that hold its voxels or its spacing. They need not exist, and a damaged file is no error."""
    found = reader(path)
    try:
        return [path, *found.data_files(path)] if found else [path]
    except OSError:  # reading the scan names the fault
        return [path]
