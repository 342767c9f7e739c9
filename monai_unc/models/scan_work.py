"""One scan's work on a device: choosing the device, refusing a scan that cannot fit, and falling back on the host."""

import math
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from typing import TypeVar

import torch

from monai_unc.errors import UncertaintyError
from monai_unc.inferers.baseline import Deliver
from monai_unc.inferers.predictor import Predictor
from monai_unc.inferers.sampler import Sampler
from monai_unc.inferers.window_runner import WHOLE_OUTPUT_BYTES
from monai_unc.io.scan import Geometry
from monai_unc.machine import available_bytes, lacks_memory
from monai_unc.metrics.statistics import CLASS_MAPS
from monai_unc.models.segmenter import Prepared

_Outcome = TypeVar("_Outcome")


def choose_device(name: str | torch.device | None = None) -> torch.device:
    """Return the named device, or by default CUDA where there is one.

    Under ``torchrun``, ``cuda`` is this rank's own GPU.
    """
    gpus = torch.cuda.device_count()
    name = name or ("cuda" if gpus else "cpu")
    valid = ["cpu", "cuda", *(f"cuda:{index}" for index in range(gpus))] if gpus else ["cpu"]
    if str(name) not in valid:
        raise UncertaintyError(f"device is {str(name)!r}, but this machine has only {', '.join(valid)}.")
    if str(name) == "cuda" and "LOCAL_RANK" in os.environ:
        name = f"cuda:{int(os.environ['LOCAL_RANK']) % gpus}"
        if name != "cuda:0":
            torch.cuda.set_device(name)
    return torch.device(name)


@contextmanager
def as_current(device: torch.device) -> Iterator[None]:
    """Make the device this thread's current GPU, so that a bare ``cuda`` in a model's code does not mean GPU 0."""
    with torch.cuda.device(device) if device.index else nullcontext():
        yield


def _least_bytes(prepared: Prepared, geometry: Geometry, maps: Sequence[str]) -> int:
    """Estimate the bytes of the outputs and maps that must be held at once. The network's features come on top."""
    predictor, shape = prepared.predictor, prepared.image.shape[1:]
    channels = predictor.channels or len(prepared.classes) or _last_out_channels(prepared)
    output = 4 * channels * math.prod(shape)
    if patch := getattr(predictor.windows, "patch", None):
        rows = patch[0] if len(patch) == len(shape) else 1
        blending = 4 * channels * (rows * math.prod(shape[1:]) + math.prod(patch))
        sampling = blending + output if output <= WHOLE_OUTPUT_BYTES else blending
    else:
        sampling = output
    volumes = sum(channels if name in CLASS_MAPS else 1 for name in maps)
    return max(sampling + 4 * math.prod(shape), 4 * (volumes + 1) * math.prod(geometry.shape))


def _last_out_channels(prepared: Prepared) -> int:
    """Guess the network's output channels from its last convolution, which nearly always gives the classes."""
    widths = [getattr(module, "out_channels", None) for module in prepared.predictor.networks[0].modules()]
    return next((width for width in reversed(widths) if isinstance(width, int)), 1)


def check_memory(prepared: Prepared, geometry: Geometry, maps: Sequence[str]) -> None:
    """Refuse a scan whose outputs and maps cannot fit in the host's available memory."""
    needed = _least_bytes(prepared, geometry, maps)
    available = available_bytes()
    if needed > available:
        raise lacks_memory("the scan needs at least", needed, available)


class ScanWork:
    """Holds one scan's `Sampler`, and moves its work to the host if the GPU's memory runs out.

    The ``output`` of each of its predictions is the delivered mask.

    Args:
        predictor: the scan's own, or a compiled one.
        many_recipes: as for `Sampler`.
    """

    def __init__(self, prepared: Prepared, predictor: Predictor, deliver: Deliver, *, many_recipes: bool) -> None:
        self.is_compiled = predictor.is_compiled
        self._prepared, self._predictor = prepared, predictor
        self._deliver, self._many_recipes = deliver, many_recipes
        self._device = predictor.device
        self._sampler: Sampler | None = None

    def run(self, work: Callable[[Sampler], _Outcome]) -> _Outcome:
        """Call ``work`` with the sampler. Its result must be on the host.

        If the GPU's memory runs out, it is called again with only the networks on the GPU. The draws are the same.
        """
        with as_current(self._predictor.device):
            if self._device.type == "cuda":
                with suppress(torch.OutOfMemoryError):
                    return work(self._sampler_on_device())
                self._sampler, self._device = None, torch.device("cpu")
                torch.cuda.empty_cache()
            return work(self._sampler_on_device())

    def _sampler_on_device(self) -> Sampler:
        image, affine = self._prepared.image, self._prepared.affine
        self._sampler = self._sampler or Sampler(
            image.to(self._device), self._predictor, affine, deliver=self._deliver, many_recipes=self._many_recipes
        )
        return self._sampler
