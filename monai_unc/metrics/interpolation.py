"""Reading an image at the positions of an affine map, and so taking a map from one voxel grid to another."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding_bag, grid_sample, pad

from monai_unc.metrics.boxes import Box, tiles

#: From this many channels on, a voxel's values are worked on fastest when they lie side by side in memory.
MANY_CHANNELS = 16
#: Voxels of an oblique grid that are resampled at once. Their positions take three times the memory of the result.
_TILE_VOXELS = 2**21
_CACHED_VOXELS = 2**18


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
        below, fraction = along.long(), along.frac()
        corners = torch.cat([corners * size + below, corners * size + (below + 1).clamp_(max=size - 1)])
        weights = torch.cat([weights * (1 - fraction), weights * fraction])
    table = image.movedim(0, -1).reshape(-1, len(image))
    mixed = embedding_bag(corners.T.contiguous(), table, mode="sum", per_sample_weights=weights.T.contiguous())
    return mixed.T.unflatten(1, positions.shape[1:])


def regrid(values: Tensor, to_source: np.ndarray, shape: Sequence[int], fill: float = 0.0) -> Tensor:
    """Resample a float32 3D map linearly, once. The result is a new tensor.

    Args:
        to_source: the 4 x 4 matrix from an index of the new grid to an index of ``values``.
        shape: the new grid's shape.
        fill: the value of voxels that lie wholly outside ``values``. Those that overlap its edge take the edge's.
    """
    linear, offset = to_source[:3, :3], to_source[:3, 3]
    order = np.abs(linear).argmax(axis=0)  # the source axis that each new axis runs along
    steps = linear[order, range(3)]
    oblique = linear.copy()
    oblique[order, range(3)] = 0
    if len(set(order)) == 3 and (np.abs(oblique) @ shape).max() < 1e-3:
        return _along_axes(values.permute(order.tolist()), steps, offset[order], shape, fill)
    result = values.new_empty(tuple(shape))
    for box in tiles(shape, _TILE_VOXELS):
        positions = affine_positions(linear, offset, box, values.device)
        result[box] = interpolate_at(values[None], positions)[0]
        for along, row, size in zip(positions, linear, values.shape, strict=True):
            result[box].masked_fill_((along - (size - 1) / 2).abs() >= _reach(size, np.abs(row).sum()), fill)
    return result


def _reach(size: int, step: float) -> float:
    """Return how far from the source's centre a voxel ``step`` wide may lie and still overlap it."""
    return float(size + step) / 2 - 1e-3


def _along_axes(values: Tensor, steps: np.ndarray, starts: np.ndarray, shape: Sequence[int], fill: float) -> Tensor:
    """Resample axis by axis, for grids whose axes are parallel.

    That is the usual case. It is many times faster, and exact for a crop or flip.
    """
    box, positions = [], []
    for axis, size in enumerate(values.shape):
        along = np.round(starts[axis] + steps[axis] * np.arange(shape[axis]), 4)
        inside = np.flatnonzero(np.abs(along - (size - 1) / 2) < _reach(size, abs(steps[axis])))
        box.append(slice(inside[0], inside[-1] + 1) if len(inside) else slice(0))
        positions.append(along[inside].clip(0, size - 1))
    result = values.new_full(tuple(shape), fill)
    if not (covered := result[tuple(box)]).numel():
        return result
    # A CPU works on slabs that fit its cache. An axis is resampled fastest while it is not the last in memory.
    first, middle, last = np.argsort(values.stride(), stable=True)[::-1].tolist()
    stored = values.permute(first, middle, last).contiguous()
    rows = max(_CACHED_VOXELS * covered.shape[middle] // covered.numel(), 1) if values.is_cpu else shape[middle]
    for start in range(0, covered.shape[middle], rows):
        slab = _interpolate_along(stored, 1, positions[middle][start : start + rows])
        slab = _interpolate_along(slab, 0, positions[first])
        slab = _interpolate_along(slab.flatten(0, 1).T.contiguous().unflatten(1, slab.shape[:2]), 0, positions[last])
        covered.permute(last, first, middle)[..., start : start + rows] = slab
    return result


def _interpolate_along(values: Tensor, axis: int, positions: np.ndarray) -> Tensor:
    whole, fractions = np.divmod(positions, 1)
    below = torch.from_numpy(whole).to(values.device, torch.long)
    result = values.index_select(axis, below)
    if not fractions.any():
        return result
    weights = torch.from_numpy(fractions).to(values).view([-1 if other == axis else 1 for other in range(3)])
    return result.lerp_(values.index_select(axis, (below + 1).clamp_(max=values.shape[axis] - 1)), weights)
