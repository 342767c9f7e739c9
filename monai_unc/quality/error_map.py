"""For each class, the chance in each voxel that the mask is wrong about it.

`by_samples` takes it from the samples alone. `on_scale` brings that to what a policy's labels showed, and `with_policy`
adds what the shape prior and any stored network say, from the inputs that `class_inputs` computes.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import nibabel as nib
import numpy as np
import torch
from scipy import ndimage
from scipy.special import expit, logit

from monai_unc.metrics.boxes import (
    Box,
    ClassMasks,
    box_around,
    box_shape,
    enclosing,
    moved_index,
    recropped,
    whole_grid,
    widened,
)
from monai_unc.metrics.interpolation import regrid
from monai_unc.metrics.shapes import MaskMeasures
from monai_unc.quality.evidence import VOXEL_INPUTS, ErrorModel, ErrorScale, Evidence
from monai_unc.quality.prior import Prior, shape_prior
from monai_unc.records.saved import NEGLIGIBLE, SavedMaps

#: How far "close" and "around" reach, as shares of the side of a cube of the class's size.
_CLOSE, _AROUND = 0.06, 0.25
#: Where the prior's chance is higher than this, the class may be.
_POSSIBLE = 0.02
#: Brings the prior's misfit to about 1, as an input of the error model.
_MISFIT_FACTOR = 4

#: The share of a voxel's doubt that is the mean of its surroundings.
_SURROUNDINGS = 0.3

#: Beside a network, the samples' say in an ordinary mask.
_SAMPLES_WEIGHT = 0.6
#: By this share a network's logits shrink for a mask that is far from ordinary, as few that it learnt from were.
_CAUTION = 0.2
_CHUNK_VOXELS = 2**17


@dataclass(frozen=True, eq=False)
class MaskOnScan:
    """A mask on its scan's grid, with the doubt that the model's unperturbed pass has about it.

    Attributes:
        upright: the scan's `Geometry.upright_affine`.
        one_pass: on ``box``, the chance that the mask is wrong by the unperturbed pass alone.
    """

    classes: ClassMasks[str]
    upright: np.ndarray
    box: Box
    one_pass: np.ndarray

    @cached_property
    def spacing(self) -> np.ndarray:
        return nib.affines.voxel_sizes(self.upright)

    @cached_property
    def axes(self) -> np.ndarray:
        """Whether each axis has more than one voxel."""
        return np.greater(self.classes.shape, 1)

    def reach(self, voxels: float, share: float) -> np.ndarray:
        """Return this share of the side of a cube of so many voxels, as a number of voxels along each axis.

        It is 0 only across thick slices, and along an axis of one voxel.
        """
        side = (voxels * self.spacing[self.axes].prod()) ** (1 / max(self.axes.sum(), 1))
        least = self.spacing < 2 * self.spacing[self.axes].min(initial=np.inf)
        return np.maximum(np.rint(share * side / self.spacing), least).astype(int) * self.axes

    @property
    def to_mm(self) -> np.ndarray:
        """The 4 x 4 matrix from an index to a position as `MaskMeasures` gives it."""
        linear, last = self.upright[:3, :3], np.subtract(self.classes.shape, 1)
        return nib.affines.from_matvec(linear, np.abs(linear).sum(axis=1) / 2 - np.minimum(linear, 0) @ last)


@dataclass(frozen=True, eq=False)
class ClassInputs:
    """The error model's inputs for the voxels in and around one class.

    Attributes:
        voxels: flat positions within ``box`` of the voxels that are in or near the mask or the prior.
        fields: by name, a value for each of them, or one for all.
        usual_voxels: the class's usual size if it has a prior, and otherwise its size here.
    """

    box: Box
    voxels: np.ndarray
    fields: dict[str, np.ndarray | float]
    usual_voxels: float

    def rows(self, chosen: np.ndarray | slice) -> np.ndarray:
        """Return the `VOXEL_INPUTS` of the chosen ``voxels``, ``(chosen, inputs)``."""
        values = {name: np.broadcast_to(field, self.voxels.shape)[chosen] for name, field in self.fields.items()}
        values["doubt_logit"] = logit((values["doubt"].astype(np.float32) / 2).clip(0.002, 0.6)) / 3 + 1
        return np.stack([values[name] for name in VOXEL_INPUTS], axis=1, dtype=np.float32)


def local_mean(values: np.ndarray, reach: np.ndarray) -> np.ndarray:
    """Average over a box that reaches so many voxels to each side, along each axis."""
    return ndimage.uniform_filter(values, 2 * reach + 1, np.float32, mode="nearest")


def class_inputs(name: str, mask: MaskOnScan, measures: MaskMeasures, others: Sequence[Evidence]) -> ClassInputs | None:
    """Compute the error model's inputs for one class, or None if neither the mask nor a prior has it in the image.

    The factors bring each input to about 1.
    """
    prior = shape_prior(name, measures, [other.masks for other in others])
    boxes = [box for box in (mask.classes.box(name), _box_of(prior, mask) if prior else None) if box]
    if not boxes:
        return None
    size = prior.size / mask.spacing[mask.axes].prod() if prior else mask.classes.count(name)
    close, around = mask.reach(size, _CLOSE), mask.reach(size, _AROUND)
    box = widened(enclosing(*boxes), around, mask.classes.shape)
    inside = mask.classes.within(name, box).astype(np.float32)
    doubt = recropped(mask.one_pass, mask.box, box)
    if prior:
        on_mask, in_place = _on_box(prior.on_mask, prior, mask, box), _on_box(prior.in_place, prior, mask, box)
    else:
        on_mask = in_place = inside
    share_around = local_mean(inside, around)
    near = share_around > 0.005
    voxels = np.flatnonzero(near | (inside > 0) | (on_mask > _POSSIBLE) | (in_place > _POSSIBLE))

    def kept(values: np.ndarray, factor: float = 1) -> np.ndarray:
        return (factor * values.ravel()[voxels]).astype(np.float16)

    confidences = [other.class_scores.get(name, {}).get("soft_dice") for other in others]
    usual_confidence = np.median([confidence for confidence in confidences if confidence is not None] or [0.95])
    fields: dict[str, np.ndarray | float] = {
        "inside": kept(inside),
        "doubt": kept(doubt, 2),
        "doubt_close": kept(local_mean(doubt, close), 3),
        "doubt_around": kept(local_mean(doubt, around), 5),
        "edge_close": kept(np.abs(local_mean(inside, close) - inside), 2),
        "edge_around": kept(np.abs(share_around - inside)),
        "against_prior": kept(np.abs(on_mask - inside)),
        "against_place": kept(np.abs(in_place - inside)),
        "has_prior": float(bool(prior)),
        "misfit": _MISFIT_FACTOR * prior.misfit if prior else 0.0,
        "size": float(np.clip(np.log((inside.sum() + 1) / (size + 1)), -2, 2)),
        "class_doubt": _log_doubt((doubt[near].sum() + 1) / (inside.sum() + 1)),
        "usual_doubt": _log_doubt(2 - 2 * usual_confidence),
    }
    return ClassInputs(box, voxels, fields, size) if len(voxels) else None


def _log_doubt(share: float | np.floating) -> float:
    return float(np.log(min(share, 3) + 0.01) + 2)


def _box_of(prior: Prior, mask: MaskOnScan) -> Box | None:
    """Return the box of the scan in which the prior may have the class, or None if that lies outside the image."""
    cells = np.nonzero(np.maximum(prior.on_mask, prior.in_place) > _POSSIBLE)
    if not len(cells[0]):
        return None
    corners = list(itertools.product(*((side.start - 1, side.stop) for side in box_around(cells))))
    indices = nib.affines.apply_affine(np.linalg.inv(mask.to_mm) @ prior.to_mm, corners)
    low, high = np.floor(indices.min(axis=0)).clip(0), np.minimum(np.ceil(indices.max(axis=0)) + 1, mask.classes.shape)
    return tuple(slice(int(start), int(end)) for start, end in zip(low, high, strict=True)) if all(low < high) else None


def _on_box(values: np.ndarray, prior: Prior, mask: MaskOnScan, box: Box) -> np.ndarray:
    """Resample values from the prior's grid onto a box of the scan."""
    from_box = nib.affines.from_matvec(np.eye(3), [side.start for side in box])
    to_prior = np.linalg.inv(prior.to_mm) @ mask.to_mm @ from_box
    return regrid(torch.tensor(values, dtype=torch.float), to_prior, box_shape(box)).numpy()


@dataclass(frozen=True, eq=False)
class ClassErrors:
    """The voxels in which the mask may be wrong about one class.

    Attributes:
        voxels, chance: flat positions in the scan, each with its chance. Elsewhere it is negligible.
        usual_voxels: the class's usual size where that is known, and otherwise its size here.
    """

    name: str
    voxels: np.ndarray
    chance: np.ndarray
    usual_voxels: float


def by_samples(mask: MaskOnScan, saved: SavedMaps) -> Iterator[ClassErrors]:
    """Share ``error_probability`` out among the classes.

    Outside its mask, a class answers for as much as it varies between the samples.
    """
    error, uncertainty = (saved.maps[name].ravel() for name in ("error_probability", "uncertainty"))
    for name, saved_class in zip(mask.classes.names, saved.classes, strict=True):
        kept = error[saved_class.voxels] > NEGLIGIBLE
        in_box = saved_class.voxels[kept]
        voxels = saved.in_scan(in_box, mask.classes.shape)
        share = saved_class.std[kept] / np.maximum(uncertainty[in_box], NEGLIGIBLE, dtype=np.float32)
        share[mask.classes.at(name, voxels) | saved_class.sampled_mask[kept]] = 1
        yield ClassErrors(name, voxels, error[in_box] * share.clip(0, 1), mask.classes.count(name))


def doubt_logits(sampled: ClassErrors, mask: MaskOnScan) -> tuple[np.ndarray, np.ndarray]:
    """Rank the voxels by how likely the mask is wrong about a class. Errors come in patches, so neighbours count too.

    Returns:
        The flat positions of the voxels that are in doubt or near such, and their logits.
    """
    shape, size = mask.classes.shape, mask.classes.count(sampled.name)
    if not len(sampled.voxels):
        return sampled.voxels, sampled.chance
    around, indices = mask.reach(size, _AROUND), np.unravel_index(sampled.voxels, shape)
    box = widened(box_around(indices), around, shape)
    chance = np.zeros(box_shape(box), np.float32)
    chance[*(along - side.start for along, side in zip(indices, box, strict=True))] = sampled.chance
    mixed = (1 - _SURROUNDINGS) * chance + _SURROUNDINGS * local_mean(chance, around)
    kept = (chance > 0) | (mixed > NEGLIGIBLE)
    logits = logit(mixed[kept].clip(NEGLIGIBLE / 10, 1 - NEGLIGIBLE))
    return moved_index(np.flatnonzero(kept), box, whole_grid(shape)), logits


def on_scale(sampled: ClassErrors, mask: MaskOnScan, scale: ErrorScale) -> ClassErrors:
    """Turn the samples' chances for a class into those that the labelled calibration masks bear out."""
    voxels, logits = doubt_logits(sampled, mask)
    chance = expit(scale.slope * logits + scale.inside * mask.classes.at(sampled.name, voxels) + scale.offset).astype(
        np.float32
    )
    return ClassErrors(sampled.name, voxels, chance, sampled.usual_voxels)


def with_policy(
    sampled: ClassErrors, inputs: ClassInputs, model: ErrorModel | None, shape: tuple[int, ...]
) -> ClassErrors:
    """Combine the samples' chances for a class with those of the policy's error model and of its prior.

    Far from the mask and the prior, the samples speak alone.
    """
    voxels = moved_index(inputs.voxels, inputs.box, whole_grid(shape))
    places = np.searchsorted(voxels, sampled.voxels).clip(max=len(voxels) - 1)
    near = voxels[places] == sampled.voxels
    from_samples = np.zeros(len(voxels), np.float32)
    from_samples[places[near]] = sampled.chance[near]
    chance = from_samples
    if model:
        chunks = [slice(start, start + _CHUNK_VOXELS) for start in range(0, len(voxels), _CHUNK_VOXELS)]
        learnt = np.concatenate([model.chance(inputs.rows(chunk)) for chunk in chunks])
        if model.from_labels:
            ordinary = _how_ordinary(inputs)
            chance = expit(logit(learnt) * np.float32(1 - _CAUTION * (1 - ordinary)))
            chance += _SAMPLES_WEIGHT * ordinary * (from_samples - chance)
        else:
            chance = np.maximum(learnt, from_samples)
    chance = np.maximum(chance, _by_prior_alone(inputs))
    voxels, chance = np.concatenate([voxels, sampled.voxels[~near]]), np.concatenate([chance, sampled.chance[~near]])
    return ClassErrors(sampled.name, voxels, chance, inputs.usual_voxels)


def _how_ordinary(inputs: ClassInputs) -> float:
    """Return 1 for a class that fits its prior as well as usual, with no more doubt than usual.

    It falls towards 0 as either gets worse.
    """
    misfit, doubt, usual = (float(inputs.fields[name]) for name in ("misfit", "class_doubt", "usual_doubt"))
    return math.exp(-2 * (max(misfit, 0) + max(doubt - usual, 0)))


def _by_prior_alone(inputs: ClassInputs) -> np.ndarray:
    """Return the chance of an error by the prior, for a mask that fits it worse than any that labels could teach of.

    The prior counts once the mask overlaps it by 0.12 less than usual, and wholly at 0.22.
    """
    share = np.clip((inputs.fields["misfit"] / _MISFIT_FACTOR - 0.12) / 0.1, 0, 1)
    return np.multiply(inputs.fields["against_prior"], share, dtype=np.float32)
