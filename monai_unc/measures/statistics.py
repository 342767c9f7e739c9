"""Statistics of probability maps that arrive one at a time."""

from typing import Literal

import numpy as np
import torch
from torch import Tensor

Activation = Literal["softmax", "sigmoid"]


def hard_masks(probabilities: Tensor, activation: Activation) -> Tensor:
    """One boolean mask per channel of ``(C, *spatial)``: the argmax for softmax, over 0.5 for sigmoid."""
    if activation == "sigmoid":
        return probabilities > 0.5
    winner = probabilities.max(dim=0).indices  # many times faster than argmax over the first axis
    return torch.stack([winner == channel for channel in range(len(probabilities))])


def foreground_channels(channels: int, activation: Activation) -> range:
    """Channel 0 of a softmax is the background. A sigmoid has no such channel."""
    return range(1 if activation == "softmax" else 0, channels)


class RunningStatistics:
    """Per-voxel statistics of samples of shape ``(C, *spatial)``, in float32 on the samples' device.

    Of each sample only its bit-packed hard masks are kept. The variance follows Welford's update, which is
    exactly 0 for equal samples and does not cancel for probabilities near 1.

    Attributes:
        count: samples so far.
        mean, minimum, maximum: ``(C, *spatial)``.
        entropy_term: the samples' mean of ``-p ln p``, ``(C, *spatial)``.
        complement_term: the same of ``1 - p``; kept for sigmoid outputs only.
    """

    def __init__(self, activation: Activation) -> None:
        self.activation = activation
        self.count = 0
        self._packed: dict[int, list[np.ndarray]] = {}

    def _start(self, sample: Tensor) -> None:
        self.mean, self.minimum, self.maximum = sample.clone(), sample.clone(), sample.clone()
        self._squares = torch.zeros_like(sample)
        self.entropy_term = torch.zeros_like(sample)
        if self.activation == "sigmoid":
            self.complement_term = torch.zeros_like(sample)
        self._packed = {channel: [] for channel in foreground_channels(len(sample), self.activation)}

    def update(self, sample: Tensor) -> None:
        sample = sample.float()
        if self.count == 0:
            self._start(sample)
        self.count += 1
        weight = 1 / self.count
        for channel, values in enumerate(sample):  # a channel at a time keeps the temporaries small
            step = values - self.mean[channel]
            self.mean[channel].add_(step, alpha=weight)
            self._squares[channel].addcmul_(step, step, value=1 - weight)
            self.entropy_term[channel].lerp_(entropy_term(values), weight)
            if self.activation == "sigmoid":
                self.complement_term[channel].lerp_(entropy_term(1 - values), weight)
        torch.minimum(self.minimum, sample, out=self.minimum)
        torch.maximum(self.maximum, sample, out=self.maximum)
        masks = hard_masks(sample, self.activation)
        for channel, packed in self._packed.items():
            packed.append(np.packbits(masks[channel].cpu().numpy()))

    def extend(self, voxels: int) -> None:
        """For samples of shape ``(C, V)``: append voxels that were certain background in every sample so far."""
        if self.count == 0:
            return
        for name in list(vars(self)):
            if isinstance(values := getattr(self, name), Tensor):
                longer = torch.nn.functional.pad(values, (0, voxels))
                if self.activation == "softmax" and name in ("mean", "minimum", "maximum"):
                    longer[0, -voxels:] = 1
                setattr(self, name, longer)

    def masks(self, channel: int) -> np.ndarray:
        """Every sample's hard mask of a foreground channel, as rows of packed bits."""
        packed = self._packed[channel]
        return np.stack([np.pad(each, (0, len(packed[-1]) - len(each))) for each in packed])

    @property
    def foreground(self) -> range:
        return foreground_channels(len(self.mean), self.activation)

    @property
    def std(self) -> Tensor:
        """The population standard deviation, ``(C, *spatial)``."""
        return (self._squares / self.count).sqrt_()


def entropy_term(probabilities: Tensor) -> Tensor:
    """``-p ln p``, and 0 at ``p = 0``."""
    return probabilities.clamp_min(1e-30).log_().mul_(probabilities).neg_()
