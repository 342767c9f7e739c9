"""Choosing the folds and checkpoints of a trained-model folder, and checking that its trainer is supported.

A trainer is code, which is never imported. One that changes only an activation leaves weights that fit, and a wrong
mask. The names are listed here, not looked up, because users add their own trainers to the installed package.
"""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from monai_unc.errors import UncertaintyError

Folds = int | str | Sequence[int | str] | None

V1_CHECKPOINTS = {"final": "model_final_checkpoint.model", "best": "model_best.model"}
V2_CHECKPOINTS = {"final": "checkpoint_final.pth", "best": "checkpoint_best.pth"}


def fold_of(folder_name: str) -> str | None:
    """Return the fold that a folder's name stands for, such as ``0`` or ``all``. None if it is no fold."""
    match = re.fullmatch(r"fold_(\d+|all)|all", folder_name)
    return (match[1] or "all") if match else None


def find_checkpoints(folder: Path, names: Mapping[str, str], checkpoint: str, folds: Folds) -> dict[str, Path]:
    """Return the checkpoint file of each chosen fold.

    As in nnU-Net, ``all`` is used only if it is asked for or alone, since it is no member of the ensemble.

    Args:
        names: the files that ``final`` and ``best`` stand for.
    """
    file_name = names.get(checkpoint, checkpoint)
    if Path(file_name).name != file_name:
        raise UncertaintyError(
            f"checkpoint is {checkpoint!r}, but must be final, best or a file's name; give a path as the model itself."
        )
    present = {fold: path for path in sorted(folder.iterdir()) if path.is_dir() and (fold := fold_of(path.name))}
    if not present:
        raise UncertaintyError(f"{folder} has no fold; put each checkpoint in its folder, such as fold_0.")
    chosen = _chosen_folds(folder, list(present), folds)
    complete = [fold for fold in present if (present[fold] / file_name).is_file()]
    if lacking := [fold for fold in chosen if fold not in complete]:
        files_by_fold = [
            {path.name for path in present[fold].glob(f"*{Path(names['final']).suffix}")} for fold in chosen
        ]
        short_names = {file: name for name, file in names.items()}
        remedies = [f"--checkpoint {short_names.get(file, file)}" for file in sorted(set.intersection(*files_by_fold))]
        if complete:
            remedies.append(f"--folds {','.join(_default_folds(complete))}")
        advice = (
            f"pass {' or '.join(remedies)}"
            if remedies
            else "finish the training, or pass --folds with a --checkpoint that they hold"
        )
        raise UncertaintyError(f"{folder} has no {file_name} in fold {', '.join(lacking)}; {advice}.")
    return {fold: present[fold] / file_name for fold in chosen}


def _default_folds(present: list[str]) -> list[str]:
    """Return the numbered folds, or else ``all``."""
    return [fold for fold in present if fold != "all"] or present


def _chosen_folds(folder: Path, present: list[str], folds: Folds) -> list[str]:
    if folds is None:
        return _default_folds(present)
    listed = folds if isinstance(folds, list | tuple) else str(folds).replace(",", " ").split()
    chosen = sorted({str(fold) for fold in listed})
    if not chosen or not set(chosen) <= set(present):
        raise UncertaintyError(f"folds is {folds!r}, but {folder} has only the folds {', '.join(present)}.")
    return chosen


def check_alike(folder: Path, descriptions: Mapping[str, object]) -> None:
    """Refuse folds whose descriptions differ: they share one preprocessing and one set of mirrors."""
    first, *others = descriptions
    if other := next((fold for fold in others if descriptions[fold] != descriptions[first]), None):
        raise UncertaintyError(
            f"The folds {first} and {other} of {folder} were trained with different plans or mirrors; "
            "pass --folds with those that belong together."
        )


def first_stage(cascade: Path, expected: Path) -> Path:
    """Return the folder in which a cascade's first stage is expected, or refuse if it is not there."""
    if not expected.is_dir() or expected == cascade:
        raise UncertaintyError(f"{cascade} is the second stage of a cascade, and needs its first stage in {expected}.")
    return expected


@dataclass(frozen=True)
class Choices:
    """The user's settings for an nnU-Net, once checked. `load_nnunet` describes them."""

    folds: Folds
    checkpoint: str
    trusted_trainers: tuple[str, ...]
    trust_intensities: bool
    orientation: str | None
    mirroring: bool
    window_step: float
    device: torch.device


@dataclass(frozen=True)
class Trainers:
    """Patterns for the names of the trainers that come with one version of nnU-Net."""

    supported: str
    unsupported: str

    def vouched_for(self, trainer: str, trusted: Collection[str], source: Path) -> set[str]:
        """Check a trainer, and return its name if it runs only on the user's word. A supported one gives nothing."""
        if re.fullmatch(self.supported, trainer):
            return set()
        if re.fullmatch(self.unsupported, trainer):
            raise UncertaintyError(
                f"{source} is refused: its trainer {trainer!r} changes the network or its resampling in a way that "
                "monai-unc does not support; use a model from another trainer."
            )
        if trainer not in trusted:
            raise UncertaintyError(
                f"{source} comes from the unknown trainer {trainer!r}, which may have changed the network; if you know "
                f"that it keeps the network of the plans, pass --trust-trainer {','.join([*trusted, trainer])}."
            )
        return {trainer}


_V1_LOSSES = "CE|CEGDL|Dice(withBG)?(_LR1en3)?|Dice_squared|DiceCE_noSmooth|DiceTopK10|TopK10|MCC|MCCnoBG"
V1_TRAINERS = Trainers(
    supported=rf"nnUNetTrainerV2(CascadeFullRes)?"
    rf"(_(DP|DDP|fp32|\d+epochs?|ep\d+|DA\d|insaneDA|Loss_({_V1_LOSSES})|noMirroring|nomirror))*",
    unsupported=r"nnUNetTrainer(CE|NoDA|CascadeFullRes)?|nnUNetTrainerV2BraTSRegions\w*"
    r"|nnUNetTrainerV2_(DA3_)?([lL]?ReLU|GeLU|Mish|BN|GN|FRN|NoNormalization|ResencUNet|MMS|resample33)(_\w+)?",
)

_V2_VARIANTS = (
    r"(_(1epoch|(5|10|20|50|100|250|500|750|2000|4000|8000)epochs|(250|2000|4000|8000)epochs_NoMirroring))?",
    r"BN|NoDeepSupervision|Benchmark_5epochs(_noDataLoading)?|_probabilisticOversampling(_033|_010)?",
    r"DA5(ord0|Segord0|_10epochs)?|NoDA|_noDummy2DDA|_DASegOrd0(_NoMirroring)?",
    r"NoMirroring|_onlyMirror01(_1500ep|_DA5|_DASegOrd0)?",
    r"_warmup|CosAnneal|Adan(1en1|1en3|3en4|CosAnneal)?|(Vanilla)?Adam(1en3|3en4)?",
    r"CELoss(_5epochs)?|DiceLoss|DiceCELoss_noSmooth|Topk10Loss(LS01)?|DiceTopK10Loss",
)
V2_TRAINERS = Trainers(
    supported=rf"nnUNetTrainer({'|'.join(_V2_VARIANTS)})|nnUNet_Trainer_BS8",
    unsupported=r"(nnUNet_|_|Abstract)Primus\w*",
)
