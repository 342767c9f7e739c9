"""Opening a model of any family: from a path, a bundle's name or a network to its `Segmenter`.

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
from monai_unc.files import BUNDLES, inference_config, printable, read_json
from monai_unc.models.medsam.loader import is_sam_checkpoint, load_medsam
from monai_unc.models.nnunet.loader import is_nnunet_model, load_decathlon, load_nnunet, not_a_model
from monai_unc.models.segmenter import Segmenter
from monai_unc.records.results import ModelSource

AnyModel = str | os.PathLike[str] | Segmenter | nn.Module
#: A function that opens a model, and the settings that a user may pass to it.
_Loader = tuple[Callable[..., Segmenter], Collection[str]]


@dataclass(frozen=True)
class OpenedModel:
    """A model that is ready to run.

    A copy of one of our bundles may also hold ``settings`` for the run, and the ``outputs`` that its handlers write.
    """

    segmenter: Segmenter
    settings: Mapping[str, Any] = field(default_factory=dict)
    outputs: Collection[str] | None = None


def open_model(model: AnyModel, device: torch.device, settings: Mapping[str, Any]) -> OpenedModel:
    """Recognise a model's family, and load it onto the device with that family's ``settings``.

    A model that is in memory already stays on its device.
    """
    if isinstance(model, Segmenter):
        _check_settings(settings, (), "a model that is loaded already")
        return OpenedModel(model)
    if isinstance(model, nn.Module):
        from monai_unc.models.bundle.loader import load_network

        return _open_with(partial(load_network, model), settings, "a network")
    path, subject = Path(model), f"the model {model}"
    if is_nnunet_model(path):
        return _open_with(partial(load_nnunet, path, device=device), settings, subject)
    if is_sam_checkpoint(path) and not inference_config(path):
        return _open_with(partial(load_medsam, path, device=device), settings, subject)
    if not inference_config(path) and str(model) in _OUR_BUNDLES:
        load, valid = _OUR_BUNDLES[str(model)](BUNDLES / path)
        _check_settings(settings, valid, subject)
        return OpenedModel(load(**settings, device=device))
    if (config_file := inference_config(path)) is None:
        if path.exists():
            raise UncertaintyError(not_a_model(path if path.is_dir() else path.parent))
        names = ", ".join(_OUR_BUNDLES)
        raise UncertaintyError(f"The model {model} is neither a file, a folder nor one of our bundles: {names}.")
    from monai_unc.models.bundle.folder import evaluator_of_copy, is_own_config, open_bundle, read_config, settings_of

    if not is_own_config(config := read_config(config_file)):
        return _open_with(partial(open_bundle, path, device=device), settings, subject)
    _check_settings(settings, settings_of(config), subject)
    evaluator = evaluator_of_copy(path, config, {**settings, "device": device})
    return OpenedModel(evaluator.segmenter, evaluator.settings, evaluator.outputs)


def _configured_loader(load: Callable[..., Segmenter], folder: Path) -> _Loader:
    """Bind a loader to the arguments that the bundle's config gives it. Those that are also ids are the settings."""
    config = read_json(folder / "configs" / "inference.json")
    arguments = {name: value for name, value in config["segmenter"].items() if name not in ("_target_", "device")}
    defaults = {name: config[name] for name in arguments if name in config}
    return partial(load, **arguments | defaults), defaults


def _load_any_nnunet(model_dir: str | os.PathLike[str] | None, **settings: Any) -> Segmenter:
    """Call `load_nnunet` for the ``nnunet`` bundle, which has no model of its own."""
    if model_dir is None:
        raise UncertaintyError("model_dir is not set; pass --model_dir.")
    return load_nnunet(model_dir, **settings)


def _embedded_loader(folder: Path) -> _Loader:
    """Return the loader of the bundle whose weights come with the package. It has no settings."""
    from monai_unc.models.bundle.folder import load_embedded

    return partial(load_embedded, folder), ()


#: For the name of each of our bundles, a function from the bundle's folder to its loader.
_OUR_BUNDLES: dict[str, Callable[[Path], _Loader]] = {
    "hippocampus": _embedded_loader,
    "medsam": partial(_configured_loader, load_medsam),
    "msd_liver": partial(_configured_loader, load_decathlon),
    "msd_prostate": partial(_configured_loader, load_decathlon),
    "nnunet": partial(_configured_loader, _load_any_nnunet),
}


def model_source(model: AnyModel, settings: Mapping[str, Any]) -> ModelSource | None:
    """Return the name and settings that open the same model from any working folder.

    A model that was never in a file gives None.
    """

    def absolute(value: Any) -> Any:
        if isinstance(value, str | os.PathLike) and Path(value).exists():
            return printable(Path(value).resolve())
        return value

    if not isinstance(model, str | os.PathLike):
        return None
    paths = {name: absolute(value) for name, value in settings.items() if name in ("model_dir", "boxes", "checkpoint")}
    return ModelSource(
        model=absolute(model) if _holds_a_model(Path(model)) else str(model),
        settings=to_jsonable_python({**settings, **paths}),
    )


def _holds_a_model(path: Path) -> bool:
    return is_nnunet_model(path) or is_sam_checkpoint(path) or bool(inference_config(path))


def _open_with(loader: Callable[..., Segmenter], settings: Mapping[str, Any], subject: str) -> OpenedModel:
    """Call a loader with the settings, which must be among its parameters."""
    _check_settings(settings, inspect.signature(loader).parameters, subject)
    return OpenedModel(loader(**settings))


def _check_settings(settings: Mapping[str, Any], valid: Collection[str], subject: str) -> None:
    """Refuse a setting that is not among the valid ones. ``subject`` names the model in the message."""
    for name in settings:
        if name not in valid:
            raise UncertaintyError(f"--{name.replace('_', '-')} does not apply to {subject}.")
