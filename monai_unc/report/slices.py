"""Choosing the slices that the report shows of a case, and turning them as radiologists read them."""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import NamedTuple

import nibabel as nib
import numpy as np

from monai_unc.machine import parallel_map
from monai_unc.measures.boxes import is_among
from monai_unc.records.results import RegionRecord
from monai_unc.report import images
from monai_unc.report.images import CASES_BUDGET, SHARP, SMALL, Outlines, Plane, RegionMark, Slice, SliceImages, size_of
from monai_unc.scans.scan import Geometry, Scan

#: By the median inside the mask: up to which Hounsfield value each window applies, its name, level and width.
_CT_WINDOWS = ((-300, "lung", -600, 1500), (300, "soft tissue", 40, 400), (np.inf, "bone", 400, 1800))

#: So many slices of each plane are drawn whatever the budget. Only these may lie outside the mask.
FIRST_SLICES = 16

#: With axes that run to the patient's left, back and feet: the axis that each plane steps along, those that run
#: rightwards and downwards on the screen, and the letters at its left, right, top and bottom.
_PLANES = {"Axial": (2, 0, 1, "RLAP"), "Coronal": (1, 0, 2, "RLSI"), "Sagittal": (0, 1, 2, "APSI")}


class Window(NamedTuple):
    """A grey window: the intensities that become black and white, and its name in the page."""

    low: float
    high: float
    name: str

    def apply(self, values: np.ndarray) -> np.ndarray:
        """Map intensities to uint8 grey values."""
        return (np.clip((values - self.low) / (self.high - self.low), 0, 1) * 255).round().astype(np.uint8)


def choose_window(scan: Scan, structure: np.ndarray) -> Window:
    """Choose the grey window for a scan's first channel, or for a picture's colours.

    A scan is taken for CT if it holds air at about -1000. The median inside ``structure`` then selects the window.
    """
    voxels = scan.data[0]
    if scan.geometry.is_picture and scan.data.max() <= 255:
        return Window(0, 255, "as stored")
    step = max(round((voxels.size / 2**20) ** (1 / scan.geometry.dims)), 1)
    subsample = voxels[::step, ::step, ::step]
    if np.mean(np.abs(subsample + 1000) < 100) > 0.01:
        median = np.median(voxels[structure]) if structure.any() else 0
        name, level, width = next(window[1:] for window in _CT_WINDOWS if median <= window[0])
        return Window(level - width / 2, level + width / 2, f"{name}, level {level}, width {width}")
    low, high = np.percentile(subsample, [0.5, 99.5]).tolist()
    if low == high:
        low, high = float(voxels.min()), max(float(voxels.max()), low + 1e-6)
    high += 0.15 * (high - low)  # overlays are hard to see on white
    return Window(low, high, f"{low:.4g} to {high:.4g}" + (", first channel" if len(scan.data) > 1 else ""))


@dataclass(frozen=True)
class _PlaneOrientation:
    """How to orient a volume to show one plane. Slices stay in the file's order, and nothing is resampled.

    Attributes:
        axes: the file's axes for its slices, rows and columns.
        steps: 1 or -1, the direction in which its rows and its columns run along theirs.
    """

    name: str
    letters: str
    axes: list[int]
    steps: list[int]

    def __call__(self, voxels: np.ndarray) -> np.ndarray:
        """Return a view of ``(i, j, k, ...)`` as ``(slices, rows, columns, ...)``."""
        return voxels.transpose(*self.axes, *range(3, voxels.ndim))[:, :: self.steps[0], :: self.steps[1]]

    def mark(self, region: RegionRecord, shape: Sequence[int]) -> RegionMark:
        """Locate a region in this plane, for a volume of this ``shape``."""
        through, *others = self.axes
        (top, bottom), (left, right) = (
            region.box[axis] if step > 0 else (shape[axis] - region.box[axis][1], shape[axis] - region.box[axis][0])
            for axis, step in zip(others, self.steps, strict=True)
        )
        start, stop = region.box[through]
        centre = region.centre_voxel[through]
        return RegionMark(first=start + 1, centre=centre + 1, last=stop, box=(left, top, right, bottom))


def _orientations(geometry: Geometry) -> Iterator[_PlaneOrientation]:
    """Yield the orientation of each plane whose slices are more than one voxel wide and high."""
    world, signs = nib.io_orientation(geometry.affine).T
    file_axes = np.argsort(world)
    for name, (through, across, down, letters) in _PLANES.items():
        axes = file_axes[[through, down, across]].tolist()
        if min(geometry.shape[axis] for axis in axes[1:]) > 1:
            steps = [-int(signs[axis]) for axis in axes[1:]]
            if geometry.dims == 3:
                yield _PlaneOrientation(name, letters, axes, steps)
            else:
                yield _PlaneOrientation("Image", "", axes, steps)


def slices_that_matter(uncertainty: np.ndarray, has_mask: np.ndarray, first: Sequence[int] = ()) -> list[int]:
    """Return the indices of a plane's slices in the order in which they are worth showing.

    The list starts with ``first``, or else with the most uncertain slice. Each next one has the largest product of its
    uncertainty and its distance from those already chosen.

    Args:
        uncertainty: each slice's summed uncertainty.
        has_mask: whether the mask is in each slice. Without any mask, the reader has to look for the structure, so
            every slice matters alike.
    """
    indices = np.arange(len(uncertainty))
    searched = has_mask if has_mask.any() else np.ones_like(has_mask)
    share = uncertainty / max(uncertainty.max(), 1e-12)
    weight = np.where(searched, np.maximum(share, 0.1), share * (share > 0.02))
    start = int(uncertainty.argmax()) if uncertainty.any() else int(indices[searched][searched.sum() // 2])
    chosen = list(dict.fromkeys(first)) or [start]
    distance = np.abs(indices[:, None] - chosen).min(axis=1)
    while True:
        eligible = has_mask | (len(chosen) < FIRST_SLICES)
        worth = weight * distance * eligible
        if not worth.any():
            return chosen
        chosen.append(int(worth.argmax()))
        distance = np.minimum(distance, np.abs(indices - chosen[-1]))


def _outlines(shown: np.ndarray, classes: Sequence[Sequence[int]]) -> Outlines:
    """Trace each class in a slice of labels ``(height, width)``, or of class channels ``(height, width, C)``."""
    if shown.ndim == 3:
        return [images.outlines(channel > 0) for channel in np.moveaxis(shown, -1, 0)]
    shown = np.ascontiguousarray(shown)
    present = set(np.unique(shown[shown > 0]).tolist())
    return [images.outlines(is_among(shown, labels)) if present.intersection(labels) else [] for labels in classes]


def cut_slices(
    geometry: Geometry,
    scan: Scan | None,
    mask: np.ndarray,
    classes: Sequence[Sequence[int]],
    maps: dict[str, np.ndarray],
    *,
    regions: Sequence[RegionRecord] = (),
    reference: np.ndarray | None = None,
    earlier: SliceImages | None = None,
    budget: float = CASES_BUDGET,
) -> SliceImages:
    """Draw the slices of a case in each plane: all that hold the mask, or as many as ``budget`` bytes allow.

    Args:
        mask: labels ``(i, j, k)``, or a channel for each class ``(C, i, j, k)``.
        classes: each class's labels.
        maps: ``uncertainty``, and under a policy ``calibrated_error``.
        reference: the true labels, or a channel for each class.
        earlier: in the place of a scan that is gone, slices that still show it.
    """
    labels = np.moveaxis(mask, 0, -1) if mask.ndim == 4 else mask
    if reference is not None and reference.ndim == 4:
        reference = np.moveaxis(reference, 0, -1)
    structure = (mask.max(axis=0) if mask.ndim == 4 else mask) > 0
    window = choose_window(scan, structure) if scan else None
    earlier_planes = earlier.planes if earlier else []
    earlier_slices = {(plane.name, image.number - 1): image for plane in earlier_planes for image in plane.slices}

    def cut(orient: _PlaneOrientation, index: int, rank: int) -> Slice:
        map_slices = {name: orient(values)[index] for name, values in maps.items()}
        pixels = None
        if scan and window:
            in_colour = geometry.is_picture and len(scan.data) == 3
            pixels = window.apply(orient(np.moveaxis(scan.data, 0, -1) if in_colour else scan.data[0])[index])
        shrinks = rank < FIRST_SLICES and max(map_slices["uncertainty"].shape) > SMALL
        sharp = images.layers(pixels, map_slices, SHARP)
        small = images.layers(pixels, map_slices, SMALL) if shrinks else None
        if before := earlier_slices.get((orient.name, index)):
            sharp.scan = before.layers.scan
            if small:
                small = small.model_copy(update={"scan": (before.small or before.layers).scan})
        return Slice(
            number=index + 1,
            layers=sharp,
            small=small,
            outlines=_outlines(orient(labels)[index], classes),
            reference=None if reference is None else _outlines(orient(reference)[index], classes),
        )

    orientations = list(_orientations(geometry))
    planes, orders = [], []
    for orient in orientations:
        through, down, across = orient.axes
        marks = [orient.mark(region, geometry.shape) for region in regions]
        has_mask = orient(structure).max(axis=(1, 2))
        has_either = has_mask
        if reference is not None:
            has_either = has_mask | orient(reference).any(axis=tuple(range(1, reference.ndim)))
        uncertainty = orient(maps["uncertainty"]).sum(axis=(1, 2))
        order = slices_that_matter(uncertainty, has_either, [mark.centre - 1 for mark in marks])
        if earlier_slices:  # take the nearest slices that still show the scan
            available = np.array([index for name, index in earlier_slices if name == orient.name])
            order = list(dict.fromkeys(available[np.abs(available - np.c_[order]).argmin(axis=1)].tolist()))
        orders.append(order)
        planes.append(
            Plane(
                name=orient.name,
                size=(geometry.shape[across], geometry.shape[down]),
                spacing=(geometry.spacing[across], geometry.spacing[down]),
                letters=orient.letters,
                count=geometry.shape[through],
                box=images.rectangle(orient(structure).max(axis=0)),
                slices=[],
                regions=marks,
                with_mask=int(has_mask.sum()),
            )
        )
    wanted = [
        (plane, orient, index, rank)
        for rank, indices in enumerate(itertools.zip_longest(*orders))
        for orient, plane, index in zip(orientations, planes, indices, strict=True)
        if index is not None
    ]
    with closing(parallel_map(lambda job: cut(*job[1:]), wanted, geometry.shape)) as drawn:
        for plane, _, _, rank in wanted:
            if rank >= FIRST_SLICES and budget <= 0:
                break
            plane.slices.append(next(drawn))
            budget -= size_of(plane.slices[-1])
    earlier_window = earlier.window if earlier else None
    return SliceImages(window=window.name if window else earlier_window, planes=planes)
