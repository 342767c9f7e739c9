"""Choosing the slices that the report shows of a case, and turning them as radiologists read them."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass

import nibabel as nib
import numpy as np

from monai_unc.io.scan import Geometry, Scan
from monai_unc.machine import parallel_map
from monai_unc.metrics.boxes import is_among
from monai_unc.records.results import RegionRecord
from monai_unc.review.page import images
from monai_unc.review.page.greys import choose_window, greys_for
from monai_unc.review.page.images import (
    CASES_BUDGET,
    SHARP,
    SMALL,
    Outlines,
    Plane,
    RegionMark,
    Slice,
    SliceImages,
    size_of,
)

#: So many slices of each plane are drawn whatever the budget. Only these may lie outside the mask.
FIRST_SLICES = 16

#: With axes that run to the patient's left, back and feet: the axis that each plane steps along, those that run
#: rightwards and downwards on the screen, and the letters at its left, right, top and bottom.
_PLANES = {"Axial": (2, 0, 1, "RLAP"), "Coronal": (1, 0, 2, "RLSI"), "Sagittal": (0, 1, 2, "APSI")}


@dataclass(frozen=True)
class _PlaneOrientation:
    """How to orient a volume to show one plane. Slices stay in the file's order, and nothing is resampled.

    Attributes:
        axes: the file's axes for its slices, rows and columns.
        steps: 1 or -1, the direction in which its rows and its columns run along theirs.
        backwards: as in `Plane`.
    """

    name: str
    letters: str
    axes: list[int]
    steps: list[int]
    backwards: bool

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
            backwards = bool(signs[axes[0]] > 0)
            if geometry.dims == 3:
                yield _PlaneOrientation(name, letters, axes, steps, backwards)
            else:
                yield _PlaneOrientation("Image", "", axes, steps, backwards)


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


def _channels_last(mask: np.ndarray) -> np.ndarray:
    return np.moveaxis(mask, 0, -1) if mask.ndim == 4 else mask


def cut_slices(
    geometry: Geometry,
    scan: Scan | None,
    mask: np.ndarray,
    classes: Sequence[Sequence[int]],
    maps: dict[str, np.ndarray],
    *,
    regions: Sequence[RegionRecord] = (),
    wanted: Mapping[int, Sequence[int]] | None = None,
    reference: np.ndarray | None = None,
    original: np.ndarray | None = None,
    earlier: SliceImages | None = None,
    budget: float = CASES_BUDGET,
) -> SliceImages:
    """Draw the slices of a case in each plane: all that hold the mask, or as many as ``budget`` bytes allow.

    Args:
        mask: labels ``(i, j, k)``, or a channel for each class ``(C, i, j, k)``.
        classes: each class's labels.
        maps: ``uncertainty``, and under a policy ``calibrated_error``.
        wanted: for each axis of the file, the slices that matter most after those of the regions.
        reference: the true labels, or a channel for each class.
        original: the model's mask, if ``mask`` is a corrected one.
        earlier: in the place of a scan that is gone, slices that still show it.
    """
    labels = _channels_last(mask)
    given = {"reference": reference, "original": original}
    other_masks = {name: _channels_last(voxels) for name, voxels in given.items() if voxels is not None}
    structure = (mask.max(axis=0) if mask.ndim == 4 else mask) > 0
    window = choose_window(scan, structure) if scan else None
    greys = greys_for(window) if window else None
    earlier_planes = earlier.planes if earlier else []
    earlier_slices = {(plane.name, image.number - 1): image for plane in earlier_planes for image in plane.slices}

    def cut(orient: _PlaneOrientation, index: int, rank: int) -> Slice:
        map_slices = {name: orient(values)[index] for name, values in maps.items()}
        pixels = None
        if scan and greys:
            in_colour = geometry.is_picture and len(scan.data) == 3
            pixels = greys.encode(orient(np.moveaxis(scan.data, 0, -1) if in_colour else scan.data[0])[index])
        shrinks = rank < FIRST_SLICES and max(map_slices["uncertainty"].shape) > SMALL
        sharp = images.layers(pixels, map_slices, SHARP)
        small = images.layers(pixels, map_slices, SMALL) if shrinks else None
        if before := earlier_slices.get((orient.name, index)):
            sharp.scan = before.layers.scan
            if small:
                small = small.model_copy(update={"scan": (before.small or before.layers).scan})
        others = {name: _outlines(orient(voxels)[index], classes) for name, voxels in other_masks.items()}
        return Slice(
            number=index + 1,
            layers=sharp,
            small=small,
            outlines=_outlines(orient(labels)[index], classes),
            reference=others.get("reference"),
            original=others.get("original"),
            doubt=images.doubt_box(map_slices),
        )

    orientations = list(_orientations(geometry))
    planes, orders = [], []
    for orient in orientations:
        through, down, across = orient.axes
        marks = [orient.mark(region, geometry.shape) for region in regions]
        has_mask = orient(structure).max(axis=(1, 2))
        has_either = has_mask
        for voxels in other_masks.values():
            has_either = has_either | orient(voxels).any(axis=tuple(range(1, voxels.ndim)))
        uncertainty = orient(maps["uncertainty"]).sum(axis=(1, 2))
        first = [*(mark.centre - 1 for mark in marks), *(wanted or {}).get(through, ())]
        order = slices_that_matter(uncertainty, has_either, first)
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
                backwards=orient.backwards,
                axes=orient.axes,
                steps=orient.steps,
            )
        )
    jobs = [
        (plane, orient, index, rank)
        for rank, indices in enumerate(itertools.zip_longest(*orders))
        for orient, plane, index in zip(orientations, planes, indices, strict=True)
        if index is not None
    ]
    with closing(parallel_map(lambda job: cut(*job[1:]), jobs, geometry.shape)) as drawn:
        for plane, _, _, rank in jobs:
            if rank >= FIRST_SLICES and budget <= 0:
                break
            plane.slices.append(next(drawn))
            budget -= size_of(plane.slices[-1])
    if earlier and not window:
        return SliceImages(window=earlier.window, greys=earlier.greys, planes=planes)
    return SliceImages(window=window.name if window else None, greys=greys, planes=planes)
