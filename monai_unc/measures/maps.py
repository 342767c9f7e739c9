"""Voxel maps. Each is float32, and higher means less certain unless it says otherwise."""

from collections.abc import Callable, Iterable

import numpy as np
from torch import Tensor

from monai_unc.measures.statistics import Activation, RunningStatistics, entropy_term


def uncertainty(statistics: RunningStatistics) -> Tensor:
    """The largest per-class standard deviation: ``(*spatial)``, 0 to 0.5."""
    return statistics.std.amax(dim=0)


def probability_range(statistics: RunningStatistics) -> Tensor:
    """The largest per-class gap between the highest and lowest sample: ``(*spatial)``, 0 to 1."""
    return (statistics.maximum - statistics.minimum).amax(dim=0)


def entropy(statistics: RunningStatistics) -> Tensor:
    """Entropy of the mean probabilities in nats, ``(*spatial)``. Sigmoid: the largest binary entropy."""
    if statistics.activation == "softmax":
        return entropy_term(statistics.mean).sum(dim=0)
    return _binary_entropy(statistics.mean).amax(dim=0)


def mutual_information(statistics: RunningStatistics) -> Tensor:
    """Entropy of the mean less the mean entropy in nats, ``(*spatial)``. Sigmoid: the largest over channels."""
    if statistics.activation == "softmax":
        information = entropy(statistics) - statistics.entropy_term.sum(dim=0)
    else:
        expected = statistics.entropy_term + statistics.complement_term
        information = (_binary_entropy(statistics.mean) - expected).amax(dim=0)
    return information.clamp_min_(0)


def _binary_entropy(probabilities: Tensor) -> Tensor:
    return entropy_term(probabilities) + entropy_term(1 - probabilities)


def error_probability(channels: Iterable[tuple[np.ndarray, np.ndarray]], activation: Activation) -> np.ndarray:
    """The chance that the mask's label is wrong: one minus the samples' mean probability of that label.

    Args:
        channels: for each output channel, its mean probability and where the delivered mask has it, both
            ``(*spatial)``. An iterator keeps one channel in memory at a time.
        activation: for sigmoid outputs every channel is a yes or no, and the largest chance counts.
    """
    error: np.ndarray = np.zeros((), np.float32)
    for mean, mask in channels:
        elsewhere = mean if activation == "sigmoid" else np.float32(0)
        error = np.maximum(error, np.where(mask, 1 - mean, elsewhere))
    return error.clip(0, 1)


#: The maps that need the samples alone. ``mean`` and ``std`` are ``(C, *spatial)``.
SAMPLE_MAPS: dict[str, Callable[[RunningStatistics], Tensor]] = {
    "uncertainty": uncertainty,
    "mean": lambda statistics: statistics.mean,
    "std": lambda statistics: statistics.std,
    "entropy": entropy,
    "mutual_information": mutual_information,
    "range": probability_range,
}
