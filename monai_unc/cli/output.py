"""What the commands print."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import typer
from rich import box
from rich.console import Console
from rich.table import Table

from monai_unc.errors import UncertaintyError

if TYPE_CHECKING:
    from monai_unc.io.records import CaseRecord


@contextmanager
def one_sentence() -> Iterator[None]:
    """End with the refusal's sentence and exit code instead of a traceback."""
    try:
        yield
    except UncertaintyError as error:
        typer.echo(f"Error: {error}", err=True)
        raise typer.Exit(error.exit_code) from None


def print_scores(records: Iterable["CaseRecord"]) -> None:
    listed = list(records)
    table = Table("case", "status", *listed[0].scores, box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for record in sorted(listed, key=lambda each: (each.status == "ok", -(each.scores["fiu_od"] or 0))):
        cells = ["-" if value is None else f"{value:.3f}" for value in record.scores.values()]
        table.add_row(record.case, record.status, *cells)
    Console(markup=False, width=100).print(table)
