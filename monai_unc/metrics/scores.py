"""Image-level scores: plain functions for one class, and the way from running statistics to a case's scores.

The functions take NumPy arrays or tensors. An undefined score is None.

Equation numbers are those of Lin et al., *Fuzzy Uncertainty-based Out-of-Distribution Detection Algorithm for
Semantic Segmentation*.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from scipy import ndimage
from scipy.spatial import KDTree
from torch import Tensor

from monai_unc.machine import parallel_map, releasing_memory
from monai_unc.metrics.boxes import VoxelSet
from monai_unc.metrics.statistics import ClassStatistics

Array = np.ndarray | Tensor

#: The number of depth groups, from the rim of a region to its deepest point.
_GROUPS = 10
#: A region is scattered if it fills less than this share of its box: ribs, or an organ with a stray voxel far away.
_SCATTERED = 0.02


class FuzzyBand(NamedTuple):
    """FIU-OD's interval fuzzy set, from the rim inwards, over the groups that hold a voxel."""

    depth: list[float]  #: each group's inner limit, as a share of the greatest depth
    lower: list[float]  #: the lower membership function
    upper: list[float]  #: the upper membership function


def depth_groups(region: np.ndarray, spacing: Sequence[float]) -> np.ndarray:
    """Number the voxels of a region from 1 at its rim to 10 at its deepest point, and the rest 0 (algorithm 1).

    Depth is the distance in mm to the nearest voxel outside the region, or to the image's edge if there is none.

    Args:
        region: boolean, ``(*spatial)``. Singleton axes do not count as a direction.
        spacing: voxel size in mm along each axis.
    """
    groups = np.zeros(region.shape, np.uint8)
    if not region.any():
        return groups
    (box,) = ndimage.find_objects(region.astype(np.uint8))
    box = tuple(slice(max(side.start - 1, 0), side.stop + 1) for side in box)
    inside = np.atleast_1d(region[box].squeeze())
    sampling = [step for step, size in zip(spacing, region[box].shape, strict=True) if size > 1] or [1.0]
    depth = _depths(np.pad(inside, 1) if inside.all() else inside, np.array(sampling))
    # Depths often lie exactly on a group's limit, where rounding in a header's spacing must not move them.
    groups[box][region[box]] = np.ceil(depth / depth.max() * _GROUPS * (1 - 1e-6))
    return groups


def _depths(inside: np.ndarray, spacing: np.ndarray) -> np.ndarray:
    """Return the distance from each voxel inside, in the array's order, to the nearest voxel outside."""
    voxels = np.nonzero(inside)
    if len(voxels[0]) < _SCATTERED * inside.size:
        rim = ndimage.binary_dilation(inside) & ~inside
        return KDTree(np.argwhere(rim) * spacing).query(np.transpose(voxels) * spacing)[0]
    # SciPy would work out the distances of the whole box, which takes as long again as finding the nearest voxels.
    nearest = ndimage.distance_transform_edt(inside, spacing, return_distances=False, return_indices=True)
    return np.sqrt(sum(((to[inside] - at) * step) ** 2 for to, at, step in zip(nearest, voxels, spacing, strict=True)))


def _tensor(values: Array) -> Tensor:
    return values if isinstance(values, Tensor) else torch.from_numpy(np.array(values))


def _group_means(values: Array, groups: Array) -> tuple[np.ndarray, np.ndarray]:
    """Return the groups that hold a voxel, and the mean of the values in each."""
    inside = _tensor(groups) > 0
    members = _tensor(groups)[inside].long()
    sums = torch.zeros(_GROUPS + 1, dtype=torch.double, device=members.device)
    sums.index_add_(0, members, _tensor(values)[inside].double())
    counts = members.bincount().cpu().numpy()
    held = np.flatnonzero(counts)
    return held, sums.cpu().numpy()[held] / counts[held]


def fuzzy_band(minimum: Array, maximum: Array, groups: Array) -> FuzzyBand:
    """Return FIU-OD's membership functions (eq. 1), each 0 to 1, or empty for an empty region.

    Args:
        minimum, maximum: the lowest and highest probability of each voxel over the samples, ``(*spatial)``.
        groups: `depth_groups` of the region where the mean probability exceeds 0.5.
    """
    held, lower = _group_means(minimum, groups)
    _, upper = _group_means(maximum, groups)
    return FuzzyBand((held / _GROUPS).tolist(), lower.tolist(), upper.tolist())


def fiu_od(minimum: Array, maximum: Array, groups: Array) -> float | None:
    """Return the mean width of the fuzzy band (eq. 2): 0 to 1, higher is less certain, None for an empty region.

    Args:
        minimum, maximum: the lowest and highest probability of each voxel over the samples, ``(*spatial)``.
        groups: `depth_groups` of the region where the mean probability exceeds 0.5.
    """
    band = fuzzy_band(minimum, maximum, groups)
    return float(np.subtract(band.upper, band.lower).mean()) if band.depth else None


def fiu_sq(mean: Array, groups: Array) -> float | None:
    """Return one minus the root mean square of ``2 mu - 1`` over the groups' mean probabilities ``mu`` (eq. 6).

    0 to 1, higher is less certain, None for an empty region.

    Args:
        mean: each voxel's mean probability over the samples, ``(*spatial)``.
        groups: `depth_groups` of the region where the mean probability exceeds 0.5.
    """
    _, means = _group_means(mean, groups)
    return float(1 - np.sqrt(np.mean((2 * means - 1) ** 2))) if len(means) else None


def ape(entropy_term: Array, region: Array) -> float | None:
    """Return the average pixel entropy (eq. 4 and 5): the region's mean of the samples' mean ``-p ln p``.

    0 to 1/e nats, higher is less certain, None for an empty region.

    Args:
        entropy_term: each voxel's mean of ``-p ln p`` over the samples, ``(*spatial)``.
        region: boolean ``(*spatial)``, the voxels to average.
    """
    return float(_tensor(entropy_term)[_tensor(region)].double().mean()) if region.any() else None


def cv(volumes: Sequence[float] | np.ndarray) -> float | None:
    """Return the coefficient of variation of the samples' volumes, in population form (eq. 3).

    0 or more, higher is less certain, None if every sample is empty.

    Args:
        volumes: ``(N,)``, in any unit.
    """
    mean = np.mean(volumes)
    return float(np.std(volumes) / mean) if mean > 0 else None


def pairwise_dice(masks: np.ndarray) -> float | None:
    """Return the mean Dice over all pairs of samples (Zenk et al. 2025): 0 to 1, higher is *more* certain.

    Two empty masks have Dice 1. None for fewer than two samples.

    Args:
        masks: ``(N, ...)``, boolean or as bytes from ``numpy.packbits``.
    """
    bits = masks.reshape(len(masks), -1).astype(np.uint8, copy=False)
    bits = bits[:, bits.any(axis=0)]
    return _mean_dice(np.array([np.bitwise_count(mask & bits).sum(axis=1, dtype=np.int64) for mask in bits]))


def _mean_dice(overlaps: np.ndarray) -> float | None:
    """Return `pairwise_dice` from ``(N, N)``, the number of voxels that each two masks share."""
    if len(overlaps) < 2:
        return None
    first, second = np.triu_indices(len(overlaps), 1)
    total = overlaps[first, first] + overlaps[second, second]
    return float(np.divide(2 * overlaps[first, second], total, out=np.ones(len(total)), where=total > 0).mean())


def soft_dice(probability: Array, mask: Array) -> float | None:
    """Return the Dice of the unperturbed probability and its own mask, a score that needs no samples.

    0 to 1, higher is *more* certain, None for an empty mask.

    Args:
        probability: of one class, ``(*spatial)``.
        mask: boolean ``(*spatial)``, where the model predicts that class.
    """
    if not mask.any():
        return None
    inside = _tensor(probability)[_tensor(mask)]
    return float(2 * inside.sum(dtype=torch.double) / (_tensor(probability).sum(dtype=torch.double) + len(inside)))


@dataclass(frozen=True)
class ClassSamples:
    """What the scores of one class are computed from.

    Attributes:
        mean, minimum, maximum, entropy_term: of the samples, for each voxel of the structure.
        groups: the depth group of each of those voxels, from 1.
        overlaps: how many voxels each two samples' masks share.
        probability, mask: of the unperturbed pass. One more entry holds the probability of all other voxels.
    """

    mean: Tensor
    minimum: Tensor
    maximum: Tensor
    entropy_term: Tensor
    groups: Tensor
    overlaps: np.ndarray
    probability: Tensor
    mask: Tensor


@dataclass(frozen=True)
class Score:
    """One kind of score. ``title`` and ``meaning`` are for the report; ``compute`` gives None where it is undefined."""

    title: str
    meaning: str
    compute: Callable[[ClassSamples], float | None]
    higher_is_better: bool = False


#: Every score of a class. A new row here reaches the records, the table, policies, `evaluate` and the report.
SCORES = {
    "fiu_od": Score(
        "FIU-OD",
        "Fuzzy uncertainty for out-of-distribution detection: how much the mask's probabilities vary between samples.",
        lambda samples: fiu_od(samples.minimum, samples.maximum, samples.groups),
    ),
    "cv": Score(
        "CV",
        "Coefficient of variation: the deviation of the samples' volumes, over their mean.",
        lambda samples: cv(samples.overlaps.diagonal()),
    ),
    "ape": Score(
        "APE",
        "The mean entropy of the probabilities inside the mask.",
        lambda samples: ape(samples.entropy_term, samples.groups > 0),
    ),
    "fiu_sq": Score(
        "FIU-SQ",
        "How near to one half the probabilities inside the mask are.",
        lambda samples: fiu_sq(samples.mean, samples.groups),
    ),
    "pairwise_dice": Score(
        "Pairwise Dice",
        "The mean Dice between two samples.",
        lambda samples: _mean_dice(samples.overlaps),
        higher_is_better=True,
    ),
    "soft_dice": Score(
        "Soft Dice",
        "The model's own confidence, without sampling.",
        lambda samples: soft_dice(samples.probability, samples.mask),
        higher_is_better=True,
    ),
}


def higher_is_better(name: str) -> bool:
    """Whether a higher value of this score means more certainty. False for a name that is not in `SCORES`."""
    return name in SCORES and SCORES[name].higher_is_better


@dataclass(frozen=True)
class ClassScores:
    """One class's scores by name, and its fuzzy band."""

    scores: dict[str, float | None]
    band: FuzzyBand


@dataclass(frozen=True)
class Scores:
    """The scores of one case, with ``classes`` keyed by output channel."""

    classes: dict[int, ClassScores]

    @property
    def case(self) -> dict[str, float | None]:
        """Each score's mean over the classes where it is defined."""
        means: dict[str, float | None] = {}
        for name in SCORES:
            values = (channel.scores[name] for channel in self.classes.values())
            defined = [value for value in values if value is not None]
            means[name] = float(np.mean(defined)) if defined else None
        return means


def summarise(classes: Mapping[int, ClassStatistics], spacing: Sequence[float]) -> Scores:
    """Score these classes. ``spacing`` is the voxel size in mm along each spatial axis."""
    if not classes:
        return Scores({})
    grid = next(iter(classes.values())).voxels
    structures = {channel: _structure(statistics) for channel, statistics in classes.items()}
    volumes = (voxels.in_box(inside[inside]).cpu().numpy() for inside, voxels in structures.values())
    by_scipy = parallel_map(partial(depth_groups, spacing=spacing), volumes, grid.shape)
    grouped = releasing_memory(by_scipy, grid.index.device)
    return Scores(
        {
            channel: _score(classes[channel], inside, voxels.from_box(groups))
            for (channel, (inside, voxels)), groups in zip(structures.items(), grouped, strict=True)
        }
    )


def _structure(statistics: ClassStatistics) -> tuple[Tensor, VoxelSet]:
    """Return which of a class's voxels the scores look at, and where those lie."""
    inside = statistics.mean > 0.5
    if not inside.any():
        inside = statistics.predicted  # a class that sampling erases is at its least certain, and must not drop out
    return inside, VoxelSet(statistics.voxels.shape, statistics.voxels.index[inside])


def _score(statistics: ClassStatistics, inside: Tensor, groups: Tensor) -> ClassScores:
    elsewhere = (statistics.mass - statistics.baseline.sum(dtype=torch.double)).float()
    samples = ClassSamples(
        **{name: getattr(statistics, name)[inside] for name in ("mean", "minimum", "maximum", "entropy_term")},
        groups=groups,
        overlaps=statistics.overlaps,
        probability=torch.cat([statistics.baseline, elsewhere[None]]),
        mask=torch.cat([statistics.predicted, inside.new_zeros(1)]),
    )
    values = {name: score.compute(samples) for name, score in SCORES.items()}
    return ClassScores(values, fuzzy_band(samples.minimum, samples.maximum, groups))
