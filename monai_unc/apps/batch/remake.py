"""Bringing a finished run's table, page, exports and release up to date."""

from collections.abc import Callable, Sequence
from pathlib import Path

from monai_unc.errors import UncertaintyError, first_few
from monai_unc.quality.policy import Policy, limits_under
from monai_unc.quality.structures import about_structures, check_narrower, check_same_structures, read_structures
from monai_unc.records.names import EVALUATION_FILE
from monai_unc.records.results import CaseRecord, Evaluation, class_names
from monai_unc.review.audit import Audit, with_audit
from monai_unc.review.corrections import update_corrections
from monai_unc.review.export.cases import export_case
from monai_unc.review.export.release import check_destination, release
from monai_unc.review.importing import with_lists
from monai_unc.review.migration import migrate_review
from monai_unc.review.outcomes import reviewed_cases
from monai_unc.review.page.page import write_report
from monai_unc.runs.folder import RunFolder
from monai_unc.runs.judging import add_missing_risks, applied_policy, drift_warning, flag_folder
from monai_unc.runs.table import split_columns, with_columns

#: How long to wait for a watcher or another command that is writing to the folder.
_PATIENCE_SECONDS = 120


def remake_report(
    folder: RunFolder,
    policy: Policy | None = None,
    evaluation: Evaluation | None = None,
    decisions: Sequence[Path] = (),
    reader: str = "",
    exports: Sequence[str] = (),
    columns: str | None = None,
    audit: int | None = None,
    structures: str | None = None,
    on_wait: Callable[[str], None] = lambda sentence: None,
) -> list[str]:
    """Write the table, the page and the exports anew, and return the sentences that the user should read.

    Args:
        policy: flags the cases anew too, so that all files agree.
        decisions: lists of readers' decisions to add to the run's log.
        reader: the reader of those rows in the lists that name nobody.
        exports: the kinds of export to add. Those that the run already has are kept up to date.
        columns: those of the run's stored columns that it goes on carrying.
        audit: how many unflagged cases the audit is to hold.
        structures: judge only these from now on.
        on_wait: is called with a sentence if another command holds the folder's lock.
    """
    folder.require_a_run()
    with folder.locked(_PATIENCE_SECONDS, on_wait):
        migrate_review(folder)
        run, records = folder.finished()
        if policy is None and any(not record.is_judged_as(run) for record in records):
            policy = applied_policy(folder, run.policy_sha256)
        chosen = read_structures(structures, class_names(records))
        if policy or run.policy_sha256:
            check_same_structures(chosen, (policy or run).structures)
        elif chosen:
            check_narrower(chosen, run.structures)
            run = run.model_copy(update={"structures": chosen})
            folder.save_run(run)
        update_corrections(folder, records)
        log, sentences = with_lists(folder, decisions, reader) if decisions else (folder.decisions(), [])
        if columns is not None:
            folder.save_run(with_columns(run, [], split_columns(columns)))
        if policy:
            flag_folder(policy, folder)
        else:
            add_missing_risks(folder)
        if audit is not None:
            folder.save_run(with_audit(*folder.finished(), audit))
        if decisions:
            folder.save_decisions(log)
        if evaluation:
            folder.save(folder.path / EVALUATION_FILE, evaluation)
        records = _export(folder, exports)
        folder.write_table()
        write_report(folder)

        applied = policy or applied_policy(folder, run.policy_sha256)
        if applied and (drift := drift_warning(applied, records)):
            sentences.append(drift)
        sentences += [f"{record.case}: {note}" for record in records for note in record.export_notes.values()]
        sentences += _describe_review(folder, records, applied, count_decisions=bool(decisions))
        return [*folder.describe_files_in_the_way(), *about_structures(folder.run_record().structures), *sentences]


def release_run(
    folder: RunFolder,
    destination: Path,
    exports: Sequence[str],
    on_wait: Callable[[str], None],
    *,
    include_unchecked: bool = False,
) -> list[str]:
    """Bring a run up to date and release its masks. Return the sentences that the user should read."""
    if others := set(exports) - {"dicom"}:
        raise UncertaintyError(f"A release takes only --export dicom; use `report --export {min(others)}` on the run.")
    check_destination(folder, destination)
    sentences = remake_report(folder, on_wait=on_wait)
    with folder.locked(_PATIENCE_SECONDS, on_wait):
        sentences += release(folder, destination, as_dicom=bool(exports), include_unchecked=include_unchecked)
    return list(dict.fromkeys(sentences))


def _export(folder: RunFolder, added: Sequence[str]) -> list[CaseRecord]:
    """Make, renew or withdraw each case's exports, and return the records as they then stand."""
    run = folder.run_record()
    kinds = sorted({*added, *run.exports})
    if kinds != run.exports:
        folder.save_run(run, exports=kinds)
    return [export_case(folder, record, kinds) if kinds else record for record in folder.records()]


def _describe_review(
    folder: RunFolder, records: Sequence[CaseRecord], policy: Policy | None, *, count_decisions: bool
) -> list[str]:
    """Name the corrections that cannot be used, and say how far the review has come and what the audit shows."""
    cases = reviewed_cases(folder, records)
    sentences = [f"{case.record.case}: {case.why_pending}" for case in cases if case.has_unusable_correction]
    if count_decisions:
        decided = sum(bool(case.review.decision) for case in cases)
        sentences.append(f"{decided} of {len(cases)} cases now have a decision.")
        if disputed := [case.record.case for case in cases if case.review.decision == "disputed"]:
            sentences.append(f"These are disputed, as their decisions disagree: {first_few(disputed)}.")
    if audit := Audit.of(folder.run_record(), cases, limits_under(policy)):
        sentences += audit.sentences()
    return sentences
