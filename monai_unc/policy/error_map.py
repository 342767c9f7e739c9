"""For each class, the chance that the mask is wrong about it: by the samples, and by what a policy adds to them."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from scipy.special import expit, logit

from monai_unc.measures.boxes import moved_index, whole_grid
from monai_unc.policy.error_model import VOXEL_INPUTS
from monai_unc.policy.stored import Policy
from monai_unc.policy.voxel_inputs import MISFIT_FACTOR, ClassInputs, MaskOnScan
from monai_unc.runs.saved import NEGLIGIBLE, SavedMaps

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
