"""Which file endings are images."""

from pathlib import Path

NIFTI = (".nii.gz", ".nii", ".hdr")
ITK = (".nrrd", ".mha")
PICTURE = (".png", ".jpg", ".jpeg")
ENDINGS = NIFTI + ITK + PICTURE


def ending(path: Path) -> str | None:
    """In lower case; None for a file that is not an image."""
    return next((each for each in ENDINGS if path.name.lower().endswith(each)), None)


def stem(path: Path) -> str:
    known = ending(path)
    return path.name[: -len(known)] if known else path.stem


def with_data_file(path: Path) -> list[Path]:
    """The file, and for a ``.hdr`` also the ``.img`` that holds its voxels."""
    if ending(path) != ".hdr":
        return [path]
    return [path, path.with_suffix(".IMG" if path.suffix.isupper() else ".img")]
