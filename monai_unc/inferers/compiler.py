"""Deciding when a model's networks are compiled, and proving the compiled ones against a plain pass."""

import math
import threading
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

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
from monai_unc.per_thread import ignoring_warnings

#: Passes times a window's voxels times the network's first width. So much takes an H100 about 15 s uncompiled, of which
#: compiling saves two thirds. That is what it costs to load compiled code from the cache.
WORTHWHILE_WORK = 1000 * 128**3 * 32
#: The logits may differ from a plain pass's by this share of their deviation, as a root mean square.
_TOLERANCE = 0.01


class Compiler:
    """Decides when one model's networks are compiled, and keeps the result. Several threads may share it.

    Args:
        wanted: None compiles on a GPU, once the work of all scans so far repays it.
    """

    def __init__(self, wanted: bool | None) -> None:
        self._wanted = wanted
        self._work = 0
        self._compiled: Predictor | None = None
        self._lock = threading.Lock()

    def choose(self, predictor: Predictor, recipe: Recipe, image: Tensor, passes: int) -> Predictor:
        """Return the predictor for so many passes over this image: the compiled one, or else the given one."""
        if self._wanted is False or not _can_compile(predictor, recipe):
            return predictor
        with self._lock:
            if self._compiled is None:
                self._work += passes * _work_of_a_sweep(predictor, image)
                if self._wanted or (predictor.device.type == "cuda" and self._work >= WORTHWHILE_WORK):
                    dtype = torch.half if predictor.device.type == "cuda" else torch.float
                    self._compiled = compiled_and_proved(predictor, image, dtype) or predictor
            return self._compiled or predictor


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
def compiled_and_proved(predictor: Predictor, image: Tensor, dtype: torch.dtype) -> Predictor | None:
    """Compile every fold, and compare each with a plain pass on the middle of the image.

    Returns:
        None if one differs, or if compiling fails, as it does on a machine without a compiler.
    """
    windows: Any = predictor.windows
    window = windows.middle(image).to(predictor.device)
    graphs: dict[str, Graph] = {}
    try:
        networks = tuple(with_compiled_stages(network, dtype, graphs) for network in predictor.networks)
        with TRACING, without_a_progress_thread(), ignoring_warnings(Warning):
            outputs = [logits_of(network(window.clone())) for network in networks]
    except Exception:  # torch has many kinds of error for this, and none is the user's concern
        return None
    for network, output in zip(predictor.networks, outputs, strict=True):
        with torch.autocast(window.device.type, dtype, enabled=dtype != torch.float):
            expected = logits_of(network(window.clone())).float()
        if not (output - expected).square_().mean().sqrt() <= _TOLERANCE * expected.std():
            return None
    return replace(predictor, networks=networks, cpu_kernels=False, autocast=False, is_compiled=True)
