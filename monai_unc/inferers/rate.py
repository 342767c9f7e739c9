"""Choosing a dropout rate that disturbs an unknown network neither too much nor too little.

The effect is how far one draw moves the foreground probabilities, over the doubt that the model has by itself: the
sum of each probability's distance from 0 or 1. Both grow on a hard scan, so their ratio mostly describes the network.
"""

import math
from collections.abc import Callable

import numpy as np
import torch

from monai_unc.inferers.predictor import not_finite
from monai_unc.inferers.statistics import Probabilities
from monai_unc.metrics.statistics import foreground_channels, hard_masks

#: The bounds of the effect. The known networks lie within them on ordinary scans.
WEAKEST, STRONGEST = 0.1, 0.5
_LOWEST_RATE, _HIGHEST_RATE = 1e-4, 0.5
_TRIALS = 3
#: A model that is sure of nearly every voxel still counts as doubting this share of its mask.
_LEAST_DOUBT = 0.02


def _doubt(baseline: Probabilities) -> float:
    """Return the model's own doubt about its foreground, or 0 if it finds nothing."""
    voxels = doubt = torch.zeros((), device=baseline.rest.device)
    first = foreground_channels(len(baseline.rest), baseline.activation).start
    for box in baseline.tiles():
        if (values := baseline.crop(box)) is not None:
            voxels = voxels + hard_masks(values, baseline.activation)[first:].count_nonzero()
            doubt = doubt + values[first:].minimum(1 - values[first:]).sum()
    return max(float(doubt), _LEAST_DOUBT * float(voxels)) if voxels else 0.0


def _change(baseline: Probabilities, sample: Probabilities) -> float:
    """Return the sum of the differences in the foreground probabilities."""
    first = foreground_channels(len(baseline.rest), baseline.activation).start
    change = float(sum((sample.dense(box) - baseline.dense(box))[first:].abs_().sum() for box in baseline.tiles()))
    if not (math.isfinite(change) and sample.mass.isfinite().all()):
        raise not_finite()
    return change


def suitable_rate(rate: float, baseline: Probabilities, draw: Callable[[float], Probabilities]) -> float:
    """Return ``rate`` if its effect is within bounds, and otherwise about the nearest rate whose effect is.

    The effect grows with the root of the rate. Aiming at the bound keeps two like scans from getting unlike rates.
    """
    if not rate or not (doubt := _doubt(baseline)):
        return rate
    for _ in range(_TRIALS):
        measured = _change(baseline, draw(rate)) / doubt
        if WEAKEST <= measured <= STRONGEST:
            break
        factor = (np.clip(measured, WEAKEST, STRONGEST) / max(measured, 1e-6)) ** 2
        rate = float(np.clip(rate * factor, min(rate, _LOWEST_RATE), max(rate, _HIGHEST_RATE)))
        if 1 / 4 < factor < 4 or rate in (_LOWEST_RATE, _HIGHEST_RATE):  # a short step needs no second look
            break
    return rate
