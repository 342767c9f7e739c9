"""When freed memory is kept for the next pass, which asks for the same blocks again, and when it is given back."""

import ctypes
import os
import platform

#: glibc's numbers for the settings, with their names in the environment and our values in bytes.
_SETTINGS = {-1: ("MALLOC_TRIM_THRESHOLD_", 2**28), -3: ("MALLOC_MMAP_THRESHOLD_", 2**25)}
_IS_GLIBC = platform.libc_ver()[0] == "glibc"


def keep_freed_memory() -> None:
    """By default glibc hands a feature map's pages back to the system at once, and every pass faults them in anew."""
    if _IS_GLIBC and not any(name in os.environ for name, _ in _SETTINGS.values()):
        for number, (_, value) in _SETTINGS.items():
            ctypes.CDLL(None).mallopt(number, value)


def release_freed_memory() -> None:
    if _IS_GLIBC:
        ctypes.CDLL(None).malloc_trim(0)
