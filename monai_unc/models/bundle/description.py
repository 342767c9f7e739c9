"""A bundle's layers and transforms with their settings, as JSON values.

For MONAI's and torch's classes, only arguments that differ from their defaults count. A new version of either, with
more arguments or other internals, therefore leaves a description as it was.
"""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from enum import Enum
from functools import partial
from types import FunctionType, MethodType
from typing import Any

import numpy as np
import torch
from monai import transforms
from torch import nn

#: Arguments that decide where and how fast something is computed, but not what.
HARMLESS = {
    *("sw_batch_size", "sw_device", "device", "progress", "cpu_thresh", "buffer_steps", "buffer_dim"),
    *("cache_roi_weight_map", "inplace", "use_checkpoint", "save_attn", "use_flash_attention", "training"),
    *("allow_missing_keys", "meta_keys", "meta_key_postfix", "orig_meta_keys", "track_meta", "log_stats"),
}
#: MONAI's crops keep their arguments only in this form.
_DERIVED = {"slices"}
LIBRARIES = ("monai", "torch", "numpy", "builtins", "abc", "typing")
DEPTH = 6


class Description(ABC):
    """Walks through objects and their settings. A subclass says how the bundle's own code is described."""

    @abstractmethod
    def code(self, value: FunctionType | MethodType | type, depth: int) -> Any:
        """Describe a function, a bound method or a class that is not a library's."""

    @abstractmethod
    def own_parts(self, thing: Any, own_classes: list[type], depth: int) -> dict[str, Any]:
        """Describe what an object has beside its settings, such as the methods of those of its classes."""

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
        if isinstance(network, torch.jit.ScriptModule):
            return [node.kind() for node in network.inlined_graph.nodes() if node.kind().startswith("aten::")]
        described = []
        for module in network.modules():
            is_container = any(module.children()) or isinstance(module, nn.Identity | nn.Sequential | nn.ModuleList)
            settings = self._settings(module, DEPTH, set())
            if settings or not is_container or not self.is_library(type(module)):
                described.append([type(module).__name__, settings])
        return described

    def value(self, value: Any, depth: int) -> Any:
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
        """``outer`` names the arguments of the objects that hold this one, which MONAI often only hands on."""
        own_classes = [kind for kind in type(thing).__mro__ if not self.is_library(kind)]
        defaults: dict[str, Any] = {}
        for kind in reversed(type(thing).__mro__):
            if inspect.isfunction(constructor := vars(kind).get("__init__")):
                defaults |= {name: each.default for name, each in inspect.signature(constructor).parameters.items()}
        named = outer | defaults.keys() | _DERIVED
        settings: dict[str, Any] = {}
        for name, value in getattr(thing, "__dict__", {}).items():
            if name in HARMLESS or (isinstance(thing, nn.Module) and (name.startswith("_") or not is_plain(value))):
                continue
            if isinstance(value, transforms.Transform) and name.lstrip("_") not in named:
                if inner := self._settings(value, depth - 1, named) if depth > 0 else {}:
                    settings[type(value).__name__] = inner
            elif name.lstrip("_") in named or (own_classes and not name.startswith("_")):
                default = defaults.get(name.lstrip("_"), inspect.Parameter.empty)
                if isinstance(thing, nn.Module) and not own_classes and default is inspect.Parameter.empty:
                    continue  # a size, which the weights show
                if (described := self.value(value, max(depth, 0))) != self.value(default, 1):
                    settings[name.lstrip("_")] = described
        return settings | self.own_parts(thing, own_classes, max(depth, 0))


def package_of(thing: Any) -> str:
    return str(getattr(thing, "__module__", None) or "builtins").partition(".")[0]


def is_plain(value: Any) -> bool:
    """Whether a module's attribute is a setting. The others are what it keeps from one pass for the next."""
    if isinstance(value, list | tuple):
        return bool(value) and all(map(is_plain, value))
    return isinstance(value, str | int | float | partial) or inspect.isroutine(value)
