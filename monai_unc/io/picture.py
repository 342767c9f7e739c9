"""Reading PNG, JPEG and BMP as a viewer shows them."""

from pathlib import Path

import numpy as np
import SimpleITK as sitk
from PIL import Image, ImageOps

from monai_unc.errors import UncertaintyError
from monai_unc.io.scan import Geometry, Scan

_ITK_READERS = {"PNG": "PNGImageIO", "JPEG": "JPEGImageIO", "MPO": "JPEGImageIO", "BMP": "BMPImageIO"}


def recognises(start: bytes) -> bool:
    return start.startswith((b"\x89PNG", b"\xff\xd8\xff", b"BM"))


def data_files(path: Path) -> list[Path]:
    return []


def geometry(path: Path) -> Geometry:
    return read(path).geometry


def read(path: Path) -> Scan:
    """Read a picture: one channel if it is grey; else red, green, blue and, if it has one, alpha."""
    with Image.open(path, formats=["PNG", "JPEG", "BMP"]) as stored:
        picture = ImageOps.exif_transpose(stored)
        spacing = _itk_spacing(path, _ITK_READERS[str(stored.format)])
    if picture.mode in ("1", "LA"):
        picture = picture.convert("L")
    elif picture.mode not in ("L", "I", "I;16", "RGB", "RGBA"):
        picture = picture.convert("RGBA" if picture.has_transparency_data else "RGB")
    pixels = np.asarray(picture, dtype=np.float32).reshape(1, picture.height, picture.width, -1)
    return Scan(pixels.T, Geometry.without_spacing(picture.size, spacing, is_picture=True))


def palette_indices(path: Path) -> np.ndarray | None:
    """Read an indexed picture's stored values ``(i, j, 1)``, which `read` turns into colours. None for any other."""
    with Image.open(path, formats=["PNG", "JPEG", "BMP"]) as stored:
        return np.asarray(ImageOps.exif_transpose(stored)).T[..., None] if stored.mode == "P" else None


def _itk_spacing(path: Path, image_io: str) -> tuple[float, ...]:
    """Return the pixel size that ITK makes of the picture's print resolution."""
    reader = sitk.ImageFileReader()
    reader.SetImageIO(image_io)
    reader.SetFileName(str(path))
    try:
        reader.ReadImageInformation()
    except RuntimeError:  # ITK reads fewer pictures than Pillow, and then has no space for the outputs to lie in
        return (1, 1)
    return tuple(size if size > 0 else 1 for size in reader.GetSpacing())


def fit_channels(pixels: np.ndarray, channels: int | None) -> np.ndarray:
    """Convert a picture's pixels to the number of channels that the model takes, where that is possible.

    Grey stored as colour or the reverse, and an unused alpha channel, are only ways to save a picture.
    """
    if len(pixels) == channels:
        return pixels
    pixels = pixels[:3]
    if channels == 1:
        if not (pixels == pixels[0]).all():
            raise UncertaintyError("the picture is in colour, but the network takes 1 channel.")
        return pixels[:1]
    if channels in (3, 4):
        pixels = np.repeat(pixels, 3 // len(pixels), axis=0)
    return np.concatenate([pixels, np.full_like(pixels[:1], 255)]) if channels == 4 else pixels
