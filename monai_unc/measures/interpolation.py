"""Reading an image at the positions that an affine map gives for a box of voxels."""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding_bag, grid_sample, pad

from monai_unc.measures.boxes import Box

#: From this many channels on, a voxel's values are worked on fastest when they lie side by side in memory.
MANY_CHANNELS = 16


def affine_positions(linear: np.ndarray, offset: np.ndarray, box: Box, device: torch.device) -> Tensor:
    """Return ``linear @ index + offset`` for each voxel of the box, as float32 ``(dims, *box)``."""
    first = linear @ [side.start for side in box] + offset
    coefficients = torch.from_numpy(np.column_stack([linear, first])).float()
    *columns, positions = coefficients.to(device, non_blocking=True).view(len(box), -1, *[1] * len(box)).unbind(1)
    for axis, (column, side) in enumerate(zip(columns, box, strict=True)):
        indices = torch.arange(side.stop - side.start, device=device).view(-1, *[1] * (len(box) - axis - 1))
        positions = positions + column * indices
    return positions


def interpolate_at(image: Tensor, positions: Tensor, mode: str = "bilinear") -> Tensor:
    """Read ``(C, *spatial)`` at voxel indices ``(dims, ...)`` into ``(C, ...)``. Beyond it, its edge repeats."""
    if len(image) >= MANY_CHANNELS and mode == "bilinear":
        return _mix_corners(image, positions)
    dims, count = len(positions), positions[0].numel()
    sides = zip(positions.flatten(1), image.shape[1:], strict=True)
    grid = torch.stack([along * (2 / size) + (1 / size - 1) for along, size in sides][::-1], dim=1)
    batch = torch.get_num_threads() if image.is_cpu else 1  # a CPU gives each item of the batch to one thread
    grid = pad(grid, (0, 0, 0, -count % batch)).view(batch, *[1] * (dims - 1), -1, dims)
    values = grid_sample(image.expand(batch, *image.shape), grid, mode, "border", align_corners=False)
    return values.transpose(0, 1).flatten(1)[:, :count].unflatten(1, positions.shape[1:])


def _mix_corners(image: Tensor, positions: Tensor) -> Tensor:
    """Interpolate linearly as a weighted sum of whole voxels. ``grid_sample`` would take the channels one by one."""
    corners, weights = positions.new_zeros(1, 1, dtype=torch.long), positions.new_ones(1, 1)
    for along, size in zip(positions.flatten(1), image.shape[1:], strict=True):
        along = along.clamp(0, size - 1)
        below, beyond = along.long(), along.frac()
        corners = torch.cat([corners * size + below, corners * size + (below + 1).clamp_(max=size - 1)])
        weights = torch.cat([weights * (1 - beyond), weights * beyond])
    table = image.movedim(0, -1).reshape(-1, len(image))
    mixed = embedding_bag(corners.T.contiguous(), table, mode="sum", per_sample_weights=weights.T.contiguous())
    return mixed.T.unflatten(1, positions.shape[1:])
