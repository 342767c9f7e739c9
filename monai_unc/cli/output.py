"""What the commands print."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import typer
from rich import box
from rich.console import Console
from rich.table import Table

if TYPE_CHECKING:
    from monai_unc.records.results import CaseRecord, Estimate, Evaluation


def _print_table(columns: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    table = Table(*columns, box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, collapse_padding=True)
    for row in rows:
        table.add_row(*row)
    Console(markup=False, emoji=False, width=160).print(table)


def _figure(value: float | None) -> str:
    return "-" if value is None else f"{value:.3f}"


def print_verdicts(records: Iterable["CaseRecord"]) -> None:
    """Print a table of the cases' flags and main scores, with the most doubtful first."""
    from monai_unc.review.page.worklist import most_doubtful_first

    answers = {True: "yes", False: "no", None: "-"}
    scores = ("risk", "fiu_od")
    rows = [
        [
            record.case,
            answers[record.review],
            answers[record.unfamiliar],
            *(_figure(record.scores[name]) for name in scores),
        ]
        for record in most_doubtful_first(records)
    ]
    _print_table(["case", "review", "unfamiliar", *scores], rows)


def print_evaluation(evaluation: "Evaluation") -> None:
    def cell(estimate: "Estimate") -> str:
        p_value = next(iter(estimate.p_against.values()), None)
        interval = "" if estimate.low is None else f" [{_figure(estimate.low)}, {_figure(estimate.high)}]"
        counted = "" if estimate.total is None else f"{estimate.count} of {estimate.total}: "
        star = "*" if p_value is not None and p_value < 0.05 else ""
        return counted + _figure(estimate.value) + interval + star

    for run, counts in evaluation.counts.items():
        typer.echo(f"{run}: {', '.join(f'{count} {name}' for name, count in counts.items())}")
    if evaluation.structures:
        typer.echo(f"These figures are about {', '.join(evaluation.structures)} alone.")
    for title, table in evaluation.tables.items():
        if table:
            typer.echo()
            rows = [[name, *map(cell, row.values())] for name, row in table.items()]
            _print_table([title, *next(iter(table.values()))], rows)
    typer.echo("\n[95% interval]; * differs from the one-pass baseline, or from no change, with p < 0.05.")


def print_tuning(tuning: dict[str, Any]) -> None:
    """Print the first ten recipes of a search, and say if its time ran out."""
    figures = ("average_precision", "uce_near", "uce_std", "drift", "seconds_per_sample")
    rows = []
    for row in tuning["table"][:10]:
        where = [row["placement"], str(row["rate"])] if row["dropout"] in ("frequency", "signal") else ["-", "-"]
        cells = [_figure(row[name]) for name in figures]
        rows.append([row["dropout"], *where, str(row["tta"]), str(row["cases"]), *cells])
    _print_table(["dropout", "placement", "rate", "tta", "cases", *figures], rows)
    if not tuning["finished"]:
        typer.echo("The time ran out; run the same command again to go on from here.")
