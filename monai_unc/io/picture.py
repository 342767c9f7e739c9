"""Reading PNG and JPEG as a viewer shows them."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from monai_unc.errors import UncertaintyError
from monai_unc.io.scan import LPS_TO_RAS, Geometry, Scan


def geometry(path: Path) -> Geometry:
    return read(path).geometry


def read(path: Path) -> Scan:
    """One channel for a grey picture; else red, green, blue and, if it has one, alpha."""
    with Image.open(path, formats=["PNG", "JPEG"]) as stored:
        picture = ImageOps.exif_transpose(stored)
    if picture.mode in ("1", "LA"):
        picture = picture.convert("L")
    elif picture.mode not in ("L", "I", "I;16", "RGB", "RGBA"):
        picture = picture.convert("RGBA" if picture.has_transparency_data else "RGB")
    pixels = np.asarray(picture, dtype=np.float32).reshape(1, picture.height, picture.width, -1)
    # With this affine ITK gives the outputs the same place as the picture.
    return Scan(pixels.T, Geometry.from_affine(picture.size, LPS_TO_RAS, is_picture=True))


def fit_channels(pixels: np.ndarray, channels: int | None) -> np.ndarray:
    """Grey stored as colour or the reverse, and an unused alpha channel, are only ways to save a picture."""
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
