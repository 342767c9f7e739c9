"""The way back from a view that is no linear map about the image's centre: a position for each voxel."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from monai_unc.metrics.boxes import Box, whole_grid
from monai_unc.metrics.interpolation import interpolate_at
from monai_unc.transforms.views import View


@dataclass(frozen=True, eq=False)
class Trace:
    """Where a view shows each voxel of an image. The statistics use it as they use a `View` and its `PlacedBox`.

    Attributes:
        positions: ``(dims, *spatial)``, each voxel's index in the view.
        visible: boolean ``(*spatial)``, the voxels that the view still shows.
        shape: the view's, which may differ from the image's.
    """

    positions: Tensor
    visible: Tensor
    shape: tuple[int, ...]

    @classmethod
    def of(cls, view: View, shape: Sequence[int], spacing: Sequence[float], device: torch.device) -> "Trace":
        """Write out a linear view of an image with this shape and voxel size."""
        placed = view.place(whole_grid(shape), shape, spacing)
        return cls(placed.positions(device), placed.in_view(device), tuple(shape))

    def to(self, device: torch.device) -> "Trace":
        """Return the trace on a device."""
        return Trace(self.positions.to(device), self.visible.to(device), self.shape)

    def then(self, other: "Trace") -> "Trace":
        """Follow each voxel on through the next view."""
        return Trace(
            self.read(other.positions), self.visible & (self.read(other.visible[None].float())[0] > 0.99), other.shape
        )

    def read(self, shown: Tensor, start: Sequence[int] = (0, 0, 0)) -> Tensor:
        """Bring back ``(C, ...)`` values of the view, or of a box in it that begins at ``start``."""
        positions = torch.stack([along - first for along, first in zip(self.positions, start, strict=False)])
        is_whole = bool((positions - positions.round()).abs_().max() < 1e-3)
        return interpolate_at(shown, positions, "nearest" if is_whole else "bilinear")

    def at_edge(self) -> Tensor:
        """Return which voxels lie in the view's outermost layer or beyond it, as boolean ``(*spatial)``."""
        sides = zip(self.positions, self.shape, strict=True)
        edges = [((along < 0.5) | (along > size - 1.5)) & (size > 1) for along, size in sides]
        return torch.stack(edges).any(dim=0)

    def place(self, box: Box, _shape: Sequence[int], _spacing: Sequence[float]) -> "TracedBox":
        """Find where the view shows a box of the image."""
        return TracedBox(Trace(self.positions[:, *box], self.visible[box], self.shape))


class TracedBox:
    """One box of an image, and where a `Trace` leads it. It has the attributes and methods of a `PlacedBox`."""

    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        self.leaves_the_image = not bool(trace.visible.all())
        seen = trace.positions[:, trace.visible] if trace.visible.any() else trace.positions.flatten(1)[:, :1]
        self.source: Box = tuple(
            slice(int(along.min().floor().clamp(0, size - 1)), int(along.max().ceil().clamp(0, size - 1)) + 1)
            for along, size in zip(seen, trace.shape, strict=True)
        )

    def undo(self, shown: Tensor) -> Tensor:
        """Turn ``(C, *source)`` into ``(C, *box)``."""
        return self._trace.read(shown, [side.start for side in self.source])

    def in_view(self, _device: torch.device) -> Tensor:
        """Return which voxels of the box the view still shows."""
        return self._trace.visible
