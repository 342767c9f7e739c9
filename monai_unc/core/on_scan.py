"""A prediction's mask and maps, back on the grid of the scan."""

from collections.abc import Mapping

import nibabel as nib
import numpy as np
import torch
from scipy import ndimage
from torch import Tensor

from monai_unc.errors import UncertaintyError, dimensions
from monai_unc.measures.maps import SAMPLE_MAPS, error_probability
from monai_unc.measures.statistics import foreground_channels, hard_masks
from monai_unc.models.segmenter import Prepared, numbered_classes
from monai_unc.runs.saved import Box
from monai_unc.sampling.prediction import Prediction
from monai_unc.scans.regrid import regrid
from monai_unc.scans.scan import Geometry

#: The saved statistics leave out the rim of the scan where no map exceeds this.
NEGLIGIBLE = 1e-4


class PredictionOnScan:
    """The mask comes through the model's own postprocessing, and the maps by geometry alone."""

    def __init__(self, prepared: Prepared, prediction: Prediction, geometry: Geometry) -> None:
        self.geometry = geometry
        self._prediction = prediction
        self._whole = tuple(slice(0, size) for size in geometry.shape)
        self._to_region_box = np.linalg.inv(_from_box(prediction.region.box)) @ prepared.from_scan
        channels = len(prediction.output)
        self.foreground = foreground_channels(channels, prediction.statistics.activation)
        first = 1 - self.foreground.start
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
        self.mask = np.ascontiguousarray(mask, np.min_scalar_type(int(mask.max())))
        known = {0, 1} if mask.ndim == 4 else {0, *(label for each in self.classes for label in each.labels)}
        if unknown := set(np.unique(self.mask[self.mask > 0]).tolist()) - known:
            raise UncertaintyError(f"The mask has label {min(unknown)}, which belongs to no class; set `classes`.")

    def class_mask(self, channel: int, box: Box = ()) -> np.ndarray:
        """Where the delivered mask has this output channel."""
        if self.mask.ndim == 4:
            return self.mask[channel][box] > 0
        return np.logical_or.reduce([self.mask[box] == label for label in self.classes[channel].labels])

    def map(self, name: str) -> np.ndarray:
        """Float32 ``(i, j, k)``, or ``(C, i, j, k)``. Where the model did not look, it is certain of background."""
        statistics = self._prediction.statistics
        if name == "error_probability":
            return self._error_probability(statistics.mean, self._whole)
        if name == "mean":
            return self._probabilities(statistics.mean, self._whole)
        values = SAMPLE_MAPS[name](statistics)
        return self.regrid(values) if values.ndim == 1 else np.stack([self.regrid(each) for each in values])

    def cropped(self, maps: Mapping[str, np.ndarray]) -> tuple[Box, dict[str, np.ndarray]]:
        """What evaluation needs, in half precision on the box that holds the mask and all doubt.

        Args:
            maps: ``uncertainty`` and ``error_probability``, which every run has at hand.
        """
        held = self.mask.reshape(-1, *self.geometry.shape).any(axis=0)
        for values in maps.values():
            held |= values > NEGLIGIBLE
        (box,) = ndimage.find_objects(held.view(np.uint8)) or [(slice(0, 1),) * 3]
        statistics, baseline = self._prediction.statistics, self._prediction.baseline
        result = {name: values[box].astype(np.float16) for name, values in maps.items()}
        result["one_pass"] = self._error_probability(baseline, box).astype(np.float16)
        result["std"] = np.stack(
            [self.regrid(each, box).astype(np.float16) for each in statistics.std[self.foreground]]
        )
        # Both without the model's postprocessing, so that they differ by sampling alone.
        for name, probabilities in (("one_pass_mask", baseline), ("sampled_mask", statistics.mean)):
            masks = hard_masks(torch.from_numpy(self._probabilities(probabilities, box)), statistics.activation)
            result[name] = masks[self.foreground].numpy()
        return box, result

    def regrid(self, values: Tensor, box: Box | None = None, rest: float = 0.0) -> np.ndarray:
        """``(V,)`` values of the prediction's region on the scan's grid, or on a box of it."""
        box = box or self._whole
        source = np.atleast_3d(self._prediction.region.in_box(values, rest).cpu().numpy())
        return regrid(source, self._to_region_box @ _from_box(box), [side.stop - side.start for side in box], rest)

    def _channel(self, probabilities: Tensor, channel: int, box: Box) -> np.ndarray:
        return self.regrid(probabilities[channel], box, self._prediction.background(channel))

    def _probabilities(self, probabilities: Tensor, box: Box) -> np.ndarray:
        return np.stack([self._channel(probabilities, n, box) for n in range(len(self.classes))])

    def _error_probability(self, probabilities: Tensor, box: Box) -> np.ndarray:
        pairs = ((self._channel(probabilities, n, box), self.class_mask(n, box)) for n in range(len(self.classes)))
        return error_probability(pairs, self._prediction.statistics.activation)


def _from_box(box: Box) -> np.ndarray:
    """From an index within a 2D or 3D box to the grid's."""
    return nib.affines.from_matvec(np.eye(3), [*(side.start for side in box), 0][:3])
