"""The options that several commands share, and help that names what to type.

Each option is named as its argument of `load`. Typer reads a command's options from its signature, so `with_settings`
rewrites that signature to spare each command a copy of the shared ones.
"""

import functools
import inspect
import json
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperGroup

from monai_unc.errors import UncertaintyError
from monai_unc.inferers.settings import RecipeSettings

Model = Annotated[
    str,
    typer.Argument(
        metavar="MODEL",
        help="An nnU-Net trained-model folder, checkpoint or exported zip, a MONAI bundle, a MedSAM checkpoint, "
        "or one of our bundles: hippocampus, msd_prostate, msd_liver, medsam.",
    ),
]

Scans = Annotated[
    Path,
    typer.Argument(
        metavar="SCANS", help="A file, a folder of scans or of DICOM, a Decathlon dataset.json or a list of cases."
    ),
]
Series = Annotated[
    list[str] | None,
    typer.Option(
        metavar="TEXT", help="Take the DICOM series with this in its description. Give it once for each channel."
    ),
]
Export = Annotated[
    str | None, typer.Option(metavar="KINDS", help="Also write dicom for a PACS, slicer for viewers, or dicom,slicer.")
]


def _option_type(annotation: Any) -> type:
    """Return the type of a setting's option: its own for numbers and switches, and text for all else."""
    return next((kind for kind in (bool, int, float) if annotation in (kind, kind | None)), str)


#: For each panel of the help, each option's type and text.
_SETTINGS: dict[str, dict[str, tuple[type, str]]] = {
    "Recipe": {
        "recipe": (
            Path,
            "How the samples are drawn: a file from `tune`, a run.json, or the word papers for the papers' slower "
            "recipe. The options below win over it.",
        ),
        **{
            name: (_option_type(field.annotation), field.description)
            for name, field in RecipeSettings.model_fields.items()
            if field.description
        },
    },
    "Any model": {
        "device": (str, "cpu, cuda or cuda:N. Default: CUDA where there is one."),
        "cpu_kernels": (bool, "Allow OpenVINO on a CPU, which changes results by rounding. Default: on."),
        "compile": (
            bool,
            "Compile the network for speed, which changes results by rounding. Default: once the work repays it.",
        ),
    },
    "nnU-Net and MedSAM": {
        "checkpoint": (
            str,
            "For nnU-Net: final (default), best or a file's name in each fold. "
            "For MedSAM: a .pth, a hub-format folder or a name on the hub, instead of the official weights.",
        )
    },
    "nnU-Net": {
        "folds": (str, "The folds to use, such as 0,1 or all. Default: every numbered fold."),
        "trust_trainer": (str, "The name of an unknown trainer that you know to keep the network of the plans."),
        "trust_intensities": (bool, "Run scans whose values seem to have other units than the training scans'."),
        "orientation": (str, "The axis order that the model was trained on, such as RAS, or stored."),
        "mirroring": (bool, "Average over mirrored copies. --no-mirroring is nnU-Net's --disable_tta. Default: on."),
        "window_step": (
            float,
            "The step between windows as a share of their size, nnU-Net's -step_size. Default: 0.5.",
        ),
        "model_dir": (Path, "For msd_prostate and msd_liver: your own model instead of the official one."),
        "configuration": (
            str,
            "Which model of a zip or of the official weights, such as 2d. Official default: 3d_fullres.",
        ),
    },
    "MedSAM": {
        "boxes": (Path, "A CSV or JSON file of boxes, or a rough mask or a folder of them."),
        "preprocess": (
            str,
            "How pictures are prepared: medsam or sam. It is needed unless the checkpoint shows which.",
        ),
        "window": (str, "The grey window: LEVEL,WIDTH, or abdomen, lung, bone, brain or percentile."),
        "box_jitter": (float, "Move each side of a box by up to this share of its size. Default: 0."),
    },
    "MONAI bundle": {
        "activation": (str, "softmax or sigmoid, where the postprocessing does not show it."),
        "mirror_axes": (str, "Axes that the network was trained to see mirrored, such as 0,1. Default: none."),
        "classes": (str, 'Each output channel\'s labels as JSON, such as {"core": [1, 4], "rim": 2}.'),
    },
}
_METAVARS = {int: "N", float: "NUMBER", str: "TEXT", Path: "PATH"}
#: The options that are parsed as JSON, each with the template that makes its text a JSON document.
_AS_JSON = {"mirror_axes": "[{}]", "classes": "{}"}


def with_settings(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command every shared option, and hand it those that were given as its ``settings`` argument."""
    shared = [
        inspect.Parameter(
            name,
            inspect.Parameter.KEYWORD_ONLY,
            default=None,
            annotation=Annotated[
                kind | None,
                typer.Option(metavar=_METAVARS.get(kind), help=text, rich_help_panel=panel, show_default=False),
            ],
        )
        for panel, options in _SETTINGS.items()
        for name, (kind, text) in options.items()
    ]

    @functools.wraps(command)
    def wrapper(**arguments: Any) -> None:
        values = {parameter.name: arguments.pop(parameter.name) for parameter in shared}
        given = {name: value for name, value in values.items() if value is not None}
        for name in _AS_JSON.keys() & given.keys():
            try:
                given[name] = json.loads(_AS_JSON[name].format(given[name].strip("[]")))
            except json.JSONDecodeError:
                raise typer.BadParameter(f"{given[name]!r} cannot be read as {name}; see --help.") from None
        command(settings=given, **arguments)

    specific = [parameter for name, parameter in inspect.signature(command).parameters.items() if name != "settings"]
    wrapper.__signature__ = inspect.Signature(specific + shared)  # type: ignore[attr-defined]
    wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in specific + shared}
    return wrapper


def _without_types(parameters: list[Any]) -> list[Any]:
    """Keep the help from showing the types of arguments, and a placeholder after switches."""
    for parameter in parameters:
        if parameter.param_type_name == "argument":
            parameter.display_type_rich = lambda ctx: None
        elif parameter.is_flag:
            parameter.metavar = ""
    return parameters


class PlainGroup(TyperGroup):
    def get_params(self, ctx: Any) -> list[Any]:
        return _without_types(super().get_params(ctx))


class PlainCommand(TyperCommand):
    def invoke(self, ctx: Any) -> Any:
        """End the command on an `UncertaintyError` with its message and exit code, instead of a traceback."""
        try:
            return super().invoke(ctx)
        except UncertaintyError as error:
            typer.echo(f"Error: {error}", err=True)
            raise typer.Exit(error.exit_code) from None

    def get_params(self, ctx: Any) -> list[Any]:
        return _without_types(super().get_params(ctx))

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        """List the parts of the usage line: the arguments, the required options, and then ``[OPTIONS]``."""
        parameters: list[Any] = [parameter for parameter in self.params if not getattr(parameter, "hidden", False)]
        arguments = [parameter for parameter in parameters if parameter.param_type_name == "argument"]
        required_options = [parameter for parameter in parameters if parameter.required and parameter not in arguments]
        return [
            *(argument.metavar if argument.required else f"[{argument.metavar}]" for argument in arguments),
            *(f"{option.opts[-1]} {option.metavar}" for option in required_options),
            "[OPTIONS]",
        ]
