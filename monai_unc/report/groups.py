"""Which of the list's other columns the cohort's charts can be grouped by."""

import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence

from monai_unc.runs.paths import without_folders

MOST_GROUPS = 12
NOT_GIVEN, OTHERS = "not given", "others"

_YEAR = r"(?P<year>(?:19|20)\d\d)"
_DATES = (
    re.compile(rf"{_YEAR}[-/.]?(?P<month>0[1-9]|1[0-2])[-/.]?(?:0[1-9]|[12]\d|3[01])(?:[ T].*)?"),
    re.compile(rf"\d\d?\.(?P<month>\d\d?)\.{_YEAR}(?: .*)?"),
    re.compile(rf"\d\d?[-/]\d\d?[-/]{_YEAR}(?: .*)?"),  # the month may come first or second
)


def groupings(cases: Sequence[str], columns: Mapping[str, Mapping[str, str]]) -> dict[str, list[str]]:
    """For each such column, each case's group. A column with a value of its own for each case, such as a patient's
    name, makes no groups, and so stays out of the page."""
    headings = dict.fromkeys(heading for case in cases for heading in columns.get(case, {}))
    cells = {
        heading: [without_folders(columns.get(case, {}).get(heading, "")) for case in cases] for heading in headings
    }
    return {heading: groups for heading, values in cells.items() if (groups := _groups(values))}


def _groups(values: list[str]) -> list[str] | None:
    """Dates go by day, month or year, whichever first gives few enough groups."""
    coarser: list[Callable[[str], str]] = [str, _month, _year]
    for coarsen in coarser:
        groups = [coarsen(each) or NOT_GIVEN for each in values]
        given = [each for each in groups if each != NOT_GIVEN]
        if 1 < len(set(groups)) <= MOST_GROUPS and len(set(given)) < len(given):
            return groups
    counts = Counter(filter(None, values))
    if not MOST_GROUPS < len(counts) <= len(values) / 5:
        return None
    common = dict(counts.most_common(MOST_GROUPS - 1))
    return [each if each in common else OTHERS if each else NOT_GIVEN for each in values]


def _date(value: str) -> dict[str, str]:
    return next((match.groupdict() for each in _DATES if (match := each.fullmatch(value))), {})


def _month(value: str) -> str:
    date = _date(value)
    return f"{date['year']}-{int(date['month']):02}" if "month" in date else _year(value)


def _year(value: str) -> str:
    return _date(value).get("year", value)
