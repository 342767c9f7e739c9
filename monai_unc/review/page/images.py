"""``<case>_views.json``: a case's slices as small coloured images and outlines, and how many fit into the page."""

import base64
import io
import itertools
import math
from functools import cache
from typing import Annotated, Any

import numpy as np
from contourpy import FillType, LineType, SerialContourGenerator, ZInterp
from matplotlib import colormaps
from PIL import Image
from pydantic import BaseModel, StringConstraints
from scipy import ndimage

from monai_unc.records.results import Record
from monai_unc.review.page.greys import Greys

#: The highest value of each map that is drawn. A standard deviation of probabilities cannot exceed 0.5.
TOPS = {"uncertainty": 0.5, "calibrated_error": 1.0}
#: The colour of the box around a region.
MARK = "#ff7ad9"
#: The number of steps in the colour scale of a map.
LEVELS = 20

_OUTLINE_COLOURS = ("#4dd9ff", "#ffffff", "#2ee66b", "#6f8cff", "#b8b8b8")

#: The longest side of a slice in pixels, and of the copy for a crowded page.
SHARP, SMALL = 512, 224
#: What `contourpy.contour_generator` would pass on. Its checks take longer than tracing a small outline does.
_CONTOURS: dict[str, Any] = {
    "corner_mask": False,
    "quad_as_tri": False,
    "line_type": LineType.ChunkCombinedOffset,
    "fill_type": FillType.OuterCode,
    "z_interp": ZInterp.Linear,
}
_WEBP = "data:image/webp;base64,"

#: Bytes that all cases share. With the worklist of 500 cases and the charts, the page stays under 50 MB.
CASES_BUDGET = 46_000_000
#: A flagged case gets this many times the room of another.
FLAGGED_SHARE = 3
#: Slices stay sharp if each plane can have this many.
_ENOUGH_SLICES = 5

Picture = Annotated[str, StringConstraints(pattern=f"^{_WEBP}")]
#: Left, top, right and bottom, in voxels.
Rectangle = tuple[int, int, int, int]
#: Each class's closed loops, as x and y of the first point and then of each step, in half voxels.
Outlines = list[list[list[int]]]


def outline_colour(number: int) -> str:
    """Return the colour of a class's outline. All are cool or neutral, so that none can be taken for uncertainty."""
    return _OUTLINE_COLOURS[number % len(_OUTLINE_COLOURS)]


@cache
def scale() -> np.ndarray:
    """Return the colour scale as uint8 RGBA ``(LEVELS, 4)``, in equal steps from 0 to a map's top.

    The lowest step is transparent.
    """
    colours = colormaps["inferno"](np.linspace(0.4, 0.98, LEVELS))
    colours[:, 3] = np.interp(np.arange(LEVELS), [0, 1, 8], [0, 0.25, 0.8])
    return (255 * colours).round().astype(np.uint8)


def levels(values: np.ndarray, top: float) -> np.ndarray:
    """Return the step of the `scale` that each of a map's values has, as uint8."""
    return np.minimum(values * np.float32(LEVELS / top), LEVELS - 1).astype(np.uint8, order="C")


class Layers(BaseModel):
    """The images of one slice, as WebP data URIs: the scan, and the maps to lay over it."""

    scan: Picture | None
    uncertainty: Picture
    calibrated_error: Picture | None = None


class Slice(BaseModel):
    """One slice of a plane, with its images and outlines.

    Attributes:
        number: counted from 1 along the file's own axis, as viewers count.
        small: the layers at a lower resolution, for a crowded page.
        outlines, reference: the outlines of the mask, and those of the labels.
        original: the outlines of the model's mask, where ``outlines`` are those of a corrected one.
        doubt: the box of the slice's strongest doubt.
    """

    number: int
    layers: Layers
    small: Layers | None = None
    outlines: Outlines
    reference: Outlines | None = None
    original: Outlines | None = None
    doubt: Rectangle | None = None


class RegionMark(BaseModel):
    """Where one of the case's regions lies in a plane: the numbers of its slices, and its box on each of them."""

    first: int
    centre: int
    last: int
    box: Rectangle


class Plane(BaseModel):
    """The slices of a case in one anatomical plane, or its single 2D image.

    Attributes:
        size, spacing: width and height in voxels, and a voxel's in mm.
        letters: the directions at the left, right, top and bottom; empty for a 2D image, whose anatomy is unknown.
        box: the bounding box of the whole mask.
        slices: the one to open on first, and then in the order in which they are worth showing.
        with_mask: how many of all ``count`` slices hold the mask.
        backwards: the slices' numbers rise towards the left or the top of the other planes.
        axes, steps: the file's axes for the slices, rows and columns, and whether the last two run along them (1) or
            against them (-1).
    """

    name: str
    size: tuple[int, int]
    spacing: tuple[float, float]
    letters: str
    count: int
    box: Rectangle | None
    slices: list[Slice]
    regions: list[RegionMark] = []
    with_mask: int | None = None
    backwards: bool | None = None
    axes: list[int] | None = None
    steps: list[int] | None = None


class SliceImages(Record):
    """The slices of a case in all planes, as they are saved.

    ``window`` names the window in which the case opens, and is None where the scan could not be shown. Without
    ``greys``, the slices hold that window alone. The hashes say which policy and labels are drawn, and
    ``correction`` is the id of the corrected mask if the outlines are not the model's. ``structures`` are those
    whose regions are marked.
    """

    window: str | None
    planes: list[Plane]
    greys: Greys | None = None
    correction: str | None = None
    policy_sha256: str | None = None
    labels_sha256: str | None = None
    structures: list[str] | None = None


def _encode(pixels: np.ndarray, side: int, **settings: Any) -> str:
    """Encode pixels as a WebP data URI, shrunk so that neither side exceeds ``side`` pixels."""
    picture, stream = Image.fromarray(pixels), io.BytesIO()
    picture.thumbnail((side, side), Image.Resampling.BOX, reducing_gap=None)
    picture.save(stream, "WEBP", **settings)
    return _WEBP + base64.b64encode(stream.getvalue()).decode()


def decode(picture: str) -> Image.Image:
    """Open the image in a WebP data URI."""
    return Image.open(io.BytesIO(base64.b64decode(picture.removeprefix(_WEBP))), formats=["WEBP"])


def layers(pixels: np.ndarray | None, maps: dict[str, np.ndarray], side: int) -> Layers:
    """Encode a slice of the scan and of each map, with at most ``side`` pixels along either side."""
    quality = 70 if side == SHARP else 50
    if maps["uncertainty"].size < 128**2:
        quality = 90
    return Layers(
        scan=None if pixels is None else _encode(pixels, side, quality=quality, method=2),
        **{name: _map_picture(values, TOPS[name], side) for name, values in maps.items()},
    )


def _map_picture(values: np.ndarray, top: float, side: int) -> str:
    """Colour and encode a slice of a map. A large one is shrunk by its maxima, so that no small spot fades away."""
    shades = levels(values, top)
    if (factor := max(values.shape) / side) > 1:
        size = [max(round(length / factor), 1) for length in values.shape[::-1]]
        widened = Image.fromarray(ndimage.maximum_filter(shades, 2 * math.ceil(factor / 2) + 1))
        shades = np.asarray(widened.resize((size[0], size[1]), Image.Resampling.NEAREST))
    return _encode(scale().take(shades, axis=0), side, lossless=True, quality=20, method=1)


def rectangle(mask: np.ndarray) -> Rectangle | None:
    """Return the bounding box of a ``(height, width)`` mask, or None if it is empty."""
    rows, columns = np.flatnonzero(mask.any(axis=1)), np.flatnonzero(mask.any(axis=0))
    return (int(columns[0]), int(rows[0]), int(columns[-1]) + 1, int(rows[-1]) + 1) if len(rows) else None


def doubt_box(maps: dict[str, np.ndarray]) -> Rectangle | None:
    """Return the box of the voxels at which one of a slice's maps shows over half of its strongest colour there."""
    shades = [levels(values, TOPS[name]) for name, values in maps.items()]
    return rectangle(np.logical_or.reduce([2 * steps > steps.max() for steps in shades]))


def outlines(mask: np.ndarray) -> list[list[int]]:
    """Trace a ``(height, width)`` mask into loops, as `Outlines` holds them for one class.

    The unit is half a voxel, and the centre of voxel 0 lies at 1.
    """
    if not (box := rectangle(mask)):
        return []
    left, top, right, bottom = box
    padded = np.zeros((bottom - top + 2, right - left + 2))
    padded[1:-1, 1:-1] = mask[top:bottom, left:right]
    rows, columns = np.indices(padded.shape, float)
    traced: Any = SerialContourGenerator(columns, rows, padded, np.zeros(padded.shape, bool), **_CONTOURS).lines(0.5)
    (points,), (starts,) = traced  # of all loops, each of which ends with its first point
    points = np.rint(2 * points + (2 * left - 1, 2 * top - 1)).astype(int)
    is_corner = np.ones(len(points), bool)
    is_corner[1:-1] = np.diff(points, 2, axis=0).any(axis=1)
    is_corner[starts[:-1]], is_corner[starts[1:] - 1] = True, False
    corners, starts = points[is_corner], np.append(0, is_corner.cumsum())[starts]
    steps = np.diff(corners, axis=0, prepend=0)
    steps[starts[:-1]] = corners[starts[:-1]]
    numbers = steps.ravel().tolist()
    return [numbers[start:end] for start, end in itertools.pairwise((2 * starts).tolist())]


def size_of(shown: Slice) -> int:
    """Return the bytes that a slice takes in the page, not counting its small copy."""
    return len(shown.model_dump_json(exclude={"small"}, exclude_none=True))


def most_for_one_of(cases: int) -> float:
    """Return the most bytes that a page of so many cases might give to a flagged one."""
    return CASES_BUDGET * FLAGGED_SHARE / (FLAGGED_SHARE + cases - 1)


def fitted(views: SliceImages, allowance: float, room: int) -> tuple[SliceImages, int]:
    """Select the most informative slices that fit into the page, and return them with their size in bytes.

    Each plane's first slice may exceed the case's ``allowance``, but not the page's remaining ``room``.
    """
    crowded = sum(size_of(image) for plane in views.planes for image in plane.slices[:_ENOUGH_SLICES]) > allowance
    kept: list[list[Slice]] = [[] for _ in views.planes]
    used = 0
    for rank in range(max((len(plane.slices) for plane in views.planes), default=0)):
        for plane, slices in zip(views.planes, kept, strict=True):
            if len(slices) == rank < len(plane.slices):
                candidate = plane.slices[rank]
                chosen = candidate.small if crowded and candidate.small else candidate.layers
                shown = candidate.model_copy(update={"layers": chosen, "small": None})
                if rank == 0 or used + size_of(shown) <= allowance:
                    slices.append(shown)
                    used += size_of(shown)
    if used > room:
        return views.model_copy(update={"planes": []}), 0
    planes = [plane.model_copy(update={"slices": slices}) for plane, slices in zip(views.planes, kept, strict=True)]
    return views.model_copy(update={"planes": planes}), used
