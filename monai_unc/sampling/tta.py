"""Test-time augmentation as MONAI array transforms, for 2D and 3D images ``(C, *spatial)``.

Each draws a `View`. ``inverse`` takes a prediction that carries the image's ``applied_operations`` back to where
the anatomy was; it leaves values alone.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from monai.data import MetaTensor
from monai.transforms import InvertibleTransform, Randomizable
from monai.utils import TraceKeys, convert_to_tensor
from scipy.spatial.transform import Rotation
from torch import Tensor

from monai_unc.errors import UncertaintyError
from monai_unc.sampling.grid import Grid
from monai_unc.sampling.view import View


class TTATransform(Randomizable, InvertibleTransform):
    """A subclass implements `draw`, and keeps each constructor argument as an attribute of the same name."""

    def __init__(self) -> None:
        self.set_random_state(state=np.random.RandomState())

    def draw(self, rng: np.random.Generator, grid: Grid) -> View:
        raise NotImplementedError

    def randomize(self, data: Any = None) -> None:
        self._seed = self.R.randint(2**31)

    def __call__(self, image: Tensor, randomize: bool = True, mode: str = "bilinear") -> MetaTensor:
        """``randomize=False`` repeats the last draw. ``mode`` is ``bilinear``, or ``nearest`` for labels."""
        if randomize:
            self.randomize()
        tracked = convert_to_tensor(image, track_meta=True)
        grid = Grid.of(tracked, mirror_axes=tuple(range(tracked.ndim - 1)))
        view = self.draw(np.random.default_rng(self._seed), grid)
        result = MetaTensor(view.apply(tracked.as_tensor(), grid.spacing, mode)).copy_meta_from(tracked)
        self.push_transform(result, extra_info={"matrix": view.matrix, "mode": mode})
        return result

    def inverse(self, data: MetaTensor) -> MetaTensor:
        tracked = MetaTensor(data.as_tensor()).copy_meta_from(data)
        drawn = self.pop_transform(tracked)[TraceKeys.EXTRA_INFO]
        view = View(np.asarray(drawn["matrix"]))
        restored = view.undo(tracked.as_tensor(), Grid.of(tracked).spacing, drawn["mode"])
        return MetaTensor(restored).copy_meta_from(tracked)


def bounded(name: str, value: float, limit: float) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value <= limit:
        raise UncertaintyError(f"{name} is {value!r}, but must be a number from 0 to {limit}.")
    return float(value)


def as_axes(name: str, axes: int | Sequence[int]) -> tuple[int, ...]:
    listed = tuple(axes) if isinstance(axes, Sequence) else (axes,)
    if any(type(axis) is not int or not 0 <= axis <= 2 for axis in listed):
        raise UncertaintyError(f"{name} is {axes!r}, but must list spatial axes from 0 to 2.")
    return tuple(sorted(set(listed)))


class TTAFlip(TTATransform):
    """Mirror each of ``axes`` with probability 1/2. By default every axis that the model allows."""

    def __init__(self, axes: Sequence[int] | None = None) -> None:
        super().__init__()
        self.axes = None if axes is None else as_axes("axes", axes)

    def draw(self, rng: np.random.Generator, grid: Grid) -> View:
        dims = len(grid.spacing)
        allowed = range(dims) if grid.mirror_axes is None else grid.mirror_axes
        axes = (grid.mirror_axes or ()) if self.axes is None else self.axes
        if not set(axes) <= set(allowed):
            raise UncertaintyError(f"TTAFlip mirrors axes {list(axes)}, but the model allows only {list(allowed)}.")
        signs = np.ones(dims)
        signs[list(axes)] = rng.choice([-1, 1], len(axes))
        return View(np.diag(signs))


class TTARotate(TTATransform):
    """Rotate by up to ``degrees`` in physical space: about any axis, or within the plane of thick slices."""

    def __init__(self, degrees: float = 10.0) -> None:
        super().__init__()
        self.degrees = bounded("degrees", degrees, 180)

    def draw(self, rng: np.random.Generator, grid: Grid) -> View:
        axes = grid.free_axes
        angle = math.radians(rng.uniform(-self.degrees, self.degrees))
        direction = rng.standard_normal(3) if len(axes) == 3 else np.array([0.0, 0.0, 1.0])
        rotation = Rotation.from_rotvec(angle * direction / np.linalg.norm(direction)).as_matrix()
        matrix = np.eye(len(grid.spacing))
        matrix[np.ix_(axes, axes)] = rotation[: len(axes), : len(axes)]
        return View(matrix)


class TTAScale(TTATransform):
    """Enlarge or shrink by up to ``fraction``: along all axes alike, or within the plane of thick slices."""

    def __init__(self, fraction: float = 0.1) -> None:
        super().__init__()
        self.fraction = bounded("fraction", fraction, 0.5)

    def draw(self, rng: np.random.Generator, grid: Grid) -> View:
        factors = np.ones(len(grid.spacing))
        factors[list(grid.free_axes)] = 1 + rng.uniform(-self.fraction, self.fraction)
        return View(np.diag(factors))


class TTANoise(TTATransform):
    """Add Gaussian noise whose deviation is ``std`` times each channel's own."""

    def __init__(self, std: float = 0.05) -> None:
        super().__init__()
        self.std = bounded("std", std, 10)

    def draw(self, rng: np.random.Generator, grid: Grid) -> View:
        edit = partial(_add_noise, std=self.std, seed=int(rng.integers(2**63)), channels=grid.image_channels)
        return View(np.eye(len(grid.spacing)), (edit,))


class TTAGamma(TTATransform):
    """Raise each channel, within its own range, to a power between ``1 / (1 + strength)`` and ``1 + strength``."""

    def __init__(self, strength: float = 0.25) -> None:
        super().__init__()
        self.strength = bounded("strength", strength, 10)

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


#: The transforms that a stored recipe may name.
TRANSFORMS: dict[str, type[TTATransform]] = {
    kind.__name__: kind for kind in (TTAFlip, TTARotate, TTAScale, TTANoise, TTAGamma)
}
