"""The config of a foreign transform: read from the object, and built again from a file.

MONAI's transforms do not keep their arguments, but most keep each in an attribute of its name. A config that is read
from those counts only if it builds an equal transform. Any other transform gets a fingerprint of its attributes.
"""

import copy
import hashlib
import inspect
from collections.abc import Iterator, Mapping
from contextlib import suppress
from enum import Enum
from functools import partial
from pathlib import PurePath
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import monai.transforms
import numpy as np
import torch

from monai_unc.errors import UncertaintyError, first_line
from monai_unc.files import hash_json
from monai_unc.transforms import tta
from monai_unc.transforms.foreign import Foreign
from monai_unc.transforms.probe import PROBE_SHAPES, SeededCopy, name_of
from monai_unc.transforms.views import AUGMENTATIONS, target_of

#: The parts of ``monai.transforms`` that only compute. Others read and write files, or call what an argument names.
_HARMLESS_MODULES = ("spatial", "intensity", "croppad", "smooth_field", "compose")
_HARMLESS_UTILITIES = ("Identity", "Transpose", "ImageFilter", "RandImageFilter")
#: Attributes that hold a random state or the last draw, and no setting.
_NO_SETTINGS = ("R", "_do_transform", "_seed")
_MISSING: Any = object()


def foreign_with_config(transform: Any) -> tuple[Foreign, dict[str, Any]]:
    """Take a transform or its config, and return a private copy with the description that a record stores."""
    given = transform
    if isinstance(transform, Mapping):
        transform = _build(transform)
    elif not callable(transform) or isinstance(transform, type):
        raise UncertaintyError(f"tta holds {transform!r}, but takes only transforms, such as RandFlip(0.5).")
    try:
        transform = copy.deepcopy(transform)
    except Exception as error:
        raise UncertaintyError(f"The TTA transform {name_of(given)} cannot be copied: {first_line(error)}.") from error
    config = _config(transform)
    if "fingerprint" in config and isinstance(given, Mapping):
        with suppress(TypeError):
            config = _as_json(given)
    return Foreign(transform), config


def _buildable(name: str) -> type | None:
    """Return the transform class of this name, if a file may have it built."""
    if name.removesuffix("d") in AUGMENTATIONS:
        return vars(tta)[name]
    kind = vars(monai.transforms).get(name)
    if not (isinstance(kind, type) and issubclass(kind, monai.transforms.Transform)):
        return None
    is_harmless = kind.__module__.split(".")[2] in _HARMLESS_MODULES
    return kind if is_harmless or kind.__name__.removesuffix("d") in _HARMLESS_UTILITIES else None


def _build(config: Any, argument: str = "") -> Any:
    """Build a transform from its config, or one of its arguments."""
    if isinstance(config, list | tuple):
        return tuple(_build(each, argument) for each in config)
    if isinstance(config, str) and config.startswith(("$", "@", "%")):
        raise UncertaintyError(f"tta holds {config!r}, but a recipe takes plain values, and evaluates nothing.")
    if argument == "dtype" and isinstance(config, str):
        return np.sctypeDict.get(config, config)
    if not isinstance(config, Mapping):
        return config
    name = target_of(config)
    if "fingerprint" in config:
        raise UncertaintyError(
            f"The recipe's TTA transform {name} cannot be built from a file, so give it again as tta, in Python or in "
            "the bundle's config."
        )
    if (kind := _buildable(name)) is None:
        raise UncertaintyError(
            f"tta names {name or dict(config)!r}, but from a file takes only {', '.join(AUGMENTATIONS)} and MONAI's "
            "spatial and intensity transforms."
        )
    arguments = {key: _build(value, key) for key, value in config.items() if key != "_target_"}
    try:
        return kind(**arguments)
    except Exception as error:
        raise UncertaintyError(f"The TTA transform {name} cannot be built: {first_line(error)}.") from error


def _config(transform: Any) -> dict[str, Any]:
    """Describe a transform by its class and arguments, or else by its class and a fingerprint of its settings."""
    kind = type(transform)
    if _buildable(kind.__name__) is kind:
        with suppress(TypeError, UncertaintyError):
            config = {"_target_": f"monai_unc.{kind.__name__}" if kind.__module__ == tta.__name__ else kind.__name__}
            config |= _arguments(transform)
            rebuilt = _build(config)
            if _attributes(rebuilt) == _attributes(transform) or _settings(rebuilt) == _settings(transform):
                return config
    return {"_target_": name_of(transform), "fingerprint": hash_json(_settings(transform))[:16]}


def _arguments(transform: Any) -> dict[str, Any]:
    """Read the arguments that differ from their defaults from the attributes of a transform and of those it holds."""
    holders = [transform]
    for holder in holders:
        holders += [each for each in vars(holder).values() if isinstance(each, monai.transforms.Transform)]
    arguments: dict[str, Any] = {}
    for name, parameter in inspect.signature(type(transform)).parameters.items():
        value = next((vars(each)[key] for each in holders for key in (name, f"_{name}") if key in vars(each)), _MISSING)
        default = _plain(parameter.default)
        if parameter.kind is parameter.VAR_KEYWORD and value is not _MISSING:
            arguments |= _as_json(value)
        elif value is not _MISSING and _plain(value) not in (default, [default], [default, default]):
            arguments[name] = _as_json(value)
    return arguments


def _as_json(value: Any) -> Any:
    """Write an argument as JSON, or raise a TypeError."""
    if isinstance(value, Mapping):
        return {str(key): _as_json(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_as_json(each) for each in value]
    if isinstance(value, monai.transforms.Transform) and "fingerprint" not in (config := _config(value)):
        return config
    if (scalar := _scalar(value)) is _MISSING:
        raise TypeError(f"{value!r} is not JSON")
    return scalar


def _scalar(value: Any) -> Any:
    """Return a number, text or data type as JSON, and `_MISSING` for anything else."""
    if isinstance(value, Enum):
        value = value.value
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, torch.dtype):
        return str(value).removeprefix("torch.")
    if isinstance(value, np.dtype) or (isinstance(value, type) and issubclass(value, np.generic)):
        return np.dtype(value).name
    if isinstance(value, float) and not np.isfinite(value):
        return _MISSING
    return value if isinstance(value, bool | int | float | str | None) else _MISSING


def _settings(transform: Any) -> dict[str, Any]:
    """Return the attributes without those that a call changes, so that a transform is the same after it was used."""
    fresh = _attributes(SeededCopy(transform, 0, always=True).transform)
    changing = set()
    for seed, shape in enumerate([*PROBE_SHAPES.values()] * 3):
        used = SeededCopy(transform, seed, always=True)
        with suppress(UncertaintyError):
            used.forward(torch.rand(1, *(side // 4 for side in shape), generator=torch.Generator().manual_seed(seed)))
        after = _attributes(used.transform)
        changing |= {
            path for path in fresh.keys() | after.keys() if fresh.get(path, _MISSING) != after.get(path, _MISSING)
        }
    return {path: value for path, value in _attributes(transform).items() if path not in changing}


def _attributes(transform: Any) -> dict[str, Any]:
    """Return the attributes of a transform and of the transforms inside it, by their paths."""

    def walk(path: str, value: Any, outer: tuple[int, ...]) -> Iterator[tuple[str, Any]]:
        if isinstance(value, list | tuple) and value and all(map(callable, value)):
            for index, each in enumerate(value):
                yield from walk(f"{path}.{index}", each, outer)
        elif _is_object(value) and id(value) not in outer:
            yield path, type(value).__qualname__
            for name, each in vars(value).items():
                if name not in _NO_SETTINGS:
                    yield from walk(f"{path}.{name}", each, (*outer, id(value)))
        else:
            yield path, _plain(value)

    return dict(sorted(walk("", transform, ())))


def _is_object(value: Any) -> bool:
    """Whether a value is described by its attributes."""
    others = type | Enum | FunctionType | MethodType | ModuleType | partial | torch.Tensor | Mapping
    return hasattr(value, "__dict__") and not isinstance(value, others)


def _plain(value: Any, outer: tuple[int, ...] = ()) -> Any:
    """Write any value as JSON that is the same in every process. A function counts by its code and what it captured."""
    if (scalar := _scalar(value)) is not _MISSING:
        return int(scalar) if isinstance(scalar, float) and scalar.is_integer() else scalar
    if id(value) in outer:
        return None
    plain = partial(_plain, outer=(*outer, id(value)))
    if isinstance(value, np.ndarray | torch.Tensor):
        array = value if isinstance(value, np.ndarray) else value.detach().cpu().double().numpy()
        return [list(array.shape), hashlib.sha256(array.tobytes()).hexdigest()]
    if isinstance(value, list | tuple):
        return [plain(each) for each in value]
    if isinstance(value, Mapping):
        return {str(key): plain(each) for key, each in value.items() if key not in _NO_SETTINGS}
    if isinstance(value, set | frozenset):
        return sorted(str(plain(each)) for each in value)
    if isinstance(value, FunctionType):
        named = {name: value.__globals__.get(name) for name in value.__code__.co_names}
        constants = {name: each for name, each in named.items() if isinstance(each, int | float | str | tuple)}
        captured = [cell.cell_contents for cell in value.__closure__ or ()]
        return plain([value.__code__, value.__defaults__, value.__kwdefaults__, captured, constants])
    if isinstance(value, CodeType):
        return plain([value.co_code.hex(), value.co_consts, value.co_names])
    if isinstance(value, MethodType):
        return plain([value.__func__, value.__self__])
    if isinstance(value, partial):
        return plain([value.func, value.args, value.keywords])
    if _is_object(value):
        return [type(value).__qualname__, plain(vars(value))]
    return repr(value) if isinstance(value, float | slice | range | bytes | PurePath) else name_of(value)
