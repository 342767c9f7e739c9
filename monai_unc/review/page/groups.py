"""Dividing cases into groups by a column of the list of cases, such as a scanner or a date."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import date, datetime

from monai_unc.runs.sharing import without_folders

_MOST_GROUPS = 12
NOT_GIVEN, _OTHERS = "not given", "others"

#: The lengths of a day, a month and a year, as in ``2026-01-31``.
DAY, MONTH, _YEAR = 10, 7, 4
_DATE = re.compile(r"(\d{8}|\w{1,9}[-/. ]+\w{1,9}[-/., ]+\d{1,4})(?:[ T,].*)?")
_UNAMBIGUOUS = ("%Y-%m-%d", "%Y%m%d", "%d-%b-%Y", "%d-%B-%Y", "%b-%d-%Y", "%B-%d-%Y", "%d-%b-%y")
#: The other formats, by whether their day comes first.
_FORMATS = {True: ("%d-%m-%Y", "%d-%m-%y"), False: ("%m-%d-%Y", "%m-%d-%y")}


def groupings(cases: Sequence[str], columns: Mapping[str, Mapping[str, str]]) -> dict[str, list[str]]:
    """Return each case's group under each column of the list of cases that divides the cases into groups.

    A column with a different value for each case, such as a patient's name, makes no groups, and so stays out of the
    page.
    """
    headings = dict.fromkeys(heading for case in cases for heading in columns.get(case, {}))
    by_heading = {}
    for heading in headings:
        cells = [without_folders(columns.get(case, {}).get(heading, "")) for case in cases]
        if groups := _groups(cells):
            by_heading[heading] = groups
    return by_heading


def _groups(values: list[str]) -> list[str] | None:
    """Return the group of each of a column's cells, or None if the column does not divide the cases usefully.

    Dates go by day, month or year, whichever first gives few enough groups. Where many values recur, the rarer ones
    share a group.
    """
    for length in (DAY, MONTH, _YEAR):
        dates = dates_in(values, length)
        groups = [dates.get(value, value) or NOT_GIVEN for value in values]
        given = [group for group in groups if group != NOT_GIVEN]
        if 1 < len(set(groups)) <= _MOST_GROUPS and len(set(given)) < len(given):
            return groups
    counts = Counter(filter(None, values))
    if not _MOST_GROUPS < len(counts) <= len(values) / 5:
        return None
    common = dict(counts.most_common(_MOST_GROUPS - 1))
    return [(value if value in common else _OTHERS) if value else NOT_GIVEN for value in values]


def dates_in(cells: Sequence[str], length: int) -> dict[str, str]:
    """Map each of a column's cells that is a date to the first ``length`` characters of its ISO form.

    A cell such as 31/01/2026 shows whether the day comes first in the others. If no cell shows it, such dates keep
    their text as days, and otherwise go by year.
    """
    readings = {cell: found for cell in set(cells) if (found := _readings(cell))}
    orders = {day_first for found in readings.values() if len(found) == 1 for day_first in found}
    possible = {
        cell: {str(day) for day_first, day in found.items() if len(orders) != 1 or day_first in orders}
        for cell, found in readings.items()
    }
    if any(len(days) > 1 for days in possible.values()):
        if length == DAY:
            return {}
        length = _YEAR
    return {cell: min(days)[:length] for cell, days in possible.items()}


def _readings(cell: str) -> dict[bool, date]:
    """Parse a date in each order of day and month that is possible. The key is True where the day comes first."""
    if not (match := _DATE.fullmatch(cell)):
        return {}
    text = match[1]
    found: dict[bool, date] = {}
    for day_first, formats in _FORMATS.items():
        for form in _UNAMBIGUOUS + (formats if day_first or "." not in text else ()):
            with suppress(ValueError):
                day = datetime.strptime(re.sub(r"[-/., ]+", "-", text), form).date()
                if 1900 <= day.year < 2100:
                    found.setdefault(day_first, day)
    return found
