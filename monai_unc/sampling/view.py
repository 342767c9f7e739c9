"""One drawn test-time augmentation, which can be applied to an image and undone on its prediction."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from monai_unc.measures.boxes import Box, tiles
from monai_unc.measures.interpolation import affine_positions, interpolate_at

#: Voxels that are resampled at once. Their positions take several times the memory of the result.
_TILE_VOXELS = 2**21


@dataclass(frozen=True, eq=False)
class View:
    """Changes of value, and then one linear map about the image's centre. The grid itself stays as it is.

    Attributes:
        matrix: where the anatomy moves, in mm along the grid's axes.
        edits: functions of a ``(C, *spatial)`` image that move nothing.
    """

    matrix: np.ndarray
    edits: tuple[Callable[[Tensor], Tensor], ...] = ()

    def then(self, other: "View") -> "View":
        """Both views as one, so that the image is resampled once."""
        return View(other.matrix @ self.matrix, self.edits + other.edits)

    @property
    def is_identity(self) -> bool:
        return not self.edits and np.array_equal(self.matrix, np.eye(len(self.matrix)))

    def inverse(self) -> "View":
        """The opposite movement, without the changes of value."""
        return View(np.linalg.inv(self.matrix))

    def apply(self, image: Tensor, spacing: Sequence[float], mode: str = "bilinear") -> Tensor:
        """Return the ``(C, *spatial)`` image as this view shows it. Beyond its edge, the edge repeats."""
        for edit in self.edits:
            image = edit(image)
        return self.inverse().undo(image, spacing, mode)

    def undo(self, prediction: Tensor, spacing: Sequence[float], mode: str = "bilinear") -> Tensor:
        """Bring a ``(C, *spatial)`` prediction back. Voxels that were moved out of view take the nearest edge's."""
        if _only_mirrors(self.matrix):
            return _mirrored(prediction, self.matrix)
        result = torch.empty_like(prediction, dtype=torch.float, memory_format=torch.contiguous_format)
        for box in tiles(prediction.shape[1:], _TILE_VOXELS):
            placed = self.place(box, prediction.shape[1:], spacing)
            result[:, *box] = placed.undo(prediction[:, *placed.source].float(), mode)
        return result

    def needed_for(self, wanted: Tensor, spacing: Sequence[float]) -> Tensor:
        """Return the voxels of this view that `undo` reads for the ``wanted`` ones. Both are boolean ``(*spatial)``."""
        needed = View(self.matrix).apply(wanted[None].float(), spacing)[0] > 0
        for axis, size in enumerate(needed.shape):  # and their neighbours, between which it interpolates
            before, after = needed.narrow(axis, 0, size - 1), needed.narrow(axis, 1, size - 1)
            either = before | after
            before |= either
            after |= either
        return needed

    def place(self, box: Box, shape: Sequence[int], spacing: Sequence[float]) -> "PlacedBox":
        """Find where this view shows a box of an image with this shape and voxel size."""
        return PlacedBox(self.matrix * spacing / np.c_[list(spacing)], box, shape)


class PlacedBox:
    """One box of an image, and where a view has moved it.

    Args:
        linear: the view's matrix, in voxels.

    Attributes:
        source: the box of the view that `undo` reads.
        leaves_the_image: whether the view has moved some of the box's voxels out of sight.
    """

    def __init__(self, linear: np.ndarray, box: Box, shape: Sequence[int]) -> None:
        self._linear, self._box, self._shape = linear, box, shape
        last = np.subtract(shape, 1)
        self._offset = last / 2 - linear @ last / 2
        corners = list(itertools.product(*((side.start, side.stop - 1) for side in box))) @ linear.T + self._offset
        low, high = corners.min(axis=0), corners.max(axis=0)
        ends = zip(np.floor(low).clip(0, last), np.ceil(high).clip(0, last), strict=True)
        self.source: Box = tuple(slice(int(start), int(end) + 1) for start, end in ends)
        self.leaves_the_image = bool((low < -0.5).any() or (high > last + 0.5).any())

    def undo(self, shown: Tensor, mode: str = "bilinear") -> Tensor:
        """Turn ``(C, *source)`` into ``(C, *box)``."""
        if _only_mirrors(self._linear):
            return _mirrored(shown, self._linear)
        offset = self._offset - [side.start for side in self.source]
        return interpolate_at(shown, affine_positions(self._linear, offset, self._box, shown.device), mode)

    def in_view(self, device: torch.device) -> Tensor:
        """Boolean ``(*box)``: the voxels that the view still shows."""
        from_centre = self._offset - np.subtract(self._shape, 1) / 2
        halves = np.divide(self._shape, 2)
        positions = affine_positions(self._linear / halves[:, None], from_centre / halves, self._box, device)
        return positions.abs_().amax(dim=0) <= 1


def _only_mirrors(matrix: np.ndarray) -> bool:
    """Whether it needs no interpolation and loses no voxel."""
    return np.array_equal(np.abs(matrix), np.eye(len(matrix)))


def _mirrored(image: Tensor, matrix: np.ndarray) -> Tensor:
    flipped = [axis + 1 for axis, sign in enumerate(matrix.diagonal()) if sign < 0]
    return image.flip(flipped) if flipped else image
