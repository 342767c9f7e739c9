"""A model with its recipe and policy. One call takes one scan to its result, in memory."""

import platform
import re
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch

from monai_unc.core.devices import as_current
from monai_unc.core.inputs import ScanSource
from monai_unc.core.memory_need import check_memory
from monai_unc.core.on_scan import PredictionOnScan
from monai_unc.core.reorienting import prepared_as
from monai_unc.core.result import Result
from monai_unc.core.settings import choose_maps, choose_recipe, recipe_of_run
from monai_unc.errors import UncertaintyError, first_line, root_cause
from monai_unc.measures.class_masks import ClassMasks
from monai_unc.measures.features import image_features
from monai_unc.measures.summary import SCORES, ClassScores
from monai_unc.models.segmenter import Prepared, Segmenter, switch
from monai_unc.policy.folders import check_policy_fits
from monai_unc.policy.incomplete import series_findings
from monai_unc.policy.judge import flagged, judge
from monai_unc.policy.stored import Policy
from monai_unc.runs.layout import CALIBRATED_MAP, DEFAULT_MAPS
from monai_unc.runs.names import Case, printable
from monai_unc.runs.records import CaseRecord, ClassRecord, Membership, ModelSource, Provenance
from monai_unc.sampling.allocator import keeping_the_peak_low
from monai_unc.sampling.memory import is_out_of_memory
from monai_unc.sampling.prediction import Prediction
from monai_unc.sampling.recipe import Recipe
from monai_unc.sampling.sampler import ImageCache, sample
from monai_unc.sampling.schedule import check_recipe, check_variation
from monai_unc.scans.read import UnreadableScan
from monai_unc.scans.scan import Scan

#: The settings that `Model` takes, whatever its family.
MODEL_SETTINGS = ("policy", "maps", "cpu_kernels", "recipe", *Recipe.model_fields)

_PACKAGES = ("monai-unc", "monai", "torch", "numpy", "scipy", "nibabel", "nnunetv2", "transformers")

Progress = Callable[[int, int], None]


class Model:
    """What `load` returns. It writes and prints nothing, and may be called from several threads at once.

    Args:
        segmenter: with its weights loaded.
        policy: a file from ``calibrate``. Its recipe applies unless settings say otherwise.
        maps: more maps than ``uncertainty`` and ``error_probability``.
        cpu_kernels: allow our faster CPU kernels, which change results by rounding.
        source: how to load the model again, which a run records for ``calibrate``.
        resuming: the folder of a run whose recipe applies unless the policy or settings say otherwise.
        recipe: recipe settings by name, and under ``recipe`` a file with more.
    """

    def __init__(
        self,
        segmenter: Segmenter,
        *,
        policy: str | Path | Policy | None = None,
        maps: str | Sequence[str] | None = None,
        cpu_kernels: bool = True,
        source: ModelSource | None = None,
        resuming: Path | None = None,
        **recipe: Any,
    ) -> None:
        self.segmenter = segmenter if switch("cpu_kernels", cpu_kernels) else segmenter.without_cpu_kernels()
        self.policy = policy if policy is None or isinstance(policy, Policy) else Policy.load(Path(policy))
        earlier = self.policy.recipe if self.policy else recipe_of_run(resuming) if resuming else None
        self.recipe = choose_recipe(recipe, segmenter, earlier)
        self.maps = choose_maps(maps)
        predictor = self.segmenter.predictor
        self.device = next(predictor.networks[0].parameters(), torch.empty(0)).device
        self.provenance = Provenance(
            recipe=self.recipe.model_dump(mode="json"),
            model=segmenter.record(),
            versions=_versions(),
            device=torch.cuda.get_device_name(self.device) if self.device.type == "cuda" else self.device.type,
            cpu_kernels=predictor.uses_cpu_kernels,
            pipeline_sha256=segmenter.pipeline_sha256,
            ignore_label=segmenter.ignore_label,
        )
        check_recipe(predictor, self.recipe)
        check_variation(predictor, self.recipe)
        if self.policy:
            check_policy_fits(self.policy, self.provenance)
        self.source = source
        #: New scans are brought to this order, which all the policy's scans had.
        self.axis_order = self.policy.axis_order if self.policy and segmenter.follows_stored_order else None
        self._transforming = threading.Lock()  # MONAI's transforms keep state during a call

    def __call__(self, scan: Any, *, boxes: Any = None, name: str | None = None, series: Sequence[str] = ()) -> Result:
        """A scan that cannot be processed raises an `UncertaintyError` that names the cause.

        Args:
            scan: a path, a list of one path per channel, a nibabel or SimpleITK image, or a ``MetaTensor``. The
                path of a DICOM series is its folder.
            series: as ``--series``, if ``scan`` is the folder of a DICOM study.
            boxes: for MedSAM, a list of boxes for this scan, or a path as for ``--boxes``.
            name: of the case. By default that of its file.
        """
        source = ScanSource.of(scan, name, [series] if isinstance(series, str) else series)
        segmenter = self.segmenter if boxes is None else self.segmenter.with_boxes(boxes, source.case)
        if source.case.files:
            segmenter.check_batch([source.case])
        try:
            return self.run(source, segmenter=segmenter)
        except Exception as error:
            raise UncertaintyError(failure_sentence(source.case, error)) from error

    @keeping_the_peak_low()
    def run(self, source: ScanSource, progress: Progress | None = None, segmenter: Segmenter | None = None) -> Result:
        """The one way from a scan to its result."""
        result = self._predict(source, progress, segmenter or self.segmenter)
        mask = result.volumes["seg"]
        located = judge(self.policy, result.record, mask, result.geometry, result.saved, result.features)
        volumes = {name: result.volumes[name] for name in self.maps}
        if located.calibrated_error is not None:
            volumes[CALIBRATED_MAP] = located.calibrated_error
        return replace(result, record=located.record, volumes=volumes | {"seg": mask})

    def _predict(self, source: ScanSource, progress: Progress | None, segmenter: Segmenter) -> Result:
        """The result without the policy's verdict and the regions. The samples' statistics do not outlive this."""
        start = time.perf_counter()
        scan = source.read(segmenter.needs)
        order = self.axis_order if scan.geometry.orientation not in (None, self.axis_order) else None
        prepared = self.prepare(scan, source.case, segmenter, axis_order=order)
        geometry, notes, features = scan.geometry, scan.notes, scan_features(scan, prepared)
        extent = scan.extent
        del scan
        if source.case.series and not (segmenter.reorients or segmenter.takes_prompts or self.axis_order):
            notes = [*notes, f"DICOM has no axis order, so the model got it as dcm2niix would: {geometry.orientation}."]
        check_memory(prepared, geometry, [*self.maps, *[CALIBRATED_MAP] * bool(self.policy)])
        prediction = self.sample(prepared, self.recipe, progress)
        scores, prediction = prediction.scores(), prediction.only_for(self.maps)
        on_scan = PredictionOnScan(prepared, prediction, geometry)
        del prediction
        empty = not on_scan.mask.any()
        volumes = {name: on_scan.map(name) for name in self.maps}
        saved = on_scan.saved({name: volumes[name] for name in DEFAULT_MAPS})
        prediction = on_scan.prediction
        features = prediction.features | features
        record = self._record(
            source,
            segmenter,
            start,
            status="empty" if empty else "ok",
            notes=["The mask is empty, and no score can see a structure that was missed."] * empty + notes,
            scores=scores.case,
            classes={
                on_scan.classes[channel].name: _class_record(on_scan, channel, each)
                for channel, each in scores.classes.items()
            },
            samples=prediction.samples,
            probed_only=prediction.probed_only,
            adapted_rate=prediction.rate if prediction.rate != self.recipe.rate else None,
            orientation=geometry.orientation,
            reoriented_to=order,
            spacing=list(geometry.spacing),
            voxel_ml=geometry.voxel_ml,
        )
        if extent:
            signs = series_findings(extent, ClassMasks(on_scan.mask, record.class_labels))
            record = record.model_copy(update={"series_findings": signs})
        volumes["seg"] = on_scan.mask
        return Result(source.case, record, geometry, volumes, saved, features, self.policy, self.source, source.scan)

    def prepare(
        self, scan: Scan, case: Case, segmenter: Segmenter | None = None, *, axis_order: str | None = None
    ) -> Prepared:
        prepare = partial((segmenter or self.segmenter).prepare, case=case)
        with self._transforming, as_current(self.device):
            return prepared_as(axis_order, scan, prepare) if axis_order else prepare(scan)

    def sample(
        self, prepared: Prepared, recipe: Recipe, progress: Progress | None = None, cache: ImageCache | None = None
    ) -> Prediction:
        """The prediction's ``output`` is the delivered mask, and nothing of it stays on a GPU.

        Outputs are blended beside the network, or on the host if a GPU cannot hold them. The draws are the same.
        """
        deliver = partial(prepared.mask_of, guard=self._transforming)
        run = partial(sample, predictor=prepared.predictor, recipe=recipe, progress=progress, deliver=deliver)
        if self.device.type == "cuda":
            with suppress(torch.OutOfMemoryError), as_current(self.device):
                return run(prepared.image.to(self.device), shared=cache)
            torch.cuda.empty_cache()
            cache = None  # it holds tensors on the GPU
        with as_current(self.device):
            return run(prepared.image, shared=cache)

    def failure(self, source: ScanSource, sentence: str, start: float | None = None) -> CaseRecord:
        """The record of a case that has no result."""
        outcome: dict[str, Any] = {"status": "failed", "notes": [printable(sentence)], "scores": dict.fromkeys(SCORES)}
        record = self._record(source, self.segmenter, start or time.perf_counter(), **outcome)
        return flagged(self.policy, record, {})

    def _record(self, source: ScanSource, segmenter: Segmenter, start: float, **outcome: Any) -> CaseRecord:
        files = [printable(path) for path in source.case.files]
        return CaseRecord(
            case=source.case.name,
            source=files[0] if files else "",
            review=None,
            reasons=[],
            files=files,
            series_files=[list(map(printable, each.files)) for each in source.case.series],
            series_sha256=source.case.identity,
            input_sha256=source.sha256,
            prompts_sha256=segmenter.hash_prompts(source.case),
            seconds=round(time.perf_counter() - start, 2),
            provenance=self.provenance,
            **outcome,
        )


def _versions() -> dict[str, str]:
    installed = {name: each.version for name in _PACKAGES for each in metadata.distributions(name=name)}
    return {"python": platform.python_version(), **installed}


def scan_features(scan: Scan, prepared: Prepared) -> dict[str, np.ndarray]:
    """A picture that the model shrinks is also taken as it came, because shrinking averages noise away."""
    predictor, image = prepared.predictor, prepared.image.numpy()
    axes = [axis for axis in range(image.ndim - 1) if axis != predictor.slice_axis]
    features = image_features(image[: predictor.image_channels], axes)
    if scan.geometry.is_picture and abs(np.linalg.det(prepared.from_scan)) < 0.99:
        features["picture"] = image_features(scan.data[..., 0], (0, 1))["spectrum"]
    return features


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


def failure_sentence(case: Case, error: BaseException) -> str:
    """The file and the cause."""
    cause, subject = root_cause(error), case.files[0] if case.files else case.name
    if isinstance(cause, UnreadableScan):
        return str(cause)
    if isinstance(cause, UncertaintyError):
        return f"{subject}: {re.sub('^The', 'the', str(cause))}"
    if is_out_of_memory(cause):
        return f"{subject}: the scan ran out of memory."
    return f"{subject}: the model could not process this scan ({type(cause).__name__}: {first_line(cause)})."
