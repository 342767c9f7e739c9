"""Keeping dropout's effect within bounds on a network whose sites nobody has tried.

The effect is how far one draw moves the foreground probabilities, over the doubt that the model has by itself: the
sum of each probability's distance from 0 or 1. Both grow on a hard scan, so their ratio mostly describes the network.
"""

from collections.abc import Callable, Sequence

import numpy as np

from monai_unc.measures.statistics import ClassStatistics

#: The known networks lie within these bounds on ordinary scans.
WEAKEST, STRONGEST = 0.1, 0.5
_LOWEST_RATE, _HIGHEST_RATE = 1e-4, 0.5
_TRIALS = 3
#: A model that is sure of nearly every voxel still counts as doubting this share of its mask.
_LEAST_DOUBT = 0.02


def effect(classes: Sequence[ClassStatistics]) -> float | None:
    """From the statistics of one draw. None if the model finds nothing."""
    voxels = sum(int(each.predicted.sum()) for each in classes)
    change = sum(float((each.mean - each.baseline).abs().sum()) for each in classes)
    doubt = sum(float(each.baseline.minimum(1 - each.baseline).sum()) for each in classes)
    return float(change / max(doubt, _LEAST_DOUBT * voxels)) if voxels else None


def suitable_rate(rate: float, draw: Callable[[float], Sequence[ClassStatistics]]) -> float:
    """``rate`` itself if its effect is within bounds, and otherwise about the nearest rate whose effect is.

    The effect grows with the root of the rate. Aiming at the bound keeps two like scans from getting unlike rates.
    """
    for _ in range(_TRIALS if rate else 0):
        found = effect(draw(rate))
        if found is None or WEAKEST <= found <= STRONGEST:
            break
        factor = (np.clip(found, WEAKEST, STRONGEST) / max(found, 1e-6)) ** 2
        rate = float(np.clip(rate * factor, min(rate, _LOWEST_RATE), max(rate, _HIGHEST_RATE)))
        if 1 / 4 < factor < 4 or rate in (_LOWEST_RATE, _HIGHEST_RATE):  # a short step needs no second look
            break
    return rate
