"""Starting a bundle's workflow for whatever the user calls a model. ``monai.bundle run`` runs the same configs."""

import json
import logging
import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from monai.bundle import ConfigWorkflow

from monai_unc.engine.launch import OVERLAY_PREFIX
from monai_unc.errors import UncertaintyError, as_refusal
from monai_unc.models.bundle.folder import check_parts, inference_config, read_config
from monai_unc.models.bundle.loading import Loading
from monai_unc.models.medsam.loader import is_sam_checkpoint
from monai_unc.models.nnunet.folder import is_nnunet_model, not_a_model
from monai_unc.resources import BUNDLES


def literal(value: Any) -> Any:
    """A config value that stays text: MONAI evaluates a leading ``$``, ``@`` or ``%``, and rewrites every ``#``."""
    if isinstance(value, str | Path):
        return f"$__import__('os').fsdecode(bytes.fromhex('{os.fsencode(value).hex()}'))"
    if isinstance(value, dict):
        return f"$__import__('json').loads({literal(json.dumps(value))[1:]})"
    if isinstance(value, list):
        return [literal(each) for each in value]
    return value


def _bundle_for(model: str) -> tuple[Path, dict[str, Any]]:
    """The bundle's folder, and the settings that the model implies."""
    path = Path(model)
    if is_nnunet_model(path):
        return BUNDLES / "nnunet", {"model_dir": path}
    if inference_config(path):
        return path, {}
    if is_sam_checkpoint(path):
        return BUNDLES / "medsam", {"checkpoint": path}
    names = sorted(each.name for each in BUNDLES.iterdir() if inference_config(each))
    if model in names:
        return BUNDLES / model, {}
    if path.exists():
        raise UncertaintyError(not_a_model(path if path.is_dir() else path.parent))
    raise UncertaintyError(f"The model {model} is neither a file, a folder nor one of our bundles: {', '.join(names)}.")


def _configure(model: str, settings: Mapping[str, Any]) -> ConfigWorkflow:
    root, implied = _bundle_for(model)
    configs = [str(inference_config(root))]
    own = read_config(Path(configs[0]))
    foreign = "monai_unc." not in str(own.get("evaluator"))
    if foreign:
        check_parts(own, Path(configs[0]))
        configs.append(str(BUNDLES / "overlay" / "uncertainty.json"))
        sys.path.insert(1, str(root.resolve()))  # MONAI does this only after `initialize`, which may need its scripts
    logging.getLogger("monai.bundle.workflows").setLevel(logging.CRITICAL)
    workflow = ConfigWorkflow(configs, logging_file=False, workflow_type="infer")
    workflow.parser["handlers"] = workflow.parser.get("handlers", [])
    given = {name: value for name, value in settings.items() if value is not None}
    for name, value in {"bundle_root": root.resolve(), **implied, **given}.items():
        key = OVERLAY_PREFIX + name if foreign and name in workflow.parser[OVERLAY_PREFIX[:-1]] else name
        if key not in workflow.parser:
            raise UncertaintyError(f"--{name.replace('_', '-')} does not apply to the model {model}.")
        workflow.parser[key] = literal(value)
    return workflow


@contextmanager
def opened(model: str, settings: Mapping[str, Any]) -> Iterator[ConfigWorkflow]:
    """The initialised workflow. Settings are ids of our bundles; those that are None keep their defaults."""
    try:
        workflow = _configure(model, settings)
        workflow.initialize()
        yield workflow
        workflow.finalize()
    except Exception as error:
        if refusal := as_refusal(error):
            raise refusal from None
        raise
    finally:
        Loading.close_any()


def run_workflow(model: str, settings: Mapping[str, Any]) -> None:
    with opened(model, settings) as workflow:
        workflow.run()
