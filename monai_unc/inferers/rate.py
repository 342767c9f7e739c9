"""Choosing a dropout rate that disturbs an unknown network neither too much nor too little.

The effect is how far one draw moves the foreground probabilities, over the doubt that the model has by itself: the
sum of each probability's distance from 0 or 1. Both grow on a hard scan, so their ratio mostly describes the network.
"""

from collections.abc import Callable, Sequence

import numpy as np

from monai_unc.metrics.statistics import ClassStatistics

#: The bounds of the effect. The known networks lie within them on ordinary scans.
WEAKEST, STRONGEST = 0.1, 0.5
_LOWEST_RATE, _HIGHEST_RATE = 1e-4, 0.5
_TRIALS = 3
#: A model that is sure of nearly every voxel still counts as doubting this share of its mask.
_LEAST_DOUBT = 0.02


def _effect(classes: Sequence[ClassStatistics]) -> float | None:
    """Return the effect of one draw, from its foreground classes' statistics. None if the model finds nothing."""
    voxels = sum(int(channel.predicted.sum()) for channel in classes)
    change = sum(float((channel.mean - channel.baseline).abs().sum()) for channel in classes)
    doubt = sum(float(channel.baseline.minimum(1 - channel.baseline).sum()) for channel in classes)
    return float(change / max(doubt, _LEAST_DOUBT * voxels)) if voxels else None


def suitable_rate(rate: float, draw: Callable[[float], Sequence[ClassStatistics]]) -> float:
    """Return ``rate`` if its effect is within bounds, and otherwise about the nearest rate whose effect is.

    The effect grows with the root of the rate. Aiming at the bound keeps two like scans from getting unlike rates.
    """
    if not rate:
        return rate
    for _ in range(_TRIALS):
        measured = _effect(draw(rate))
        if measured is None or WEAKEST <= measured <= STRONGEST:
            break
        factor = (np.clip(measured, WEAKEST, STRONGEST) / max(measured, 1e-6)) ** 2
        rate = float(np.clip(rate * factor, min(rate, _LOWEST_RATE), max(rate, _HIGHEST_RATE)))
        if 1 / 4 < factor < 4 or rate in (_LOWEST_RATE, _HIGHEST_RATE):  # a short step needs no second look
            break
    return rate
