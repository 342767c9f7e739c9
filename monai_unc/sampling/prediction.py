"""What sampling one image gives."""

from dataclasses import dataclass

import torch
from torch import Tensor

from monai_unc.errors import UncertaintyError
from monai_unc.measures.maps import SAMPLE_MAPS, error_probability
from monai_unc.measures.statistics import RunningStatistics, hard_masks
from monai_unc.measures.summary import Scores, summarise


@dataclass(frozen=True)
class Prediction:
    """Everything here lies on the grid of the image that went in, and has no batch axis.

    Attributes:
        output: the unperturbed output ``(C, *spatial)``: logits, unless the model blends probabilities.
        probabilities: the unperturbed probabilities ``(C, *spatial)``.
        statistics: of the samples.
        spacing: voxel size in mm.
        sites: the shape of the features at each site that fired.
        seconds_per_sample: not counting the unperturbed passes.
    """

    output: Tensor
    probabilities: Tensor
    statistics: RunningStatistics
    spacing: tuple[float, ...]
    sites: dict[str, tuple[int, ...]]
    seconds_per_sample: float

    @property
    def mask(self) -> Tensor:
        """The unperturbed mask: labels ``(*spatial)`` for softmax, booleans ``(C, *spatial)`` for sigmoid."""
        if self.statistics.activation == "softmax":
            return self.output.max(dim=0).indices
        return hard_masks(self.probabilities, "sigmoid")

    def map(self, name: str) -> Tensor:
        """``uncertainty``, ``error_probability``, ``entropy``, ``mutual_information`` or ``range`` as
        ``(*spatial)``; ``mean`` or ``std`` as ``(C, *spatial)``."""
        if name == "error_probability":
            activation = self.statistics.activation
            masks = hard_masks(self.probabilities, activation)
            channels = zip(self.statistics.mean.cpu().numpy(), masks.cpu().numpy(), strict=True)
            return torch.from_numpy(error_probability(channels, activation)).to(self.output.device)
        if name not in SAMPLE_MAPS:
            raise UncertaintyError(
                f"There is no map {name!r}; the maps are error_probability, {', '.join(SAMPLE_MAPS)}."
            )
        return SAMPLE_MAPS[name](self.statistics)

    def scores(self) -> Scores:
        return summarise(self.statistics, self.probabilities, self.spacing)
