"""The overview of one or more runs: the shares of flagged, unfamiliar and rejected cases, by month and by column."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from monai_unc.errors import UncertaintyError
from monai_unc.files import write_text
from monai_unc.report.charts import NOT_GIVEN, groupings, month_of
from monai_unc.report.page import TEMPLATES
from monai_unc.review.outcomes import ReviewedCase, reviewed_cases
from monai_unc.runs.folder import RunFolder
from monai_unc.runs.table import column_name, shown_columns

#: Stands in the head of the page, and so tells an earlier overview from a file of the user's.
_MARK = '<meta name="generator" content="monai-unc overview">'
#: Each share's title, and the cases that it is a share of.
_SHARES = {"Flagged": "of all cases", "Unfamiliar": "of those under a policy", "Rejected": "of those that were read"}


class Share(NamedTuple):
    cases: int
    among: int


def check_overview_path(path: Path) -> None:
    """Refuse a path at which anything but an earlier overview stands."""
    if os.path.lexists(path) and not (path.is_file() and _MARK.encode() in path.read_bytes()):
        raise UncertaintyError(f"{path} exists and is no overview of ours; choose another name with -o.")


def write_overview(folders: Sequence[RunFolder], path: Path) -> None:
    """Write one offline page about all cases of these finished runs. It names no case and no folder."""
    cases: list[ReviewedCase] = []
    runs: list[str] = []
    rows: list[dict[str, str]] = []
    headings: dict[str, str] = {}
    for number, folder in enumerate(folders, 1):
        run, records = folder.finished()
        cases += reviewed_cases(folder, records)
        runs += [f"run {number}"] * len(records)
        cells = shown_columns(run)
        for record in records:
            row = cells.get(record.case, {})
            rows.append({headings.setdefault(column_name(heading), heading): row[heading] for heading in row})
    months = [f"{case.record.time:%Y-%m}" if case.record.time else NOT_GIVEN for case in cases]
    tables = [("the month in which the model ran", _by_group(cases, months)), ("run", _by_group(cases, runs))]
    tables += [(heading, _by_group(cases, groups)) for heading, groups in _column_groups(rows).items()]
    page = TEMPLATES.get_template("overview.html")
    write_text(path, page.render(mark=_MARK, runs=len(folders), cases=len(cases), shares=_SHARES, tables=tables))


def _column_groups(rows: Sequence[Mapping[str, str]]) -> dict[str, list[str]]:
    """Give each case its group under each carried column. A column of dates goes by month, however many there are."""
    names = [str(number) for number in range(len(rows))]
    groups = groupings(names, dict(zip(names, rows, strict=True)))
    for heading in dict.fromkeys(heading for row in rows for heading in row):
        cells = [row.get(heading, "") for row in rows]
        if any(cells) and all(month_of(cell) != cell for cell in cells if cell):
            groups[heading] = [month_of(cell) or NOT_GIVEN for cell in cells]
    return groups


def _by_group(cases: Sequence[ReviewedCase], groups: Sequence[str]) -> dict[str, list[Share]]:
    """Count the `_SHARES` in each group. The groups are sorted, with shorter numbers first."""
    members: dict[str, list[ReviewedCase]] = {}
    for case, group in zip(cases, groups, strict=True):
        members.setdefault(group, []).append(case)
    in_order = sorted(members, key=lambda group: (group == NOT_GIVEN, group.rstrip("0123456789"), len(group), group))
    return {group: _shares(members[group]) for group in in_order}


def _shares(cases: Sequence[ReviewedCase]) -> list[Share]:
    """A mask counts as rejected if the model's own was, even if it has been corrected since."""
    unfamiliar = [case.record.unfamiliar for case in cases if case.record.unfamiliar is not None]
    read = [case for case in cases if case.first_decision or case.correction]
    return [
        Share(sum(bool(case.record.review) for case in cases), len(cases)),
        Share(sum(unfamiliar), len(unfamiliar)),
        Share(sum(case.first_decision == "reject" for case in read), len(read)),
    ]
