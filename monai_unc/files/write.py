"""The one writer. A file appears under its name whole, or not at all."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from monai_unc.errors import UncertaintyError


class WriteError(UncertaintyError):
    """No later case would fare better, so this ends the run."""


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise WriteError(f"Cannot write to {path}: {error.strerror or error}.") from None


def partial_path(path: Path) -> Path:
    """The hidden name that a file or folder has until it is whole."""
    return path.with_name(f".{path.name}.partial")


@contextmanager
def whole_file(path: Path) -> Iterator[BinaryIO]:
    """Write under a hidden name, and rename once the bytes are on the disk."""
    partial = partial_path(path)
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with partial.open("wb") as stream:
                yield stream
                stream.flush()
                os.fsync(stream.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


def write_text(path: Path, text: str, encoding: str = "utf-8") -> None:
    with whole_file(path) as stream:
        stream.write(text.encode(encoding))
