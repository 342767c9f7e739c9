"""A scan's mask and the evidence that comes with it for free, without any sampling."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from monai_unc.core.model import Model, scan_features
from monai_unc.measures.statistics import Activation, foreground_channels
from monai_unc.runs.names import Case
from monai_unc.sampling.pooling import EncoderPool
from monai_unc.sampling.sweep import Sweeper, predicting
from monai_unc.scans.scan import Scan


@dataclass(frozen=True)
class OnePass:
    """Each is what `Model.run` gives for the same scan. ``soft_dice`` has an entry for each foreground class."""

    mask: np.ndarray
    soft_dice: list[float | None]
    features: dict[str, np.ndarray]


def one_pass(model: Model, scan: Scan, case: Case, axis_order: str | None = None) -> OnePass:
    prepared = model.prepare(scan, case, axis_order=axis_order)
    sums: list[list[np.ndarray]] = []

    def measured(slabs: Iterator[Tensor]) -> Iterator[Tensor]:
        for slab in slabs:
            chunks = slab.split(max(2**22 // slab[:, 0].numel(), 1), dim=1)
            sums.extend(_sums(predictor.probabilities(chunk).flatten(1), predictor.activation) for chunk in chunks)
            yield slab

    with predicting(prepared.predictor) as predictor:
        pool = EncoderPool(predictor.networks[0])
        slabs = Sweeper(predictor).own_output(prepared.image.as_tensor().float(), [pool.listening])
        mask = prepared.mask_of(measured(slabs))
    mass, overlap, voxels = np.sum(sums, axis=0)
    channels = foreground_channels(len(mass), predictor.activation)
    confidence = [float(2 * overlap[n] / (mass[n] + voxels[n])) if voxels[n] else None for n in channels]
    return OnePass(mask, confidence, pool.features() | scan_features(scan, prepared))


def _sums(probabilities: Tensor, activation: Activation) -> list[np.ndarray]:
    """For each channel: the probability in all, that within the mask, and the mask's voxels."""
    values = probabilities.numpy()
    mass = values.sum(axis=1, dtype=np.float64)
    if activation == "sigmoid":
        return [mass, values.sum(axis=1, dtype=np.float64, where=values > 0.5), (values > 0.5).sum(axis=1)]
    best, winner = (each.numpy() for each in probabilities.max(dim=0))
    return [mass, np.bincount(winner, best, len(values)), np.bincount(winner, minlength=len(values))]
