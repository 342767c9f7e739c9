"""Opening a trained-model folder, one checkpoint in it, or an exported zip."""

import os
import zipfile
from collections.abc import Sequence
from pathlib import Path

import torch

from monai_unc.errors import UncertaintyError
from monai_unc.files.extras import require
from monai_unc.models.nnunet.axes import check_orientation
from monai_unc.models.nnunet.base import NnUNet
from monai_unc.models.nnunet.choices import Choices
from monai_unc.models.nnunet.exported import is_zip, unpacked_model
from monai_unc.models.nnunet.folds import Folds, fold_of
from monai_unc.models.nnunet.windows import DEFAULT_STEP
from monai_unc.models.segmenter import switch


def is_nnunet_model(path: Path) -> bool:
    """Whether `load_nnunet` is the one to open this, or to say what is wrong with it."""
    if not path.is_file():
        return _has_plans(path)
    if is_zip(path) or path.suffix == ".model" or _in_fold(path):
        return True
    return _is_v2_checkpoint(path) or (path.suffix != ".pth" and _has_plans(path.parent))


def _has_plans(folder: Path) -> bool:
    return (folder / "plans.json").is_file() or (folder / "plans.pkl").is_file()


def _in_fold(file: Path) -> Path | None:
    """The file's path within a trained-model folder. It may be a link into one, or a link out of one."""
    paths = (file.parent.resolve() / file.name, file.resolve())
    return next((path for path in paths if fold_of(path.parent.name) and _has_plans(path.parent.parent)), None)


def _is_v2_checkpoint(file: Path) -> bool:
    """Names do not tell it from MedSAM's. This looks at the keys without unpickling them."""
    try:
        with zipfile.ZipFile(file) as saved:
            return any(
                b"network_weights" in saved.read(name) for name in saved.namelist() if name.endswith("/data.pkl")
            )
    except (OSError, zipfile.BadZipFile):
        return False


def load_nnunet(
    model_dir: str | os.PathLike[str],
    *,
    configuration: str | None = None,
    folds: Folds = None,
    checkpoint: str | None = None,
    trust_trainer: str | Sequence[str] | None = None,
    trust_intensities: bool = False,
    orientation: str | None = None,
    mirroring: bool = True,
    window_step: float = DEFAULT_STEP,
    device: torch.device | str = "cpu",
) -> NnUNet:
    """
    Args:
        model_dir: the v1 or v2 folder with the plans and the folds, one checkpoint file in it, or an exported zip.
        configuration: which model of a zip that holds several, such as ``3d_fullres``.
        folds: numbers or ``all``. By default every numbered fold there is, or else ``all``.
        checkpoint: ``final`` (the default), ``best``, or the name of a file in each fold.
        trust_trainer: the name of an unknown trainer, or several, that you know to keep the network of the plans.
        trust_intensities: run scans whose values seem to have other units than the training scans'.
        orientation: the axis order that the model was trained on, such as ``RAS``, or ``stored``. By default scans
            go in as stored, and a batch of mixed orders is refused.
        mirroring: average over the mirrors that the model was trained with. False is nnU-Net's ``--disable_tta``,
            and then no sample is mirrored either.
        window_step: the largest distance between windows as a share of their size, which is nnU-Net's ``-step_size``.
    """
    folder = Path(model_dir)
    if is_zip(folder):
        folder = unpacked_model(folder, None if configuration is None else str(configuration))
    elif configuration is not None:
        raise UncertaintyError(
            f"configuration picks a model from a zip or the official weights; leave it out for {folder}."
        )
    elif folder.is_file():
        folder, folds, checkpoint = _one_checkpoint(folder, folds, checkpoint)
    if not _has_plans(folder):
        raise UncertaintyError(not_a_model(folder))
    require("nnunetv2", "nnunet")
    from monai_unc.models.nnunet.v1 import load_v1
    from monai_unc.models.nnunet.v2 import load_v2

    load = load_v2 if (folder / "plans.json").is_file() else load_v1
    trusted = trust_trainer if isinstance(trust_trainer, list | tuple) else str(trust_trainer or "").split(",")
    choices = Choices(
        folds=folds,
        checkpoint="final" if checkpoint is None else str(checkpoint),
        trusted_trainers=tuple(name.strip() for name in trusted if name),
        trust_intensities=switch("trust_intensities", trust_intensities),
        orientation=check_orientation(orientation),
        mirroring=switch("mirroring", mirroring),
        window_step=_checked_step(window_step),
        device=torch.device(device),
    )
    return load(folder, choices)


def _checked_step(step: object) -> float:
    if isinstance(step, bool) or not isinstance(step, int | float) or not 0 < step <= 1:
        raise UncertaintyError(f"window_step is {step!r}, but must be a number over 0 and at most 1, such as 0.8.")
    return float(step)


def _one_checkpoint(file: Path, folds: Folds, checkpoint: str | None) -> tuple[Path, Folds, str]:
    """The folder, fold and checkpoint that a file stands for."""
    placed = _in_fold(file)
    if file.suffix in (".json", ".pkl", ".png", ".txt") and (placed or _has_plans(file.parent)):
        raise UncertaintyError(
            f"{file} is not a checkpoint; give the folder {placed.parent.parent if placed else file.parent}."
        )
    if placed is None:
        raise UncertaintyError(
            f"{file} cannot run without its nnU-Net folder; put it in a folder such as fold_0, beside which lie "
            "plans.json and dataset.json, or v1's plans.pkl."
        )
    if folds is not None or checkpoint is not None:
        raise UncertaintyError(
            f"{file} is one checkpoint of one fold; to set folds or checkpoint, give the folder {placed.parent.parent}."
        )
    return placed.parent.parent, fold_of(placed.parent.name), placed.name


def not_a_model(folder: Path) -> str:
    if not folder.is_dir():
        return f"The model folder {folder} does not exist."
    nearby: Sequence[Path] = [
        path.parent for depth in (1, 2, 3) for path in sorted(folder.glob("*/" * depth + "plans.*"))
    ]
    nearby = [each for each in (folder.parent, *nearby) if _has_plans(each)]
    hint = f"; did you mean {' or '.join(map(str, nearby[:3]))}?" if nearby else "."
    return f"{folder} is not an nnU-Net trained-model folder, which holds the plans and the folds{hint}"
