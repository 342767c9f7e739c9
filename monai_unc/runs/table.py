"""``scores.csv``: one row per case."""

import csv
import io
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from monai_unc.runs.decisions import Review
from monai_unc.runs.paths import without_folders
from monai_unc.runs.records import CaseRecord

NOT_KNOWN = "not known"
_CORRECTED = "The mask was corrected after the run. The flag, volumes and scores are of the model's mask."

_NUMBER = re.compile(r"[+-]?\d+([.,]\d+)?")


def as_text(cell: str) -> str:
    """A leading apostrophe keeps a spreadsheet from running the cell as a formula."""
    return f"'{cell}" if cell.lstrip().startswith(("=", "+", "-", "@")) else cell


def from_text(cell: str) -> str:
    """Without the apostrophe that the report's export puts before a formula or a comment."""
    return re.sub(r"^'(?='*\s*[=+\-@#])", "", cell)


def table_text(
    records: Sequence[CaseRecord],
    listed: Mapping[str, Mapping[str, str]],
    reviews: Mapping[str, Review],
    evaluated: Mapping[str, Mapping[str, float | None]],
    corrected: Collection[str],
) -> str:
    """Make the table, with one row for each record.

    Args:
        listed, reviews, evaluated: by case, its other columns in the list of cases, what its readers said, and its
            figures against the labels.
        corrected: the cases whose masks someone has changed.
    """
    parts = [
        [_scores(record) for record in records],
        [_true_dice(evaluated.get(record.case, {})) for record in records],
        [{"mask": _mask(record, reviews.get(record.case), record.case in corrected)} for record in records],
        [_review(reviews.get(record.case)) for record in records],
        [_reasons(record, record.case in corrected) for record in records],
    ]
    ours = {"decision", "note", "readers", "true_dice", *(name for part in parts for row in part for name in row)}
    parts.insert(-1, [_listed(listed.get(each.case, {}), ours) for each in records])
    columns = dict.fromkeys(["case", "status", "review", *(name for part in parts for row in part for name in row)])
    text = io.StringIO()
    writer = csv.DictWriter(text, list(columns), lineterminator="\n")
    writer.writeheader()
    writer.writerows({name: cell for part in row for name, cell in part.items()} for row in zip(*parts, strict=True))
    return text.getvalue()


def still_says(edited: str, table: str) -> bool:
    """Whether someone's edit of a table holds every row of this one, whatever rows and columns they have added."""
    columns, *rows = csv.reader(io.StringIO(table))
    try:
        kept = {tuple(map(row.get, columns)) for row in csv.DictReader(io.StringIO(edited))}
    except csv.Error:
        return False
    return kept.issuperset(map(tuple, rows))


def _switch(value: bool | None) -> str:
    return "" if value is None else str(value).lower()


def _scores(record: CaseRecord) -> dict[str, Any]:
    row: dict[str, Any] = {
        "case": as_text(record.case),
        "status": record.status,
        "review": _switch(record.review),
        **record.scores,
    }
    if record.policy_sha256:
        row["unfamiliar"] = _switch(record.unfamiliar)
    for name, each in record.classes.items():
        row[f"risk_{name}"] = each.risk
        row[f"fiu_od_{name}"] = each.score("fiu_od")
        row[f"volume_ml_{name}"] = each.volume_ml
        if record.policy_sha256:
            row[f"expected_dice_{name}"] = each.expected.dice if each.expected else NOT_KNOWN
        if each.expected_agreement:
            row[f"expected_agreement_{name}"] = each.expected_agreement.value
        if each.expected:
            row[f"dice_low_{name}"], row[f"dice_high_{name}"] = each.expected.dice_interval
    return row


def _true_dice(figures: Mapping[str, float | None]) -> dict[str, Any]:
    dice = {key: value for key, value in figures.items() if key.partition("/")[0] == "dice"}
    return {f"true_{key.replace('/', '_', 1)}": value for key, value in dice.items()}


def _mask(record: CaseRecord, review: Review | None, is_corrected: bool) -> str:
    """Say what has become of the mask that the row's figures describe."""
    if record.status == "failed":
        return ""
    if is_corrected:
        return "corrected after the decision" if review and review.is_before_correction else "corrected"
    return "rejected" if review and review.decision == "reject" else "model"


def _review(review: Review | None) -> dict[str, Any]:
    """A note carries its reader's name wherever the case has more than one reader."""
    if review is None:
        return {}
    several = len({entry.reader_name.lower() for entry in (*review.deciding, *review.notes)}) > 1
    notes = (f"{entry.reader_name}: {entry.note}" if several else f"{entry.note}" for entry in review.notes)
    readers = []
    for entry in review.deciding:
        time = f" ({entry.stated_time})" if entry.stated_time else ""
        readers.append(f"{entry.reader_name}: {entry.decision}{time}")
    return {"decision": review.decision, "note": _joined(notes), "readers": _joined(readers)}


def _joined(texts: Iterable[str]) -> str:
    return as_text("; ".join(dict.fromkeys(texts)))


def _reasons(record: CaseRecord, is_corrected: bool) -> dict[str, Any]:
    reasons = [_CORRECTED, *record.reasons] if is_corrected else record.reasons
    return {"reasons": as_text(" ".join(reasons))}


def _listed(cells: Mapping[str, str], taken: set[str]) -> dict[str, Any]:
    """A column with the name of one of ours gets ``list_`` in front."""
    row = {}
    for heading, cell in cells.items():
        name = as_text(heading)
        while name.lower() in taken or (name != heading and name in cells):
            name = f"list_{name}"
        row[name] = cell if _NUMBER.fullmatch(cell) else as_text(without_folders(cell))
    return row
