"""The kinds of test-time augmentation. Each draws a `View` of a 2D or 3D image.

`monai_unc.sampling.tta` offers them as MONAI transforms. This module does not import MONAI, which takes seconds.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from scipy.spatial.transform import Rotation
from torch import Tensor

from monai_unc.errors import UncertaintyError
from monai_unc.sampling.grid import Grid
from monai_unc.sampling.view import View


@dataclass(eq=False)
class Augmentation:
    """A subclass has its settings as fields, checks them in ``__post_init__``, and implements `draw`."""

    def __post_init__(self) -> None:
        pass

    def draw(self, rng: np.random.Generator, grid: Grid) -> View:
        raise NotImplementedError


def bounded(name: str, value: float, limit: float) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value <= limit:
        raise UncertaintyError(f"{name} is {value!r}, but must be a number from 0 to {limit}.")
    return float(value)


def as_axes(name: str, axes: int | Sequence[int]) -> tuple[int, ...]:
    listed = tuple(axes) if isinstance(axes, Sequence) else (axes,)
    if any(type(axis) is not int or not 0 <= axis <= 2 for axis in listed):
        raise UncertaintyError(f"{name} is {axes!r}, but must list spatial axes from 0 to 2.")
    return tuple(sorted(set(listed)))


@dataclass(eq=False)
class Flip(Augmentation):
    """Mirror each of ``axes`` with probability 1/2. By default every axis that the model allows."""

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
    """Rotate by up to ``degrees`` in physical space: about any axis, or within the plane of thick slices."""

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
    """Enlarge or shrink by up to ``fraction``: along all axes alike, or within the plane of thick slices."""

    fraction: float = 0.1

    def __post_init__(self) -> None:
        self.fraction = bounded("fraction", self.fraction, 0.5)

    def draw(self, rng: np.random.Generator, grid: Grid) -> View:
        factors = np.ones(len(grid.spacing))
        factors[list(grid.free_axes)] = 1 + rng.uniform(-self.fraction, self.fraction)
        return View(np.diag(factors))


@dataclass(eq=False)
class Noise(Augmentation):
    """Add Gaussian noise whose deviation is ``std`` times each channel's own."""

    std: float = 0.05

    def __post_init__(self) -> None:
        self.std = bounded("std", self.std, 10)

    def draw(self, rng: np.random.Generator, grid: Grid) -> View:
        edit = partial(_add_noise, std=self.std, seed=int(rng.integers(2**63)), channels=grid.image_channels)
        return View(np.eye(len(grid.spacing)), (edit,))


@dataclass(eq=False)
class Gamma(Augmentation):
    """Raise each channel, within its own range, to a power between ``1 / (1 + strength)`` and ``1 + strength``."""

    strength: float = 0.25

    def __post_init__(self) -> None:
        self.strength = bounded("strength", self.strength, 10)

    def draw(self, rng: np.random.Generator, grid: Grid) -> View:
        edit = partial(_raise, gamma=(1 + self.strength) ** rng.uniform(-1, 1), channels=grid.image_channels)
        return View(np.eye(len(grid.spacing)), (edit,))


def _add_noise(image: Tensor, *, std: float, seed: int, channels: int) -> Tensor:
    rng = np.random.default_rng(seed)
    result = image.to(torch.float32, copy=True)
    for channel in result[:channels]:
        noise = torch.from_numpy(rng.standard_normal(channel.shape, dtype=np.float32)).to(image.device)
        channel += noise * (std * channel.std(correction=0))
    return result


def _raise(image: Tensor, *, gamma: float, channels: int) -> Tensor:
    result = image.to(torch.float32, copy=True)
    for channel in result[:channels]:
        low, high = channel.aminmax()
        span = (high - low).clamp_min(1e-12)
        channel.sub_(low).div_(span).pow_(gamma).mul_(span).add_(low)
    return result


#: By the names of their MONAI transforms, which a stored recipe uses.
AUGMENTATIONS: dict[str, type[Augmentation]] = {
    f"TTA{kind.__name__}": kind for kind in (Flip, Rotate, Scale, Noise, Gamma)
}
