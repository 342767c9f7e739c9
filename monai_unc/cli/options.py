"""The options that several commands share. Each has the name of its id in the bundles; None means not given."""

from pathlib import Path
from typing import Annotated, Any

import typer


def _recipe(text: str) -> Any:
    return typer.Option(help=text, rich_help_panel="Recipe", show_default=False)


def _model(text: str) -> Any:
    return typer.Option(help=text, rich_help_panel="Model", show_default=False)


Model = Annotated[str, typer.Argument(help="An nnU-Net trained-model folder, or the name of one of our bundles.")]

RecipeFile = Annotated[Path | None, _recipe("A recipe.json or run.json. The options below win over it.")]
Samples = Annotated[int | None, _recipe("Monte-Carlo samples. Default: 30.")]
Views = Annotated[int | None, _recipe("Distinct TTA views that the samples share. Default: one each.")]
Dropout = Annotated[str | None, _recipe("frequency (default), signal, native or none.")]
Placement = Annotated[str | None, _recipe("encoder, decoder (default) or global.")]
Rate = Annotated[float | None, _recipe("Probability of dropping. Default: 0.08.")]
Tta = Annotated[str | None, _recipe("full (default), flip or none.")]
Seed = Annotated[int | None, _recipe("Default: 0.")]
Sites = Annotated[str | None, _recipe("Modules that dropout follows, separated by commas, instead of a placement.")]
FftAxes = Annotated[str | None, _recipe("auto (default), all or in_plane.")]

Folds = Annotated[str | None, _model("nnU-Net folds, such as 0,1 or all. Default: every numbered fold.")]
Orientation = Annotated[str | None, _model("The axis order that an nnU-Net was trained on, such as RAS, or stored.")]
Device = Annotated[str | None, _model("cpu, cuda or cuda:N. Default: CUDA where there is one.")]
