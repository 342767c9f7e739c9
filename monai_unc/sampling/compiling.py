"""A faster pass for nnU-Nets on a GPU: half precision, channels-last, and ``torch.compile``.

Each stage of the network is compiled by itself. Dropout, replay and the encoder's features hook the stages' outputs,
so they work as on any network. The weights are inputs of the compiled code, so all folds share it.

While a stage is traced, calls of instance normalisation are intercepted: torch's own undoes the channels-last layout.
"""

import copy
import math
import os
import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from monai_unc.per_thread import ignoring_warnings
from monai_unc.sampling.predictor import Predictor, logits_of
from monai_unc.sampling.recipe import Recipe, dropout_wrapper
from monai_unc.sampling.sites import known_blocks
from monai_unc.sampling.window_runner import without_gradients

#: Passes times a window's voxels times the network's first width. So much takes an H100 about 15 s uncompiled, of which
#: compiling saves two thirds. That is what it costs to load compiled code from the cache.
WORTHWHILE_WORK = 1000 * 128**3 * 32
#: The logits may differ from a plain pass's by this share of their deviation, as a root mean square.
_TOLERANCE = 0.01
_LAYOUTS = {4: torch.channels_last, 5: torch.channels_last_3d}
_CONVOLUTIONS = nn.Conv2d | nn.Conv3d | nn.ConvTranspose2d | nn.ConvTranspose3d
_NORMS = nn.InstanceNorm2d | nn.InstanceNorm3d | nn.BatchNorm2d | nn.BatchNorm3d
#: Tracing changes ``nn.Module`` for the whole process while it lasts, and compiled code refuses to run meanwhile.
_TRACING = threading.RLock()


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
    return {site.module for site in sites} <= _stage_names(predictor.networks[0])


def _stage_names(network: nn.Module) -> set[str]:
    blocks = known_blocks(network)
    return {site.module for site in blocks.at("global")} if blocks else set()


def _work_of_a_sweep(predictor: Predictor, image: Tensor) -> int:
    """Return the work of one pass over all windows, in the unit of `WORTHWHILE_WORK`."""
    windows: Any = predictor.windows
    width = next(module.out_channels for module in predictor.networks[0].modules() if isinstance(module, _CONVOLUTIONS))
    return windows.count(image.shape[1:]) * math.prod(windows.patch) * width


@without_gradients()
def compiled_and_proved(predictor: Predictor, image: Tensor, dtype: torch.dtype) -> Predictor | None:
    """Compile every fold, and compare each with a plain pass on the middle of the image.

    Returns:
        None if one differs, or if compiling fails, as it does on a machine without a compiler.
    """
    windows: Any = predictor.windows
    window = windows.middle(image).to(predictor.device)
    graphs: dict[str, _Graph] = {}
    try:
        networks = tuple(_with_compiled_stages(network, dtype, graphs) for network in predictor.networks)
        with _TRACING, _without_a_progress_thread(), ignoring_warnings(Warning):
            outputs = [logits_of(network(window.clone())) for network in networks]
    except Exception:  # torch has many kinds of error for this, and none is the user's concern
        return None
    for network, output in zip(predictor.networks, outputs, strict=True):
        with torch.autocast(window.device.type, dtype, enabled=dtype != torch.float):
            expected = logits_of(network(window.clone())).float()
        if not (output - expected).square_().mean().sqrt() <= _TOLERANCE * expected.std():
            return None
    return replace(predictor, networks=networks, cpu_kernels=False, autocast=False, is_compiled=True)


@contextmanager
def _without_a_progress_thread() -> Iterator[None]:
    """Switch off tqdm's monitor thread, which never ends. Torch's hidden progress bars would start it."""
    from tqdm import tqdm  # it comes with nnU-Net

    interval, tqdm.monitor_interval = tqdm.monitor_interval, 0
    try:
        yield
    finally:
        tqdm.monitor_interval = interval


def _with_compiled_stages(network: nn.Module, dtype: torch.dtype, graphs: dict[str, "_Graph"]) -> nn.Module:
    """Copy the network. As under autocast, its convolutions get ``dtype`` while its norms keep float32."""
    result = copy.deepcopy(network)
    for module in result.modules():
        if isinstance(module, _CONVOLUTIONS):
            module.to(dtype, memory_format=_LAYOUTS[module.weight.ndim])  # type: ignore[call-overload]
    for name in _compilable(result, _stage_names(result)):
        stage = result.get_submodule(name)
        result.set_submodule(name, _CompiledStage(stage, graphs.setdefault(name, _Graph(stage, dtype))))
    return result


def _compilable(network: nn.Module, sites: Collection[str]) -> list[str]:
    """List the outermost callable modules that hold a norm, and no site but at their own output."""
    chosen: list[str] = []
    for name, module in network.named_modules():
        is_outermost = name and not any(name.startswith(f"{outer}.") for outer in chosen)
        holds_site = any(network.get_submodule(site) in set(module.modules()) - {module} for site in sites)
        has_norm = any(isinstance(inner, _NORMS) for inner in module.modules())
        if is_outermost and has_norm and not holds_site and not isinstance(module, nn.ModuleList):
            chosen.append(name)
    return chosen


def _tensors(stage: nn.Module) -> dict[str, Tensor]:
    return dict(stage.named_parameters()) | dict(stage.named_buffers())


class _CompiledStage(nn.Module):
    """One fold's weights of a stage. It has no submodules, so nothing can hook what was compiled."""

    def __init__(self, stage: nn.Module, graph: "_Graph") -> None:
        super().__init__()
        self.graph = graph
        for number, tensor in enumerate(_tensors(stage).values()):
            self.register_parameter(f"weight_{number}", nn.Parameter(tensor.detach(), requires_grad=False))

    def forward(self, features: Tensor) -> Tensor:
        return self.graph.run(features, [weight.data for weight in self.parameters()])


class _Graph:
    """The compiled code of one stage, made at its first call. It has slots, so that private copies share it."""

    __slots__ = ("_code", "_dtype", "_stage", "_strides")

    def __init__(self, stage: nn.Module, dtype: torch.dtype) -> None:
        self._stage, self._dtype = stage, dtype
        self._code: Callable[..., Tensor] | None = None
        self._strides: tuple[int, ...] = ()

    def run(self, features: Tensor, weights: Sequence[Tensor]) -> Tensor:
        if features.dtype != self._dtype or features.stride() != self._strides:  # other strides would compile anew
            layout = _LAYOUTS[features.ndim]
            features = torch.empty_like(features, dtype=self._dtype, memory_format=layout).copy_(features)
        with _TRACING, torch.autocast(features.device.type, enabled=False):
            if self._code is None:
                self._code, self._strides = self._compile(features, weights), features.stride()
            return self._code(features, *weights)

    def _compile(self, features: Tensor, weights: Sequence[Tensor]) -> Callable[..., Tensor]:
        """Trace the stage and compile it.

        Tracing gives each stage code of its own; torch compiles shared code for only a few shapes.
        """
        from torch.fx.experimental.proxy_tensor import make_fx  # this takes a second, so not before it is needed

        def forward(features: Tensor, *weights: Tensor) -> Tensor:
            named = dict(zip(_tensors(self._stage), weights, strict=True))
            with _LayoutKeepingNorm():
                return torch.func.functional_call(self._stage, named, (features,))

        # Torch's pool of compiling processes would outlive the call, so only the process's owner may ask for it.
        options: Any = {} if "TORCHINDUCTOR_COMPILE_THREADS" in os.environ else {"compile_threads": 1}
        traced = make_fx(forward, tracing_mode="fake")(features, *weights)
        return torch.compile(traced, dynamic=False, fullgraph=True, options=options)


class _LayoutKeepingNorm(TorchFunctionMode):
    """Writes instance normalisation out. Torch's own turns a channels-last map back, which costs all the gain."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is not functional.instance_norm or not kwargs["use_input_stats"]:
            return func(*args, **kwargs)
        (features,) = args
        space = tuple(range(2, features.ndim))
        variance, mean = torch.var_mean(features.float(), space, correction=0, keepdim=True)
        result = (features - mean) * (variance + kwargs["eps"]).rsqrt()
        if kwargs["weight"] is not None:
            weight, bias = (kwargs[name].view(-1, *[1] * len(space)) for name in ("weight", "bias"))
            result = result * weight + bias
        return result.to(features.dtype)
