"""Image-level scores of one class, as plain functions of NumPy arrays. An undefined score is None.

Equation numbers are those of Lin et al., *Fuzzy Uncertainty-based Out-of-Distribution Detection Algorithm for
Semantic Segmentation*.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import ndimage
from scipy.spatial import KDTree

GROUPS = 10
#: A region that fills less than this share of its box, such as ribs or an organ with a stray voxel far away.
_SCATTERED = 0.02


class FuzzyBand(NamedTuple):
    """FIU-OD's interval fuzzy set, from the rim inwards, over the groups that hold a voxel."""

    depth: list[float]  #: each group's inner limit, as a share of the greatest depth
    lower: list[float]  #: the lower membership function
    upper: list[float]  #: the upper membership function


def depth_groups(region: np.ndarray, spacing: Sequence[float]) -> np.ndarray:
    """Number the voxels of a region from 1 at its rim to 10 at its deepest point, and the rest 0 (algorithm 1).

    Depth is the distance in mm to the nearest voxel outside the region, or to the image's edge if there is none.

    Args:
        region: boolean, ``(*spatial)``. Singleton axes do not count as a direction.
        spacing: voxel size in mm along each axis.
    """
    groups = np.zeros(region.shape, np.uint8)
    if not region.any():
        return groups
    (box,) = ndimage.find_objects(region.astype(np.uint8))
    box = tuple(slice(max(side.start - 1, 0), side.stop + 1) for side in box)
    inside = np.atleast_1d(region[box].squeeze())
    sampling = [step for step, size in zip(spacing, region[box].shape, strict=True) if size > 1] or [1.0]
    if inside.all():
        depth = ndimage.distance_transform_edt(np.pad(inside, 1), sampling)[(slice(1, -1),) * inside.ndim]
    elif np.count_nonzero(inside) < _SCATTERED * inside.size:
        depth = _depth_of_scattered(inside, sampling)
    else:
        depth = ndimage.distance_transform_edt(inside, sampling)
    # Depths often lie exactly on a group's limit, where rounding in a header's spacing must not move them.
    groups[box][region[box]] = np.ceil(depth[inside] / depth.max() * GROUPS * (1 - 1e-6))
    return groups


def _depth_of_scattered(inside: np.ndarray, sampling: Sequence[float]) -> np.ndarray:
    """The distance transform, from the voxels just outside the region alone."""
    rim, depth = ndimage.binary_dilation(inside) & ~inside, np.zeros(inside.shape)
    depth[inside] = KDTree(np.argwhere(rim) * sampling).query(np.argwhere(inside) * sampling)[0]
    return depth


def _group_means(values: np.ndarray, groups: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    inside = groups > 0
    members = groups[inside]
    counts = np.bincount(members)
    held = np.flatnonzero(counts)
    return held, np.bincount(members, weights=values[inside])[held] / counts[held]


def fuzzy_band(minimum: np.ndarray, maximum: np.ndarray, groups: np.ndarray) -> FuzzyBand:
    """FIU-OD's membership functions (eq. 1), each 0 to 1. Arguments as for `fiu_od`; empty for an empty region."""
    held, lower = _group_means(minimum, groups)
    _, upper = _group_means(maximum, groups)
    return FuzzyBand((held / GROUPS).tolist(), lower.tolist(), upper.tolist())


def fiu_od(minimum: np.ndarray, maximum: np.ndarray, groups: np.ndarray) -> float | None:
    """The mean width of the fuzzy band (eq. 2): 0 to 1, higher is less certain, None for an empty region.

    Args:
        minimum, maximum: the lowest and highest probability of each voxel over the samples, ``(*spatial)``.
        groups: `depth_groups` of the region where the mean probability exceeds 0.5.
    """
    band = fuzzy_band(minimum, maximum, groups)
    return float(np.subtract(band.upper, band.lower).mean()) if band.depth else None


def fiu_sq(mean: np.ndarray, groups: np.ndarray) -> float | None:
    """One minus the root mean square of ``2 mu - 1`` over the groups' mean probabilities ``mu`` (eq. 6).

    Both arguments are ``(*spatial)``. 0 to 1, higher is less certain, None for an empty region.
    """
    _, means = _group_means(mean, groups)
    return float(1 - np.sqrt(np.mean((2 * means - 1) ** 2))) if len(means) else None


def ape(entropy_term: np.ndarray, region: np.ndarray) -> float | None:
    """Average pixel entropy (eq. 4 and 5): the region's mean of the samples' mean ``-p ln p``.

    Both arguments are ``(*spatial)``. 0 to 1/e nats, higher is less certain, None for an empty region.
    """
    return float(entropy_term[region].mean(dtype=np.float64)) if region.any() else None


def cv(volumes: Sequence[float] | np.ndarray) -> float | None:
    """Coefficient of variation of the samples' volumes ``(N,)`` in any unit, in the population form (eq. 3).

    0 or more, higher is less certain, None if every sample is empty.
    """
    mean = np.mean(volumes)
    return float(np.std(volumes) / mean) if mean > 0 else None


def pairwise_dice(masks: np.ndarray) -> float | None:
    """Mean Dice over all pairs of samples (Zenk et al. 2025): 0 to 1, higher is *more* certain.

    Two empty masks have Dice 1. None for fewer than two samples.

    Args:
        masks: ``(N, ...)``, boolean or as bytes from ``numpy.packbits``.
    """
    if len(masks) < 2:
        return None
    bits = masks.reshape(len(masks), -1).astype(np.uint8, copy=False)
    bits = bits[:, bits.any(axis=0)]
    volumes = count_bits(bits)
    dice = []
    for first in range(len(bits) - 1):
        total = volumes[first] + volumes[first + 1 :]
        overlap = count_bits(bits[first] & bits[first + 1 :])
        dice.append(np.divide(2 * overlap, total, out=np.ones(len(total)), where=total > 0))
    return float(np.concatenate(dice).mean())


def count_bits(packed: np.ndarray) -> np.ndarray:
    """The number of set bits in each row of ``(N, bytes)``."""
    return np.bitwise_count(packed).sum(axis=1, dtype=np.int64)


def soft_dice(probability: np.ndarray, mask: np.ndarray) -> float | None:
    """Dice between the unperturbed probability and its own mask, both ``(*spatial)``: the one-pass baseline.

    0 to 1, higher is *more* certain, None for an empty mask.
    """
    if not mask.any():
        return None
    overlap = probability[mask].sum(dtype=np.float64)
    return float(2 * overlap / (probability.sum(dtype=np.float64) + np.count_nonzero(mask)))
