"""A bundle's layers, transforms and functions as JSON values, from which its identity is made.

For MONAI's and torch's classes, only arguments that differ from their defaults count. A new version of either, with
more arguments or other internals, therefore leaves a description as it was.

A bundle's parts are arbitrary objects that cannot list their own settings, so these are read from their attributes and
their constructors' signatures. Its own functions are described by their syntax trees (`Sources`, `syntax`), or by
their bytecode (`instructions`). ``inspect.getsource`` will not do: a config's lambda has no file, and a
file may have been edited since it was imported.
"""

import ast
import dis
import inspect
import linecache
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from enum import Enum
from functools import partial
from types import CodeType, FunctionType, MethodType
from typing import Any

import numpy as np
import torch
from monai import transforms
from torch import nn

from monai_unc.per_thread import ignoring_warnings

#: Arguments that decide where and how fast something is computed, but not what.
HARMLESS = {
    *("sw_batch_size", "sw_device", "device", "progress", "cpu_thresh", "buffer_steps", "buffer_dim"),
    *("cache_roi_weight_map", "inplace", "use_checkpoint", "save_attn", "use_flash_attention", "training"),
    *("allow_missing_keys", "meta_keys", "meta_key_postfix", "orig_meta_keys", "track_meta", "log_stats"),
}
#: MONAI's crops keep their arguments only in this form.
_DERIVED = {"slices"}
#: Packages whose functions and classes count by their names, not by their code.
LIBRARIES = ("monai", "torch", "numpy", "builtins", "abc", "typing")
#: How many levels of objects within objects are described.
DEPTH = 6
#: Parts of the syntax tree that do not change what the code computes.
_IGNORED = {"ctx", "kind", "type_comment", "annotation", "returns", "type_params"}

Definition = ast.FunctionDef | ast.Lambda


class Description(ABC):
    """Walks through objects and their settings. A subclass says how the bundle's own code is described."""

    @abstractmethod
    def code(self, value: FunctionType | MethodType | type, depth: int) -> Any:
        """Describe a function, a bound method or a class that is not a library's."""

    @abstractmethod
    def own_parts(self, thing: Any, own_classes: list[type], depth: int) -> dict[str, Any]:
        """Describe what an object has beside its settings, such as the methods of ``own_classes``.

        Those are the object's class and its bases, as far as they are not a library's.
        """

    def is_library(self, thing: Any) -> bool:
        return package_of(thing) in LIBRARIES

    def steps(self, steps: Iterable[Any]) -> list[Any]:
        """Describe transforms or an inferer."""
        return [
            ["Invertd", step.nearest_interp] if isinstance(step, transforms.Invertd) else self.value(step, DEPTH)
            for step in steps
            if not isinstance(step, transforms.ToDeviced)
        ]

    def network(self, network: nn.Module) -> list[Any]:
        """Describe each layer in order. The weights' names and shapes already show how the layers are nested."""
        described = []
        for module in network.modules():
            is_container = any(module.children()) or isinstance(module, nn.Identity | nn.Sequential | nn.ModuleList)
            settings = self._settings(module, DEPTH, set())
            if settings or not is_container or not self.is_library(type(module)):
                described.append([type(module).__name__, settings])
        return described

    def value(self, value: Any, depth: int) -> Any:
        """Describe any value. Objects that lie more than ``depth`` levels within it count only by their names."""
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
        if not depth or inspect.ismodule(value) or (self.is_library(value) and hasattr(value, "__name__")):
            return getattr(value, "__name__", type(value).__name__)
        if isinstance(value, Mapping):
            return {str(key): self.value(item, depth - 1) for key, item in value.items()}
        if isinstance(value, partial):
            return [self.value(part, depth - 1) for part in (value.func, value.args, value.keywords)]
        if isinstance(value, FunctionType | MethodType | type):
            return self.code(value, depth - 1)
        return [type(value).__name__, self._settings(value, depth - 1, set())]

    def _settings(self, thing: Any, depth: int, outer: set[str]) -> dict[str, Any]:
        """Describe the attributes of an object that are settings and differ from their defaults.

        ``outer`` names the arguments of the objects that hold this one, which MONAI often only hands on.
        """
        own_classes = [kind for kind in type(thing).__mro__ if not self.is_library(kind)]
        defaults: dict[str, Any] = {}
        for kind in reversed(type(thing).__mro__):
            if inspect.isfunction(constructor := vars(kind).get("__init__")):
                parameters = inspect.signature(constructor).parameters
                defaults |= {name: parameter.default for name, parameter in parameters.items()}
        named = outer | defaults.keys() | _DERIVED
        settings: dict[str, Any] = {}
        for name, value in getattr(thing, "__dict__", {}).items():
            if name in HARMLESS or (isinstance(thing, nn.Module) and (name.startswith("_") or not is_plain(value))):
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
        return settings | self.own_parts(thing, own_classes, max(depth, 0))


def package_of(thing: Any) -> str:
    """Return the name of the top-level package that defines a class or a function."""
    return str(getattr(thing, "__module__", None) or "builtins").partition(".")[0]


def is_plain(value: Any) -> bool:
    """Whether a module's attribute is a setting. The others are what it keeps from one pass for the next."""
    if isinstance(value, list | tuple):
        return bool(value) and all(map(is_plain, value))
    return isinstance(value, str | int | float | partial) or inspect.isroutine(value)


class Sources:
    """Finds functions in their files or in a config's expressions.

    A text counts only if it compiles to the very code that runs, so a file that was edited meanwhile does not.
    """

    def __init__(self, expressions: Iterable[str]) -> None:
        self._expressions = [text.strip() for text in expressions if "lambda" in text]
        self._definitions: dict[tuple[str, CodeType], Definition | None] = {}
        self._files: dict[str, list[tuple[ast.AST, list[CodeType]]]] = {}

    def definition(self, code: CodeType) -> Definition | None:
        """Return a function's syntax tree, or None if it has no source, as when it was typed at a prompt."""
        if (key := (code.co_filename, code)) not in self._definitions:
            self._definitions[key] = self._find(code)
        return self._definitions[key]

    def _find(self, code: CodeType) -> Definition | None:
        if code.co_filename not in self._files:
            self._files[code.co_filename] = list(self._compiled(code.co_filename))
        for tree, codes in self._files[code.co_filename]:
            if code in codes:
                defining = [node for node in ast.walk(tree) if isinstance(node, Definition) and _defines(node, code)]
                return defining[-1] if defining else None  # of lambdas within each other, the innermost
        return None

    def _compiled(self, filename: str) -> Iterator[tuple[ast.AST, list[CodeType]]]:
        """Yield the syntax tree and all code objects of a file, or of each expression for ``<string>``."""
        linecache.checkcache(filename)
        texts = self._expressions if filename == "<string>" else ["".join(linecache.getlines(filename))]
        for text in texts:
            with suppress(SyntaxError, ValueError), ignoring_warnings():
                compiled = ast.parse(text), list(nested_code(compile(text, filename, "exec", dont_inherit=True)))
                yield compiled


def _defines(node: Definition, code: CodeType) -> bool:
    """Whether the code object was compiled from this function or lambda, to judge by name and position."""
    if isinstance(node, ast.FunctionDef):
        first_line = node.decorator_list[0].lineno if node.decorator_list else node.lineno
        return (node.name, first_line) == (code.co_name, code.co_firstlineno)
    body = {(part.lineno, part.end_lineno, part.col_offset, part.end_col_offset) for part in _expressions(node.body)}
    return (
        code.co_name == "<lambda>" and node.lineno == code.co_firstlineno and not body.isdisjoint(code.co_positions())
    )


def _expressions(node: ast.AST) -> Iterator[ast.expr]:
    return (part for part in ast.walk(node) if isinstance(part, ast.expr))


def nested_code(code: CodeType) -> Iterator[CodeType]:
    """Yield the code object and those of all functions and comprehensions within it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested_code(constant)


def syntax(node: Any) -> Any:
    """Turn a syntax tree into JSON values, without docstrings and annotations.

    ``ast.dump`` will not do, because it changes with Python's version.
    """
    if isinstance(node, list):
        return [syntax(part) for part in node if not _is_docstring(part)]
    if isinstance(node, ast.Constant):
        return repr(node.value)
    if isinstance(node, ast.JoinedStr):  # some versions add empty pieces
        return ["JoinedStr", [part for part in syntax(node.values) if part != "''"]]
    if not isinstance(node, ast.AST):
        return node
    fields = {name: syntax(value) for name, value in ast.iter_fields(node) if name not in _IGNORED}
    return [type(node).__name__, {name: value for name, value in fields.items() if value not in (None, [])}]


def _is_docstring(node: Any) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)


def instructions(code: CodeType) -> list[Any]:
    """Describe a function without source by its bytecode, which shows every change, but also Python's version."""
    return [
        [step.opname, "" if isinstance(step.argval, CodeType) else _operand(step.argval)]
        for part in nested_code(code)
        for step in dis.get_instructions(part)
    ]


def _operand(value: Any) -> str:
    return repr(sorted(map(repr, value)) if isinstance(value, frozenset) else value)


def global_names(code: CodeType) -> list[str]:
    """Return the global names that the code reads, also in the functions within it."""
    steps = (step for part in nested_code(code) for step in dis.get_instructions(part))
    return sorted({step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")})


def imports(definition: Definition) -> Iterator[tuple[str, list[str]]]:
    """Yield each module that the function imports as it runs, with the names that it takes from it."""
    for node in ast.walk(definition):
        if isinstance(node, ast.Import):
            yield from ((alias.name, []) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield "." * node.level + (node.module or ""), [alias.name for alias in node.names]


def written_names(definition: Definition) -> set[str]:
    """Return the variables and ``.attributes`` that the function assigns, or whose content it changes."""
    written = []
    for node in ast.walk(definition):
        if isinstance(node, ast.Name | ast.Attribute | ast.Subscript) and not isinstance(node.ctx, ast.Load):
            written.append(node.value if isinstance(node, ast.Subscript) else node)
        elif isinstance(node, ast.Attribute) and node.attr in ("append", "extend", "update", "setdefault"):
            written.append(node.value)
    attributes = {f".{node.attr}" for node in written if isinstance(node, ast.Attribute)}
    return attributes | {node.id for node in written if isinstance(node, ast.Name)}
