"""Reading reviewers' decisions from the report's export, or from a list that someone typed."""

import unicodedata
from collections.abc import Mapping, Sequence
from pathlib import Path

from monai_unc.cases.spreadsheet import Layout, read_sheet
from monai_unc.errors import UncertaintyError
from monai_unc.runs.decisions import Choice, Decision, Decisions
from monai_unc.runs.names import safe_name
from monai_unc.runs.records import CaseRecord
from monai_unc.runs.table import from_text

_WORDS: dict[str, Choice | None] = {
    **dict.fromkeys(("accept", "accepted"), "accept"),
    **dict.fromkeys(("reject", "rejected"), "reject"),
    **dict.fromkeys(("edit", "edited", "needs editing"), "edit"),
    **dict.fromkeys(("undecided", ""), None),
}
_NOTE_COLUMNS = ("note", "notes", "comment", "comments")
_LAYOUT = Layout(
    "the columns `case` and `decision`",
    lambda names: "case" in names and "decision" in names,
    lambda row: bool(row.get("decision")) and row["decision"].lower() in _WORDS,
)


def with_listed_decisions(earlier: Decisions, path: Path, records: Sequence[CaseRecord]) -> Decisions:
    """A row without a decision or a note changes nothing, so the lists of several reviewers add up."""
    by_name, by_mask = {each.case: each for each in records}, {each.mask_id: each for each in records}
    listed: dict[str, Decision] = {}
    for line, row in read_sheet(path, _LAYOUT).rows:
        where, word = f"{path}, line {line}", " ".join(unicodedata.normalize("NFKC", row["decision"]).lower().split())
        notes = [from_text(row[column]) for column in _NOTE_COLUMNS if column in row]
        if not word and not any(notes):
            continue
        if word not in _WORDS:
            raise UncertaintyError(f"{where}: {row['decision']!r} is no decision; use accept, reject or edit.")
        record = _record(where, row, by_name, by_mask)
        if _WORDS[word] == "accept" and record.status == "failed":
            raise UncertaintyError(f"{where}: case {record.case} failed, so it has no mask to accept.")
        before = earlier.masks.get(record.mask_id, Decision(case=record.case, decision=None, note=""))
        found = Decision(
            case=record.case,
            decision=_WORDS[word] if word else before.decision,
            note=" ".join(filter(None, notes)) if notes else before.note,
        )
        if listed.setdefault(record.mask_id, found) != found:
            raise UncertaintyError(f"{where}: case {record.case} has another decision or note above; keep one row.")
    if not listed:
        raise UncertaintyError(f"{path} holds no decision; fill in its `decision` column with accept, reject or edit.")
    return Decisions(masks={key: each for key, each in (earlier.masks | listed).items() if each.decision or each.note})


def _record(
    where: str, row: Mapping[str, str], by_name: Mapping[str, CaseRecord], by_mask: Mapping[str, CaseRecord]
) -> CaseRecord:
    """The mask's id finds a case whose name a spreadsheet has changed, as from 007 to 7."""
    name, mask = from_text(row["case"]), row.get("mask_id", "").lower()
    named, record = by_name.get(safe_name(name)) if name else None, by_mask.get(mask)
    if record and (named in (None, record) or (record.case.isdigit() and record.case.lstrip("0") == name)):
        return record
    if named is None:
        raise UncertaintyError(f"{where}: the run has no case {name!r}.")
    if mask:
        raise UncertaintyError(
            f"{where}: the decision is about another mask than the one that case {name} has in this run; "
            "review it again, or remove the row."
        )
    return named
