"""nnU-Net's resampling of an image, on any device. It equals upstream's to rounding.

Spline interpolation is linear in the image and treats each axis by itself. So it is one matrix for each axis, which
SciPy gives by interpolating an identity matrix.
"""

from collections.abc import Sequence

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor

#: The matrices are almost diagonal, and are applied in blocks of so many rows.
_BLOCK = 64
#: From this distance in voxels on, a cubic spline's weights are below 1e-11. Other orders get more or less room.
_REACH = 20


def resample(
    image: Tensor, shape: Sequence[int], *, order: int = 3, thick_axis: int | None = None, thick_order: int = 0
) -> Tensor:
    """Resize float32 ``(C, z, y, x)`` between its outer edges, and keep its values within their range.

    Args:
        order: of the spline, at least 1.
        thick_axis: the axis across thick slices. Each slice is resized by itself and keeps its own range, and then
            this axis is resized with ``thick_order``.
    """
    axes = [axis for axis in range(3) if axis != thick_axis]
    dims = [axis + 1 for axis in axes]
    if any(image.shape[axis + 1] != shape[axis] for axis in axes):
        low, high = image.amin(dims, keepdim=True), image.amax(dims, keepdim=True)
        for axis in sorted(axes, key=lambda axis: shape[axis] / image.shape[axis + 1]):  # shrinking first saves work
            image = _resize_axis(image, axis + 1, shape[axis], order)
        image.clamp_(low, high)
    return image if thick_axis is None else _resize_axis(image, thick_axis + 1, shape[thick_axis], thick_order)


def _resize_axis(image: Tensor, dim: int, new_size: int, order: int) -> Tensor:
    size = image.shape[dim]
    if size == new_size:
        return image
    positions = size / new_size * (np.arange(new_size) + 0.5) - 0.5
    result = image.new_empty(*image.shape[:dim], new_size, *image.shape[dim + 1 :])
    reach = _REACH * order // 3 + 1
    for start in range(0, new_size, _BLOCK):
        block = positions[start : start + _BLOCK]
        first, end = max(int(block[0]) - reach, 0), min(int(block[-1]) + reach + 1, size)
        places = np.meshgrid(block - first, np.arange(end - first), indexing="ij")
        matrix = ndimage.map_coordinates(np.eye(end - first), places, order=order, mode="nearest")
        matrix[np.abs(matrix) < 1e-12] = 0  # a CPU is very slow with the tiniest numbers
        with torch.autocast(image.device.type, enabled=False):
            part = _multiply(torch.from_numpy(matrix).to(image), image.narrow(dim, first, end - first), dim)
        result.narrow(dim, start, len(block)).copy_(part)
    return result


def _multiply(matrix: Tensor, image: Tensor, dim: int) -> Tensor:
    """Apply ``(new, old)`` along one dimension."""
    if dim == image.ndim - 1:
        return image @ matrix.T
    return (matrix @ image.flatten(dim + 1)).unflatten(-1, image.shape[dim + 1 :])
