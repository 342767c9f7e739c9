"""The commands."""

from pathlib import Path
from typing import Annotated

import typer

from monai_unc.cli import options
from monai_unc.cli.output import one_sentence, print_scores

app = typer.Typer(
    help="Uncertainty maps and scores for a trained segmentation model, without retraining.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


@app.command()
def demo(
    output: Annotated[Path, typer.Option("--output", "-o", help="Output folder.")] = Path("monai-unc-demo"),
) -> None:
    """Run the embedded hippocampus model on four small scans. Works offline."""
    from monai_unc.engine.demo import run_demo

    with one_sentence():
        print_scores(run_demo(output))
    typer.echo("A higher fiu_od means a less certain mask. The model has never seen anything like `cerebellum`.")
    typer.echo(f"Masks, maps and scores.csv are in {output.resolve()}")


@app.command()
def run(
    context: typer.Context,
    model: options.Model,
    dataset_dir: Annotated[
        Path, typer.Argument(metavar="SCANS", help="A file, a folder, a Decathlon dataset.json or a CSV of cases.")
    ],
    output_dir: Annotated[Path, typer.Option("--output", "-o", help="Output folder.")],
    maps: Annotated[
        str | None, typer.Option(help="More maps, separated by commas: mean, std, entropy, mutual_information, range.")
    ] = None,
    resume: Annotated[bool, typer.Option("--resume", help="Keep complete cases; do the rest.")] = False,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace an earlier run's results.")] = False,
    recipe: options.RecipeFile = None,
    samples: options.Samples = None,
    views: options.Views = None,
    dropout: options.Dropout = None,
    placement: options.Placement = None,
    rate: options.Rate = None,
    tta: options.Tta = None,
    seed: options.Seed = None,
    sites: options.Sites = None,
    fft_axes: options.FftAxes = None,
    folds: options.Folds = None,
    orientation: options.Orientation = None,
    device: options.Device = None,
) -> None:
    """Give each scan the model's mask, uncertainty maps and scores."""
    from monai_unc.engine.workflow import run_workflow

    with one_sentence():
        run_workflow(model, {name: value for name, value in context.params.items() if name != "model"})
