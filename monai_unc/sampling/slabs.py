"""Outputs that arrive in slabs: pieces along their first spatial axis, so that a large one is never held whole."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor


def whole(slabs: Iterable[Tensor], rows: int, dim: int = 1) -> Tensor:
    """Slabs along ``dim`` as one tensor. A single slab is not copied."""
    result, start = torch.empty(0), 0
    for slab in slabs:
        if slab.shape[dim] == rows:
            result = slab
            continue
        if not start:
            result = slab.new_empty(*slab.shape[:dim], rows, *slab.shape[dim + 1 :])
        result.narrow(dim, start, slab.shape[dim]).copy_(slab)
        start += slab.shape[dim]
    return result


def zeros_like(output: Tensor, shape: Sequence[int]) -> Tensor:
    """``(C, *shape)``, channels-last if ``output`` is."""
    if output.stride(0) == 1:
        return output.new_zeros(*shape, len(output)).movedim(-1, 0)
    return output.new_zeros(len(output), *shape)
