"""The voxels that statistics are kept for. A three-class liver volume is 1.5 GB, nearly all background."""

import math
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from monai_unc.measures.statistics import Activation

#: A voxel is certain background while its probability of any foreground stays below this.
CERTAIN = 1e-3


def possible_foreground(probabilities: Tensor, activation: Activation) -> Tensor:
    """Boolean ``(*spatial)``: where ``(C, *spatial)`` is not certain background."""
    if activation == "softmax":
        return probabilities[0] < 1 - CERTAIN
    return probabilities.amax(dim=0) > CERTAIN


@dataclass(frozen=True, eq=False)
class Region:
    """Voxels of a grid, in the order in which they joined. Values on it are ``(..., V)``.

    Attributes:
        index: flat positions; None for the whole grid.
    """

    shape: tuple[int, ...]
    index: Tensor | None = None

    def __len__(self) -> int:
        return math.prod(self.shape) if self.index is None else len(self.index)

    def take(self, volume: Tensor) -> Tensor:
        """From ``(..., *shape)``."""
        flat = volume.flatten(-len(self.shape))
        return flat if self.index is None else flat[..., self.index]

    @cached_property
    def box(self) -> tuple[slice, ...]:
        """Holds the region and, where the grid allows, one more voxel on each side."""
        if self.index is None:
            return tuple(slice(0, size) for size in self.shape)
        sides = []
        for axis, size in enumerate(self.shape):
            along = self._along(axis)
            sides.append(slice(max(int(along.min()) - 1, 0), min(int(along.max()) + 2, size)))
        return tuple(sides)

    def _along(self, axis: int) -> Tensor:
        assert self.index is not None
        return self.index // math.prod(self.shape[axis + 1 :]) % self.shape[axis]

    @cached_property
    def _index_in_box(self) -> Tensor:
        flat = self._along(0) - self.box[0].start
        for axis, side in enumerate(self.box[1:], 1):
            flat = flat * (side.stop - side.start) + self._along(axis) - side.start
        return flat

    def in_box(self, values: Tensor, rest: float = 0) -> Tensor:
        """``(..., V)`` as a volume the size of `box`, with ``rest`` outside the region."""
        sizes = [side.stop - side.start for side in self.box]
        if self.index is None:
            return values.unflatten(-1, sizes)
        volume = values.new_full((*values.shape[:-1], math.prod(sizes)), rest)
        volume[..., self._index_in_box] = values
        return volume.unflatten(-1, sizes)

    def from_box(self, volume: Tensor) -> Tensor:
        """The inverse of `in_box`, for one volume."""
        return volume.flatten() if self.index is None else volume.flatten()[self._index_in_box.to(volume.device)]

    def whole(self, values: Tensor, rest: float = 0) -> Tensor:
        """``(..., V)`` on the whole grid."""
        if self.index is None:
            return values.unflatten(-1, self.shape)
        volume = torch.full((*values.shape[:-1], math.prod(self.shape)), rest, dtype=values.dtype, device=values.device)
        volume[..., self.index] = values
        return volume.unflatten(-1, self.shape)
