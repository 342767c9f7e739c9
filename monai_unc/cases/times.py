"""Reading the dates and times of a list, as people type them and as spreadsheets save them again."""

import re
from collections.abc import Iterable
from contextlib import suppress
from datetime import UTC, datetime
from typing import NamedTuple

from dateutil import parser

from monai_unc.errors import UncertaintyError
from monai_unc.runs.decisions import DAY_SECONDS

#: The parser fills in what a text leaves out. Between these two, such parts differ.
_EARLY, _LATE = datetime(2001, 1, 1), datetime(2002, 3, 3, 23, 59, 59)
_ADVICE = "write it as 2026-01-31 or 2026-01-31 14:05"


class Time(NamedTuple):
    """The start of the day, minute or second that a text names, and its length. That is 0 for a finer time."""

    start: datetime
    seconds: int


class TimeColumn:
    """Reads the cells of one column. A cell such as 31/01/2026 shows whether the day comes first in the others."""

    def __init__(self, cells: Iterable[str]) -> None:
        orders = [set(_readings(cell)) for cell in set(cells)]
        self._day_first = {order for found in orders if len(found) == 1 for order in found}

    def read(self, cell: str, where: str) -> Time:
        """A time without a zone is taken as this computer's."""
        readings = _readings(cell)
        if not readings:
            raise UncertaintyError(f"{where}: {cell!r} cannot be read as a date; {_ADVICE}.")
        if len(set(readings.values())) == 1:
            return next(iter(readings.values()))
        if len(self._day_first) != 1:
            raise UncertaintyError(f"{where}: in {cell!r} either the day or the month may come first; {_ADVICE}.")
        return readings[next(iter(self._day_first))]


def _readings(cell: str) -> dict[bool, Time]:
    """Read the cell with the day first and with the month first, as far as each is possible."""
    numbers = re.search(r"(?<![\d:./-])(\d\d?)([./-]) ?(\d\d?)\2 ?\d\d", cell)
    readings = {}
    for day_first in (False, True):
        with suppress(ValueError, OverflowError, OSError):
            if not numbers:
                readings[day_first] = _parse(cell, day_first=False)
            elif int(numbers[3 if day_first else 1]) <= 12 and (day_first or numbers[2] != "."):
                readings[day_first] = _parse(cell, day_first=day_first)
    return readings


def _parse(cell: str, *, day_first: bool) -> Time:
    text = re.sub(r"(?:UTC|GMT) ?(?=[+-]\d)", "", cell)  # the parser would turn the sign of UTC+1 round, as POSIX does
    start, end = (parser.parse(text, default=fill, dayfirst=day_first, tzinfos=_offset) for fill in (_EARLY, _LATE))
    if start.date() != end.date() or start.year < 1971 or re.fullmatch(r"\d{1,7}(?:[.,]\d+)?", cell):
        raise ValueError(cell)
    seconds = 0 if re.search(r":\d\d[.,]\d", cell) else round((end - start).total_seconds()) + 1
    return Time(start.astimezone() if seconds == DAY_SECONDS else start.astimezone(UTC), seconds)


def _offset(zone: str | None, seconds: int | None) -> int | None:
    """Refuse a zone's abbreviation, since CST or IST means several."""
    if zone and seconds is None:
        raise ValueError(zone)
    return seconds
