"""A scan's mask and the model's own doubt about it, without any sampling."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
from torch import Tensor

from monai_unc.core.model import Model
from monai_unc.core.on_scan import PredictionOnScan
from monai_unc.runs.names import Case
from monai_unc.sampling.accumulator import Accumulator, Reading, accumulator_for
from monai_unc.sampling.prediction import Prediction
from monai_unc.sampling.sweep import Sweeper, predicting
from monai_unc.scans.scan import Scan


@dataclass(frozen=True)
class OnePass:
    """Each is what `Model.run` gives for the same scan.

    Attributes:
        error: the saved map ``one_pass``, on the whole scan.
    """

    mask: np.ndarray
    error: np.ndarray


def one_pass(model: Model, scan: Scan, case: Case, axis_order: str | None = None) -> OnePass:
    prepared = model.prepare(scan, case, axis_order=axis_order)
    shape, spacing = tuple(prepared.image.shape[1:]), prepared.predictor.grid(prepared.image).spacing
    reading, made = Reading([]), list[Accumulator]()

    def read(slabs: Iterator[Tensor]) -> Iterator[Tensor]:
        for slab in slabs:
            if not made:  # the number of channels is known only now
                made.append(accumulator_for(len(slab), shape, spacing, predictor, probing=False))
            made[0].read(reading, slab, with_mass=True)
            yield slab

    with predicting(prepared.predictor) as predictor:
        slabs = Sweeper(predictor).own_output(prepared.image.as_tensor().float())
        mask, (statistics,) = prepared.mask_of(read(slabs)), made
        statistics.set_baseline(reading)
        statistics.add(replace(reading))  # the unperturbed output is its own only sample
        prediction = Prediction(mask, statistics.classes(), predictor.activation, spacing, 0, {}, 0, 0, {})
    on_scan = PredictionOnScan(prepared, prediction, scan.geometry)
    return OnePass(on_scan.mask, on_scan.one_pass_error())
