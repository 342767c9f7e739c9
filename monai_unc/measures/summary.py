"""From running statistics to the scores of each class and of the case."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from monai_unc.measures import scores
from monai_unc.measures.region import Region
from monai_unc.measures.scores import FuzzyBand
from monai_unc.measures.statistics import RunningStatistics, hard_masks

SCORE_NAMES = ("fiu_od", "cv", "ape", "fiu_sq", "pairwise_dice", "soft_dice")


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
        for name in SCORE_NAMES:
            defined = [value for each in self.classes.values() if (value := each.scores[name]) is not None]
            means[name] = float(np.mean(defined)) if defined else None
        return means


def summarise(
    statistics: RunningStatistics, baseline: Tensor, mass: Tensor, region: Region, spacing: Sequence[float]
) -> Scores:
    """Score every foreground class.

    Args:
        statistics: of the samples on ``region``, ``(C, V)``.
        baseline: the unperturbed probabilities there.
        mass: their sum over the whole image, ``(C,)``.
        spacing: voxel size in mm along each spatial axis.
    """
    predicted = hard_masks(baseline, statistics.activation)
    tensors = (statistics.mean, statistics.minimum, statistics.maximum, statistics.entropy_term, baseline, predicted)
    classes = {}
    for channel in statistics.foreground:
        mean, minimum, maximum, entropy_term, probability, mask = (each[channel].cpu().numpy() for each in tensors)
        inside = statistics.mean[channel] > 0.5
        if not inside.any():
            inside = predicted[channel]  # a class that sampling erases is at its least certain, and must not drop out
        in_box = scores.depth_groups(region.in_box(inside).cpu().numpy(), spacing)
        groups = region.from_box(torch.from_numpy(in_box)).numpy()
        masks = statistics.masks(channel)
        elsewhere = np.float32(mass[channel].item() - probability.sum(dtype=np.float64))
        values = {
            "fiu_od": scores.fiu_od(minimum, maximum, groups),
            "cv": scores.cv(scores.count_bits(masks)),
            "ape": scores.ape(entropy_term, groups > 0),
            "fiu_sq": scores.fiu_sq(mean, groups),
            "pairwise_dice": scores.pairwise_dice(masks),
            "soft_dice": scores.soft_dice(np.append(probability, elsewhere), np.append(mask, False)),
        }
        classes[channel] = ClassScores(values, scores.fuzzy_band(minimum, maximum, groups))
    return Scores(classes)
