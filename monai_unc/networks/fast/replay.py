"""Computing what lies upstream of the first dropout site once for all the draws on one window.

The first pass records the outermost module calls that end no later than the first site. Later passes get those
outputs back without running the modules. This needs no knowledge of the network, but is right only if those
modules keep no state, so nothing is replayed before a `ReplayProof` holds.

A hook can replace a module's output but cannot stop it from running, so a replay patches ``forward`` on a private copy.
"""

import copy
import threading
from collections import deque
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.weak import WeakIdKeyDictionary

from monai_unc.devices import is_out_of_memory
from monai_unc.networks.private_copy import evaluation_copy

#: Runs a network on a window that it leaves unchanged, with the same draw each time.
Pass = Callable[[nn.Module, Tensor], Any]

_TOLERANCE = 1e-5
_PLAIN = frozenset({type(None), bool, int, float, str, torch.Size})
_OF_EVERY_MODULE = frozenset(vars(nn.Module()))
#: Bytes that are kept at most: for one window, and for all folds and windows on the host or on a GPU.
_ONE_WINDOW, _ON_HOST, _ON_DEVICE = 2**26, 2**31, 2**29

#: The proofs' verdicts by a network's first weight, because MedSAM wraps the same weights anew for each scan.
_verdicts = WeakIdKeyDictionary()
_lock = threading.Lock()


def fingerprint(network: nn.Module) -> int:
    """Hash a network's modules, their code, and the tensors and plain values that they or their helpers hold."""
    parts: list[Any] = []
    for name, module in network.named_modules():
        parts += [name, type(module)]
        if not isinstance(module, torch.jit.ScriptModule):
            held = {key: value for key, value in vars(module).items() if key not in _OF_EVERY_MODULE}
            parts += [type(module).forward, _state(held | module._parameters | module._buffers, depth=4)]
    return hash(tuple(parts))


def _state(value: Any, depth: int) -> Hashable:
    if type(value) in _PLAIN:
        return value
    if isinstance(value, Tensor):
        return id(value), 0 if value.is_inference() else value._version
    if callable(value) or not depth:
        return getattr(value, "__code__", None) or id(type(value))
    if not isinstance(value, list | tuple):
        value = (value if isinstance(value, dict) else getattr(value, "__dict__", {})).values()
    return tuple(_state(item, depth - 1) for item in list(value))


class ReplayProof:
    """Remembers whether a replayed pass equals a real one, for one network and one set of sites.

    It is remembered while the network is unchanged.
    """

    def __init__(self, network: nn.Module, sites: Iterable[str]) -> None:
        self._network = network
        hooks = tuple(
            key for module in network.modules() for key in (*module._forward_pre_hooks, *module._forward_hooks)
        )
        self._key = fingerprint(network), hooks, frozenset(sites)
        with _lock:
            self._verdicts: dict[Hashable, bool] = _verdicts.setdefault(next(network.parameters(), network), {})

    def for_copy_of(self, network: nn.Module) -> "ReplayProof":
        """Return a proof that shares this verdict, for another fold of the same architecture."""
        shared = copy.copy(self)
        shared._network = network
        return shared

    @property
    def holds(self) -> bool | None:
        """Whether a replay gave the same output as a real pass. None until a window has been tried."""
        return self._verdicts.get(self._key)

    def attempt(self, window: Tensor, output: Any, real: Pass, replayed: Pass) -> None:
        """Reach a verdict by comparing ``replayed`` with ``output``, which ``real`` gave for this window.

        The replay runs on a copy that has just seen another window, so any state shows as a difference.
        """
        if window.flatten(2).diff().eq(0).all():
            return  # a blank window's output may not depend on the state
        trial = evaluation_copy(self._network)
        try:
            real(trial, another_window(window))
            verdict = _agree(tree_leaves(replayed(trial, window)), tree_leaves(output))
        except Exception as error:  # such as a pop from a list of skips that no module has filled
            if is_out_of_memory(error):
                raise
            verdict = False
        self._verdicts[self._key] = verdict


def another_window(window: Tensor) -> Tensor:
    """Return a window that differs everywhere, within the same range of values."""
    low, high = window.aminmax()
    noise = torch.rand(window.shape, generator=torch.Generator().manual_seed(0), device="cpu").to(window)
    return (window.flip(tuple(range(2, window.ndim))) + low + noise * (high - low)) / 2


def _agree(replayed: Sequence[Any], real: Sequence[Any]) -> bool:
    return all(
        actual.shape == expected.shape and torch.allclose(actual, expected, rtol=_TOLERANCE, atol=_TOLERANCE)
        for actual, expected in zip(replayed, real, strict=True)
        if isinstance(expected, Tensor)
    )


def _versions(*values: Any) -> list[int]:
    """Return torch's count of in-place changes for each tensor. Most modules take and give a bare one."""
    leaves = (leaf for value in values for leaf in ([value] if isinstance(value, Tensor) else tree_leaves(value)))
    return [leaf._version for leaf in leaves if isinstance(leaf, Tensor)]


def _repack(values: Any) -> Any:
    """Put the same tensors into new containers, because networks reverse and pop their lists of skips."""
    return values if isinstance(values, Tensor) else tree_map(lambda leaf: leaf, values)


@dataclass
class _Call:
    """One recorded call of a module."""

    module: str
    output: Any
    versions: list[int] | None  # None if the call changed its inputs, which a replay would not

    @property
    def reusable(self) -> bool:
        """Whether the output is only tensors and numbers, and neither it nor the inputs were changed in place."""
        plain = all(isinstance(leaf, Tensor | int | float | None) for leaf in tree_leaves(self.output))
        return plain and self.versions == _versions(self.output)


class _Recording:
    """The module outputs of one window upstream of the sites.

    Modules go by name, so any copy of the network can replay it.
    """

    def __init__(self) -> None:
        self._calls: list[_Call] = []

    @property
    def nbytes(self) -> int:
        outputs = tree_leaves([call.output for call in self._calls])
        return sum(leaf.untyped_storage().nbytes() for leaf in outputs if isinstance(leaf, Tensor))

    def record(self, run: Pass, network: nn.Module, window: Tensor, sites: Collection[str]) -> Any:
        """Do a real pass, record its calls up to the first site, and return its output."""
        calls = self._calls
        site_modules = {network.get_submodule(site) for site in sites}
        running: list[tuple[int, list[int]]] = []
        reached = False

        def before(_module: nn.Module, inputs: Any, keywords: Any) -> None:
            if not reached:
                running.append((len(calls), _versions(*inputs, *keywords.values())))

        def after(name: str, module: nn.Module, inputs: Any, keywords: Any, output: Any) -> None:
            nonlocal reached
            if not reached:
                first_inner, versions = running.pop()
                untouched = versions == _versions(*inputs, *keywords.values())
                calls[first_inner:] = [_Call(name, _repack(output), _versions(output) if untouched else None)]
                reached = module in site_modules

        with ExitStack() as stack:
            for name, module in network.named_modules():
                if not isinstance(module, torch.jit.ScriptModule):  # takes no hooks
                    stack.enter_context(module.register_forward_pre_hook(before, with_kwargs=True))
                    stack.enter_context(
                        module.register_forward_hook(partial(after, name), with_kwargs=True, prepend=True)
                    )
            return run(network, window)

    def replay(self, run: Pass, network: nn.Module, window: Tensor) -> Any:
        """Do a pass that skips the recorded calls, and return its output."""
        pending = deque(self._calls)
        nested = False

        def forward(name: str, original: Any, *inputs: Any, **keywords: Any) -> Any:
            nonlocal nested
            if nested or not pending or pending[0].module != name:
                return original(*inputs, **keywords)
            call = pending.popleft()
            if call.reusable:
                return _repack(call.output)
            nested = True
            try:
                return original(*inputs, **keywords)
            finally:
                nested = False

        with ExitStack() as stack:
            for name in {call.module for call in self._calls}:
                module = network.get_submodule(name)
                attributes = vars(module)
                if "forward" in attributes:
                    stack.callback(attributes.__setitem__, "forward", attributes["forward"])
                else:
                    stack.callback(attributes.pop, "forward")
                attributes["forward"] = partial(forward, name, module.forward)
            return run(network, window)


@dataclass
class _KeptRecording:
    """A recording that is kept for later batches, with what shows whether it is still valid."""

    window: Tensor
    recording: _Recording
    state: int  # the network's fingerprint after the real pass


class ReplayBudget:
    """The memory for kept recordings, which several `Replays` share."""

    def __init__(self) -> None:
        self._taken = 0

    def take(self, size: int, device: torch.device) -> bool:
        """Reserve ``size`` bytes if they fit, and return whether they did."""
        fits = size <= _ONE_WINDOW and self._taken + size <= (_ON_HOST if device.type == "cpu" else _ON_DEVICE)
        if fits:
            self._taken += size
        return fits


class Replays:
    """Runs the passes on one view's windows, and replays what they share.

    Small recordings are kept from one batch of draws to the next, which spares a heavy encoder with a compact output,
    such as SAM's.

    Args:
        network: a private copy, since its modules are hooked and patched.
        proof: for the network that it was copied from, and these sites.
        budget: the memory for kept recordings; None if no later batch will come.
    """

    def __init__(
        self, network: nn.Module, sites: Collection[str], proof: ReplayProof, budget: ReplayBudget | None
    ) -> None:
        self._network, self._sites, self._proof = network, sites, proof
        self._kept: dict[int, _KeptRecording] = {}
        self._budget = budget

    def run(self, passes: Sequence[Pass], window: Tensor, number: int) -> Iterator[Any]:
        """Yield the output of each pass on the window with this number."""
        network = self._network
        recording = self._kept_for(window, number)
        if recording is None and self._proof.holds is not False and (self._budget or len(passes) > 1):
            first, *passes = passes
            recording = _Recording()
            output = recording.record(first, network, window, self._sites)
            if self._proof.holds is None:
                self._proof.attempt(window, output, first, partial(recording.replay, first))
            self._keep(window, number, recording)
            yield output
        for run_pass in passes:
            yield (
                recording.replay(run_pass, network, window)
                if recording and self._proof.holds
                else run_pass(network, window)
            )

    def _kept_for(self, window: Tensor, number: int) -> _Recording | None:
        """Return this window's kept recording, if it is still valid.

        The number alone does not identify a window: an inferer may start again after running out of memory.
        The fingerprint shows state that only some windows change, and the proof's may not have: a size, or a flag.
        """
        kept = self._kept.get(number)
        if kept and kept.window.equal(window) and kept.state == fingerprint(self._network):
            return kept.recording
        return None

    def _keep(self, window: Tensor, number: int, recording: _Recording) -> None:
        if self._budget and self._budget.take(recording.nbytes + window.nbytes, window.device):
            self._kept[number] = _KeptRecording(window.clone(), recording, fingerprint(self._network))
