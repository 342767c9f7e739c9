"""The result of sampling one image, from which its mask, maps and scores are taken."""

from collections.abc import Collection
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from monai_unc.errors import UncertaintyError
from monai_unc.metrics.scores import Scores, summarise
from monai_unc.metrics.statistics import (
    CLASS_MAPS,
    SAMPLE_MAPS,
    Activation,
    ClassStatistics,
    error_probability,
    foreground_channels,
)


@dataclass(frozen=True)
class Prediction:
    """A model's output for one image, and its samples' statistics on that image's grid and device.

    Attributes:
        output: what the sampler's ``deliver`` made of the unperturbed output. By default that is the output itself,
            ``(C, *spatial)``: logits, unless the model blends probabilities.
        classes: one for each output channel.
        spacing: voxel size in mm.
        is_sparse: the image is large, so tiny probabilities were taken for 0.
        features: pooled from the encoder, if its stages are known.
        is_converted: the networks ran in OpenVINO.
        notes: for the user, on how the networks ran.
        sites: the shape of the features at each site that fired.
        rate: the dropout rate that was used.
        seconds_per_sample: not counting the unperturbed passes.
    """

    output: Any
    classes: list[ClassStatistics]
    activation: Activation
    spacing: tuple[float, ...]
    is_sparse: bool
    features: dict[str, np.ndarray]
    is_converted: bool = False
    notes: list[str] = field(default_factory=list)
    sites: dict[str, tuple[int, ...]] = field(default_factory=dict)
    rate: float = 0.0
    seconds_per_sample: float = 0.0

    @property
    def samples(self) -> int:
        """The number of samples."""
        return len(self.classes[0].overlaps)

    @property
    def foreground(self) -> range:
        """The output channels that are not background."""
        return foreground_channels(len(self.classes), self.activation)

    @property
    def mask(self) -> Tensor:
        """The network's own mask: labels ``(*spatial)`` for softmax, booleans ``(C, *spatial)`` for sigmoid."""
        if self.activation == "sigmoid":
            return torch.stack([channel.voxels.whole(channel.predicted) for channel in self.classes])
        labels = self.classes[0].predicted.new_zeros(self.classes[0].voxels.shape, dtype=torch.long)
        for label, channel in enumerate(self.classes):
            labels.view(-1)[channel.voxels.index[channel.predicted]] = label
        return labels

    def map(self, name: str) -> Tensor:
        """Return a voxel map by its name.

        ``uncertainty``, ``error_probability``, ``entropy``, ``mutual_information`` and ``range`` are ``(*spatial)``;
        ``mean`` and ``std`` are ``(C, *spatial)``.
        """
        if name in CLASS_MAPS:
            volumes = [
                channel.voxels.whole(getattr(channel, name), channel.rest if name == "mean" else 0.0)
                for channel in self.classes
            ]
            return torch.stack(volumes)
        maps = {"error_probability": error_probability, **SAMPLE_MAPS}
        if name not in maps:
            raise UncertaintyError(f"There is no map {name!r}; choose from {', '.join([*maps, *CLASS_MAPS])}.")
        return maps[name](self.classes, self.activation)

    def only_for(self, maps: Collection[str]) -> "Prediction":
        """Return a copy with only the statistics for these maps. It saves a third of the memory, but has no scores."""
        unused: list[str] = []
        if "range" not in maps:
            unused += ["minimum", "maximum"]
        if "mutual_information" not in maps:
            unused += ["entropy", "entropy_term"]
        return self.without(*unused)

    def without(self, *fields: str) -> "Prediction":
        """Return a copy in which these fields of `ClassStatistics` are empty, to free their memory."""
        emptied: dict[str, Any] = dict.fromkeys(fields, torch.empty(0))
        return replace(self, classes=[replace(channel, **emptied) for channel in self.classes])

    def scores(self) -> Scores:
        """Compute the image-level scores of the foreground classes."""
        return summarise({channel: self.classes[channel] for channel in self.foreground}, self.spacing)
