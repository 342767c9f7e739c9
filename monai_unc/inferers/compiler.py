"""Deciding when a model's networks are compiled, and proving the compiled ones against a plain pass."""

import math
import threading
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from monai_unc.devices import first_that_fits
from monai_unc.inferers.predictor import Predictor
from monai_unc.inferers.recipe import Recipe, dropout_wrapper
from monai_unc.inferers.window_runner import without_gradients
from monai_unc.networks.fast.compiling import (
    CONVOLUTIONS,
    TRACING,
    Graph,
    stage_names,
    with_compiled_stages,
    without_a_progress_thread,
)
from monai_unc.networks.sites import logits_of
from monai_unc.per_thread import silenced

#: Passes times a window's voxels times the network's first width. So much takes an H100 about 15 s uncompiled, of which
#: compiling saves two thirds. That is what it costs to load compiled code from the cache.
WORTHWHILE_WORK = 1000 * 128**3 * 32
#: The logits may differ from a plain pass's by this share of their deviation, as a root mean square.
_TOLERANCE = 0.01
NO_ROOM = "the GPU has no room for the compiled copy"


class OutputDiffers(Exception):
    """The compiled network does not give the plain one's logits."""


class Compiler:
    """Decides when one model's networks are compiled, and keeps the result. Several threads may share it.

    Args:
        wanted: None compiles once the work of all scans so far repays it. Only networks on a GPU are ever compiled.

    Attributes:
        notes: says why, once compiling has been given up.
    """

    def __init__(self, wanted: bool | None) -> None:
        self.wanted = wanted
        self.notes: list[str] = []
        self._work = 0
        self._compiled: Predictor | None = None
        self._lock = threading.Lock()

    def choose(self, predictor: Predictor, recipe: Recipe, image: Tensor, passes: int) -> Predictor:
        """Return the predictor for so many passes over this image: the compiled one, or else the given one."""
        if self.wanted is False or predictor.device.type != "cuda" or not _can_compile(predictor, recipe):
            return predictor
        with self._lock:
            self._work += passes * _work_of_a_sweep(predictor, image)
            if not (self._compiled or self.notes) and (self.wanted or self._work >= WORTHWHILE_WORK):
                try:
                    prove = partial(compiled_and_proved, predictor, image, torch.half)
                    self._compiled = first_that_fits(prove, partial(self.give_up, NO_ROOM))
                except Exception as error:  # torch has many kinds, but their texts may name the user's folders
                    self.give_up(f"compiling failed ({type(error).__name__})")
            return self._compiled or predictor

    def give_up(self, cause: str) -> None:
        """Go on uncompiled for good."""
        self._compiled, self.notes = None, [f"The network ran uncompiled, which is slower, because {cause}."]


def _can_compile(predictor: Predictor, recipe: Recipe) -> bool:
    """Whether the model allows autocast, has windows of one size, and has no hook, and no site within a stage."""
    if not (predictor.autocast and hasattr(predictor.windows, "patch")):
        return False
    modules = (module for network in predictor.networks for module in network.modules())
    if any(module._forward_hooks or module._forward_pre_hooks for module in modules):
        return False
    sites = dropout_wrapper(predictor.networks[0], recipe, None).sites
    return {site.module for site in sites} <= stage_names(predictor.networks[0])


def _work_of_a_sweep(predictor: Predictor, image: Tensor) -> int:
    """Return the work of one pass over all windows, in the unit of `WORTHWHILE_WORK`."""
    windows: Any = predictor.windows
    width = next(module.out_channels for module in predictor.networks[0].modules() if isinstance(module, CONVOLUTIONS))
    return windows.count(image.shape[1:]) * math.prod(windows.patch) * width


@without_gradients()
def compiled_and_proved(predictor: Predictor, image: Tensor, dtype: torch.dtype) -> Predictor:
    """Compile each fold in turn, and raise unless it gives a plain pass's logits on the middle of the image."""
    windows: Any = predictor.windows
    window = windows.middle(image).to(predictor.device)
    graphs: dict[str, Graph] = {}

    def proved(network: nn.Module) -> nn.Module:
        compiled = with_compiled_stages(network, dtype, graphs)
        with TRACING, without_a_progress_thread(), silenced():
            output = logits_of(compiled(window.clone()))
        with torch.autocast(window.device.type, dtype, enabled=dtype != torch.float):
            expected = logits_of(network(window.clone())).float()
        allowed = _TOLERANCE * expected.std()
        if not expected.sub_(output).square_().mean().sqrt() <= allowed:
            raise OutputDiffers
        return compiled

    networks = tuple(map(proved, predictor.networks))
    return replace(predictor, networks=networks, cpu_kernels=False, autocast=False, is_compiled=True)
