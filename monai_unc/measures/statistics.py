"""Statistics of probabilities that arrive one sample at a time."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from monai_unc.measures.region import Region

Activation = Literal["softmax", "sigmoid"]


def activated(logits: Tensor, activation: Activation) -> Tensor:
    """The probabilities of ``(C, ...)``, without changing a channels-last layout."""
    if activation == "sigmoid":
        return logits.sigmoid()
    return logits.movedim(0, -1).softmax(-1).movedim(-1, 0) if logits.stride(0) == 1 else logits.softmax(0)


def hard_masks(probabilities: Tensor, activation: Activation) -> Tensor:
    """One boolean mask per channel of ``(C, *spatial)``: the argmax for softmax, over 0.5 for sigmoid."""
    if activation == "sigmoid":
        return probabilities > 0.5
    winner = probabilities.max(dim=0).indices  # many times faster than argmax over the first axis
    return torch.stack([winner == channel for channel in range(len(probabilities))])


def foreground_channels(channels: int, activation: Activation) -> range:
    """Channel 0 of a softmax is the background. A sigmoid has no such channel."""
    return range(1 if activation == "softmax" else 0, channels)


def background_probability(channel: int, activation: Activation) -> float:
    """A channel's probability in certain background."""
    return float(activation == "softmax" and channel == 0)


@dataclass(frozen=True, eq=False)
class ClassStatistics:
    """What is known of one output channel. Arrays are ``(V,)``, over ``region``.

    Attributes:
        rest: the channel's probability in all other voxels.
        mean, minimum, maximum, std: of the samples; ``std`` in the population form.
        entropy_term: their mean of ``-p ln p``.
        entropy: the same, but for a sigmoid with the term of ``1 - p`` added.
        masks: each sample's mask, as ``(samples, bytes)`` of packed bits.
        baseline, predicted: the unperturbed probabilities, and the mask that they give.
        mass: the sum of the unperturbed probabilities over the whole image.
    """

    region: Region
    rest: float
    mean: np.ndarray
    minimum: np.ndarray
    maximum: np.ndarray
    std: np.ndarray
    entropy: np.ndarray
    entropy_term: np.ndarray
    masks: np.ndarray
    baseline: np.ndarray
    predicted: np.ndarray
    mass: float


class RunningStatistics:
    """Statistics of each element of the samples, in float32 on their device.

    The variance follows Welford's update, which is exactly 0 for equal samples and does not cancel for probabilities
    near 1.
    """

    def __init__(self, activation: Activation) -> None:
        self.count = 0
        self._binary = activation == "sigmoid"
        self._values: dict[str, Tensor] = {}

    def update(self, sample: Tensor) -> None:
        values = self._values
        if not values:
            values |= {name: sample.clone() for name in ("mean", "minimum", "maximum")}
            values |= {name: torch.zeros_like(sample) for name in ("squares", "term", *["complement"] * self._binary)}
        self.count += 1
        weight, step = 1 / self.count, sample - values["mean"]
        values["mean"].add_(step, alpha=weight)
        values["squares"].addcmul_(step, step, value=1 - weight)
        values["term"].lerp_(entropy_term(sample), weight)
        if self._binary:
            values["complement"].lerp_(entropy_term(1 - sample), weight)
        torch.minimum(values["minimum"], sample, out=values["minimum"])
        torch.maximum(values["maximum"], sample, out=values["maximum"])

    def extend(self, elements: int, probability: float) -> None:
        """Append elements to the last axis, whose probability was exactly 0 or 1 in every sample so far."""
        for name, values in self._values.items() if elements else ():
            fill = probability if name in ("mean", "minimum", "maximum") else 0
            self._values[name] = torch.nn.functional.pad(values, (0, elements), value=fill)

    def result(self) -> dict[str, np.ndarray]:
        """The fields of `ClassStatistics` that come from the samples, on the host. No update may follow."""
        values = {name: each.cpu().numpy() for name, each in self._values.items()}
        term, variance = values["term"], np.divide(values["squares"], self.count, out=values["squares"])
        return {
            **{name: values[name] for name in ("mean", "minimum", "maximum")},
            "std": np.sqrt(variance, out=variance),
            "entropy_term": term,
            "entropy": term + values["complement"] if self._binary else term,
        }


def entropy_term(probabilities: Tensor) -> Tensor:
    """``-p ln p``, and 0 at ``p = 0``."""
    return probabilities.clamp_min(1e-30).log_().mul_(probabilities).neg_()
