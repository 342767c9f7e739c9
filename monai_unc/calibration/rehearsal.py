"""Rehearsing failure: running the model on damaged copies of the calibration scans, whose true masks are known."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from time import monotonic

import numpy as np
from pydantic import BaseModel

from monai_unc.calibration import damage
from monai_unc.calibration.error_learning import beyond_a_cut, draw_examples
from monai_unc.cases.label_matching import TrueMask
from monai_unc.cases.reading import read_case
from monai_unc.cases.truth import Truth
from monai_unc.core.model import Model
from monai_unc.measures.boxes import whole_grid
from monai_unc.measures.class_masks import ClassMasks
from monai_unc.measures.mask_measures import MaskMeasures, measure_mask
from monai_unc.policy.error_model import VOXEL_INPUTS
from monai_unc.policy.stored import Evidence
from monai_unc.policy.voxel_inputs import MaskOnScan
from monai_unc.runs.names import Case
from monai_unc.runs.records import Record, hash_json
from monai_unc.sampling.memory import is_out_of_memory
from monai_unc.scans.scan import Scan

#: The damaged copies of all scans together. Each costs what the model's own mask does.
COPIES = 315
#: The share of the copies whose mask also teaches with a part cut off.
_CUT_SHARE = 0.2
_SAVE_EVERY_SECONDS = 20
_GOLDEN = 0.618034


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


class Copy(BaseModel):
    """One damaged copy: its kind of damage, and some of its voxels from `draw_examples`."""

    kind: str
    examples: list[str] = []


class Journal(Record):
    """Keyed by a hash of all that decides a copy, so a stale one is never found.

    None stands for a copy on which the model failed. No error proves that it will last, so the next rehearsal tries
    that copy again.
    """

    copies: dict[str, Copy | None]
    finished: bool = False


def journal_of(policy: Path) -> Path:
    return policy.with_suffix(".rehearsal.json")


def is_unfinished(journal: Path) -> bool:
    found = Journal.load_if_whole(journal)
    return found is not None and not found.finished


def rehearse(
    model: Model,
    patients: Sequence[Patient],
    shape_side: int,
    journal_path: Path | None,
    minutes: float,
    progress: Callable[[int, int], None],
) -> tuple[list[Copy], bool]:
    """Run the model on damaged copies. No copy is begun after ``minutes``.

    Returns:
        The copies, and whether all are done. They are not if the time or the memory ran out.
    """
    journal = Journal.load(journal_path) if journal_path and journal_path.exists() else Journal(copies={})
    kinds = damage.IN_PLACE if model.segmenter.takes_prompts else damage.IN_PLACE + damage.MOVING
    model_identity = [model.provenance.model.model_dump(), shape_side, VOXEL_INPUTS]
    plan = {
        hash_json([model_identity, patient.identity, kind.__name__, strength]): (patient, kind, strength)
        for patient, kind, strength in itertools.islice(_plan(patients, kinds), COPIES)
    }
    done = {key: journal.copies[key] for key in plan if key in journal.copies}
    failed_before = [key for key, copy in done.items() if copy is None]
    todo = [*(key for key in plan if key not in done), *failed_before]
    deadline, saved = monotonic() + 60 * minutes, monotonic()

    def save() -> None:
        if journal_path:
            Journal(copies=done, finished=len(done) == len(plan)).save(journal_path)

    try:
        for number, key in enumerate(todo, len(plan) - len(todo) + 1):
            if monotonic() >= deadline:
                break
            patient, kind, strength = plan[key]
            rng = np.random.default_rng(int(hash_json([patient.identity, strength])[:16], 16))
            try:
                done[key] = _copy(model, patient, kind, strength, rng, shape_side)
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
                done.pop(key, None)
            progress(number, len(plan))
            if monotonic() > saved + _SAVE_EVERY_SECONDS:
                save()
                saved = monotonic()
    finally:
        save()
    copies = [copy for key in plan if (copy := done.get(key))]
    return copies, len(done) == len(plan)


def _plan(
    patients: Sequence[Patient], kinds: Sequence[damage.Damage]
) -> Iterator[tuple[Patient, damage.Damage, float]]:
    """In an order whose every beginning mixes patients, kinds and strengths, so that the time may run out anywhere."""
    ordered = sorted(patients, key=lambda each: each.identity)
    for number in itertools.count():
        round_, place = divmod(number, len(kinds))
        strength = 0.05 + 0.95 * ((round_ * _GOLDEN + place / len(kinds)) % 1)
        patient = ordered[(number + number // np.lcm(len(ordered), len(kinds))) % len(ordered)]
        yield patient, kinds[place], round(strength, 4)


def _copy(
    model: Model, patient: Patient, kind: damage.Damage, strength: float, rng: np.random.Generator, shape_side: int
) -> Copy | None:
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
    return Copy(kind=kind.__name__, examples=examples)
