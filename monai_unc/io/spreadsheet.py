"""Reading a list as spreadsheets and people save it: an Excel workbook, or a CSV."""

import csv
import io
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path

import openpyxl
from bs4 import UnicodeDammit

from monai_unc.errors import UncertaintyError, first_line
from monai_unc.records.results import LeftOut

_WORKBOOKS = (".xlsx", ".xlsm")
ENDINGS = (".csv", ".tsv", ".txt", *_WORKBOOKS)

#: What no Western text has, and what Cyrillic or Greek looks like in Windows-1252: three characters in a row that are
#: not ASCII, or a word of accented letters alone, other than the few such as the French "à".
_NOT_WESTERN = re.compile(r"[^\0-\xa0]{3,}|(?<![^\W\d_])(?!(?<!\S)[àáåéíø]\s)[À-ÖØ-öø-ÿ]+(?![^\W\d_])")

#: A row's line number and cells.
_Line = tuple[int, list[str]]


@dataclass(frozen=True)
class ListLayout:
    """What tells one kind of list from the text around it.

    Attributes:
        header: completes "has no header with ...".
        is_header: whether a row's cells, taken as column names, are the list's header.
        is_entry: whether a row, keyed by column name, holds what an entry of the list does.
    """

    header: str
    is_header: Callable[[Collection[str]], bool]
    is_entry: Callable[[Mapping[str, str]], bool]


@dataclass
class Sheet:
    """The content of a list below its header.

    Attributes:
        rows: each row's line number, and its cells by lower-case column name.
        comments: the rows that were left out as comments.
        headings: each column name as it was typed.
        delimiter: None for a workbook.
    """

    rows: list[tuple[int, dict[str, str]]] = field(default_factory=list)
    comments: list[LeftOut] = field(default_factory=list)
    headings: dict[str, str] = field(default_factory=dict)
    delimiter: str | None = None


def read_sheet(path: Path, layout: ListLayout) -> Sheet:
    """Read the rows below a list's header. Titles may stand above it; empty rows and repeated headers are skipped."""
    try:
        content = path.read_bytes()
    except OSError as error:
        raise UncertaintyError(f"Cannot read {path}: {error.strerror}.") from None
    parse = _from_workbook if path.suffix.lower() in _WORKBOOKS else _from_csv
    sheet = parse(path, content, layout)
    if sheet is None:
        raise UncertaintyError(f"{path} has no header with {layout.header}.")
    return sheet


def _from_workbook(path: Path, content: bytes, layout: ListLayout) -> Sheet | None:
    try:
        pages = {
            page.title: [list(map(_cell_text, row)) for row in page.values]
            for page in openpyxl.load_workbook(io.BytesIO(content), data_only=True).worksheets
        }
    except Exception as error:  # zipfile, the XML parser and openpyxl each have their own kinds
        raise UncertaintyError(f"{path} is not an Excel workbook ({first_line(error)}); save it again.") from None
    lists = {title: sheet for title, rows in pages.items() if (sheet := _sheet(path, enumerate(rows, 1), layout))}
    if len(lists) > 1:
        raise UncertaintyError(f"{path} has a list on each of the sheets {', '.join(lists)}; keep only one of them.")
    return next(iter(lists.values()), None)


def _cell_text(value: object) -> str:
    """Return a workbook cell's value as text. A date loses the midnight that Excel stores with it."""
    if isinstance(value, datetime):
        return str(value).removesuffix(" 00:00:00")
    return "" if value is None else str(value)


def _from_csv(path: Path, content: bytes, layout: ListLayout) -> Sheet | None:
    """Parse a CSV with the first of comma, semicolon and tab that gives it a header."""
    text = _decode(path, content)
    sheets = (_sheet(path, _csv_lines(path, text, delimiter), layout, delimiter) for delimiter in ",;\t")
    return next(filter(None, sheets), None)


def _decode(path: Path, content: bytes) -> str:
    """Decode a list. A Windows code page does not name itself, so text that is not plainly Western is refused."""
    decoded = UnicodeDammit(content, user_encodings=["utf-8", "windows-1252"])
    text = decoded.unicode_markup or ""
    encoding = decoded.original_encoding or "utf-8"
    is_western = encoding == "windows-1252" and not _NOT_WESTERN.search(text)
    is_unicode = encoding.startswith("utf") and not decoded.contains_replacement_characters
    if text and not (is_unicode or is_western):
        raise UncertaintyError(
            f"{path} is not UTF-8 text, and its letters cannot be told for sure; save it as CSV UTF-8 or as a workbook."
        )
    return text


def _csv_lines(path: Path, text: str, delimiter: str) -> Iterator[_Line]:
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True)
    line = 1
    try:
        for cells in reader:
            yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise UncertaintyError(f"{path}, line {line}: {first_line(error)}; is a quote left open?") from None


def _sheet(path: Path, lines: Iterable[_Line], layout: ListLayout, delimiter: str | None = None) -> Sheet | None:
    """Collect the rows below the first line that is a header, or return None if no line is one."""
    header: list[str] | None = None
    sheet = Sheet(delimiter=delimiter)
    for line, raw in lines:
        cells = [cell.strip() for cell in raw]
        names = [column_name(cell) for cell in cells]
        if header is None and layout.is_header(names):
            header, sheet.headings = names, dict(zip(names, cells, strict=True))
        if header is None:
            continue
        where = f"{path}, line {line}"
        if delimiter and _swallows_entries(cells, header, delimiter, layout):
            raise UncertaintyError(f"{where}: a quote is left open and takes in the rows below; close or remove it.")
        if not any(cells) or names == header:
            continue
        if not re.match(r"#(\s|$)", cells[0]):
            sheet.rows.append((line, _row(where, header, cells)))
        elif any(cells[1:]) and layout.is_entry(dict(zip(header, cells, strict=False))):
            raise UncertaintyError(
                f"{where}: {cells[0]!r} could be a name or the start of a comment; remove the # or the row."
            )
        else:
            sheet.comments.append(LeftOut.of(where, "comments"))
    return None if header is None else sheet


def _swallows_entries(cells: list[str], header: list[str], delimiter: str, layout: ListLayout) -> bool:
    """Whether a cell's further lines read as entries of the list, as they do after a quote that was left open."""
    for cell in cells:
        for text in cell.splitlines()[1:]:
            parts = [part.strip(' "') for part in text.split(delimiter)]
            if layout.is_entry(dict(zip(header, parts, strict=False))):
                return True
    return False


def _row(where: str, header: list[str], cells: list[str]) -> dict[str, str]:
    """Key a row's cells by column name, with empty cells for those that it lacks."""
    if any(cells[len(header) :]):
        raise UncertaintyError(f"{where}: there are more cells than columns; quote cells with commas.")
    row: dict[str, str] = {}
    for name, cell in zip(header, cells + [""] * len(header), strict=False):
        if name and row.setdefault(name, cell) != cell:
            raise UncertaintyError(f"{where}: two columns are named {name}.")
    return row


def column_name(heading: str) -> str:
    """Bring a heading into the form in which ``Scan date`` and ``scan_date`` are the same."""
    return re.sub(r"[\s_-]+", "_", heading.strip().lower())
