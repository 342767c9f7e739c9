"""From a prediction on the device to the scores, maps and mask that a result keeps, on the grid of the scan.

The work is done on the prediction's device, one class at a time and each on its own box. Only finished maps are copied.
"""

import copy
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, cast

import nibabel as nib
import numpy as np
import torch
from torch import Tensor

from monai_unc.errors import UncertaintyError, dimensions
from monai_unc.inferers.prediction import Prediction
from monai_unc.io.label_matching import LabelScheme
from monai_unc.io.scan import Geometry
from monai_unc.machine import releasing_memory
from monai_unc.metrics.boxes import Box, ClassMasks, bounding_box, box_shape, enclosing, moved_index, whole_grid
from monai_unc.metrics.interpolation import regrid
from monai_unc.metrics.scores import ClassScores, soft_dice
from monai_unc.metrics.statistics import CLASS_MAPS, class_error
from monai_unc.models.segmenter import Prepared, numbered_classes
from monai_unc.records.names import DEFAULT_MAPS
from monai_unc.records.results import ClassRecord, Membership
from monai_unc.records.saved import NEGLIGIBLE, SavedClass, SavedMaps

#: Maps are rounded to so many steps from 0 to 1. The digits beyond are noise that does not compress.
_ROUNDING_STEPS = 2**12

#: Rounding may change this share of a class's voxels, or this many of a small class's.
_ROUNDED_SHARE, _ROUNDED_VOXELS = 0.01, 5
#: Even in small classes, it changes no more than this share of the whole mask.
_MOST_ROUNDED = 0.05

#: Reads a mask from elsewhere on this grid, and numbers it by this scheme.
ReadMask = Callable[[Geometry, LabelScheme], np.ndarray]


class _SavedVoxels(NamedTuple):
    """The box of the saved maps, the scan's voxels that they keep, and the masks of one pass and of the samples."""

    box: Box
    relevant: Tensor
    masks: tuple[Tensor, Tensor]


class PredictionOnScan:
    """A prediction as seen on the grid of its scan.

    The mask comes through the model's own postprocessing, and the maps by geometry alone.

    Args:
        prediction: its ``output`` must be the model's mask.
        given: reads another mask to deliver in its place.

    Attributes:
        class_masks: the delivered mask by output channel.
    """

    def __init__(
        self, prepared: Prepared, prediction: Prediction, geometry: Geometry, given: ReadMask | None = None
    ) -> None:
        self.geometry = geometry
        self.foreground = prediction.foreground
        self.prediction = prediction
        self._from_scan = prepared.from_scan
        channels = len(prediction.classes)
        first = 1 - self.foreground.start
        self.classes = prepared.classes or numbered_classes((f"class_{first + n}" for n in range(channels)), first)
        if len(self.classes) != channels:
            raise UncertaintyError(
                f"The network has {channels} output channels, but {len(self.classes)} classes are named; set `classes`."
            )
        mask = prediction.output if given is None else self._given_mask(given)
        if mask.shape not in (geometry.shape, (channels, *geometry.shape)):
            raise UncertaintyError(
                f"The model's mask is {dimensions(mask.shape)}, but the scan is {dimensions(geometry.shape)}."
            )
        self.mask = np.ascontiguousarray(mask, np.min_scalar_type(int(mask.max())))
        stored = self.mask if self.mask.itemsize == 1 else self.mask.astype(np.int32)
        self._mask = torch.tensor(stored, device=prediction.classes[0].voxels.index.device)
        class_labels = {channel: output_class.labels for channel, output_class in enumerate(self.classes)}
        valid = {0, 1} if mask.ndim == 4 else {0}.union(*class_labels.values())
        if unknown := set(self._mask.flatten().bincount().nonzero()[:, 0].tolist()) - valid:
            raise UncertaintyError(f"The mask has label {min(unknown)}, which belongs to no class; set `classes`.")
        self.class_masks = ClassMasks(self.mask, class_labels)

    def _given_mask(self, read: ReadMask) -> np.ndarray:
        """Read a mask from elsewhere, and give it the form of the model's: labels, or a volume for each channel."""
        classes = {self.classes[channel].name: list(self.classes[channel].labels) for channel in self.foreground}
        is_channelled = self.prediction.output.ndim == 4
        mask = read(self.geometry, LabelScheme(classes, channelled=is_channelled))
        if not is_channelled:
            return mask
        masks = ClassMasks(mask, classes)
        return np.stack([masks.within(name, whole_grid(masks.shape)) for name in classes]).view(np.uint8)

    def agreement(self, channel: int, of_the_model: float | None) -> float | None:
        """Return the delivered mask's soft Dice as a share of ``of_the_model``, which is that of the model's own mask.

        For a sure model that is the Dice of the two masks. Where the model is in doubt, a difference counts for less.
        It is None if neither mask has the class.
        """
        score = soft_dice(self.of_class(channel, self.prediction.classes[channel].baseline), self.delivered(channel))
        if score is None:
            return None if of_the_model is None else 0.0
        return min(score / (of_the_model or 1), 1.0)

    def is_the_models_mask(self) -> bool:
        """Whether the delivered mask is the model's own, but for the few voxels that rounding may change."""
        labels = {channel: output_class.labels for channel, output_class in enumerate(self.classes)}
        own = ClassMasks(self.prediction.output, labels)
        sizes, differences = [], []
        for channel in self.foreground:
            if boxes := [box for masks in (own, self.class_masks) if (box := masks.box(channel))]:
                box = enclosing(*boxes)
                sizes.append(own.count(channel))
                differences.append(np.count_nonzero(own.within(channel, box) != self.class_masks.within(channel, box)))
        allowed = np.maximum(_ROUNDED_SHARE * np.array(sizes), _ROUNDED_VOXELS)
        return bool(sizes and (differences <= allowed).all() and sum(differences) <= _MOST_ROUNDED * sum(sizes))

    def map(self, name: str) -> np.ndarray:
        """Return a map on the scan's grid as float32 ``(i, j, k)``, or ``(C, i, j, k)`` if each class has its own.

        Where the model did not look, it is certain of background.
        """
        classes = self.prediction.classes
        if name not in CLASS_MAPS:
            return _in_file_order(self._volume(name))
        result = np.zeros((len(classes), *self.geometry.shape), np.float32)
        for channel, statistics in enumerate(classes):
            rest = statistics.rest if name == "mean" else 0.0
            if rest:
                result[channel] = rest
            values = _rounded(self.of_class(channel, getattr(statistics, name), rest))
            result[channel][self.box(channel)] = values.cpu().numpy()
        return result

    def _volume(self, name: str) -> Tensor:
        """Return a map that is one volume for all classes, on the scan's grid and still on the device."""
        if name == "error_probability":
            return self._sampled_error_and_mask[0]
        return self._uncertainty if name == "uncertainty" else self._regridded_map(name)

    @cached_property
    def _uncertainty(self) -> Tensor:
        return self._regridded_map("uncertainty")

    def _regridded_map(self, name: str) -> Tensor:
        box = enclosing(*(statistics.voxels.box for statistics in self.prediction.classes))
        return _rounded(self._regrid(self.prediction.map(name)[box], box, whole_grid(self.geometry.shape)))

    def saved(self) -> tuple[SavedMaps, _SavedVoxels]:
        """Return the maps that evaluation needs, on the box that holds the mask and all doubt.

        They have no classes yet. `saved_class` makes those from the second result, and needs much less of this object.
        """
        maps = {name: self._volume(name) for name in DEFAULT_MAPS}
        relevant = (self._mask if self._mask.ndim == 3 else self._mask.amax(dim=0)) > 0
        for values in maps.values():
            relevant |= values > NEGLIGIBLE
        box = bounding_box(relevant) or whole_grid((1, 1, 1))
        maps["one_pass"], one_pass_mask = self._error_and_mask("baseline")
        cropped = {name: maps.pop(name)[box].half().contiguous().cpu().numpy() for name in list(maps)}
        saved = SavedMaps(box, cropped, [], self.mask[box] if self.mask.ndim == 3 else self.mask[:, *box])
        return saved, _SavedVoxels(box, relevant, (one_pass_mask, self._sampled_error_and_mask[1]))

    def saved_class(self, channel: int, voxels: _SavedVoxels) -> SavedClass:
        """Return the statistics of one class that evaluation needs."""
        box, statistics = self.box(channel), self.prediction.classes[channel]
        std = _rounded(self.of_class(channel, statistics.std))
        masks = [_of_channel(mask, channel, (channel,), box) for mask in voxels.masks]
        masks.append(self.of_class(channel, statistics.found.float()) >= 0.5)
        matters = ((std > NEGLIGIBLE) | masks[0] | masks[1] | masks[2]) & voxels.relevant[box]
        kept = matters.flatten().nonzero()[:, 0].int()
        del matters
        fields = moved_index(kept, box, voxels.box), std.flatten()[kept].half(), *(m.flatten()[kept] for m in masks)
        return SavedClass(*(field.cpu().numpy() for field in fields))

    def without_maps(self) -> "PredictionOnScan":
        """Return a copy that holds only what `saved_class` and the delivered mask need."""
        lean = copy.copy(self)
        lean.prediction = self.prediction.without("mean", "baseline", "predicted")
        for cached in ("_uncertainty", "_sampled_error_and_mask"):
            vars(lean).pop(cached, None)
        return lean

    def box(self, channel: int) -> Box:
        """Return the box of the scan that holds the channel's statistics and its part of the delivered mask."""
        source = [*((side.start - 1, side.stop) for side in self.prediction.classes[channel].voxels.box), (-1, 1)][:3]
        corners = nib.affines.apply_affine(np.linalg.inv(self._from_scan), list(itertools.product(*source)))
        last = np.subtract(self.geometry.shape, 1)
        low = np.floor(corners.min(axis=0)).clip(0, last)
        high = np.ceil(corners.max(axis=0)).clip(0, last)
        box = tuple(slice(int(start), int(end) + 1) for start, end in zip(low, high, strict=True))
        return enclosing(box, self.class_masks.box(channel) or box)

    def of_class(self, channel: int, values: Tensor, rest: float = 0.0) -> Tensor:
        """Bring ``(V,)`` values of the channel's voxels to its `box`."""
        voxels = self.prediction.classes[channel].voxels
        return self._regrid(voxels.in_box(values, rest), voxels.box, self.box(channel), rest)

    def delivered(self, channel: int) -> Tensor:
        """Return the channel's part of the delivered mask, as booleans on its `box`."""
        return _of_channel(self._mask, channel, self.classes[channel].labels, self.box(channel))

    def _regrid(self, values: Tensor, source: Box, box: Box, rest: float = 0.0) -> Tensor:
        """Resample values from the box ``source`` of the network's grid to ``box`` of the scan's."""
        to_source = np.linalg.inv(_from_box(source)) @ self._from_scan @ _from_box(box)
        return regrid(torch.atleast_3d(values), to_source, box_shape(box), rest)

    @cached_property
    def _sampled_error_and_mask(self) -> tuple[Tensor, Tensor]:
        return self._error_and_mask("mean")

    def _error_and_mask(self, field: str) -> tuple[Tensor, Tensor]:
        """Return the chance that the delivered mask is wrong, and a mask of the probabilities' own.

        ``field`` names the probabilities: ``mean`` or ``baseline``. Their mask holds channel numbers for a softmax,
        and has a volume for each channel of a sigmoid.
        """
        activation, classes, shape = self.prediction.activation, self.prediction.classes, self.geometry.shape
        error, best = (self._mask.new_zeros(shape, dtype=torch.float) for _ in range(2))
        if activation == "sigmoid":
            mask = error.new_zeros(len(classes), *shape, dtype=torch.bool)
        else:
            mask = error.new_zeros(shape, dtype=torch.uint8 if len(classes) <= 2**8 else torch.int16)
        for channel, statistics in releasing_memory(enumerate(classes), self._mask.device):
            box = self.box(channel)
            values = self.of_class(channel, getattr(statistics, field), statistics.rest)
            error[box].clamp_(min=class_error(values, self.delivered(channel), activation))
            if activation == "sigmoid":
                mask[channel][box] = values > 0.5
            else:
                mask[box].masked_fill_(values > best[box], channel)
                best[box].clamp_(min=values)
        return _rounded(error), mask


def _rounded(values: Tensor) -> Tensor:
    """Round a map in place, so that it compresses."""
    return values.mul_(_ROUNDING_STEPS).round_().div_(_ROUNDING_STEPS)


def _of_channel(mask: Tensor, channel: int, labels: tuple[int, ...], box: Box) -> Tensor:
    """Select one channel of a mask on a box: its volume of ``(C, i, j, k)``, or its labels in ``(i, j, k)``."""
    if mask.ndim == 4:
        return mask[channel][box] > 0
    selected = mask.new_zeros(box_shape(box), dtype=torch.bool)
    for label in labels:
        if label <= torch.iinfo(mask.dtype).max:
            selected |= mask[box] == label
    return selected


def _in_file_order(volume: Tensor) -> np.ndarray:
    """Copy ``(i, j, k)`` to the host with its first axis running fastest, as it is stored in a NIfTI file."""
    return volume.permute(2, 1, 0).contiguous().cpu().numpy().T


def _from_box(box: Box) -> np.ndarray:
    """Return the affine from an index within a 2D or 3D box to the index on its grid."""
    return nib.affines.from_matvec(np.eye(3), [*(side.start for side in box), 0][:3])


@dataclass(frozen=True)
class Measured:
    """A prediction's maps, mask and scores on the host, from which a `Result` is made.

    Attributes:
        volumes: on the scan's grid, each map and last the mask (``seg``).
        scores, classes: of the case, and of each foreground class by name.
        features, samples, is_converted, notes, rate, seconds_per_sample: as in `Prediction`.
        is_given_the_models: a mask was given, and it equals the model's own.
    """

    volumes: dict[str, np.ndarray]
    saved: SavedMaps
    scores: dict[str, float | None]
    classes: dict[str, ClassRecord]
    features: dict[str, np.ndarray]
    samples: int
    is_converted: bool
    notes: list[str]
    rate: float
    seconds_per_sample: float
    is_given_the_models: bool


def measure(
    prediction: Prediction, prepared: Prepared, geometry: Geometry, maps: Sequence[str], given: ReadMask | None = None
) -> Measured:
    """Score a prediction and bring it to the scan's grid. Its statistics are freed on the way, so keep no reference.

    Args:
        given: reads a mask from elsewhere, which takes the place of the model's. ``soft_dice`` is then their agreement.
    """
    scores = prediction.scores()
    prediction = prediction.only_for(maps)
    on_scan = PredictionOnScan(prepared, prediction, geometry, given)
    del prediction
    if given:
        for channel, class_scores in scores.classes.items():
            class_scores.scores["soft_dice"] = on_scan.agreement(channel, class_scores.scores["soft_dice"])
    volumes = {name: on_scan.map(name) for name in maps} | {"seg": on_scan.mask}
    saved, voxels = on_scan.saved()
    on_scan = on_scan.without_maps()  # which makes room for the classes
    for channel in releasing_memory(on_scan.foreground, voxels.relevant.device):
        saved.classes.append(on_scan.saved_class(channel, voxels))
    del voxels
    prediction = on_scan.prediction
    return Measured(
        volumes=volumes,
        saved=saved,
        scores=scores.case,
        classes={
            on_scan.classes[channel].name: _class_record(on_scan, channel, class_scores)
            for channel, class_scores in scores.classes.items()
        },
        features=prediction.features,
        samples=prediction.samples,
        is_converted=prediction.is_converted,
        notes=prediction.notes,
        rate=prediction.rate,
        seconds_per_sample=prediction.seconds_per_sample,
        is_given_the_models=given is not None and on_scan.is_the_models_mask(),
    )


def _class_record(on_scan: PredictionOnScan, channel: int, scores: ClassScores) -> ClassRecord:
    voxels = on_scan.class_masks.count(channel)
    voxel_ml = on_scan.geometry.voxel_ml
    return ClassRecord(
        labels=list(on_scan.classes[channel].labels),
        voxels=voxels,
        volume_ml=None if voxel_ml is None else round(voxels * voxel_ml, 6),
        membership=Membership(**scores.band._asdict()),
        **cast(dict[str, Any], scores.scores),
    )
