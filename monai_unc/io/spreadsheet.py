"""Reading a CSV as spreadsheets and people save it."""

import csv
import io
import re
from collections.abc import Callable, Collection
from pathlib import Path

from monai_unc.errors import UncertaintyError, first_line
from monai_unc.io.text import read_text


def column_name(cell: str) -> str:
    return re.sub(r"[\s_-]+", "_", cell.strip().lower())


def read_rows(
    path: Path, is_header: Callable[[Collection[str]], bool], wanted: str
) -> list[tuple[int, dict[str, str]]]:
    """Each row with its line number, keyed by lower-case column name.

    The header is the first row that ``is_header`` accepts under a comma, semicolon or tab, so titles may stand
    above it. Empty rows, ``#`` comments and repeats of the header are skipped.

    Args:
        wanted: completes "has no header with ...".
    """
    text = read_text(path)
    for delimiter in ",;\t":
        reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
        header: list[str] | None = None
        rows = []
        try:
            for raw in reader:
                cells = [cell.strip() for cell in raw]
                names = [column_name(cell) for cell in cells]
                if header is None:
                    header = names if is_header(names) else None
                elif any(cells) and names != header and not re.match(r"#(\s|$)", cells[0]):
                    rows.append((reader.line_num, _row(path, reader.line_num, header, cells)))
        except csv.Error as error:
            raise UncertaintyError(f"{path}, line {reader.line_num}: {first_line(error)}.") from None
        if header is not None:
            return rows
    raise UncertaintyError(f"{path} has no header with {wanted}.")


def _row(path: Path, line: int, header: list[str], cells: list[str]) -> dict[str, str]:
    if any(cells[len(header) :]):
        raise UncertaintyError(f"{path}, line {line}: there are more cells than columns; quote cells with commas.")
    row: dict[str, str] = {}
    for name, cell in zip(header, cells + [""] * len(header), strict=False):
        if name and row.setdefault(name, cell) != cell:
            raise UncertaintyError(f"{path}, line {line}: two columns are named {name}.")
    return row
