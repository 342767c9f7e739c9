"""The calibration cases of one or more finished runs, and what a policy keeps of each."""

import itertools
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from monai_unc.errors import UncertaintyError, first_few
from monai_unc.files import printable
from monai_unc.io.labels import Labels
from monai_unc.io.patients import Patients, find_patients, linked, scan_keys
from monai_unc.metrics.boxes import ClassMasks
from monai_unc.metrics.scores import SCORES
from monai_unc.quality.checks import best_matches
from monai_unc.quality.error_map import MaskOnScan
from monai_unc.quality.evidence import ErrorScale, Evidence, Reference, as_lists, mostly
from monai_unc.quality.fitting.error_learning import MOST_MASKS, fit_error_scale
from monai_unc.quality.fitting.lesions import LabelledPieces
from monai_unc.quality.limits import Limits, Outcome
from monai_unc.quality.truth import LabelTally, Truth
from monai_unc.records.migration import differences
from monai_unc.records.results import CaseRecord, RunRecord, class_names
from monai_unc.records.saved import SavedMaps, read_features, read_maps
from monai_unc.review.audit import fair_sample
from monai_unc.review.outcomes import reviewed_cases
from monai_unc.runs.folder import RunFolder
from monai_unc.runs.judging import measure_saved_mask, saved_mask
from monai_unc.runs.masks import case_of, has_lost_its_mask, read_truth


@dataclass
class SavedCase:
    """A calibration case in its run folder. ``outcomes`` and ``was_bad`` are as in `Reference`.

    Attributes:
        pieces: by class, if the case has labels.
    """

    folder: RunFolder
    record: CaseRecord
    outcomes: dict[str, Outcome] = field(default_factory=dict)
    was_bad: bool | None = None
    pieces: dict[str, LabelledPieces] = field(default_factory=dict)


def read_cohort(paths: Sequence[Path]) -> tuple[list[RunRecord], list[SavedCase], list[str]]:
    """Read finished runs, and return their records, their usable cases, and sentences on the other cases."""
    runs, cases = [], []
    for folder in map(RunFolder, paths):
        run, records = folder.finished()
        runs.append(run)
        if changes := differences(runs[0], run, "given_masks"):
            raise UncertaintyError(f"{folder.path} has another model or recipe than {paths[0]} ({changes}).")
        cases += [SavedCase(folder, record) for record in records]
    scored = [case for case in cases if case.record.status != "failed"]
    distinct: dict[int, SavedCase] = {}
    for scan, case in zip(linked(scan_keys([case.record for case in scored])), scored, strict=True):
        if distinct.setdefault(scan, case).folder is not case.folder:  # the later run's copy counts
            distinct[scan] = case
    notes = []
    if failed := len(cases) - len(scored):
        notes.append(f"{failed} failed case(s) have no scores and were left out; failed cases are always flagged.")
    if copies := len(scored) - len(distinct):
        notes.append(f"{copies} case(s) were copies of another, and count once.")
    return runs, list(distinct.values()), notes


def add_outcomes(cases: Sequence[SavedCase], labels: Labels, with_distance: Collection[str] = ()) -> list[str]:
    """Measure the labelled cases, and say how many there are. Only the classes ``with_distance`` get one."""
    named = set(labels.labelled([case_of(case.record) for case in cases]))
    labelled = [case for case in cases if case_of(case.record) in named]
    usable = [case for case in labelled if not has_lost_its_mask(case.folder, case.record)]
    if not usable:
        raise UncertaintyError(
            "The masks of all labelled cases were changed after the run, so they no longer show what the model did; "
            "run it again into another folder."
        )
    if len({labels.file(case_of(case.record)) for case in usable}) < len(usable) and labels.source.is_dir():
        raise UncertaintyError("Different scans of these runs share a name, and so a label image; rename them.")
    tally = LabelTally(labels.source)
    for case in usable:
        truth = read_truth(case.folder, case.record, labels)
        tally.add(truth, case.record.judged)
        saved = read_maps(case.folder.saved_file(case.record.case))
        for name in case.record.judged:
            case.pieces[name] = LabelledPieces.of(name, truth, saved, case.record.voxel_ml)
            sizes = truth.true.count(name), truth.predicted.count(name)
            distance = truth.surface_distances(name, case.record.spacing)[0] if name in with_distance else None
            case.outcomes[name] = Outcome.of(truth.dice(name), *sizes, distance)
    tally.refuse_copies()
    tally.refuse_misfits()
    notes = [f"{len(usable)} of the {len(cases)} cases have labels.", *labels.notes()]
    if corrected := len(labelled) - len(usable):
        notes.append(f"{corrected} more have labels, which are not used because their masks were changed.")
    return notes


def add_review(cases: Sequence[SavedCase], limits: Limits) -> list[str]:
    """Give the cases their readers' answers, wherever those are a fair sample of a run, and say which were used."""
    by_run: dict[Path, list[SavedCase]] = {}
    for case in cases:
        by_run.setdefault(case.folder.path, []).append(case)
    return [sentence for of_run in by_run.values() if (sentence := _add_review_of_run(of_run, limits))]


def _add_review_of_run(cases: Sequence[SavedCase], limits: Limits) -> str | None:
    """Cases that were read because they were flagged would make bad masks look commoner and easier to flag."""
    folder, records = cases[0].folder, [case.record for case in cases]
    answers = {case.record.case: case.model_was_bad(limits) for case in reviewed_cases(folder, records)}
    read = {name for name, answer in answers.items() if answer is not None}
    if not read:
        return None
    if (seen := folder.run_record().structures) and not set(class_names(records, judged=True)) <= set(seen):
        return f"The review of {printable(folder.path)} is not used, because it was about {first_few(seen)} alone."
    is_whole = len(read) == len(cases)
    sample = read if is_whole else {record.case for record in fair_sample(folder.run_record(), records)}
    unused = f"The review of {printable(folder.path)} is not used"
    bad = sum(map(bool, answers.values()))
    so_far = f" Its readers found {bad} of {len(read)} masks bad, which the plan below ignores." if bad else ""
    if not sample:
        return (
            f"{unused}, because cases that were read for being flagged are no fair sample; read the whole run, or an "
            f"audit from `report --audit N` as well.{so_far}"
        )
    if (unread := sorted(sample - read)) and not mostly(sum(bool(answers[name]) for name in sample), len(sample)):
        return f"{unused} until these cases of its random sample are read: {first_few(unread)}.{so_far}"
    for case in cases:
        case.was_bad = answers[case.record.case] if case.record.case in sample else None
    if is_whole:
        return f"All {len(cases)} cases of {printable(folder.path)} were read, and count as labelled."
    return (
        f"{len(sample & read)} cases of {printable(folder.path)} count as labelled: its audit, and the flagged cases "
        "that the same draw picks. The other decisions are not used."
    )


def shape_side_for(cases: Sequence[SavedCase]) -> int:
    """Choose how many cells a side the shapes get. The more masks there are, the fewer, so a policy stays small."""
    masks = sum(len(case.record.judged) for case in cases)
    if masks <= 1000:
        return 24
    return 16 if masks <= 5000 else 10


def plain_references(cases: Sequence[SavedCase], *, with_features: bool) -> list[Reference]:
    """Keep of each case what the plain rule compares: its scores, and if asked for its image's features."""
    return [
        Reference(
            input_sha256=case.record.input_sha256,
            empty=case.record.status == "empty",
            scores={name: case.record.scores.get(name) for name in SCORES},
            features=as_lists(read_features(case.folder.saved_file(case.record.case))) if with_features else {},
            present={name: bool(found.voxels) for name, found in case.record.judged.items()},
            outcomes=case.outcomes,
            was_bad=case.was_bad,
        )
        for case in cases
    ]


def references_with_evidence(cases: Sequence[SavedCase], scores: Sequence[str], shape_side: int) -> list[Reference]:
    """Measure each case by itself. `as_a_cohort` then relates them."""
    references = plain_references(cases, with_features=False)
    for case, reference in zip(cases, references, strict=True):
        folder, record = case.folder, case.record
        reference.present = {}  # the evidence tells
        masks = measure_saved_mask(folder, record, shape_side)
        reference.evidence = Evidence.of_record(record, scores, read_features(folder.saved_file(record.case)), masks)
    return references


def learn_error_scale(cases: Sequence[SavedCase], labels: Labels) -> ErrorScale | None:
    """Learn from the labelled cases how often masks are wrong where the samples are in doubt."""

    def read(case: SavedCase) -> tuple[MaskOnScan, SavedMaps, Truth]:
        folder, record = case.folder, case.record
        saved, (mask, geometry) = read_maps(folder.saved_file(record.case)), saved_mask(folder, record)
        masks = ClassMasks(mask, record.class_labels)
        on_scan = MaskOnScan(masks, geometry.upright_affine, saved.box, saved.maps["one_pass"])
        return on_scan, saved, read_truth(folder, record, labels)

    labelled = [case for case in cases if case.outcomes and case.record.status == "ok"]
    labelled.sort(key=lambda case: case.record.mask_sha256 or "")  # so that no name or order changes the scale
    return fit_error_scale(map(read, labelled[:MOST_MASKS]), cases[0].record.provenance.structures)


def patients_in(cases: Sequence[SavedCase], pattern: str | None) -> Patients:
    """Find whose scans the cases are. ``pattern`` is as ``--patients``."""
    runs = {path: RunFolder(path).run_record() for path in {case.folder.path for case in cases}}
    return find_patients([(runs[case.folder.path], case.record) for case in cases], pattern)


def one_of_each(cases: Sequence[SavedCase], patients: Patients) -> list[SavedCase]:
    """Keep one scan of each patient. Its hash picks it, so that no phase or visit is favoured."""
    by_hash = sorted(range(len(cases)), key=lambda index: cases[index].record.input_sha256 or "")
    return [cases[index] for index in sorted({patients.numbers[index]: index for index in by_hash}.values())]


def as_a_cohort(references: Sequence[Reference], patients: Sequence[int | None]) -> list[Reference]:
    """Give each case its patient, and the best overlaps of its shapes with those of the other patients."""
    evidence = [
        reference.evidence.model_copy(update={"patient": patient, "matches": {}})
        for reference, patient in zip(references, patients, strict=True)
        if reference.evidence
    ]
    for first, second in itertools.combinations(evidence, 2):
        for name, measures in first.masks.classes.items():
            if measures and (other := second.masks.classes.get(name)) and not first.has_same_patient_as(second):
                overlap = measures.shape.overlap(other.shape)
                for member in (first, second):
                    member.matches[name] = best_matches([*member.matches.get(name, []), overlap])
    return [case.model_copy(update={"evidence": member}) for case, member in zip(references, evidence, strict=True)]
