"""The commands that turn scores into a decision: ``tune``, ``calibrate``, ``evaluate`` and ``report``."""

from pathlib import Path
from typing import Annotated, Any

import typer

from monai_unc.calibration import defaults
from monai_unc.cli.options import Export, Model, Scans, Series, with_model_settings, with_settings
from monai_unc.cli.output import one_sentence, print_evaluation, print_tuning, rehearsal_progress
from monai_unc.errors import UncertaintyError

Run = Annotated[Path, typer.Argument(metavar="OUT", help="The output folder of a finished run.")]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace an earlier output file of this command.")]
Patients = Annotated[
    str | None,
    typer.Option(metavar="PATTERN", help="A regular expression for the part of a case's name that names its patient."),
]
_LABELS = typer.Option(metavar="DIR", help="A folder with a label image for each case, or for some.")


def _warn(sentence: str) -> None:
    typer.echo(sentence, err=True)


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
    from monai_unc.cases.find import find_cases
    from monai_unc.core.loading import load
    from monai_unc.evaluation.tune import Search, journal_of, tune
    from monai_unc.runs.sealed import OutputFile

    with one_sentence():
        file = OutputFile.at(output, "recipe", "tuning")
        file.check(overwrite=overwrite, continuing=journal_of(file.path).exists())
        search = Search(objective, max_drift, minutes, frozenset(settings))
        cases = find_cases(scans, series=series or ())
        content = tune(load(model, **settings), cases, labels, file, search, _warn)
    print_tuning(content["tuning"])
    typer.echo(f"The first row is now in {file.path}; pass it to `run` with --recipe.")


@with_model_settings
def calibrate(
    settings: dict[str, Any],
    runs: Annotated[list[Path], typer.Argument(metavar="OUT...", help="The output folders of finished runs.")],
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
    patients: Patients = None,
    false_alarm: Annotated[
        float, typer.Option(metavar="SHARE", help="The share of ordinary scans that may be called unfamiliar.")
    ] = defaults.FALSE_ALARM,
    model: Annotated[
        str | None, typer.Option("--model", metavar="MODEL", help="Where the run's model is now, for the rehearsal.")
    ] = None,
    minutes: Annotated[
        float,
        typer.Option(
            "--minutes",
            metavar="MINUTES",
            help="The time for rehearsing where masks go wrong; 0 for none. Run the command again to go on.",
        ),
    ] = defaults.MINUTES,
    scores: Annotated[
        str | None,
        typer.Option(metavar="NAMES", help="Compare only these scores of the whole case, separated by commas."),
    ] = None,
    overwrite: Overwrite = False,
) -> None:
    """Make a policy, which flags cases, from runs on ordinary scans. With labels, it bounds the misses."""
    from monai_unc.calibration.calibrate import Goals, calibrate
    from monai_unc.calibration.learning import Rehearsal
    from monai_unc.calibration.rehearsal import is_unfinished, journal_of
    from monai_unc.runs.sealed import OutputFile

    with one_sentence(), rehearsal_progress() as progress:
        file = OutputFile.at(output, "policy", "false_alarm")
        journal = journal_of(file.path)
        file.check(overwrite=overwrite, continuing=is_unfinished(journal))
        policy, notes = calibrate(
            *runs,
            goals=Goals(min_dice, miss_rate, false_alarm),
            patients=patients,
            scores=None if scores is None else scores.replace(",", " ").split(),
            labels=labels,
            rehearsal=Rehearsal(model, settings, minutes, journal, progress),
        )
        notes += file.write(policy.as_text())
    typer.echo("\n".join([*notes, f"The policy is in {file.path}; pass it to `run` or `report` with --policy."]))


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
    patients: Patients = None,
) -> None:
    """Measure a saved run against labels, reviewers' decisions and unfamiliar scans."""
    from monai_unc.evaluation.evaluate import evaluate
    from monai_unc.policy.stored import Policy
    from monai_unc.report.remake import remake_report
    from monai_unc.runs.folder import RunFolder
    from monai_unc.runs.layout import EVALUATION_FILE, REPORT_FILE

    with one_sentence():
        if more_ood and (compare or not ood):
            raise UncertaintyError(f"It is unclear what {more_ood[0]} is; put --ood or --compare before each folder.")
        evaluation = evaluate(
            run,
            labels=labels,
            ood=[*(ood or []), *(more_ood or [])],
            compare=compare or [],
            policy=Policy.load(policy) if policy else None,
            pass_rate=pass_rate,
            min_dice=min_dice,
            patient_pattern=patients,
        )
        sentences = remake_report(RunFolder(run), evaluation=evaluation, on_wait=_warn)
    print_evaluation(evaluation)
    for sentence in sentences:
        typer.echo(sentence)
    typer.echo(f"These figures and each case's are in {run / EVALUATION_FILE}, and the curves in {REPORT_FILE}.")


def report(
    run: Run,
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
) -> None:
    """Remake a run's page, and add a policy, a review or an export to it. This does not need the model."""
    from monai_unc.export.cases import choose_exports
    from monai_unc.policy.stored import Policy
    from monai_unc.report.remake import remake_report
    from monai_unc.runs.folder import RunFolder
    from monai_unc.runs.layout import REPORT_FILE

    with one_sentence():
        if reader and not decisions:
            raise UncertaintyError("--reader names the reader of a file of decisions; pass --decisions too.")
        if reader and len(set(reader)) > 1:
            raise UncertaintyError("--reader applies to all the files; run the command once for each reader.")
        sentences = remake_report(
            RunFolder(run),
            Policy.load(policy) if policy else None,
            decisions=decisions or (),
            reader=reader[0] if reader else "",
            exports=choose_exports(export),
            columns=columns,
            on_wait=_warn,
        )
    typer.echo("\n".join([*sentences, f"The report is in {run / REPORT_FILE}"]))
