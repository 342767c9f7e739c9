"""`load`: from a model and its settings to something to call on scans."""

from pathlib import Path
from typing import Any

import torch

from monai_unc.core.devices import as_current, choose_device
from monai_unc.core.model import MODEL_SETTINGS, Model
from monai_unc.models.families import AnyModel, OpenedModel, model_source, open_model


def load(model: AnyModel, *, device: str | torch.device | None = None, **settings: Any) -> Model:
    """Open a model once, to call it on one scan after another.

    Args:
        model: what ``monai-unc run`` takes as ``MODEL``; or a `Segmenter`; or your own network, with its
            ``preprocessing``, ``inferer`` and ``postprocessing`` among the settings.
        device: by default CUDA where there is one. A model that is in memory already stays where it is.
        settings: ``policy``, ``maps``, the recipe's and those of the model's family, all named as on the command
            line. None counts as not set.
    """
    return load_with_bundle(model, device=device, **settings)[0]


def load_with_bundle(
    model: AnyModel, *, device: str | torch.device | None = None, resuming: Path | None = None, **settings: Any
) -> tuple[Model, OpenedModel]:
    """`load`, for a batch, which also heeds what the config of one of our bundles says about it."""
    given = {name: value for name, value in settings.items() if value is not None}
    general = {name: given.pop(name) for name in MODEL_SETTINGS if name in given}
    chosen = choose_device(device)
    with as_current(chosen):
        opened = open_model(model, chosen, given)
    general = {**opened.settings, **general}
    return Model(opened.segmenter, source=model_source(model, given), resuming=resuming, **general), opened
