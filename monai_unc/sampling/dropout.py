"""Signal and frequency dropout (Zeevi et al. 2025). Neither rescales by ``1 / (1 - rate)``.

Masks are drawn where the features are, by hashing each element's number with a key. Unlike torch's generators, that
gives the same mask on a CPU and on every GPU, and leaves the program's own random state alone.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from monai_unc.errors import UncertaintyError

#: Elements that are transformed at once. On a CPU, a chunk and its spectrum then stay in the cache.
CPU_CHUNK, GPU_CHUNK = 2**19, 2**25
#: The two rounds of Chris Wellons's hash ``lowbias32``: a shift, and a multiplier as a signed number.
_ROUNDS = (16, 0x7FEB352D), (15, 0x846CA68B - 2**32)


def check_rate(rate: float) -> float:
    if not 0 <= rate < 1:
        raise UncertaintyError(f"rate is {rate!r}, but must be at least 0 and less than 1.")
    return rate


class _Draws:
    """A stream of independent numbers that are uniform over all of int32. It is the same however it is cut up."""

    def __init__(self, rng: np.random.Generator, device: torch.device) -> None:
        self._keys, self._device = rng.integers(-(2**31), 2**31, len(_ROUNDS)).tolist(), device
        self._taken = 0

    def take(self, shape: Sequence[int]) -> Tensor:
        bits = torch.arange(math.prod(shape), dtype=torch.int32, device=self._device).add_(self._taken % 2**31)
        self._taken += len(bits)
        for key, (shift, multiplier) in zip(self._keys, _ROUNDS, strict=True):
            bits.add_(key).bitwise_xor_((bits >> shift).bitwise_and_(2 ** (32 - shift) - 1)).mul_(multiplier)
        return bits.view(*shape)


def _quantile(share: float) -> int:
    """The value that this share of the draws lies below."""
    return min(round(share * 2**32), 2**32 - 1) - 2**31


def signal_dropout(features: Tensor, rate: float, rng: np.random.Generator) -> Tensor:
    """Zero each element with probability ``rate``."""
    draws, limit = _Draws(rng, features.device), _quantile(check_rate(rate))
    dropped = torch.empty(features.shape, dtype=torch.bool, device=features.device)
    for part in dropped.view(-1).split(_chunk_size(features)):
        torch.lt(draws.take(part.shape), limit, out=part)
    return features.masked_fill(dropped, 0)


def _chunk_size(features: Tensor) -> int:
    return CPU_CHUNK if features.is_cpu else GPU_CHUNK


def frequency_dropout(
    features: Tensor,
    rate: float,
    rng: np.random.Generator,
    *,
    axes: Sequence[int],
    preserve_dc: bool = True,
    preserve_energy: bool = False,
) -> Tensor:
    """Drop each frequency of the full spectrum over ``axes`` with probability ``rate``, and keep the real part.

    Taking the real part averages a frequency's mask with its mirror's. So a real FFT is enough, with a gain of 0, 1/2
    or 1 for each frequency of its half spectrum.

    Args:
        features: any shape and floating type; transformed in float32.
        axes: the axes to transform. Every index along the others gets its own mask.
        preserve_dc: never drop the zero frequency.
        preserve_energy: rescale each transformed map to its original sum of squares.
    """
    if check_rate(rate) == 0:
        return features
    last = tuple(range(-len(axes), 0))
    moved = features.movedim(tuple(axes), last)
    shape = tuple(moved.shape[-len(axes) :])
    maps, draws = moved.reshape(-1, *shape), _Draws(rng, features.device)
    result, step = maps.new_empty(maps.shape), max(_chunk_size(maps) // math.prod(shape), 1)
    for start in range(0, len(maps), step):
        chunk = maps[start : start + step].to(torch.float, memory_format=torch.contiguous_format)
        spectrum = torch.fft.rfftn(chunk, dim=last)
        gains = _gains(draws.take(spectrum.shape), rate, shape[-1])
        if preserve_dc:
            gains.flatten(1)[:, 0] = 1
        filtered = torch.fft.irfftn(spectrum * gains, s=shape, dim=last)
        if preserve_energy:
            before, after = (torch.linalg.vector_norm(side, dim=last, keepdim=True) for side in (chunk, filtered))
            filtered = filtered * (before / after.clamp_min(1e-12))
        result[start : start + step] = filtered
    return result.view(moved.shape).movedim(last, tuple(axes))


def _gains(draws: Tensor, rate: float, width: int) -> Tensor:
    """Turn draws on half spectra ``(maps, ..., width // 2 + 1)`` into gains: a mask averaged with its mirror's.

    Most mirrors lie in the other half, so one draw decides whether both, one or none of the two are dropped. The first
    plane, and for an even width the last, hold their own mirrors.
    """
    not_both, neither = (draws >= _quantile(share) for share in (rate**2, 1 - (1 - rate) ** 2))
    halves = not_both.view(torch.uint8) + neither.view(torch.uint8)
    planes = slice(None, None, max(width // 2, 1)) if width % 2 == 0 else slice(1)
    kept = mirrored = (draws[..., planes] >= _quantile(rate)).view(torch.uint8)
    if others := tuple(range(1, draws.ndim - 1)):
        mirrored = kept.flip(others).roll((1,) * len(others), others)
    halves[..., planes] = kept + mirrored
    return halves.float().mul_(0.5)


class SignalDropout(nn.Module):
    """`signal_dropout` as a layer with its own random generator. Active in eval mode too."""

    def __init__(self, rate: float, *, seed: int | None = None) -> None:
        super().__init__()
        self.rate = check_rate(rate)
        self.rng = np.random.default_rng(seed)

    def forward(self, features: Tensor) -> Tensor:
        return signal_dropout(features, self.rate, self.rng)


class FrequencyDropout(nn.Module):
    """`frequency_dropout` as a layer with its own random generator. Active in eval mode too.

    ``axes`` are axes of the tensor; by default all but the first two, batch and channel.
    """

    def __init__(
        self,
        rate: float,
        *,
        axes: Sequence[int] | None = None,
        preserve_dc: bool = True,
        preserve_energy: bool = False,
        seed: int | None = None,
    ) -> None:
        super().__init__()
        self.rate = check_rate(rate)
        self.axes = axes
        self.preserve_dc = preserve_dc
        self.preserve_energy = preserve_energy
        self.rng = np.random.default_rng(seed)

    def forward(self, features: Tensor) -> Tensor:
        return frequency_dropout(
            features,
            self.rate,
            self.rng,
            axes=range(2, features.ndim) if self.axes is None else self.axes,
            preserve_dc=self.preserve_dc,
            preserve_energy=self.preserve_energy,
        )
