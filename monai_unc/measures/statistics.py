"""Statistics of probabilities that arrive one sample at a time."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from monai_unc.measures.region import Region

Activation = Literal["softmax", "sigmoid"]

#: An entropy term is at most 1/e, so this many times it fits into an int16.
_TERM_STEPS = 2**16
#: From so many samples on, rounding their mean to whole steps would lose too much of each.
_FEW_SAMPLES = 32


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

    Args:
        compact: keep the extremes and the entropies in two bytes each, which is right to within 0.0003.
    """

    def __init__(self, activation: Activation, *, compact: bool = False) -> None:
        self.count = 0
        self._binary, self._compact = activation == "sigmoid", compact
        self._terms = ["term", *["complement"] * self._binary]
        self._values: dict[str, Tensor] = {}

    def update(self, sample: Tensor) -> None:
        values, extreme = self._values, sample.half() if self._compact else sample
        if not values:
            values |= {"mean": sample.clone(), **{name: torch.zeros_like(sample) for name in ("squares", *self._terms)}}
            values |= {name: extreme.clone() for name in ("minimum", "maximum")}
        self.count += 1
        weight, step = 1 / self.count, sample - values["mean"]
        values["mean"].add_(step, alpha=weight)
        values["squares"].addcmul_(step, step, value=1 - weight)
        self._average_in("term", entropy_term(sample))
        if self._binary:
            self._average_in("complement", entropy_term(1 - sample))
        torch.minimum(values["minimum"], extreme[..., : values["minimum"].shape[-1]], out=values["minimum"])
        torch.maximum(values["maximum"], extreme, out=values["maximum"])

    def _average_in(self, name: str, term: Tensor) -> None:
        mean = self._values[name].float().lerp_(term.mul_(_TERM_STEPS) if self._compact else term, 1 / self.count)
        self._values[name] = mean.round_().short() if self._compact and self.count < _FEW_SAMPLES else mean

    def extend(self, elements: int, probability: float) -> None:
        """Append elements to the last axis, whose probability was exactly 0 or 1 in every sample so far.

        It must be the same of the two in every call. A minimum of 0 is final, so it takes no room before `result`.
        """
        for name, values in self._values.items() if elements else ():
            if probability or name != "minimum":
                fill = probability if name in ("mean", "minimum", "maximum") else 0
                self._values[name] = pad(values, (0, elements), value=fill)

    def result(self) -> dict[str, np.ndarray]:
        """The fields of `ClassStatistics` that come from the samples, on the host. No update may follow."""
        lacking = self._values["mean"].shape[-1] - self._values["minimum"].shape[-1]
        self._values["minimum"] = pad(self._values["minimum"], (0, lacking))
        values = {name: self._values.pop(name).cpu().numpy() for name in list(self._values)}
        if self._compact:
            for name in self._terms:
                values[name] = (values[name] / _TERM_STEPS).astype(np.float16)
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
