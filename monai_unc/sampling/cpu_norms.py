"""Normalisations that keep a map channels-last. Each takes the arguments of torch's own, and gives None to decline.

With ``in_place`` the input may be overwritten.
"""

import math

import torch
from torch import Tensor


def is_plain(features: Tensor) -> bool:
    """One 2D or 3D map in float32 on a CPU."""
    return features.ndim in (4, 5) and len(features) == 1 and features.dtype == torch.float32 and features.is_cpu


def instance_norm(
    input: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
    *,
    in_place: bool,
) -> Tensor | None:
    if not use_input_stats or running_mean is not None:
        return None
    return group_norm(input, input.shape[1], weight, bias, eps, in_place=in_place)


def group_norm(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    in_place: bool,
) -> Tensor | None:
    """Group norm in two passes. Torch's own channels-last kernel sums raw squares, and can be off by 0.05."""
    if not is_plain(input) or input.is_contiguous():
        return None
    rows = _Rows(input, in_place)

    def group_means(parts: Tensor) -> Tensor:
        sums = parts.sum(dim=1).sum(dim=0).view(rows.width, num_groups, -1).sum(dim=(0, 2))
        return (sums * (num_groups / input.numel()))[:, None].expand(-1, input.shape[1] // num_groups).flatten()

    centred = rows.less(group_means(rows.values))
    return rows.scaled(centred, group_means(_folded_squares(centred)) + eps, weight, bias)


def batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
    *,
    in_place: bool,
) -> Tensor | None:
    if training or running_mean is None or running_var is None or not is_plain(input) or input.is_contiguous():
        return None
    rows = _Rows(input, in_place)
    return rows.scaled(rows.less(running_mean), running_var + eps, weight, bias)


def _folded_squares(rows: Tensor) -> Tensor:
    """Fewer rows with the same sums of squares. Writing all the squares out would take several times as long."""
    first, *others = rows.split(max(rows.shape[1] // 8, 2**16 // rows[:, 0].numel(), 1), dim=1)
    total = first * first
    for part in others:
        total[:, : part.shape[1]].addcmul_(part, part)
    return total


class _Rows:
    """A channels-last map as rows of whole lines of voxels, which keep the vector units busy if channels are few.

    ``values`` is ``(blocks, rows, line)``. Torch gives each thread whole blocks, so a thread keeps working on the part
    of the map that is in its own core's cache.
    """

    def __init__(self, features: Tensor, in_place: bool) -> None:
        self._in_place = in_place
        last = features.movedim(1, -1)
        self._shape, self.width = last.shape, last.shape[-2]
        self.values = last.reshape(math.gcd(math.prod(last.shape[:-2]), 32), -1, self.width * last.shape[-1])

    def along(self, per_channel: Tensor) -> Tensor:
        return per_channel.expand(self.width, -1).flatten()

    def less(self, per_channel: Tensor) -> Tensor:
        return torch.sub(self.values, self.along(per_channel), out=self.values if self._in_place else None)

    def scaled(self, centred: Tensor, variance: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
        """Finish a normalisation in place, and give the map its shape back."""
        scale = variance.rsqrt() if weight is None else variance.rsqrt() * weight
        shift = torch.zeros_like(scale) if bias is None else bias
        torch.addcmul(self.along(shift), centred, self.along(scale), out=centred)
        return centred.view(self._shape).movedim(-1, 1)
