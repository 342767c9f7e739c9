"""Keeping freed memory for the next pass, which asks for the same blocks again."""

import ctypes
import math
import os
import platform
from collections.abc import Sequence

#: glibc's numbers for the settings, with their names in the environment and our values in bytes.
_SETTINGS = {-1: ("MALLOC_TRIM_THRESHOLD_", 2**28), -3: ("MALLOC_MMAP_THRESHOLD_", 2**25)}
_IS_GLIBC = platform.libc_ver()[0] == "glibc"
_LARGE_VOXELS = 2**22


def keep_freed_memory() -> None:
    """By default glibc hands a feature map's pages back to the system at once, and every pass faults them in anew."""
    if _IS_GLIBC and not any(name in os.environ for name, _ in _SETTINGS.values()):
        for number, (_, value) in _SETTINGS.items():
            ctypes.CDLL(None).mallopt(number, value)


def release_freed_memory() -> None:
    """The gaps that growing statistics leave behind would otherwise add to a large case's peak."""
    if _IS_GLIBC:
        ctypes.CDLL(None).malloc_trim(0)


def release_if_large(shape: Sequence[int]) -> None:
    """Beside the work on a large image, it costs nothing to ask for the memory anew."""
    if math.prod(shape) > _LARGE_VOXELS:
        release_freed_memory()
