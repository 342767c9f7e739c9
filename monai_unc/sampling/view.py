"""One drawn test-time augmentation, which can be applied to an image and undone on its prediction."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import grid_sample

#: Voxels resampled at once: their coordinates take three times the memory of the result.
_CHUNK = 2**22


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

    def apply(self, image: Tensor, spacing: Sequence[float], mode: str = "bilinear") -> Tensor:
        """The ``(C, *spatial)`` image as this view shows it. Beyond its edge, the edge repeats."""
        for edit in self.edits:
            image = edit(image)
        return _resample(image, np.linalg.inv(self.matrix), spacing, mode, None)

    def undo(
        self, prediction: Tensor, spacing: Sequence[float], mode: str = "bilinear", unseen: Tensor | None = None
    ) -> Tensor:
        """Bring a prediction back. Voxels that were moved out of view are taken from ``unseen``, if given."""
        return _resample(prediction, self.matrix, spacing, mode, unseen)


def _resample(image: Tensor, matrix: np.ndarray, spacing: Sequence[float], mode: str, outside: Tensor | None) -> Tensor:
    """``result(x) = image(matrix @ x)``, for ``x`` in mm from the centre."""
    shape = image.shape[1:]
    dims = len(shape)
    if np.array_equal(np.abs(matrix), np.eye(dims)):
        flipped = [axis + 1 for axis in range(dims) if matrix[axis, axis] < 0]
        return image.flip(flipped) if flipped else image
    # grid_sample's coordinates run from -1 to 1 between the image's outer edges, last axis first.
    extent = np.multiply(spacing, shape)
    theta = torch.tensor((matrix * extent / extent[:, None])[::-1].copy(), dtype=torch.float32, device=image.device)
    terms = []
    for axis, size in enumerate(shape):
        centres = (torch.arange(size, device=image.device) * 2 + 1) / size - 1
        terms.append(torch.outer(centres, theta[:, axis]).view(*[1] * axis, size, *[1] * (dims - axis - 1), dims))
    within_rows = sum(terms[2:], terms[1])
    source = image[None].float()
    result = torch.empty(image.shape, dtype=torch.float32, device=image.device)
    step = max(_CHUNK // math.prod(shape[1:]), 1)
    for start in range(0, shape[0], step):
        rows = slice(start, start + step)
        points = terms[0][rows] + within_rows
        values = grid_sample(source, points[None], mode=mode, padding_mode="border", align_corners=False)[0]
        if outside is not None:
            values = torch.where(points.abs().amax(dim=-1) <= 1, values, outside[:, rows])
        result[:, rows] = values
    return result
