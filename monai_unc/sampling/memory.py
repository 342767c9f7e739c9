"""How much more memory this process may take."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil
import torch

from monai_unc.errors import UncertaintyError, root_cause

#: Where Linux lists the control groups of this process, and where it shows their limits.
OWN_GROUPS, GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


class LacksMemory(UncertaintyError):
    """A case was refused because too little memory was free at the time."""


def available_bytes() -> int:
    """The least of what the machine has free, and what a container, a scheduler and ``ulimit -v`` leave."""
    process = psutil.Process()
    used = process.memory_info()
    rooms = [psutil.virtual_memory().available + psutil.swap_memory().free]
    for path in _limit_files():
        with suppress(OSError, ValueError):  # it says "max" where there is no limit
            rooms.append(int(path.read_text()) - used.rss)
    if psutil.LINUX and (limit := process.rlimit(psutil.RLIMIT_AS)[0]) != psutil.RLIM_INFINITY:
        rooms.append(limit - used.vms)
    return max(min(rooms), 0)


def _limit_files() -> Iterator[Path]:
    """List the memory limits of this process's control group and of all above it, for versions 2 and 1.

    A container's limit stands at the top. Slurm puts a job's on a group some levels above the process's own.
    """
    lines = OWN_GROUPS.read_text().splitlines() if OWN_GROUPS.is_file() else []
    for _, controllers, name in (line.split(":", 2) for line in lines):
        group = Path(name.lstrip("/"))
        for level in (group, *group.parents):
            if not controllers:
                yield GROUPS / level / "memory.max"
            elif "memory" in controllers.split(","):
                yield GROUPS / "memory" / level / "memory.limit_in_bytes"


def is_out_of_memory(error: BaseException) -> bool:
    """Whether an error comes from a lack of memory. On a CPU, torch reports that as a plain ``RuntimeError``."""
    cause = root_cause(error)
    kinds = LacksMemory | MemoryError | torch.OutOfMemoryError
    return isinstance(cause, kinds) or "can't allocate memory" in str(cause)


def lacks_memory(cause: str, needed: float, available: float) -> LacksMemory:
    return LacksMemory(
        f"{cause} {needed / 1e9:.3g} GB of memory, but only {available / 1e9:.3g} GB are free; "
        "crop the scan, or use a machine with more."
    )
