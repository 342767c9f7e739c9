"""What our configs call so that ``python -m monai.bundle run`` behaves as a command should."""

import difflib
import inspect
import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from types import TracebackType
from typing import Any

from fire.parser import DefaultParseValue
from monai.bundle import ConfigParser, ConfigWorkflow, run
from monai.utils import ensure_tuple

from monai_unc.cases.find import find_cases
from monai_unc.core.model import MODEL_SETTINGS
from monai_unc.core.scan_work import choose_device as device
from monai_unc.engine.evaluator import BATCH_FLAGS, BATCH_LISTS, UncertaintyEvaluator
from monai_unc.errors import UncertaintyError
from monai_unc.models.bundle.folder import settings_of
from monai_unc.models.bundle.loading import as_refusal, nearest_caller
from monai_unc.models.families import model_source
from monai_unc.models.segmenter import Segmenter
from monai_unc.records.results import ModelSource
from monai_unc.scans.case import Case


def current_workflow() -> ConfigWorkflow | None:
    """None where the config is evaluated by a parser alone."""
    workflow = nearest_caller(ConfigWorkflow)
    return workflow if workflow and workflow.parser is nearest_caller(ConfigParser) else None


def config_value(name: str) -> Any:
    """The value of an id, which the config need not declare for it to be set. None if it is not."""
    parser = nearest_caller(ConfigParser)
    return parser.get_parsed_content(name) if parser is not None and name in parser else None


#: The overlay keeps its own settings under this, so that they cannot overwrite a host's ids.
OVERLAY_PREFIX = "uncertainty#"


def _typed_options() -> dict[str, str]:
    """The options as they were typed, if this process is ``monai.bundle run``."""
    if getattr(sys.modules["__main__"].__spec__, "name", "") != "monai.bundle.__main__" or not current_workflow():
        return {}
    options = {}
    for word, following in zip(sys.argv, [*sys.argv[1:], ""], strict=True):
        if word.startswith("--"):
            name, equals, value = word[2:].partition("=")
            options[name.replace("-", "_").replace("::", "#")] = value if equals else following
    return options


def _typed_configs() -> tuple[str, ...]:
    typed = _typed_options().get("config_file")
    return ensure_tuple(DefaultParseValue(typed)) if typed else ()


def start() -> None:
    """End ``monai.bundle run`` with one sentence instead of a traceback, and refuse an option that nothing reads.

    MONAI takes any option as a new id, so ``--sample 5`` would silently run the default number.
    """
    if not (options := _typed_options()):
        return
    sys.excepthook = _one_sentence
    if not (configs := _typed_configs()):
        return
    content = ConfigParser.load_config_files(configs)
    nested = [OVERLAY_PREFIX + name for name in content.get(OVERLAY_PREFIX[:-1], ())]
    settings = _setting_ids(OVERLAY_PREFIX if nested else "").values()
    known = [*content, *nested, *settings, "series", *inspect.signature(run).parameters, "initialize", "finalize"]
    for option in options:
        name = "#".join(option.lstrip("+").split("#")[: 2 if option.startswith(OVERLAY_PREFIX) else 1])
        if name not in known and not re.search(rf"[@%]{re.escape(name)}\b", f"{options} {content}"):
            bare = name.removeprefix(OVERLAY_PREFIX)
            names = {each.removeprefix(OVERLAY_PREFIX): each for each in known}
            hints = [f"; did you mean --{names[each]}?" for each in difflib.get_close_matches(bare, names, n=1)]
            raise UncertaintyError(f"This bundle has no setting --{option}{hints[0] if hints else '.'}")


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
    series = [str(each) for each in ensure_tuple(config_value("series") or ())]
    return [] if source is None else find_cases(source, optional_path("output_dir", output_dir), series)


def bundle_root(name: str = "this bundle") -> str:
    """The folder of the workflow's first config, so that a copy of a bundle runs its own weights."""
    if (workflow := current_workflow()) is None:
        raise UncertaintyError(f"bundle_root is not set; set it to the folder of {name}.")
    folder = workflow.config_root_path.resolve()
    return str(folder.parent if folder.name == "configs" else folder)


def evaluator(
    segmenter: Segmenter, cases: Sequence[Case], handlers: Sequence[Any], prefix: str = ""
) -> UncertaintyEvaluator:
    """The evaluator for the config's ids. Every setting of a run may be one, whether or not the config lists it.

    Args:
        prefix: what stands before the ids of the recipe.
    """
    ids = _setting_ids(prefix)
    settings = {name: value for name, where in ids.items() if (value := config_value(where)) is not None}
    for name in {"policy", "recipe"} & settings.keys():
        settings[name] = path(ids[name], settings[name])
    return UncertaintyEvaluator(
        device=device(config_value("device")),
        cases=cases,
        segmenter=segmenter,
        output_dir=optional_path("output_dir", config_value("output_dir")),
        recipe={"recipe": settings.pop("recipe", None)},
        val_handlers=handlers,
        source=_model_source(prefix),
        **settings,
    )


def _model_source(prefix: str) -> ModelSource | None:
    if (workflow := current_workflow()) is None:
        return None
    names = ("activation", "mirror_axes", "classes") if prefix else settings_of(workflow.parser.get())
    settings = {name: config_value(prefix + name) for name in names if name != "device"}
    plain = {name: value for name, value in settings.items() if isinstance(value, str | int | float | list | dict)}
    return model_source(bundle_root(), plain)


def _setting_ids(prefix: str) -> dict[str, str]:
    bare = ("policy", "maps", *BATCH_LISTS, *BATCH_FLAGS)
    return {name: name if name in bare else prefix + name for name in (*MODEL_SETTINGS, *BATCH_LISTS, *BATCH_FLAGS)}
