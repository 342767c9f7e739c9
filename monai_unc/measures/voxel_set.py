"""The voxels that one class's statistics are kept for. For every voxel, those of 100 classes in a CT take 40 GB."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from monai_unc.measures.boxes import Box, box_shape, coordinates, moved_index, whole_grid, widened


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
        """Holds the voxels and, where the grid allows, one more on each side. For no voxels it is the grid's corner."""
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
