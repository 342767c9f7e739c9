"""Changing, for one thread alone, what Python keeps for the whole process.

``redirect_stdout``, ``catch_warnings`` and their like save a global and put it back. They silence other threads
meanwhile, and two that overlap leave the wrong value behind. So this module patches functions, streams and
warning filters with stand-ins that check which thread is calling.
"""

import logging
import sys
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, cast

_LOCK = threading.Lock()
#: For each function that is replaced, the original and every thread's replacements, the innermost last.
_REPLACED: dict[tuple[Any, str], tuple[Any, dict[int, list[Callable[..., Any]]]]] = {}


@contextmanager
def replaced(owner: Any, name: str, replacement: Callable[..., Any]) -> Iterator[None]:
    """Send this thread's calls of ``owner.name`` to ``replacement``, which gets the original as its first argument."""
    thread = threading.get_ident()
    with _LOCK:
        is_first = (owner, name) not in _REPLACED
        original, threads = _REPLACED.setdefault((owner, name), (getattr(owner, name), {}))
        threads.setdefault(thread, []).append(replacement)

        def dispatch(*args: Any, **kwargs: Any) -> Any:
            if replacements := threads.get(threading.get_ident()):
                return replacements[-1](original, *args, **kwargs)
            return original(*args, **kwargs)

        if is_first:
            setattr(owner, name, dispatch)
    try:
        yield
    finally:
        with _LOCK:
            threads[thread].remove(replacement)
            if not any(threads.values()):
                setattr(owner, name, original)
                del _REPLACED[owner, name]


class _ThisThread:
    """Tells whether the thread that made it is calling, until it is closed."""

    def __init__(self) -> None:
        self._thread: int | None = threading.get_ident()

    def match(self, _message: str = "") -> bool:
        """Tell whether that thread is calling. The name lets this object stand for a pattern in a warnings filter."""
        return threading.get_ident() == self._thread

    def close(self) -> None:
        self._thread = None


@contextmanager
def ignoring_warnings(category: type[Warning] = Warning) -> Iterator[None]:
    """Ignore this thread's warnings."""
    thread = _ThisThread()
    entry: Any = ("ignore", thread, category, None, 0)
    filters = cast(list[Any], warnings.filters)
    filters.insert(0, entry)
    try:
        yield
    finally:
        thread.close()
        for listed in (filters, cast(list[Any], warnings.filters)):  # a `catch_warnings` may have copied the list
            with suppress(ValueError):
                listed.remove(entry)


class _MutedStream:
    """A text stream that drops what one thread writes, and passes on the rest."""

    def __init__(self, stream: Any, thread: _ThisThread) -> None:
        self._stream, self._thread = stream, thread

    def write(self, text: str) -> int:
        return len(text) if self._thread.match() else self._stream.write(text)

    def writelines(self, lines: Iterable[str]) -> None:
        self.write("".join(lines))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


@contextmanager
def _muted(name: str) -> Iterator[None]:
    """Drop what this thread writes to ``sys.stdout`` or ``sys.stderr``, whichever is named."""
    stream, thread = getattr(sys, name), _ThisThread()
    muted = stream and _MutedStream(stream, thread)  # a program without a console has None
    setattr(sys, name, muted)
    try:
        yield
    finally:
        thread.close()
        if getattr(sys, name) is muted:
            setattr(sys, name, stream)


@contextmanager
def silenced() -> Iterator[None]:
    """Drop what this thread prints, logs and warns of, and its attempts to configure logging and warnings.

    Threads must take turns in here, since each wraps the streams that it finds.
    """
    with ExitStack() as stack, _muted("stdout"), _muted("stderr"), ignoring_warnings():
        for owner, name in (
            (logging.Logger, "handle"),
            (logging, "basicConfig"),
            (warnings, "filterwarnings"),
            (warnings, "simplefilter"),
        ):
            stack.enter_context(replaced(owner, name, lambda *_, **__: None))
        yield
