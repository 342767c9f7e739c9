"""What sampling one image gives."""

from collections.abc import Collection
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from monai_unc.errors import UncertaintyError
from monai_unc.measures.scores import Scores, summarise
from monai_unc.measures.statistics import (
    CLASS_MAPS,
    SAMPLE_MAPS,
    Activation,
    ClassStatistics,
    error_probability,
    foreground_channels,
)


@dataclass(frozen=True)
class Prediction:
    """The statistics lie on the grid of the image that went in, and on its device.

    Attributes:
        output: what the sampler's ``deliver`` made of the unperturbed output. By default that is the output itself,
            ``(C, *spatial)``: logits, unless the model blends probabilities.
        classes: one for each output channel.
        spacing: voxel size in mm.
        is_sparse: the image is large, so tiny probabilities were taken for 0.
        features: pooled from the encoder, if its stages are known.
        probed_only: the share of voxels that were judged by the probing samples alone.
        sites: the shape of the features at each site that fired.
        rate: of the dropout, as it was used.
        seconds_per_sample: not counting the unperturbed passes.
    """

    output: Any
    classes: list[ClassStatistics]
    activation: Activation
    spacing: tuple[float, ...]
    is_sparse: bool
    features: dict[str, np.ndarray]
    probed_only: float = 0.0
    sites: dict[str, tuple[int, ...]] = field(default_factory=dict)
    rate: float = 0.0
    seconds_per_sample: float = 0.0

    @property
    def samples(self) -> int:
        return len(self.classes[0].overlaps)

    @property
    def foreground(self) -> range:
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
        """``uncertainty``, ``error_probability``, ``entropy``, ``mutual_information`` or ``range`` as
        ``(*spatial)``; ``mean`` or ``std`` as ``(C, *spatial)``."""
        if name in CLASS_MAPS:
            return torch.stack(
                [each.voxels.whole(getattr(each, name), each.rest * (name == "mean")) for each in self.classes]
            )
        maps = {"error_probability": error_probability, **SAMPLE_MAPS}
        if name not in maps:
            raise UncertaintyError(f"There is no map {name!r}; choose from {', '.join([*maps, *CLASS_MAPS])}.")
        return maps[name](self.classes, self.activation)

    def only_for(self, maps: Collection[str]) -> "Prediction":
        """Keeps only the statistics that these maps need, which saves a third of the memory. It has no scores."""
        unused = ["minimum", "maximum"] * ("range" not in maps)
        return self.without(*unused, *["entropy", "entropy_term"] * ("mutual_information" not in maps))

    def without(self, *fields: str) -> "Prediction":
        """With these statistics left empty, to free their memory."""
        nothing: dict[str, Any] = dict.fromkeys(fields, torch.empty(0))
        return replace(self, classes=[replace(each, **nothing) for each in self.classes])

    def scores(self) -> Scores:
        return summarise({channel: self.classes[channel] for channel in self.foreground}, self.spacing)
