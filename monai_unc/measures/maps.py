"""Voxel maps. Each is float32 on the statistics' device, and higher means less certain unless it says otherwise."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from monai_unc.measures.statistics import Activation, ClassStatistics, entropy_term

#: The maps with a volume for each class. Each is a field of `ClassStatistics`.
CLASS_MAPS = ("mean", "std")


def _combined(
    classes: Sequence[ClassStatistics],
    part: Callable[[ClassStatistics], Tensor],
    combine: Callable[[Tensor, Tensor], Tensor] = torch.maximum,
) -> Tensor:
    """Combine every class's ``part`` into one volume, which is 0 where no class is possible."""
    shape = classes[0].voxels.shape
    result = torch.zeros(math.prod(shape), device=classes[0].voxels.index.device)
    for channel in classes:
        result[channel.voxels.index] = combine(result[channel.voxels.index], part(channel))
    return result.view(shape)


def uncertainty(classes: Sequence[ClassStatistics], activation: Activation) -> Tensor:
    """The largest per-class standard deviation: 0 to 0.5."""
    return _combined(classes, lambda one: one.std)


def probability_range(classes: Sequence[ClassStatistics], activation: Activation) -> Tensor:
    """The largest per-class gap between the highest and lowest sample: 0 to 1."""
    return _combined(classes, lambda one: one.maximum.float() - one.minimum)


def entropy(classes: Sequence[ClassStatistics], activation: Activation) -> Tensor:
    """Entropy of the mean probabilities in nats. Sigmoid: the largest binary entropy."""
    combine = torch.add if activation == "softmax" else torch.maximum
    return _combined(classes, lambda one: _entropy_of(one.mean, activation), combine)


def mutual_information(classes: Sequence[ClassStatistics], activation: Activation) -> Tensor:
    """Entropy of the mean less the mean entropy in nats. Sigmoid: the largest over channels."""
    combine = torch.add if activation == "softmax" else torch.maximum
    return _combined(classes, lambda one: (_entropy_of(one.mean, activation) - one.entropy).clip(min=0), combine)


def _entropy_of(probabilities: Tensor, activation: Activation) -> Tensor:
    within = probabilities.clip(0, 1)
    return entropy_term(within) if activation == "softmax" else entropy_term(within) + entropy_term(1 - within)


def class_error(mean: Tensor, mask: Tensor, activation: Activation) -> Tensor:
    """One channel's chance that the mask is wrong. The largest over the channels is ``error_probability``.

    For a softmax that is one minus the probability of the mask's label. Each channel of a sigmoid is a yes or no.

    Args:
        mean, mask: the channel's probability, and where the mask has it.
    """
    return torch.where(mask, 1 - mean, mean if activation == "sigmoid" else 0).clip_(0, 1)


def error_probability(classes: Sequence[ClassStatistics], activation: Activation) -> Tensor:
    """For the network's own mask, before any postprocessing."""
    return _combined(classes, lambda one: class_error(one.mean, one.predicted, activation))


#: The maps of one volume that need the samples alone.
SAMPLE_MAPS: dict[str, Callable[[Sequence[ClassStatistics], Activation], Tensor]] = {
    "uncertainty": uncertainty,
    "entropy": entropy,
    "mutual_information": mutual_information,
    "range": probability_range,
}
