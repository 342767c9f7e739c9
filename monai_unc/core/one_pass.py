"""A scan's mask and the evidence that comes with it for free, without any sampling."""

from dataclasses import dataclass

import numpy as np

from monai_unc.core.model import Model, scan_features
from monai_unc.measures.scores import soft_dice
from monai_unc.measures.statistics import foreground_channels, hard_masks
from monai_unc.runs.names import Case
from monai_unc.sampling.pooling import EncoderPool
from monai_unc.sampling.sampler import predicting
from monai_unc.scans.scan import Scan


@dataclass(frozen=True)
class OnePass:
    """Each is what `Model.run` gives for the same scan. ``soft_dice`` has an entry for each foreground class."""

    mask: np.ndarray
    soft_dice: list[float | None]
    features: dict[str, np.ndarray]


def one_pass(model: Model, scan: Scan, case: Case, axis_order: str | None = None) -> OnePass:
    prepared = model.prepare(scan, case, axis_order=axis_order)
    with predicting(prepared.predictor) as predictor:
        pool = EncoderPool(predictor.networks[0])
        output = predictor.baseline(prepared.image.as_tensor().float(), pool=pool)
        mask = prepared.deliver(output)
        probabilities = predictor.into_probabilities(output)
    predicted = hard_masks(probabilities, predictor.activation)
    channels = foreground_channels(len(output), predictor.activation)
    confidence = [soft_dice(probabilities[n].numpy(), predicted[n].numpy()) for n in channels]
    return OnePass(mask, confidence, pool.features() | scan_features(scan, prepared))
