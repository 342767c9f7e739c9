"""The commands. Each parses its arguments, calls the package, and prints the outcome."""

from importlib import metadata
from pathlib import Path
from typing import Annotated, Any

import typer

from monai_unc.cli.options import Export, Model, PlainCommand, PlainGroup, Scans, Series, with_settings
from monai_unc.cli.output import print_evaluation, print_tuning, print_verdicts
from monai_unc.cli.process import importing
from monai_unc.errors import UncertaintyError
from monai_unc.files import BUNDLES
from monai_unc.quality.fitting import defaults

Run = Annotated[Path, typer.Argument(metavar="OUT", help="The output folder of a finished run.")]
Runs = Annotated[list[Path], typer.Argument(metavar="OUT...", help="The output folders of finished runs.")]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace an earlier output file of this command.")]
Patients = Annotated[
    str | None,
    typer.Option(
        metavar="PATTERN",
        help="A regular expression for the part of a case's name that names its patient, or each if every scan is of "
        "another patient. Default: from the DICOM headers or the list's patient column.",
    ),
]
Structures = Annotated[
    str | None,
    typer.Option(metavar="NAMES", help="Judge only these classes, separated by commas. The mask stays whole."),
]
MaxVolumeError = Annotated[
    str | None,
    typer.Option(
        metavar="SHARE",
        help="A mask is also bad if a class's volume is off by more: one share for all, or such as 0.15,tumour=0.3.",
    ),
]
MaxDistance = Annotated[
    str | None,
    typer.Option(
        metavar="MM",
        help="A mask is also bad if a class's 95th-percentile surface distance is larger: one for all, or such as "
        "5,liver=10.",
    ),
]
_LABELS = typer.Option(metavar="DIR", help="A folder with a label image for each case, or for some.")

app = typer.Typer(
    cls=PlainGroup,
    help="Find the masks of a trained segmentation model that a person should look at, and show where. "
    "Start with `demo`, or with `run` on your own scans.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


def _warn(sentence: str) -> None:
    typer.echo(sentence, err=True)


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
        from monai_unc.apps.batch.run import run_demo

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
    structures: Structures = None,
    maps: Annotated[
        str | None,
        typer.Option(
            metavar="NAMES",
            help="Also write these maps, separated by commas: mean, std, entropy, mutual_information, range.",
        ),
    ] = None,
    masks: Annotated[
        Path | None,
        typer.Option(metavar="FOLDER", help="Check these masks from elsewhere, named as their cases, with the model."),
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
        from monai_unc.apps.batch.run import run_batch

    flags: dict[str, Any] = {"resume": resume, "overwrite": overwrite, "retry": retry, "export": export}
    flags |= {"series": series or (), "columns": columns, "watch": settle if watch else None}
    run_batch(model, scans, output, policy=policy, structures=structures, maps=maps, masks=masks, **flags, **settings)


@app.command(cls=PlainCommand)
@with_settings
def check(
    settings: dict[str, Any],
    model: Model,
    scan: Annotated[Path, typer.Argument(metavar="SCAN", help="One scan.")],
    series: Series = None,
) -> None:
    """Try a model on one scan, and say where dropout acts, how well the maps fit and how long a case takes."""
    from monai_unc.apps.check import check
    from monai_unc.model import load
    from monai_unc.runs.search import find_cases

    case = find_cases(scan, series=series or ())[0]
    typer.echo("\n".join(check(load(model, **settings), case)))


@app.command(cls=PlainCommand)
@with_settings
def tune(
    settings: dict[str, Any],
    model: Model,
    scans: Scans,
    labels: Annotated[Path, _LABELS],
    output: Annotated[Path, typer.Option("--output", "-o", metavar="FILE", help="The recipe to write.")] = Path(
        "recipe.json"
    ),
    objective: Annotated[
        str, typer.Option(metavar="NAME", help="What to make best: average_precision, uce_near or uce_std.")
    ] = "average_precision",
    max_drift: Annotated[
        float, typer.Option(metavar="DICE", help="The largest change in mean Dice under sampling.")
    ] = 0.01,
    minutes: Annotated[
        float, typer.Option("--minutes", metavar="MINUTES", help="The time budget. Run the command again to go on.")
    ] = 30,
    series: Series = None,
    overwrite: Overwrite = False,
) -> None:
    """Search for the sampling recipe that suits your model, on labelled scans. Settings that you give stay fixed."""
    from monai_unc.apps.evaluation.tune import Search, journal_of, tune
    from monai_unc.model import load
    from monai_unc.runs.sealed import OutputFile
    from monai_unc.runs.search import find_cases

    file = OutputFile.at(output, "recipe", "tuning")
    file.check(overwrite=overwrite, continuing=journal_of(file.path).exists())
    search = Search(objective, max_drift, minutes, frozenset(settings))
    cases = find_cases(scans, series=series or ())
    content = tune(load(model, **settings), cases, labels, file, search, _warn)
    print_tuning(content["tuning"])
    typer.echo(f"The first row is now in {file.path}; pass it to `run` with --recipe.")


@app.command(cls=PlainCommand)
def calibrate(
    runs: Runs,
    output: Annotated[Path, typer.Option("--output", "-o", metavar="FILE", help="The policy to write.")] = Path(
        "policy.json"
    ),
    labels: Annotated[Path | None, _LABELS] = None,
    miss_rate: Annotated[
        float | None,
        typer.Option(
            metavar="SHARE",
            help=f"The share of new scans that may pass unflagged with a bad mask. Default: {defaults.MISS_RATE}.",
        ),
    ] = None,
    min_dice: Annotated[
        str | None,
        typer.Option(
            metavar="DICE",
            help="A mask is bad if a class has a lower Dice: one for all, or such as 0.7,tumour=0.5. "
            "Default: 0.7, and less for a class that the model seldom brings that far.",
        ),
    ] = None,
    max_volume_error: MaxVolumeError = None,
    max_distance: MaxDistance = None,
    structures: Structures = None,
    patients: Patients = None,
    false_alarm: Annotated[
        float, typer.Option(metavar="SHARE", help="The share of ordinary scans that may be called unfamiliar.")
    ] = defaults.FALSE_ALARM,
    scores: Annotated[
        str | None,
        typer.Option(metavar="NAMES", help="Compare only these scores of the whole case, separated by commas."),
    ] = None,
    overwrite: Overwrite = False,
) -> None:
    """Make a policy, which flags cases, from runs on ordinary scans. With labels, it bounds the misses."""
    from monai_unc.apps.calibration.calibrate import Goals, calibrate
    from monai_unc.runs.sealed import OutputFile

    file = OutputFile.at(output, "policy", "false_alarm")
    file.check(overwrite=overwrite)
    policy, notes = calibrate(
        *runs,
        goals=Goals(min_dice, max_volume_error, max_distance, miss_rate, false_alarm),
        structures=structures,
        patients=patients,
        scores=None if scores is None else scores.replace(",", " ").split(),
        labels=labels,
    )
    notes += file.write(policy.as_text())
    typer.echo("\n".join([*notes, f"The policy is in {file.path}; pass it to `run` or `report` with --policy."]))


@app.command(cls=PlainCommand)
def evaluate(
    run: Run,
    more_ood: Annotated[list[Path] | None, typer.Argument(hidden=True, metavar="")] = None,
    labels: Annotated[Path | None, _LABELS] = None,
    ood: Annotated[
        list[Path] | None, typer.Option(metavar="RUN...", help="One or more runs on unfamiliar scans.")
    ] = None,
    compare: Annotated[
        list[Path] | None, typer.Option(metavar="RUN", help="A run of another recipe on the same cases.")
    ] = None,
    policy: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Flag the cases with this policy first, without changing their files."),
    ] = None,
    pass_rate: Annotated[
        float, typer.Option(metavar="SHARE", help="The share of OUT's cases that pass the threshold.")
    ] = 0.8,
    min_dice: Annotated[
        str | None,
        typer.Option(metavar="DICE", help="What counts as a bad mask, as for `calibrate`. Default: as in the policy."),
    ] = None,
    max_volume_error: MaxVolumeError = None,
    max_distance: MaxDistance = None,
    structures: Structures = None,
    patients: Patients = None,
) -> None:
    """Measure a saved run against labels, reviewers' decisions and unfamiliar scans."""
    from monai_unc.apps.batch.remake import remake_report
    from monai_unc.apps.evaluation.evaluate import evaluate
    from monai_unc.quality.limits import AskedLimits
    from monai_unc.quality.policy import Policy
    from monai_unc.records.names import EVALUATION_FILE, REPORT_FILE
    from monai_unc.runs.folder import RunFolder

    if more_ood and (compare or not ood):
        raise UncertaintyError(f"It is unclear what {more_ood[0]} is; put --ood or --compare before each folder.")
    evaluation = evaluate(
        run,
        labels=labels,
        ood=[*(ood or []), *(more_ood or [])],
        compare=compare or [],
        policy=Policy.load(policy) if policy else None,
        pass_rate=pass_rate,
        limits=AskedLimits(min_dice, max_volume_error, max_distance),
        structures=structures,
        patient_pattern=patients,
    )
    sentences = remake_report(RunFolder(run), evaluation=evaluation, on_wait=_warn)
    print_evaluation(evaluation)
    for sentence in sentences:
        typer.echo(sentence)
    typer.echo(f"These figures and each case's are in {run / EVALUATION_FILE}, and the curves in {REPORT_FILE}.")


@app.command(cls=PlainCommand)
def report(
    runs: Runs,
    policy: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Flag the cases anew, also in their JSON and scores.csv.")
    ] = None,
    decisions: Annotated[
        list[Path] | None,
        typer.Option(
            metavar="FILE", help="The report's export of a review, to add to the run. Give it once for each file."
        ),
    ] = None,
    reader: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="The reader of those decisions that name none.")
    ] = None,
    export: Export = None,
    columns: Annotated[
        str | None,
        typer.Option(metavar="NAMES", help="Of the list's columns that the run holds, show these and drop the rest."),
    ] = None,
    structures: Structures = None,
    audit: Annotated[
        int | None, typer.Option(metavar="N", help="Add a random sample of so many unflagged cases to the worklist.")
    ] = None,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="FILE", help="The overview to write. For several runs: overview.html."),
    ] = None,
) -> None:
    """Remake a run's page, and add a policy, a review or an export to it. Of several runs, also chart an overview."""
    from monai_unc.apps.batch.remake import remake_report
    from monai_unc.quality.policy import Policy
    from monai_unc.records.names import REPORT_FILE
    from monai_unc.review.export.cases import choose_exports
    from monai_unc.review.page.overview import check_overview_path, write_overview
    from monai_unc.runs.folder import RunFolder

    if reader and not decisions:
        raise UncertaintyError("--reader names the reader of a file of decisions; pass --decisions too.")
    if reader and len(set(reader)) > 1:
        raise UncertaintyError("--reader applies to all the files; run the command once for each reader.")
    folders = list({run.resolve(): RunFolder(run) for run in runs}.values())
    if decisions and (files := [run for run in runs if run.is_file()]):
        raise UncertaintyError(f"{files[0]} is a file and no run; put --decisions before each file of decisions.")
    if decisions and len(folders) > 1:
        raise UncertaintyError("Decisions belong to one run; give --decisions with that run alone.")
    if overview := output or (Path("overview.html") if len(folders) > 1 else None):
        check_overview_path(overview)
    for folder in folders:
        folder.require_a_run()
    for folder in folders:
        sentences = remake_report(
            folder,
            Policy.load(policy) if policy else None,
            decisions=decisions or (),
            reader=reader[0] if reader else "",
            exports=choose_exports(export),
            columns=columns,
            audit=audit,
            structures=structures,
            on_wait=_warn,
        )
        typer.echo("\n".join([*sentences, f"The report is in {folder.path / REPORT_FILE}"]))
    if overview:
        write_overview(folders, overview)
        typer.echo(f"The overview is in {overview}")


@app.command(cls=PlainCommand)
def release(
    run: Run,
    output: Annotated[Path, typer.Option("--output", "-o", metavar="FINAL", help="The folder of the release.")],
    export: Annotated[
        str | None, typer.Option(metavar="KIND", help="dicom also writes each mask as a DICOM Segmentation.")
    ] = None,
    include_unchecked: Annotated[
        bool,
        typer.Option(
            "--include-unchecked", help="Also release unread masks although no policy or audit bounds how many are bad."
        ),
    ] = False,
) -> None:
    """Write the masks that may be used after the review, and a table that accounts for every case."""
    from monai_unc.apps.batch.remake import release_run
    from monai_unc.review.export.cases import choose_exports
    from monai_unc.runs.folder import RunFolder

    exports = choose_exports(export)
    sentences = release_run(RunFolder(run), output, exports, _warn, include_unchecked=include_unchecked)
    typer.echo("\n".join(sentences))


@app.command(cls=PlainCommand)
def bundles(
    name: Annotated[str | None, typer.Argument(metavar="NAME", help="One bundle, such as nnunet.")] = None,
) -> None:
    """Print the folder of the packaged bundles, or of one, for `python -m monai.bundle run`."""
    names = sorted(folder.name for folder in BUNDLES.iterdir() if folder.is_dir())
    if name not in (None, *names):
        raise UncertaintyError(f"There is no bundle named {name!r}; the names are {', '.join(names)}.")
    typer.echo(BUNDLES / (name or ""))


@app.command(cls=PlainCommand)
def download(
    name: Annotated[str | None, typer.Argument(metavar="NAME", help="Leave it out to list the names.")] = None,
) -> None:
    """Fetch a public data set or weight file into the cache, and print its folder."""
    from monai_unc.io.downloads import download, manifest, manifest_names

    if name is None:
        for available in manifest_names():
            typer.echo(f"{available:22}{manifest(available).title}")
    else:
        typer.echo(download(name))
