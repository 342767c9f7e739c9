"""From a prediction on the device to the scores, maps and mask that a result keeps on the host."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, cast

import numpy as np

from monai_unc.core.on_scan import PredictionOnScan
from monai_unc.measures.summary import ClassScores
from monai_unc.models.segmenter import Prepared
from monai_unc.runs.records import ClassRecord, Membership
from monai_unc.runs.saved import SavedMaps
from monai_unc.sampling.prediction import Prediction
from monai_unc.scans.scan import Geometry


@dataclass(frozen=True)
class Measured:
    """
    Attributes:
        volumes: on the scan's grid, each map and last the mask (``seg``).
        scores, classes: of the case, and of each foreground class by name.
        features, samples, probed_only, rate, seconds_per_sample: as in `Prediction`.
    """

    volumes: dict[str, np.ndarray]
    saved: SavedMaps
    scores: dict[str, float | None]
    classes: dict[str, ClassRecord]
    features: dict[str, np.ndarray]
    samples: int
    probed_only: float
    rate: float
    seconds_per_sample: float


def measure(prediction: Prediction, prepared: Prepared, geometry: Geometry, maps: Sequence[str]) -> Measured:
    """Score a prediction and bring it to the scan's grid. Its statistics are freed on the way, so keep no reference."""
    scores, prediction = prediction.scores(), prediction.only_for(maps)
    on_scan = PredictionOnScan(prepared, prediction, geometry)
    del prediction
    volumes = {name: on_scan.map(name) for name in maps} | {"seg": on_scan.mask}
    saved, prediction = on_scan.saved(), on_scan.prediction
    return Measured(
        volumes=volumes,
        saved=saved,
        scores=scores.case,
        classes={on_scan.classes[n].name: _class_record(on_scan, n, found) for n, found in scores.classes.items()},
        features=prediction.features,
        samples=prediction.samples,
        probed_only=prediction.probed_only,
        rate=prediction.rate,
        seconds_per_sample=prediction.seconds_per_sample,
    )


def _class_record(on_scan: PredictionOnScan, channel: int, scores: ClassScores) -> ClassRecord:
    voxels = on_scan.class_masks.count(channel)
    voxel_ml = on_scan.geometry.voxel_ml
    return ClassRecord(
        labels=list(on_scan.classes[channel].labels),
        voxels=voxels,
        volume_ml=None if voxel_ml is None else round(voxels * voxel_ml, 6),
        membership=Membership(**scores.band._asdict()),
        **cast(dict[str, Any], scores.scores),
    )
