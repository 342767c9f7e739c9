"""`load`, and the `Model` that it returns. One call takes one scan to its result, in memory."""

import math
import platform
import re
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np
import torch

from monai_unc.devices import (
    PASSED_OVER,
    as_current,
    choose_device,
    first_that_fits,
    gpu_is_full,
    gpu_too_small,
    is_out_of_memory,
)
from monai_unc.errors import UncertaintyError, first_line, root_cause
from monai_unc.files import hash_json, printable
from monai_unc.inferers.compiler import Compiler
from monai_unc.inferers.prediction import Prediction
from monai_unc.inferers.recipe import Recipe, check_recipe, check_variation, check_varied, sample_count
from monai_unc.inferers.sampler import Progress, Sampler
from monai_unc.inferers.statistics import SMALL_VOXELS
from monai_unc.inferers.trials import RandomnessCheck
from monai_unc.io.case import Case
from monai_unc.io.given_masks import GivenMasks, MaskFiles, open_masks
from monai_unc.io.identity import hash_mask, hash_scan
from monai_unc.io.read import UnreadableScan
from monai_unc.io.scan import Geometry, Scan
from monai_unc.machine import release_freed_memory
from monai_unc.metrics.boxes import ClassMasks
from monai_unc.metrics.features import image_features
from monai_unc.metrics.scores import SCORES
from monai_unc.models.families import AnyModel, OpenedModel, model_source, open_model
from monai_unc.models.inputs import ScanSource, prepared_as
from monai_unc.models.on_scan import Measured, ReadMask, measure
from monai_unc.models.recipes import choose_maps, choose_recipe
from monai_unc.models.scan_work import HowItRan, ScanWork, check_memory
from monai_unc.models.segmenter import ChannelError, Prepared, Segmenter, as_bool
from monai_unc.quality.judge import flagged, judge, series_findings
from monai_unc.quality.policy import Policy, check_policy_fits
from monai_unc.quality.structures import check_same_structures, check_structures, read_structures
from monai_unc.quality.wording import sentences
from monai_unc.records.names import CALIBRATED_MAP
from monai_unc.records.results import CaseRecord, Finding, ModelSource, Provenance, mask_origin, now
from monai_unc.result import Result

#: The settings that `Model` takes, whatever its family.
MODEL_SETTINGS = ("policy", "structures", "maps", "masks", "cpu_kernels", "compile", "recipe", *Recipe.model_fields)

_EMPTY_MASK = "The mask is empty, and no score can see a structure that was missed."
_PACKAGES = ("monai-unc", "monai", "torch", "numpy", "scipy", "nibabel", "nnunetv2", "transformers")


class Model:
    """A segmentation model with its recipe and policy, as `load` returns it. Call it on a scan to get a `Result`.

    It writes and prints nothing, and may be called from several threads at once.

    Args:
        segmenter: with its weights loaded.
        policy: a file from ``calibrate``. Its recipe applies unless settings say otherwise.
        structures: the classes that alone are judged. By default those of the policy, or all. The mask stays whole.
        maps: more maps than ``uncertainty`` and ``error_probability``.
        masks: a folder of masks from elsewhere, named as their cases, which are checked in place of the model's own.
        cpu_kernels: allow OpenVINO on a CPU, which changes results by rounding.
        compile: whether to compile the network, with OpenVINO on a CPU, and an nnU-Net with torch on a GPU. By
            default that happens once the work repays it.
        source: the name and settings that the model was loaded with, which a run records.
        resumed_recipe: that of the run which is resumed. It applies unless the policy or settings say otherwise.
        recipe: recipe settings by name, and under ``recipe`` a file with more.
    """

    def __init__(
        self,
        segmenter: Segmenter,
        *,
        policy: str | Path | Policy | None = None,
        structures: str | Sequence[str] | None = None,
        maps: str | Sequence[str] | None = None,
        masks: str | Path | None = None,
        cpu_kernels: bool = True,
        compile: bool | None = None,
        source: ModelSource | None = None,
        resumed_recipe: Mapping[str, Any] | None = None,
        **recipe: Any,
    ) -> None:
        compiles = None if compile is None else as_bool("compile", compile)
        converts = as_bool("cpu_kernels", cpu_kernels) and compiles
        self.segmenter = segmenter if converts is None else segmenter.converting(converts)
        self.policy = policy if policy is None or isinstance(policy, Policy) else Policy.load(Path(policy))
        self.recipe = choose_recipe(recipe, segmenter, self.policy.recipe if self.policy else resumed_recipe)
        self.maps = choose_maps(maps)
        self.masks = None if masks is None else MaskFiles(masks)
        predictor = self.segmenter.predictor
        self.device = predictor.device
        self._compiler = Compiler(compiles)
        #: Whether a batch should let cuDNN time its kernels, as nnU-Net does.
        self.is_tuned = compiles is not False and hasattr(predictor.windows, "patch")
        foreground = segmenter.classes[predictor.activation == "softmax" :]
        chosen = read_structures(structures, [kind.name for kind in foreground])
        if self.policy:
            check_same_structures(chosen, self.policy.structures)
        self.provenance = Provenance(
            recipe=self.recipe.model_dump(mode="json"),
            model=segmenter.record(),
            versions=_versions(),
            device=torch.cuda.get_device_name(self.device) if self.device.type == "cuda" else self.device.type,
            cpu_kernels=predictor.uses_cpu_kernels,
            ignore_label=segmenter.ignore_label,
            given_masks=masks is not None,
            structures=self.policy.structures if self.policy else chosen,
        )
        check_recipe(predictor, self.recipe)
        check_variation(predictor, self.recipe)
        if self.policy:
            check_policy_fits(self.policy, self.provenance)
        self.source = source
        #: New scans are brought to this order, which all the policy's scans had.
        self.axis_order = self.policy.axis_order if self.policy and segmenter.follows_stored_order else None
        self._randomness = RandomnessCheck()
        self._transforming = threading.Lock()  # MONAI's transforms keep state during a call

    def __call__(
        self, scan: Any, *, boxes: Any = None, mask: Any = None, name: str | None = None, series: Sequence[str] = ()
    ) -> Result:
        """Segment one scan, and return its mask with the uncertainty maps and the review flag.

        A scan that cannot be processed raises an `UncertaintyError` that names the cause.

        Args:
            scan: a path, a list of one path per channel, a nibabel or SimpleITK image, or a ``MetaTensor``. The
                path of a DICOM series is its folder.
            series: as ``--series``, if ``scan`` is the folder of a DICOM study.
            boxes: for MedSAM, a list of boxes for this scan, or a path as for ``--boxes``.
            mask: a mask from elsewhere to check in place of the model's own: a path, an image, or an array that is laid
                out as `Result.mask` is.
            name: the case's name. By default that of its file.
        """
        source = ScanSource.of(scan, name, [series] if isinstance(series, str) else series)
        if mask is not None:
            source = replace(source, mask=open_masks(mask))
        segmenter = self.segmenter if boxes is None else self.segmenter.with_boxes(boxes, source.case)
        if source.case.files:
            segmenter.check_batch([source.case])
        try:
            return self.run(source, segmenter=segmenter)
        except Exception as error:
            raise UncertaintyError(failure_sentence(source.case, error)) from error

    def run(self, source: ScanSource, progress: Progress | None = None, segmenter: Segmenter | None = None) -> Result:
        """Take one scan to its result. Only `predict` needs the device, so a batch overlaps it with the rest."""
        return self.judge(self.predict(source, partial(self.read, source), progress, segmenter))

    def read(self, source: ScanSource) -> Scan:
        return source.read(self.segmenter.needs)

    def predict(
        self,
        source: ScanSource,
        read: Callable[[], Scan],
        progress: Progress | None = None,
        segmenter: Segmenter | None = None,
    ) -> Result:
        """Return the result without the verdict and the regions. Nothing of it is on the device.

        Args:
            read: gives the scan. It is a function so that the scan's memory can be freed once it is prepared.
        """
        start = time.perf_counter()
        segmenter = segmenter or self.segmenter
        masks = source.mask or self.masks
        given_mask = masks.name(source.case) if masks else None
        scan = read()
        order = self.axis_order if scan.geometry.orientation not in (None, self.axis_order) else None
        prepared = self.prepare(scan, source.case, segmenter, axis_order=order)
        geometry, notes, extent = scan.geometry, scan.notes, scan.extent
        features, scan_sha256 = _scan_features(scan, prepared), hash_scan(scan)
        del scan
        if source.case.series and segmenter.follows_stored_order and not self.axis_order:
            notes = [*notes, f"DICOM has no axis order, so the model got it as dcm2niix would: {geometry.orientation}."]
        given = partial(masks.read, source.case) if masks else None
        measured, ran = self.measure(prepared, geometry, given, progress)
        structures = self.provenance.structures or []
        if not (segmenter.takes_prompts and measured.classes.keys() & structures):  # boxes need not ask for them all
            check_structures(structures, list(measured.classes))
        lasting = {"random_network": self.is_random(prepared), "not_checked": measured.is_given_the_models}
        findings = [Finding(kind=kind) for kind, applies in lasting.items() if applies]
        notes = [*sentences(findings), *notes, *measured.notes, *ran.notes]
        notes += PASSED_OVER if self.device.type == "cpu" else ()
        _make_room(geometry)
        is_empty = not measured.volumes["seg"].any()
        if is_empty:
            notes = ["The given mask is empty." if masks else _EMPTY_MASK, *notes]
        record = self._record(
            source,
            segmenter,
            start,
            fell_back=ran.fell_back,
            status="empty" if is_empty else "ok",
            findings=findings,
            notes=notes,
            scores=measured.scores,
            classes=measured.classes,
            samples=measured.samples,
            adapted_rate=measured.rate if measured.rate != self.recipe.rate else None,
            compiled=ran.is_compiled or measured.is_converted,
            given_mask=given_mask,
            scan_sha256=scan_sha256,
            mask_sha256=hash_mask(measured.volumes["seg"], geometry),
            orientation=geometry.orientation,
            reoriented_to=order,
            spacing=list(geometry.spacing),
            voxel_ml=geometry.voxel_ml,
        )
        if extent:
            findings = series_findings(extent, ClassMasks(measured.volumes["seg"], record.class_labels))
            record = record.model_copy(update={"series_findings": findings})
        features = measured.features | features
        return Result(
            source.case,
            record,
            geometry,
            measured.volumes,
            measured.saved,
            features,
            self.policy,
            self.source,
            source.scan,
        )

    def measure(
        self, prepared: Prepared, geometry: Geometry, given: ReadMask | None, progress: Progress | None
    ) -> tuple[Measured, HowItRan]:
        """Sample a prepared scan and bring the outcome to its grid."""
        check_memory(prepared, geometry, [*self.maps, CALIBRATED_MAP] if self.policy else self.maps)
        work = self.work_on(prepared, self.recipe)

        def sampled(sampler: Sampler) -> Prediction:
            prediction = sampler.sample(self.recipe, progress)
            check_varied(prepared.predictor, self.recipe, prediction)
            return prediction

        measured = work.run(lambda sampler: measure(sampled(sampler), prepared, geometry, self.maps, given))
        return measured, work.how_it_ran

    def judge(self, result: Result) -> Result:
        """Add the verdict, the regions and, under a policy, the calibrated error map."""
        mask = result.volumes["seg"]
        judged = judge(self.policy, result.record, mask, result.geometry, result.saved, result.features)
        _make_room(result.geometry)
        volumes = {name: result.volumes[name] for name in self.maps}
        if judged.calibrated_error is not None:
            volumes[CALIBRATED_MAP] = judged.calibrated_error
        return replace(result, record=judged.record, volumes=volumes | {"seg": mask})

    def prepare(
        self, scan: Scan, case: Case, segmenter: Segmenter | None = None, *, axis_order: str | None = None
    ) -> Prepared:
        """Apply the model's preprocessing to a scan, after bringing it to ``axis_order`` if that is given.

        The image is then kept on the host, so that a GPU which runs out of memory can be cleared of it.
        """
        segmenter, known_notes = segmenter or self.segmenter, len(scan.notes)

        def attempt(fell_back: bool) -> Prepared:
            del scan.notes[known_notes:]
            prepare = partial(segmenter.prepare_on_host if fell_back else segmenter.prepare, case=case)
            prepared = prepared_as(axis_order, scan, prepare) if axis_order else prepare(scan)
            return replace(prepared, image=prepared.image.cpu(), fell_back=fell_back)

        with self._transforming, as_current(self.device):
            return first_that_fits(partial(attempt, fell_back=False), partial(attempt, fell_back=True))

    def work_on(self, prepared: Prepared, recipe: Recipe | None, *, many_recipes: bool = False) -> ScanWork:
        """Begin a scan's work on the device, with compiled networks where that pays.

        Args:
            recipe: None if only the model's own mask is wanted.
            many_recipes: others will follow. They may put dropout anywhere, so nothing is compiled.
        """
        predictor = prepared.predictor
        if not many_recipes:
            passes = len(predictor.members()) + (sample_count(predictor, recipe) if recipe else 0)
            with as_current(self.device):
                predictor = self._compiler.choose(predictor, recipe or self.recipe, prepared.image, passes)
        return ScanWork(prepared, predictor, self._compiler, self._transforming, many_recipes=many_recipes)

    def is_random(self, prepared: Prepared) -> bool:
        """Whether the network's plain passes differ. It is tried once, unless we build the network ourselves."""
        with as_current(self.device):
            return self.segmenter.runs_users_code and self._randomness.is_random(prepared.predictor, prepared.image)

    def hash_prompts(self, case: Case) -> str | None:
        """Hash what a case's mask is made from beside its scan and the weights: its boxes, and a given mask."""
        return _hash_prompts(case, self.segmenter, self.masks)

    def mask_origin(self, source: ScanSource) -> str:
        """Return the hash of what this scan's mask is made from: the scan, its prompts and the weights."""
        return mask_origin(source.sha256, self.hash_prompts(source.case), self.provenance)

    def failure(self, source: ScanSource, sentence: str, start: float | None = None) -> CaseRecord:
        """Return the record of a case that has no result, with the sentence that says why."""
        outcome: dict[str, Any] = {"status": "failed", "notes": [printable(sentence)], "scores": dict.fromkeys(SCORES)}
        record = self._record(source, self.segmenter, start or time.perf_counter(), **outcome)
        return flagged(self.policy, record, {})

    def _record(
        self, source: ScanSource, segmenter: Segmenter, start: float, fell_back: bool = False, **outcome: Any
    ) -> CaseRecord:
        files, masks = [printable(path) for path in source.case.files], source.mask or self.masks
        device = f"cpu, with the network on {self.provenance.device}" if fell_back else self.provenance.device
        return CaseRecord(
            case=source.case.name,
            source=files[0] if files else "",
            review=None,
            reasons=[],
            files=files,
            series_files=[list(map(printable, series.files)) for series in source.case.series],
            series_sha256=source.case.identity,
            input_sha256=source.sha256,
            patient_sha256=source.case.patient,
            prompts_sha256=_hash_prompts(source.case, segmenter, masks),
            time=now(),
            seconds=round(time.perf_counter() - start, 2),
            provenance=self.provenance.model_copy(update={"given_masks": masks is not None, "device": device}),
            **outcome,
        )


def _hash_prompts(case: Case, segmenter: Segmenter, masks: GivenMasks | None) -> str | None:
    prompts = segmenter.hash_prompts(case)
    return hash_json([prompts, masks.digest(case)]) if masks else prompts


def _versions() -> dict[str, str]:
    installed = {name: package.version for name in _PACKAGES for package in metadata.distributions(name=name)}
    return {"python": platform.python_version(), **installed}


def _make_room(geometry: Geometry) -> None:
    """After a step of a large scan, hand its freed memory back, so that the next step's does not come on top of it."""
    if math.prod(geometry.shape) > SMALL_VOXELS:
        release_freed_memory()


def _scan_features(scan: Scan, prepared: Prepared) -> dict[str, np.ndarray]:
    """Compute the image features of the network's input.

    A picture that the model shrinks is also taken as it came, because shrinking averages noise away.
    """
    predictor, image = prepared.predictor, prepared.image
    axes = [axis for axis in range(image.ndim - 1) if axis != predictor.slice_axis]
    features = image_features(image[: predictor.image_channels], axes)
    if scan.geometry.is_picture and abs(np.linalg.det(prepared.from_scan)) < 0.99:
        features["picture"] = image_features(torch.tensor(scan.data[..., 0]), (0, 1))["spectrum"]
    return features


def failure_sentence(case: Case, error: BaseException) -> str:
    """Say in one sentence why a case failed, naming its file and the error's root cause."""
    cause = gpu_too_small(error) if gpu_is_full(error) else root_cause(error)
    channel = cause.channel if isinstance(cause, ChannelError) and len(case.files) > 1 else 0
    subject = case.files[channel] if case.files else case.name
    if isinstance(cause, UnreadableScan):
        return str(cause)
    if isinstance(cause, UncertaintyError):
        return f"{subject}: {re.sub('^The', 'the', str(cause))}"
    if is_out_of_memory(cause):
        return f"{subject}: the scan ran out of memory."
    return f"{subject}: the model could not process this scan ({type(cause).__name__}: {first_line(cause)})."


def load(model: AnyModel, *, device: str | torch.device | None = None, **settings: Any) -> Model:
    """Open a model once, to call it on one scan after another.

    Args:
        model: what ``monai-unc run`` takes as ``MODEL``; or a `Segmenter`; or your own network, with its
            ``preprocessing``, ``inferer`` and ``postprocessing`` among the settings.
        device: by default CUDA where there is one. A model that is in memory already stays where it is.
        settings: ``policy``, ``structures``, ``maps``, the recipe's and those of the model's family, all named as
            on the command line. None counts as not set.
    """
    return load_with_bundle(model, device=device, **settings)[0]


def load_with_bundle(
    model: AnyModel, *, device: str | torch.device | None = None, **settings: Any
) -> tuple[Model, OpenedModel]:
    """Open a model as `load` does, and also return what was opened.

    A batch needs that to heed what the config of one of our bundles says about it.
    """
    given = {name: value for name, value in settings.items() if value is not None}
    general = {name: given.pop(name) for name in (*MODEL_SETTINGS, "resumed_recipe") if name in given}
    chosen = choose_device(device)
    with as_current(chosen):
        opened = first_that_fits(partial(open_model, model, chosen, given))
    general = {**opened.settings, **general}
    return Model(opened.segmenter, source=model_source(model, given), **general), opened
