"""Calling any transform repeatably, and finding out on a probe image whether it moves voxels and can move them back."""

import copy
import itertools
import math
import random
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, Literal, cast

import numpy as np
import torch
from monai.data import MetaTensor, get_track_meta
from monai.transforms import LazyTransform, MapTransform, Randomizable, RandomizableTransform
from torch import Tensor
from torch.nn.functional import avg_pool2d, avg_pool3d

from monai_unc.errors import UncertaintyError, first_line, root_cause

#: The probe's shape in 2D and 3D. Its sides differ, so that swapped axes show.
PROBE_SHAPES = {2: (144, 128), 3: (40, 36, 32)}
#: A correlation counts from this many standard errors on.
_SIGNIFICANT = 6
#: The side of the patches in which a local deformation is looked for.
_PATCH = 6
_GLOBAL_GENERATORS = threading.RLock()

#: What one draw does to voxels: leaves them in place, moves them and can move them back, or moves them for good.
Movement = Literal["none", "undone", "lasting"]


class TransformFails(UncertaintyError):
    """A user's transform raised an error."""


def name_of(transform: Any) -> str:
    """Return the name of a function, or of an object's class."""
    return str(getattr(transform, "__name__", type(transform).__name__))


class SeededCopy:
    """A private copy of a transform, whose draw depends on the seed alone. It runs on the CPU, for the same reason.

    Args:
        transform: any callable, in array or dictionary form. It is not changed.
        seed: from 0 to 2**31.
        always: apply a random transform whatever its ``prob``.
    """

    def __init__(self, transform: Any, seed: int, *, always: bool = False) -> None:
        self._seed = seed
        copied: dict[int, Any] = {}
        self.transform = copy.deepcopy(transform, copied)
        parts = list(copied.values())
        for part in parts:
            _reseed(part, seed)
            if isinstance(part, LazyTransform):
                part.lazy = False
            if always and isinstance(part, RandomizableTransform):
                part.prob = 1.0
        for number, part in reversed(list(enumerate(part for part in parts if isinstance(part, Randomizable)))):
            part.set_random_state(seed + number)  # the outermost comes last, and may seed the others in its own way
        self._key = None
        if isinstance(self.transform, MapTransform):
            self._key = "image" if "image" in self.transform.keys else self.transform.keys[0]
            self.transform.allow_missing_keys = True

    @contextmanager
    def running(self) -> Iterator[Any]:
        """Give the copy, with the global generators seeded for as long as it runs, and put its errors into words."""
        with _GLOBAL_GENERATORS, torch.random.fork_rng(devices=[]):
            states = random.getstate(), np.random.get_state(), Randomizable.R.get_state()
            for generator in (random, np.random, Randomizable.R):
                generator.seed(self._seed)
            torch.default_generator.manual_seed(self._seed)
            try:
                yield self.transform
            except UncertaintyError:
                raise
            except Exception as error:
                cause = first_line(root_cause(error))
                raise TransformFails(f"The TTA transform {name_of(self.transform)} fails: {cause}.") from error
            finally:
                random.setstate(states[0])
                np.random.set_state(states[1])
                Randomizable.R.set_state(states[2])

    def forward(self, image: Tensor, spacing: Sequence[float] = ()) -> MetaTensor:
        """Transform ``(C, *spatial)``, which is not changed. Call it once for each copy."""
        if not get_track_meta():
            raise UncertaintyError("MONAI's transforms cannot be undone after set_track_meta(False), so switch it on.")
        tracked = MetaTensor(image.to("cpu", torch.float, copy=True), affine=affine_from(spacing))
        result = self._call(lambda transform: transform, tracked)
        if result.ndim != image.ndim or len(result) != len(image):
            raise UncertaintyError(f"The TTA transform {name_of(self.transform)} changes the image's channels or axes.")
        return result

    def backward(self, values: Tensor, shown: MetaTensor) -> Tensor:
        """Apply the inverse to ``(C, *spatial)`` values that lie on the grid of ``shown``, which `forward` gave."""
        tracked = MetaTensor(values.clone(), affine=shown.affine.clone())
        tracked.applied_operations = copy.deepcopy(shown.applied_operations)
        return self._call(lambda transform: transform.inverse, tracked).as_tensor()

    def _call(self, method: Callable[[Any], Any], image: MetaTensor) -> MetaTensor:
        with self.running() as transform:
            call = method(transform)
            result = call(image) if self._key is None else call({self._key: image})[self._key]
            if not isinstance(result, Tensor | np.ndarray):
                raise TypeError(f"it returns a {type(result).__name__}, not one image")
            if not isinstance(result, MetaTensor):
                result = MetaTensor(result.copy() if isinstance(result, np.ndarray) else result, affine=image.affine)
            return cast(MetaTensor, result.to("cpu", torch.float))


def _reseed(part: Any, seed: int) -> None:
    """Seed a random generator that a transform holds."""
    if isinstance(part, np.random.RandomState | random.Random):
        part.seed(seed)
    elif isinstance(part, np.random.Generator):
        part.bit_generator.state = type(part.bit_generator)(seed).state
    elif isinstance(part, torch.Generator):
        part.manual_seed(seed)


def affine_from(spacing: Sequence[float]) -> Tensor:
    """Return the 4 x 4 affine of a grid with this voxel size."""
    return torch.diag(torch.tensor([*spacing, 1, 1, 1, 1][:4], dtype=torch.double))


def changes_grid(image: Tensor, spacing: Sequence[float], shown: MetaTensor) -> bool:
    """Whether a transform's result has another shape or affine than its input."""
    affine = affine_from(spacing)
    return shown.shape != image.shape or shown.affine.shape != affine.shape or not shown.affine.allclose(affine)


def movement(transform: Any, shape: Sequence[int], seed: int, *, always: bool = False) -> Movement:
    """Find out what one draw does to the voxels of an image of this shape, ``(C, *spatial)``.

    Two images of white noise get the same draw. Whatever it adds to both cancels out in the difference of the results.
    If nothing moves, that difference follows the images' own, and leans towards no neighbour.
    """
    images = torch.rand(2, *shape, generator=torch.Generator().manual_seed(seed), device="cpu")
    copies = [SeededCopy(transform, seed, always=always) for _ in images]
    shown = [each.forward(image) for each, image in zip(copies, images, strict=True)]
    given, results = images[0] - images[1], [each.as_tensor() for each in shown]
    if not any(changes_grid(given, (), each) for each in shown):
        response = (results[0] - results[1]).nan_to_num()
        if not response.any() or (_follows(response, given) and not _leans(response, given)):
            return "none"
    try:
        back = [each.backward(values, result) for each, values, result in zip(copies, results, shown, strict=True)]
    except TransformFails:
        return "lasting"
    if any(each.shape != given.shape for each in back):
        return "lasting"
    idle = back[0].shape == results[0].shape and back[0].equal(results[0])
    if idle and _follows(back[0] - back[1], given) and not _leans(back[0] - back[1], given):
        return "undone"  # the movement is too small to show on the probe, and only its affine told of it
    return "undone" if not idle and _follows(back[0] - back[1], given) else "lasting"


def _correlated(first: Tensor, second: Tensor) -> bool:
    errors = (first * second).sum().abs() / (first * second).square().sum().sqrt().clamp_min(1e-30)
    return bool(errors > _SIGNIFICANT)


def _follows(response: Tensor, given: Tensor) -> bool:
    """Whether the response depends on the voxel at the same place, even if a strong blur has left little of it."""
    if (response * given).sum() > response.square().sum() / 2:
        return True
    return any(_correlated(channel, source) for channel in response for source in given)


def _leans(response: Tensor, given: Tensor) -> bool:
    """Whether the response depends more on a neighbour than on the opposite one: in a corner, or in many patches."""
    corners = list(itertools.product(*((slice(side // 2), slice(side // 2, None)) for side in given.shape[1:])))
    pool = partial(avg_pool2d if given.ndim == 3 else avg_pool3d, kernel_size=[min(_PATCH, n) for n in given.shape[1:]])
    for axis in range(1, given.ndim):
        slope = given.roll(1, axis) - given.roll(-1, axis)
        if any(_correlated(response[:, *corner], slope[:, *corner]) for corner in corners):
            return True
        # Each patch's squared number of standard errors is about 1 by chance, with a variance of 2.
        size = math.prod(min(_PATCH, side) for side in given.shape[1:])
        squares = size * pool(response * slope).square() / pool((response * slope).square()).clamp_min(1e-30)
        if squares.mean() > 1 + _SIGNIFICANT * math.sqrt(2 / squares.numel()):
            return True
    return False
