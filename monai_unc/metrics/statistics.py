"""Statistics of probabilities that arrive one sample at a time, and the voxel maps that they give.

Each map is float32 on the statistics' device, and higher means less certain unless it says otherwise.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from monai_unc.machine import releasing_memory
from monai_unc.metrics.boxes import VoxelSet

Activation = Literal["softmax", "sigmoid"]

#: The maps with a volume for each class. Each is a field of `ClassStatistics`.
CLASS_MAPS = ("mean", "std")
#: An entropy term is at most 1/e, so this many times it fits into an int16.
_TERM_STEPS = 2**16
#: From so many samples on, rounding their mean to whole steps would lose too much of each.
_FEW_SAMPLES = 32


def activated(logits: Tensor, activation: Activation) -> Tensor:
    """Turn logits ``(C, ...)`` into probabilities, without changing a channels-last layout."""
    if activation == "sigmoid":
        return logits.sigmoid()
    return logits.movedim(0, -1).softmax(-1).movedim(-1, 0) if logits.stride(0) == 1 else logits.softmax(0)


def hard_masks(probabilities: Tensor, activation: Activation) -> Tensor:
    """Return one boolean mask per channel of ``(C, *spatial)``: the argmax for softmax, over 0.5 for sigmoid."""
    if activation == "sigmoid":
        return probabilities > 0.5
    winner = probabilities.max(dim=0).indices  # many times faster than argmax over the first axis
    return torch.stack([winner == channel for channel in range(len(probabilities))])


def foreground_channels(channels: int, activation: Activation) -> range:
    """Return the channels that are not background: all but channel 0 of a softmax, and all of a sigmoid."""
    return range(1 if activation == "softmax" else 0, channels)


def background_probability(channel: int, activation: Activation) -> float:
    """Return a channel's probability in certain background."""
    return float(activation == "softmax" and channel == 0)


@dataclass(frozen=True, eq=False)
class ClassStatistics:
    """The statistics of one output channel. Tensors are ``(V,)``, with a value for each of ``voxels``.

    Attributes:
        rest: the channel's probability in all other voxels.
        mean, minimum, maximum, std: of the samples; ``std`` in the population form.
        entropy_term: their mean of ``-p ln p``.
        entropy: the same, but for a sigmoid with the term of ``1 - p`` added.
        overlaps: ``(samples, samples)``, how many voxels each two samples' masks share. The diagonal has their sizes.
        baseline, predicted: the unperturbed probabilities, and the mask that they give.
        found: whether the mask of any sample has the channel there.
        mass: the sum of the unperturbed probabilities over the whole image.
    """

    voxels: VoxelSet
    rest: float
    mean: Tensor
    minimum: Tensor
    maximum: Tensor
    std: Tensor
    entropy: Tensor
    entropy_term: Tensor
    overlaps: np.ndarray
    baseline: Tensor
    predicted: Tensor
    found: Tensor
    mass: float


class RunningStatistics:
    """Statistics of each element of samples ``(V,)``, on their device. It starts with no elements; see `extend`.

    The variance follows Welford's update, which is exactly 0 for equal samples and does not cancel for probabilities
    near 1.

    Args:
        compact: keep the extremes and the entropies in two bytes each, which is right to within 0.0003.
    """

    def __init__(self, activation: Activation, device: torch.device, *, compact: bool = False) -> None:
        self.count = 0
        self._compact = compact
        self._terms = ["entropy_term", "complement"] if activation == "sigmoid" else ["entropy_term"]
        self._extreme_type = torch.half if compact else torch.float
        types = {"mean": torch.float, "squares": torch.float} | dict.fromkeys(self._terms, torch.float)
        types |= dict.fromkeys(("minimum", "maximum"), self._extreme_type)
        self._values = {name: torch.zeros(0, dtype=dtype, device=device) for name, dtype in types.items()}

    def extend(self, probabilities: Tensor) -> None:
        """Append elements that had these probabilities, each exactly 0 or 1, in every sample so far."""
        for name, values in self._values.items():
            added = probabilities if name in ("mean", "minimum", "maximum") else torch.zeros_like(probabilities)
            self._values[name] = torch.cat([values, added.to(values.dtype)])

    def update(self, sample: Tensor) -> None:
        """Add one sample's probabilities ``(V,)``."""
        values = self._values
        extreme = sample.to(self._extreme_type)
        if not self.count:
            values |= {"mean": sample.clone(), "minimum": extreme.clone(), "maximum": extreme.clone()}
        self.count += 1
        weight = 1 / self.count
        step = sample - values["mean"]
        values["mean"].add_(step, alpha=weight)
        values["squares"].addcmul_(step, step, value=1 - weight)
        self._average_in("entropy_term", entropy_term(sample))
        if "complement" in values:
            self._average_in("complement", entropy_term(1 - sample))
        torch.minimum(values["minimum"], extreme, out=values["minimum"])
        torch.maximum(values["maximum"], extreme, out=values["maximum"])

    def _average_in(self, name: str, term: Tensor) -> None:
        mean = self._values[name].float().lerp_(term.mul_(_TERM_STEPS) if self._compact else term, 1 / self.count)
        self._values[name] = mean.round_().short() if self._compact and self.count < _FEW_SAMPLES else mean

    def result(self) -> dict[str, Tensor]:
        """Return the fields of `ClassStatistics` that come from the probabilities. No update may follow.

        ``entropy`` is left out where it equals ``entropy_term``.
        """
        values, self._values = self._values, {}
        if self._compact:
            values |= {name: (values[name] / _TERM_STEPS).half() for name in self._terms}
        if "complement" in values:
            values["entropy"] = values.pop("complement").add_(values["entropy_term"])
        values["std"] = values.pop("squares").div_(self.count).sqrt_()
        return values


def entropy_term(probabilities: Tensor) -> Tensor:
    """Return ``-p ln p``, and 0 at ``p = 0``."""
    return probabilities.clamp_min(1e-30).log_().mul_(probabilities).neg_()


def _combined(
    classes: Sequence[ClassStatistics],
    part: Callable[[ClassStatistics], Tensor],
    combine: Callable[[Tensor, Tensor], Tensor] = torch.maximum,
) -> Tensor:
    """Combine every class's ``part`` into one volume, which is 0 where no class is possible."""
    shape = classes[0].voxels.shape
    result = torch.zeros(math.prod(shape), device=classes[0].voxels.index.device)
    for channel in releasing_memory(classes, result.device):
        result[channel.voxels.index] = combine(result[channel.voxels.index], part(channel))
    return result.view(shape)


def uncertainty(classes: Sequence[ClassStatistics], activation: Activation) -> Tensor:
    """Map the largest per-class standard deviation: 0 to 0.5."""
    return _combined(classes, lambda channel: channel.std)


def probability_range(classes: Sequence[ClassStatistics], activation: Activation) -> Tensor:
    """Map the largest per-class gap between the highest and lowest sample: 0 to 1."""
    return _combined(classes, lambda channel: channel.maximum.float() - channel.minimum)


def entropy(classes: Sequence[ClassStatistics], activation: Activation) -> Tensor:
    """Map the entropy of the mean probabilities in nats. For a sigmoid, it is the largest binary entropy."""
    combine = torch.add if activation == "softmax" else torch.maximum
    return _combined(classes, lambda channel: _entropy_of(channel.mean, activation), combine)


def mutual_information(classes: Sequence[ClassStatistics], activation: Activation) -> Tensor:
    """Map the entropy of the mean less the mean entropy, in nats. For a sigmoid, it is the largest over channels."""
    combine = torch.add if activation == "softmax" else torch.maximum
    return _combined(
        classes, lambda channel: (_entropy_of(channel.mean, activation) - channel.entropy).clip(min=0), combine
    )


def _entropy_of(probabilities: Tensor, activation: Activation) -> Tensor:
    within = probabilities.clip(0, 1)
    return entropy_term(within) if activation == "softmax" else entropy_term(within) + entropy_term(1 - within)


def class_error(mean: Tensor, mask: Tensor, activation: Activation) -> Tensor:
    """Return one channel's chance that the mask is wrong. The largest over the channels is ``error_probability``.

    For a softmax that is one minus the probability of the mask's label. Each channel of a sigmoid is a yes or no.

    Args:
        mean, mask: the channel's probability, and where the mask has it.
    """
    return torch.where(mask, 1 - mean, mean if activation == "sigmoid" else 0).clip_(0, 1)


def error_probability(classes: Sequence[ClassStatistics], activation: Activation) -> Tensor:
    """Map the chance that the network's own mask, before any postprocessing, is wrong: 0 to 1."""
    return _combined(classes, lambda channel: class_error(channel.mean, channel.predicted, activation))


#: The maps of one volume that need the samples alone.
SAMPLE_MAPS: dict[str, Callable[[Sequence[ClassStatistics], Activation], Tensor]] = {
    "uncertainty": uncertainty,
    "entropy": entropy,
    "mutual_information": mutual_information,
    "range": probability_range,
}
