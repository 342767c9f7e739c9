"""Bringing a finished run's table and page up to date."""

from collections.abc import Sequence
from pathlib import Path

from monai_unc.cases.decision_list import with_listed_decisions
from monai_unc.decision.policy import Policy
from monai_unc.export.cases import export_case
from monai_unc.flagging.apply import applied_policy, flag_folder
from monai_unc.report.page import write_report
from monai_unc.runs.evaluation import Evaluation
from monai_unc.runs.folder import RunFolder
from monai_unc.runs.layout import DECISIONS_FILE, EVALUATION_FILE, RUN_FILE, TABLE_FILE
from monai_unc.runs.ledger import Owner


def remake_report(
    folder: RunFolder,
    policy: Policy | None = None,
    evaluation: Evaluation | None = None,
    decisions: Path | None = None,
    exports: Sequence[str] = (),
) -> None:
    """With a policy, the cases are flagged anew too, so that all files agree.

    Args:
        decisions: a list of reviewers' decisions to keep with the run.
        exports: to make, beside those that the run has and that are kept up to date.
    """
    run, records = folder.finished()
    if policy is None and any(not each.is_judged_by(run.policy_sha256) for each in records):
        policy = applied_policy(folder, run.policy_sha256)
    with folder.locked():
        decided = with_listed_decisions(folder.decisions(), decisions, records) if decisions else None
        if policy:
            flag_folder(policy, folder)
        if exports or (policy and run.exports):
            kinds = sorted({*exports, *run.exports})
            folder.save(folder.path / RUN_FILE, folder.run_record().model_copy(update={"exports": kinds}))
            for record in folder.records():
                export_case(folder, record, kinds)
        if decided:
            folder.save(folder.path / DECISIONS_FILE, decided)
        if evaluation:
            folder.save(folder.path / EVALUATION_FILE, evaluation)
        if decided or evaluation or exports or folder.owner(folder.path / TABLE_FILE) is Owner.NOBODY:
            folder.write_table()
        write_report(folder)
