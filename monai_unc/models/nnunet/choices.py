"""What the user chose, as it goes to either version's loader and on to a cascade's first stage."""

from dataclasses import dataclass

import torch

from monai_unc.models.nnunet.folds import Folds


@dataclass(frozen=True)
class Choices:
    """See `load_nnunet`."""

    folds: Folds
    checkpoint: str
    trusted_trainers: tuple[str, ...]
    trust_intensities: bool
    orientation: str | None
    mirroring: bool
    window_step: float
    device: torch.device
