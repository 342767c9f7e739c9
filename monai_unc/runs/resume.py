"""Beginning a run in a folder that may hold an earlier one.

This module matches scans to their earlier results, decides what is refused, kept and left to do, and counts the crashes
of the process during each case.
"""

import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from monai_unc.errors import UncertaintyError
from monai_unc.files import WriteError, printable
from monai_unc.io import formats, nifti
from monai_unc.io.case import Case, hash_input
from monai_unc.io.naming import with_digest
from monai_unc.io.read import read_image
from monai_unc.quality.structures import check_narrower
from monai_unc.records.migration import differences
from monai_unc.records.names import (
    CALIBRATED_MAP,
    EVALUATION_FILE,
    POLICY_FILE,
    REPORT_FILE,
    RUN_FILE,
    TABLE_FILE,
)
from monai_unc.records.results import CaseRecord, LeftOut, RunRecord, mask_origin
from monai_unc.records.saved import is_whole_saved
from monai_unc.runs.folder import RunFolder, is_whole_volume
from monai_unc.runs.ledger import Owner, in_the_way
from monai_unc.runs.table import with_columns
from monai_unc.runs.withdrawal import Withdrawal, exiting_on_request, make_room, restore_correction

#: One crash may be a power cut or a time limit. After this many on the same case, the case is taken for the cause.
MOST_ATTEMPTS = 2
#: The fields of a run's record that belong to its review, and so outlast even ``--overwrite``.
_OF_THE_REVIEW = {"audit_limit", "lots", "earlier_masks"}


def under_known_names(
    cases: Sequence[Case],
    records: Mapping[str, CaseRecord],
    *,
    keeps_others: bool = False,
    hash_of: Callable[[Case], str | None] = hash_input,
) -> list[Case]:
    """Give each case the name under which ``records`` know its scan, or else one that is free.

    Args:
        keeps_others: a new scan that has the name or the path of another's result gets a name of its own. Another DICOM
            series always does.
        hash_of: stands in for `hash_input`, so that a caller can remember the hashes.
    """
    by_files, by_series, moved = defaultdict(list), defaultdict(list), defaultdict(list)
    for name, record in records.items():
        by_files[record.series_sha256, *record.files].append(name)
        by_series[record.series_sha256].append(name)
        if record.input_sha256 and not os.path.lexists(record.source):
            moved[Path(record.source).name].append(name)

    def at_its_path(case: Case) -> list[str]:
        names = by_files.get((case.identity, *map(printable, case.files)), [])
        if case.identity or not names or (len(names) == 1 and not keeps_others):
            return names
        digest = hash_of(case)  # several scans have had this path, one after another
        same = [name for name in names if records[name].input_sha256 == digest]
        failed = [name for name in names if records[name].status == "failed"]
        return same or failed or ([] if keeps_others else names)

    def of_its_series(case: Case) -> list[str]:
        return by_series.get(case.identity, []) if case.identity else []

    def after_a_move(case: Case) -> list[str]:
        names = moved.get(printable(case.files[0].name), [])
        digest = hash_of(case) if names else None
        return [name for name in names if records[name].input_sha256 == digest]

    name_of = {case: case.name for case in cases if case.named_by_user}
    taken = set(name_of.values())
    for find_names in (at_its_path, of_its_series, after_a_move):
        for case in cases:
            if case not in name_of and (free := [name for name in find_names(case) if name not in taken]):
                name_of[case] = case.name if case.name in free else free[0]
                taken.add(name_of[case])
    in_use = {name.casefold() for name in taken}
    on_record = {name.casefold() for name in records}

    def with_free_name(case: Case) -> Case:
        name = case.name.casefold()
        is_taken = name in in_use or (name in on_record and (keeps_others or case.series))
        return with_digest(case, on_record) if is_taken else case

    return [replace(case, name=name_of[case]) if case in name_of else with_free_name(case) for case in cases]


@dataclass
class ResumePlan:
    """What is left to do in a run folder, and what became of its earlier results.

    Attributes:
        cases: the whole batch, under the names that the folder knows them by.
        todo: the cases to run now.
        crashed_once: those during which the process died. They run last, when the others' results are safe.
            Several are under way at once, and the likeliest cause comes at the very end.
        crashed_twice: those during which it died again. They fail without another attempt.
        corrected: the masks that someone has changed, and which stay.
        withdrawals: the earlier results that had to make way.
    """

    cases: list[Case]
    todo: list[Case] = field(default_factory=list)
    crashed_once: list[Case] = field(default_factory=list)
    crashed_twice: list[Case] = field(default_factory=list)
    corrected: list[Path] = field(default_factory=list)
    withdrawals: list[Withdrawal] = field(default_factory=list)


@contextmanager
def attempt(folder: RunFolder, case: str, origin: str) -> Iterator[None]:
    """Mark a case as attempted in its ledger while the block runs, so that only a crash leaves the mark there.

    A request to end, as from a scheduler, says nothing about the case, and so leaves no mark.
    """
    with exiting_on_request():
        try:
            folder.ledger(case).update(
                attempted=origin, attempts=crash_count(folder, case, origin) + 1, reached_network=False
            )
            yield
        finally:
            ledger = folder.ledger(case)
            with suppress(WriteError):  # on a full disk, that is the error to show
                ledger.update(attempted=None, attempts=0, reached_network=False)
            ledger.close_if_empty()


def crash_count(folder: RunFolder, case: str, origin: str | None) -> int:
    """Count how often the process has died during this case, with the same scan, prompts and weights."""
    entries = folder.ledger(case).entries
    return entries.attempts if entries.attempted == origin else 0


def begin(
    folder: RunFolder,
    run: RunRecord,
    cases: Sequence[Case],
    hash_prompts: Callable[[Case], str | None],
    *,
    resume: bool = False,
    overwrite: bool = False,
    retry: bool = False,
    watching: bool = False,
    columns: Sequence[str] | None = None,
) -> tuple[RunRecord, ResumePlan]:
    """Claim the locked folder for a run. Every refusal comes before the first change.

    Args:
        watching: the command may be started again at any time, when the scans of its results are long gone. So
            ``overwrite`` resumes a run of the same model and recipe, and only sets another's results aside.
        columns: the headings of the columns to carry from the list of cases.

    Returns:
        The run's record as it was saved, and the plan.
    """
    loaded = {name: folder.stored_record(name) for name in folder.case_names()}
    records = {name: record for name, record in loaded.items() if record}
    earlier = earlier_run(folder)
    if watching and overwrite:
        resume = _why_not_the_same_run(folder, earlier, list(records.values()), run) is None
    if resume:
        if refusal := _why_not_the_same_run(folder, earlier, list(records.values()), run):
            raise UncertaintyError(refusal)
        for before in [earlier] if earlier else [record.provenance for record in records.values()]:
            check_narrower(run.structures, before.structures)
        plan = ResumePlan(under_known_names(cases, records))
        if earlier:
            kept = {
                "left_out": _still_left_out(earlier, run, plan.cases),
                "time": earlier.time,
                "id": earlier.id,
                "columns": earlier.columns,
                "carried_columns": earlier.carried_columns,
                "exports": sorted({*run.exports, *earlier.exports}),
            }
            run = run.model_copy(update=kept)
        open_cases = [
            case
            for case in plan.cases
            if not is_complete(folder, case, records.get(case.name), hash_prompts(case), run.maps)
        ]
        outdated = {name for name in loaded if name not in records} | {case.name for case in open_cases}
    elif not overwrite and any(record is None or record.status != "failed" for record in loaded.values()):
        raise UncertaintyError(
            f"{folder.path} already holds results; pass --resume to add to them, --overwrite to replace them, "
            "or choose another folder."
        )
    else:
        plan, open_cases = ResumePlan(list(cases)), list(cases)
        run = run.model_copy(update={"id": earlier and earlier.identity})
        outdated = {name for name in folder.subfolders() if folder.written_names(name)}
    refuse_users_files(folder, run, open_cases)
    folder.decisions()  # a damaged log is refused now, not when the table is written
    run = with_columns(run, plan.cases, columns)
    if earlier:
        redone = (record for name, record in records.items() if name in outdated)
        run = run.model_copy(update=earlier.remembering(redone).model_dump(include=_OF_THE_REVIEW))

    open_by_name = {case.name: case for case in open_cases}

    def origin_of(name: str) -> str | None:
        case = open_by_name.get(name)
        return mask_origin(hash_input(case), hash_prompts(case), run) if case else None

    def clear_outdated() -> None:
        for name in sorted(outdated):
            if not (resume or watching):
                if folder.last_good_correction(name):
                    restore_correction(
                        folder, name, is_same_scan=folder.ledger(name).entries.mask_of == origin_of(name)
                    )
                folder.clear(name)
            elif folder.written_names(name) and (withdrawal := make_room(folder, name, origin_of(name))):
                plan.withdrawals.append(withdrawal)

    folder.remove_summaries()
    if not resume:  # an earlier model's results must be gone before the record names this one
        clear_outdated()
        folder.remove(EVALUATION_FILE)
    folder.save_run(run)
    if not run.policy_sha256:
        folder.remove(POLICY_FILE)
    if resume:
        clear_outdated()
        for case in plan.cases:  # a list may have got its column of patients since
            if case.patient and case.name not in outdated and records[case.name].patient_sha256 != case.patient:
                changed = records[case.name].model_copy(update={"patient_sha256": case.patient})
                folder.save(folder.record_file(case.name), changed)
    for case in open_cases:
        was_attempted = folder.ledger(case.name).entries.attempts > 0  # only then is the scan worth hashing
        crashes = crash_count(folder, case.name, origin_of(case.name)) if was_attempted else 0
        if crashes >= MOST_ATTEMPTS and not (retry or overwrite):
            plan.crashed_twice.append(case)
        elif crashes:
            plan.crashed_once.append(case)
        else:
            plan.todo.append(case)
    plan.crashed_once.sort(key=lambda case: folder.ledger(case.name).entries.reached_network)
    plan.corrected = [mask for name in folder.subfolders() for mask in folder.corrected_masks(name)]
    return run, plan


def earlier_run(folder: RunFolder) -> RunRecord | None:
    return RunRecord.load_if_whole(folder.path / RUN_FILE) if folder.holds_a_run() else None


def still_the_run(folder: RunFolder, run: RunRecord) -> RunRecord | None:
    """Return the folder's run record, if it has one. Refuse one of another model, recipe or policy than ``run``."""
    earlier = folder.run_record() if folder.holds_a_run() else None
    if earlier and earlier.policy_sha256 != run.policy_sha256:
        raise UncertaintyError(
            f"The cases in {folder.path} were not flagged by the same policy; choose another folder."
        )
    if earlier and earlier.structures != run.structures:
        raise UncertaintyError(f"The cases in {folder.path} were judged for other structures; choose another folder.")
    if refusal := _why_not_the_same_run(folder, earlier, [], run):
        raise UncertaintyError(refusal)
    return earlier


def admit(folder: RunFolder, run: RunRecord, case: Case, record: CaseRecord) -> tuple[RunRecord, Withdrawal | None]:
    """Make room in the locked folder for one more case, without reading the others.

    Returns:
        The run's new record, and what was set aside of an earlier result of the case.
    """
    earlier = still_the_run(folder, run)
    stored = folder.stored_record(case.name)
    is_same_file = stored and stored.files and stored.files == record.files
    if stored and stored.status != "failed" and stored.input_sha256 != record.input_sha256 and not is_same_file:
        raise UncertaintyError(f"{folder.path} holds case {case.name} from another scan; give this one another name.")
    refuse_users_files(folder, run, [case])
    folder.remove_summaries()
    before = earlier or run
    totals = {
        "seconds": round((before.seconds or 0) + record.seconds, 2),
        "cases": before.cases | {case.name: record.status},
        "exports": sorted({*before.exports, *run.exports}),
    }
    run = before.remembering([stored] if stored else []).model_copy(update=totals)
    folder.save_run(run)
    return run, make_room(folder, case.name, record.mask_origin)


def mask_in_the_way(folder: RunFolder, record: CaseRecord, voxels: np.ndarray) -> str | None:
    """Return a sentence if a corrected mask keeps a case's new result out, or else None.

    A corrected mask stays beside new maps only if it was made from the same mask, or from the same scan and weights.
    One that has no recorded hash and equals the new mask, ``voxels``, is no correction and is set aside.
    """
    for path in folder.corrected_masks(record.case):
        ledger = folder.ledger(record.case)
        if not ledger.entries.files[path.name] and _holds(path, voxels):
            ledger.set_aside(path)  # it only had no hash on record
        elif ledger.entries.mask_of != record.mask_origin and ledger.entries.mask_id != record.mask_id:
            return f"{path} holds someone's changes to the mask of another scan or model; move it away and run again."
    return None


def _holds(path: Path, mask: np.ndarray) -> bool:
    """Tell whether the image file holds exactly this mask."""
    try:
        voxels = read_image(path).data
    except UncertaintyError:
        return False
    return np.array_equal(voxels, mask if mask.ndim == 4 else mask[None])


def _why_not_the_same_run(
    folder: RunFolder, earlier: RunRecord | None, records: list[CaseRecord], run: RunRecord
) -> str | None:
    """Say why the folder's run cannot be resumed. Where ``run.json`` is damaged, the cases' records stand for it."""
    flagged = earlier.policy_sha256 if earlier else any(record.policy_sha256 for record in records)
    if flagged and not run.policy_sha256:
        return f"The cases in {folder.path} were flagged by a policy; pass --policy to resume."
    changes = [differences(earlier, run, "maps", "given_masks")] if earlier else []
    changes += [differences(record.provenance, run, "given_masks") for record in records]
    if change := next(filter(None, changes), None):
        return f"{folder.path} holds the results of another model or recipe ({change}); choose another folder."
    return None


def _still_left_out(earlier: RunRecord, run: RunRecord, cases: Sequence[Case]) -> list[LeftOut]:
    """List the files that this run leaves out, after those of the earlier run that are still left out.

    A resumed run may search another place, so files that an earlier search left out stay on the list while they exist.
    """
    seen = {entry.source for entry in run.left_out} | {printable(path) for case in cases for path in case.all_files}
    kept = [entry for entry in earlier.left_out if entry.source not in seen and os.path.lexists(entry.source)]
    return [*kept, *run.left_out]


def is_complete(folder: RunFolder, case: Case, record: CaseRecord | None, prompts: str | None, maps: list[str]) -> bool:
    """Tell whether the folder holds a whole result for the case's present scan and prompts.

    It refuses a scan that cannot be read, and a case whose name belongs to the result of another scan. ``prompts`` is
    the hash of the prompts.
    """
    if record is None or record.status == "failed":
        return False
    digest = hash_input(case)
    if digest is None:
        raise UncertaintyError(
            f"{printable(case.files[0])} cannot be read to compare it with its result in {folder.path}; "
            "restore it or take it off the list."
        )
    is_same_source = case.identity == record.series_sha256 if case.series else record.source == printable(case.files[0])
    if digest != record.input_sha256 and not is_same_source:
        raise UncertaintyError(
            f"{folder.path} holds case {case.name} from another scan, {record.source}; choose another folder."
        )
    ledger = folder.ledger(case.name)
    _, saved, *volumes = folder.result_files(case.name, maps)
    volumes += [path for path in folder.nrrd_copies(case.name, maps) if path.name in ledger.entries.files]
    checks = {saved: is_whole_saved, **dict.fromkeys(volumes, is_whole_volume)}
    return (digest, prompts) == (record.input_sha256, record.prompts_sha256) and all(
        ledger.owner(path) is Owner.US or is_whole(path) for path, is_whole in checks.items()
    )


def refuse_users_files(folder: RunFolder, run: RunRecord, cases: Sequence[Case]) -> None:
    """Refuse the run if a file of the user's stands where the run or one of these cases must write."""
    for name in (RUN_FILE, TABLE_FILE, REPORT_FILE):
        if folder.owner(folder.path / name) is Owner.USER:
            raise in_the_way(folder.path / name)
    for case in cases:
        ledger = folder.ledger(case.name)
        if os.path.lexists(ledger.folder) and not ledger.folder.is_dir():
            raise in_the_way(ledger.folder)
        is_nifti = case.files and formats.reader(case.files[0]) is nifti
        maps = [*run.maps, CALIBRATED_MAP] if run.policy_sha256 else run.maps
        copies = [] if is_nifti else folder.nrrd_copies(case.name, maps)
        for path in [*folder.case_files(case.name, maps), *copies]:
            if ledger.owner(path) is Owner.USER:
                raise in_the_way(path)


def recipe_of_run(output: Path) -> dict[str, Any] | None:
    """Return the recipe of the run in a folder, or None. Where ``run.json`` is damaged, a case's record tells."""
    folder = RunFolder(output)
    if run := earlier_run(folder):
        return run.recipe
    records = map(folder.stored_record, folder.case_names())
    return next((record.provenance.recipe for record in records if record), None)
