"""Which trainers are known to keep the network that we build.

A trainer is code, which is never imported. One that changes only an activation leaves weights that fit, and a wrong
mask. The names are listed here, not looked up, because users add their own trainers to the installed package.
"""

import re
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from monai_unc.errors import UncertaintyError


@dataclass(frozen=True)
class Trainers:
    """Patterns for the names that one version of nnU-Net has."""

    supported: str
    unsupported: str

    def vouched_for(self, trainer: str, trusted: Collection[str], source: Path) -> set[str]:
        """The trainer's name if only the user's word lets it run, and nothing if it is known."""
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
