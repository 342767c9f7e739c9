"""Choosing where the networks run."""

import os

import torch

from monai_unc.errors import UncertaintyError


def choose_device(name: str | torch.device | None = None) -> torch.device:
    """The named device. By default CUDA where there is one, and under ``torchrun`` this rank's own."""
    gpus = torch.cuda.device_count()
    if name is None:
        return torch.device("cuda", int(os.environ.get("LOCAL_RANK", "0")) % gpus) if gpus else torch.device("cpu")
    valid = ["cpu", *["cuda"] * bool(gpus), *(f"cuda:{index}" for index in range(gpus))]
    if str(name) not in valid:
        raise UncertaintyError(f"device is {str(name)!r}, but this machine has only {', '.join(valid)}.")
    return torch.device(name)
