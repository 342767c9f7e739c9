"""Our five augmentations. Each draws a `View`, which can be applied to an image and undone on its prediction.

`monai_unc.transforms.tta` offers them as MONAI transforms. This module does not import MONAI, which takes seconds.
"""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from scipy.spatial.transform import Rotation
from torch import Tensor

from monai_unc.errors import UncertaintyError
from monai_unc.metrics.boxes import Box, tiles
from monai_unc.metrics.interpolation import affine_positions, interpolate_at

#: Slices count as thick above this ratio of largest to smallest spacing.
_THICK_RATIO = 3.0
#: Voxels that are resampled at once. Their positions take several times the memory of the result.
_TILE_VOXELS = 2**21


@dataclass(frozen=True)
class Grid:
    """What TTA and dropout need to know of an image's voxel grid. Spatial axes are counted from 0.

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
        """Describe the grid of ``(C, *spatial)``. Its affine gives the spacing in mm, which is otherwise 1."""
        dims = image.ndim - 1
        columns = np.eye(dims) if affine is None else affine[:-1, :dims]
        spacing = np.linalg.norm(columns, axis=0)
        planar = slice_axis is not None
        if dims == 3 and slice_axis is None:
            single = [axis for axis, size in enumerate(image.shape[1:]) if size == 1]
            planar = bool(single or spacing.max() > _THICK_RATIO * spacing.min() * (1 + 1e-6))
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


@dataclass(frozen=True, eq=False)
class View:
    """One augmentation of an image: changes of value, then a linear map about its centre. The grid stays as it is.

    Attributes:
        matrix: where the anatomy moves, in mm along the grid's axes.
        edits: functions of a ``(C, *spatial)`` image that move nothing.
    """

    matrix: np.ndarray
    edits: tuple[Callable[[Tensor], Tensor], ...] = ()

    def then(self, other: "View") -> "View":
        """Compose this view and the next into one, so that the image is resampled once."""
        return View(other.matrix @ self.matrix, self.edits + other.edits)

    @property
    def is_identity(self) -> bool:
        return not self.edits and np.array_equal(self.matrix, np.eye(len(self.matrix)))

    def inverse(self) -> "View":
        """Return the opposite movement, without the changes of value."""
        return View(np.linalg.inv(self.matrix))

    def apply(self, image: Tensor, spacing: Sequence[float], mode: str = "bilinear") -> Tensor:
        """Return the ``(C, *spatial)`` image as this view shows it. Beyond its edge, the edge repeats."""
        for edit in self.edits:
            image = edit(image)
        return self.inverse().undo(image, spacing, mode)

    def show(self, image: Tensor, grid: Grid) -> tuple[Tensor, "View"]:
        """Return the augmented ``(C, *spatial)`` image, and the way back for its prediction, which is this view."""
        return self.apply(image, grid.spacing), self

    def undo(self, prediction: Tensor, spacing: Sequence[float], mode: str = "bilinear") -> Tensor:
        """Bring a ``(C, *spatial)`` prediction back. Voxels that were moved out of view take the nearest edge's."""
        if _only_mirrors(self.matrix):
            return _mirrored(prediction, self.matrix)
        result = torch.empty_like(prediction, dtype=torch.float, memory_format=torch.contiguous_format)
        for box in tiles(prediction.shape[1:], _TILE_VOXELS):
            placed = self.place(box, prediction.shape[1:], spacing)
            result[:, *box] = placed.undo(prediction[:, *placed.source].float(), mode)
        return result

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

    def positions(self, device: torch.device) -> Tensor:
        """Return the index in the view of each voxel of the box, as ``(dims, *box)``."""
        return affine_positions(self._linear, self._offset, self._box, device)

    def in_view(self, device: torch.device) -> Tensor:
        """Return which voxels of the box the view still shows, as boolean ``(*box)``."""
        from_centre = self._offset - np.subtract(self._shape, 1) / 2
        halves = np.divide(self._shape, 2)
        positions = affine_positions(self._linear / halves[:, None], from_centre / halves, self._box, device)
        return positions.abs_().amax(dim=0) <= 1


def _only_mirrors(matrix: np.ndarray) -> bool:
    """Whether the matrix at most mirrors axes, which needs no interpolation and loses no voxel."""
    return np.array_equal(np.abs(matrix), np.eye(len(matrix)))


def _mirrored(image: Tensor, matrix: np.ndarray) -> Tensor:
    flipped = [axis + 1 for axis, sign in enumerate(matrix.diagonal()) if sign < 0]
    return image.flip(flipped) if flipped else image


@dataclass(eq=False)
class Augmentation:
    """A kind of test-time augmentation, which draws random views.

    A subclass has its settings as fields, checks them in ``__post_init__``, and implements `draw`.
    """

    def __post_init__(self) -> None:
        pass

    def draw(self, rng: np.random.Generator, grid: Grid) -> View:
        """Draw one view for an image on ``grid``, with random numbers from ``rng`` alone."""
        raise NotImplementedError


def bounded(name: str, value: float, limit: float) -> float:
    """Return a setting as a float, and refuse it unless it is a number from 0 to ``limit``."""
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value <= limit:
        raise UncertaintyError(f"{name} is {value!r}, but must be a number from 0 to {limit}.")
    return float(value)


def as_axes(name: str, axes: int | Sequence[int]) -> tuple[int, ...]:
    """Return a setting as sorted, distinct spatial axes, and refuse any outside 0 to 2."""
    listed = tuple(axes) if isinstance(axes, Sequence) else (axes,)
    if any(type(axis) is not int or not 0 <= axis <= 2 for axis in listed):
        raise UncertaintyError(f"{name} is {axes!r}, but must list spatial axes from 0 to 2.")
    return tuple(sorted(set(listed)))


@dataclass(eq=False)
class Flip(Augmentation):
    """Mirror each of ``axes`` with probability 1/2.

    Args:
        axes: spatial axes, counted from 0. By default every axis that the model allows.
    """

    axes: Sequence[int] | None = None

    def __post_init__(self) -> None:
        self.axes = None if self.axes is None else as_axes("axes", self.axes)

    def draw(self, rng: np.random.Generator, grid: Grid) -> View:
        dims = len(grid.spacing)
        allowed = range(dims) if grid.mirror_axes is None else grid.mirror_axes
        axes = (grid.mirror_axes or ()) if self.axes is None else self.axes
        if not set(axes) <= set(allowed):
            raise UncertaintyError(f"TTAFlip mirrors axes {list(axes)}, but the model allows only {list(allowed)}.")
        signs = np.ones(dims)
        signs[list(axes)] = rng.choice([-1, 1], len(axes))
        return View(np.diag(signs))


@dataclass(eq=False)
class Rotate(Augmentation):
    """Rotate in physical space: about any axis, or within the plane of thick slices.

    Args:
        degrees: the largest angle, from 0 to 180.
    """

    degrees: float = 10.0

    def __post_init__(self) -> None:
        self.degrees = bounded("degrees", self.degrees, 180)

    def draw(self, rng: np.random.Generator, grid: Grid) -> View:
        axes = grid.free_axes
        angle = math.radians(rng.uniform(-self.degrees, self.degrees))
        direction = rng.standard_normal(3) if len(axes) == 3 else np.array([0.0, 0.0, 1.0])
        rotation = Rotation.from_rotvec(angle * direction / np.linalg.norm(direction)).as_matrix()
        matrix = np.eye(len(grid.spacing))
        matrix[np.ix_(axes, axes)] = rotation[: len(axes), : len(axes)]
        return View(matrix)


@dataclass(eq=False)
class Scale(Augmentation):
    """Enlarge or shrink: along all axes alike, or within the plane of thick slices.

    Args:
        fraction: from 0 to 0.5. The factor lies between ``1 - fraction`` and ``1 + fraction``.
    """

    fraction: float = 0.1

    def __post_init__(self) -> None:
        self.fraction = bounded("fraction", self.fraction, 0.5)

    def draw(self, rng: np.random.Generator, grid: Grid) -> View:
        factors = np.ones(len(grid.spacing))
        factors[list(grid.free_axes)] = 1 + rng.uniform(-self.fraction, self.fraction)
        return View(np.diag(factors))


@dataclass(eq=False)
class Noise(Augmentation):
    """Add Gaussian noise.

    Args:
        std: its standard deviation, as a share of each channel's own.
    """

    std: float = 0.05

    def __post_init__(self) -> None:
        self.std = bounded("std", self.std, 10)

    def draw(self, rng: np.random.Generator, grid: Grid) -> View:
        edit = partial(_add_noise, std=self.std, seed=int(rng.integers(2**63)), channels=grid.image_channels)
        return View(np.eye(len(grid.spacing)), (edit,))


@dataclass(eq=False)
class Gamma(Augmentation):
    """Raise each channel, within its own range, to a random power.

    Args:
        strength: the power lies between ``1 / (1 + strength)`` and ``1 + strength``.
    """

    strength: float = 0.25

    def __post_init__(self) -> None:
        self.strength = bounded("strength", self.strength, 10)

    def draw(self, rng: np.random.Generator, grid: Grid) -> View:
        edit = partial(_apply_gamma, gamma=(1 + self.strength) ** rng.uniform(-1, 1), channels=grid.image_channels)
        return View(np.eye(len(grid.spacing)), (edit,))


@dataclass(eq=False)
class TTALight:
    """Runs transforms on the schedule of the default recipe, under which few samples scatter less.

    The samples take the model's allowed mirrors in turn. A third of them get no other transform. The others come in
    pairs, whose second view moves the image the opposite way. Give it as the whole of ``tta``.

    Args:
        transforms: what the pairs draw. ``[TTARotate(10), TTAScale(0.1)]`` is the same as ``tta="light"``.
    """

    transforms: Sequence[Any]


def _add_noise(image: Tensor, *, std: float, seed: int, channels: int) -> Tensor:
    rng = np.random.default_rng(seed)
    result = image.to(torch.float32, copy=True)
    for channel in result[:channels]:
        noise = torch.from_numpy(rng.standard_normal(channel.shape, dtype=np.float32)).to(image.device)
        channel += noise * (std * channel.std(correction=0))
    return result


def _apply_gamma(image: Tensor, *, gamma: float, channels: int) -> Tensor:
    result = image.to(torch.float32, copy=True)
    for channel in result[:channels]:
        low, high = channel.aminmax()
        span = (high - low).clamp_min(1e-12)
        channel.sub_(low).div_(span).pow_(gamma).mul_(span).add_(low)
    return result


#: The augmentations by the names of their MONAI transforms, which a stored recipe uses.
AUGMENTATIONS: dict[str, type[Augmentation]] = {
    f"TTA{kind.__name__}": kind for kind in (Flip, Rotate, Scale, Noise, Gamma)
}


def target_of(config: Mapping[str, Any]) -> str:
    """Return the class that a config names, without the path of MONAI's package or ours."""
    target = str(config.get("_target_", ""))
    is_known = target.startswith(("monai.transforms.", "monai_unc.")) and "fingerprint" not in config
    return target.rpartition(".")[2] if is_known else target
