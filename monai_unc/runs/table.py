"""``scores.csv``: one row per case."""

import csv
import io
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from monai_unc.files.write import write_text
from monai_unc.runs.records import CaseRecord

NOT_KNOWN = "not known"


def as_text(cell: str) -> str:
    """A leading apostrophe keeps a spreadsheet from running the cell as a formula."""
    return f"'{cell}" if cell.lstrip().startswith(("=", "+", "-", "@")) else cell


def write_table(path: Path, records: Iterable[CaseRecord]) -> None:
    rows = [_row(record) for record in records]
    columns = dict.fromkeys(["case", "status", "review", *(column for row in rows for column in row)])
    columns.pop("reasons", None)
    text = io.StringIO()
    writer = csv.DictWriter(text, [*columns, "reasons"], lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    write_text(path, text.getvalue())


def _switch(value: bool | None) -> str:
    return "" if value is None else str(value).lower()


def _row(record: CaseRecord) -> dict[str, Any]:
    row: dict[str, Any] = {
        "case": as_text(record.case),
        "status": record.status,
        "review": _switch(record.review),
        **record.scores,
    }
    if record.policy_sha256:
        row["unfamiliar"] = _switch(record.unfamiliar)
    for name, each in record.classes.items():
        row[f"fiu_od_{name}"] = each.score("fiu_od")
        row[f"volume_ml_{name}"] = each.volume_ml
        if record.policy_sha256:
            row[f"expected_dice_{name}"] = each.expected.dice if each.expected else NOT_KNOWN
        if each.expected_agreement:
            row[f"expected_agreement_{name}"] = each.expected_agreement.value
        if each.expected:
            row[f"dice_low_{name}"], row[f"dice_high_{name}"] = each.expected.dice_interval
    return row | {"reasons": as_text(" ".join(record.reasons))}
