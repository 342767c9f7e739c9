"""The commands."""

from importlib import metadata
from pathlib import Path
from typing import Annotated, Any

import typer

from monai_unc.cli import decide
from monai_unc.cli.help import PlainCommand, PlainGroup
from monai_unc.cli.options import Export, Model, Scans, Series, with_settings
from monai_unc.cli.output import one_sentence, print_check, print_verdicts
from monai_unc.cli.process import importing
from monai_unc.errors import UncertaintyError
from monai_unc.resources import BUNDLES

app = typer.Typer(
    cls=PlainGroup,
    help="Find the masks of a trained segmentation model that a person should look at, and show where. "
    "Start with `demo`, or with `run` on your own scans.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


def _print_version(asked: bool) -> None:
    if asked:
        typer.echo(f"monai-unc {metadata.version('monai-unc')}")
        raise typer.Exit


@app.callback()
def main(
    version: Annotated[
        bool, typer.Option("--version", help="Print the version.", callback=_print_version, is_eager=True)
    ] = False,
) -> None:
    pass


@app.command(cls=PlainCommand)
def demo(
    output: Annotated[Path, typer.Option("--output", "-o", metavar="OUT", help="The folder for the results.")] = Path(
        "monai-unc-demo"
    ),
) -> None:
    """Run the embedded hippocampus model on four small scans. Works offline."""
    with importing():
        from monai_unc.batch.demo import run_demo

    with one_sentence():
        print_verdicts(run_demo(output))
    typer.echo("\nAll four images are unfamiliar, as they average many brains. Only doubtful masks need review.")
    typer.echo(f"Open {output.resolve() / 'report.html'}; the masks and maps lie beside it.")


@app.command(cls=PlainCommand)
@with_settings
def run(
    settings: dict[str, Any],
    model: Model,
    scans: Scans,
    output: Annotated[Path, typer.Option("--output", "-o", metavar="OUT", help="The folder for the results.")],
    policy: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Flag the cases with this policy from `calibrate`.")
    ] = None,
    maps: Annotated[
        str | None,
        typer.Option(
            metavar="NAMES",
            help="Also write these maps, separated by commas: mean, std, entropy, mutual_information, range.",
        ),
    ] = None,
    resume: Annotated[bool, typer.Option("--resume", help="Keep the finished cases in OUT, and do the rest.")] = False,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace an earlier run's results.")] = False,
    retry: Annotated[bool, typer.Option("--retry", help="Also try scans that have killed the process twice.")] = False,
    series: Series = None,
    export: Export = None,
    columns: Annotated[
        str | None,
        typer.Option(
            metavar="NAMES",
            help="Carry these columns of the list of cases into scores.csv and the page, separated by commas.",
        ),
    ] = None,
    watch: Annotated[bool, typer.Option("--watch", help="Keep running, and take scans as they arrive.")] = False,
    settle: Annotated[
        float,
        typer.Option(
            min=0, metavar="SECONDS", help="With --watch: a scan is complete once it has not changed for so long."
        ),
    ] = 2,
) -> None:
    """Give each scan the model's mask, uncertainty maps and scores, and write a page for reviewing them."""
    with importing():
        from monai_unc.batch.run import run_batch

    flags: dict[str, Any] = {"resume": resume, "overwrite": overwrite, "retry": retry, "export": export}
    flags |= {"series": series or (), "columns": columns, "watch": settle if watch else None}
    with one_sentence():
        run_batch(model, scans, output, policy=policy, maps=maps, **flags, **settings)


@app.command(cls=PlainCommand)
@with_settings
def check(
    settings: dict[str, Any],
    model: Model,
    scan: Annotated[Path, typer.Argument(metavar="SCAN", help="One scan.")],
    series: Series = None,
) -> None:
    """Try a model on one scan, and say where dropout acts, how well the maps fit and how long a case takes."""
    from monai_unc.cases.find import find_cases
    from monai_unc.core.check import check
    from monai_unc.core.loading import load

    with one_sentence():
        case = find_cases(scan, series=series or ())[0]
        print_check(check(load(model, **settings), case))


for command in (decide.tune, decide.calibrate, decide.evaluate, decide.report):
    app.command(cls=PlainCommand)(command)


@app.command(cls=PlainCommand)
def bundles(
    name: Annotated[str | None, typer.Argument(metavar="NAME", help="One bundle, such as nnunet.")] = None,
) -> None:
    """Print the folder of the packaged bundles, or of one, for `python -m monai.bundle run`."""
    names = sorted(each.name for each in BUNDLES.iterdir() if each.is_dir())
    with one_sentence():
        if name not in (None, *names):
            raise UncertaintyError(f"There is no bundle named {name!r}; the names are {', '.join(names)}.")
    typer.echo(BUNDLES / (name or ""))


@app.command(cls=PlainCommand)
def download(
    name: Annotated[str | None, typer.Argument(metavar="NAME", help="Leave it out to list the names.")] = None,
) -> None:
    """Fetch a public data set or weight file into the cache, and print its folder."""
    from monai_unc.downloads.cache import download, manifest, manifest_names

    with one_sentence():
        if name is None:
            for each in manifest_names():
                typer.echo(f"{each:22}{manifest(each).title}")
        else:
            typer.echo(download(name))
