"""Boxes of a voxel grid. A box has one slice for each axis, so it indexes an array or a tensor."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import TypeVar

import numpy as np
from torch import Tensor

Box = tuple[slice, ...]
_Index = TypeVar("_Index", np.ndarray, Tensor)


def box_shape(box: Box) -> tuple[int, ...]:
    return tuple(side.stop - side.start for side in box)


def enclosing(*boxes: Box) -> Box:
    return tuple(slice(min(s.start for s in sides), max(s.stop for s in sides)) for sides in zip(*boxes, strict=True))


def widened(box: Box, margins: Sequence[int] | np.ndarray, shape: Sequence[int]) -> Box:
    sides = zip(box, margins, shape, strict=True)
    return tuple(slice(max(side.start - int(by), 0), min(side.stop + int(by), size)) for side, by, size in sides)


def box_around(indices: Sequence[np.ndarray]) -> Box:
    return tuple(slice(int(along.min()), int(along.max()) + 1) for along in indices)


def recropped(values: np.ndarray, box: Box, new_box: Box) -> np.ndarray:
    """Values on one box of a grid as float32 on another, with 0 where the first does not reach."""
    result = np.zeros(box_shape(new_box), np.float32)
    ends = [(max(old.start, new.start), min(old.stop, new.stop)) for old, new in zip(box, new_box, strict=True)]
    if all(start < stop for start, stop in ends):
        source, target = (
            tuple(slice(start - side.start, stop - side.start) for (start, stop), side in zip(ends, each, strict=True))
            for each in (box, new_box)
        )
        result[target] = values[source]
    return result


def flat_positions(indices: tuple[np.ndarray, ...], box: Box, shape: tuple[int, ...]) -> np.ndarray:
    """In a grid of this shape, of voxels that are given by their indices within ``box``."""
    return np.ravel_multi_index([each + side.start for each, side in zip(indices, box, strict=True)], shape)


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
    return tuple(slice(0, size) for size in shape)


def tiles(shape: Sequence[int], most_voxels: int) -> list[Box]:
    """Cut a grid into boxes of about equal size, as near to cubes as it allows."""
    counts = np.ones(len(shape), int)
    while math.prod(sides := -(-np.array(shape) // counts)) > max(most_voxels, 1):
        counts[sides.argmax()] += 1
    edges = [np.arange(count + 1) * size // count for size, count in zip(shape, counts, strict=True)]
    return list(itertools.product(*([slice(*pair) for pair in itertools.pairwise(along.tolist())] for along in edges)))
