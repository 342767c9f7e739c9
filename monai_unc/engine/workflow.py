"""Starting a bundle's workflow for whatever the user calls a model. ``monai.bundle run`` runs the same configs."""

import logging
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from monai.bundle import ConfigWorkflow

from monai_unc.errors import UncertaintyError, root_cause
from monai_unc.models.nnunet.folder import is_nnunet_folder, not_a_model
from monai_unc.resources import BUNDLES


def literal(value: Any) -> Any:
    """A config value that stays text: MONAI evaluates a leading ``$``, ``@`` or ``%``, and rewrites every ``#``."""
    if isinstance(value, str | Path):
        return f"$__import__('os').fsdecode(bytes.fromhex('{os.fsencode(value).hex()}'))"
    if isinstance(value, list):
        return [literal(each) for each in value]
    return value


def _bundle_for(model: str) -> tuple[Path, dict[str, Any]]:
    path = Path(model)
    if is_nnunet_folder(path):
        return BUNDLES / "nnunet", {"model_dir": path}
    if (path / "configs" / "inference.json").is_file():
        return path, {}
    names = sorted(each.parents[1].name for each in BUNDLES.glob("*/configs/inference.json"))
    if model in names:
        return BUNDLES / model, {}
    if path.is_dir():
        raise UncertaintyError(not_a_model(path))
    raise UncertaintyError(f"The model {model} is neither a folder nor one of our bundles: {', '.join(names)}.")


@contextmanager
def opened(model: str, settings: Mapping[str, Any]) -> Iterator[ConfigWorkflow]:
    """The initialised workflow. Settings are ids of our bundles; those that are None keep their defaults."""
    root, implied = _bundle_for(model)
    logging.getLogger("monai.bundle.workflows").setLevel(logging.ERROR)
    workflow = ConfigWorkflow(str(root / "configs" / "inference.json"), logging_file=False, workflow_type="infer")
    given = {name: value for name, value in settings.items() if value is not None}
    for name, value in {"bundle_root": root.resolve(), **implied, **given}.items():
        if name not in workflow.parser:
            raise UncertaintyError(f"--{name.replace('_', '-')} does not apply to the model {model}.")
        workflow.parser[name] = literal(value)
    try:
        workflow.initialize()
        yield workflow
        workflow.finalize()
    except RuntimeError as error:
        if isinstance(cause := root_cause(error), UncertaintyError):
            raise cause from None
        raise


def run_workflow(model: str, settings: Mapping[str, Any]) -> None:
    with opened(model, settings) as workflow:
        workflow.run()
