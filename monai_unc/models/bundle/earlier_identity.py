"""A bundle's code exactly as version 0.3.0 described it, so that the runs and policies of that version still fit."""

import dis
import inspect
from collections.abc import Iterator
from types import CodeType, FunctionType, MethodType
from typing import Any

import numpy as np

from monai_unc.models.bundle.description import Description, is_plain

_UNARY = {"UNARY_NEGATIVE": "-", "UNARY_INVERT": "~", "UNARY_NOT": "not"}


class ByTokens(Description):
    """Knows a function by its constants, names and operators, and by the values that it takes from outside."""

    def code(self, value: FunctionType | MethodType | type, depth: int) -> Any:
        if isinstance(value, type):
            return value.__name__
        function: Any = value.__func__ if isinstance(value, MethodType) else value
        tokens = list(_tokens(function.__code__))
        outside = [function.__globals__.get(token) for token in tokens if isinstance(token, str)]
        outside = [item for item in outside if is_plain(item) or isinstance(item, np.ndarray)]
        for cell in function.__closure__ or ():
            try:
                outside.append(cell.cell_contents)
            except ValueError:  # a variable that was never set
                continue
        return [self.value(item, depth) for item in (*tokens, function.__defaults__, function.__kwdefaults__, *outside)]

    def own_parts(self, thing: Any, own_classes: list[type], depth: int) -> dict[str, Any]:
        return {
            f"{kind.__name__}.{name}": self.code(method, depth)
            for kind in own_classes
            for name, method in vars(kind).items()
            if inspect.isfunction(method) and (name == "__call__" or not name.startswith("__"))
        }


def _tokens(code: CodeType) -> Iterator[Any]:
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
