"""Reading readers' decisions and notes from the report's export, or from a list that someone typed."""

import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NamedTuple

from dateutil import parser

from monai_unc.errors import UncertaintyError
from monai_unc.files import hash_files, printable
from monai_unc.io.spreadsheet import ListLayout, read_sheet
from monai_unc.records.decisions import DAY_SECONDS, Choice, Entry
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


def _plain(text: str) -> str:
    """Normalise a text's Unicode form and white space."""
    return " ".join(unicodedata.normalize("NFKC", text).split())


class DecisionList:
    """A CSV file or workbook of decisions. An empty cell changes nothing.

    Args:
        reader: the reader of the rows that name none.
        find_case: takes a row's place, case and mask id, and returns the last two as the run has them.
    """

    def __init__(self, path: Path, reader: str, find_case: Callable[[str, str, str], tuple[str, str]]) -> None:
        self._path, self._reader, self._find_case = path, _plain(printable(reader)), find_case
        self._sheet = read_sheet(path, _LAYOUT)
        self._saved_at = datetime.fromtimestamp(path.stat().st_mtime, UTC)
        self._undated_fields = {"time": self._saved_at, "list_sha256": hash_files([path])}
        rows = [row for _, row in self._sheet.rows]
        self._times = _TimeColumn([*map(_time_cell, rows), *(row.get("note_time", "") for row in rows)])

    def entries(self) -> list[tuple[str, Entry]]:
        """Read the entries of all rows, each with its place. One whose row names no mask has an empty ``mask_id``.

        Refuse a list that has none, or whose undated rows contradict each other.
        """
        entries = []
        undated: dict[object, Choice] = {}
        for line, row in self._sheet.rows:
            where = f"{self._path}, line {line}"
            for entry in self._entries_of(where, row):
                entries.append((where, entry))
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
        case, mask_id = self._find_case(where, from_text(row["case"]), row.get("mask_id", "").lower())
        fields: dict[str, Any] = {"case": case, "mask_id": mask_id, "reader": next(iter(readers), self._reader)}
        fields["list_saved"] = None if mask_id else self._saved_at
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
