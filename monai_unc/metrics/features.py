"""Cheap features of an image itself, for telling whether it is like the calibration images.

Intensity percentiles are not among them: beside these and the encoder's features they caught nothing more.
"""

from collections.abc import Sequence

import numpy as np
from scipy import fft
from torch import Tensor

_BANDS = 5
#: Large volumes are thinned to about this many voxels.
_ENOUGH_VOXELS = 2**21
_TINY = 1e-6


def image_features(image: Tensor, axes: Sequence[int]) -> dict[str, np.ndarray]:
    """Return the ``spectrum`` features of ``(C, *spatial)``. Their number does not depend on its size.

    Args:
        axes: the spatial axes along which to take spectra.
    """
    return {"spectrum": np.concatenate([_features_along(channel, axis) for channel in image for axis in axes])}


def _features_along(channel: Tensor, axis: int) -> np.ndarray:
    """Return the logarithms of seven features of a channel along one axis, or zeros if the axis is too short.

    They are the share of power in five bands, which noise raises and blur lowers; how jagged the spectrum is, which
    shows ghosts; and how uneven the steps between slices are, which shows repeated or lost slices.
    """
    length = channel.shape[axis]
    if length < 2 * _BANDS + 2:
        return np.zeros(_BANDS + 2)
    stride = max(round((channel.numel() / _ENOUGH_VOXELS) ** (1 / max(channel.ndim - 1, 1))), 1)
    thinning = slice(None, None, stride)
    lines = channel.movedim(axis, -1)[(thinning,) * (channel.ndim - 1)].reshape(-1, length).cpu().numpy()
    lines = lines - lines.mean(axis=1, keepdims=True)
    tapered = _power(lines * np.hanning(length).astype(np.float32))
    bands = [band.mean() for band in np.array_split(tapered, _BANDS)]
    steps = np.abs(np.diff(lines)).mean(axis=0)
    shares = bands / (tapered.mean() + _TINY)
    return np.log(np.array([*shares, _jaggedness(_power(lines)), _jaggedness(steps)]) + _TINY)


def _power(lines: np.ndarray) -> np.ndarray:
    """Return the mean power spectrum of ``(lines, length)``, without the zero frequency."""
    return (np.abs(fft.rfft(lines)) ** 2).mean(axis=0)[1:]


def _jaggedness(curve: np.ndarray) -> float:
    """Return the mean absolute second difference of the curve's logarithm."""
    return float(np.abs(np.diff(np.log(curve + _TINY * curve.mean() + 1e-30), 2)).mean())
