"""The slices that the report shows of a case, turned as radiologists read them and packed as small images."""

import base64
import io
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Annotated, Any

import nibabel as nib
import numpy as np
from contourpy import contour_generator
from PIL import Image
from pydantic import BaseModel, StringConstraints
from scipy import ndimage

from monai_unc.measures.class_masks import is_among
from monai_unc.report.colours import colour
from monai_unc.report.window import choose_window
from monai_unc.runs.records import Record
from monai_unc.scans.scan import Geometry, Scan

MOST_SLICES = 16
#: The longest side of a slice in pixels, and of the copy for a crowded page.
SHARP, SMALL = 512, 224

#: With axes that run to the patient's left, back and feet: the axis that each plane steps along, those that run
#: rightwards and downwards on the screen, and the letters at its left, right, top and bottom.
_PLANES = {"Axial": (2, 0, 1, "RLAP"), "Coronal": (1, 0, 2, "RLSI"), "Sagittal": (0, 1, 2, "APSI")}
_WEBP = "data:image/webp;base64,"

Picture = Annotated[str, StringConstraints(pattern=f"^{_WEBP}")]


class Layers(BaseModel):
    scan: Picture | None
    uncertainty: Picture


class Slice(BaseModel):
    """
    Attributes:
        number: counted from 1 along the file's own axis, as viewers count.
        outlines: each class's closed loops, as x and y of the first point and then of each step, in half voxels.
    """

    number: int
    layers: Layers
    small: Layers | None = None
    outlines: list[list[list[int]]]


class Plane(BaseModel):
    """
    Attributes:
        size, spacing: width and height in voxels, and a voxel's in mm.
        letters: at the left, right, top and bottom; empty for a 2D image, whose anatomy is unknown.
        box: left, top, right and bottom of the whole mask, in voxels.
        slices: the most doubtful first, and then in the order in which they are worth showing.
    """

    name: str
    size: tuple[int, int]
    spacing: tuple[float, float]
    letters: str
    count: int
    box: tuple[int, int, int, int] | None
    slices: list[Slice]


class SliceImages(Record):
    """``window`` is None where the scan could not be shown."""

    window: str | None
    planes: list[Plane]


def _encode(pixels: np.ndarray, side: int, **settings: Any) -> str:
    picture, stream = Image.fromarray(pixels), io.BytesIO()
    picture.thumbnail((side, side), Image.Resampling.BOX, reducing_gap=None)
    picture.save(stream, "WEBP", **settings)
    return _WEBP + base64.b64encode(stream.getvalue()).decode()


def decode(picture: str) -> Image.Image:
    return Image.open(io.BytesIO(base64.b64decode(picture.removeprefix(_WEBP))), formats=["WEBP"])


def slices_that_matter(doubt: np.ndarray, held: np.ndarray) -> list[int]:
    """The most doubtful slice, and then each time the one with the most doubt furthest from those chosen.

    Args:
        doubt, held: each slice's summed uncertainty, and whether the mask is in it. Without any mask, the reader has
            to look for the structure, so every slice matters.
    """
    places = np.arange(len(doubt))
    held = held if held.any() else np.ones_like(held)
    share = doubt / max(doubt.max(), 1e-12)
    weight = np.where(held, np.maximum(share, 0.1), share * (share > 0.02))
    chosen = [int(doubt.argmax()) if doubt.any() else int(places[held][held.sum() // 2])]
    while len(chosen) < MOST_SLICES:
        worth = weight * np.abs(places[:, None] - chosen).min(axis=1)
        if not worth.any():
            break
        chosen.append(int(worth.argmax()))
    return chosen


def outlines(mask: np.ndarray) -> list[list[int]]:
    """Of ``(height, width)``, as `Slice` holds them. The centre of voxel 0 lies at 1."""
    if not mask.any() or not (box := _box(mask)):
        return []
    loops = []
    left, top, right, bottom = box
    padded = np.zeros((bottom - top + 2, right - left + 2))
    padded[1:-1, 1:-1] = mask[top:bottom, left:right]
    for line in contour_generator(z=padded).lines(0.5):
        points = (2 * (np.asarray(line) + np.array([left, top])) - 1).round().astype(int)
        turns = np.diff(points, 2, axis=0).any(axis=1)
        corners = points[:-1][np.r_[True, turns]]
        loops.append(np.diff(corners, axis=0, prepend=0).ravel().tolist())
    return loops


def _layers(pixels: np.ndarray | None, uncertainty: np.ndarray, side: int) -> Layers:
    """A large map is shrunk by its maxima, so that no small spot of doubt is averaged away."""
    quality = 90 if uncertainty.size < 128**2 else 70 if side == SHARP else 50
    if (factor := max(uncertainty.shape) / side) > 1:
        size = [max(round(each / factor), 1) for each in uncertainty.shape[::-1]]
        widened = Image.fromarray(ndimage.maximum_filter(uncertainty, 2 * math.ceil(factor / 2) + 1))
        uncertainty = np.asarray(widened.resize((size[0], size[1]), Image.Resampling.NEAREST))
    return Layers(
        scan=None if pixels is None else _encode(pixels, side, quality=quality, method=3),
        uncertainty=_encode(colour(uncertainty), side, lossless=True, quality=20, method=1),
    )


def _box(mask: np.ndarray) -> tuple[int, int, int, int] | None:
    for rows, columns in ndimage.find_objects(mask.astype(np.uint8)):
        return columns.start, rows.start, columns.stop, rows.stop
    return None


def _turnings(geometry: Geometry) -> Iterator[tuple[str, str, list[int], Callable[[np.ndarray], np.ndarray]]]:
    """Each plane's name and letters, the file's axes for its slices, rows and columns, and a function that views
    ``(i, j, k, ...)`` so. Slices stay in the file's order, and nothing is resampled."""
    world, signs = nib.io_orientation(geometry.affine).T
    own = np.argsort(world)
    for name, (through, across, down, letters) in _PLANES.items():
        axes = own[[through, down, across]].tolist()
        if min(geometry.shape[axis] for axis in axes[1:]) > 1:

            def turn(voxels: np.ndarray, axes: list[int] = axes) -> np.ndarray:
                return np.moveaxis(voxels, axes, range(3))[:, :: -int(signs[axes[1]]), :: -int(signs[axes[2]])]

            yield (name, letters, axes, turn) if geometry.dims == 3 else ("Image", "", axes, turn)


def cut_slices(
    geometry: Geometry, scan: Scan | None, mask: np.ndarray, classes: Sequence[Sequence[int]], uncertainty: np.ndarray
) -> SliceImages:
    """
    Args:
        mask: labels ``(i, j, k)``, or a channel for each class ``(C, i, j, k)``.
        classes: each class's labels.
    """
    labels = np.moveaxis(mask.reshape(-1, *geometry.shape), 0, -1)
    structure = labels.max(axis=-1) > 0
    window = scan and choose_window(scan, structure)

    def cut(turn: Callable[[np.ndarray], np.ndarray], index: int) -> Slice:
        shown, doubt, pixels = np.ascontiguousarray(turn(labels)[index]), turn(uncertainty)[index], None
        if scan and window:
            in_colour = geometry.is_picture and len(scan.data) == 3
            pixels = window.apply(turn(np.moveaxis(scan.data, 0, -1) if in_colour else scan.data[0])[index])
        masks = np.moveaxis(shown, -1, 0) > 0 if mask.ndim == 4 else [is_among(shown[..., 0], each) for each in classes]
        return Slice(
            number=index + 1,
            layers=_layers(pixels, doubt, SHARP),
            small=_layers(pixels, doubt, SMALL) if max(doubt.shape) > SMALL else None,
            outlines=[outlines(each) for each in masks],
        )

    planes = []
    for name, letters, (through, down, across), turn in _turnings(geometry):
        chosen = slices_that_matter(turn(uncertainty).sum(axis=(1, 2)), turn(structure).max(axis=(1, 2)))
        planes.append(
            Plane(
                name=name,
                size=(geometry.shape[across], geometry.shape[down]),
                spacing=(geometry.spacing[across], geometry.spacing[down]),
                letters=letters,
                count=geometry.shape[through],
                box=_box(turn(structure).max(axis=0)),
                slices=[cut(turn, index) for index in chosen],
            )
        )
    return SliceImages(window=window.name if window else None, planes=planes)
