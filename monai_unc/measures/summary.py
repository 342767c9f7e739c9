"""From running statistics to the scores of each class and of the case."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from monai_unc.measures import scores
from monai_unc.measures.scores import FuzzyBand
from monai_unc.measures.statistics import ClassStatistics
from monai_unc.measures.voxel_set import VoxelSet
from monai_unc.parallel import parallel_map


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
    """``title`` and ``meaning`` are for the report. ``compute`` gives None where the score is undefined."""

    title: str
    meaning: str
    compute: Callable[[ClassSamples], float | None]
    higher_is_better: bool = False


#: Every score of a class. A new row here reaches the records, the table, policies, `evaluate` and the report.
SCORES = {
    "fiu_od": Score(
        "FIU-OD",
        "Fuzzy uncertainty for out-of-distribution detection: how much the mask's probabilities vary between samples.",
        lambda each: scores.fiu_od(each.minimum, each.maximum, each.groups),
    ),
    "cv": Score(
        "CV",
        "Coefficient of variation: the deviation of the samples' volumes, over their mean.",
        lambda each: scores.cv(each.overlaps.diagonal()),
    ),
    "ape": Score(
        "APE",
        "The mean entropy of the probabilities inside the mask.",
        lambda each: scores.ape(each.entropy_term, each.groups > 0),
    ),
    "fiu_sq": Score(
        "FIU-SQ",
        "How near to one half the probabilities inside the mask are.",
        lambda each: scores.fiu_sq(each.mean, each.groups),
    ),
    "pairwise_dice": Score(
        "Pairwise Dice",
        "The mean Dice between two samples.",
        lambda each: scores.mean_dice(each.overlaps),
        higher_is_better=True,
    ),
    "soft_dice": Score(
        "Soft Dice",
        "The model's own confidence, without sampling.",
        lambda each: scores.soft_dice(each.probability, each.mask),
        higher_is_better=True,
    ),
}


def higher_is_better(name: str) -> bool:
    return name in SCORES and SCORES[name].higher_is_better


@dataclass(frozen=True)
class ClassScores:
    scores: dict[str, float | None]
    band: FuzzyBand


@dataclass(frozen=True)
class Scores:
    """``classes`` is keyed by output channel. ``case`` is the mean over the classes where a score is defined."""

    classes: dict[int, ClassScores]

    @property
    def case(self) -> dict[str, float | None]:
        means: dict[str, float | None] = {}
        for name in SCORES:
            defined = [value for each in self.classes.values() if (value := each.scores[name]) is not None]
            means[name] = float(np.mean(defined)) if defined else None
        return means


def summarise(classes: Mapping[int, ClassStatistics], spacing: Sequence[float]) -> Scores:
    """Score these classes. ``spacing`` is the voxel size in mm along each spatial axis."""
    structures = {channel: _structure(statistics) for channel, statistics in classes.items()}
    volumes = (voxels.in_box(inside[inside]).cpu().numpy() for inside, voxels in structures.values())
    shape = next((statistics.voxels.shape for statistics in classes.values()), ())
    grouped = parallel_map(partial(scores.depth_groups, spacing=spacing), volumes, shape)  # by SciPy, on the host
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
    return ClassScores(values, scores.fuzzy_band(samples.minimum, samples.maximum, groups))
