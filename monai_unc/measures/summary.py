"""From running statistics to the scores of each class and of the case."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from monai_unc.measures import scores
from monai_unc.measures.scores import FuzzyBand
from monai_unc.measures.statistics import ClassStatistics


@dataclass(frozen=True)
class ClassSamples:
    """What the scores of one class are computed from. Arrays are ``(V,)``, over the voxels that were sampled.

    Attributes:
        groups: each voxel's depth group within the structure, from 1; 0 outside it.
        masks: each sample's mask, packed into bits.
        probability, mask: of the unperturbed pass. One more entry holds the probability of all other voxels.
    """

    mean: np.ndarray
    minimum: np.ndarray
    maximum: np.ndarray
    entropy_term: np.ndarray
    groups: np.ndarray
    masks: np.ndarray
    probability: np.ndarray
    mask: np.ndarray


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
        lambda each: scores.cv(scores.count_bits(each.masks)),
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
        lambda each: scores.pairwise_dice(each.masks),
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
    return Scores({channel: _score(each, spacing) for channel, each in classes.items()})


def _score(own: ClassStatistics, spacing: Sequence[float]) -> ClassScores:
    inside = own.mean > 0.5
    if not inside.any():
        inside = own.predicted  # a class that sampling erases is at its least certain, and must not drop out
    groups = own.region.from_box(scores.depth_groups(own.region.in_box(inside), spacing))
    elsewhere = np.float32(own.mass - own.baseline.sum(dtype=np.float64))
    one_pass = np.append(own.baseline, elsewhere), np.append(own.predicted, False)
    samples = ClassSamples(own.mean, own.minimum, own.maximum, own.entropy_term, groups, own.masks, *one_pass)
    values = {name: score.compute(samples) for name, score in SCORES.items()}
    return ClassScores(values, scores.fuzzy_band(own.minimum, own.maximum, groups))
