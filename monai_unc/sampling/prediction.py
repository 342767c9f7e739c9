"""What sampling one image gives."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from monai_unc.errors import UncertaintyError
from monai_unc.measures.maps import CLASS_MAPS, SAMPLE_MAPS, error_probability
from monai_unc.measures.statistics import Activation, ClassStatistics, foreground_channels
from monai_unc.measures.summary import Scores, summarise


@dataclass(frozen=True)
class Prediction:
    """The statistics lie on the grid of the image that went in, and are on the host.

    Attributes:
        output: what the sampler's ``deliver`` made of the unperturbed output. By default that is the output itself,
            ``(C, *spatial)``: logits, unless the model blends probabilities.
        classes: one for each output channel.
        spacing: voxel size in mm.
        probed_only: the share of voxels that were judged by the probing samples alone.
        sites: the shape of the features at each site that fired.
        rate: of the dropout, as it was used.
        seconds_per_sample: not counting the unperturbed passes.
        features: pooled from the encoder, if its stages are known.
    """

    output: Any
    classes: list[ClassStatistics]
    activation: Activation
    spacing: tuple[float, ...]
    probed_only: float
    sites: dict[str, tuple[int, ...]]
    rate: float
    seconds_per_sample: float
    features: dict[str, np.ndarray]

    @property
    def samples(self) -> int:
        return len(self.classes[0].masks)

    @property
    def foreground(self) -> range:
        return foreground_channels(len(self.classes), self.activation)

    @property
    def mask(self) -> np.ndarray:
        """The network's own mask: labels ``(*spatial)`` for softmax, booleans ``(C, *spatial)`` for sigmoid."""
        if self.activation == "sigmoid":
            return np.stack([each.region.whole(each.predicted) for each in self.classes])
        labels = np.zeros(self.classes[0].region.shape, np.int64)
        for label, each in enumerate(self.classes):
            labels.ravel()[each.region.places] += label * each.predicted
        return labels

    def map(self, name: str) -> np.ndarray:
        """``uncertainty``, ``error_probability``, ``entropy``, ``mutual_information`` or ``range`` as
        ``(*spatial)``; ``mean`` or ``std`` as ``(C, *spatial)``."""
        if name in CLASS_MAPS:
            return np.stack(
                [each.region.whole(getattr(each, name), each.rest * (name == "mean")) for each in self.classes]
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
        """With these statistics and the samples' masks left empty."""
        nothing: dict[str, Any] = {**dict.fromkeys(fields, np.empty(0)), "masks": np.empty((self.samples, 0), np.uint8)}
        return replace(self, classes=[replace(each, **nothing) for each in self.classes])

    def scores(self) -> Scores:
        return summarise({channel: self.classes[channel] for channel in self.foreground}, self.spacing)
