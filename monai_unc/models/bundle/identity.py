"""What tells one bundle's model from another beside its weights: the settings and the code that decide its output.

For MONAI's and torch's classes, only arguments that differ from their defaults count. A new version of either, with
more arguments or other internals, therefore leaves a model's identity as it was.
"""

import dis
import inspect
from collections.abc import Iterable, Iterator, Mapping
from enum import Enum
from functools import partial
from types import CodeType, FunctionType, MethodType
from typing import Any

import numpy as np
import torch
from monai import transforms
from torch import nn

#: Arguments that decide where and how fast something is computed, but not what.
_HARMLESS = {
    *("sw_batch_size", "sw_device", "device", "progress", "cpu_thresh", "buffer_steps", "buffer_dim"),
    *("cache_roi_weight_map", "inplace", "use_checkpoint", "save_attn", "use_flash_attention", "training"),
    *("allow_missing_keys", "meta_keys", "meta_key_postfix", "orig_meta_keys", "track_meta", "log_stats"),
}
#: MONAI's crops keep their arguments only in this form.
_DERIVED = {"slices"}
_LIBRARIES = ("monai", "torch", "numpy", "builtins", "abc", "typing")
_UNARY = {"UNARY_NEGATIVE": "-", "UNARY_INVERT": "~", "UNARY_NOT": "not"}
_DEPTH = 6


def describe_steps(steps: Iterable[Any]) -> list[Any]:
    """Transforms or an inferer, as JSON values."""
    return [
        ["Invertd", step.nearest_interp] if isinstance(step, transforms.Invertd) else _describe(step, _DEPTH)
        for step in steps
        if not isinstance(step, transforms.ToDeviced)
    ]


def describe_network(network: nn.Module) -> list[Any]:
    """Each layer with its settings, in order. The weights' names and shapes already show how the layers are nested."""
    if isinstance(network, torch.jit.ScriptModule):
        return [node.kind() for node in network.inlined_graph.nodes() if node.kind().startswith("aten::")]
    described = []
    for module in network.modules():
        is_layer = not any(module.children()) and not isinstance(module, nn.Identity | nn.Sequential | nn.ModuleList)
        settings = _settings(module, _DEPTH, set())
        if is_layer or settings or not _is_library(type(module)):
            described.append([type(module).__name__, settings])
    return described


def _is_library(thing: Any) -> bool:
    return str(getattr(thing, "__module__", None) or "builtins").partition(".")[0] in _LIBRARIES


def _describe(value: Any, depth: int, outer: set[str] | None = None) -> Any:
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
        return sorted((_describe(each, depth) for each in value), key=repr)
    if isinstance(value, list | tuple | range):
        items = [_describe(each, depth, outer) for each in value]
        return items[0] if items and all(each == items[0] for each in items) else items  # MONAI repeats per key or axis
    if not depth or inspect.ismodule(value) or (_is_library(value) and hasattr(value, "__name__")):
        return getattr(value, "__name__", type(value).__name__)
    if isinstance(value, Mapping):
        return {str(key): _describe(each, depth - 1) for key, each in value.items()}
    if isinstance(value, partial):
        return [_describe(each, depth - 1) for each in (value.func, value.args, value.keywords)]
    if isinstance(value, FunctionType | MethodType):
        return _function(value.__func__ if isinstance(value, MethodType) else value, depth - 1)
    if isinstance(value, type):
        return value.__name__
    return [type(value).__name__, _settings(value, depth - 1, outer or set())]


def _settings(thing: Any, depth: int, outer: set[str]) -> dict[str, Any]:
    """``outer`` names the arguments of the objects that hold this one, which MONAI often only hands on."""
    own_code = [kind for kind in type(thing).__mro__ if not _is_library(kind)]
    defaults: dict[str, Any] = {}
    for kind in reversed(type(thing).__mro__):
        if inspect.isfunction(constructor := vars(kind).get("__init__")):
            defaults |= {name: each.default for name, each in inspect.signature(constructor).parameters.items()}
    named = outer | defaults.keys() | _DERIVED
    settings: dict[str, Any] = {}
    for name, value in getattr(thing, "__dict__", {}).items():
        if name in _HARMLESS or (isinstance(thing, nn.Module) and (name.startswith("_") or not _is_plain(value))):
            continue
        if isinstance(value, transforms.Transform) and name.lstrip("_") not in named:
            if inner := _settings(value, depth - 1, named) if depth > 0 else {}:
                settings[type(value).__name__] = inner
        elif name.lstrip("_") in named or (own_code and not name.startswith("_")):
            default = defaults.get(name.lstrip("_"), inspect.Parameter.empty)
            if isinstance(thing, nn.Module) and not own_code and default is inspect.Parameter.empty:
                continue  # a size, which the weights show
            if (described := _describe(value, max(depth, 0))) != _describe(default, 1):
                settings[name.lstrip("_")] = described
    for kind in own_code:
        for name, method in vars(kind).items():
            if inspect.isfunction(method) and (name == "__call__" or not name.startswith("__")):
                settings[f"{kind.__name__}.{name}"] = _function(method, max(depth, 0))
    return settings


def _is_plain(value: Any) -> bool:
    """A module's other attributes are what it keeps from one pass for the next."""
    if isinstance(value, list | tuple):
        return bool(value) and all(map(_is_plain, value))
    return isinstance(value, str | int | float | partial) or inspect.isroutine(value)


def _function(function: Any, depth: int) -> list[Any]:
    """Its constants, names and operators in order, and the values that it takes from outside."""
    tokens = list(_tokens(function.__code__))
    outside = [function.__globals__.get(each) for each in tokens if isinstance(each, str)]
    outside = [each for each in outside if _is_plain(each) or isinstance(each, np.ndarray)]
    for cell in function.__closure__ or ():
        try:
            outside.append(cell.cell_contents)
        except ValueError:  # a variable that was never set
            continue
    return [_describe(each, depth) for each in (*tokens, function.__defaults__, function.__kwdefaults__, *outside)]


def _tokens(code: CodeType) -> Iterator[Any]:
    """Not the bytecode itself, which changes with each version of Python."""
    for step in dis.get_instructions(code):
        if isinstance(step.argval, CodeType):
            yield from _tokens(step.argval)
        elif step.opname in ("LOAD_CONST", "LOAD_SMALL_INT", "RETURN_CONST"):
            if step.argval is not None:
                yield step.argval
        elif step.opname in ("LOAD_GLOBAL", "LOAD_ATTR", "LOAD_METHOD", "COMPARE_OP"):
            yield step.argval
        elif step.opname == "BINARY_OP" and step.argrepr != "[]":
            yield step.argrepr
        elif step.opname in _UNARY:
            yield _UNARY[step.opname]
