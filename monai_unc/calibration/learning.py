"""From the calibration cases to an error model: finding the run's model and scans, and rehearsing."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from monai_unc.batch.busy import sparing_a_busy_machine
from monai_unc.calibration import defaults
from monai_unc.calibration.cohort import SavedCase
from monai_unc.calibration.error_learning import draw_examples, fit_error_model
from monai_unc.calibration.rehearsal import Patient, rehearse
from monai_unc.cases.label_matching import TrueMask
from monai_unc.cases.labels import Labels
from monai_unc.cases.truth import Truth, case_of, scheme_of
from monai_unc.core.loading import load
from monai_unc.core.model import Model
from monai_unc.errors import UncertaintyError
from monai_unc.measures.class_masks import ClassMasks
from monai_unc.policy.saved_masks import models_mask, saved_mask
from monai_unc.policy.stored import Policy, Reference
from monai_unc.policy.verdict import FEWEST_LABELLED
from monai_unc.policy.voxel_inputs import MaskOnScan
from monai_unc.runs.comparison import differences
from monai_unc.runs.folder import hash_input
from monai_unc.runs.records import RunRecord, hash_json
from monai_unc.runs.saved import read_maps
from monai_unc.sampling.allocator import keep_freed_memory
from monai_unc.scans.scan import Scan

#: With fewer copies than kinds of damage, or with fewer patients than this, the error model would learn their quirks.
FEWEST_COPIES, FEWEST_PATIENTS = 15, 8


class NoRehearsal(UncertaintyError):
    """The message completes "There is no rehearsal, because ..."."""


@dataclass(frozen=True)
class Rehearsal:
    """
    Attributes:
        model, settings: as for `load`, where they are no longer what the run recorded.
        minutes: no copy is begun after this long.
        journal: keeps the finished copies, so that a later rehearsal goes on from there.
    """

    model: str | None = None
    settings: Mapping[str, Any] = field(default_factory=dict)
    minutes: float = defaults.MINUTES
    journal: Path | None = None
    progress: Callable[[int, int], None] = lambda done, total: None


def learn_where_masks_err(
    policy: Policy, options: Rehearsal, runs: Sequence[RunRecord], cases: Sequence[SavedCase], labels: Labels | None
) -> tuple[Policy, list[str]]:
    """Give the policy its error model, from as many damaged copies as the time allows; or raise `NoRehearsal`."""
    if options.minutes <= 0:
        raise NoRehearsal("--minutes is 0")
    at_hand = {number: case for number, case in enumerate(cases) if _can_be_rehearsed(case)}
    if len(at_hand) < FEWEST_PATIENTS:
        raise NoRehearsal(
            f"it needs {FEWEST_PATIENTS} scans, and only {len(at_hand)} with a mask are where the run read them"
        )
    labelled = {number: case for number, case in at_hand.items() if case.outcomes}
    if len(labelled) < FEWEST_LABELLED:
        labels = None
    model = _load(options, runs)
    patients = [
        _patient(number, case, labels, policy.cases) for number, case in (labelled if labels else at_hand).items()
    ]
    if any(model.segmenter.hash_prompts(each.case) != cases[each.number].record.prompts_sha256 for each in patients):
        raise NoRehearsal("the boxes are not those of the run; pass them with --boxes")
    assert policy.shape_side
    keep_freed_memory()
    with sparing_a_busy_machine():
        copies, finished = rehearse(
            model, patients, policy.shape_side, options.journal, options.minutes, options.progress
        )
    go_on = "run the same command again to go on"
    if len(copies) < FEWEST_COPIES:
        cause = "the model refused the others" if finished else f"the time or memory ran out; {go_on}"
        raise NoRehearsal(f"it has {len(copies)} of the {FEWEST_COPIES} damaged copies that it needs, and {cause}")
    notes = [f"The rehearsal ran the model on {len(copies)} damaged copies of {len(patients)} scans."]
    if not finished:
        notes.append(f"The time or memory ran out before it was complete; {go_on}.")
    undamaged = [_examples(cases[patient.number], patient, policy.cases, labels) for patient in patients if labels]
    error_model = fit_error_model([examples for copy in copies for examples in copy.examples], undamaged)
    return policy.model_copy(update={"error_model": error_model, "rehearsed_with_labels": labels is not None}), notes


def _can_be_rehearsed(case: SavedCase) -> bool:
    record = case.record
    return record.status == "ok" and bool(record.files) and hash_input(case_of(record)) == record.input_sha256


def _load(options: Rehearsal, runs: Sequence[RunRecord]) -> Model:
    """A model that the user names must be the run's. One that has merely moved or changed costs the rehearsal."""
    run = next((each for each in runs if each.model_source), runs[0])
    source = run.model_source
    if options.model is None and source is None:
        raise NoRehearsal("the run does not say where its model is; pass --model, with the run's options for it")
    try:
        name, settings = (source.model, dict(source.settings)) if source else ("", {})
        if options.model and "model_dir" in settings and Path(options.model).exists():
            settings["model_dir"] = options.model  # the run named one of our bundles, and this is its model
        else:
            name = options.model or name
        model = load(name, **{**settings, **options.settings}, **run.recipe)
        if changes := differences(run, model.provenance):
            raise UncertaintyError(f"The model is not the one of the run ({changes}).")
    except UncertaintyError as error:
        if options.model:
            raise
        raise NoRehearsal(f"the run's model cannot be used ({str(error).rstrip('.')}); pass --model") from None
    return model


def _patient(number: int, saved: SavedCase, labels: Labels | None, references: Sequence[Reference]) -> Patient:
    record, case = saved.record, case_of(saved.record)
    truth = labels.digest(case) if labels else None
    identity = hash_json([record.input_sha256, record.prompts_sha256, truth])
    own = references[number]
    unrelated = (
        other for other in references if other is not own and (own.patient is None or other.patient != own.patient)
    )
    others = [other.evidence for other in unrelated if other.evidence and not other.empty]
    read_truth = partial(_truth, saved, labels)
    return Patient(number, identity, case, record.class_labels, read_truth, others, record.reoriented_to)


def _examples(case: SavedCase, patient: Patient, references: Sequence[Reference], labels: Labels | None) -> str:
    """Of a labelled case as it is."""
    evidence, saved = references[patient.number].evidence, read_maps(case.folder.saved_file(case.record.case))
    assert labels is not None and evidence is not None
    truth, (mask, geometry) = Truth.read(case.folder, case.record, labels), saved_mask(case.folder, case.record)
    on_scan = MaskOnScan(ClassMasks(mask, patient.classes), geometry.upright_affine, saved.box, saved.maps["one_pass"])
    rng = np.random.default_rng(int(patient.identity[:16], 16))
    return draw_examples(on_scan, truth, evidence.masks, patient.others, rng)


def _truth(saved: SavedCase, labels: Labels | None, scan: Scan) -> TrueMask:
    """Read the case's labels. Without any, the model's own mask of the undamaged scan stands in."""
    mask = models_mask(saved.folder, saved.record)[0]
    if labels is None:
        return TrueMask(mask)
    return labels.true_mask(case_of(saved.record), scan.geometry, scheme_of(saved.folder, saved.record, mask))
