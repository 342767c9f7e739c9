"""One case, from its files to its mask, maps and record."""

import re
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from monai_unc.core.on_scan import PredictionOnScan
from monai_unc.decision.policy import Policy
from monai_unc.errors import UncertaintyError, first_line, root_cause
from monai_unc.flagging.apply import flagged
from monai_unc.measures.features import image_features
from monai_unc.measures.summary import SCORES, ClassScores
from monai_unc.models.segmenter import Prepared, Segmenter
from monai_unc.runs.folder import hash_input
from monai_unc.runs.layout import DEFAULT_MAPS
from monai_unc.runs.names import Case, printable
from monai_unc.runs.records import CaseRecord, ClassRecord, Membership, Provenance
from monai_unc.runs.saved import Box
from monai_unc.sampling.prediction import Prediction
from monai_unc.sampling.recipe import Recipe
from monai_unc.sampling.sampler import sample
from monai_unc.scans.read import UnreadableScan, read_scan
from monai_unc.scans.scan import Geometry, Scan


@dataclass(frozen=True)
class Arrays:
    """``volumes`` holds each map and last the mask (``seg``), on the scan's grid. The rest goes into the ``.npz``."""

    geometry: Geometry
    volumes: dict[str, np.ndarray]
    box: Box
    cropped: dict[str, np.ndarray]
    features: dict[str, np.ndarray]


@dataclass(frozen=True)
class CaseResult:
    """A failed case has no arrays."""

    record: CaseRecord
    arrays: Arrays | None


@dataclass(frozen=True)
class CaseRunner:
    segmenter: Segmenter
    recipe: Recipe
    maps: Sequence[str]
    device: torch.device
    provenance: Provenance
    policy: Policy | None

    def __call__(self, case: Case, progress: Callable[[int, int], None]) -> CaseResult:
        """Whatever goes wrong stays with this case, as a record with status ``failed``."""
        start, digest = time.perf_counter(), hash_input(case)
        try:
            findings, arrays = self._measure(case, progress)
        except Exception as error:
            return self.failure(case, failure_sentence(case, error), start)
        return self._result(case, digest, findings, arrays, start)

    def failure(self, case: Case, sentence: str, start: float | None = None) -> CaseResult:
        findings = {"status": "failed", "notes": [printable(sentence)], "scores": dict.fromkeys(SCORES)}
        return self._result(case, hash_input(case), findings, None, start or time.perf_counter())

    def _result(
        self, case: Case, digest: str | None, findings: dict[str, Any], arrays: Arrays | None, start: float
    ) -> CaseResult:
        files = [printable(path) for path in case.files]
        record = CaseRecord(
            case=case.name,
            source=files[0],
            review=None if findings["status"] == "ok" else True,
            reasons=findings["notes"],
            files=files,
            input_sha256=digest,
            prompts_sha256=self.segmenter.hash_prompts(case),
            seconds=round(time.perf_counter() - start, 2),
            provenance=self.provenance,
            **findings,
        )
        if self.policy:
            record = flagged(self.policy, record, arrays.features if arrays else {})
        return CaseResult(record, arrays)

    def _measure(self, case: Case, progress: Callable[[int, int], None]) -> tuple[dict[str, Any], Arrays]:
        scan = read_scan(case.files, self.segmenter.needs)
        geometry, notes = scan.geometry, scan.notes
        prepared = self.segmenter.prepare(scan, case)
        features = _image_features(scan, prepared)
        del scan
        prediction = self._sample(prepared, progress)
        on_scan = PredictionOnScan(prepared, prediction, geometry)
        scores = prediction.scores()
        empty = not on_scan.mask.any()
        findings = {
            "status": "empty" if empty else "ok",
            "notes": ["The mask is empty, and no score can see a structure that was missed."] * empty + notes,
            "scores": scores.case,
            "classes": {
                on_scan.classes[channel].name: _class_record(on_scan, channel, each)
                for channel, each in scores.classes.items()
            },
            "samples": prediction.statistics.count,
            "probed_only": prediction.probed_only,
            "orientation": geometry.orientation,
            "voxel_ml": geometry.voxel_ml,
        }
        volumes = {name: on_scan.map(name) for name in self.maps}
        box, cropped = on_scan.cropped({name: volumes[name] for name in DEFAULT_MAPS})
        return findings, Arrays(geometry, volumes | {"seg": on_scan.mask}, box, cropped, prediction.features | features)

    def _sample(self, prepared: Prepared, progress: Callable[[int, int], None]) -> Prediction:
        """The statistics live beside the network, or on the host if a GPU cannot hold them. The draws are the same."""
        if self.device.type == "cuda":
            with suppress(torch.OutOfMemoryError):
                return sample(prepared.image.to(self.device), prepared.predictor, self.recipe, progress)
            torch.cuda.empty_cache()
        return sample(prepared.image, prepared.predictor, self.recipe, progress)


def _image_features(scan: Scan, prepared: Prepared) -> dict[str, np.ndarray]:
    """A picture that the model shrinks is also taken as it came, because shrinking averages noise away."""
    predictor, image = prepared.predictor, prepared.image.numpy()
    axes = [axis for axis in range(image.ndim - 1) if axis != predictor.slice_axis]
    features = image_features(image[: predictor.image_channels], axes)
    if scan.geometry.is_picture and abs(np.linalg.det(prepared.from_scan)) < 0.99:
        features["picture"] = image_features(scan.data[..., 0], (0, 1))["spectrum"]
    return features


def _class_record(on_scan: PredictionOnScan, channel: int, scores: ClassScores) -> ClassRecord:
    voxels = int(np.count_nonzero(on_scan.class_mask(channel)))
    voxel_ml = on_scan.geometry.voxel_ml
    return ClassRecord(
        labels=list(on_scan.classes[channel].labels),
        voxels=voxels,
        volume_ml=None if voxel_ml is None else round(voxels * voxel_ml, 6),
        membership=Membership(**scores.band._asdict()),
        expected=None,
        **scores.scores,
    )


def failure_sentence(case: Case, error: BaseException) -> str:
    """The file and the cause."""
    cause = root_cause(error)
    if isinstance(cause, UnreadableScan):
        return str(cause)
    if isinstance(cause, UncertaintyError):
        return f"{case.files[0]}: {re.sub('^The', 'the', str(cause))}"
    # On a CPU, torch reports a failed allocation as a plain RuntimeError.
    if isinstance(cause, MemoryError | torch.OutOfMemoryError) or "can't allocate memory" in str(cause):
        return f"{case.files[0]}: the scan ran out of memory."
    return f"{case.files[0]}: the model could not process this scan ({type(cause).__name__}: {first_line(cause)})."
