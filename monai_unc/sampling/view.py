"""One drawn test-time augmentation, which can be applied to an image and undone on its prediction."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import reduce

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import grid_sample

#: Voxels resampled at once: their coordinates take three times the memory of the result.
_CHUNK = 2**20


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

    @property
    def is_exact(self) -> bool:
        """At most a mirror, which needs no interpolation and loses no voxel."""
        return np.array_equal(np.abs(self.matrix), np.eye(len(self.matrix)))

    def apply(self, image: Tensor, spacing: Sequence[float], mode: str = "bilinear") -> Tensor:
        """The ``(C, *spatial)`` image as this view shows it. Beyond its edge, the edge repeats."""
        for edit in self.edits:
            image = edit(image)
        return View(np.linalg.inv(self.matrix)).undo(image, spacing, mode)

    def undo(self, prediction: Tensor, spacing: Sequence[float], mode: str = "bilinear") -> Tensor:
        """Bring a ``(C, *spatial)`` prediction back. Voxels that were moved out of view take the nearest edge's."""
        if self.is_exact:
            flipped = [axis + 1 for axis, sign in enumerate(self.matrix.diagonal()) if sign < 0]
            return prediction.flip(flipped) if flipped else prediction
        source = prediction.float()
        result = source.new_empty(len(source), source[0].numel())
        for part, points in self._points(source.shape[1:], spacing, None, source.device):
            result[:, part] = _sample(source, points, mode)
        return result.view(source.shape)

    def undo_or(self, prediction: Tensor, spacing: Sequence[float], unseen: Tensor) -> Tensor:
        """`undo`, but voxels that were moved out of view come from ``unseen``."""
        result, unseen = prediction.new_empty(len(prediction), prediction[0].numel()), unseen.flatten(1)
        for part, points in self._points(prediction.shape[1:], spacing, None, prediction.device):
            result[:, part] = torch.where(_in_view(points), _sample(prediction, points, "bilinear"), unseen[:, part])
        return result.view(prediction.shape)

    def sees(self, shape: Sequence[int], spacing: Sequence[float], voxels: np.ndarray) -> np.ndarray:
        """Whether each of these flat positions stays in view."""
        parts = [_in_view(points).numpy() for _, points in self._points(shape, spacing, torch.from_numpy(voxels))]
        return np.concatenate([np.empty(0, bool), *parts])

    def sources(
        self, shape: Sequence[int], spacing: Sequence[float], wanted: np.ndarray
    ) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """In chunks, the voxels for which `undo` may read a ``wanted`` voxel of this view.

        Yields:
            Their flat positions ``(n,)``; and the corners that each reads, with their weights, ``(n, corners)``.
        """
        near = wanted.copy()  # has a wanted voxel among the corners of which it is the lowest
        for axis in range(len(shape)):
            along = np.moveaxis(near, axis, 0)
            along[:-1] |= along[1:].copy()
        for part, points in self._points(shape, spacing, None):
            positions = _positions(points, shape)
            lowest = sum(each.int() * math.prod(shape[axis + 1 :]) for axis, each in enumerate(positions))
            chosen = np.flatnonzero(near.ravel()[np.asarray(lowest)] & _in_view(points).numpy())
            yield chosen + part.start, *_corners(positions.numpy()[:, chosen], shape)

    def needed_for(self, shape: Sequence[int], spacing: Sequence[float], voxels: np.ndarray) -> Tensor:
        """Boolean ``(*spatial)``: every voxel of this view that `undo` reads for these flat positions."""
        needed = np.zeros(shape, bool)
        for _, points in self._points(shape, spacing, torch.from_numpy(voxels)):
            needed.ravel()[_corners(_positions(points, shape).numpy(), shape)[0]] = True
        return torch.from_numpy(needed)

    def _points(
        self, shape: Sequence[int], spacing: Sequence[float], index: Tensor | None, device: torch.device | str = "cpu"
    ) -> Iterator[tuple[slice, Tensor]]:
        """In chunks, where voxels lie in this view: ``(dims, n)``, from -1 to 1 between the image's outer edges."""
        extent = np.multiply(spacing, shape)
        theta = (self.matrix * extent / extent[:, None]).tolist()  # plain numbers need no copy to a GPU
        centres = [(torch.arange(size, device=device) * 2 + 1) / size - 1 for size in shape]
        plane = [each.flatten() for each in torch.meshgrid(*centres[1:], indexing="ij")]
        rows = torch.stack([first * centres[0] for first, *_ in theta])
        within = torch.stack([reduce(torch.add, map(torch.mul, plane, others)) for _, *others in theta])
        width = within.shape[1]
        if index is None:
            step = max(_CHUNK // width, 1)
            for start in range(0, shape[0], step):
                points = rows[:, start : start + step, None] + within[:, None]
                yield slice(start * width, (start + step) * width), points.flatten(1)
        else:
            for start in range(0, len(index), _CHUNK):
                part = index[start : start + _CHUNK]
                row = part // width
                yield (
                    slice(start, start + _CHUNK),
                    rows.index_select(1, row) + within.index_select(1, part - row * width),
                )


def _in_view(points: Tensor) -> Tensor:
    return points.abs().amax(dim=0) <= 1


def _positions(points: Tensor, shape: Sequence[int]) -> Tensor:
    """As voxel indices, which stop at the centres of the outermost voxels."""
    sides = zip(points, shape, strict=True)
    return torch.stack([((each + 1) * (size / 2) - 0.5).clamp_(0, size - 1) for each, size in sides])


def _corners(positions: np.ndarray, shape: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
    """The flat positions and weights of linear interpolation at ``(dims, n)`` positions, both ``(n, corners)``."""
    corners, weights = [np.zeros((), np.int32)], [np.ones((), np.float32)]
    for position, size in zip(positions, shape, strict=True):
        below = position.astype(np.int32)
        beyond = position - below.astype(np.float32)
        corners = [each * size + step for each in corners for step in (below, np.minimum(below + 1, size - 1))]
        weights = [each * share for each in weights for share in (1 - beyond, beyond)]
    return np.stack(corners, axis=1), np.stack(weights, axis=1)


def _sample(image: Tensor, points: Tensor, mode: str) -> Tensor:
    """``(C, n)`` values at ``(dims, n)`` points. On a CPU, ``grid_sample`` gives each batch item to one thread."""
    dims, count = points.shape
    batch = torch.get_num_threads()
    grid = torch.nn.functional.pad(points.flip(0), (0, -count % batch)).T.view(batch, *[1] * (dims - 1), -1, dims)
    values = grid_sample(image.expand(batch, *image.shape), grid, mode, "border", align_corners=False)
    return values.transpose(0, 1).flatten(1)[:, :count]
