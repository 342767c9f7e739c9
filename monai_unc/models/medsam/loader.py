"""Opening MedSAM or SAM. What needs the ``medsam`` extra is imported only once such a model is asked for."""

import os
from pathlib import Path
from typing import Any

import torch

from monai_unc.errors import UncertaintyError
from monai_unc.files import require
from monai_unc.inferers.predictor import Predictor
from monai_unc.io.downloads import download
from monai_unc.io.scan import InputRequirements
from monai_unc.models.medsam.boxes import open_boxes
from monai_unc.models.segmenter import Segmenter
from monai_unc.transforms.views import bounded


def is_sam_checkpoint(path: Path) -> bool:
    """Whether the path has the form of a SAM checkpoint: a hub-format folder, or a ``.pth`` or ``.pt`` file."""
    is_hub_folder = (path / "config.json").is_file()
    return is_hub_folder or (path.is_file() and path.suffix in (".pth", ".pt"))


def load_medsam(
    checkpoint: str | os.PathLike[str] | None = None,
    *,
    boxes: str | os.PathLike[str] | None = None,
    preprocess: str | None = None,
    window: Any = None,
    box_jitter: float = 0.0,
    device: torch.device | str = "cpu",
) -> Segmenter:
    """Open MedSAM or SAM as a `Segmenter` that is prompted with boxes.

    Args:
        checkpoint: a ``.pth``, a hub-format folder or a name on the hub. By default the official MedSAM weights.
        boxes: a CSV or JSON file of boxes, or a rough mask or folder of them.
        preprocess: ``medsam`` or ``sam``; needed unless the checkpoint shows which.
        window: how a scan's values become 0 to 255. `check_window` lists the choices.
        box_jitter: in each sample, move each side of a box by up to this share of its size.
        device: where the network is put.
    """
    for module in ("transformers", "skimage"):
        require(module, "medsam")
    from monai_unc.models.medsam.checkpoint import load_sam, locate, official_preprocessing
    from monai_unc.models.medsam.network import BoxPrompted, MedSamInput, PromptedSlices, SamInput
    from monai_unc.models.medsam.segmenter import MedSam, check_window

    inputs = {"medsam": MedSamInput, "sam": SamInput}
    if preprocess is not None and preprocess not in inputs:
        raise UncertaintyError(f"preprocess is {preprocess!r}, but must be medsam or sam.")
    window = check_window(window)
    box_jitter = bounded("box_jitter", box_jitter, 0.4)
    prompts = None if boxes is None else open_boxes(Path(boxes))
    path = download("medsam_weights") / "medsam_vit_b.pth" if checkpoint is None else locate(os.fspath(checkpoint))
    sam = load_sam(path).to(torch.device(device))
    preprocess = preprocess or official_preprocessing(path)
    pixels = inputs[preprocess](sam.config.vision_config.image_size)
    network = BoxPrompted(sam, pixels, box_jitter)
    return MedSam(
        family="medsam",
        needs=InputRequirements(),
        predictor=Predictor((network,), "sigmoid", PromptedSlices(1, 1), mirror_axes=(1, 2), slice_axis=0),
        # Each view costs a pass of the encoder, which takes as long as all the decoder's draws together.
        # From rate 0.02 on, the maps are worse calibrated, and at 0.08 some samples lose whole organs.
        recipe_defaults={"tta": "none", "rate": 0.01, "samples": 30},
        sam=sam,
        pixels=pixels,
        preprocess=preprocess,
        prompts=prompts,
        window=window,
        box_jitter=box_jitter,
    )
