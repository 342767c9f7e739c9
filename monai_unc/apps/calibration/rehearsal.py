"""Rehearsing failure: running the model on damaged copies of the calibration scans, to learn where masks err."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from time import monotonic
from typing import Any

import numpy as np
from pydantic import BaseModel

from monai_unc.apps.calibration import damage
from monai_unc.apps.calibration.cohort import SavedCase
from monai_unc.errors import UncertaintyError
from monai_unc.files import hash_json
from monai_unc.io.case import Case, hash_input, read_case
from monai_unc.io.label_matching import TrueMask
from monai_unc.io.labels import Labels
from monai_unc.io.scan import Scan
from monai_unc.machine import is_out_of_memory, keep_freed_memory, sparing_a_busy_machine
from monai_unc.metrics.boxes import ClassMasks, whole_grid
from monai_unc.metrics.shapes import MaskMeasures, measure_mask
from monai_unc.model import Model, load
from monai_unc.quality.error_map import MaskOnScan
from monai_unc.quality.fitting import defaults
from monai_unc.quality.fitting.error_learning import beyond_a_cut, draw_examples, fit_error_model
from monai_unc.quality.policy import VOXEL_INPUTS, Evidence, Policy, Reference
from monai_unc.quality.rule import FEWEST_LABELLED
from monai_unc.quality.truth import Truth
from monai_unc.records.migration import differences
from monai_unc.records.results import Record, RunRecord
from monai_unc.records.saved import read_maps
from monai_unc.runs.judging import saved_mask
from monai_unc.runs.masks import case_of, models_mask, read_truth, scheme_of

#: The damaged copies of all scans together. Each costs what the model's own mask does.
COPIES = 315
#: The share of the copies whose mask also teaches with a part cut off.
_CUT_SHARE = 0.2
_SAVE_EVERY_SECONDS = 20
#: Steps of this size, modulo 1, spread the strengths evenly however many are taken.
_GOLDEN_RATIO = 0.618034

#: With fewer copies than kinds of damage, or with fewer patients than this, the error model would learn their quirks.
FEWEST_COPIES, _FEWEST_PATIENTS = 15, 8


@dataclass(frozen=True)
class Patient:
    """A calibration case that can be rehearsed.

    Attributes:
        number: its place among the policy's cases.
        identity: a hash of its scan, prompts and truth.
        read_truth: gives its true mask on a scan's grid, as labels or as a channel for each class.
        others: the evidence of the other calibration cases.
        axis_order: in which the run showed the scan to the model, if not as it is stored.
    """

    number: int
    identity: str
    case: Case
    classes: dict[str, list[int]]
    read_truth: Callable[[Scan], TrueMask]
    others: list[Evidence]
    axis_order: str | None = None


class DamagedScan(BaseModel):
    """One damaged copy: its kind of damage, and some of its voxels from `draw_examples`."""

    kind: str
    examples: list[str] = []


class _Journal(Record):
    """The damaged copies made so far, keyed by a hash of all that decides a copy, so a stale one is never found.

    None stands for a copy on which the model failed. No error proves that it will last, so the next rehearsal tries
    that copy again.
    """

    copies: dict[str, DamagedScan | None]
    finished: bool = False


def journal_of(policy: Path) -> Path:
    """Return the path of the rehearsal's journal, beside the policy file."""
    return policy.with_suffix(".rehearsal.json")


def is_unfinished(journal: Path) -> bool:
    """Whether this file is the journal of a rehearsal that has copies left to make."""
    stored = _Journal.load_if_whole(journal)
    return stored is not None and not stored.finished


def _rehearse(
    model: Model,
    patients: Sequence[Patient],
    shape_side: int,
    journal_path: Path | None,
    minutes: float,
    progress: Callable[[int, int], None],
) -> tuple[list[DamagedScan], bool]:
    """Run the model on damaged copies. No copy is begun after ``minutes``.

    Returns:
        The copies, and whether all are done. They are not if the time or the memory ran out.
    """
    journal = _Journal.load(journal_path) if journal_path and journal_path.exists() else _Journal(copies={})
    kinds = damage.IN_PLACE if model.segmenter.takes_prompts else damage.IN_PLACE + damage.MOVING
    model_identity = [model.provenance.model.model_dump(), shape_side, VOXEL_INPUTS]
    plan = {
        hash_json([model_identity, patient.identity, kind.__name__, strength]): (patient, kind, strength)
        for patient, kind, strength in itertools.islice(_plan(patients, kinds), COPIES)
    }
    done = {key: journal.copies[key] for key in plan if key in journal.copies}
    failed_before = [key for key, copy in done.items() if copy is None]
    todo = [*(key for key in plan if key not in done), *failed_before]
    deadline = monotonic() + 60 * minutes
    last_saved = monotonic()

    def save() -> None:
        if journal_path:
            _Journal(copies=done, finished=len(done) == len(plan)).save(journal_path)

    try:
        for number, key in enumerate(todo, len(plan) - len(todo) + 1):
            if monotonic() >= deadline:
                break
            patient, kind, strength = plan[key]
            rng = np.random.default_rng(int(hash_json([patient.identity, strength])[:16], 16))
            try:
                done[key] = _run_on_copy(model, patient, kind, strength, rng, shape_side)
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
                done.pop(key, None)
            progress(number, len(plan))
            if monotonic() > last_saved + _SAVE_EVERY_SECONDS:
                save()
                last_saved = monotonic()
    finally:
        save()
    copies = [copy for key in plan if (copy := done.get(key))]
    return copies, len(done) == len(plan)


def _plan(
    patients: Sequence[Patient], kinds: Sequence[damage.Damage]
) -> Iterator[tuple[Patient, damage.Damage, float]]:
    """Yield the patient, kind of damage and strength of each copy, without end.

    Every beginning of this order mixes patients, kinds and strengths, so the time may run out anywhere.
    """
    ordered = sorted(patients, key=lambda patient: patient.identity)
    for number in itertools.count():
        round_, place = divmod(number, len(kinds))
        strength = 0.05 + 0.95 * ((round_ * _GOLDEN_RATIO + place / len(kinds)) % 1)
        patient = ordered[(number + number // np.lcm(len(ordered), len(kinds))) % len(ordered)]
        yield patient, kinds[place], round(strength, 4)


def _run_on_copy(
    model: Model, patient: Patient, kind: damage.Damage, strength: float, rng: np.random.Generator, shape_side: int
) -> DamagedScan | None:
    """Damage a patient's scan, segment it, and draw training voxels from the mask. Return None if the model fails."""
    scan = read_case(patient.case, model.segmenter.needs)
    whole = patient.read_truth(scan)
    channels = whole.voxels.reshape(-1, *scan.geometry.shape)
    subject = kind(damage.Subject(scan.data, channels, scan.geometry, whole.ignored), strength, rng)
    geometry = subject.geometry
    try:
        mask, doubt = model.one_pass(Scan(subject.image, geometry), patient.case, patient.axis_order)
    except Exception as error:  # such as a size that the network cannot take
        if is_out_of_memory(error):
            raise
        return None  # in a run, such a scan would fail and be flagged for that
    true = TrueMask(subject.truth if whole.voxels.ndim == 4 else subject.truth[0], subject.ignored)
    truth = Truth.against(mask, true, patient.classes)

    def measured(labels: np.ndarray) -> MaskMeasures:
        return measure_mask(labels, patient.classes, geometry.upright_affine, geometry.voxel_ml, shape_side)

    on_scan = MaskOnScan(ClassMasks(mask, patient.classes), geometry.upright_affine, whole_grid(geometry.shape), doubt)
    examples = [draw_examples(on_scan, truth, measured(mask), patient.others, rng)]
    if mask.any() and rng.random() < _CUT_SHARE:
        kept = beyond_a_cut(on_scan.classes.any(), rng)
        cut = replace(on_scan, classes=ClassMasks(mask * kept, patient.classes), one_pass=doubt * kept)
        examples += [draw_examples(cut, truth, measured(mask * kept), patient.others, rng, only_with_prior=True)]
    return DamagedScan(kind=kind.__name__, examples=examples)


class NoRehearsal(UncertaintyError):
    """A rehearsal is not possible. The message completes "There is no rehearsal, because ..."."""


@dataclass(frozen=True)
class RehearsalOptions:
    """With which model and for how long a rehearsal runs, and where it reports to.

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
    policy: Policy,
    options: RehearsalOptions,
    runs: Sequence[RunRecord],
    cases: Sequence[SavedCase],
    labels: Labels | None,
) -> tuple[Policy, list[str]]:
    """Give the policy its error model, from as many damaged copies as the time allows; or raise `NoRehearsal`."""
    if options.minutes <= 0:
        raise NoRehearsal("--minutes is 0")
    if policy.given_masks:
        raise NoRehearsal("the masks came from elsewhere")
    at_hand = {number: case for number, case in enumerate(cases) if _can_be_rehearsed(case)}
    if len(at_hand) < _FEWEST_PATIENTS:
        raise NoRehearsal(
            f"it needs {_FEWEST_PATIENTS} scans, and only {len(at_hand)} with a mask are where the run read them"
        )
    labelled = {number: case for number, case in at_hand.items() if case.outcomes}
    if len(labelled) < FEWEST_LABELLED:
        labels = None
    model = _load_model(options, runs)
    patients = [
        _patient(number, case, labels, policy.cases) for number, case in (labelled if labels else at_hand).items()
    ]
    if any(
        model.segmenter.hash_prompts(patient.case) != cases[patient.number].record.prompts_sha256
        for patient in patients
    ):
        raise NoRehearsal("the boxes are not those of the run; pass them with --boxes")
    assert policy.shape_side
    keep_freed_memory()
    with sparing_a_busy_machine():
        copies, finished = _rehearse(
            model, patients, policy.shape_side, options.journal, options.minutes, options.progress
        )
    go_on = "run the same command again to go on"
    if len(copies) < FEWEST_COPIES:
        cause = "the model refused the others" if finished else f"the time or memory ran out; {go_on}"
        raise NoRehearsal(f"it has {len(copies)} of the {FEWEST_COPIES} damaged copies that it needs, and {cause}")
    notes = [f"The rehearsal ran the model on {len(copies)} damaged copies of {len(patients)} scans."]
    if not finished:
        notes.append(f"The time or memory ran out before it was complete; {go_on}.")
    undamaged = []
    if labels:
        undamaged = [_undamaged_examples(cases[patient.number], patient, policy.cases, labels) for patient in patients]
    error_model = fit_error_model([examples for copy in copies for examples in copy.examples], undamaged)
    return policy.model_copy(update={"error_model": error_model, "rehearsed_with_labels": labels is not None}), notes


def _can_be_rehearsed(case: SavedCase) -> bool:
    """Whether the case has a mask, and its scan is still where and as the run read it."""
    record = case.record
    return record.status == "ok" and bool(record.files) and hash_input(case_of(record)) == record.input_sha256


def _load_model(options: RehearsalOptions, runs: Sequence[RunRecord]) -> Model:
    """Load the run's model.

    A model that the user names must be the run's. One that has merely moved or changed costs the rehearsal.
    """
    run = next((run for run in runs if run.model_source), runs[0])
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
    reference = references[number]
    unrelated = (
        other
        for other in references
        if other is not reference and (reference.patient is None or other.patient != reference.patient)
    )
    others = [other.evidence for other in unrelated if other.evidence and not other.empty]
    read_truth = partial(_read_truth, saved, labels)
    return Patient(number, identity, case, record.class_labels, read_truth, others, record.reoriented_to)


def _undamaged_examples(case: SavedCase, patient: Patient, references: Sequence[Reference], labels: Labels) -> str:
    """Draw training voxels for the error model from an undamaged, labelled case."""
    evidence = references[patient.number].evidence
    assert evidence is not None
    saved = read_maps(case.folder.saved_file(case.record.case))
    truth = read_truth(case.folder, case.record, labels)
    mask, geometry = saved_mask(case.folder, case.record)
    on_scan = MaskOnScan(ClassMasks(mask, patient.classes), geometry.upright_affine, saved.box, saved.maps["one_pass"])
    rng = np.random.default_rng(int(patient.identity[:16], 16))
    return draw_examples(on_scan, truth, evidence.masks, patient.others, rng)


def _read_truth(saved: SavedCase, labels: Labels | None, scan: Scan) -> TrueMask:
    """Read the case's labels. Without any, the model's own mask of the undamaged scan stands in."""
    mask = models_mask(saved.folder, saved.record)[0]
    if labels is None:
        return TrueMask(mask)
    return labels.true_mask(case_of(saved.record), scan.geometry, scheme_of(saved.folder, saved.record, mask))
