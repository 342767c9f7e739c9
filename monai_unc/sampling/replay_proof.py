"""Whether replay gives what real passes give, for the network at hand.

A skipped module does not write its state, such as ``self.skip``, so later modules would read what another window
left there. The proof provokes that: after one real pass on another window, the replay of the first must still give
the first's real output. It runs on a copy that is thrown away, because a failed replay may leave any state behind.
"""

import copy
import threading
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

from monai_unc.sampling.private_copy import evaluation_copy

#: Runs a network on a window that it leaves unchanged, with the same draw each time.
Pass = Callable[[nn.Module, Tensor], Any]

_TOLERANCE = 1e-5
_PLAIN = frozenset({type(None), bool, int, float, str, torch.Size})

#: By a network's first weight, because MedSAM wraps the same weights anew for each scan.
_verdicts = WeakIdKeyDictionary()
_lock = threading.Lock()


def fingerprint(network: nn.Module) -> int:
    """Changes with the modules, their code, and the tensors and plain values that they hold directly."""
    parts: list[Any] = []
    for name, module in network.named_modules():
        parts += [name, type(module)]
        if isinstance(module, torch.jit.ScriptModule):
            continue
        parts.append(type(module).forward)
        for key, value in (vars(module) | module._parameters | module._buffers).items():
            if type(value) in _PLAIN:
                parts.append(None if key == "training" else (key, value))
            elif type(value) is tuple:
                parts += [each for each in value if type(each) in _PLAIN]
            elif key == "forward":
                parts.append(getattr(value, "__code__", type(value)))
            elif not isinstance(value, dict) and isinstance(value, Tensor):
                parts.append((id(value), 0 if value.is_inference() else value._version))
    return hash(tuple(parts))


class ReplayProof:
    """The verdict on one of the user's networks and a set of sites. It is remembered while the network is unchanged."""

    def __init__(self, network: nn.Module, sites: Iterable[str]) -> None:
        self._network = network
        hooks = tuple(key for each in network.modules() for key in (*each._forward_pre_hooks, *each._forward_hooks))
        self._key = fingerprint(network), hooks, frozenset(sites)
        with _lock:
            self._known: dict[Hashable, bool] = _verdicts.setdefault(next(network.parameters(), network), {})

    def for_copy_of(self, network: nn.Module) -> "ReplayProof":
        """The same verdict, for another fold of the same architecture."""
        shared = copy.copy(self)
        shared._network = network
        return shared

    @property
    def holds(self) -> bool | None:
        """None until a window has been tried."""
        return self._known.get(self._key)

    def attempt(self, window: Tensor, output: Any, real: Pass, replayed: Pass) -> None:
        """Compare ``replayed`` with ``output``, which ``real`` gave for this window."""
        if window.flatten(2).diff().eq(0).all():
            return  # a blank window's output may not depend on the state
        trial = evaluation_copy(self._network)
        try:
            real(trial, _another(window))
            verdict = _agree(tree_leaves(replayed(trial, window)), tree_leaves(output))
        except (torch.OutOfMemoryError, MemoryError):
            raise
        except Exception:  # such as a pop from a list of skips that no module has filled
            verdict = False
        self._known[self._key] = verdict


def _another(window: Tensor) -> Tensor:
    """A window that differs everywhere, within the same range of values."""
    low, high = window.aminmax()
    noise = torch.rand(window.shape, generator=torch.Generator().manual_seed(0), device="cpu").to(window)
    return (window.flip(tuple(range(2, window.ndim))) + low + noise * (high - low)) / 2


def _agree(replayed: Sequence[Any], real: Sequence[Any]) -> bool:
    return all(
        one.shape == other.shape and torch.allclose(one, other, rtol=_TOLERANCE, atol=_TOLERANCE)
        for one, other in zip(replayed, real, strict=True)
        if isinstance(other, Tensor)
    )
