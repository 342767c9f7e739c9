"""Image-level scores of one class, as plain functions of NumPy arrays or tensors. An undefined score is None.

Equation numbers are those of Lin et al., *Fuzzy Uncertainty-based Out-of-Distribution Detection Algorithm for
Semantic Segmentation*.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from scipy import ndimage
from scipy.spatial import KDTree
from torch import Tensor

Array = np.ndarray | Tensor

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
    depth = _depths(np.pad(inside, 1) if inside.all() else inside, np.array(sampling))
    # Depths often lie exactly on a group's limit, where rounding in a header's spacing must not move them.
    groups[box][region[box]] = np.ceil(depth / depth.max() * GROUPS * (1 - 1e-6))
    return groups


def _depths(inside: np.ndarray, spacing: np.ndarray) -> np.ndarray:
    """For each voxel inside, in the array's order, the distance to the nearest voxel outside."""
    voxels = np.nonzero(inside)
    if len(voxels[0]) < _SCATTERED * inside.size:
        rim = ndimage.binary_dilation(inside) & ~inside
        return KDTree(np.argwhere(rim) * spacing).query(np.transpose(voxels) * spacing)[0]
    # SciPy would work out the distances of the whole box, which takes as long again as finding the nearest voxels.
    nearest = ndimage.distance_transform_edt(inside, spacing, return_distances=False, return_indices=True)
    return np.sqrt(sum(((to[inside] - at) * step) ** 2 for to, at, step in zip(nearest, voxels, spacing, strict=True)))


def _tensor(values: Array) -> Tensor:
    return values if isinstance(values, Tensor) else torch.from_numpy(np.array(values))


def _group_means(values: Array, groups: Array) -> tuple[np.ndarray, np.ndarray]:
    """Return the groups that hold a voxel, and the mean of the values in each."""
    inside = _tensor(groups) > 0
    members = _tensor(groups)[inside].long()
    sums = torch.zeros(GROUPS + 1, dtype=torch.double, device=members.device)
    sums.index_add_(0, members, _tensor(values)[inside].double())
    counts = members.bincount().cpu().numpy()
    held = np.flatnonzero(counts)
    return held, sums.cpu().numpy()[held] / counts[held]


def fuzzy_band(minimum: Array, maximum: Array, groups: Array) -> FuzzyBand:
    """FIU-OD's membership functions (eq. 1), each 0 to 1. Arguments as for `fiu_od`; empty for an empty region."""
    held, lower = _group_means(minimum, groups)
    _, upper = _group_means(maximum, groups)
    return FuzzyBand((held / GROUPS).tolist(), lower.tolist(), upper.tolist())


def fiu_od(minimum: Array, maximum: Array, groups: Array) -> float | None:
    """The mean width of the fuzzy band (eq. 2): 0 to 1, higher is less certain, None for an empty region.

    Args:
        minimum, maximum: the lowest and highest probability of each voxel over the samples, ``(*spatial)``.
        groups: `depth_groups` of the region where the mean probability exceeds 0.5.
    """
    band = fuzzy_band(minimum, maximum, groups)
    return float(np.subtract(band.upper, band.lower).mean()) if band.depth else None


def fiu_sq(mean: Array, groups: Array) -> float | None:
    """One minus the root mean square of ``2 mu - 1`` over the groups' mean probabilities ``mu`` (eq. 6).

    Both arguments are ``(*spatial)``. 0 to 1, higher is less certain, None for an empty region.
    """
    _, means = _group_means(mean, groups)
    return float(1 - np.sqrt(np.mean((2 * means - 1) ** 2))) if len(means) else None


def ape(entropy_term: Array, region: Array) -> float | None:
    """Average pixel entropy (eq. 4 and 5): the region's mean of the samples' mean ``-p ln p``.

    Both arguments are ``(*spatial)``. 0 to 1/e nats, higher is less certain, None for an empty region.
    """
    return float(_tensor(entropy_term)[_tensor(region)].double().mean()) if region.any() else None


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
    bits = masks.reshape(len(masks), -1).astype(np.uint8, copy=False)
    bits = bits[:, bits.any(axis=0)]
    return mean_dice(np.array([np.bitwise_count(mask & bits).sum(axis=1, dtype=np.int64) for mask in bits]))


def mean_dice(overlaps: np.ndarray) -> float | None:
    """`pairwise_dice` from ``(N, N)``, the number of voxels that each two masks share."""
    if len(overlaps) < 2:
        return None
    first, second = np.triu_indices(len(overlaps), 1)
    total = overlaps[first, first] + overlaps[second, second]
    return float(np.divide(2 * overlaps[first, second], total, out=np.ones(len(total)), where=total > 0).mean())


def soft_dice(probability: Array, mask: Array) -> float | None:
    """Dice between the unperturbed probability and its own mask, both ``(*spatial)``: the one-pass baseline.

    0 to 1, higher is *more* certain, None for an empty mask.
    """
    if not mask.any():
        return None
    inside = _tensor(probability)[_tensor(mask)]
    return float(2 * inside.sum(dtype=torch.double) / (_tensor(probability).sum(dtype=torch.double) + len(inside)))
