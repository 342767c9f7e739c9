"""Signal and frequency dropout (Zeevi et al. 2025). Neither rescales by ``1 / (1 - rate)``."""

import math
from collections.abc import Sequence
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor, nn

from monai_unc.errors import UncertaintyError
from monai_unc.sampling.device_masks import dropped_on, half_spectrum_gains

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
    if not features.is_cpu:
        return features.masked_fill(dropped_on(features.device, features.shape, check_rate(rate), rng), 0)
    dropped = torch.from_numpy(draw_dropped(features.numel(), rate, rng))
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
    maps = moved.reshape(-1, *shape)
    if maps.is_cpu:
        result = _filtered_on_host(maps, draw_dropped(maps.numel(), rate, rng), preserve_dc, preserve_energy)
    else:
        gains = half_spectrum_gains(dropped_on(maps.device, maps.shape, rate, rng), preserve_dc=preserve_dc)
        result = _restored(torch.fft.rfftn(maps.float(), dim=last) * gains, maps.float(), preserve_energy)
    return result.to(maps.dtype).view(moved.shape).movedim(last, tuple(axes))


def _filtered_on_host(maps: Tensor, dropped: np.ndarray, preserve_dc: bool, preserve_energy: bool) -> Tensor:
    """Touches only the ``dropped`` positions of the spectra, and a few maps at a time."""
    shape, size = tuple(maps.shape[1:]), maps[0].numel()
    step, result = max(CPU_CHUNK // size, 1), _empty_like(maps)
    for start in range(0, len(maps), step):
        chunk = maps[start : start + step].float()
        first, end = np.searchsorted(dropped, [start * size, (start + len(chunk)) * size])
        halved = torch.from_numpy(_in_half_spectrum(dropped[first:end] - start * size, shape, preserve_dc=preserve_dc))
        spectrum = torch.fft.rfftn(chunk, dim=tuple(range(1, maps.ndim))).contiguous()
        flat = spectrum.view(-1)
        flat.scatter_add_(0, halved, flat.gather(0, halved) * -0.5)
        result[start : start + step] = _restored(spectrum, chunk, preserve_energy)
    return result


def _restored(spectrum: Tensor, maps: Tensor, preserve_energy: bool) -> Tensor:
    """From the filtered spectrum of ``(maps, *shape)``."""
    axes = tuple(range(1, maps.ndim))
    filtered = torch.fft.irfftn(spectrum, s=maps.shape[1:], dim=axes)
    if not preserve_energy:
        return filtered
    before, after = (torch.linalg.vector_norm(each, dim=axes, keepdim=True) for each in (maps, filtered))
    return filtered * (before / after.clamp_min(1e-12))


def _empty_like(maps: Tensor) -> Tensor:
    """NumPy asks for huge pages, which makes the first write to a large array three times as fast."""
    return torch.from_numpy(np.empty(maps.nbytes, np.uint8)).view(maps.dtype).view(maps.shape)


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
