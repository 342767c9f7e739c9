"""The config that MONAI is evaluating right now. It tells a config's expressions neither its ids nor its folder."""

import inspect
from typing import Any, TypeVar

from monai.bundle import ConfigParser, ConfigWorkflow

T = TypeVar("T")


def _nearest(kind: type[T]) -> T | None:
    """The innermost object of this kind with a method among our callers."""
    frame = inspect.currentframe()
    while frame and not isinstance(frame.f_locals.get("self"), kind):
        frame = frame.f_back
    return frame.f_locals["self"] if frame else None


def current_workflow() -> ConfigWorkflow | None:
    """None where the config is evaluated by a parser alone."""
    workflow = _nearest(ConfigWorkflow)
    return workflow if workflow and workflow.parser is _nearest(ConfigParser) else None


def config_value(name: str) -> Any:
    """The value of an id, which the config need not declare for it to be set. None if it is not."""
    parser = _nearest(ConfigParser)
    return parser.get_parsed_content(name) if parser is not None and name in parser else None
