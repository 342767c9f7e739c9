"""Any MONAI transform, or a user's own, as test-time augmentation.

The transform itself is called on the image. If it moves voxels, its ``inverse`` is called on an image of coordinates,
which tells where each voxel went. Predictions are read at those positions tile by tile, so no output is held whole.
"""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Any

import numpy as np
import torch
from monai.data import MetaTensor
from monai.transforms import Compose
from torch import Tensor

from monai_unc.errors import UncertaintyError
from monai_unc.metrics.boxes import whole_grid
from monai_unc.metrics.interpolation import affine_positions
from monai_unc.transforms.probe import PROBE_SHAPES, SeededCopy, TransformFails, changes_grid, movement, name_of
from monai_unc.transforms.traces import Trace
from monai_unc.transforms.tta import TTATransform, TTATransformd
from monai_unc.transforms.views import Augmentation, Grid, View

#: How many draws are tried on the probe image before a transform is used.
_TRIALS = 6
#: The value of a constant channel, which keeps it wherever a transform only moves voxels.
_CONSTANT = 0.4


class Foreign:
    """A transform other than our five, or a container of transforms such as `OneOf`.

    Args:
        transform: in array or dictionary form. It is never called or changed; its copies are.
    """

    def __init__(self, transform: Any) -> None:
        if isinstance(transform, TTATransformd) and _inherits(transform, TTATransformd, "__call__", "inverse"):
            transform = transform.transform
        self._transform, self._name = transform, name_of(transform)
        is_container = isinstance(transform, Compose) and type(transform).__call__.__module__ == Compose.__module__
        self._parts = [Foreign(part) for part in transform.transforms] if is_container else None
        self._draws_views = isinstance(transform, Augmentation) and _inherits(
            transform, TTATransform, "__call__", "inverse", "randomize"
        )
        #: For each kind of grid that was tried: the probe's shape, and whether the transform moves voxels.
        self._proofs: dict[Grid, tuple[Sequence[int], bool]] = {}

    def draw(self, rng: np.random.Generator, grid: Grid) -> "View | Chain":
        """Draw one augmentation."""
        if self._draws_views:
            seed = int(copy.deepcopy(rng).integers(2**31))  # a subclass gets the very draws of its parent
            with SeededCopy(self._transform, seed).running() as transform:
                return transform.draw(rng, grid)
        seed = int(rng.integers(2**31))
        if self._parts is None:
            return Chain(((self, seed),))
        chosen: list[Foreign] = []
        with SeededCopy(self._transform, seed).running() as container:
            container.transforms = tuple(partial(_note, chosen, part) for part in self._parts)
            container(0)
        return reduce(Chain.then, [part.draw(rng, grid) for part in chosen], Chain(()))

    def check(self, mirror_axes: tuple[int, ...] | None) -> None:
        """Refuse the transform before any image is known, if it is refused in 2D and 3D wherever it runs."""
        for part in self._parts or ():
            part.check(mirror_axes)
        if self._parts is not None or self._draws_views:
            return
        refusal = None
        for dims, shape in PROBE_SHAPES.items():
            allowed = mirror_axes and tuple(axis for axis in mirror_axes if axis < dims)
            try:
                self._prove(Grid((1.0,) * dims, None, False, allowed, 1), shape)
            except TransformFails:
                continue
            except UncertaintyError as error:
                refusal = error
            else:
                return
        if refusal:
            raise refusal

    def _prove(self, grid: Grid, shape: Sequence[int]) -> tuple[Sequence[int], bool]:
        """Try several draws on a probe image, and refuse the transform unless it can undo what it moves."""
        kind = replace(grid, spacing=(1.0,) * len(shape), slice_axis=grid.slice_axis if grid.planar else None)
        if kind not in self._proofs:
            transform, probe = self._on(kind), (grid.image_channels, *shape)
            found = [movement(transform, probe, seed, always=True) for seed in range(_TRIALS)]
            if found.count("lasting") > found.count("undone"):  # a large shift may leave nothing of a probe to compare
                raise self._cannot_be_undone()
            if "undone" in found and (grid.planar or grid.mirror_axes is not None):
                for seed in range(_TRIALS):
                    seeded = SeededCopy(transform, seed, always=True)
                    shown = seeded.forward(torch.zeros(probe, device="cpu"))
                    self._check_direction(*_positions(seeded, shown), grid)
            self._proofs[kind] = probe, "undone" in found
        return self._proofs[kind]

    def _on(self, grid: Grid) -> Any:
        """Return the transform. A subclass of ours is told the model's mirror axes and slices."""
        if not isinstance(self._transform, TTATransform):
            return self._transform
        informed = copy.copy(self._transform)
        informed.grid = grid
        return informed

    def show(self, image: Tensor, grid: Grid, seed: int) -> tuple[Tensor, Trace | None]:
        """Return ``(C, *spatial)`` under one draw, and where its voxels went if they moved."""
        try:
            probe, moves = self._prove(grid, PROBE_SHAPES[image.ndim - 1])
        except TransformFails:  # it may take only images of this size
            probe, moves = self._prove(grid, image.shape[1:])
        transform = self._on(grid)
        if not moves:  # the trials may have missed a rare draw
            if (found := movement(transform, probe, seed)) == "lasting":
                raise self._cannot_be_undone()
            moves = found == "undone"
        intensities, prompts = image[: grid.image_channels], image[grid.image_channels :]
        seeded = SeededCopy(transform, seed)
        shown = seeded.forward(intensities, grid.spacing)
        trace = None
        if moves or changes_grid(intensities, grid.spacing, shown):
            trace, prompts = self._trace(seeded, shown, SeededCopy(transform, seed), image, grid)
        return torch.cat([shown.as_tensor().to(image.device), prompts.to(image.device)]), trace

    def _trace(
        self, seeded: SeededCopy, shown: MetaTensor, again: SeededCopy, image: Tensor, grid: Grid
    ) -> tuple[Trace, Tensor]:
        """Find where a draw has moved each voxel and which are still in view, and move the prompts likewise."""
        shape, dims = image.shape[1:], image.ndim - 1
        if not hasattr(seeded.transform, "inverse"):
            raise self._cannot_be_undone()
        positions, visible = _positions(seeded, shown)
        if visible.shape != shape:
            raise self._cannot_be_undone()
        self._check_direction(positions, visible, grid)
        loses_a_side = any(not visible.select(axis, end).any() for axis in range(dims) for end in (0, -1))
        trace = Trace(positions, visible, tuple(shown.shape[1:]))
        # Padding hides from the inverse that a voxel has left the view. A round trip of its coordinates shows it.
        own, prompts = _coordinates(shape), image[grid.image_channels :].cpu()
        marked = torch.cat([own / max(shape), torch.full_like(own[:1], _CONSTANT), prompts])
        moved = again.forward(marked, grid.spacing).as_tensor()
        intact = (moved[dims] - _CONSTANT).abs() < 1e-4
        if moved.shape[1:] == trace.shape and intact.float().mean() > 0.05:
            back = trace.read(moved[: dims + 1])
            error = (back[:dims] * max(shape) - own).abs().amax(dim=0)
            step = max(1, *(before / after for before, after in zip(shape, trace.shape, strict=True)))
            visible &= (error < step * torch.where(trace.at_edge(), 0.6, 1.6)) & (back[dims] > 0.99 * _CONSTANT)
        elif len(prompts):
            raise UncertaintyError(
                f"The TTA transform {self._name} both moves voxels and changes values, which would spoil this model's "
                "prompts; split it in two."
            )
        if np.less(trace.shape, shape).any() and (loses_a_side or not visible[(slice(1, -1),) * dims].all()):
            raise UncertaintyError(f"The TTA transform {self._name} crops voxels away, which cannot be undone.")
        return trace.to(image.device), moved[dims + 1 :] if len(prompts) else shown.as_tensor()[:0]

    def _check_direction(self, positions: Tensor, visible: Tensor, grid: Grid) -> None:
        """Refuse a draw that mirrors an axis which the model forbids, or tilts slices that must not be mixed."""
        dims = len(positions)
        linear = np.eye(dims)  # from a step in the image to a step in the view
        for axis in range(dims):
            both = visible.narrow(axis, 1, visible.shape[axis] - 1) & visible.narrow(axis, 0, visible.shape[axis] - 1)
            if both.any():
                linear[:, axis] = [float(along.diff(dim=axis)[both].mean()) for along in positions]
        mixed = np.abs(linear - np.diag(linear.diagonal())) > 1e-3
        mirrored = np.flatnonzero(linear.diagonal() < 0).tolist()
        if grid.mirror_axes is not None and not mixed.any() and not set(mirrored) <= set(grid.mirror_axes):
            raise UncertaintyError(
                f"The TTA transform {self._name} mirrors axes {mirrored}, but the model allows only "
                f"{list(grid.mirror_axes)}."
            )
        if grid.planar and dims == 3 and (mixed[grid.slice_axis].any() or mixed[:, grid.slice_axis].any()):
            raise UncertaintyError(
                f"The TTA transform {self._name} tilts slices that are thick or predicted one by one; turn only about "
                f"axis {grid.slice_axis}, or use TTARotate."
            )

    def _cannot_be_undone(self) -> UncertaintyError:
        return UncertaintyError(
            f"The TTA transform {self._name} moves voxels and cannot be undone, so its samples would not line up."
        )


def _inherits(transform: Any, base: type, *methods: str) -> bool:
    """Whether the transform has these methods from ``base``, and overrides none."""
    return all(getattr(type(transform), method, None) is getattr(base, method) for method in methods)


def _note(chosen: list[Foreign], part: Foreign, data: Any) -> Any:
    """Stand in for a container's part, to learn whether and when the container calls it."""
    chosen.append(part)
    return data


def _coordinates(shape: Sequence[int]) -> Tensor:
    """Return each voxel's own index, as ``(dims, *shape)``."""
    return affine_positions(np.eye(len(shape)), np.zeros(len(shape)), whole_grid(shape), torch.device("cpu"))


def _positions(seeded: SeededCopy, shown: MetaTensor) -> tuple[Tensor, Tensor]:
    """Return where in ``shown`` the inverse reads each voxel of the image, and whether it reads there at all."""
    coordinates = _coordinates(shown.shape[1:])
    back = seeded.backward(torch.cat([coordinates, torch.ones_like(coordinates[:1])]), shown)
    return back[:-1] / back[-1].clamp_min(1e-6), back[-1] > 0.5


@dataclass(frozen=True)
class Chain:
    """One augmentation that holds foreign transforms, each with its seed. It stands in for a `View`."""

    steps: tuple[View | tuple[Foreign, int], ...]
    is_identity = False

    def then(self, other: "View | Chain") -> "Chain":
        """Append the next augmentation. Views that follow each other become one, which is resampled once."""
        if isinstance(other, Chain):
            return Chain(self.steps + other.steps)
        if self.steps and isinstance(last := self.steps[-1], View):
            return Chain((*self.steps[:-1], last.then(other)))
        return Chain((*self.steps, other))

    def show(self, image: Tensor, grid: Grid) -> tuple[Tensor, View | Trace]:
        """Return the augmented ``(C, *spatial)`` image, and the way back for its prediction."""
        upright = View(np.eye(image.ndim - 1))
        ways: list[tuple[View | Trace, Sequence[int]]] = []
        for step in self.steps:
            shape = image.shape[1:]
            image, way = step.show(image, grid) if isinstance(step, View) else step[0].show(image, grid, step[1])
            if way is not None and not (isinstance(way, View) and View(way.matrix).is_identity):
                ways.append((way, shape))
        if len(ways) < 2:
            return image, ways[0][0] if ways else upright
        traces = [
            way if isinstance(way, Trace) else Trace.of(way, shape, grid.spacing, image.device) for way, shape in ways
        ]
        return image, reduce(Trace.then, traces)
