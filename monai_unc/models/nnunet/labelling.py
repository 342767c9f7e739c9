"""From nnU-Net's output to labels on the cropped scan.

nnU-Net resizes all channels at once in double precision, which takes over 6 GB for a liver CT, and then takes the
largest. Both ways here give its labels with a fraction of that memory.
"""

import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

#: Values of the output that are worked on at once.
_CHUNK = 2**22


class _Steps(NamedTuple):
    """For each new voxel along one axis: the two old ones that it lies between, and the weight of the second."""

    below: np.ndarray
    above: np.ndarray
    weight: np.ndarray

    @classmethod
    def of(cls, old: int, new: int, *, nearest: bool) -> "_Steps":
        positions = (old / new * (np.arange(new) + 0.5) - 0.5).clip(0, old - 1)
        below = np.floor(positions + 0.5 * nearest).astype(np.intp)
        weight = np.zeros(new) if nearest else positions - below
        return cls(below, below + (weight > 0), weight.astype(np.float32))


def resized_labels(
    slabs: Iterable[Tensor],
    shape: Sequence[int],
    new_shape: Sequence[int],
    nearest_axis: int | None,
    regions: Sequence[int] | None = None,
) -> np.ndarray:
    """For nnU-Net's usual resampling, which is linear but for the nearest slice along a thick axis.

    Args:
        slabs: of the output, ``(C, rows, ...)``, which has ``shape`` in all.
        regions: for sigmoid logits, the label that each channel paints over the earlier ones. Else the argmax counts.
    """
    rows, *others = (_Steps.of(shape[axis], new_shape[axis], nearest=axis == nearest_axis) for axis in range(3))
    labels, end, last = np.zeros(new_shape, np.uint16), 0, None
    for slab in slabs:
        for chunk in slab.cpu().split(max(_CHUNK // slab[:, 0].numel(), 1), dim=1):
            own = slice(*np.searchsorted(rows.above, [end, end + chunk.shape[1]]))
            end += chunk.shape[1]
            if tuple(shape) == tuple(new_shape):
                labels[own] = _labels(chunk, regions)
                continue
            values = chunk.movedim(0, -1)
            values = values.contiguous() if last is None else torch.cat([last, values])
            first, last = end - len(values), values[-1:].clone()
            steps = _Steps(rows.below[own] - first, rows.above[own] - first, rows.weight[own])
            labels[own] = _interpolated(values, [steps, *others], regions)
    return labels


def _labels(values: Tensor, regions: Sequence[int] | None) -> np.ndarray:
    if regions is None:
        return values.max(dim=0).indices.numpy()
    labels = np.zeros(values.shape[1:], np.int64)
    for channel, label in zip(values.numpy(), regions, strict=True):
        labels[channel > 0] = label
    return labels


def _interpolated(values: Tensor, steps: Sequence[_Steps], regions: Sequence[int] | None) -> np.ndarray:
    """From ``(i, j, k, C)``. Where all corners have the same largest channel, so has every point between them."""
    labels = _labels(values.movedim(-1, 0), None).astype(np.int32)
    if regions is not None:
        labels[:] = -1
    for axis, each in enumerate(steps):
        below = labels.take(each.below, axis)
        labels = np.where(below == labels.take(each.above, axis), below, -1)
    table, undecided = values.flatten(0, 2), np.flatnonzero(labels < 0)
    for part in np.array_split(undecided, len(undecided) * table.shape[1] // _CHUNK + 1):
        sides = [
            [(each.below[index], 1 - each.weight[index]), (each.above[index], each.weight[index])]
            for each, index in zip(steps, np.unravel_index(part, labels.shape), strict=True)
        ]
        mixed = table.new_zeros(len(part), table.shape[1])
        for (i, first), (j, second), (k, third) in itertools.product(*sides):
            if (weight := first * second * third).any():
                corner = torch.from_numpy((i * values.shape[1] + j) * values.shape[2] + k)
                mixed.addcmul_(table.index_select(0, corner), torch.from_numpy(weight)[:, None])
        labels.flat[part] = _labels(mixed.T, regions)
    return labels


def labels_by_channel(channels: Iterable[np.ndarray], regions: Sequence[int] | None = None) -> np.ndarray:
    """For any other resampling: from channels that are resized already and come one at a time."""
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
