"""Bringing a finished run's table, page and exports up to date."""

from collections.abc import Callable, Sequence
from pathlib import Path

from monai_unc.cases.decision_list import with_lists
from monai_unc.errors import first_few
from monai_unc.export.cases import export_case
from monai_unc.policy.saved_cases import add_missing_risks, applied_policy, drift_warning, flag_folder
from monai_unc.policy.stored import Policy
from monai_unc.records.results import CaseRecord, Evaluation
from monai_unc.report.page import write_report
from monai_unc.runs.folder import RunFolder
from monai_unc.runs.layout import EVALUATION_FILE, RUN_FILE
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
    on_wait: Callable[[str], None] = lambda sentence: None,
) -> list[str]:
    """Write the table, the page and the exports anew, and return the sentences that the user should read.

    Args:
        policy: flags the cases anew too, so that all files agree.
        decisions: lists of readers' decisions to add to the run's log.
        reader: the reader of those rows in the lists that name nobody.
        exports: the kinds of export to add. Those that the run already has are kept up to date.
        columns: those of the run's stored columns that it goes on carrying.
        on_wait: is called with a sentence if another command holds the folder's lock.
    """
    folder.require_a_run()
    with folder.locked(_PATIENCE_SECONDS, on_wait):
        run, records = folder.finished()
        if policy is None and any(not record.is_judged_by(run.policy_sha256) for record in records):
            policy = applied_policy(folder, run.policy_sha256)
        log, sentences = with_lists(folder, decisions, reader) if decisions else (folder.decisions(), [])
        if columns is not None:
            folder.save(folder.path / RUN_FILE, with_columns(run, [], split_columns(columns)))
        if policy:
            flag_folder(policy, folder)
        else:
            add_missing_risks(folder)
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
        if decisions:
            sentences += _describe_review(folder, records)
        return [*folder.describe_files_in_the_way(), *sentences]


def _export(folder: RunFolder, added: Sequence[str]) -> list[CaseRecord]:
    """Make, renew or withdraw each case's exports, and return the records as they then stand."""
    run = folder.run_record()
    kinds = sorted({*added, *run.exports})
    if kinds != run.exports:
        folder.save(folder.path / RUN_FILE, run.model_copy(update={"exports": kinds}))
    return [export_case(folder, record, kinds) if kinds else record for record in folder.records()]


def _describe_review(folder: RunFolder, records: Sequence[CaseRecord]) -> list[str]:
    """Say how many cases have a decision, and which are disputed."""
    reviews = folder.decisions().by_case(records, folder.corrections(records))
    count = sum(bool(review.decision) for review in reviews.values())
    sentences = [f"{count} of {len(records)} cases now have a decision."]
    if disputed := [case for case, review in reviews.items() if review.decision == "disputed"]:
        sentences.append(f"These are disputed, as their decisions disagree: {first_few(disputed)}.")
    return sentences
