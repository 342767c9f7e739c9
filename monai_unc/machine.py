"""The machine's cores and memory: working in threads, measuring and reusing memory, and sharing the cores.

Between operations torch's threads spin. That takes the cores from OpenVINO's threads, from those that read and store
cases, and from other jobs. GNU OpenMP reads its waiting policy only when it is loaded. It does, however, all but stop
spinning while it has more threads than the process has cores, so we give it spare threads that do nothing. No result
depends on this.
"""

import ctypes
import math
import os
import platform
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TypeVar

import psutil
import torch

from monai_unc.errors import UncertaintyError

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")

#: More threads gain little, and each holds its item's temporary arrays.
_MOST_THREADS = 8

#: Where Linux lists the control groups of this process, and where it shows their limits.
OWN_GROUPS, GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")

#: glibc's settings: the name in the environment, the number, and our bytes. An old glibc refuses the last.
_MALLOC_SETTINGS = (
    ("MALLOC_TRIM_THRESHOLD_", -1, 2**29),
    ("MALLOC_MMAP_THRESHOLD_", -3, 2**25),
    ("MALLOC_MMAP_THRESHOLD_", -3, 2**27),
)
#: A process with fewer bytes keeps its freed memory. Taking it again would cost a third of a mid-sized scan's time.
_SMALL_PROCESS = 3 * 10**9
_IS_GLIBC = platform.libc_ver()[0] == "glibc"
#: How often a long loop hands freed memory back. Each time costs the page faults of taking it again.
STEPS_PER_RELEASE = 8
_CPU = torch.device("cpu")


def is_worth_threads(shape: Sequence[int]) -> bool:
    """Whether an image is large enough for threads. In a smaller one, Python itself does most of the work."""
    return math.prod(shape) >= 2**21


def parallel_map(
    function: Callable[[_Item], _Result], items: Iterable[_Item], shape: Sequence[int]
) -> Generator[_Result, None, None]:
    """Yield each item's result in order, using as many threads as torch may.

    Items are taken in the caller's thread, and only as threads become free. The threads end when the generator does.

    Args:
        shape: the shape of the image that the work is for.
    """
    threads = min(torch.get_num_threads(), _MOST_THREADS)
    if threads == 1 or not is_worth_threads(shape):
        yield from map(function, items)
        return
    with ThreadPoolExecutor(threads) as pool:
        pending: deque[Future[_Result]] = deque()
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def available_bytes() -> int:
    """Return the free memory: the least that the machine, a container, a scheduler and ``ulimit -v`` leave."""
    process = psutil.Process()
    used = process.memory_info()
    free = [psutil.virtual_memory().available + psutil.swap_memory().free]
    for path in _limit_files():
        with suppress(OSError, ValueError):  # it says "max" where there is no limit
            free.append(int(path.read_text()) - used.rss)
    if psutil.LINUX and (limit := process.rlimit(psutil.RLIMIT_AS)[0]) != psutil.RLIM_INFINITY:
        free.append(limit - used.vms)
    return max(min(free), 0)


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


def lacks_memory(cause: str, needed: float, available: float) -> UncertaintyError:
    """Make the error for a scan that does not fit. ``cause`` begins the sentence, and the sizes are in bytes."""
    return UncertaintyError(
        f"{cause} {needed / 1e9:.3g} GB of memory, but only {available / 1e9:.3g} GB are free; "
        "crop the scan, or use a machine with more."
    )


def keep_freed_memory() -> None:
    """Make glibc keep freed memory for reuse, unless the user has set its thresholds.

    By default it hands a feature map's pages back to the system at once, and every pass faults them in anew.
    """
    if _IS_GLIBC and not any(name in os.environ for name, _, _ in _MALLOC_SETTINGS):
        for _, number, value in _MALLOC_SETTINGS:
            ctypes.CDLL(None).mallopt(number, value)


def release_freed_memory(above: float = _SMALL_PROCESS) -> None:
    """Hand the freed memory that glibc has kept back to the system, if the process has more than so many bytes."""
    if _IS_GLIBC and psutil.Process().memory_info().rss > above:
        ctypes.CDLL(None).malloc_trim(0)


def releasing_memory(items: Iterable[_Item], device: torch.device = _CPU) -> Iterator[_Item]:
    """Yield the items of a loop that works on this device. On a CPU, hand freed memory back after every few.

    Temporaries of many sizes spread over all gaps in the heap, which would otherwise all count as memory in use.
    """
    for number, item in enumerate(items, 1):
        yield item
        if number % STEPS_PER_RELEASE == 0 and device.type == "cpu":
            release_freed_memory()


@contextmanager
def with_the_ranks_cores() -> Iterator[None]:
    """Give a rank of ``torchrun`` its share of the cores, in place of the one thread that ``torchrun`` sets unasked."""
    threads = torch.get_num_threads()
    with ExitStack() as stack:
        if threads == 1 and (ranks := int(os.environ.get("LOCAL_WORLD_SIZE", "1"))) > 1:
            with suppress(psutil.Error, AttributeError):  # macOS has no affinity
                process = psutil.Process()
                if "OMP_NUM_THREADS" not in psutil.Process(process.ppid()).environ():  # as torchrun was started
                    torch.set_num_threads(max(min(len(process.cpu_affinity()) // ranks, _MOST_THREADS), 1))
                    stack.callback(torch.set_num_threads, threads)
        yield


@contextmanager
def without_spinning() -> Iterator[None]:
    """Stop torch's threads from spinning, unless the user has chosen a waiting policy. It needs GNU OpenMP on Linux."""
    user_policy = {"OMP_WAIT_POLICY", "GOMP_SPINCOUNT"} & os.environ.keys()
    may_help = psutil.LINUX and not user_policy and torch.get_num_threads() > 1
    # OpenMP keeps a team's threads for as long as the thread lives that started them.
    with ThreadPoolExecutor(1) as owner:
        if may_help and (start_team := getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)):
            owner.submit(start_team, ctypes.CDLL(None).getpid, None, len(os.sched_getaffinity(0)) + 1, 0).result()
        yield
