"""Taking a map from one voxel grid to another by geometry alone."""

from collections.abc import Sequence

import numpy as np
from scipy import ndimage


def regrid(values: np.ndarray, to_source: np.ndarray, shape: Sequence[int], fill: float = 0.0) -> np.ndarray:
    """Resample a 3D map linearly, once.

    Args:
        to_source: the 4 x 4 matrix from an index of the new grid to an index of ``values``.
        shape: of the new grid.
        fill: the value of voxels that lie wholly outside ``values``. Those that overlap its edge take the edge's.
    """
    linear, offset = to_source[:3, :3], to_source[:3, 3]
    order = np.abs(linear).argmax(axis=0)  # the source axis that each new axis runs along
    steps = linear[order, range(3)]
    stray = linear.copy()
    stray[order, range(3)] = 0
    if len(set(order)) == 3 and (np.abs(stray) @ shape).max() < 1e-3:
        return _along_axes(values.transpose(order), steps, offset[order], shape, fill)
    result = ndimage.affine_transform(values, linear, offset, shape, np.float32, order=1, mode="nearest")
    indices = np.ogrid[tuple(slice(size) for size in shape)]
    for row, start, size in zip(linear, offset, values.shape, strict=True):
        position = sum((step * index).astype(np.float32) for step, index in zip(row, indices, strict=True))
        result[np.abs(position + float(start - (size - 1) / 2)) >= _reach(size, np.abs(row).sum())] = fill
    return result


def _reach(size: int, step: float) -> float:
    """How far from the source's centre a voxel ``step`` wide may lie and still overlap it."""
    return (size + step) / 2 - 1e-3


def _along_axes(
    values: np.ndarray, steps: np.ndarray, starts: np.ndarray, shape: Sequence[int], fill: float
) -> np.ndarray:
    """The usual case, where the grids' axes are parallel. It is many times faster, and exact for a crop or flip."""
    box = []
    for axis, size in enumerate(values.shape):
        positions = np.round(starts[axis] + steps[axis] * np.arange(shape[axis]), 4)
        reach = _reach(size, abs(steps[axis]))
        inside = np.flatnonzero(np.abs(positions - (size - 1) / 2) < reach)
        box.append(slice(inside[0], inside[-1] + 1) if len(inside) else slice(0))
        below, weights = np.divmod(positions[inside].clip(0, size - 1), 1)
        lower = values.take(below.astype(int), axis)
        if weights.any():
            rise = values.take(below.astype(int) + 1, axis, mode="clip")
            rise -= lower
            rise *= weights.astype(np.float32).reshape([-1 if each == axis else 1 for each in range(3)])
            lower += rise
        values = lower
    if values.shape == tuple(shape):
        return values
    result = np.full(shape, fill, np.float32)
    result[tuple(box)] = values
    return result
