"""Reading readers' decisions and notes from the report's export, or from a list that someone typed."""

import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NamedTuple

from dateutil import parser

from monai_unc.cases.spreadsheet import ListLayout, read_sheet
from monai_unc.errors import UncertaintyError, first_few
from monai_unc.files import hash_files, printable
from monai_unc.records.decisions import DAY_SECONDS, UNNAMED, Choice, Decisions, Entry, models_mask_id
from monai_unc.records.results import CaseRecord
from monai_unc.runs.folder import RunFolder
from monai_unc.runs.layout import safe_name
from monai_unc.runs.table import from_text

#: Defaults for the parts that a date leaves out. Parsing with both shows which parts those are.
_EARLY, _LATE = datetime(2001, 1, 1), datetime(2002, 3, 3, 23, 59, 59)
_DATE_ADVICE = "write it as 2026-01-31 or 2026-01-31 14:05"

_DECISION_WORDS: dict[str, Choice] = {
    **dict.fromkeys(("accept", "accepted"), "accept"),
    **dict.fromkeys(("reject", "rejected"), "reject"),
    **dict.fromkeys(("edit", "edited", "to edit", "needs editing"), "edit"),
    "undecided": "undecided",
}
_NOTE_COLUMNS = ("note", "notes", "comment", "comments", "remark", "remarks")
_READER_COLUMNS = ("reader", "reviewer", "rater")
_TIME_COLUMNS = ("date", "time", "timestamp")
_COLUMNS = ("case", "decision", "mask_id", "note_time", *_NOTE_COLUMNS, *_READER_COLUMNS, *_TIME_COLUMNS)
_LAYOUT = ListLayout(
    "the columns `case` and `decision`",
    lambda names: "case" in names and "decision" in names,
    lambda row: _plain(row.get("decision", "")).lower() in _DECISION_WORDS,
)


class _Time(NamedTuple):
    """The start of the day, minute or second that a text names, and its length in seconds (0 for a finer time)."""

    start: datetime
    seconds: int


class _TimeColumn:
    """A parser for one column of times. A cell such as 31/01/2026 shows whether the day comes first in the others."""

    def __init__(self, cells: Iterable[str]) -> None:
        self._day_first: set[bool] = set()
        for cell in set(cells):
            times = _possible_times(cell)
            if len(times) == 1:
                self._day_first.update(times)

    def read(self, cell: str, where: str) -> _Time:
        """Parse a cell, or refuse it if it is ambiguous. A time without a zone is taken as this computer's."""
        times = _possible_times(cell)
        if not times:
            raise UncertaintyError(f"{where}: {cell!r} cannot be read as a date; {_DATE_ADVICE}.")
        if len(set(times.values())) == 1:
            return next(iter(times.values()))
        if len(self._day_first) != 1:
            raise UncertaintyError(f"{where}: in {cell!r} either the day or the month may come first; {_DATE_ADVICE}.")
        return times[next(iter(self._day_first))]


def _possible_times(cell: str) -> dict[bool, _Time]:
    """Parse a cell in each order of day and month that is possible. The key is True where the day comes first."""
    numbers = re.search(r"(?<![\d:./-])(\d\d?)([./-]) ?(\d\d?)\2 ?\d\d", cell)
    times = {}
    for day_first in (False, True):
        with suppress(ValueError, OverflowError, OSError):
            if not numbers:
                times[day_first] = _parse(cell, day_first=False)
            elif int(numbers[3 if day_first else 1]) <= 12 and (day_first or numbers[2] != "."):
                times[day_first] = _parse(cell, day_first=day_first)
    return times


def _parse(cell: str, *, day_first: bool) -> _Time:
    """Parse a whole date with an optional time of day, or raise ValueError."""
    text = re.sub(r"(?:UTC|GMT) ?(?=[+-]\d)", "", cell)  # the parser would turn the sign of UTC+1 round, as POSIX does
    start, end = (
        parser.parse(text, default=fill, dayfirst=day_first, tzinfos=_zone_offset) for fill in (_EARLY, _LATE)
    )
    if start.date() != end.date() or start.year < 1971 or re.fullmatch(r"\d{1,7}(?:[.,]\d+)?", cell):
        raise ValueError(cell)
    seconds = 0 if re.search(r":\d\d[.,]\d", cell) else round((end - start).total_seconds()) + 1
    return _Time(start.astimezone() if seconds == DAY_SECONDS else start.astimezone(UTC), seconds)


def _zone_offset(zone: str | None, seconds: int | None) -> int | None:
    """Return a time zone's offset in seconds. Refuse a bare abbreviation, since CST or IST means several zones."""
    if zone and seconds is None:
        raise ValueError(zone)
    return seconds


def with_lists(folder: RunFolder, paths: Sequence[Path], reader: str = "") -> tuple[Decisions, list[str]]:
    """Add the entries of these files to the run's log, without saving it.

    Args:
        paths: lists, or the ``review_decisions.json`` of another copy of the run.
        reader: the reader of the rows that name none.

    Returns:
        The log, and sentences about what in the files had no effect.
    """
    earlier = folder.decisions()
    masks = _MaskFinder(folder, earlier)
    entries, sentences = [], []
    for path in paths:
        if path.suffix.lower() == ".json":
            entries += masks.of_this_run(path, Decisions.load(path).entries)
        else:
            decision_list = _DecisionList(path, _plain(printable(reader)), masks)
            entries += decision_list.entries()
            sentences += decision_list.describe_unread()
    log = Decisions.of([*earlier.entries, *entries])
    return log, [*sentences, *_describe_unsettled(log, entries)]


def _plain(text: str) -> str:
    """Normalise a text's Unicode form and white space."""
    return " ".join(unicodedata.normalize("NFKC", text).split())


class _MaskFinder:
    """Finds the case and the mask of the run that a row is about."""

    def __init__(self, folder: RunFolder, log: Decisions) -> None:
        records = list(folder.records())
        self._folder = folder
        self._corrections = folder.corrections(records)
        self._by_name = {record.case: record for record in records}
        self._case_of = {models_mask_id(entry.mask_id): entry.case for entry in log.entries}
        self._case_of |= {record.mask_id: record.case for record in records}
        self._imported = {entry.row: entry.mask_id for entry in log.entries}

    def case(self, where: str, name: str, mask_id: str) -> str:
        """Return the case that a row is about, after checking its name against its mask's id.

        The id also finds a name that Excel changed, as from 007 to 7.
        """
        named = safe_name(name) if name and safe_name(name) in self._by_name else None
        case = self._case_of.get(models_mask_id(mask_id))
        if case and (named in (None, case) or (case.isdigit() and case.lstrip("0") == name)):
            return case
        if named is None:
            raise UncertaintyError(f"{where}: the run has no case {name!r}.")
        if mask_id:
            raise UncertaintyError(
                f"{where}: the decision is about another mask than the one that case {name} has in this run; "
                "review it again, or remove the row."
            )
        return named

    def with_mask_id(self, where: str, entry: Entry) -> Entry:
        """Fill in an entry's missing mask id: the one it had when first imported, or else the one of its time.

        Refuse an entry that accepts a failed case.
        """
        record = self._by_name.get(entry.case)
        mask_id = entry.mask_id or self._imported.get(entry.row) or self._mask_at(self._by_name[entry.case], entry)
        if entry.decision == "accept" and record and record.status == "failed" and mask_id == record.mask_id:
            raise UncertaintyError(f"{where}: case {record.case} failed, so it has no mask to accept.")
        return entry.model_copy(update={"mask_id": mask_id})

    def _mask_at(self, record: CaseRecord, entry: Entry) -> str:
        """Return the id of the corrected mask if the entry is no older than the correction, else the model's."""
        if record.case not in self._corrections:
            return record.mask_id
        corrected_at = max(path.stat().st_mtime for path in self._folder.corrected_masks(record.case))
        return self._corrections[record.case] if entry.earliest >= corrected_at else record.mask_id

    def of_this_run(self, path: Path, entries: list[Entry]) -> list[Entry]:
        """Return the entries of another log, or refuse them if none is about a mask of this run."""
        if not any(models_mask_id(entry.mask_id) in self._case_of for entry in entries):
            raise UncertaintyError(f"{path} holds no decision about a mask of this run.")
        return entries


class _DecisionList:
    """A CSV file or workbook of decisions. An empty cell changes nothing."""

    def __init__(self, path: Path, reader: str, masks: _MaskFinder) -> None:
        self._path, self._reader, self._masks = path, reader, masks
        self._sheet = read_sheet(path, _LAYOUT)
        saved_at = datetime.fromtimestamp(path.stat().st_mtime, UTC)
        self._undated_fields = {"time": saved_at, "list_sha256": hash_files([path])}
        rows = [row for _, row in self._sheet.rows]
        self._times = _TimeColumn([*map(_time_cell, rows), *(row.get("note_time", "") for row in rows)])

    def entries(self) -> list[Entry]:
        """Read the entries of all rows. Refuse a list that has none, or whose undated rows contradict each other."""
        entries = []
        undated: dict[object, Choice] = {}
        for line, row in self._sheet.rows:
            where = f"{self._path}, line {line}"
            for entry in self._entries_of(where, row):
                entries.append(self._masks.with_mask_id(where, entry))
                key, choice = (entry.case, entry.subject), entry.decision
                if choice and entry.list_sha256 and undated.setdefault(key, choice) != choice:
                    raise UncertaintyError(
                        f"{where}: case {entry.case} has another decision above; keep one row, or add a `reader` or "
                        "`time` column."
                    )
        if not entries:
            raise UncertaintyError(
                f"{self._path} holds no decision; fill in its `decision` column with accept, reject or edit."
            )
        return entries

    def _entries_of(self, where: str, row: Mapping[str, str]) -> Iterator[Entry]:
        """Yield a row's decision and its note, as separate entries.

        The export's ``note_time`` dates the note apart from the decision, and with an empty note removes it.
        """
        word = _plain(row["decision"]).lower()
        note_time = row.get("note_time", "")
        note = " ".join(from_text(row[column]) for column in _NOTE_COLUMNS if row.get(column))
        if not (word or note or note_time):
            return
        if word and word not in _DECISION_WORDS:
            raise UncertaintyError(f"{where}: {row['decision']!r} is no decision; use accept, reject or edit.")
        readers = {_plain(from_text(row[column])) for column in _READER_COLUMNS if row.get(column)}
        if len(readers) > 1:
            raise UncertaintyError(f"{where}: the row names the readers {' and '.join(sorted(readers))}; keep one.")
        mask_id = row.get("mask_id", "").lower()
        case = self._masks.case(where, from_text(row["case"]), mask_id)
        fields: dict[str, Any] = {"case": case, "mask_id": mask_id, "reader": next(iter(readers), self._reader)}
        if word:
            yield Entry(**fields, **self._time_fields(where, _time_cell(row)), decision=_DECISION_WORDS[word])
        if note or note_time:
            yield Entry(**fields, **self._time_fields(where, note_time or _time_cell(row)), note=note)

    def _time_fields(self, where: str, cell: str) -> dict[str, Any]:
        """Return the fields that date an entry. An empty cell gives the file's modification time and hash."""
        if not cell:
            return self._undated_fields
        time = self._times.read(cell, where)
        return {"time": time.start, "within_seconds": time.seconds}

    def describe_unread(self) -> list[str]:
        """Return a sentence that names the columns which hold something and were not read, if there are any."""
        filled = dict.fromkeys(column for _, row in self._sheet.rows for column, cell in row.items() if cell)
        unread = [self._sheet.headings[column] for column in filled if column not in _COLUMNS]
        if not unread:
            return []
        return [f"These columns of {self._path} were not read: {', '.join(unread)}. To keep one, head it `note`."]


def _time_cell(row: Mapping[str, str]) -> str:
    """Join a date and a time of day that stand in two columns. A time that holds its own date needs no other."""
    date, time = row.get("date", ""), row.get("timestamp") or row.get("time", "")
    return f"{date} {time}".strip() if ":" in time[:3] else time or date


def _describe_unsettled(log: Decisions, entries: Sequence[Entry]) -> list[str]:
    """Name the cases in which a row without a reader or a time may have been meant to replace another, and did not."""
    unsettled = [
        entry
        for entry in entries
        if entry.decision
        and (entry.list_sha256 or entry.within_seconds or not entry.reader)
        and any(
            other.subject == entry.subject and other.decision not in (entry.decision, "undecided")
            for other in log.standing(entry.mask_id)
        )
    ]
    sentences = []
    if cases := sorted({entry.case for entry in unsettled if not entry.reader}):
        sentences.append(
            f"A row without a reader replaces no decision, so another still stands for {first_few(cases)}. "
            f"To replace decisions that name nobody, pass --reader {UNNAMED}."
        )
    if cases := sorted({entry.case for entry in unsettled if entry.reader}):
        sentences.append(
            f"The same reader has another decision that may be the later one, so it still stands for "
            f"{first_few(cases)}. To replace it, decide in the page, or give the row a later `time`."
        )
    return sentences
