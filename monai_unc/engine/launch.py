"""What our configs call so that ``python -m monai.bundle run`` behaves as a command should.

MONAI gives a config's expressions no access to the parser or the workflow that evaluates them, and an expression cannot
refer to an id that may be missing. So these functions find both among their callers on the stack. They read
``sys.argv`` because Fire converts the options, and MONAI merges them into the config without keeping which they were.
"""

import difflib
import inspect
import os
import re
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from types import TracebackType
from typing import Any

from fire.parser import DefaultParseValue
from monai.bundle import ConfigParser, ConfigWorkflow, run
from monai.utils import ensure_tuple

from monai_unc.devices import choose_device as device
from monai_unc.engine.evaluator import BATCH_FLAGS, BATCH_LISTS, UncertaintyEvaluator
from monai_unc.errors import UncertaintyError
from monai_unc.inferers.recipe import Recipe
from monai_unc.inferers.settings import MAX_SAMPLES
from monai_unc.io.case import Case
from monai_unc.model import MODEL_SETTINGS
from monai_unc.models.bundle.folder import settings_of
from monai_unc.models.bundle.loading import as_refusal, nearest_caller
from monai_unc.models.families import model_source
from monai_unc.models.segmenter import Segmenter
from monai_unc.records.results import ModelSource
from monai_unc.runs.search import find_cases

#: The overlay keeps its own settings under this, so that they cannot overwrite a host's ids.
OVERLAY_PREFIX = "uncertainty#"
#: Ids that are read even if no config declares them.
_OPTIONAL_IDS = ("dataset_dir", "series", "initialize", "finalize")


def current_workflow() -> ConfigWorkflow | None:
    """Return the workflow that is evaluating the config, or None if a parser alone does."""
    workflow = nearest_caller(ConfigWorkflow)
    return workflow if workflow and workflow.parser is nearest_caller(ConfigParser) else None


def config_value(name: str) -> Any:
    """Return the value of an id in the running config, or None if it is not set. It need not be declared there."""
    parser = nearest_caller(ConfigParser)
    return parser.get_parsed_content(name) if parser is not None and name in parser else None


def typed_options() -> dict[str, str]:
    """Return the options as they were typed, by id, or none unless this process is ``monai.bundle run``."""
    if getattr(sys.modules["__main__"].__spec__, "name", "") != "monai.bundle.__main__" or not current_workflow():
        return {}
    options = {}
    for word, following in zip(sys.argv, [*sys.argv[1:], ""], strict=True):
        if word.startswith("--"):
            name, equals, value = word[2:].partition("=")
            options[name.replace("-", "_").replace("::", "#")] = value if equals else following
    return options


def _typed_configs() -> tuple[str, ...]:
    """Return the files that were given as ``--config_file``."""
    typed = typed_options().get("config_file")
    return ensure_tuple(DefaultParseValue(typed)) if typed else ()


def start() -> None:
    """End ``monai.bundle run`` with one sentence instead of a traceback, and refuse an option that nothing reads.

    MONAI takes any option as a new id, so ``--sample 5`` would silently run the default number.
    """
    if not (options := typed_options()):
        return
    sys.excepthook = _one_sentence
    if not (configs := _typed_configs()):
        return
    content = ConfigParser.load_config_files(configs)
    nested = [OVERLAY_PREFIX + name for name in content.get(OVERLAY_PREFIX[:-1], ())]
    settings = _setting_ids(OVERLAY_PREFIX if nested else "").values()
    valid_ids = [*content, *nested, *settings, *_OPTIONAL_IDS, *inspect.signature(run).parameters]
    for option in options:
        name = "#".join(option.lstrip("+").split("#")[: 2 if option.startswith(OVERLAY_PREFIX) else 1])
        if name not in valid_ids and not re.search(rf"[@%]{re.escape(name)}\b", f"{options} {content}"):
            bare = name.removeprefix(OVERLAY_PREFIX)
            names = {valid_id.removeprefix(OVERLAY_PREFIX): valid_id for valid_id in valid_ids}
            matches = difflib.get_close_matches(bare, names, n=1)
            ending = f"; did you mean --{names[matches[0]]}?" if matches else "."
            raise UncertaintyError(f"This bundle has no setting --{option}{ending}")


def _one_sentence(kind: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
    """Print a user's mistake as one sentence, and any other error with its traceback, as `sys.excepthook`."""
    if cause := as_refusal(error):
        print(f"Error: {cause}", file=sys.stderr)
        sys.exit(cause.exit_code)
    sys.__excepthook__(kind, error, traceback)


def optional_path(option: str, value: Any) -> Path | None:
    """Return a setting as a path, or None if it is not set.

    ``monai.bundle run`` turns ``2024_01`` into a number and cuts at ``#``, so what was typed wins over ``value``.
    """
    typed = typed_options().get(option, "")
    if typed and not typed.startswith(("$", "@", "%", "--")):
        parsed = DefaultParseValue(typed)
        quoted = typed[0] == typed[-1] and typed[0] in "'\""
        return Path(parsed if quoted else typed)
    if value is not None and (not isinstance(value, str | os.PathLike) or value == ""):
        raise UncertaintyError(f"{option} is {value!r}, but must be a path.")
    return None if value is None else Path(value)


def path(option: str, value: Any) -> Path:
    """Return a setting as a path, as `optional_path` does, but refuse one that is not set."""
    given = optional_path(option, value)
    if given is None:
        raise UncertaintyError(f"{option} is not set; pass --{option}.")
    return given


def cases(dataset_dir: Any, output_dir: Any) -> list[Case]:
    """Find the cases in ``dataset_dir``. There are none while it is not set."""
    source = optional_path("dataset_dir", dataset_dir)
    series = [str(description) for description in ensure_tuple(config_value("series") or ())]
    return [] if source is None else find_cases(source, optional_path("output_dir", output_dir), series)


def bundle_root(name: str = "this bundle") -> str:
    """Return the bundle folder of the workflow's first config, so that a copy of a bundle runs its own weights."""
    if (workflow := current_workflow()) is None:
        raise UncertaintyError(f"bundle_root is not set; set it to the folder of {name}.")
    folder = workflow.config_root_path.resolve()
    return str(folder.parent if folder.name == "configs" else folder)


def large_file(name: str) -> Path | None:
    """Return a file of the bundle's ``large_files.yml`` if MONAI has downloaded it into the bundle, or else None."""
    with suppress(RuntimeError):  # a parser alone does not know the bundle's folder
        if (file := Path(config_value("bundle_root"), name)).is_file():
            return file
    return None


def evaluator(
    segmenter: Segmenter,
    cases: Sequence[Case],
    handlers: Sequence[Any],
    prefix: str = "",
    sampling: Mapping[str, Any] | None = None,
) -> UncertaintyEvaluator:
    """Build the evaluator from the config's ids. Any setting of a run may be an id, even if the config omits it.

    Args:
        prefix: what stands before the ids of the recipe.
        sampling: the model's default recipe, as the config shows it. Only what has been changed in it counts as set.
    """
    ids = _setting_ids(prefix)
    settings = {name: value for name, where in ids.items() if (value := config_value(where)) is not None}
    settings = _changed(sampling or {}, segmenter, prefix) | settings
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


def _changed(sampling: Mapping[str, Any], segmenter: Segmenter, prefix: str) -> dict[str, Any]:
    """Return the shown settings that were typed, or that differ from the model's defaults.

    The rest must give way to a policy, a recipe file and a resumed run, and must leave an unknown network's rate open.
    """
    defaults, typed = Recipe(**segmenter.recipe_defaults), typed_options()

    def is_changed(name: str, value: Any) -> bool:
        shown = Recipe(**{"samples": MAX_SAMPLES, name: value})  # whether there are enough for `views` is checked later
        return f"{prefix}sampling#{name}" in typed or getattr(shown, name) != getattr(defaults, name)

    given = {name: value for name, value in sampling.items() if name != "_desc_" and value is not None}
    return {name: value for name, value in given.items() if is_changed(name, value)}


def _model_source(prefix: str) -> ModelSource | None:
    """Describe the running bundle and its plain settings for the run's record, or return None without a workflow."""
    if (workflow := current_workflow()) is None:
        return None
    names = ("activation", "mirror_axes", "classes") if prefix else settings_of(workflow.parser.get())
    settings = {name: config_value(prefix + name) for name in names if name != "device"}
    plain = {name: value for name, value in settings.items() if isinstance(value, str | int | float | list | dict)}
    return model_source(bundle_root(), plain)


def _setting_ids(prefix: str) -> dict[str, str]:
    """Map each setting of a run to its id in the config. Those of the recipe and the model take the prefix."""
    bare = ("policy", "structures", "maps", *BATCH_LISTS, *BATCH_FLAGS)
    return {name: name if name in bare else prefix + name for name in (*MODEL_SETTINGS, *BATCH_LISTS, *BATCH_FLAGS)}
