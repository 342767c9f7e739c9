"""Opening a trained-model folder."""

import os
from collections.abc import Sequence
from pathlib import Path

import torch

from monai_unc.errors import UncertaintyError
from monai_unc.models.extras import require
from monai_unc.models.nnunet.axes import check_orientation
from monai_unc.models.nnunet.base import NnUNet
from monai_unc.models.nnunet.folds import Folds


def is_nnunet_model(folder: Path) -> bool:
    return (folder / "plans.json").is_file() or (folder / "plans.pkl").is_file()


def load_nnunet(
    model_dir: str | os.PathLike[str],
    *,
    folds: Folds = None,
    orientation: str | None = None,
    device: torch.device | str = "cpu",
) -> NnUNet:
    """
    Args:
        model_dir: the v1 or v2 folder that holds the plans and the folds.
        folds: numbers or ``all``. By default every numbered fold there is, or else ``all``.
        orientation: the axis order that the model was trained on, such as ``RAS``, or ``stored``. By default scans
            go in as stored, and a batch of mixed orders is refused.
    """
    folder = Path(model_dir)
    if not is_nnunet_model(folder):
        raise UncertaintyError(not_a_model(folder))
    require("nnunetv2", "nnunet")
    from monai_unc.models.nnunet.v1 import load_v1
    from monai_unc.models.nnunet.v2 import load_v2

    load = load_v2 if (folder / "plans.json").is_file() else load_v1
    return load(folder, folds, check_orientation(orientation), torch.device(device))


def not_a_model(folder: Path) -> str:
    if not folder.is_dir():
        return f"The model folder {folder} does not exist."
    nearby: Sequence[Path] = [
        path.parent for depth in (1, 2, 3) for path in sorted(folder.glob("*/" * depth + "plans.*"))
    ]
    nearby = [each for each in (folder.parent, *nearby) if is_nnunet_model(each)]
    hint = f"; did you mean {' or '.join(map(str, nearby[:3]))}?" if nearby else "."
    return f"{folder} is not an nnU-Net trained-model folder, which holds the plans and the folds{hint}"
