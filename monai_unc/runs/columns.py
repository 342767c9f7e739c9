"""The columns of a list of cases that a run carries. Lists hold patients' names, so none is carried unasked."""

import re
from collections.abc import Sequence

from monai_unc.errors import UncertaintyError
from monai_unc.runs.names import Case
from monai_unc.runs.records import RunRecord


def column_name(heading: str) -> str:
    """Bring a heading into the form in which ``Scan date`` and ``scan_date`` are the same."""
    return re.sub(r"[\s_-]+", "_", heading.strip().lower())


def split_columns(given: str | Sequence[str] | None) -> list[str] | None:
    """Read ``--columns``. None means that it was not given, and an empty list that no column is wanted."""
    if given is None:
        return None
    headings = map(str, given) if isinstance(given, list | tuple) else str(given).split(",")
    return [heading.strip() for heading in headings if heading.strip()]


def with_columns(run: RunRecord, cases: Sequence[Case], asked: Sequence[str] | None) -> RunRecord:
    """Give the run these columns and no others, from the cases' list or, for unlisted cases, from its own record.

    Args:
        asked: headings. If None, the run keeps carrying those that were asked for before.
    """
    cells = run.columns | {case.name: case.columns for case in cases if case.columns is not None}
    headings = {column_name(heading): heading for row in cells.values() for heading in row}
    for heading in asked or ():
        if column_name(heading) not in headings:
            known = f"its other columns are {', '.join(headings.values())}" if headings else "it has no other columns"
            raise UncertaintyError(f"--columns names {heading!r}, which is not in the list of cases; {known}.")
    carried = run.carried_columns if asked is None else list(map(column_name, asked))
    respelled = {
        case: {headings[column_name(heading)]: cell for heading, cell in row.items()} for case, row in cells.items()
    }
    run = run.model_copy(update={"carried_columns": carried, "columns": respelled})
    return run.model_copy(update={"columns": shown_columns(run)})


def shown_columns(run: RunRecord) -> dict[str, dict[str, str]]:
    """Give each case's cells in the columns that the user asked for."""
    rows = {
        case: {heading: cell for heading, cell in row.items() if column_name(heading) in run.carried_columns}
        for case, row in run.columns.items()
    }
    return {case: row for case, row in rows.items() if row}
