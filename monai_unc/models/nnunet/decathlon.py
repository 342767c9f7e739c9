"""An nnU-Net for one task of the Medical Segmentation Decathlon: the official one, or the user's own."""

import os
from collections.abc import Sequence
from typing import Any

from monai_unc.downloads.cache import download
from monai_unc.errors import UncertaintyError
from monai_unc.files.extras import require
from monai_unc.models.nnunet.channels import channel_order
from monai_unc.models.nnunet.folder import load_nnunet
from monai_unc.models.segmenter import Segmenter, numbered_classes

_CONFIGURATIONS = ("2d", "3d_fullres", "3d_lowres", "3d_cascade_fullres")


def load_decathlon(
    *,
    weights: str,
    channels: Sequence[str],
    class_names: Sequence[str],
    model_dir: str | os.PathLike[str] | None = None,
    configuration: str | None = None,
    **settings: Any,
) -> Segmenter:
    """
    Args:
        weights: the official archive's name in ``data_manifests/``, used unless ``model_dir`` is given.
        channels: the names of the task's channels, in the order that its scans have them.
        class_names: the task's labels from 1 on.
        configuration: which model of the official archive, by default ``3d_fullres``, or of a zip in ``model_dir``.
        settings: for `load_nnunet`.
    """
    if not isinstance(channels, list | tuple):
        raise UncertaintyError(f'channels is {channels!r}, but must list their names, such as ["T2", "ADC"].')
    if model_dir is None:
        model_dir, configuration = _official(weights, configuration or "3d_fullres"), None
    model = load_nnunet(model_dir, configuration=configuration, **settings)
    if model.needs.channels != len(channels):
        raise UncertaintyError(
            f"{model_dir} takes {model.needs.channels} channel(s), but this task has {len(channels)}."
        )
    order = channel_order(model.channel_names, channels)
    if order is None:
        raise UncertaintyError(
            f"{model_dir} takes {', '.join(model.channel_names)}, but this task has {', '.join(channels)}; "
            "run it as an nnU-Net on scans with its own channels."
        )
    model.channel_names, model.channel_order = tuple(channels), None if list(order) == sorted(order) else order
    classes = numbered_classes(["background", *class_names])
    if model.predictor.activation == "sigmoid":
        return model  # regions keep the names that their author gave them
    if len(model.classes) != len(classes):
        raise UncertaintyError(f"{model_dir} has {len(model.classes)} labels, but this task has {len(classes)}.")
    theirs, ours = ([each.name[:1].lower() for each in listed] for listed in (model.classes, classes))
    if theirs != ours and sorted(theirs) == sorted(ours):  # such as TZ, PZ for peripheral_zone, transition_zone
        raise UncertaintyError(f"{model_dir} numbers its classes otherwise than the Decathlon; run it as an nnU-Net.")
    model.classes = classes
    return model


def _official(weights: str, configuration: str) -> os.PathLike[str]:
    if configuration not in _CONFIGURATIONS:
        raise UncertaintyError(f"configuration is {configuration!r}, but must be one of {', '.join(_CONFIGURATIONS)}.")
    require("nnunetv2", "nnunet")
    try:
        archive = download(weights)
    except UncertaintyError as error:
        raise UncertaintyError(
            f"{str(error).removesuffix('.')}; your own nnU-Net can run instead, with --model-dir."
        ) from None
    for plans in sorted(archive.glob(f"**/{configuration}/*/*/plans.pkl")):
        return plans.parent
    raise UncertaintyError(f"The official weights in {archive} hold no {configuration} model.")
