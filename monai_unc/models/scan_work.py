"""One scan's work on a device: refusing a scan that cannot fit, and falling back on the host."""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import partial
from typing import TypeVar

import torch

from monai_unc.devices import as_current, first_that_fits
from monai_unc.inferers.compiler import NO_ROOM, Compiler
from monai_unc.inferers.predictor import Predictor
from monai_unc.inferers.sampler import Sampler
from monai_unc.inferers.window_runner import WHOLE_OUTPUT_BYTES
from monai_unc.io.scan import Geometry
from monai_unc.machine import available_bytes, lacks_memory
from monai_unc.metrics.statistics import CLASS_MAPS
from monai_unc.models.segmenter import Prepared

_FELL_BACK = "The GPU's memory ran out, so only the network ran on it, and the rest on the CPU."
_Outcome = TypeVar("_Outcome")
_Lock = AbstractContextManager[object]


def _channels(prepared: Prepared) -> int:
    """Return the network's output channels, or guess them from its last convolution."""
    widths = [getattr(module, "out_channels", None) for module in prepared.predictor.networks[0].modules()]
    last = next((width for width in reversed(widths) if isinstance(width, int)), 1)
    return prepared.predictor.channels or len(prepared.classes) or last


def _sampling_bytes(prepared: Prepared) -> int:
    """Estimate the bytes of the outputs that must be held at once. The network's features come on top."""
    shape, channels = prepared.image.shape[1:], _channels(prepared)
    sampling = output = 4 * channels * math.prod(shape)
    if patch := getattr(prepared.predictor.windows, "patch", None):
        rows = patch[0] if len(patch) == len(shape) else 1
        blending = 4 * channels * (rows * math.prod(shape[1:]) + math.prod(patch))
        sampling = blending + output if output <= WHOLE_OUTPUT_BYTES else blending
    return sampling + 4 * math.prod(shape)


def _check_host(needed: int) -> None:
    if needed > (available := available_bytes()):
        raise lacks_memory("the scan needs at least", needed, available)


def check_memory(prepared: Prepared, geometry: Geometry, maps: Sequence[str]) -> None:
    """Refuse a scan whose finished maps cannot fit in the host's available memory."""
    volumes = sum(_channels(prepared) if name in CLASS_MAPS else 1 for name in maps)
    _check_host(4 * (volumes + 1) * math.prod(geometry.shape))


@dataclass
class HowItRan:
    """What a case's record says of its work on the device.

    Attributes:
        fell_back: the GPU's memory ran out, so only the networks stayed on it.
    """

    is_compiled: bool = False
    fell_back: bool = False
    notes: list[str] = field(default_factory=list)


class ScanWork:
    """Holds one scan's `Sampler`, and moves its work to the host if the GPU's memory runs out.

    The ``output`` of each of its predictions is the delivered mask.

    Args:
        predictor: the scan's own, or the one that the ``compiler`` chose.
        guard: the lock under which the model's postprocessing runs.
        many_recipes: as for `Sampler`.
    """

    def __init__(
        self, prepared: Prepared, predictor: Predictor, compiler: Compiler, guard: _Lock, *, many_recipes: bool
    ) -> None:
        self._prepared, self._predictor, self._compiler = prepared, predictor, compiler
        self._guard, self._many_recipes = guard, many_recipes
        self._fell_back = prepared.fell_back
        self._sampler: Sampler | None = None

    @property
    def how_it_ran(self) -> HowItRan:
        notes = [_FELL_BACK] if self._fell_back else []
        return HowItRan(self._predictor.is_compiled, self._fell_back, [*notes, *self._compiler.notes])

    def run(self, work: Callable[[Sampler], _Outcome]) -> _Outcome:
        """Call ``work`` with the sampler. Its result must be on the host.

        If the GPU's memory runs out, it is called again with only the networks on the GPU, and last without their
        compiled copies. The draws are the same.
        """
        ways = [partial(self._attempt, work, falls_back=True)]
        if not self._fell_back:
            ways.insert(0, partial(self._attempt, work, falls_back=False))
        if self._predictor.is_compiled:
            ways.append(partial(self._uncompiled, work))
        with as_current(self._predictor.device):
            return first_that_fits(*ways)

    def _attempt(self, work: Callable[[Sampler], _Outcome], *, falls_back: bool) -> _Outcome:
        sampler, self._sampler, self._fell_back = self._sampler, None, falls_back  # one that fails is not kept
        if sampler is None:
            prepared, device = self._prepared, torch.device("cpu") if falls_back else self._predictor.device
            if device.type == "cpu":
                _check_host(_sampling_bytes(prepared))
            deliver = partial(prepared.mask_of, guard=self._guard, on_host=falls_back)
            image = prepared.image.to(device)
            sampler = Sampler(image, self._predictor, prepared.affine, deliver=deliver, many_recipes=self._many_recipes)
        outcome = work(sampler)
        self._sampler = sampler
        return outcome

    def _uncompiled(self, work: Callable[[Sampler], _Outcome]) -> _Outcome:
        self._predictor = self._prepared.predictor
        self._compiler.give_up(NO_ROOM)
        return self._attempt(work, falls_back=True)
