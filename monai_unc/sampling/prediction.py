"""What sampling one image gives."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from monai_unc.errors import UncertaintyError
from monai_unc.measures.maps import SAMPLE_MAPS, error_probability
from monai_unc.measures.region import Region
from monai_unc.measures.statistics import RunningStatistics, hard_masks
from monai_unc.measures.summary import Scores, summarise


@dataclass(frozen=True)
class Prediction:
    """Everything here lies on the grid of the image that went in, and has no batch axis.

    Attributes:
        output: the unperturbed output ``(C, *spatial)``: logits, unless the model blends probabilities.
        region: the voxels that ``statistics`` and ``baseline`` cover. All others are certain background.
        statistics: of the samples, ``(C, V)``.
        baseline: the unperturbed probabilities, ``(C, V)``.
        baseline_mass: their sum over the whole image, ``(C,)``.
        spacing: voxel size in mm.
        probed_only: the share of voxels that were judged by the probing samples alone.
        sites: the shape of the features at each site that fired.
        seconds_per_sample: not counting the unperturbed passes.
        features: pooled from the encoder, if its stages are known.
    """

    output: Tensor
    region: Region
    statistics: RunningStatistics
    baseline: Tensor
    baseline_mass: Tensor
    spacing: tuple[float, ...]
    probed_only: float
    sites: dict[str, tuple[int, ...]]
    seconds_per_sample: float
    features: dict[str, np.ndarray]

    @property
    def mask(self) -> Tensor:
        """The unperturbed mask: labels ``(*spatial)`` for softmax, booleans ``(C, *spatial)`` for sigmoid."""
        if self.statistics.activation == "softmax":
            return self.output.max(dim=0).indices
        return self.region.whole(hard_masks(self.baseline, "sigmoid"))

    def background(self, channel: int) -> float:
        """A channel's probability in certain background."""
        return float(self.statistics.activation == "softmax" and channel == 0)

    def map(self, name: str) -> Tensor:
        """``uncertainty``, ``error_probability``, ``entropy``, ``mutual_information`` or ``range`` as
        ``(*spatial)``; ``mean`` or ``std`` as ``(C, *spatial)``."""
        if name == "error_probability":
            activation = self.statistics.activation
            masks = hard_masks(self.baseline, activation)
            channels = zip(self.statistics.mean.cpu().numpy(), masks.cpu().numpy(), strict=True)
            return self.region.whole(torch.from_numpy(error_probability(channels, activation)).to(masks.device))
        if name == "mean":
            return torch.stack(
                [self.region.whole(each, self.background(n)) for n, each in enumerate(self.statistics.mean)]
            )
        if name not in SAMPLE_MAPS:
            raise UncertaintyError(
                f"There is no map {name!r}; choose from error_probability, {', '.join(SAMPLE_MAPS)}."
            )
        return self.region.whole(SAMPLE_MAPS[name](self.statistics))

    def scores(self) -> Scores:
        return summarise(self.statistics, self.baseline, self.baseline_mass, self.region, self.spacing)
