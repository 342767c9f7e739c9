"""A faster pass for nnU-Nets on a GPU: half precision, channels-last, and ``torch.compile``.

Each stage of the network is compiled by itself. Dropout, replay and the encoder's features hook the stages' outputs,
so they work as on any network. The weights are inputs of the compiled code, so all folds share it.

While a stage is traced, calls of instance normalisation are intercepted: torch's own undoes the channels-last layout.
"""

import copy
import os
import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from monai_unc.networks.sites import known_blocks

_LAYOUTS = {4: torch.channels_last, 5: torch.channels_last_3d}
CONVOLUTIONS = nn.Conv2d | nn.Conv3d | nn.ConvTranspose2d | nn.ConvTranspose3d
_NORMS = nn.InstanceNorm2d | nn.InstanceNorm3d | nn.BatchNorm2d | nn.BatchNorm3d
#: Tracing changes ``nn.Module`` for the whole process while it lasts, and compiled code refuses to run meanwhile.
TRACING = threading.RLock()


def stage_names(network: nn.Module) -> set[str]:
    """Return the names of a known network's encoder and decoder stages."""
    blocks = known_blocks(network)
    return {site.module for site in blocks.at("global")} if blocks else set()


@contextmanager
def without_a_progress_thread() -> Iterator[None]:
    """Switch off tqdm's monitor thread, which never ends. Torch's hidden progress bars would start it."""
    from tqdm import tqdm  # it comes with nnU-Net

    interval, tqdm.monitor_interval = tqdm.monitor_interval, 0
    try:
        yield
    finally:
        tqdm.monitor_interval = interval


def with_compiled_stages(network: nn.Module, dtype: torch.dtype, graphs: dict[str, "Graph"]) -> nn.Module:
    """Copy the network. As under autocast, its convolutions get ``dtype`` while its norms keep float32."""
    result = copy.deepcopy(network)
    for module in result.modules():
        if isinstance(module, CONVOLUTIONS):
            module.to(dtype, memory_format=_LAYOUTS[module.weight.ndim])  # type: ignore[call-overload]
    for name in _compilable(result, stage_names(result)):
        stage = result.get_submodule(name)
        result.set_submodule(name, _CompiledStage(stage, graphs.setdefault(name, Graph(stage, dtype))))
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
    """Runs a compiled stage with one fold's weights. It has no submodules, since hooks on them would not fire."""

    def __init__(self, stage: nn.Module, graph: "Graph") -> None:
        super().__init__()
        self.graph = graph
        for number, tensor in enumerate(_tensors(stage).values()):
            self.register_parameter(f"weight_{number}", nn.Parameter(tensor.detach(), requires_grad=False))

    def forward(self, features: Tensor) -> Tensor:
        return self.graph.run(features, [weight.data for weight in self.parameters()])


class Graph:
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
        with TRACING, torch.autocast(features.device.type, enabled=False):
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
