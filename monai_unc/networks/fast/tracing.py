"""Recording a network's pass as a graph, whose outputs are the logits and the features at some of its modules."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import reduce
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

from monai_unc.networks.sites import Change, Site, intercepting, logits_of
from monai_unc.per_thread import ignoring_warnings

#: Passes the features at a network's dropout sites through a function while the context lasts.
Intercept = Callable[[nn.Module, Change], AbstractContextManager[object]]

_SIZES = {"size", "numel", "__len__", "stride"}
_READS = {"item", "tolist", "numpy", "equal", "allclose", "is_nonzero"}
_READS |= {f"__{kind}__" for kind in ("bool", "int", "float", "index", "array", "dlpack", "contains")}


class Unconvertible(Exception):
    """A converted network would not do what this one does. The message says why, as a clause."""


class _RefusingReads(TorchFunctionMode):
    """Raises when Python reads a value that comes from the window. A trace would keep that value for every window."""

    def __init__(self, window: Tensor) -> None:
        super().__init__()
        self._derived = WeakIdKeyDictionary({window: True})

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **(kwargs or {})), getattr(func, "__name__", "")
        is_size = name in _SIZES or isinstance(result, torch.Size)
        if not is_size and any(
            isinstance(leaf, Tensor) and leaf in self._derived for leaf in tree_leaves((args, kwargs))
        ):
            if name in _READS:
                raise Unconvertible("its steps depend on the image's values")
            for leaf in tree_leaves((result, args[0] if name == "__setitem__" else None)):
                if isinstance(leaf, Tensor):
                    self._derived[leaf] = self._derived[leaf._base if leaf._is_view() else leaf] = True
        return result


class _Exposing(nn.Module):
    """A network that also returns its features at the sites, and then those at the taps."""

    def __init__(self, network: nn.Module, intercept: Intercept, taps: Sequence[Site]) -> None:
        super().__init__()
        self.network, self._intercept, self._taps = network, intercept, taps
        self.at_sites: list[tuple[int, Tensor]] = []
        self.at_taps: list[tuple[int, Tensor]] = []

    def forward(self, window: Tensor) -> tuple[Tensor, ...]:
        def keeping(kept: list[tuple[int, Tensor]]) -> Change:
            def keep(index: int, features: Tensor) -> Tensor:
                kept.append((index, features + 0.0))  # an operation of its own, which only what follows reads
                return kept[-1][1].clone()

            return keep

        with (
            intercepting(self.network, self._taps, keeping(self.at_taps)),
            self._intercept(self.network, keeping(self.at_sites)),
            _RefusingReads(window),
        ):
            self.logits = logits_of(self.network(window.clone())).float()
        return self.logits, *(features for _, features in self.at_sites + self.at_taps)


def thinned(logits: Tensor) -> Tensor:
    """Copy enough of the logits to compare two passes by. Those of a whole scan may take gigabytes."""
    return logits[..., :: logits.numel() // 2**24 + 1].clone()


class Trace:
    """The graph of one plain pass of a private copy of a network, on a batch of one window.

    Attributes:
        module: returns the logits, the features at ``sites``, and those at ``taps``.
        sites, taps: the number of each one that fired, in the order of the pass.
        logits: what torch gave in that pass, `thinned`.
    """

    def __init__(self, network: nn.Module, window: Tensor, intercept: Intercept, taps: Sequence[Site]) -> None:
        exposing = _Exposing(network, intercept, taps)
        with ignoring_warnings(Warning):
            self.module = torch.jit.trace(exposing, window, check_trace=False)
        self.shape, self.logits = window.shape, thinned(exposing.logits)
        self.sites, self.taps = ([index for index, _ in kept] for kept in (exposing.at_sites, exposing.at_taps))
        exposing.at_sites = exposing.at_taps = []
        del exposing.logits

    def use_weights_of(self, fold: nn.Module) -> None:
        """Put another fold's weights into the graph, which spares tracing it. No network is changed."""
        for path, module in self.module.network.named_modules(remove_duplicate=False):
            owner = reduce(getattr, filter(None, path.split(".")), fold)
            for name, _ in [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]:
                setattr(module, name, getattr(owner, name))
