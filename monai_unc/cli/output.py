"""What the commands print."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import typer
from rich import box
from rich.console import Console
from rich.table import Table

from monai_unc.errors import UncertaintyError, dimensions

if TYPE_CHECKING:
    from monai_unc.engine.check import Check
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


def print_check(check: "Check") -> None:
    spacing = " x ".join(f"{step:.3g}" for step in check.spacing)
    sites = [f"{name} ({dimensions(shape)})" for name, shape in check.sites.items()]
    masks = "no mask to compare" if check.mask_dice is None else f"mask Dice {check.mask_dice:.3f}"
    drift = [f"{name} {change:+.1%}" for name, change in check.drift.items()]
    rows = {
        "Network grid": [f"{dimensions(check.shape)} voxels of {spacing} mm"],
        "Sites that fired": sites or ["none"],
        "FFT axes": [", ".join(check.fft_axes) or "none"],
        "Round trip": [f"image correlation {check.image_correlation:.3f}, {masks} (1 is a perfect overlay)"],
        "Volume drift": [f"{', '.join(drift)} over {check.samples} samples" if drift else "the mask is empty"],
        "Time per case": [f"about {check.seconds:.0f} s"],
    }
    for title, lines in rows.items():
        typer.echo(f"{title:18}" + f"\n{'':18}".join(lines))
    if any(abs(change) > 0.1 for change in check.drift.values()):
        typer.echo("Sampling changes a volume by over 10%. The mask is unaffected; a lower --rate gives truer maps.")
