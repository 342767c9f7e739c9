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


class Window(NamedTuple):
    low: float
    high: float
    name: str

    def apply(self, values: np.ndarray) -> np.ndarray:
        return (np.clip((values - self.low) / (self.high - self.low), 0, 1) * 255).round().astype(np.uint8)


def choose_window(scan: Scan, structure: np.ndarray) -> Window:
    """For the first channel, or a picture's colours. A scan is taken for CT if it holds air at about -1000."""
    voxels = scan.data[0]
    if scan.geometry.is_picture and scan.data.max() <= 255:
        return Window(0, 255, "as stored")
    step = max(round((voxels.size / 2**20) ** (1 / scan.geometry.dims)), 1)
    thinned = voxels[::step, ::step, ::step]
    if np.mean(np.abs(thinned + 1000) < 100) > 0.01:
        inside = np.median(voxels[structure]) if structure.any() else 0
        name, level, width = next(each[1:] for each in _CT_WINDOWS if inside <= each[0])
        return Window(level - width / 2, level + width / 2, f"{name}, level {level}, width {width}")
    low, high = np.percentile(thinned, [0.5, 99.5]).tolist()
    if low == high:
        low, high = float(voxels.min()), max(float(voxels.max()), low + 1e-6)
    high += 0.15 * (high - low)  # overlays are hard to see on white
    return Window(low, high, f"{low:.4g} to {high:.4g}" + (", first channel" if len(scan.data) > 1 else ""))


#: So many slices of each plane are drawn whatever the budget. Only these may lie outside the mask.
FIRST_SLICES = 16

#: With axes that run to the patient's left, back and feet: the axis that each plane steps along, those that run
#: rightwards and downwards on the screen, and the letters at its left, right, top and bottom.
_PLANES = {"Axial": (2, 0, 1, "RLAP"), "Coronal": (1, 0, 2, "RLSI"), "Sagittal": (0, 1, 2, "APSI")}


@dataclass(frozen=True)
class _Turning:
    """One plane. Slices stay in the file's order, and nothing is resampled.

    Attributes:
        axes: the file's axes for its slices, rows and columns.
        steps: 1 or -1, the direction in which its rows and its columns run along theirs.
    """

    name: str
    letters: str
    axes: list[int]
    steps: list[int]

    def __call__(self, voxels: np.ndarray) -> np.ndarray:
        """A view of ``(i, j, k, ...)``."""
        return voxels.transpose(*self.axes, *range(3, voxels.ndim))[:, :: self.steps[0], :: self.steps[1]]

    def mark(self, region: RegionRecord, shape: Sequence[int]) -> RegionMark:
        through, *others = self.axes
        (top, bottom), (left, right) = (
            region.box[axis] if step > 0 else (shape[axis] - region.box[axis][1], shape[axis] - region.box[axis][0])
            for axis, step in zip(others, self.steps, strict=True)
        )
        (start, stop), centre = region.box[through], region.centre_voxel[through]
        return RegionMark(first=start + 1, centre=centre + 1, last=stop, box=(left, top, right, bottom))


def _turnings(geometry: Geometry) -> Iterator[_Turning]:
    world, signs = nib.io_orientation(geometry.affine).T
    own = np.argsort(world)
    for name, (through, across, down, letters) in _PLANES.items():
        axes = own[[through, down, across]].tolist()
        if min(geometry.shape[axis] for axis in axes[1:]) > 1:
            steps = [-int(signs[axis]) for axis in axes[1:]]
            yield _Turning(name, letters, axes, steps) if geometry.dims == 3 else _Turning("Image", "", axes, steps)


def slices_that_matter(doubt: np.ndarray, held: np.ndarray, first: Sequence[int] = ()) -> list[int]:
    """``first`` or the most doubtful slice, and then each time the one with the most doubt furthest from those chosen.

    Args:
        doubt, held: each slice's summed uncertainty, and whether the mask is in it. Without any mask, the reader has
            to look for the structure, so every slice matters alike.
    """
    places = np.arange(len(doubt))
    searched = held if held.any() else np.ones_like(held)
    share = doubt / max(doubt.max(), 1e-12)
    weight = np.where(searched, np.maximum(share, 0.1), share * (share > 0.02))
    start = int(doubt.argmax()) if doubt.any() else int(places[searched][searched.sum() // 2])
    chosen = list(dict.fromkeys(first)) or [start]
    distance = np.abs(places[:, None] - chosen).min(axis=1)
    while (worth := weight * distance * (held | (len(chosen) < FIRST_SLICES))).any():
        chosen.append(int(worth.argmax()))
        distance = np.minimum(distance, np.abs(places - chosen[-1]))
    return chosen


def _outlines(shown: np.ndarray, classes: Sequence[Sequence[int]]) -> Outlines:
    """Of labels ``(height, width)``, or of a channel for each class ``(height, width, C)``."""
    if shown.ndim == 3:
        return [images.outlines(each > 0) for each in np.moveaxis(shown, -1, 0)]
    shown = np.ascontiguousarray(shown)
    present = set(np.unique(shown[shown > 0]).tolist())
    return [images.outlines(is_among(shown, each)) if present.intersection(each) else [] for each in classes]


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
    """Every slice of the mask, until ``budget`` bytes are drawn.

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
    window = scan and choose_window(scan, structure)
    kept = {
        (plane.name, each.number - 1): each for plane in (earlier.planes if earlier else ()) for each in plane.slices
    }

    def cut(turn: _Turning, index: int, rank: int) -> Slice:
        shown, pixels = {name: turn(values)[index] for name, values in maps.items()}, None
        if scan and window:
            in_colour = geometry.is_picture and len(scan.data) == 3
            pixels = window.apply(turn(np.moveaxis(scan.data, 0, -1) if in_colour else scan.data[0])[index])
        shrinks = rank < FIRST_SLICES and max(shown["uncertainty"].shape) > SMALL
        sharp, small = images.layers(pixels, shown, SHARP), images.layers(pixels, shown, SMALL) if shrinks else None
        if before := kept.get((turn.name, index)):
            sharp.scan = before.layers.scan
            small = small and small.model_copy(update={"scan": (before.small or before.layers).scan})
        return Slice(
            number=index + 1,
            layers=sharp,
            small=small,
            outlines=_outlines(turn(labels)[index], classes),
            reference=None if reference is None else _outlines(turn(reference)[index], classes),
        )

    turnings, planes, orders = list(_turnings(geometry)), [], []
    for turn in turnings:
        through, down, across = turn.axes
        marks, held = [turn.mark(each, geometry.shape) for each in regions], turn(structure).max(axis=(1, 2))
        either = held if reference is None else held | turn(reference).any(axis=tuple(range(1, reference.ndim)))
        doubt = turn(maps["uncertainty"]).sum(axis=(1, 2))
        order = slices_that_matter(doubt, either, [each.centre - 1 for each in marks])
        if kept:  # the nearest that still show the scan
            known = np.array([index for name, index in kept if name == turn.name])
            order = list(dict.fromkeys(known[np.abs(known - np.c_[order]).argmin(axis=1)].tolist()))
        orders.append(order)
        planes.append(
            Plane(
                name=turn.name,
                size=(geometry.shape[across], geometry.shape[down]),
                spacing=(geometry.spacing[across], geometry.spacing[down]),
                letters=turn.letters,
                count=geometry.shape[through],
                box=images.rectangle(turn(structure).max(axis=0)),
                slices=[],
                regions=marks,
                with_mask=int(held.sum()),
            )
        )
    wanted = [
        (plane, turn, index, rank)
        for rank, indices in enumerate(itertools.zip_longest(*orders))
        for turn, plane, index in zip(turnings, planes, indices, strict=True)
        if index is not None
    ]
    with closing(parallel_map(lambda place: cut(*place[1:]), wanted, geometry.shape)) as drawn:
        for plane, _, _, rank in wanted:
            if rank >= FIRST_SLICES and budget <= 0:
                break
            plane.slices.append(next(drawn))
            budget -= size_of(plane.slices[-1])
    return SliceImages(window=window.name if window else earlier.window if earlier else None, planes=planes)
