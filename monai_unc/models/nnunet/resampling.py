"""nnU-Net's resampling of an image, and of its output to labels, on any device. Both equal upstream's to rounding.

Spline interpolation is linear in the image and treats each axis by itself. So it is one matrix for each axis, which
SciPy gives by interpolating an identity matrix.

nnU-Net resizes all channels at once in double precision, which takes over 6 GB for a liver CT, and then takes the
largest. `resized_labels` and `labels_by_channel` give its labels with a fraction of that memory.
"""

import itertools
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor

from monai_unc.inferers.statistics import values_at_once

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
    """Resize one dimension between its outer edges, with a spline of this order."""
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
        part = image.narrow(dim, first, end - first).to(_exact_type())
        with torch.autocast(image.device.type, enabled=False):
            part = _multiply(torch.from_numpy(matrix).to(part), part, dim)
        result.narrow(dim, start, len(block)).copy_(part)
    return result


def _exact_type() -> torch.dtype:
    """Return float32, or float64 if the process lets torch round the factors of float32 products, as to TF32."""
    with suppress(RuntimeError):  # it does so by torch's newer settings
        if torch.get_float32_matmul_precision() == "highest":
            return torch.float
    return torch.double


def _multiply(matrix: Tensor, image: Tensor, dim: int) -> Tensor:
    """Apply a matrix ``(new size, old size)`` along one dimension of the image."""
    if dim == image.ndim - 1:
        return image @ matrix.T
    return (matrix @ image.flatten(dim + 1)).unflatten(-1, image.shape[dim + 1 :])


class _Neighbours(NamedTuple):
    """Linear interpolation along one axis.

    For each new voxel, this holds the two old ones that it lies between, and the weight of the second.
    """

    below: Tensor
    above: Tensor
    weight: Tensor

    @classmethod
    def of(cls, old: int, new: int, *, nearest: bool) -> "_Neighbours":
        positions = (old / new * (np.arange(new) + 0.5) - 0.5).clip(0, old - 1)
        below = np.floor(positions + 0.5 if nearest else positions).astype(np.int64)
        weight = np.zeros(new) if nearest else positions - below
        return cls(*map(torch.from_numpy, (below, below + (weight > 0), weight.astype(np.float32))))

    def to(self, device: torch.device) -> "_Neighbours":
        return _Neighbours(*(part.to(device) for part in self))


def resized_labels(
    slabs: Iterable[Tensor],
    shape: Sequence[int],
    new_shape: Sequence[int],
    nearest_axis: int | None,
    regions: Sequence[int] | None = None,
) -> np.ndarray:
    """Resize the output to ``new_shape`` slab by slab, and return its labels.

    This is nnU-Net's usual resampling, which is linear but for the nearest slice along a thick axis. The work is done
    on the slabs' device.

    Args:
        slabs: of the output, ``(C, rows, ...)``, which has ``shape`` in all.
        regions: for sigmoid logits, the label that each channel paints over the earlier ones. Else the argmax counts.
    """
    rows, *others = (_Neighbours.of(shape[axis], new_shape[axis], nearest=axis == nearest_axis) for axis in range(3))
    parts, end, last = [], 0, None
    for slab in slabs:
        others = [along.to(slab.device) for along in others]
        dtype = torch.uint8 if max(regions or [len(slab) - 1]) < 2**8 else torch.int32
        for chunk in slab.split(max(values_at_once(slab.device) // slab[:, 0].numel(), 1), dim=1):
            ready = slice(*np.searchsorted(rows.above, [end, end + chunk.shape[1]]))
            end += chunk.shape[1]
            if tuple(shape) == tuple(new_shape):
                parts.append(_labels(chunk, regions).to(dtype))
                continue
            values = chunk.movedim(0, -1)
            values = values.contiguous() if last is None else torch.cat([last, values])
            first, last = end - len(values), values[-1:].clone()
            ready_rows = _Neighbours(rows.below[ready] - first, rows.above[ready] - first, rows.weight[ready]).to(
                slab.device
            )
            parts.append(_interpolated_labels(values, [ready_rows, *others], regions).to(dtype))
    return torch.cat(parts).cpu().numpy()


def _labels(values: Tensor, regions: Sequence[int] | None) -> Tensor:
    """Turn ``(C, ...)`` into labels: by the argmax, or by painting each region where its logit is positive."""
    if regions is None:
        return values.max(dim=0).indices.int()
    labels = values.new_zeros(values.shape[1:], dtype=torch.int32)
    for channel, label in zip(values, regions, strict=True):
        labels.masked_fill_(channel > 0, label)
    return labels


def _interpolated_labels(values: Tensor, neighbours: Sequence[_Neighbours], regions: Sequence[int] | None) -> Tensor:
    """Interpolate ``(i, j, k, C)`` linearly, and return the labels of the new voxels.

    Where all corners have the same largest channel, so has every point between them. Only the other voxels, which are
    marked with -1, need their channels interpolated.
    """
    labels = _labels(values.movedim(-1, 0), None)
    if regions is not None:
        labels.fill_(-1)
    for axis, along in enumerate(neighbours):
        below = labels.index_select(axis, along.below)
        labels = below.masked_fill_(below != labels.index_select(axis, along.above), -1)
    table = values.flatten(0, 2)
    for voxels in (labels < 0).nonzero().split(max(values_at_once(values.device) // max(table.shape[1], 8), 1)):
        sides = [
            [(along.below[index], 1 - along.weight[index]), (along.above[index], along.weight[index])]
            for along, index in zip(neighbours, voxels.T, strict=True)
        ]
        mixed = table.new_zeros(len(voxels), table.shape[1])
        for (i, first), (j, second), (k, third) in itertools.product(*sides):
            corner = (i * values.shape[1] + j) * values.shape[2] + k
            mixed.addcmul_(table.index_select(0, corner), (first * second * third)[:, None])
        labels[*voxels.T] = _labels(mixed.T, regions)
    return labels


def labels_by_channel(channels: Iterable[np.ndarray], regions: Sequence[int] | None = None) -> np.ndarray:
    """Return the labels of channels that are resized already and come one at a time.

    This serves any resampling that `resized_labels` does not, and takes the same ``regions``.
    """
    labels: np.ndarray = np.zeros(0, np.uint16)
    best: np.ndarray = np.zeros(0)
    for number, channel in enumerate(channels):
        if not number:
            labels, best = np.zeros(channel.shape, np.uint16), channel.copy()
        if regions is not None:
            labels[channel > 0] = regions[number]
        else:
            labels[channel > best] = number
            np.maximum(best, channel, out=best)
    return labels
