"""A prediction's mask and maps, back on the grid of the scan. Classes return one at a time, each on its own box."""

import itertools
from collections.abc import Mapping
from functools import cached_property

import nibabel as nib
import numpy as np
from scipy import ndimage

from monai_unc.errors import UncertaintyError, dimensions
from monai_unc.measures.class_masks import ClassMasks
from monai_unc.measures.maps import CLASS_MAPS, class_error
from monai_unc.measures.region import Box, box_shape, enclosing
from monai_unc.models.segmenter import Prepared, numbered_classes
from monai_unc.runs.saved import NEGLIGIBLE, SavedClass, SavedMaps
from monai_unc.sampling.prediction import Prediction
from monai_unc.scans.regrid import regrid
from monai_unc.scans.scan import Geometry


class PredictionOnScan:
    """The mask comes through the model's own postprocessing, and the maps by geometry alone.

    Args:
        prediction: whose ``output`` is the delivered mask.
    """

    def __init__(self, prepared: Prepared, prediction: Prediction, geometry: Geometry) -> None:
        self.geometry, self.foreground = geometry, prediction.foreground
        self.prediction, self._from_scan = prediction, prepared.from_scan
        self._whole = tuple(slice(0, size) for size in geometry.shape)
        channels, first = len(prediction.classes), 1 - self.foreground.start
        self.classes = prepared.classes or numbered_classes((f"class_{first + n}" for n in range(channels)), first)
        if len(self.classes) != channels:
            raise UncertaintyError(
                f"The network has {channels} output channels, but {len(self.classes)} classes are named; set `classes`."
            )
        mask = prediction.output
        if mask.shape not in (geometry.shape, (channels, *geometry.shape)):
            raise UncertaintyError(
                f"The model's mask is {dimensions(mask.shape)}, but the scan is {dimensions(geometry.shape)}."
            )
        self.mask = np.ascontiguousarray(mask, np.min_scalar_type(int(mask.max())))
        known = {0, 1} if mask.ndim == 4 else {0, *(label for each in self.classes for label in each.labels)}
        if unknown := set(np.unique(self.mask[self.mask > 0]).tolist()) - known:
            raise UncertaintyError(f"The mask has label {min(unknown)}, which belongs to no class; set `classes`.")
        #: The delivered mask by output channel.
        self.class_masks = ClassMasks(self.mask, {n: each.labels for n, each in enumerate(self.classes)})

    def map(self, name: str) -> np.ndarray:
        """Float32 ``(i, j, k)``, or ``(C, i, j, k)``. Where the model did not look, it is certain of background."""
        classes = self.prediction.classes
        if name == "error_probability":
            return self._by_samples[0]
        if name not in CLASS_MAPS:
            box = enclosing(*(each.region.box for each in classes))
            return self._regrid(self.prediction.map(name)[box], box, self._whole)
        result = np.zeros((len(classes), *self.geometry.shape), np.float32)
        for channel, each in enumerate(classes):
            rest = each.rest * (name == "mean")
            if rest:
                result[channel] = rest
            result[channel][self.box(channel)] = self.of_class(channel, getattr(each, name), rest)
        return result

    def one_pass_error(self) -> np.ndarray:
        """``error_probability`` by the unperturbed pass alone."""
        return self._judged("baseline")[0]

    def saved(self, maps: Mapping[str, np.ndarray]) -> SavedMaps:
        """What evaluation needs, on the box that holds the mask and all doubt. No map may be asked for afterwards.

        Args:
            maps: ``uncertainty`` and ``error_probability``, which every run has at hand.
        """
        held = self.class_masks.any()
        for values in maps.values():
            held |= values > NEGLIGIBLE
        (box,) = ndimage.find_objects(held.view(np.uint8)) or [(slice(0, 1),) * 3]
        one_pass, one_pass_masks = self._judged("baseline")
        cropped = {name: values[box].astype(np.float16) for name, values in {**maps, "one_pass": one_pass}.items()}
        sampled_masks, classes = self._by_samples[1], []
        self.prediction = self.prediction.without("mean", "baseline", "predicted")  # to make room for the result
        for channel in self.foreground:
            own = self.box(channel)
            std = self.of_class(channel, self.prediction.classes[channel].std)
            masks = [each.within(channel, own) for each in (one_pass_masks, sampled_masks)]
            kept = ((std > NEGLIGIBLE) | masks[0] | masks[1]) & held[own]
            indices = [
                each + mine.start - side.start for each, mine, side in zip(kept.nonzero(), own, box, strict=True)
            ]
            voxels = np.ravel_multi_index(indices, box_shape(box)).astype(np.int32)
            classes.append(SavedClass(voxels, std[kept].astype(np.float16), masks[0][kept], masks[1][kept]))
        return SavedMaps(box, cropped, classes)

    def box(self, channel: int) -> Box:
        """Of the scan. It holds the channel's statistics and its part of the delivered mask."""
        source = [*((side.start - 1, side.stop) for side in self.prediction.classes[channel].region.box), (-1, 1)][:3]
        corners = nib.affines.apply_affine(np.linalg.inv(self._from_scan), list(itertools.product(*source)))
        last = np.subtract(self.geometry.shape, 1)
        low, high = np.floor(corners.min(axis=0)).clip(0, last), np.ceil(corners.max(axis=0)).clip(0, last)
        box = tuple(slice(int(start), int(end) + 1) for start, end in zip(low, high, strict=True))
        return enclosing(box, self.class_masks.box(channel) or box)

    def of_class(self, channel: int, values: np.ndarray, rest: float = 0.0) -> np.ndarray:
        """``(V,)`` values of the channel's region, on its `box`."""
        region = self.prediction.classes[channel].region
        return self._regrid(region.in_box(values, rest), region.box, self.box(channel), rest)

    def _regrid(self, values: np.ndarray, source: Box, box: Box, rest: float = 0.0) -> np.ndarray:
        to_source = np.linalg.inv(_from_box(source)) @ self._from_scan @ _from_box(box)
        return regrid(np.atleast_3d(values), to_source, box_shape(box), rest)

    @cached_property
    def _by_samples(self) -> tuple[np.ndarray, ClassMasks[int]]:
        return self._judged("mean")

    def _judged(self, field: str) -> tuple[np.ndarray, ClassMasks[int]]:
        """What these probabilities say: the chance that the delivered mask is wrong, and a mask of their own."""
        activation, classes, shape = self.prediction.activation, self.prediction.classes, self.geometry.shape
        error, best = np.zeros(shape, np.float32), np.zeros(shape, np.float32)
        own_mask = np.zeros(
            shape if activation == "softmax" else (len(classes), *shape), np.min_scalar_type(len(classes))
        )
        for channel, each in enumerate(classes):
            box, values = self.box(channel), self.of_class(channel, getattr(each, field), each.rest)
            wrong = class_error(values, self.class_masks.within(channel, box), activation)
            np.maximum(error[box], wrong, out=error[box])
            if activation == "sigmoid":
                own_mask[channel][box] = values > 0.5
            else:
                own_mask[box][values > best[box]] = channel
                np.maximum(best[box], values, out=best[box])
        return error, ClassMasks(own_mask, {channel: [channel] for channel in range(len(classes))})


def _from_box(box: Box) -> np.ndarray:
    """From an index within a 2D or 3D box to the grid's."""
    return nib.affines.from_matvec(np.eye(3), [*(side.start for side in box), 0][:3])
