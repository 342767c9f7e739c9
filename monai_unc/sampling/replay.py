"""Computing what lies upstream of the first dropout site once for all the draws on one window.

The first pass records the outermost module calls that end no later than the first site. Later passes get those
outputs back without running the modules. This needs no knowledge of the network.
"""

from collections import deque
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map

#: Bytes that `Replays` keeps at most.
_ONE_WINDOW, _ALL_WINDOWS = 2**26, 2**31


def _versions(values: Any) -> list[int]:
    """Torch counts the in-place changes of each tensor."""
    return [leaf._version for leaf in tree_leaves(values) if isinstance(leaf, Tensor)]


def _repack(values: Any) -> Any:
    """The same tensors in new containers: networks reverse and pop their lists of skips."""
    return tree_map(lambda leaf: leaf, values)


@dataclass
class _Call:
    module: nn.Module
    output: Any
    versions: list[int] | None  # None if the call changed its inputs, which a replay would not

    @property
    def reusable(self) -> bool:
        plain = all(isinstance(leaf, Tensor | int | float | None) for leaf in tree_leaves(self.output))
        return plain and self.versions == _versions(self.output)


class Replay:
    """Use one for each window: ``with replay.shared(): network(window)``, once for every draw."""

    def __init__(self, network: nn.Module, sites: Collection[nn.Module]) -> None:
        self._network = network
        self._sites = set(sites)
        self._calls: list[_Call] | None = None

    @property
    def nbytes(self) -> int:
        outputs = tree_leaves([call.output for call in self._calls or ()])
        return sum(leaf.untyped_storage().nbytes() for leaf in outputs if isinstance(leaf, Tensor))

    @contextmanager
    def shared(self) -> Iterator[None]:
        with ExitStack() as stack:
            if self._calls is None:
                self._record(stack)
            else:
                self._replay(stack, self._calls)
            yield

    def _record(self, stack: ExitStack) -> None:
        calls = self._calls = []
        running: list[tuple[int, list[int]]] = []
        reached = False

        def before(_module: nn.Module, inputs: Any, keywords: Any) -> None:
            if not reached:
                running.append((len(calls), _versions((inputs, keywords))))

        def after(module: nn.Module, inputs: Any, keywords: Any, output: Any) -> None:
            nonlocal reached
            if not reached:
                first_inner, versions = running.pop()
                untouched = versions == _versions((inputs, keywords))
                calls[first_inner:] = [_Call(module, _repack(output), _versions(output) if untouched else None)]
                reached = module in self._sites

        for module in self._network.modules():
            stack.enter_context(module.register_forward_pre_hook(before, with_kwargs=True))
            stack.enter_context(module.register_forward_hook(after, with_kwargs=True, prepend=True))

    def _replay(self, stack: ExitStack, calls: list[_Call]) -> None:
        pending = deque(calls)
        nested = False

        def forward(module: nn.Module, original: Any, *inputs: Any, **keywords: Any) -> Any:
            nonlocal nested
            if nested or not pending or pending[0].module is not module:
                return original(*inputs, **keywords)
            call = pending.popleft()
            if call.reusable:
                return _repack(call.output)
            nested = True
            try:
                return original(*inputs, **keywords)
            finally:
                nested = False

        for module in {call.module for call in calls}:
            own = vars(module)
            if "forward" in own:
                stack.callback(own.__setitem__, "forward", own["forward"])
            else:
                stack.callback(own.pop, "forward")
            own["forward"] = partial(forward, module, module.forward)


class Replays:
    """The replays of one view's windows. Small ones are kept from one batch of draws to the next, which spares a
    heavy encoder with a compact output, such as SAM's."""

    def __init__(self, network: nn.Module, sites: Collection[nn.Module]) -> None:
        self._new = partial(Replay, network, sites)
        self._kept: dict[int, tuple[Tensor, Replay]] = {}
        self._room = _ALL_WINDOWS

    @contextmanager
    def of(self, window: Tensor, number: int) -> Iterator[Replay]:
        """The number alone does not identify a window: an inferer may start again after running out of memory."""
        if number in self._kept and self._kept[number][0].equal(window):
            yield self._kept[number][1]
            return
        replay = self._new()
        yield replay
        if (size := replay.nbytes + window.nbytes) <= min(_ONE_WINDOW, self._room):
            self._kept[number] = window.clone(), replay
            self._room -= size
