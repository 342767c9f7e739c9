"""From whatever the user calls a model to its `Segmenter`.

MONAI takes seconds to import and an nnU-Net needs none of it, so the modules for bundles are imported on first use.
"""

import inspect
import os
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch
from pydantic_core import to_jsonable_python
from torch import nn

from monai_unc.errors import UncertaintyError
from monai_unc.models.medsam.loader import is_sam_checkpoint, load_medsam
from monai_unc.models.nnunet.folder import is_nnunet_model, load_nnunet, not_a_model
from monai_unc.models.segmenter import Segmenter
from monai_unc.resources import BUNDLES, inference_config
from monai_unc.runs.names import printable
from monai_unc.runs.records import ModelSource

AnyModel = str | os.PathLike[str] | Segmenter | nn.Module


@dataclass(frozen=True)
class OpenedModel:
    """The config of one of our bundles may also hold ``settings`` for the run, and the ``observers`` of its batch."""

    segmenter: Segmenter
    settings: Mapping[str, Any] = field(default_factory=dict)
    observers: list[Any] | None = None


def open_model(model: AnyModel, device: torch.device, settings: Mapping[str, Any]) -> OpenedModel:
    """``settings`` are those of the model's family. A model that is in memory already stays on its device."""
    if isinstance(model, Segmenter):
        _refuse_others(settings, (), "a model that is loaded already")
        return OpenedModel(model)
    if isinstance(model, nn.Module):
        from monai_unc.models.bundle.loader import load_network

        return _by_loader(partial(load_network, model), settings, "a network")
    path, subject = Path(model), f"the model {model}"
    if is_nnunet_model(path):
        return _by_loader(partial(load_nnunet, path, device=device), settings, subject)
    if is_sam_checkpoint(path) and not inference_config(path):
        return _by_loader(partial(load_medsam, path, device=device), settings, subject)
    from monai_unc.models.bundle.folder import open_bundle, read_config
    from monai_unc.models.bundle.own import is_own_config, own_evaluator, settings_of

    folder, config_file = _bundle(str(model))
    config = read_config(config_file)
    if not is_own_config(config):
        return _by_loader(partial(open_bundle, folder, device=device), settings, subject)
    _refuse_others(settings, settings_of(config), subject)
    evaluator = own_evaluator(folder, config, {**settings, "device": device})
    return OpenedModel(evaluator.segmenter, evaluator.settings, evaluator.observers)


def model_source(model: AnyModel, settings: Mapping[str, Any]) -> ModelSource | None:
    """What opens the same model from any working folder. None for one that was never in a file."""

    def full(value: Any) -> Any:
        return (
            printable(Path(value).resolve()) if isinstance(value, str | os.PathLike) and Path(value).exists() else value
        )

    if not isinstance(model, str | os.PathLike):
        return None
    paths = {name: full(value) for name, value in settings.items() if name in ("model_dir", "boxes", "checkpoint")}
    return ModelSource(
        model=full(model) if _holds_a_model(Path(model)) else str(model),
        settings=to_jsonable_python({**settings, **paths}),
    )


def _holds_a_model(path: Path) -> bool:
    return is_nnunet_model(path) or is_sam_checkpoint(path) or bool(inference_config(path))


def _bundle(model: str) -> tuple[Path, Path]:
    """A bundle's folder and config file, from its path or the name of one of ours."""
    ours = {each.name: each for each in sorted(BUNDLES.iterdir()) if inference_config(each)}
    path = Path(model)
    for folder in (path, ours.get(model, path)):
        if config := inference_config(folder):
            return folder, config
    if path.exists():
        raise UncertaintyError(not_a_model(path if path.is_dir() else path.parent))
    raise UncertaintyError(f"The model {model} is neither a file, a folder nor one of our bundles: {', '.join(ours)}.")


def _by_loader(loader: Callable[..., Segmenter], settings: Mapping[str, Any], subject: str) -> OpenedModel:
    _refuse_others(settings, inspect.signature(loader).parameters, subject)
    return OpenedModel(loader(**settings))


def _refuse_others(settings: Mapping[str, Any], valid: Collection[str], subject: str) -> None:
    for name in settings:
        if name not in valid:
            raise UncertaintyError(f"--{name.replace('_', '-')} does not apply to {subject}.")
