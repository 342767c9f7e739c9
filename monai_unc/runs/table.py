"""The text of ``scores.csv``, which has one row per case, and the columns that it carries from the list of cases."""

import csv
import io
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from monai_unc.errors import UncertaintyError
from monai_unc.io.case import Case
from monai_unc.io.spreadsheet import column_name
from monai_unc.records.decisions import Correction, Decisions, Review
from monai_unc.records.results import CaseRecord, RunRecord
from monai_unc.runs.sharing import without_folders

NOT_KNOWN = "not known"
_CORRECTED = "The mask was corrected after the run. The flag and the scores are still those from before."

_EXPECTED_VOLUMES = ("expected_volume_ml", "volume_ml_low", "volume_ml_high")
_LESION_COLUMNS = ("case", "class", "volume_ml", "voxels", "centre_voxel", "centre_mm", "confidence", "in_mask", "mask")
_NUMBER = re.compile(r"[+-]?\d+([.,]\d+)?")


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
            hint = f"its other columns are {', '.join(headings.values())}" if headings else "it has no other columns"
            raise UncertaintyError(f"--columns names {heading!r}, which is not in the list of cases; {hint}.")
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


def as_text(cell: str) -> str:
    """Put an apostrophe before a cell that a spreadsheet would otherwise run as a formula."""
    return f"'{cell}" if cell.lstrip().startswith(("=", "+", "-", "@")) else cell


def from_text(cell: str) -> str:
    """Remove the apostrophe that the report's export puts before a formula or a comment."""
    return re.sub(r"^'(?='*\s*[=+\-@#])", "", cell)


def table_text(
    run: RunRecord,
    records: Sequence[CaseRecord],
    log: Decisions,
    corrections: Mapping[str, Correction],
    evaluated: Mapping[str, Mapping[str, float | None]],
) -> str:
    """Make the table, with one row for each record.

    Args:
        corrections, evaluated: by case, its corrected mask's measures, and its figures against the labels.
    """
    reviews = log.by_case(records, {case: correction.mask_id for case, correction in corrections.items()})
    needs_ids = bool(corrections or log.entries or any(map(run.masks_before, records)))
    parts = [
        [_score_cells(record) for record in records],
        [_true_dice_cells(evaluated.get(record.case, {})) for record in records],
        [{"mask": _mask_cell(record, reviews.get(record.case), corrections.get(record.case))} for record in records],
        [{"mask_id": corrections.get(record.case, record).mask_id} if needs_ids else {} for record in records],
        [_correction_cells(record, corrections.get(record.case)) for record in records],
        [{"audit": _boolean_cell(run.is_audited(record))} if run.audit_limit else {} for record in records],
        [_review_cells(reviews.get(record.case)) for record in records],
        [_reason_cells(record, corrections.get(record.case)) for record in records],
    ]
    taken = {"decision", "note", "readers", "true_dice", *(name for part in parts for row in part for name in row)}
    listed = shown_columns(run)
    parts.insert(-1, [listed_cells(listed.get(record.case, {}), taken) for record in records])
    return csv_text(["case", "status", "review"], parts)


def lesions_text(records: Sequence[CaseRecord], log: Decisions, corrections: Mapping[str, Correction]) -> str:
    """Make ``lesions.csv``, with one row for each lesion. A centre's numbers stand in one cell, within brackets."""
    reviews = log.by_case(records, {case: correction.mask_id for case, correction in corrections.items()})
    rows = []
    for record in records:
        mask = _mask_cell(record, reviews.get(record.case), corrections.get(record.case))
        for lesion in record.lesions:
            texts = {"case": as_text(record.case), "class": as_text(lesion.class_name), "mask": mask}
            count = {"lesion_count": record.classes[lesion.class_name].lesion_count}
            rows.append(lesion.model_dump(exclude={"box"}) | texts | {"in_mask": _boolean_cell(lesion.in_mask)} | count)
    return csv_text(_LESION_COLUMNS, [rows])


def csv_text(first_columns: Sequence[str], parts: Sequence[Sequence[Mapping[str, Any]]]) -> str:
    """Make a CSV whose columns come in parts. Each part has some cells of every row, by their column."""
    columns = dict.fromkeys([*first_columns, *(name for part in parts for row in part for name in row)])
    text = io.StringIO()
    writer = csv.DictWriter(text, list(columns), lineterminator="\n")
    writer.writeheader()
    writer.writerows({name: cell for part in row for name, cell in part.items()} for row in zip(*parts, strict=True))
    return text.getvalue()


def still_says(edited: str, table: str, *, every_row: bool = False) -> bool:
    """Tell whether someone's edit of a table holds all its rows, whatever rows and columns they have added.

    Args:
        every_row: it must hold no other row either.
    """
    columns, *rows = csv.reader(io.StringIO(table))
    try:
        kept = {tuple(map(row.get, columns)) for row in csv.DictReader(io.StringIO(edited))}
    except csv.Error:
        return False
    return kept.issuperset(map(tuple, rows)) and not (every_row and len(kept) > len(rows))


def _boolean_cell(value: bool | None) -> str:
    return "" if value is None else str(value).lower()


def _score_cells(record: CaseRecord) -> dict[str, Any]:
    row: dict[str, Any] = {
        "case": as_text(record.case),
        "status": record.status,
        "review": _boolean_cell(record.review),
        **record.scores,
    }
    if record.policy_sha256:
        row["unfamiliar"] = _boolean_cell(record.unfamiliar)
    if record.provenance.structures:
        row["structures"] = _joined(record.provenance.structures)
    if len(record.classes) > 1:
        row["flagged_structures"] = _joined(name for name, part in record.classes.items() if part.review)
    for name, class_record in record.classes.items():
        row[f"risk_{name}"] = class_record.risk
        row[f"fiu_od_{name}"] = class_record.score("fiu_od")
        row[f"volume_ml_{name}"] = class_record.volume_ml
        if class_record.lesion_count is not None:
            row[f"lesion_count_{name}"] = class_record.lesion_count
        if record.policy_sha256 and name in record.judged:
            row[f"expected_dice_{name}"] = class_record.expected.dice if class_record.expected else NOT_KNOWN
        if class_record.expected:
            row[f"dice_low_{name}"], row[f"dice_high_{name}"] = class_record.expected.dice_interval
        if class_record.expected and class_record.expected.volume_ml_interval:
            volumes = class_record.expected.volume_ml, *class_record.expected.volume_ml_interval
            for column, volume in zip(_EXPECTED_VOLUMES, volumes, strict=True):
                row[f"{column}_{name}"] = None if volume is None else round(volume, 6)
    return row


def _true_dice_cells(figures: Mapping[str, float | None]) -> dict[str, Any]:
    dice = {key: value for key, value in figures.items() if key.partition("/")[0] == "dice"}
    return {f"true_{key.replace('/', '_', 1)}": value for key, value in dice.items()}


def _mask_cell(record: CaseRecord, review: Review | None, correction: Correction | None) -> str:
    """Say what has become of the mask that the row's figures describe."""
    if record.status == "failed":
        return ""
    if correction and correction.problem:
        return "unusable"
    if correction:
        return "corrected after the decision" if review and review.is_before_correction else "corrected"
    if review and review.decision == "reject":
        return "rejected"
    return "given" if record.given_mask else "model"


def _review_cells(review: Review | None) -> dict[str, Any]:
    """Return the cells about a case's review. A note names its reader if the case has more than one."""
    if review is None:
        return {}
    has_several_readers = len({entry.reader_name.lower() for entry in (*review.deciding, *review.notes)}) > 1
    notes = (f"{entry.reader_name}: {entry.note}" if has_several_readers else f"{entry.note}" for entry in review.notes)
    readers = []
    for entry in review.deciding:
        time = f" ({entry.stated_time})" if entry.stated_time else ""
        readers.append(f"{entry.reader_name}: {entry.decision}{time}{', unclear which mask' * entry.is_unclear}")
    return {"decision": review.decision, "note": _joined(notes), "readers": _joined(readers)}


def _joined(texts: Iterable[str]) -> str:
    """Join the distinct texts into one cell."""
    return as_text("; ".join(dict.fromkeys(texts)))


def _correction_cells(record: CaseRecord, correction: Correction | None) -> dict[str, Any]:
    """Put a corrected mask's volumes in the place of the model's, which get columns of their own beside the Dice."""
    if correction is None:
        return {}
    final, cells = correction.applied_to(record).classes, {}
    for name, class_record in record.classes.items():
        cells[f"volume_ml_{name}"] = final[name].volume_ml if name in final else None
        if class_record.expected and class_record.expected.volume_ml_interval:
            cells |= dict.fromkeys(f"{column}_{name}" for column in _EXPECTED_VOLUMES)
        cells[f"model_volume_ml_{name}"] = class_record.volume_ml
        cells[f"dice_to_model_{name}"] = correction.dice.get(name)
    return cells


def _reason_cells(record: CaseRecord, correction: Correction | None) -> dict[str, Any]:
    about_correction = [correction.problem or _CORRECTED] if correction else []
    return {"reasons": as_text(" ".join([*about_correction, *record.reasons]))}


def listed_cells(cells: Mapping[str, str], taken: set[str]) -> dict[str, Any]:
    """Return the cells carried from the list of cases. A heading that is ``taken`` gets ``list_`` in front."""
    row = {}
    for heading, cell in cells.items():
        name = as_text(heading)
        while name.lower() in taken or (name != heading and name in cells):
            name = f"list_{name}"
        row[name] = cell if _NUMBER.fullmatch(cell) else as_text(without_folders(cell))
    return row
