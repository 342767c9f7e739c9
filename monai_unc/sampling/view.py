"""One drawn test-time augmentation, which can be applied to an image and undone on its prediction."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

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
        for part, points in self._points(source, spacing, None):
            result[:, part] = _sample(source, points, mode)
        return result.view(source.shape)

    def undo_at(self, prediction: Tensor, spacing: Sequence[float], index: Tensor | None, unseen: Tensor) -> Tensor:
        """`undo` as ``(C, V)`` for the flat positions ``index``, or all. Voxels out of view come from ``unseen``."""
        result = torch.empty_like(unseen)
        for part, points in self._points(prediction, spacing, index):
            seen = points.abs().amax(dim=0) <= 1
            result[:, part] = torch.where(seen, _sample(prediction, points, "bilinear"), unseen[:, part])
        return result

    def needed_for(self, image: Tensor, spacing: Sequence[float], index: Tensor | None) -> Tensor:
        """Boolean ``(*spatial)``: every voxel of this view that `undo_at` reads for ``index``."""
        shape = image.shape[1:]
        needed = torch.zeros(math.prod(shape), dtype=torch.bool, device=image.device)
        for _, points in self._points(image, spacing, index):
            corners = []
            for axis, size in enumerate(shape):
                below = ((points[axis] + 1) * (size / 2) - 0.5).floor_().long()
                corners.append([(below + step).clamp_(0, size - 1) * math.prod(shape[axis + 1 :]) for step in (0, 1)])
            for parts in itertools.product(*corners):
                needed[sum(parts)] = True
        return needed.view(shape)

    def _points(self, image: Tensor, spacing: Sequence[float], index: Tensor | None) -> Iterator[tuple[slice, Tensor]]:
        """In chunks, where voxels lie in this view: ``(dims, n)``, from -1 to 1 between the image's outer edges."""
        shape, device = image.shape[1:], image.device
        extent = np.multiply(spacing, shape)
        theta = torch.tensor(self.matrix * extent / extent[:, None], dtype=torch.float32, device=device)
        centres = [(torch.arange(size, device=device) * 2 + 1) / size - 1 for size in shape]
        rows = torch.outer(theta[:, 0], centres[0])
        with torch.autocast(device.type, enabled=False):  # half precision would move voxels
            within = theta[:, 1:] @ torch.stack(torch.meshgrid(*centres[1:], indexing="ij")).flatten(1)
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


def _sample(image: Tensor, points: Tensor, mode: str) -> Tensor:
    """``(C, n)`` values at ``(dims, n)`` points. On a CPU, ``grid_sample`` gives each batch item to one thread."""
    dims, count = points.shape
    batch = torch.get_num_threads()
    grid = torch.nn.functional.pad(points.flip(0), (0, -count % batch)).T.view(batch, *[1] * (dims - 1), -1, dims)
    values = grid_sample(image.expand(batch, *image.shape), grid, mode, "border", align_corners=False)
    return values.transpose(0, 1).flatten(1)[:, :count]
