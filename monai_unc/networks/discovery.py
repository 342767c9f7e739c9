"""Dropout for an unknown network: finding its steps by watching one pass.

The pass is watched through hooks, because a network's attributes show neither the order of its calls nor the sizes of
its feature maps. It gives a tree of module calls. Large branches are opened until only steps are left: a few layers
with weights that end in one feature map. A step that is finer than an earlier one belongs to the decoder. A network
that never goes back up, such as a dilated stack or a plain transformer, has its later half taken as the decoder.
"""

import itertools
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from monai_unc.errors import UncertaintyError
from monai_unc.networks.sites import Blocks, Site, candidate_modules

#: A call with more than this share of the network's layers is not one step.
_LARGEST_STEP = 1 / 3
#: The most sites in either half of a network without a decoder. More sites would make one rate ever stronger.
_MOST_SITES = 4
#: A network that crosses between resolutions again and again gets dropout after only its last few steps.
_MOST_DECODER_SITES = 6


@dataclass(eq=False)
class _Call:
    """One call of a module, with the calls within it.

    ``shape`` is that of its output, or of the one tensor among its outputs, whose position is ``item``.
    """

    name: str
    module: nn.Module
    inner: list["_Call"] = field(default_factory=list)
    shape: tuple[int, ...] = ()
    item: int = 0

    @property
    def layers(self) -> list["_Call"]:
        """The calls with weights of their own within this one. A norm's scale does not count."""
        if self._inner_layers:
            return self._inner_layers
        return [self] if any(weight.ndim > 1 for weight in self.module.parameters()) else []

    @cached_property
    def _inner_layers(self) -> list["_Call"]:
        return [layer for call in self.inner for layer in call.layers]


@dataclass(frozen=True)
class _Step:
    """A site where dropout could go, with the size of its feature map and its number of layers."""

    site: Site
    channels: int
    voxels: int
    layers: int


class BlockFinder:
    """Finds a network's encoder and decoder steps from the first pass that happens while it is `listening`."""

    def __init__(self, network: nn.Module) -> None:
        self._network = network
        self._root: _Call | None = None
        self._window: tuple[int, ...] = ()
        self._batch = 1

    @contextmanager
    def listening(self) -> Iterator[None]:
        """Record the tree of module calls in this context, unless a pass has been recorded already."""
        running = [_Call("", self._network)]

        def before(name: str, module: nn.Module, inputs: Any) -> None:
            if len(running) == 1:
                self._batch, self._window = len(inputs[0]), tuple(inputs[0].shape[2:])
            running.append(_Call(name, module))
            running[-2].inner.append(running[-1])

        def after(_module: nn.Module, _inputs: Any, output: Any) -> None:
            call = running.pop()
            items = output if isinstance(output, tuple | list) else [output]
            tensors = [(index, item) for index, item in enumerate(items) if isinstance(item, Tensor)]
            if len(tensors) == 1 or (tensors and len(running) == 1):
                call.item, call.shape = tensors[0][0], tuple(tensors[0][1].shape)

        with ExitStack() as stack:
            if self._root is None:
                for name, module in self._network.named_modules():
                    if not isinstance(module, torch.jit.ScriptModule):  # takes no hooks
                        stack.enter_context(module.register_forward_pre_hook(partial(before, name)))
                        stack.enter_context(module.register_forward_hook(after))
            yield
        self._root = self._root or next(iter(running[0].inner), None)

    def blocks(self) -> Blocks:
        """Return the sites of the encoder and the decoder in the recorded pass."""
        steps = self._steps(self._root) if self._root else []
        if not steps:
            raise UncertaintyError(
                f"No step of {type(self._network).__name__} gives a feature map, so set `sites` to the modules that "
                f"dropout should follow; candidates are {candidate_modules(self._network)}."
            )
        levels = [list(run)[-1] for _, run in itertools.groupby(steps, lambda step: step.voxels)]
        coarsest = list(itertools.accumulate((step.voxels for step in levels), min))
        encoder = [step for step, least in zip(levels, coarsest, strict=True) if step.voxels == least]
        decoder = [step for step in levels if step not in encoder and step.voxels < math.prod(self._window)]
        decoder = decoder[-_MOST_DECODER_SITES:]
        if not decoder:
            half = len(steps) // 2
            encoder, decoder = _spread(steps[:half] or steps), _spread(steps[half:-1] or steps[-2:][:1])
        return Blocks(tuple(step.site for step in encoder), tuple(step.site for step in decoder))

    def _steps(self, root: _Call) -> list[_Step]:
        """List the steps in the order of the pass, without heads, gates and modules that are called more than once."""
        call_counts = Counter(call.name for call in _all_calls(root))
        steps: list[_Step] = []
        last: _Call | None = None
        for call in self._opened(root, len(root.layers), call_counts):
            once = call_counts[call.name] == 1
            if call.layers:
                step = self._step(call) if once else None
                if step:
                    steps.append(step)
                last = call if step else None
            elif last and call.shape == last.shape and once:  # its normalisation or activation
                steps[-1] = replace(steps[-1], site=replace(steps[-1].site, module=call.name, item=call.item))
            elif last and call.shape != last.shape:
                last = None
        classes = root.shape[1] if len(root.shape) > 1 else 0
        inner = [step for step in steps if step.voxels > 1 and step.channels > 1]
        return [step for step in inner if step.channels != classes or step.layers > 1] or inner[:-1] or steps

    def _opened(self, call: _Call, all_layers: int, call_counts: Counter[str]) -> Iterator[_Call]:
        """Yield the calls within this one. Each that is more than one step or layer is replaced by its own calls."""
        for inner in call.inner:
            if inner.layers in ([], [inner]) or (call_counts[inner.name] == 1 and self._is_one_step(inner, all_layers)):
                yield inner
            else:
                yield from self._opened(inner, all_layers, call_counts)

    def _is_one_step(self, call: _Call, all_layers: int) -> bool:
        """Whether the call is small, and changes the resolution at most once after its first layer."""
        step, first = self._step(call), self._step(call.layers[0])
        if step is None or len(call.layers) > _LARGEST_STEP * all_layers or _nests(call):
            return False
        return first is None or abs(math.log2(step.voxels / first.voxels)) < len(self._window) + 0.5

    def _step(self, call: _Call) -> _Step | None:
        """Describe a call as a step, if it gives a feature map: channels first, channels last, or tokens on a grid."""
        shape, layers = call.shape, call.layers
        site = Site(call.name, call.item)
        if len(shape) == len(self._window) + 2 and layers:
            width = getattr(layers[-1].module, "out_features", None)  # a linear layer works on the last axis
            if shape[-1] == width and (shape[1] != width or layers[-1].shape == shape):
                return _Step(replace(site, channels_last=True), shape[-1], math.prod(shape[1:-1]), len(layers))
            return _Step(site, shape[1], math.prod(shape[2:]), len(layers))
        if len(shape) == 3 and shape[0] == self._batch and (grid := _token_grid(shape[1], self._window)):
            return _Step(replace(site, tokens=grid), shape[-1], math.prod(grid), len(layers))
        return None


def _all_calls(call: _Call) -> Iterator[_Call]:
    for inner in call.inner:
        yield inner
        yield from _all_calls(inner)


def _nests(call: _Call) -> bool:
    """Whether a module calls another of its own class: a U-Net may be written as a level that holds the next one."""
    kind = type(call.module)
    return not kind.__module__.startswith("torch.") and any(type(inner.module) is kind for inner in _all_calls(call))


def _token_grid(tokens: int, window: Sequence[int]) -> tuple[int, ...] | None:
    """Find the grid of square patches that gives a window so many tokens, with or without a class token."""
    grids = (tuple(size // patch for size in window) for patch in range(1, min(window) + 1))
    return next((grid for grid in grids if math.prod(grid) in (tokens, tokens - 1) and math.prod(grid) > 1), None)


def _spread(steps: Sequence[_Step]) -> list[_Step]:
    """Select at most ``_MOST_SITES`` evenly spaced steps."""
    places = np.linspace(0, len(steps) - 1, min(len(steps), _MOST_SITES)).round().astype(int)
    return [steps[place] for place in places]
