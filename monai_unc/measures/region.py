"""The voxels that a class's statistics are kept for. Dense, those of 100 classes in one CT would take 40 GB."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

#: On a large image a tiny probability counts as 0, which changes none by more than this.
CERTAIN = 1e-3

Box = tuple[slice, ...]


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


@dataclass(frozen=True, eq=False)
class Region:
    """Voxels of a grid, at least one and in any order. Values on it are ``(V,)``.

    Attributes:
        index: flat positions; None for the whole grid.
    """

    shape: tuple[int, ...]
    index: np.ndarray | None = None

    def __len__(self) -> int:
        return math.prod(self.shape) if self.index is None else len(self.index)

    @property
    def places(self) -> np.ndarray | slice:
        """Selects the region from the flattened grid."""
        return slice(None) if self.index is None else self.index

    @cached_property
    def box(self) -> Box:
        """Holds the region and, where the grid allows, one more voxel on each side."""
        if self.index is None:
            return tuple(slice(0, size) for size in self.shape)
        sides = zip(map(self._along, range(len(self.shape))), self.shape, strict=True)
        return tuple(slice(max(int(along.min()) - 1, 0), min(int(along.max()) + 2, size)) for along, size in sides)

    def _along(self, axis: int) -> np.ndarray:
        assert self.index is not None
        return self.index // math.prod(self.shape[axis + 1 :]) % self.shape[axis]

    @property
    def _index_in_box(self) -> np.ndarray:
        flat = self._along(0) - self.box[0].start
        for axis, side in enumerate(self.box[1:], 1):
            flat = flat * (side.stop - side.start) + self._along(axis) - side.start
        return flat

    def in_box(self, values: np.ndarray, rest: float = 0) -> np.ndarray:
        """As a volume the size of `box`, with ``rest`` outside the region."""
        if self.index is None:
            return values.reshape(self.shape)
        return _spread(values, self._index_in_box, box_shape(self.box), rest)

    def from_box(self, volume: np.ndarray) -> np.ndarray:
        """The inverse of `in_box`."""
        return volume.ravel() if self.index is None else volume.ravel()[self._index_in_box]

    def whole(self, values: np.ndarray, rest: float = 0) -> np.ndarray:
        """On the whole grid."""
        return values.reshape(self.shape) if self.index is None else _spread(values, self.index, self.shape, rest)


def _spread(values: np.ndarray, index: np.ndarray, shape: tuple[int, ...], rest: float) -> np.ndarray:
    volume = np.full(shape, rest, values.dtype) if rest else np.zeros(shape, values.dtype)
    volume.ravel()[index] = values
    return volume
