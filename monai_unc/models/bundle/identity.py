"""Hashing what decides a bundle's output beside its weights: the settings and code of its network and transforms.

A hash of the bundle's files will not do: it would change with a comment, and miss a setting that was overridden. So
this follows the live objects, through their functions' globals and closures, to the code and values that they use.
"""

import importlib
import importlib.util
import inspect
import site
import sys
import sysconfig
from argparse import Namespace
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from types import FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import torch
from monai.bundle import ReferenceResolver
from torch import nn

from monai_unc.files import hash_json
from monai_unc.models.bundle import description
from monai_unc.models.bundle.description import DEPTH, HARMLESS, LIBRARIES, Description, is_plain, package_of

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
    describer = _BySource(expressions)
    return {
        "network_sha256": hash_json(describer.network(network)),
        "transforms_sha256": hash_json([upright, *map(describer.steps, pipelines)]),
    }


class _BySource(Description):
    """Describes code by its source, and follows the names in it to the bundle's other code and values.

    What the code calls from installed packages counts by its name, so that upgrading them changes nothing.
    """

    def __init__(self, expressions: Iterable[str]) -> None:
        self._sources = description.Sources(expressions)
        #: The hash of each function and class, or only its name while it is being described, as it may use itself.
        self._hashes: dict[Any, str] = {}

    def is_library(self, thing: Any) -> bool:
        if isinstance(thing, FunctionType | MethodType) and thing.__module__ is None:  # a config's lambda
            return False
        return super().is_library(thing) or package_of(thing) in {*sys.stdlib_module_names, "monai_unc"}

    def network(self, network: nn.Module) -> list[Any]:
        if isinstance(network, torch.jit.ScriptModule):
            return list(_operations(network.inlined_graph, {}))
        return super().network(network)

    def value(self, value: Any, depth: int) -> Any:
        if isinstance(value, SimpleNamespace | Namespace):
            value = vars(value)
        elif isinstance(value, MethodType) and depth and not self.is_library(value):
            value = [value.__func__, value.__self__]
            depth -= 1
        elif callable(value) and not isinstance(value, type) and not _is_own_function(value):
            value = inspect.unwrap(value, stop=_is_own_function)  # from under a decorator such as `torch.no_grad`
        return super().value(value, depth)

    def code(self, value: FunctionType | MethodType | type, depth: int) -> Any:
        if value not in self._hashes:
            self._hashes[value] = value.__name__
            self._hashes[value] = hash_json(self._class(value) if isinstance(value, type) else self._function(value))
        return self._hashes[value]

    def own_parts(self, thing: Any, own_classes: list[type], depth: int) -> dict[str, Any]:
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
            if f".{name}" not in changed and name.lstrip("_") not in HARMLESS
        }
        return parts | {f"class {kind.__name__}": self.code(kind, depth) for kind in own_classes}

    def _written_by(self, classes: list[type]) -> tuple[set[str], set[str]]:
        """Return the names that constructors write, and those that other methods write: the state between calls."""
        constructed: set[str] = set()
        changed: set[str] = set()
        for kind in classes:
            for name, method in _methods(kind).items():
                if definition := self._sources.definition(inspect.unwrap(method).__code__):
                    written = constructed if name in ("__init__", "__post_init__") else changed
                    written |= description.written_names(definition)
        return constructed, changed

    def _class(self, kind: type) -> list[Any]:
        """Describe a class by its name, its methods and constants, and its bases."""
        methods = _methods(kind)
        _, changed = self._written_by([kind])
        described = {
            name: self.value(method, DEPTH)
            for name, method in methods.items()
            if name == "__call__" or not name.startswith("__") or self._has_source(method)
        }
        for name, value in vars(kind).items():
            is_state = name.endswith("_") or name in HARMLESS or f".{name}" in changed
            if name not in methods and not is_state and _is_constant(value):
                described[name] = self.value(value, DEPTH)
        return [kind.__name__, described, [self._referenced(base, ()) for base in kind.__bases__]]

    def _has_source(self, method: Any) -> bool:
        """Whether a method has source. A dataclass's have none, and each version of Python generates them its way."""
        return self._sources.definition(inspect.unwrap(method).__code__) is not None

    def _function(self, function: Any) -> list[Any]:
        """Describe a function by its syntax, its defaults, and the values and modules that it takes from outside."""
        code = function.__code__
        definition = self._sources.definition(code)
        codes = list(description.nested_code(code))
        attributes = {name for part in codes for name in part.co_names}
        outside = {
            name: function.__globals__[name]
            for name in description.global_names(code)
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
            state = description.written_names(definition)  # such as a cache or a counter
            outside = {name: value for name, value in outside.items() if name not in state}
            outside |= _own_imports(definition, function.__globals__.get("__package__"))
        return [
            description.syntax(definition) if definition else description.instructions(code),
            [self._referenced(default, attributes) for default in function.__defaults__ or ()],
            self.value(function.__kwdefaults__, DEPTH),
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
        return self.value(value, DEPTH)


def _is_installed(thing: Any) -> bool:
    """Whether a module, or the module of a function or class, belongs to Python or to an installed package."""
    if not isinstance(thing, ModuleType) and getattr(thing, "__module__", "") is None:
        return not isinstance(thing, FunctionType | MethodType)
    module = thing if isinstance(thing, ModuleType) else sys.modules.get(getattr(thing, "__module__", "builtins"))
    return module is not None and _lies_among_packages(module.__name__, getattr(module, "__file__", None))


def _lies_among_packages(name: str, file: str | None) -> bool:
    if name.partition(".")[0] in {*sys.stdlib_module_names, *LIBRARIES}:
        return True
    return file is not None and any(map(Path(file).is_relative_to, _INSTALLED))


def _is_own_function(value: Any) -> bool:
    """Whether the value is a function of the bundle, rather than of Python or an installed package.

    This goes by the code's file, because a decorator's wrapper takes the module's name from what it wraps.
    """
    return isinstance(value, FunctionType) and not any(map(Path(value.__code__.co_filename).is_relative_to, _INSTALLED))


def _own_imports(definition: description.Definition, package: str | None) -> dict[str, Any]:
    """Import what the function would take from the bundle's other modules as it runs."""
    imported: dict[str, Any] = {}
    for name, members in description.imports(definition):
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
        is_plain(value) or isinstance(value, dict | list | tuple | set) or hasattr(value, "tolist") or callable(value)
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
