"""Which files are images, and which module reads each.

A reader has four functions: ``recognises(start)`` for a file's first bytes, and ``data_files``, ``geometry`` and
``read`` for its path.
"""

from pathlib import Path
from types import ModuleType

from monai_unc.io import itk, mgh, nifti, picture, tiff
from monai_unc.io.binary import first_bytes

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
    """Return the file's image ending in lower case, such as ``.nii.gz``, or None if it has none."""
    return next((suffix for suffix in ENDINGS if path.name.lower().endswith(suffix)), None)


def stem(path: Path) -> str:
    """Return the file's name without its ending, which may be a double one such as ``.nii.gz``."""
    suffix = ending(path)
    return path.name[: -len(suffix)] if suffix else path.stem


def reader(path: Path) -> ModuleType | None:
    """Select the module that reads this file, or None if the file has no image ending.

    The content decides, as files get renamed. If no reader recognises it, the ending's reader will name the fault.
    """
    suffix = ending(path)
    if suffix is None:
        return None
    start = first_bytes(path)
    return next(
        (module for module in (READERS[suffix], *READERS.values()) if module.recognises(start)), READERS[suffix]
    )


def with_data_file(path: Path) -> list[Path]:
    """List the file, then those that hold its voxels or its spacing.

    They need not exist, and a damaged file is no error.
    """
    module = reader(path)
    try:
        return [path, *module.data_files(path)] if module else [path]
    except OSError:  # reading the scan names the fault
        return [path]
