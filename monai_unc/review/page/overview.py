"""The overview of one or more runs: the shares of flagged, unfamiliar and bad cases, by month and by column."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from monai_unc.errors import UncertaintyError
from monai_unc.files import write_text
from monai_unc.io.spreadsheet import column_name
from monai_unc.quality.policy import limits_under
from monai_unc.records.results import CaseRecord, RunRecord
from monai_unc.review.outcomes import reviewed_cases
from monai_unc.review.page.groups import MONTH, NOT_GIVEN, dates_in, groupings
from monai_unc.review.page.page import TEMPLATES
from monai_unc.runs.folder import RunFolder
from monai_unc.runs.judging import applied_policy
from monai_unc.runs.table import shown_columns

#: Stands in the head of the page, and so tells an earlier overview from a file of the user's.
_MARK = '<meta name="generator" content="monai-unc overview">'
#: Each share's title, and the cases that it is a share of.
_SHARES = {"Flagged": "of those checked", "Unfamiliar": "of those under a policy", "Bad": "of those that were read"}
#: Whether each of the `_SHARES` holds for one case. It is None where nothing has checked that.
Answers = tuple[bool | None, ...]


class Share(NamedTuple):
    cases: int
    among: int


def check_overview_path(path: Path) -> None:
    """Refuse a path at which anything but an earlier overview stands."""
    if os.path.lexists(path) and not (path.is_file() and _MARK.encode() in path.read_bytes()):
        raise UncertaintyError(f"{path} exists and is no overview of ours; choose another name with -o.")


def write_overview(folders: Sequence[RunFolder], path: Path) -> None:
    """Write one offline page about all cases of these finished runs. It names no case and no folder."""
    cases: list[Answers] = []
    months: list[str] = []
    runs: dict[str, list[Share]] = {}
    rows: list[dict[str, str]] = []
    headings: dict[str, str] = {}
    for number, folder in enumerate(folders, 1):
        run, records = folder.finished()
        answers = _answers(folder, run, records)
        cases += answers
        months += [f"{record.time:%Y-%m}" if record.time else NOT_GIVEN for record in records]
        runs[f"{number}. {_run_title(run)}"] = _shares(answers)
        cells = shown_columns(run)
        for record in records:
            row = cells.get(record.case, {})
            rows.append({headings.setdefault(column_name(heading), heading): row[heading] for heading in row})
    tables = [("the month in which the model ran", _by_group(cases, months)), ("run", runs)]
    tables += [(heading, _by_group(cases, groups)) for heading, groups in _column_groups(rows).items()]
    page = TEMPLATES.get_template("overview.html")
    write_text(path, page.render(mark=_MARK, runs=len(folders), cases=len(cases), shares=_SHARES, tables=tables))


def _run_title(run: RunRecord) -> str:
    """Name a run by its date and its model. A folder's name might be a patient's."""
    when = f"{run.time:%Y-%m-%d %H:%M} UTC" if run.time else "no date"
    about = f", judged for {', '.join(run.structures)}" if run.structures else ""
    return f"{when}, {run.model.family} with weights {run.model.weights_sha256[:12]}{about}"


def _answers(folder: RunFolder, run: RunRecord, records: Sequence[CaseRecord]) -> list[Answers]:
    """Tell of each case whether it was flagged, was unfamiliar, and had a bad mask as the audit defines that.

    Failed and empty cases are always flagged. Where no other mask was checked, they alone would make a share of 100%.
    """

    def is_checked(record: CaseRecord) -> bool:
        return record.review is not None or record.scores.get("risk") is not None

    limits = limits_under(applied_policy(folder, run.policy_sha256))
    checks = [is_checked(record) for record in records if record.status == "ok"]
    has_flags = any(checks) or not checks
    return [
        (
            bool(case.record.review) if has_flags and is_checked(case.record) else None,
            case.record.unfamiliar,
            case.model_was_bad(limits),
        )
        for case in reviewed_cases(folder, records)
    ]


def _column_groups(rows: Sequence[Mapping[str, str]]) -> dict[str, list[str]]:
    """Give each case its group under each carried column. A column of dates goes by month, however many there are."""
    names = [str(number) for number in range(len(rows))]
    groups = groupings(names, dict(zip(names, rows, strict=True)))
    for heading in dict.fromkeys(heading for row in rows for heading in row):
        cells = [row.get(heading, "") for row in rows]
        months = dates_in(cells, MONTH)
        if months and all(cell in months for cell in cells if cell):
            groups[heading] = [months.get(cell, NOT_GIVEN) for cell in cells]
    return groups


def _by_group(cases: Sequence[Answers], groups: Sequence[str]) -> dict[str, list[Share]]:
    """Count the `_SHARES` in each group. The groups are sorted, with shorter numbers first."""
    members: dict[str, list[Answers]] = {}
    for case, group in zip(cases, groups, strict=True):
        members.setdefault(group, []).append(case)
    in_order = sorted(members, key=lambda group: (group == NOT_GIVEN, group.rstrip("0123456789"), len(group), group))
    return {group: _shares(members[group]) for group in in_order}


def _shares(cases: Sequence[Answers]) -> list[Share]:
    return [Share(answers.count(True), len(answers) - answers.count(None)) for answers in zip(*cases, strict=True)]
