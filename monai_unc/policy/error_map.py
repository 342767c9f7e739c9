"""For each class, the chance that the mask is wrong about it: by the samples, and by what a policy adds to them."""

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

from monai_unc.measures.boxes import (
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
from monai_unc.measures.interpolation import regrid
from monai_unc.measures.shapes import MaskMeasures
from monai_unc.policy.prior import Prior, shape_prior
from monai_unc.policy.stored import VOXEL_INPUTS, Evidence, Policy
from monai_unc.runs.saved import NEGLIGIBLE, SavedMaps

#: How far "close" and "around" reach, as shares of the side of a cube of the class's size.
_CLOSE, _AROUND = 0.06, 0.25
_POSSIBLE = 0.02
MISFIT_FACTOR = 4


@dataclass(frozen=True, eq=False)
class MaskOnScan:
    """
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
        """True for each axis with more than one voxel."""
        return np.greater(self.classes.shape, 1)

    def reach(self, voxels: float, share: float) -> np.ndarray:
        """In voxels along each axis, this share of the side of a cube of so many voxels. Only across thick slices can
        it be 0."""
        side = (voxels * self.spacing[self.axes].prod()) ** (1 / max(self.axes.sum(), 1))
        least = self.spacing < 2 * self.spacing[self.axes].min(initial=np.inf)
        return np.maximum(np.rint(share * side / self.spacing), least).astype(int) * self.axes

    @property
    def to_mm(self) -> np.ndarray:
        """From an index to a position as `MaskMeasures` gives it."""
        linear, last = self.upright[:3, :3], np.subtract(self.classes.shape, 1)
        return nib.affines.from_matvec(linear, np.abs(linear).sum(axis=1) / 2 - np.minimum(linear, 0) @ last)


@dataclass(frozen=True, eq=False)
class ClassInputs:
    """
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
        """`VOXEL_INPUTS` for some of ``voxels``."""
        values = {name: np.broadcast_to(each, self.voxels.shape)[chosen] for name, each in self.fields.items()}
        values["doubt_logit"] = logit((values["doubt"].astype(np.float32) / 2).clip(0.002, 0.6)) / 3 + 1
        return np.stack([values[name] for name in VOXEL_INPUTS], axis=1, dtype=np.float32)


def local_mean(values: np.ndarray, reach: np.ndarray) -> np.ndarray:
    return ndimage.uniform_filter(values, 2 * reach + 1, np.float32, mode="nearest")


def class_inputs(name: str, mask: MaskOnScan, measures: MaskMeasures, others: Sequence[Evidence]) -> ClassInputs | None:
    """None if neither the mask nor a prior has the class in the image. The factors bring each input to about 1."""
    prior = shape_prior(name, measures, [each.masks for each in others])
    boxes = [each for each in (mask.classes.box(name), prior and _box_of(prior, mask)) if each]
    if not boxes:
        return None
    size = prior.size / mask.spacing[mask.axes].prod() if prior else mask.classes.count(name)
    close, around = mask.reach(size, _CLOSE), mask.reach(size, _AROUND)
    box = widened(enclosing(*boxes), around, mask.classes.shape)
    inside, doubt = mask.classes.within(name, box).astype(np.float32), recropped(mask.one_pass, mask.box, box)
    priors = [_on_box(each, prior, mask, box) for each in (prior.on_mask, prior.in_place)] if prior else [inside] * 2
    share_around = local_mean(inside, around)
    near = share_around > 0.005
    voxels = np.flatnonzero(near | (inside > 0) | (priors[0] > _POSSIBLE) | (priors[1] > _POSSIBLE))

    def kept(values: np.ndarray, factor: float = 1) -> np.ndarray:
        return (factor * values.ravel()[voxels]).astype(np.float16)

    confidences = [each.class_scores.get(name, {}).get("soft_dice") for each in others]
    fields: dict[str, np.ndarray | float] = {
        "inside": kept(inside),
        "doubt": kept(doubt, 2),
        "doubt_close": kept(local_mean(doubt, close), 3),
        "doubt_around": kept(local_mean(doubt, around), 5),
        "edge_close": kept(np.abs(local_mean(inside, close) - inside), 2),
        "edge_around": kept(np.abs(share_around - inside)),
        "against_prior": kept(np.abs(priors[0] - inside)),
        "against_place": kept(np.abs(priors[1] - inside)),
        "has_prior": float(bool(prior)),
        "misfit": MISFIT_FACTOR * prior.misfit if prior else 0.0,
        "size": float(np.clip(np.log((inside.sum() + 1) / (size + 1)), -2, 2)),
        "class_doubt": _log_doubt((doubt[near].sum() + 1) / (inside.sum() + 1)),
        "usual_doubt": _log_doubt(2 - 2 * np.median([each for each in confidences if each is not None] or [0.95])),
    }
    return ClassInputs(box, voxels, fields, size) if len(voxels) else None


def _log_doubt(share: float | np.floating) -> float:
    return float(np.log(min(share, 3) + 0.01) + 2)


def _box_of(prior: Prior, mask: MaskOnScan) -> Box | None:
    cells = np.nonzero(np.maximum(prior.on_mask, prior.in_place) > _POSSIBLE)
    if not len(cells[0]):
        return None
    corners = list(itertools.product(*((side.start - 1, side.stop) for side in box_around(cells))))
    indices = nib.affines.apply_affine(np.linalg.inv(mask.to_mm) @ prior.to_mm, corners)
    low, high = np.floor(indices.min(axis=0)).clip(0), np.minimum(np.ceil(indices.max(axis=0)) + 1, mask.classes.shape)
    return tuple(slice(int(start), int(end)) for start, end in zip(low, high, strict=True)) if all(low < high) else None


def _on_box(values: np.ndarray, prior: Prior, mask: MaskOnScan, box: Box) -> np.ndarray:
    from_box = nib.affines.from_matvec(np.eye(3), [side.start for side in box])
    to_prior = np.linalg.inv(prior.to_mm) @ mask.to_mm @ from_box
    return regrid(torch.tensor(values, dtype=torch.float), to_prior, box_shape(box)).numpy()


#: The samples' say in an ordinary mask.
_SAMPLES_WEIGHT = 0.6
#: By this share the learnt logits shrink for a mask that is far from ordinary, whose damage was hardly rehearsed.
_CAUTION = 0.2
_CHUNK = 2**17


@dataclass(frozen=True, eq=False)
class ClassErrors:
    """
    Attributes:
        voxels, chance: flat positions in the scan, each with its chance. Elsewhere it is negligible.
        usual_voxels: the class's usual size where that is known, and otherwise its size here.
    """

    name: str
    voxels: np.ndarray
    chance: np.ndarray
    usual_voxels: float


def by_samples(mask: MaskOnScan, saved: SavedMaps) -> Iterator[ClassErrors]:
    """``error_probability``, shared out. Outside its mask a class answers for as much as it varies between samples."""
    error, uncertainty = (saved.maps[name].ravel() for name in ("error_probability", "uncertainty"))
    for name, own in zip(mask.classes.names, saved.classes, strict=True):
        kept = error[own.voxels] > NEGLIGIBLE
        in_box = own.voxels[kept]
        voxels = saved.in_scan(in_box, mask.classes.shape)
        share = own.std[kept] / np.maximum(uncertainty[in_box], NEGLIGIBLE, dtype=np.float32)
        share[mask.classes.at(name, voxels) | own.sampled_mask[kept]] = 1
        yield ClassErrors(name, voxels, error[in_box] * share.clip(0, 1), mask.classes.count(name))


def with_policy(sampled: ClassErrors, inputs: ClassInputs, policy: Policy, shape: tuple[int, ...]) -> ClassErrors:
    """Far from the mask and the prior, the samples speak alone."""
    voxels = moved_index(inputs.voxels, inputs.box, whole_grid(shape))
    places = np.searchsorted(voxels, sampled.voxels).clip(max=len(voxels) - 1)
    near, by_them = voxels[places] == sampled.voxels, np.zeros(len(voxels), np.float32)
    by_them[places[near]] = sampled.chance[near]
    learnt = policy.error_model.chance if policy.error_model else _by_prior_alone
    chance = np.concatenate([learnt(inputs.rows(slice(at, at + _CHUNK))) for at in range(0, len(voxels), _CHUNK)])
    if policy.error_model and policy.rehearsed_with_labels:
        ordinary = _how_ordinary(inputs)
        chance = expit(logit(chance) * np.float32(1 - _CAUTION * (1 - ordinary)))
        chance += _SAMPLES_WEIGHT * ordinary * (by_them - chance)
    else:  # without labels, only the samples know of the errors that the model makes at its best
        np.maximum(chance, by_them, out=chance)
    voxels, chance = np.concatenate([voxels, sampled.voxels[~near]]), np.concatenate([chance, sampled.chance[~near]])
    return ClassErrors(sampled.name, voxels, chance, inputs.usual_voxels)


def _how_ordinary(inputs: ClassInputs) -> float:
    """1 for a class that fits its prior as well as usual, with no more doubt than usual. It falls to 0 with either."""
    misfit, doubt, usual = (float(inputs.fields[name]) for name in ("misfit", "class_doubt", "usual_doubt"))
    return math.exp(-2 * (max(misfit, 0) + max(doubt - usual, 0)))


def _by_prior_alone(rows: np.ndarray) -> np.ndarray:
    """Without a rehearsal, the prior counts once the mask overlaps it by 0.12 less than usual, and wholly at 0.22."""
    against, misfit = (rows[:, VOXEL_INPUTS.index(name)] for name in ("against_prior", "misfit"))
    return against * ((misfit / MISFIT_FACTOR - 0.12) / 0.1).clip(0, 1)
