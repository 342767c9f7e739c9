"""Signal and frequency dropout (Zeevi et al. 2025). Neither rescales by ``1 / (1 - rate)``."""

import math
from collections.abc import Sequence
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor, nn

from monai_unc.errors import UncertaintyError

#: Elements transformed at once on a CPU, so that a chunk and its spectrum stay in cache.
CPU_CHUNK = 2**21


def check_rate(rate: float) -> float:
    if not 0 <= rate < 1:
        raise UncertaintyError(f"rate is {rate!r}, but must be at least 0 and less than 1.")
    return rate


def draw_dropped(size: int, rate: float, rng: np.random.Generator) -> np.ndarray:
    """The sorted positions that a Bernoulli mask of ``size`` elements drops.

    The gaps between them are geometric, so this takes ``rate * size`` draws instead of ``size``.
    """
    if check_rate(rate) == 0:
        return np.empty(0, np.int64)
    parts, last = [], -1
    while last < size:
        expected = (size - last) * rate
        gaps = rng.standard_exponential(int(expected + 4 * math.sqrt(expected)) + 1)
        gaps /= -math.log1p(-rate)
        positions = np.minimum(gaps, size + 1, out=gaps).astype(np.int64)
        positions += 1
        positions[0] += last
        parts.append(np.cumsum(positions, out=positions))
        last = int(positions[-1])
    dropped = parts[0] if len(parts) == 1 else np.concatenate(parts)
    return dropped[: np.searchsorted(dropped, size)]


def signal_dropout(features: Tensor, rate: float, rng: np.random.Generator) -> Tensor:
    """Zero each element with probability ``rate``."""
    dropped = torch.from_numpy(draw_dropped(features.numel(), rate, rng)).to(features.device)
    return features.flatten().index_fill(0, dropped, 0).view(features.shape)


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

    Taking the real part averages a frequency's mask with its mirror's. So the mask is drawn over the full
    spectrum, and each dropped frequency takes 1/2 from its own gain and 1/2 from its mirror's, wherever those
    lie in the half spectrum of a real FFT. The result equals the complex version's for the same mask.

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
    size = math.prod(shape)
    maps = moved.reshape(-1, *shape)
    dropped = draw_dropped(maps.numel(), rate, rng)
    step = max(CPU_CHUNK // size, 1) if features.device.type == "cpu" else len(maps)
    result = _empty_like(maps)
    for start in range(0, len(maps), step):
        chunk = maps[start : start + step].float()
        first, end = np.searchsorted(dropped, [start * size, (start + len(chunk)) * size])
        places = _in_half_spectrum(dropped[first:end] - start * size, shape, preserve_dc=preserve_dc)
        halved = torch.from_numpy(places).to(features.device)
        spectrum = torch.fft.rfftn(chunk, dim=last).contiguous()
        flat = spectrum.view(-1)
        flat.scatter_add_(0, halved, flat.gather(0, halved) * -0.5)
        filtered = torch.fft.irfftn(spectrum, s=shape, dim=last)
        if preserve_energy:
            before, after = (torch.linalg.vector_norm(each, dim=last, keepdim=True) for each in (chunk, filtered))
            filtered = filtered * (before / after.clamp_min(1e-12))
        result[start : start + step] = filtered
    return result.view(moved.shape).movedim(last, tuple(axes))


def _empty_like(maps: Tensor) -> Tensor:
    """NumPy asks for huge pages, which makes the first write to a large array three times as fast."""
    if maps.is_cpu:
        return torch.from_numpy(np.empty(maps.nbytes, np.uint8)).view(maps.dtype).view(maps.shape)
    return maps.new_empty(maps.shape)


def _in_half_spectrum(positions: np.ndarray, shape: tuple[int, ...], *, preserve_dc: bool) -> np.ndarray:
    """For dropped ``positions`` in ``(maps, *shape)``, the places in the maps' half spectra that each lose 1/2."""
    first, second, half = _places(shape)
    row = positions // len(first)
    frequency = positions - row * len(first)
    if preserve_dc and not frequency.all():
        row, frequency = row[frequency > 0], frequency[frequency > 0]
    row *= half
    other = second.take(frequency)
    both = np.flatnonzero(other < half)
    return np.concatenate([row + first.take(frequency), row[both] + other[both]])


@lru_cache(maxsize=32)
def _places(shape: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray, int]:
    """Where each frequency and its mirror lie in the half spectrum, and that spectrum's size.

    One of the two is always there. The second points past the end, except in the planes that hold both.
    """
    half_shape = (*shape[:-1], shape[-1] // 2 + 1)
    half = math.prod(half_shape)
    own = np.full(shape, half, np.int32)
    own[..., : half_shape[-1]] = np.arange(half).reshape(half_shape)
    mirror = np.roll(np.flip(own), 1, axis=tuple(range(len(shape))))
    return np.minimum(own, mirror).ravel(), np.maximum(own, mirror).ravel(), half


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
