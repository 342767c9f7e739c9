"""Parts of a voxel grid: boxes, sets of voxels, and each class's part of a mask.

A box has one slice for each axis, so it indexes an array or a tensor.
"""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Generic, TypeVar

import nibabel as nib
import numpy as np
import torch
from scipy import ndimage
from torch import Tensor

Box = tuple[slice, ...]
_Index = TypeVar("_Index", np.ndarray, Tensor)
_Name = TypeVar("_Name")


def box_shape(box: Box) -> tuple[int, ...]:
    """Return the number of voxels along each side."""
    return tuple(side.stop - side.start for side in box)


def enclosing(*boxes: Box) -> Box:
    """Return the smallest box that holds all these boxes."""
    return tuple(slice(min(s.start for s in sides), max(s.stop for s in sides)) for sides in zip(*boxes, strict=True))


def widened(box: Box, margins: Sequence[int] | np.ndarray, shape: Sequence[int]) -> Box:
    """Widen a box on both sides by each axis's margin in voxels, but not beyond a grid of this shape."""
    sides = zip(box, margins, shape, strict=True)
    return tuple(slice(max(side.start - int(by), 0), min(side.stop + int(by), size)) for side, by, size in sides)


def box_around(indices: Sequence[np.ndarray]) -> Box:
    """Return the smallest box around some voxels, given by their indices along each axis."""
    return tuple(slice(int(along.min()), int(along.max()) + 1) for along in indices)


def recropped(values: np.ndarray, box: Box, new_box: Box) -> np.ndarray:
    """Move values from one box of a grid to another, as float32, with 0 where the first does not reach."""
    result = np.zeros(box_shape(new_box), np.float32)
    ends = [(max(old.start, new.start), min(old.stop, new.stop)) for old, new in zip(box, new_box, strict=True)]
    if all(start < stop for start, stop in ends):
        result[_relative_to(ends, new_box)] = values[_relative_to(ends, box)]
    return result


def _relative_to(ends: Sequence[tuple[int, int]], box: Box) -> Box:
    """Turn each axis's start and stop on the grid into slices within ``box``."""
    return tuple(slice(start - side.start, stop - side.start) for (start, stop), side in zip(ends, box, strict=True))


def flat_positions(indices: tuple[np.ndarray, ...], box: Box, shape: tuple[int, ...]) -> np.ndarray:
    """Turn voxels' indices within ``box`` into their flat positions in a grid of this shape."""
    return np.ravel_multi_index([along + side.start for along, side in zip(indices, box, strict=True)], shape)


def coordinates(index: _Index, shape: Sequence[int]) -> Iterator[_Index]:
    """Yield the indices of flat positions along each axis in turn."""
    for axis in range(1, len(shape)):
        stride = math.prod(shape[axis:])
        along = index // stride
        index = index - along * stride
        yield along
    yield index


def moved_index(index: _Index, box: Box, new_box: Box) -> _Index:
    """Turn flat positions within one box of a grid into those within another, which must hold them."""
    if box == new_box:
        return index
    result = index * 0
    for along, side, new_side in zip(coordinates(index, box_shape(box)), box, new_box, strict=True):
        result *= new_side.stop - new_side.start
        result += along + (side.start - new_side.start)
    return result


def whole_grid(shape: Sequence[int]) -> Box:
    """Return the box that covers a grid of this shape."""
    return tuple(slice(0, size) for size in shape)


def reoriented(voxels: np.ndarray, change: np.ndarray) -> np.ndarray:
    """Apply one of nibabel's orientation arrays to the last axes of an array, so that channels may lead."""
    leading = voxels.ndim - len(change)
    unchanged = np.column_stack([np.arange(leading), np.ones(leading)])
    return nib.apply_orientation(voxels, np.vstack([unchanged, change + np.array([leading, 0])]))


def opposite(change: np.ndarray) -> np.ndarray:
    """Return the orientation array that undoes this one."""
    order = np.argsort(change[:, 0])
    return np.column_stack([order, change[order, 1]])


def tiles(shape: Sequence[int], most_voxels: int) -> list[Box]:
    """Cut a grid into boxes of about equal size, as near to cubes as it allows."""
    counts = np.ones(len(shape), int)
    while math.prod(sides := -(-np.array(shape) // counts)) > max(most_voxels, 1):
        counts[sides.argmax()] += 1
    edges = [np.arange(count + 1) * size // count for size, count in zip(shape, counts, strict=True)]
    slices = [[slice(*pair) for pair in itertools.pairwise(along.tolist())] for along in edges]
    return list(itertools.product(*slices))


@dataclass(frozen=True, eq=False)
class VoxelSet:
    """Some voxels of a grid, in any order. Values on them are ``(V,)``.

    Attributes:
        index: their flat positions in a grid of this ``shape``.
    """

    shape: tuple[int, ...]
    index: Tensor

    def __len__(self) -> int:
        return len(self.index)

    @cached_property
    def box(self) -> Box:
        """The box around the voxels with a margin of one, where the grid allows. For none it is the grid's corner."""
        if not len(self):
            return whole_grid([1] * len(self.shape))
        ends = torch.stack([torch.stack(along.aminmax()) for along in coordinates(self.index, self.shape)])
        return widened(tuple(slice(low, high + 1) for low, high in ends.tolist()), [1] * len(self.shape), self.shape)

    def in_box(self, values: Tensor, rest: float = 0) -> Tensor:
        """Spread the values over a volume the size of `box`, which has ``rest`` in its other voxels."""
        return _spread(values, self._index_in_box(), box_shape(self.box), rest)

    def from_box(self, volume: np.ndarray) -> Tensor:
        """Take these voxels' values from a volume the size of `box`."""
        return torch.from_numpy(volume).to(self.index.device).flatten()[self._index_in_box()]

    def whole(self, values: Tensor, rest: float = 0) -> Tensor:
        """Spread the values over the whole grid."""
        return _spread(values, self.index, self.shape, rest)

    def _index_in_box(self) -> Tensor:
        return moved_index(self.index, whole_grid(self.shape), self.box)


def bounding_box(volume: Tensor) -> Box | None:
    """Return the smallest box around the true voxels, or None if there are none."""
    sides = []
    for axis in range(volume.ndim):
        held = np.flatnonzero(volume.any(dim=[other for other in range(volume.ndim) if other != axis]).cpu().numpy())
        if not len(held):
            return None
        sides.append(slice(int(held[0]), int(held[-1]) + 1))
    return tuple(sides)


def _spread(values: Tensor, index: Tensor, shape: tuple[int, ...], rest: float) -> Tensor:
    volume = values.new_full((math.prod(shape),), rest)
    volume[index] = values
    return volume.view(shape)


class ClassMasks(Generic[_Name]):
    """Each class's part of a mask. Voxels go by their flat position in the grid.

    Args:
        mask: labels ``(i, j, k)``, or a channel for each class ``(C, i, j, k)``.
        classes: each class's labels, in the order of the channels.
    """

    def __init__(self, mask: np.ndarray, classes: Mapping[_Name, Sequence[int]]) -> None:
        self.names = list(classes)
        channelled = mask.ndim == 4
        whole = (mask > 0).view(np.uint8) if channelled else mask[None]
        self._volumes = np.ascontiguousarray(whole, np.min_scalar_type(int(whole.max())))
        self._parts = {name: (n, [1]) if channelled else (0, classes[name]) for n, name in enumerate(classes)}
        self.shape = self._volumes.shape[1:]
        labels = [label for class_labels in classes.values() for label in class_labels]
        self.are_exclusive = not channelled and len(set(labels)) == len(labels)

    @cached_property
    def _boxes(self) -> list[list[Box | None]]:
        return [ndimage.find_objects(volume) for volume in self._volumes]

    def box(self, name: _Name) -> Box | None:
        """Return the box around a class, not counting its label 0. None if the mask lacks the class."""
        channel, labels = self._parts[name]
        boxes = [box for label, box in enumerate(self._boxes[channel], 1) if box and label in labels]
        return enclosing(*boxes) if boxes else None

    def within(self, name: _Name, box: Box) -> np.ndarray:
        """Return the class's boolean mask within a box."""
        channel, labels = self._parts[name]
        return is_among(self._volumes[channel][box], labels)

    def at(self, name: _Name, voxels: np.ndarray) -> np.ndarray:
        """Return whether each of these voxels belongs to the class."""
        channel, labels = self._parts[name]
        return is_among(self._volumes[channel].ravel()[voxels], labels)

    def voxels(self, name: _Name) -> np.ndarray:
        """Return the flat positions of the class's voxels."""
        box = self.box(name)
        return flat_positions(np.nonzero(self.within(name, box)), box, self.shape) if box else np.empty(0, np.intp)

    def count(self, name: _Name) -> int:
        """Count the class's voxels."""
        box = self.box(name)
        return int(np.count_nonzero(self.within(name, box))) if box else 0

    def counts_at(self, voxels: np.ndarray) -> dict[_Name, int]:
        """Count how many of these voxels each class has."""
        counts = [dict(zip(*np.unique_counts(volume.ravel()[voxels]), strict=True)) for volume in self._volumes]
        return {
            name: int(sum(counts[channel].get(label, 0) for label in labels))
            for name, (channel, labels) in self._parts.items()
        }

    def any(self) -> np.ndarray:
        """Return where the mask has any class, as boolean ``(i, j, k)``."""
        return self._volumes.max(axis=0) > 0


def is_among(values: np.ndarray, labels: Sequence[int]) -> np.ndarray:
    """Return where the values are one of the labels, as ``numpy.isin`` does, but faster for a single label."""
    return values == labels[0] if len(labels) == 1 else np.isin(values, labels)
