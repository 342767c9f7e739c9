"""Voxel maps. Each is float32, and higher means less certain unless it says otherwise."""

import math
from collections.abc import Callable, Sequence

import numpy as np
from scipy.special import entr

from monai_unc.measures.statistics import Activation, ClassStatistics

#: The maps with a volume for each class. Each is a field of `ClassStatistics`.
CLASS_MAPS = ("mean", "std")


def _combined(
    classes: Sequence[ClassStatistics], part: Callable[[ClassStatistics], np.ndarray], combine: np.ufunc = np.maximum
) -> np.ndarray:
    shape = classes[0].region.shape
    result = np.zeros(math.prod(shape), np.float32)
    for each in classes:
        result[each.region.places] = combine(result[each.region.places], part(each))
    return result.reshape(shape)


def uncertainty(classes: Sequence[ClassStatistics], activation: Activation) -> np.ndarray:
    """The largest per-class standard deviation: 0 to 0.5."""
    return _combined(classes, lambda each: each.std)


def probability_range(classes: Sequence[ClassStatistics], activation: Activation) -> np.ndarray:
    """The largest per-class gap between the highest and lowest sample: 0 to 1."""
    return _combined(classes, lambda each: np.subtract(each.maximum, each.minimum, dtype=np.float32))


def entropy(classes: Sequence[ClassStatistics], activation: Activation) -> np.ndarray:
    """Entropy of the mean probabilities in nats. Sigmoid: the largest binary entropy."""
    combine = np.add if activation == "softmax" else np.maximum
    return _combined(classes, lambda each: _entropy_of(each.mean, activation), combine)


def mutual_information(classes: Sequence[ClassStatistics], activation: Activation) -> np.ndarray:
    """Entropy of the mean less the mean entropy in nats. Sigmoid: the largest over channels."""
    combine = np.add if activation == "softmax" else np.maximum
    return _combined(classes, lambda each: (_entropy_of(each.mean, activation) - each.entropy).clip(min=0), combine)


def _entropy_of(probabilities: np.ndarray, activation: Activation) -> np.ndarray:
    within = probabilities.clip(0, 1)
    return entr(within) if activation == "softmax" else entr(within) + entr(1 - within)


def class_error(mean: np.ndarray, mask: np.ndarray, activation: Activation) -> np.ndarray:
    """One channel's chance that the mask is wrong. The largest over the channels is ``error_probability``.

    For a softmax that is one minus the probability of the mask's label. Each channel of a sigmoid is a yes or no.

    Args:
        mean, mask: the channel's probability, and where the mask has it.
    """
    return np.where(mask, 1 - mean, mean if activation == "sigmoid" else np.float32(0)).clip(0, 1)


def error_probability(classes: Sequence[ClassStatistics], activation: Activation) -> np.ndarray:
    """For the network's own mask, before any postprocessing."""
    return _combined(classes, lambda each: class_error(each.mean, each.predicted, activation))


#: The maps of one volume that need the samples alone.
SAMPLE_MAPS: dict[str, Callable[[Sequence[ClassStatistics], Activation], np.ndarray]] = {
    "uncertainty": uncertainty,
    "entropy": entropy,
    "mutual_information": mutual_information,
    "range": probability_range,
}
