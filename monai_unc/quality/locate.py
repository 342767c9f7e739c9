"""From a case's mask and saved maps to its calibrated error map, and the few regions that are most worth a look."""

import heapq
import itertools
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass

import nibabel as nib
import numpy as np
from scipy import ndimage

from monai_unc.io.scan import Geometry
from monai_unc.machine import parallel_map, releasing_memory
from monai_unc.metrics.boxes import Box, ClassMasks, box_around, box_shape, flat_positions, widened
from monai_unc.metrics.shapes import MaskMeasures
from monai_unc.quality.error_map import (
    ClassErrors,
    MaskOnScan,
    by_samples,
    class_inputs,
    local_mean,
    on_scale,
    with_policy,
)
from monai_unc.quality.evidence import ErrorScale
from monai_unc.quality.policy import Policy
from monai_unc.records.results import CaseRecord, RegionKind, RegionRecord
from monai_unc.records.saved import SavedMaps

MOST_REGIONS = 5
#: A voxel is in doubt from the first chance on, and a part or piece is suspect from the second.
_IN_DOUBT, _SUSPECT = 0.1, 0.35
#: As shares of the side of a cube of the class's size: half the thickness from which doubt is more than an unsure
#: border, and how far a stretch of border reaches.
_THICK, _STRETCH = 0.06, 0.25
#: No region marks more than this share of all classes together; of a larger one, its likeliest part is marked.
_LARGEST = 0.3
_CONNECTED = np.ones((3, 3, 3))
#: The words say only where the doubt lies, because the mask is right in about half of such regions.
REGION_KINDS = {"missing": "doubt outside the mask", "spurious": "doubt inside the mask", "border": "unsure border"}


@dataclass(frozen=True, eq=False)
class SuspectRegion:
    """A part of the scan in which the mask is probably wrong about one class.

    Attributes:
        voxels: flat positions in the scan. ``centre`` is the one in the thick of the doubt.
        importance: the wrong voxels to expect, over the root of the class's size, so that small classes count too.
        whole_size: its number of voxels before it was cut down to ``voxels``.
    """

    kind: RegionKind
    class_name: str
    voxels: np.ndarray
    centre: int
    importance: float
    whole_size: int


def find_regions(mask: MaskOnScan, classes: Iterable[ClassErrors], flagged: Collection[str]) -> list[SuspectRegion]:
    """Find up to `MOST_REGIONS` regions: those of the ``flagged`` classes first, and otherwise the most important."""
    sizes = []

    def worth(errors: ClassErrors) -> tuple[bool, float]:
        sizes.append(errors.usual_voxels)
        return errors.name in flagged, float(np.square(errors.chance).sum()) / _size(errors) ** 0.5

    worst = heapq.nlargest(2 * MOST_REGIONS, releasing_memory(classes), key=worth)
    largest = max(_LARGEST * sum(sizes), 1) if any(sizes) else np.inf
    by_class = parallel_map(lambda errors: list(_regions_of_class(mask, errors, largest)), worst, mask.classes.shape)
    candidates = itertools.chain(*by_class)
    regions: list[SuspectRegion] = []
    for region in sorted(candidates, key=lambda region: (region.class_name not in flagged, -region.importance)):
        # What one class may have too much, its neighbour may lack.
        if len(regions) < MOST_REGIONS and all(
            np.isin(region.voxels, chosen.voxels).mean() < 0.3 for chosen in regions
        ):
            regions.append(region)
    return regions


def _size(errors: ClassErrors) -> float:
    """Return the class's size in voxels: its usual one, or the number of wrong voxels to expect if that is larger."""
    return max(errors.usual_voxels, float(errors.chance.sum()), 1)


def _regions_of_class(mask: MaskOnScan, errors: ClassErrors, largest: float) -> Iterator[SuspectRegion]:
    """Yield a class's missing parts, its spurious parts, and then up to two stretches of unsure border.

    No region has more than ``largest`` voxels, and no voxel's chance counts for two of them.
    """
    shape, size = mask.classes.shape, _size(errors)
    kept = errors.chance >= _IN_DOUBT
    if not kept.any():
        return
    indices = np.unravel_index(errors.voxels[kept], shape)
    thick = mask.reach(size, _THICK)
    box = widened(box_around(indices), thick + 1, shape)
    chance = np.zeros(box_shape(box), np.float32)
    chance[*(along - side.start for along, side in zip(indices, box, strict=True))] = errors.chance[kept]
    inside = mask.classes.within(errors.name, box)
    depth = local_mean(chance, 2 * thick)

    def region(kind: RegionKind, part: Box, selected: np.ndarray) -> SuspectRegion:
        whole_size = int(np.count_nonzero(selected))
        selected = _shrink_to(selected, depth[part], largest)
        in_box = tuple(at + side.start for at, side in zip(selected.nonzero(), part, strict=True))
        voxels = flat_positions(in_box, box, shape)
        weight = float(chance[part][selected].sum()) / size**0.5 * (0.25 if kind == "border" else 1)
        centre = (local_mean(chance[part] * selected, thick) * depth[part])[selected].argmax()
        chance[part][selected] = 0
        return SuspectRegion(kind, errors.name, voxels, int(voxels[centre]), weight, whole_size)

    suspect = chance >= _SUSPECT
    near_mask = ndimage.maximum_filter(inside, 2 * mask.axes + 1)
    missing = _thick_parts(suspect & ~inside, thick) | _pieces_apart_from(suspect & ~inside, near_mask)
    spurious = _thick_parts(suspect & inside, thick) | (_doubtful_pieces(inside, chance) & (chance > 0))
    parts: dict[RegionKind, np.ndarray] = {"missing": missing, "spurious": spurious}
    for kind, voxels in parts.items():
        yield from (region(kind, part, piece) for part, piece in _heaviest_pieces(voxels, chance))
    chance *= ndimage.maximum_filter(near_mask & ~ndimage.minimum_filter(inside, 2 * mask.axes + 1), 4 * thick + 1)
    stretch = mask.reach(size, _STRETCH)
    for _ in range(2):
        if chance.any():
            peak = np.unravel_index((local_mean(chance, stretch) * (chance > 0)).argmax(), chance.shape)
            part = widened(tuple(slice(int(at), int(at) + 1) for at in peak), stretch, chance.shape)
            yield region("border", part, chance[part] > 0)
            chance[widened(part, stretch, chance.shape)] = 0


def _thick_parts(voxels: np.ndarray, reach: np.ndarray) -> np.ndarray:
    """Select the parts of ``voxels`` that nearly fill a box of this reach."""
    return voxels & ndimage.maximum_filter(local_mean(voxels.view(np.uint8), reach) > 0.8, 2 * reach + 1)


def _pieces_apart_from(voxels: np.ndarray, other: np.ndarray) -> np.ndarray:
    """Select the connected pieces of ``voxels`` that have no voxel of ``other``."""
    pieces, count = ndimage.label(voxels, _CONNECTED)
    return voxels & (np.bincount(pieces[other], minlength=count + 1) == 0)[pieces]


def _doubtful_pieces(inside: np.ndarray, chance: np.ndarray) -> np.ndarray:
    """Select the pieces of the mask whose mean chance is over a quarter. The largest piece needs a half."""
    pieces, count = ndimage.label(inside, _CONNECTED)
    sizes = np.bincount(pieces[inside], minlength=count + 1)
    wrong = np.bincount(pieces[inside], chance[inside], count + 1)
    return (wrong > np.where(sizes == sizes.max(), 0.5, 0.25) * sizes)[pieces]


def _heaviest_pieces(voxels: np.ndarray, chance: np.ndarray) -> Iterator[tuple[Box, np.ndarray]]:
    """Yield the connected pieces with the largest summed chance, each as its box and its voxels within that."""
    pieces, count = ndimage.label(voxels, _CONNECTED)
    weights = np.bincount(pieces[voxels], chance[voxels], count + 1)[1:]
    boxes = ndimage.find_objects(pieces)
    return ((boxes[n], pieces[boxes[n]] == n + 1) for n in np.argsort(-weights, kind="stable")[:MOST_REGIONS])


def _shrink_to(voxels: np.ndarray, depth: np.ndarray, largest: float) -> np.ndarray:
    """Cut a region of more than ``largest`` voxels down to the biggest piece of its deepest ones."""
    if np.count_nonzero(voxels) <= largest:
        return voxels
    kept = np.zeros(voxels.shape, bool)
    kept.ravel()[np.flatnonzero(voxels)[np.argsort(-depth[voxels], kind="stable")[: int(largest)]]] = True
    pieces = ndimage.label(kept, _CONNECTED)[0]
    return pieces == np.bincount(pieces[kept]).argmax()


@dataclass(frozen=True, eq=False)
class Located:
    """A case's record with its regions, and its calibrated error map: float32 ``(i, j, k)``, None without a policy."""

    record: CaseRecord
    regions: list[SuspectRegion]
    calibrated_error: np.ndarray | None


def locate(
    record: CaseRecord,
    mask: np.ndarray,
    geometry: Geometry,
    saved: SavedMaps,
    policy: Policy | None = None,
    measures: MaskMeasures | None = None,
) -> Located:
    """Find where a case's mask is probably wrong: its regions, and under a policy its calibrated error map.

    Args:
        record: with the policy's verdict.
        measures: of the mask, for a policy that keeps shapes. Another policy has nothing to add to the samples.
    """
    on_scan = MaskOnScan(
        ClassMasks(mask, record.class_labels), geometry.upright_affine, saved.box, saved.maps["one_pass"]
    )
    flagged = [name for name, class_record in record.classes.items() if class_record.review]
    classes = by_samples(on_scan, saved)
    calibrated = None
    if policy:
        calibrated = np.zeros(geometry.shape, np.float32)
        calibrated[saved.box] = saved.maps["error_probability"]
        if measures:
            classes = _calibrated(classes, calibrated, on_scan, measures, policy, record)
    judged = record.judged
    regions = find_regions(on_scan, (errors for errors in classes if errors.name in judged), flagged)
    listed = [_as_record(region, geometry, record.voxel_ml) for region in regions]
    return Located(record.model_copy(update={"regions": listed}), regions, calibrated)


def _calibrated(
    sampled: Iterator[ClassErrors],
    total: np.ndarray,
    mask: MaskOnScan,
    measures: MaskMeasures,
    policy: Policy,
    record: CaseRecord,
) -> Iterator[ClassErrors]:
    """Yield each class's errors under the policy, and write their chances into the map ``total`` along the way.

    They take the place of what ``total`` holds. Where classes meet, the largest counts; or in the background their sum,
    if a voxel can have only one class.
    """
    others = [case.evidence for case in policy.other_cases(record) if case.evidence and not case.empty]
    flat = total.ravel()
    replaced = np.zeros(total.size, bool)
    adds = ~mask.classes.any().ravel() if mask.classes.are_exclusive else np.zeros(total.size, bool)
    model = policy.error_model
    for errors in sampled:
        if isinstance(model, ErrorScale):
            errors = on_scale(errors, mask, model)
        if errors.name in measures.classes and (inputs := class_inputs(errors.name, mask, measures, others)):
            errors = with_policy(errors, inputs, None if isinstance(model, ErrorScale) else model, total.shape)
        before = flat[errors.voxels] * replaced[errors.voxels]
        both = np.where(adds[errors.voxels], before + errors.chance, np.maximum(before, errors.chance))
        flat[errors.voxels] = both.clip(0, 1)
        replaced[errors.voxels] = True
        yield errors


def _as_record(region: SuspectRegion, geometry: Geometry, voxel_ml: float | None) -> RegionRecord:
    centre = [int(index) for index in np.unravel_index(region.centre, geometry.shape)]
    box = box_around(np.unravel_index(region.voxels, geometry.shape))
    in_mm = nib.affines.apply_affine(geometry.affine, centre).round(2).tolist()
    return RegionRecord(
        kind=region.kind,
        class_name=region.class_name,
        voxels=region.whole_size,
        volume_ml=None if voxel_ml is None else round(region.whole_size * voxel_ml, 6),
        centre_voxel=centre,
        centre_mm=None if voxel_ml is None else in_mm,
        box=[(side.start, side.stop) for side in box],
    )


def region_text(region: RegionRecord) -> str:
    """Describe a region in a few words, such as "liver: unsure border (1.2 mL)"."""
    size = f"{region.voxels} px" if region.volume_ml is None else f"{float(f'{region.volume_ml:.2g}'):g} mL"
    return f"{region.class_name}: {REGION_KINDS[region.kind]} ({size})"
