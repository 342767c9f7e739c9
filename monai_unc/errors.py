"""The exceptions whose messages are written for users, and helpers that word those messages."""

import reprlib
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pydantic import ValidationError


class UncertaintyError(ValueError):
    """A setting, file or model cannot be used. The message is one sentence that names the cause."""

    exit_code = 2


class CasesFailed(UncertaintyError):
    """The batch ran to its end, but some cases have no result."""

    exit_code = 1


def root_cause(error: BaseException) -> BaseException:
    """Return the error worth showing, as MONAI wraps whatever a config item or a transform raises in a RuntimeError."""
    while not isinstance(error, UncertaintyError) and error.__cause__ is not None:
        error = error.__cause__
    return error


def first_line(error: BaseException) -> str:
    """Return the first line of a library's error without its full stop, to end one of our sentences."""
    lines = str(error).strip().splitlines()
    return lines[0].rstrip(".") if lines else type(error).__name__


def dimensions(shape: Iterable[float]) -> str:
    """Write a shape as in ``512 x 512 x 90``."""
    return " x ".join(str(int(size)) for size in shape)


def explain(error: "ValidationError", names: Iterable[str]) -> str:
    """Word pydantic's first complaint as one sentence. ``names`` are the valid fields."""
    problem = error.errors()[0]
    name = ".".join(str(part) for part in problem["loc"]) or "the content"
    if isinstance(cause := problem.get("ctx", {}).get("error"), UncertaintyError):
        return str(cause)
    if problem["type"] == "extra_forbidden":
        return f"There is no setting {name!r}; the settings are {', '.join(names)}."
    if problem["type"] == "missing":
        return f"{name} is missing."
    return f"{name} is {reprlib.repr(problem['input'])}, but {problem['msg'].removeprefix('Input ')}."


def first_few(names: Sequence[str], most: int = 8) -> str:
    """Join the first ``most`` names with commas, and say how many more there are."""
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more
