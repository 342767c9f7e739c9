"""The config that MONAI is evaluating right now. It tells a config's components neither its ids nor its text."""

import inspect
from typing import TypeVar

from monai.bundle import ConfigExpression, ConfigParser

T = TypeVar("T")


def nearest_caller(kind: type[T]) -> T | None:
    """The innermost object of this kind with a method among our callers."""
    frame = inspect.currentframe()
    while frame and not isinstance(frame.f_locals.get("self"), kind):
        frame = frame.f_back
    return frame.f_locals["self"] if frame else None


def expressions_of(parser: ConfigParser | None) -> list[str]:
    """The text of a config's expressions as MONAI has evaluated them. None stands for the running config, if any."""
    if parser is None and (parser := nearest_caller(ConfigParser)) is None:
        return []
    items = parser.ref_resolver.items.values()
    return [item.get_config().removeprefix(item.prefix) for item in items if isinstance(item, ConfigExpression)]
