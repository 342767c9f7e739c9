"""What our configs call so that ``python -m monai.bundle run`` behaves as a command should."""

import difflib
import os
import sys
from pathlib import Path
from types import TracebackType
from typing import Any

import torch
from fire.parser import DefaultParseValue
from monai.utils import ensure_tuple

from monai_unc.errors import UncertaintyError, as_refusal
from monai_unc.io.cases import find_cases
from monai_unc.io.names import Case
from monai_unc.resources import BUNDLES
from monai_unc.sampling.recipe import Recipe

_SETTINGS = (
    *Recipe.model_fields,
    *(
        "recipe",
        "policy",
        "maps",
        "resume",
        "overwrite",
        "model_dir",
        "dataset_dir",
        "output_dir",
        "folds",
        "orientation",
    ),
    *("configuration", "checkpoint", "boxes", "preprocess", "window", "box_jitter"),
)
#: What the overlay keeps under ``uncertainty#``.
OVERLAY_SETTINGS = (*Recipe.model_fields, "recipe", "activation", "mirror_axes", "classes")
OVERLAY_PREFIX = "uncertainty#"


def _typed_options() -> dict[str, str]:
    """The options as they were typed, if this process is ``monai.bundle run``."""
    if getattr(sys.modules["__main__"].__spec__, "name", "") != "monai.bundle.__main__":
        return {}
    options = {}
    for word, following in zip(sys.argv, [*sys.argv[1:], ""], strict=True):
        if word.startswith("--"):
            name, equals, value = word[2:].partition("=")
            options[name.replace("-", "_").replace("::", "#")] = value if equals else following
    return options


def start(overlay: bool = False) -> None:
    """End ``monai.bundle run`` with one sentence instead of a traceback, and refuse a mistyped setting.

    MONAI takes any option as a new id, so ``--sample 5`` would silently run 30 samples.
    """
    if not (options := _typed_options()):
        return
    sys.excepthook = _one_sentence
    for option in options:
        if overlay:
            _check_overlay_option(option)
        elif option not in _SETTINGS and "#" not in option and option != "preprocessing":
            for meant in difflib.get_close_matches(option, _SETTINGS, n=1, cutoff=0.8):
                raise UncertaintyError(f"There is no setting --{option}; did you mean --{meant}?")


def _check_overlay_option(option: str) -> None:
    if option in ("samples", "views", "dropout", "placement", "rate", "tta", "recipe"):
        raise UncertaintyError(f"With the overlay, --{option} is written --{OVERLAY_PREFIX}{option}.")
    name = option.removeprefix(OVERLAY_PREFIX)
    if name != option and name.partition("#")[0] not in (*OVERLAY_SETTINGS, "segmenter"):
        raise UncertaintyError(f"There is no setting --{option}; {OVERLAY_PREFIX} takes {', '.join(OVERLAY_SETTINGS)}.")


def _one_sentence(kind: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
    if cause := as_refusal(error):
        print(f"Error: {cause}", file=sys.stderr)
        sys.exit(cause.exit_code)
    sys.__excepthook__(kind, error, traceback)


def optional_path(option: str, value: Any) -> Path | None:
    """A path setting. ``monai.bundle run`` turns ``2024_01`` into a number and cuts at ``#``, so ask what was typed."""
    typed = _typed_options().get(option, "")
    if typed and not typed.startswith(("$", "@", "%", "--")):
        parsed = DefaultParseValue(typed)
        quoted = typed[0] == typed[-1] and typed[0] in "'\""
        return Path(parsed if quoted else typed)
    if value is not None and (not isinstance(value, str | os.PathLike) or value == ""):
        raise UncertaintyError(f"{option} is {value!r}, but must be a path.")
    return None if value is None else Path(value)


def path(option: str, value: Any) -> Path:
    found = optional_path(option, value)
    if found is None:
        raise UncertaintyError(f"{option} is not set; pass --{option}.")
    return found


def cases(dataset_dir: Any, output_dir: Any) -> list[Case]:
    source = optional_path("dataset_dir", dataset_dir)
    return [] if source is None else find_cases(source, optional_path("output_dir", output_dir))


def bundle_root(name: str | None = None) -> str:
    """The bundle whose config came first on the command line; or else ours of that name, or the working folder."""
    typed = _typed_options().get("config_file")
    if not typed:
        return str(BUNDLES / name) if name else "."
    folder = Path(ensure_tuple(DefaultParseValue(typed))[0]).resolve().parent
    return str(folder.parent if folder.name == "configs" else folder)


def device(name: str | torch.device | None = None) -> torch.device:
    """The named device. By default CUDA where there is one, and under ``torchrun`` this rank's own."""
    gpus = torch.cuda.device_count()
    if name is None:
        return torch.device("cuda", int(os.environ.get("LOCAL_RANK", "0")) % gpus) if gpus else torch.device("cpu")
    valid = ["cpu", *["cuda"] * bool(gpus), *(f"cuda:{index}" for index in range(gpus))]
    if str(name) not in valid:
        raise UncertaintyError(f"device is {str(name)!r}, but this machine has only {', '.join(valid)}.")
    return torch.device(name)
