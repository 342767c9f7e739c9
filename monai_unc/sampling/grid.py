"""What sampling needs to know about an image's voxel grid."""

from dataclasses import dataclass

import numpy as np
from torch import Tensor

#: Slices count as thick above this ratio of largest to smallest spacing.
THICK_RATIO = 3.0


@dataclass(frozen=True)
class Grid:
    """Spatial axes are counted from 0.

    Attributes:
        spacing: voxel size in mm.
        slice_axis: the axis across the slices of a volume; None for a 2D image.
        planar: slices are thick or predicted one by one, so nothing may mix neighbouring slices.
        mirror_axes: the axes that the model allows to be mirrored; None if nobody has said.
        image_channels: how many leading channels are intensities. The rest are prompts, which only move.
    """

    spacing: tuple[float, ...]
    slice_axis: int | None
    planar: bool
    mirror_axes: tuple[int, ...] | None
    image_channels: int

    @classmethod
    def of(
        cls,
        image: Tensor,
        affine: np.ndarray | None = None,
        *,
        slice_axis: int | None = None,
        mirror_axes: tuple[int, ...] | None = None,
        image_channels: int | None = None,
    ) -> "Grid":
        """The grid of ``(C, *spatial)``, whose affine gives its spacing in mm. Without one, the spacing is 1."""
        dims = image.ndim - 1
        columns = np.eye(dims) if affine is None else affine[:-1, :dims]
        spacing = np.linalg.norm(columns, axis=0)
        planar = slice_axis is not None
        if dims == 3 and slice_axis is None:
            single = [axis for axis, size in enumerate(image.shape[1:]) if size == 1]
            planar = bool(single or spacing.max() > THICK_RATIO * spacing.min() * (1 + 1e-6))
            # Among equally coarse axes, the one nearest to head-to-foot lies across the slices.
            coarsest = np.flatnonzero(spacing > spacing.max() * 0.999)
            slice_axis = single[0] if single else int(coarsest[np.abs(columns[2, coarsest]).argmax()])
        return cls(tuple(spacing.tolist()), slice_axis, planar, mirror_axes, image_channels or len(image))

    @property
    def plane(self) -> tuple[int, ...]:
        """The axes within a slice."""
        return tuple(axis for axis in range(len(self.spacing)) if axis != self.slice_axis)

    @property
    def free_axes(self) -> tuple[int, ...]:
        """The axes that may be rotated, scaled and Fourier-transformed together."""
        return self.plane if self.planar else tuple(range(len(self.spacing)))
