"""A copy of a network or an inferer that one call may hook, switch to eval mode and run, while others use the original.

Weights are shared. Whatever else a module holds is copied, so that state stays with the call that wrote it: submodules,
buffers, containers, helper objects, bound methods and closures. ``copy.deepcopy`` would leave closures pointing at the
original, and fail on a stored activation or a lock. So functions are rebuilt around new closure cells, and their code
is searched for the globals that it names, since one of those may be the network.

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
    """Copy a network or an inferer. The copy shares the original's weights, but none of its state."""
    return _Copier().run(original)


def evaluation_copy(network: nn.Module) -> nn.Module:
    """Return a private copy of the network in eval mode."""
    copier = _Copier()
    for module in network.modules():
        if _is_training(module) and type(module).train is not nn.Module.train:
            # Its own `train` may change weights, as LoRA's does to merge them.
            for weight in module.parameters():
                copier.copies[id(weight)] = weight, nn.Parameter(weight.detach().clone(), weight.requires_grad)
    clone = copier.run(network)
    return clone.eval() if any(_is_training(module) for module in clone.modules()) else clone


def _is_training(module: nn.Module) -> bool:
    return getattr(module, "training", False)  # frozen TorchScript has no mode


def _is_helper(kind: type) -> bool:
    """Whether copying its attributes copies an instance of this class. That fails for Python's events and loggers."""
    return kind is SimpleNamespace or (
        kind.__new__ is object.__new__
        and kind.__dictoffset__ != 0
        and kind.__module__.partition(".")[0] not in sys.stdlib_module_names
        and not hasattr(kind, "__del__")
        and not any(vars(base).get("__slots__") for base in kind.__mro__)
    )


class _Copier:
    """Makes one private copy. Containers are read through snapshots, because the user's thread may be changing them."""

    def __init__(self) -> None:
        #: By id, each original and its copy. Holding the original keeps its id from being used again.
        self.copies: dict[int, tuple[Any, Any]] = {}
        self._helpers: list[Any] = []
        self._depth = 0
        self._hooks: list[dict[int, Any]] = []

    def run(self, original: T) -> T:
        clone = self._copy(original)
        # Level by level, so that an object which is held both near and far has one copy.
        while self._helpers:
            self._depth += 1
            helpers, self._helpers = self._helpers, []
            for helper in helpers:
                self._fill(vars(helper), self._copy)
        for hooks in self._hooks:
            self._fill(hooks, self._redirect)
        return clone

    def _keep(self, original: Any, clone: T) -> T:
        self.copies[id(original)] = original, clone
        return clone

    def _fill(self, mapping: dict[Any, Any], convert: Callable[[Any], Any]) -> None:
        """Convert a mapping's values in place."""
        for key, value in list(mapping.items()):
            if type(value) not in _ATOMS:
                mapping[key] = convert(value)

    def _copy(self, value: Any) -> Any:
        kind = type(value)
        if pair := self.copies.get(id(value)):
            return pair[1]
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
            clone = self._keep(value, value.copy() if kind in (OrderedDict, dict, deque) else copy.copy(value))
            return self._refill(clone, self._copy)
        if _is_helper(kind):
            if self._depth == _HELPER_DEPTH:
                return self._redirect(value)
            self._helpers.append(self._keep(value, _shallow(value)))
            return self._helpers[-1]
        return self._rebuild(value, self._copy)

    def _copy_module(self, module: nn.Module) -> nn.Module:
        if isinstance(module, torch.jit.ScriptModule):  # its attributes live in C++, so its weights are copied too
            return self._keep(module, copy.deepcopy(module))
        clone = self._keep(module, _shallow(module))
        attributes = vars(clone)
        # Compiled code is tied to the original and may skip new hooks, so the copy runs uncompiled.
        attributes.pop("_compiled_call_impl", None)
        if "dynamo_ctx" in attributes and "_orig_mod" in clone._modules:
            attributes.update(forward=clone.get_submodule("_orig_mod").__call__, _forward=None, dynamo_ctx=None)
        hooks = {name: self._keep(attributes[name], attributes.pop(name).copy()) for name in _HOOKS}
        self._hooks.extend(registered for registered in hooks.values() if registered)
        self._fill(attributes, self._copy)
        attributes.update(hooks)
        return clone

    def _copy_function(self, function: FunctionType) -> FunctionType:
        """Copy a function with its closure, its defaults, and the modules that it names as globals."""
        for value in _named_globals(function).values():
            if isinstance(value, nn.Module):
                self._copy(value)
        if not (function.__closure__ or function.__defaults__ or function.__kwdefaults__):
            return self._redirect(function)
        cells = function.__closure__ or ()
        new_cells = [cell for cell in cells if id(cell) not in self.copies]
        for cell in new_cells:
            self._keep(cell, CellType())
        clone = self._keep(function, self._with_cells(function, tuple(self.copies[id(cell)][1] for cell in cells)))
        for cell in new_cells:
            for held in _contents(cell):
                self.copies[id(cell)][1].cell_contents = self._copy(held)
        clone.__defaults__ = self._copy(function.__defaults__)
        clone.__kwdefaults__ = self._copy(function.__kwdefaults__)
        return clone

    def _with_cells(self, function: FunctionType, cells: tuple[CellType, ...]) -> FunctionType:
        """Rebuild a function with these cells and the copies of its globals: a script's network is a global."""
        names = function.__globals__
        if copied := self._copied_globals(function):
            names = names | copied
        clone = FunctionType(function.__code__, names, function.__name__, function.__defaults__, cells)
        clone.__kwdefaults__ = function.__kwdefaults__
        vars(clone).update(vars(function))
        return clone

    def _copied_globals(self, function: FunctionType) -> dict[str, Any]:
        pairs = {name: self.copies.get(id(value)) for name, value in _named_globals(function).items()}
        return {name: pair[1] for name, pair in pairs.items() if pair}

    def _refill(self, container: Any, convert: Callable[[Any], Any]) -> Any:
        """Convert a container's items in place. Of a set's items and a dictionary's keys, convert only modules."""
        if isinstance(container, dict):
            self._fill(container, convert)
            if any(isinstance(key, nn.Module) for key in container):
                items = [(convert(key) if isinstance(key, nn.Module) else key, item) for key, item in container.items()]
                container.clear()
                container.update(items)
        elif isinstance(container, set):
            modules = [item for item in container if isinstance(item, nn.Module)]
            container.difference_update(modules)
            container.update(map(convert, modules))
        else:
            for index in range(len(container)):
                container[index] = convert(container[index])
        return container

    def _rebuild(self, value: Any, convert: Callable[[Any], Any]) -> Any:
        """Rebuild an immutable value around its converted parts, or return it as it is if none of them changes."""
        if isinstance(value, tuple):
            if all(type(part) in _ATOMS for part in value):
                return value
            items = [convert(part) for part in value]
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
            converted = [convert(part) for part in parts]
            function, *rest = converted
            keywords = dict(zip(value.keywords, rest[len(value.args) :], strict=True))
            return value if _same(converted, parts) else partial(function, *rest[: len(value.args)], **keywords)
        if type(value) is weakref.ref and (pair := self.copies.get(id(value()))):
            return weakref.ref(pair[1])
        return value

    def _redirect(self, value: Any, reach: int = _REACH) -> Any:
        """Return ``value`` itself or, if it refers to something that was copied, a version that refers to the copy."""
        if pair := self.copies.get(id(value)):
            return pair[1]
        if not reach or type(value) in _ATOMS or isinstance(value, Tensor | nn.Module):
            return value
        further = partial(self._redirect, reach=reach - 1)
        if isinstance(value, FunctionType):
            old = (*(value.__closure__ or ()), value.__defaults__, value.__kwdefaults__)
            new = [self._redirect(part, reach) for part in old]
            *cells, defaults, keywords = new
            if _same(new, old) and not self._copied_globals(value):
                return value
            function = self._with_cells(value, tuple(cells))
            function.__defaults__, function.__kwdefaults__ = defaults, keywords
            return function
        if isinstance(value, CellType):
            held = _contents(value)
            redirected = [further(content) for content in held]
            return value if _same(redirected, held) else self._keep(value, CellType(*redirected))
        if type(value) in (list, dict, OrderedDict):
            before = value.copy()
            after = self._refill(before.copy(), further)
            same = _same(after.values(), before.values()) if isinstance(value, dict) else _same(after, before)
            return value if same else self._keep(value, after)
        if _is_helper(type(value)):
            clone = _shallow(value)
            before = list(vars(clone).values())
            self._fill(vars(clone), further)
            return value if _same(vars(clone).values(), before) else self._keep(value, clone)
        return self._rebuild(value, further)


def _shallow(value: T) -> T:
    """Return a shallow copy that bypasses any ``__getstate__`` or ``__setattr__`` of the value's class."""
    clone = SimpleNamespace() if type(value) is SimpleNamespace else object.__new__(type(value))
    vars(clone).update(vars(value))
    return clone  # type: ignore[return-value]


def _named_globals(function: FunctionType) -> dict[str, Any]:
    """Map each name in a function's code to the global of that name, or to None."""
    codes = [function.__code__]
    for code in codes:  # and those of inner functions and comprehensions
        codes += [constant for constant in code.co_consts if isinstance(constant, CodeType)]
    return {name: function.__globals__.get(name) for code in codes for name in code.co_names}


def _contents(cell: CellType) -> list[Any]:
    """Return a closure cell's value as a list of one, or an empty list."""
    with suppress(ValueError):  # a variable that has no value yet
        return [cell.cell_contents]
    return []


def _same(first: Any, second: Any) -> bool:
    """Whether two sequences hold the very same objects."""
    return all(left is right for left, right in zip(first, second, strict=True))
