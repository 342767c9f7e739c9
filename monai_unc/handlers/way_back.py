"""Finding the way from the image that a user's own pipeline gave the network back to the scan's file.

MONAI's transforms keep an affine, which gives the way. But a reader may turn the array, and a ``Lambda`` or a
``Transpose`` moves voxels without changing the affine. So the way is proved on the voxels themselves.
"""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import nibabel as nib
import numpy as np
from monai.data import MetaTensor, to_affine_nd
from scipy import ndimage, stats

from monai_unc.errors import UncertaintyError
from monai_unc.io.scan import LPS_TO_RAS, Scan

#: So many of the image's voxels are compared with the scan's.
_POINTS = 20_000
#: With a higher mismatch than this, the image has nothing to do with the place in the scan.
_UNRELATED = 0.8
#: The way is wrong if a flip, a swap of axes or a shift leaves less than this share of its mismatch.
_BETTER = 0.9
_EXACT = 1e-4


class WayBack(NamedTuple):
    """The 4 x 4 matrices from a voxel index of the scan to one of the image as it was loaded, and as it is now."""

    to_loaded: np.ndarray
    to_image: np.ndarray


def find_way_back(image: MetaTensor, scan: Scan, *, was_loaded: bool) -> WayBack:
    """Relate the network's input ``(C, *spatial)`` to its scan, or refuse it.

    Args:
        was_loaded: the scan is the image's file. Otherwise it is the image itself.
    """
    if not was_loaded:
        return WayBack(np.eye(4), np.eye(4))
    dims = image.ndim - 1
    original = np.asarray(image.meta.get("original_affine", np.eye(4)))
    now, then = (to_affine_nd(dims, np.asarray(affine)) for affine in (image.affine.cpu(), original))
    from_loaded = np.asarray(to_affine_nd(3, np.linalg.inv(now) @ then))
    in_its_space = LPS_TO_RAS if image.meta.get("space") == "LPS" else np.eye(4)
    by_place = np.linalg.inv(to_affine_nd(3, original)) @ in_its_space @ scan.geometry.affine
    reversed_axes = np.eye(4)[[*reversed(range(dims)), *range(dims, 4)]]
    comparison = _Comparison(image, scan)
    ways = [WayBack(to_loaded, from_loaded @ to_loaded) for to_loaded in (np.eye(4), by_place.round(3), reversed_axes)]
    way = min(ways, key=lambda way: round(comparison.mismatch(way.to_image), 4))
    mismatch = comparison.mismatch(way.to_image)
    is_a_slice = dims == 2 and scan.geometry.shape[2] > 1
    others = (comparison.mismatch(move @ way.to_image) for move in _untracked_moves(image.shape[1:]))
    if (
        is_a_slice
        or mismatch > _UNRELATED
        or (mismatch > _EXACT and any(other < _BETTER * mismatch for other in others))
    ):
        raise UncertaintyError(
            "the image does not lie where its affine says, so maps could not be laid over the scan; use only "
            "transforms that keep the affine true, unlike Transposed or a Lambdad that moves voxels."
        )
    return way


class _Comparison:
    """Compares some voxels of an image's first channel with a scan, by rank, so that no change of intensity matters."""

    def __init__(self, image: MetaTensor, scan: Scan) -> None:
        values = np.atleast_3d(image.as_tensor()[0].float().cpu().numpy())
        chosen = np.random.default_rng(0).choice(values.size, min(_POINTS, values.size), replace=False)
        self._points = np.column_stack(np.unravel_index(np.sort(chosen), values.shape))
        self._values, self._scan = values[*self._points.T], scan

    def mismatch(self, to_image: np.ndarray) -> float:
        """Return 1 less the rank correlation with the scan's best channel, where the image lies within the scan."""
        places = nib.affines.apply_affine(np.linalg.inv(to_image), self._points)
        inside = (
            np.abs(places - np.subtract(self._scan.geometry.shape, 1) / 2) <= np.divide(self._scan.geometry.shape, 2)
        ).all(axis=1)
        values = self._values[inside]
        if np.ptp(self._values) == 0:  # nothing in a blank image can be misplaced
            return 0.0
        found = [
            ndimage.map_coordinates(channel, places[inside].T, order=1, mode="nearest") for channel in self._scan.data
        ]
        varied = [channel for channel in found if len(values) > len(places) / 50 and np.ptp(channel) and np.ptp(values)]
        return min((1 - abs(stats.spearmanr(values, channel).statistic) for channel in varied), default=1.0)


def _untracked_moves(shape: tuple[int, ...]) -> Iterator[np.ndarray]:
    """Yield the flips, swaps of axes and shifts of a grid that a transform may make without telling the affine."""
    axes = range(len(shape))
    for order, signs in itertools.product(itertools.permutations(axes), itertools.product((1, -1), repeat=len(shape))):
        linear = np.eye(len(shape))[list(order)] * np.c_[list(signs)]
        yield np.asarray(to_affine_nd(3, nib.affines.from_matvec(linear, np.less(signs, 0) * np.subtract(shape, 1))))
    for axis, step in itertools.product(axes, (-4, -1, 1, 4)):
        yield nib.affines.from_matvec(np.eye(3), step * np.eye(3)[axis])
