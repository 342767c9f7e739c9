"""When freed memory is kept for the next pass, which asks for the same blocks again, and when it is given back."""

import ctypes
import os
import platform
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import psutil

from monai_unc.sampling.background import in_background

#: glibc's numbers for the settings, with their names in the environment and our values in bytes.
_SETTINGS = {-1: ("MALLOC_TRIM_THRESHOLD_", 2**28), -3: ("MALLOC_MMAP_THRESHOLD_", 2**25)}
_IS_GLIBC = platform.libc_ver()[0] == "glibc"
#: Work that ends sooner has little to release, and is not disturbed.
_QUICK_SECONDS = 3.0
_LOOK_EVERY_SECONDS = 0.05
#: How far the process may grow beyond the most that it has needed, and beyond its least since the last release.
_OVER_PEAK_BYTES, _OVER_LEAST_BYTES = 2**26, 2**29


def keep_freed_memory() -> None:
    """By default glibc hands a feature map's pages back to the system at once, and every pass faults them in anew."""
    if _IS_GLIBC and not any(name in os.environ for name, _ in _SETTINGS.values()):
        for number, (_, value) in _SETTINGS.items():
            ctypes.CDLL(None).mallopt(number, value)


def release_freed_memory() -> None:
    if _IS_GLIBC:
        ctypes.CDLL(None).malloc_trim(0)


@contextmanager
def keeping_the_peak_low() -> Iterator[None]:
    """Releases freed memory only when the process sets a new peak or has grown much, and so costs little time.

    Growing statistics leave gigabytes of gaps in the heap, and temporary arrays would come to touch them all.
    """
    with in_background(_watch):
        yield


def _watch(ended: threading.Event) -> None:
    process, needed, least, pause = psutil.Process(), 0, 0, _QUICK_SECONDS
    while not ended.wait(pause):
        pause, resident = _LOOK_EVERY_SECONDS, process.memory_info().rss
        least = min(least, resident)
        if resident > min(needed + _OVER_PEAK_BYTES, least + _OVER_LEAST_BYTES):
            release_freed_memory()
            least = process.memory_info().rss
            needed = max(needed, least)
    if needed:
        release_freed_memory()
