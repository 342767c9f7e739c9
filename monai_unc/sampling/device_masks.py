"""Dropout masks drawn where the features are, so that a GPU neither waits for the host nor copies from it.

Each element's number is hashed with a key from the site's generator. Unlike torch's generators, that gives the same
mask on every kind of GPU, and leaves the program's own random state alone.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

_CHUNK = 2**24
#: The multipliers of the SplitMix64 generator (Steele et al. 2014), as signed numbers, and its shifts.
_STEP, *_MULTIPLIERS = (each - 2**64 for each in (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB))
_SHIFTS = 30, 27


def dropped_on(device: torch.device, shape: Sequence[int], rate: float, rng: np.random.Generator) -> Tensor:
    """A boolean mask in which each element is set with probability ``rate``."""
    key, size = int(rng.integers(2**63)), math.prod(shape)
    mask = torch.empty(size, dtype=torch.bool, device=device)
    for start in range(0, size, _CHUNK):
        bits = torch.arange(start, min(start + _CHUNK, size), device=device).mul_(_STEP).add_(key)
        for shift, multiplier in zip(_SHIFTS, _MULTIPLIERS, strict=True):
            bits.bitwise_xor_((bits >> shift).bitwise_and_(2 ** (64 - shift) - 1)).mul_(multiplier)
        mask[start : start + _CHUNK] = bits < int(rate * 2**64) - 2**63
    return mask.view(*shape)


def half_spectrum_gains(dropped: Tensor, *, preserve_dc: bool) -> Tensor:
    """From full spectra ``(maps, *shape)``. A frequency of the real FFT loses 1/2 for itself and for its mirror."""
    axes = tuple(range(1, dropped.ndim))
    half = slice(dropped.shape[-1] // 2 + 1)
    mirrored = dropped.flip(axes).roll((1,) * len(axes), axes)
    gains = 1 - (dropped[..., half].float() + mirrored[..., half]) / 2
    if preserve_dc:
        gains.flatten(1)[:, 0] = 1
    return gains
