"""A prediction's mask and maps, back on the grid of the scan."""

import numpy as np
from torch import Tensor

from monai_unc.errors import UncertaintyError, dimensions
from monai_unc.io.regrid import regrid
from monai_unc.io.scan import Geometry
from monai_unc.measures.maps import error_probability
from monai_unc.models.segmenter import Prepared, numbered_classes
from monai_unc.sampling.prediction import Prediction


class OnScan:
    """The mask comes through the model's own postprocessing, and the maps by geometry alone."""

    def __init__(self, prepared: Prepared, prediction: Prediction, geometry: Geometry) -> None:
        self.geometry = geometry
        self._from_scan = prepared.from_scan
        self._prediction = prediction
        self._softmax = prediction.statistics.activation == "softmax"
        channels = len(prediction.output)
        first = 0 if self._softmax else 1
        self.classes = prepared.classes or numbered_classes((f"class_{first + n}" for n in range(channels)), first)
        if len(self.classes) != channels:
            raise UncertaintyError(
                f"The network has {channels} output channels, but {len(self.classes)} classes are named; set `classes`."
            )
        mask = prepared.deliver(prediction.output)
        if mask.shape not in (geometry.shape, (channels, *geometry.shape)):
            raise UncertaintyError(
                f"The model's mask is {dimensions(mask.shape)}, but the scan is {dimensions(geometry.shape)}."
            )
        self.mask = mask.astype(np.min_scalar_type(int(mask.max())), copy=False)
        known = {0, 1} if mask.ndim == 4 else {0, *(label for each in self.classes for label in each.labels)}
        if unknown := set(np.unique(self.mask[self.mask > 0]).tolist()) - known:
            raise UncertaintyError(f"The mask has label {min(unknown)}, which belongs to no class; set `classes`.")

    def class_mask(self, channel: int) -> np.ndarray:
        if self.mask.ndim == 4:
            return self.mask[channel] > 0
        return np.logical_or.reduce([self.mask == label for label in self.classes[channel].labels])

    def map(self, name: str) -> np.ndarray:
        """Float32 ``(i, j, k)``, or ``(C, i, j, k)``. Where the model did not look, it is certain of background."""
        channels = range(len(self.classes))
        if name == "error_probability":
            pairs = ((self._mean(channel), self.class_mask(channel)) for channel in channels)
            return error_probability(pairs, self._prediction.statistics.activation)
        if name == "mean":
            return np.stack([self._mean(channel) for channel in channels])
        values = self._prediction.map(name)
        if values.ndim == self._prediction.output.ndim:
            return np.stack([self.regrid(each) for each in values])
        return self.regrid(values)

    def _mean(self, channel: int) -> np.ndarray:
        return self.regrid(self._prediction.statistics.mean[channel], fill=float(self._softmax and channel == 0))

    def regrid(self, values: Tensor, fill: float = 0.0) -> np.ndarray:
        """One map of the network's grid on the scan's."""
        return regrid(np.atleast_3d(values.cpu().numpy()), self._from_scan, self.geometry.shape, fill)
