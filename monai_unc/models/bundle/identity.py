"""Hashing what decides a bundle's output beside its weights: the settings and code of its network and transforms.

A hash of the bundle's files will not do: it would change with a comment, and miss a setting that was overridden. So
this follows the live objects, through their functions' globals and closures, to the code and values that they use.

A bundle's parts are arbitrary objects that cannot list their own settings, so these are read from their attributes and
their constructors' signatures. For MONAI's and torch's classes, only arguments that differ from their defaults count. A
new version of either, with more arguments or other internals, therefore leaves a hash as it was.
"""

import importlib
import importlib.util
import inspect
import site
import sys
import sysconfig
from argparse import Namespace
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from enum import Enum
from functools import cached_property, partial
from pathlib import Path
from types import FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from monai import transforms
from monai.bundle import ReferenceResolver
from torch import nn

from monai_unc.files import hash_json
from monai_unc.models.bundle import sources

#: Arguments that decide where and how fast something is computed, but not what.
_HARMLESS = {
    *("sw_batch_size", "sw_device", "device", "progress", "cpu_thresh", "buffer_steps", "buffer_dim"),
    *("cache_roi_weight_map", "inplace", "use_checkpoint", "save_attn", "use_flash_attention", "training"),
    *("allow_missing_keys", "meta_keys", "meta_key_postfix", "orig_meta_keys", "track_meta", "log_stats"),
}
#: MONAI's crops keep their arguments only in this form.
_DERIVED = {"slices"}
#: Packages beside Python's own whose functions and classes count by their names, not by their code.
_LIBRARIES = ("monai", "torch", "numpy")
#: How many levels of objects within objects are described.
_DEPTH = 6
#: The folders of Python itself, of installed packages and of this package.
_INSTALLED = [Path(folder) for folder in (sysconfig.get_path("stdlib"), *site.getsitepackages())]
_INSTALLED += [Path(site.getusersitepackages()), Path(__file__).parents[2]]
#: A tensor with more numbers than this counts by their mean magnitude.
_MOST_NUMBERS = 64
#: A config's ``@id`` becomes an item of this global.
_REFERENCES = ReferenceResolver._vars


def identity(
    network: nn.Module, pipelines: Sequence[Iterable[Any]], upright: bool, expressions: Iterable[str]
) -> dict[str, str]:
    """Hash the network and the transforms.

    Args:
        pipelines: the steps before the network, the inferer, and the steps after.
        expressions: those of the bundle's config, which hold the source of its lambdas.
    """
    describer = _Describer(expressions)
    return {
        "network_sha256": hash_json(describer.network(network)),
        "transforms_sha256": hash_json([upright, *map(describer.steps, pipelines)]),
    }


class _Describer:
    """Describes objects by their settings, and code by its source, whose names lead on to other code and values.

    What the code calls from installed packages counts by its name, so that upgrading them changes nothing.
    """

    def __init__(self, expressions: Iterable[str]) -> None:
        self._sources = sources.Sources(expressions)
        #: The hash of each function and class, or only its name while it is being described, as it may use itself.
        self._hashes: dict[Any, str] = {}

    def steps(self, steps: Iterable[Any]) -> list[Any]:
        """Describe transforms or an inferer."""
        return [
            ["Invertd", step.nearest_interp] if isinstance(step, transforms.Invertd) else self.value(step, _DEPTH)
            for step in steps
            if not isinstance(step, transforms.ToDeviced)
        ]

    def network(self, network: nn.Module) -> list[Any]:
        """Describe each layer in order. The weights' names and shapes already show how the layers are nested."""
        if isinstance(network, torch.jit.ScriptModule):
            return list(_operations(network.inlined_graph, {}))
        described = []
        for module in network.modules():
            is_container = any(module.children()) or isinstance(module, nn.Identity | nn.Sequential | nn.ModuleList)
            settings = self._settings(module, _DEPTH, set())
            if settings or not is_container or not _is_library(type(module)):
                described.append([type(module).__name__, settings])
        return described

    def value(self, value: Any, depth: int) -> Any:
        """Describe any value. Objects that lie more than ``depth`` levels within it count only by their names."""
        if isinstance(value, SimpleNamespace | Namespace):
            value = vars(value)
        elif isinstance(value, MethodType) and depth and not _is_library(value):
            value, depth = [value.__func__, value.__self__], depth - 1
        elif callable(value) and not isinstance(value, type) and not _is_own_function(value):
            value = inspect.unwrap(value, stop=_is_own_function)  # from under a decorator such as `torch.no_grad`
        if isinstance(value, Enum):
            value = value.value
        if isinstance(value, np.ndarray | np.generic | torch.Tensor):
            value = value.tolist()
        if isinstance(value, float) and value.is_integer():
            return int(value)
        if value is None or isinstance(value, str | int | float):
            return value
        if isinstance(value, slice | np.dtype | torch.dtype):
            return str(value)
        if isinstance(value, set | frozenset):
            return sorted((self.value(item, depth) for item in value), key=repr)
        if isinstance(value, list | tuple | range):
            items = [self.value(item, depth) for item in value]
            is_repeated = items and all(item == items[0] for item in items)  # as MONAI does for each key or axis
            return items[0] if is_repeated else items
        if not depth or inspect.ismodule(value) or (_is_library(value) and hasattr(value, "__name__")):
            return getattr(value, "__name__", type(value).__name__)
        if isinstance(value, Mapping):
            return {str(key): self.value(item, depth - 1) for key, item in value.items()}
        if isinstance(value, partial):
            return [self.value(part, depth - 1) for part in (value.func, value.args, value.keywords)]
        if isinstance(value, FunctionType | MethodType | type):
            return self._code(value)
        return [type(value).__name__, self._settings(value, depth - 1, set())]

    def _settings(self, thing: Any, depth: int, outer: set[str]) -> dict[str, Any]:
        """Describe the attributes of an object that are settings and differ from their defaults.

        ``outer`` names the arguments of the objects that hold this one, which MONAI often only hands on.
        """
        own_classes = [kind for kind in type(thing).__mro__ if not _is_library(kind)]
        defaults: dict[str, Any] = {}
        for kind in reversed(type(thing).__mro__):
            if inspect.isfunction(constructor := vars(kind).get("__init__")):
                parameters = inspect.signature(constructor).parameters
                defaults |= {name: parameter.default for name, parameter in parameters.items()}
        named = outer | defaults.keys() | _DERIVED
        settings: dict[str, Any] = {}
        for name, value in getattr(thing, "__dict__", {}).items():
            if name in _HARMLESS or (isinstance(thing, nn.Module) and (name.startswith("_") or not _is_plain(value))):
                continue
            if isinstance(value, transforms.Transform) and name.lstrip("_") not in named:
                if depth > 0 and (inner := self._settings(value, depth - 1, named)):
                    settings[type(value).__name__] = inner
            elif name.lstrip("_") in named or (own_classes and not name.startswith("_")):
                default = defaults.get(name.lstrip("_"), inspect.Parameter.empty)
                if isinstance(thing, nn.Module) and not own_classes and default is inspect.Parameter.empty:
                    continue  # a size, which the weights show
                if (described := self.value(value, max(depth, 0))) != self.value(default, 1):
                    settings[name.lstrip("_")] = described
        return settings | self._own_parts(thing, own_classes, max(depth, 0))

    def _code(self, value: FunctionType | MethodType | type) -> str:
        """Hash a function or a class that is not a library's."""
        if value not in self._hashes:
            self._hashes[value] = value.__name__
            self._hashes[value] = hash_json(self._class(value) if isinstance(value, type) else self._function(value))
        return self._hashes[value]

    def _own_parts(self, thing: Any, own_classes: list[type], depth: int) -> dict[str, Any]:
        """Describe the object's own classes, and the attributes, private or not, that only their constructors write."""
        attributes = getattr(thing, "__dict__", {})
        constructed, changed = self._written_by(own_classes)
        fixed = {name: value for name, value in attributes.items() if f".{name}" in constructed}
        if own_classes and isinstance(thing, nn.Module):
            fixed |= {name: thing._buffers.get(name) for name in thing._non_persistent_buffers_set}
        if _is_own_function(attributes.get("forward")):
            fixed["forward"] = attributes["forward"]
        parts = {
            f"self.{name}": self.value(_rounded(value), depth)
            for name, value in fixed.items()
            if f".{name}" not in changed and name.lstrip("_") not in _HARMLESS
        }
        return parts | {f"class {kind.__name__}": self._code(kind) for kind in own_classes}

    def _written_by(self, classes: list[type]) -> tuple[set[str], set[str]]:
        """Return the names that constructors write, and those that other methods write: the state between calls."""
        constructed: set[str] = set()
        changed: set[str] = set()
        for kind in classes:
            for name, method in _methods(kind).items():
                if definition := self._sources.definition(inspect.unwrap(method).__code__):
                    written = constructed if name in ("__init__", "__post_init__") else changed
                    written |= sources.written_names(definition)
        return constructed, changed

    def _class(self, kind: type) -> list[Any]:
        """Describe a class by its name, its methods and constants, and its bases."""
        methods = _methods(kind)
        _, changed = self._written_by([kind])
        described = {
            name: self.value(method, _DEPTH)
            for name, method in methods.items()
            if name == "__call__" or not name.startswith("__") or self._has_source(method)
        }
        for name, value in vars(kind).items():
            is_state = name.endswith("_") or name in _HARMLESS or f".{name}" in changed
            if name not in methods and not is_state and _is_constant(value):
                described[name] = self.value(value, _DEPTH)
        return [kind.__name__, described, [self._referenced(base, ()) for base in kind.__bases__]]

    def _has_source(self, method: Any) -> bool:
        """Whether a method has source. A dataclass's have none, and each version of Python generates them its way."""
        return self._sources.definition(inspect.unwrap(method).__code__) is not None

    def _function(self, function: Any) -> list[Any]:
        """Describe a function by its syntax, its defaults, and the values and modules that it takes from outside."""
        code = function.__code__
        definition = self._sources.definition(code)
        codes = list(sources.nested_code(code))
        attributes = {name for part in codes for name in part.co_names}
        outside = {
            name: function.__globals__[name]
            for name in sources.global_names(code)
            if name in function.__globals__ and not name.endswith("__")
        }
        if _REFERENCES in outside:
            texts = {text for part in codes for text in part.co_consts if isinstance(text, str)}
            outside[_REFERENCES] = {name: outside[_REFERENCES][name] for name in texts & outside[_REFERENCES].keys()}
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # a variable that was never set
                outside[name] = cell.cell_contents
        outside.pop("__class__", None)  # for `super()`
        if definition:
            state = sources.written_names(definition)  # such as a cache or a counter
            outside = {name: value for name, value in outside.items() if name not in state}
            outside |= _own_imports(definition, function.__globals__.get("__package__"))
        return [
            sources.syntax(definition) if definition else sources.instructions(code),
            [self._referenced(default, attributes) for default in function.__defaults__ or ()],
            self.value(function.__kwdefaults__, _DEPTH),
            {name: self._referenced(value, attributes, function.__module__) for name, value in outside.items()},
        ]

    def _referenced(self, value: Any, attributes: Iterable[str], home: str | None = None) -> Any:
        """Describe a value that code in the module ``home`` refers to.

        Of another module of the bundle, only the ``attributes`` that the code names count.
        """
        if isinstance(value, ModuleType) and not _is_installed(value):
            names = {name for name in attributes if name in vars(value) and not name.endswith("__")}
            return {name: self._referenced(vars(value)[name], set(attributes) - {name}) for name in names}
        is_code = inspect.isroutine(value) or isinstance(value, type)
        if is_code and _is_installed(value) and getattr(value, "__module__", None) != home:
            return getattr(value, "__name__", None)
        return self.value(value, _DEPTH)


def _is_library(thing: Any) -> bool:
    if isinstance(thing, FunctionType | MethodType) and thing.__module__ is None:  # a config's lambda
        return False
    package = str(getattr(thing, "__module__", None) or "builtins").partition(".")[0]
    return package in (*_LIBRARIES, "monai_unc") or package in sys.stdlib_module_names


def _is_plain(value: Any) -> bool:
    """Whether a module's attribute is a setting. The others are what it keeps from one pass for the next."""
    if isinstance(value, list | tuple):
        return bool(value) and all(map(_is_plain, value))
    return isinstance(value, str | int | float | partial) or inspect.isroutine(value)


def _is_installed(thing: Any) -> bool:
    """Whether a module, or the module of a function or class, belongs to Python or to an installed package."""
    if not isinstance(thing, ModuleType) and getattr(thing, "__module__", "") is None:
        return not isinstance(thing, FunctionType | MethodType)
    module = thing if isinstance(thing, ModuleType) else sys.modules.get(getattr(thing, "__module__", "builtins"))
    return module is not None and _lies_among_packages(module.__name__, getattr(module, "__file__", None))


def _lies_among_packages(name: str, file: str | None) -> bool:
    if name.partition(".")[0] in {*sys.stdlib_module_names, *_LIBRARIES}:
        return True
    return file is not None and any(map(Path(file).is_relative_to, _INSTALLED))


def _is_own_function(value: Any) -> bool:
    """Whether the value is a function of the bundle, rather than of Python or an installed package.

    This goes by the code's file, because a decorator's wrapper takes the module's name from what it wraps.
    """
    return isinstance(value, FunctionType) and not any(map(Path(value.__code__.co_filename).is_relative_to, _INSTALLED))


def _own_imports(definition: sources.Definition, package: str | None) -> dict[str, Any]:
    """Import what the function would take from the bundle's other modules as it runs."""
    imported: dict[str, Any] = {}
    for name, members in sources.imports(definition):
        with suppress(Exception):  # the line may never run; if it does, the case fails with the cause
            full_name = importlib.util.resolve_name(name, package)
            top = importlib.util.find_spec(full_name.partition(".")[0])
            if top and not _lies_among_packages(top.name, top.origin):
                imported[f"import {name}"] = importlib.__import__(full_name, fromlist=members or ["__name__"])
    return imported


def _methods(kind: type) -> dict[str, Any]:
    """Return the functions that the class itself defines, also behind properties and static methods."""
    methods = {}
    for name, member in vars(kind).items():
        if isinstance(member, staticmethod | classmethod):
            member = member.__func__
        elif isinstance(member, property | cached_property):
            member = member.fget if isinstance(member, property) else member.func
        if (
            callable(member)
            and isinstance(inspect.unwrap(member), FunctionType)
            and member.__module__ == kind.__module__
        ):
            methods[name] = member
    return methods


def _is_constant(value: Any) -> bool:
    """Whether a class attribute is of a kind that can hold a setting."""
    return (
        _is_plain(value) or isinstance(value, dict | list | tuple | set) or hasattr(value, "tolist") or callable(value)
    )


def _rounded(value: Any) -> Any:
    """Describe a tensor by its shape and its numbers to four digits. Any other value is returned as it is.

    A table that a constructor computes, such as of sines, differs in its last digits from machine to machine.
    """
    if not isinstance(value, torch.Tensor):
        return value
    numbers = value.detach().cpu().flatten().to(torch.complex128).real
    shown = numbers if len(numbers) <= _MOST_NUMBERS else numbers.abs().mean()[None]
    return [list(value.shape), *(f"{number:.4g}" for number in shown.tolist())]


def _operations(block: Any, numbers: dict[int, int]) -> Iterator[Any]:
    """Yield TorchScript's operations, each with its constants and the numbers of the operations that feed it."""

    def operand(value: Any) -> Any:
        node = value.node()
        if node.kind() == "prim::Constant":
            return "device" if str(value.type()) == "Device" else repr(_rounded(value.toIValue()))
        if node.kind() == "prim::GetAttr":
            return node.s("name")
        if node.kind() == "prim::ListConstruct":
            return [operand(item) for item in node.inputs()]
        return numbers.setdefault(value.unique(), len(numbers))

    for node in block.nodes():
        if node.kind().startswith("aten::"):
            yield [node.kind(), *map(operand, (*node.inputs(), *node.outputs()))]
        for inner in node.blocks():
            yield from _operations(inner, numbers)
