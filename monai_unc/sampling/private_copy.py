"""A copy of a network or an inferer that one call may hook, switch to eval mode and run, while others use the original.

Weights are shared. Whatever else a module holds is copied, so that state stays with the call that wrote it: submodules,
buffers, containers, helper objects, bound methods and closures. ``copy.deepcopy`` would leave closures pointing at the
original, and fail on a stored activation or a lock.

Hooks are only redirected: where one refers to a part of the network it gets that part's copy, and all else that it
refers to stays the user's, so a hook that collects activations still fills the user's list.
"""

import copy
import sys
import weakref
from collections import OrderedDict, deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from types import BuiltinMethodType, CellType, CodeType, FunctionType, MethodType, MethodWrapperType, SimpleNamespace
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

T = TypeVar("T")

_ATOMS = frozenset({type(None), bool, int, float, str})
_HOOKS = ("_forward_pre_hooks", "_forward_hooks")
#: Helper objects are copied to this depth. Further out lie things like a trainer's data sets.
_HELPER_DEPTH = 2
#: How many references are followed from a hook in search of the network's parts.
_REACH = 4


def private_copy(original: T) -> T:
    return _Copier().run(original)


def evaluation_copy(network: nn.Module) -> nn.Module:
    """A private copy in eval mode."""
    copier = _Copier()
    for module in network.modules():
        if _is_training(module) and type(module).train is not nn.Module.train:
            # Its own `train` may change weights, as LoRA's does to merge them.
            for weight in module.parameters():
                copier.copies[id(weight)] = weight, nn.Parameter(weight.detach().clone(), weight.requires_grad)
    own = copier.run(network)
    return own.eval() if any(_is_training(module) for module in own.modules()) else own


def _is_training(module: nn.Module) -> bool:
    return getattr(module, "training", False)  # frozen TorchScript has no mode


def _is_helper(kind: type) -> bool:
    """A class whose instances are no more than their attributes. Python's own, such as events and loggers, are not."""
    return kind is SimpleNamespace or (
        kind.__new__ is object.__new__
        and kind.__dictoffset__ != 0
        and kind.__module__.partition(".")[0] not in sys.stdlib_module_names
        and not hasattr(kind, "__del__")
        and not any(vars(base).get("__slots__") for base in kind.__mro__)
    )


class _Copier:
    """Containers are read through snapshots, because the user's thread may be changing them."""

    def __init__(self) -> None:
        #: By id, each original and its copy. Holding the original keeps its id from being used again.
        self.copies: dict[int, tuple[Any, Any]] = {}
        self._helpers: list[Any] = []
        self._depth = 0
        self._hooks: list[dict[int, Any]] = []

    def run(self, original: T) -> T:
        own = self._copy(original)
        # Level by level, so that an object which is held both near and far has one copy.
        while self._helpers:
            self._depth += 1
            helpers, self._helpers = self._helpers, []
            for helper in helpers:
                self._fill(vars(helper), self._copy)
        for hooks in self._hooks:
            self._fill(hooks, self._redirect)
        return own

    def _keep(self, original: Any, own: T) -> T:
        self.copies[id(original)] = original, own
        return own

    def _fill(self, mapping: dict[Any, Any], convert: Callable[[Any], Any]) -> None:
        for key, value in list(mapping.items()):
            if type(value) not in _ATOMS:
                mapping[key] = convert(value)

    def _copy(self, value: Any) -> Any:
        kind = type(value)
        if known := self.copies.get(id(value)):
            return known[1]
        if kind in (OrderedDict, dict, set) and not value:  # most of what a module holds
            return self._keep(value, kind())
        if kind in _ATOMS or isinstance(value, nn.Parameter):
            return value
        if isinstance(value, nn.Module):
            return self._copy_module(value)
        if isinstance(value, Tensor | np.ndarray):
            return self._keep(value, value.clone() if isinstance(value, Tensor) else value.copy())
        if kind is FunctionType:
            return self._copy_function(value)
        if isinstance(value, dict | list | set | deque):
            own = self._keep(value, value.copy() if kind in (OrderedDict, dict, deque) else copy.copy(value))
            return self._refill(own, self._copy)
        if _is_helper(kind):
            if self._depth == _HELPER_DEPTH:
                return self._redirect(value)
            self._helpers.append(self._keep(value, _shallow(value)))
            return self._helpers[-1]
        return self._rebuild(value, self._copy)

    def _copy_module(self, module: nn.Module) -> nn.Module:
        if isinstance(module, torch.jit.ScriptModule):  # its attributes live in C++, so its weights are copied too
            return self._keep(module, copy.deepcopy(module))
        own = self._keep(module, _shallow(module))
        attributes = vars(own)
        # Compiled code is tied to the original and may skip new hooks, so the copy runs uncompiled.
        attributes.pop("_compiled_call_impl", None)
        if "dynamo_ctx" in attributes and "_orig_mod" in own._modules:
            attributes.update(forward=own.get_submodule("_orig_mod").__call__, _forward=None, dynamo_ctx=None)
        hooks = {name: self._keep(attributes[name], attributes.pop(name).copy()) for name in _HOOKS}
        self._hooks.extend(each for each in hooks.values() if each)
        self._fill(attributes, self._copy)
        attributes.update(hooks)
        return own

    def _copy_function(self, function: FunctionType) -> FunctionType:
        for each in _named_globals(function).values():
            if isinstance(each, nn.Module):
                self._copy(each)
        if not (function.__closure__ or function.__defaults__ or function.__kwdefaults__):
            return self._redirect(function)
        cells = function.__closure__ or ()
        new = [cell for cell in cells if id(cell) not in self.copies]
        for cell in new:
            self._keep(cell, CellType())
        own = self._keep(function, self._function(function, tuple(self.copies[id(cell)][1] for cell in cells)))
        for cell in new:
            for held in _contents(cell):
                self.copies[id(cell)][1].cell_contents = self._copy(held)
        own.__defaults__, own.__kwdefaults__ = self._copy(function.__defaults__), self._copy(function.__kwdefaults__)
        return own

    def _function(self, function: FunctionType, cells: tuple[CellType, ...]) -> FunctionType:
        """With these cells, and with the copies of the globals that it names: a script's network is a global."""
        names = function.__globals__
        if copied := self._copied_globals(function):
            names = names | copied
        own = FunctionType(function.__code__, names, function.__name__, function.__defaults__, cells)
        own.__kwdefaults__ = function.__kwdefaults__
        vars(own).update(vars(function))
        return own

    def _copied_globals(self, function: FunctionType) -> dict[str, Any]:
        found = {name: self.copies.get(id(each)) for name, each in _named_globals(function).items()}
        return {name: known[1] for name, known in found.items() if known}

    def _refill(self, container: Any, convert: Callable[[Any], Any]) -> Any:
        if isinstance(container, dict):
            self._fill(container, convert)
            if any(isinstance(key, nn.Module) for key in container):
                items = [(convert(key) if isinstance(key, nn.Module) else key, each) for key, each in container.items()]
                container.clear()
                container.update(items)
        elif isinstance(container, set):
            modules = [each for each in container if isinstance(each, nn.Module)]
            container.difference_update(modules)
            container.update(map(convert, modules))
        else:
            for index in range(len(container)):
                container[index] = convert(container[index])
        return container

    def _rebuild(self, value: Any, convert: Callable[[Any], Any]) -> Any:
        """Something immutable around converted parts; itself if none of them changes."""
        if isinstance(value, tuple):
            if all(type(each) in _ATOMS for each in value):
                return value
            items = [convert(each) for each in value]
            return value if _same(items, value) else getattr(value, "_make", type(value))(items)
        if isinstance(value, MethodType):
            owner, function = convert(value.__self__), value.__func__
            if function is not getattr(type(owner), getattr(function, "__name__", ""), None):
                function = convert(function)  # patched in, so it may close over the method that it replaced
            return value if _same((owner, function), (value.__self__, value.__func__)) else MethodType(function, owner)
        if isinstance(value, BuiltinMethodType | MethodWrapperType) and isinstance(
            value.__self__, dict | list | set | deque | Tensor
        ):
            owner = convert(value.__self__)
            return value if owner is value.__self__ else getattr(owner, value.__name__)
        if type(value) is partial:
            parts = (value.func, *value.args, *value.keywords.values())
            function, *rest = converted = [convert(each) for each in parts]
            keywords = dict(zip(value.keywords, rest[len(value.args) :], strict=True))
            return value if _same(converted, parts) else partial(function, *rest[: len(value.args)], **keywords)
        if type(value) is weakref.ref and (known := self.copies.get(id(value()))):
            return weakref.ref(known[1])
        return value

    def _redirect(self, value: Any, reach: int = _REACH) -> Any:
        """``value`` itself, unless it refers to something that was copied."""
        if known := self.copies.get(id(value)):
            return known[1]
        if not reach or type(value) in _ATOMS or isinstance(value, Tensor | nn.Module):
            return value
        further = partial(self._redirect, reach=reach - 1)
        if isinstance(value, FunctionType):
            old = (*(value.__closure__ or ()), value.__defaults__, value.__kwdefaults__)
            *cells, defaults, keywords = new = [self._redirect(each, reach) for each in old]
            if _same(new, old) and not self._copied_globals(value):
                return value
            function = self._function(value, tuple(cells))
            function.__defaults__, function.__kwdefaults__ = defaults, keywords
            return function
        if isinstance(value, CellType):
            held = _contents(value)
            redirected = [further(each) for each in held]
            return value if _same(redirected, held) else self._keep(value, CellType(*redirected))
        if type(value) in (list, dict, OrderedDict):
            before = value.copy()
            after = self._refill(before.copy(), further)
            same = _same(after.values(), before.values()) if isinstance(value, dict) else _same(after, before)
            return value if same else self._keep(value, after)
        if _is_helper(type(value)):
            own = _shallow(value)
            before = list(vars(own).values())
            self._fill(vars(own), further)
            return value if _same(vars(own).values(), before) else self._keep(value, own)
        return self._rebuild(value, further)


def _shallow(value: T) -> T:
    """Past any ``__getstate__`` or ``__setattr__`` of its class."""
    own = SimpleNamespace() if type(value) is SimpleNamespace else object.__new__(type(value))
    vars(own).update(vars(value))
    return own  # type: ignore[return-value]


def _named_globals(function: FunctionType) -> dict[str, Any]:
    codes = [function.__code__]
    for code in codes:  # and those of inner functions and comprehensions
        codes += [each for each in code.co_consts if isinstance(each, CodeType)]
    return {name: function.__globals__.get(name) for code in codes for name in code.co_names}


def _contents(cell: CellType) -> list[Any]:
    with suppress(ValueError):  # a variable that has no value yet
        return [cell.cell_contents]
    return []


def _same(first: Any, second: Any) -> bool:
    return all(one is other for one, other in zip(first, second, strict=True))
