"""How much more memory this process may take."""

from contextlib import suppress
from pathlib import Path

import psutil

from monai_unc.errors import UncertaintyError

#: A container's limit, under versions 2 and 1 of Linux's control groups.
_LIMIT_FILES = (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"))


def available_bytes() -> int:
    """The least of what the machine has free, and what a container's limit and ``ulimit -v`` leave."""
    process = psutil.Process()
    used = process.memory_info()
    rooms = [psutil.virtual_memory().available + psutil.swap_memory().free]
    for path in _LIMIT_FILES:
        with suppress(OSError, ValueError):  # it says "max" where there is no limit
            rooms.append(int(path.read_text()) - used.rss)
    if psutil.LINUX and (limit := process.rlimit(psutil.RLIMIT_AS)[0]) != psutil.RLIM_INFINITY:
        rooms.append(limit - used.vms)
    return max(min(rooms), 0)


def lacks_memory(cause: str, needed: float, available: float) -> UncertaintyError:
    return UncertaintyError(
        f"{cause} {needed / 1e9:.3g} GB of memory, but only {available / 1e9:.3g} GB are free; "
        "crop the scan, or use a machine with more."
    )
