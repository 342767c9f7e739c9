"""The exceptions whose messages are written for users."""

import pydoc
import re
import reprlib
import traceback
from collections.abc import Iterable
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
    """The error worth showing: MONAI wraps whatever a config item or a transform raises in a RuntimeError."""
    while not isinstance(error, UncertaintyError) and error.__cause__ is not None:
        error = error.__cause__
    return error


def as_refusal(error: BaseException) -> UncertaintyError | None:
    """The user's mistake behind an error from a workflow, whose own code may miss a file or a package."""
    cause = root_cause(error)
    if isinstance(cause, UncertaintyError):
        return cause
    if isinstance(cause, pydoc.ErrorDuringImport):  # how MONAI imports a bundle's scripts
        if not isinstance(cause.value, ImportError):
            return UncertaintyError(f"The bundle's code cannot be imported ({first_line(cause)}); correct it.")
        cause = cause.value
    if isinstance(cause, OSError) and cause.filename:
        return UncertaintyError(f"Cannot open {cause.filename}: {cause.strerror}.")
    if isinstance(cause, ImportError):
        return UncertaintyError(f"The bundle needs a package that is not installed: {first_line(cause)}.")
    if isinstance(cause, RuntimeError) and "in loading state_dict" in str(cause):
        return UncertaintyError("The bundle's weights do not fit the network that its config describes.")
    modules = {frame.f_globals.get("__name__") for frame, _ in traceback.walk_tb(cause.__traceback__)}
    if "monai.handlers.checkpoint_loader" in modules:
        return UncertaintyError(f"The bundle's checkpoint does not suit its CheckpointLoader: {first_line(cause)}.")
    if part := _failed_part(error):
        return UncertaintyError(
            f"The bundle's {part} fails ({type(cause).__name__}: {first_line(cause)}); correct that in its config."
        )
    return None


def _failed_part(error: BaseException) -> str | None:
    """The component or expression of a config that raised the error, unless it only leads into our own code."""
    part = None
    while error.__cause__ is not None:
        if missing := re.match(r"the referring item `(\S+)` is not defined", str(error)):
            return f"reference {missing[1]}"
        if component := re.match(r"Failed to instantiate component '(\S+)'", str(error)):
            part = None if component[1].startswith("monai_unc.") else component[1].rpartition(".")[2]
        elif expression := re.match(r"Failed to evaluate ConfigExpression:\s*(.*)", str(error), re.DOTALL):
            code = re.sub(r"__local_refs\[\\?'(.*?)\\?'\]", r"@\1", " ".join(expression[1].split()))
            part = None if re.search(r"\.run\(|launch\.", code) else f"expression {code}"
        error = error.__cause__
    return part


def first_line(error: BaseException) -> str:
    """A library's error, short enough to end one of our sentences."""
    lines = str(error).strip().splitlines()
    return lines[0].rstrip(".") if lines else type(error).__name__


def dimensions(shape: Iterable[float]) -> str:
    return " x ".join(str(int(size)) for size in shape)


def explain(error: "ValidationError", names: Iterable[str]) -> str:
    """Pydantic's first complaint as one sentence. ``names`` are the valid fields."""
    problem = error.errors()[0]
    name = ".".join(str(part) for part in problem["loc"]) or "the content"
    if isinstance(cause := problem.get("ctx", {}).get("error"), UncertaintyError):
        return str(cause)
    if problem["type"] == "extra_forbidden":
        return f"There is no setting {name!r}; the settings are {', '.join(names)}."
    if problem["type"] == "missing":
        return f"{name} is missing."
    return f"{name} is {reprlib.repr(problem['input'])}, but {problem['msg'].removeprefix('Input ')}."
