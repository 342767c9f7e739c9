"""Choosing where the networks run."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch

from monai_unc.errors import UncertaintyError


def choose_device(name: str | torch.device | None = None) -> torch.device:
    """The named device. By default CUDA where there is one. Under ``torchrun``, ``cuda`` is this rank's own GPU."""
    gpus = torch.cuda.device_count()
    name = name or ("cuda" if gpus else "cpu")
    valid = ["cpu", *["cuda"] * bool(gpus), *(f"cuda:{index}" for index in range(gpus))]
    if str(name) not in valid:
        raise UncertaintyError(f"device is {str(name)!r}, but this machine has only {', '.join(valid)}.")
    if str(name) == "cuda" and "LOCAL_RANK" in os.environ:
        name = f"cuda:{int(os.environ['LOCAL_RANK']) % gpus}"
        if name != "cuda:0":
            torch.cuda.set_device(name)
    return torch.device(name)


@contextmanager
def as_current(device: torch.device) -> Iterator[None]:
    """Make it this thread's current GPU, so that a bare ``cuda`` in a model's own code does not mean GPU 0."""
    with torch.cuda.device(device) if device.index else nullcontext():
        yield
