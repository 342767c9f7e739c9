"""The machine's cores and memory: working in threads, measuring and reusing memory, and sharing busy cores.

Between operations torch's threads spin, which is a third faster than waking them each time. But when other work
competes for the cores, a spinning thread holds up the very thread that it waits for, and a case takes many times as
long.

GNU OpenMP reads its waiting policy only when it is loaded. It does, however, all but stop spinning while it has more
threads than the process has cores. So whenever our threads are kept waiting for a core, we give it spare threads
that do nothing. No result depends on this.
"""

import ctypes
import math
import os
import platform
import threading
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

#: glibc's numbers for the settings, with their names in the environment and our values in bytes.
_MALLOC_SETTINGS = {-1: ("MALLOC_TRIM_THRESHOLD_", 2**28), -3: ("MALLOC_MMAP_THRESHOLD_", 2**25)}
_IS_GLIBC = platform.libc_ver()[0] == "glibc"
#: How often a long loop hands freed memory back. Each time costs the page faults of taking it again.
STEPS_PER_RELEASE = 8
_CPU = torch.device("cpu")

_LOOK_EVERY_SECONDS = 0.1
#: The machine is busy if the threads together wait for this share of the time, and idle after so many calm looks.
_BUSY_SHARE, _CALM_LOOKS = 0.2, 10
_TASKS = Path("/proc/self/task")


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
    if _IS_GLIBC and not any(name in os.environ for name, _ in _MALLOC_SETTINGS.values()):
        for number, (_, value) in _MALLOC_SETTINGS.items():
            ctypes.CDLL(None).mallopt(number, value)


def release_freed_memory() -> None:
    """Hand the freed memory that glibc has kept back to the system."""
    if _IS_GLIBC:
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
def sparing_a_busy_machine() -> Iterator[None]:
    """Stop torch's threads from spinning whenever other work competes for the cores.

    This does nothing where the user has chosen a waiting policy, or without Linux and GNU OpenMP.
    """
    user_policy = {"OMP_WAIT_POLICY", "GOMP_SPINCOUNT"} & os.environ.keys()
    with ExitStack() as stack:
        may_help = not user_policy and torch.get_num_threads() > 1
        if may_help and _TASKS.is_dir() and hasattr(_torch(), "GOMP_parallel"):
            stack.enter_context(_in_background(_watch_load))
        yield


@contextmanager
def _in_background(work: Callable[[threading.Event], None]) -> Iterator[None]:
    """Run ``work`` in a thread. It must return once its event is set, which happens when the block ends."""
    ended = threading.Event()
    thread = threading.Thread(target=work, args=(ended,), daemon=True)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join()


def _torch() -> ctypes.CDLL:
    """Open torch's native library, which resolves the names of the OpenMP that it was linked with."""
    return ctypes.CDLL(torch._C.__file__)


def _seconds_waited() -> float:
    """Return the total time for which this process's threads were ready to run but had no core."""
    total = 0
    for task in _TASKS.iterdir():
        with suppress(OSError):  # it has just ended, or the kernel keeps no such figure
            total += int((task / "schedstat").read_text().split()[1])
    return total / 1e9


def _watch_load(done: threading.Event) -> None:
    """Keep spare OpenMP threads whenever the machine is busy, until ``done`` is set."""
    waited = _seconds_waited()
    calm_looks = _CALM_LOOKS
    with ExitStack() as spares:
        while not done.wait(_LOOK_EVERY_SECONDS):
            before, waited = waited, _seconds_waited()
            busy = waited - before > _BUSY_SHARE * _LOOK_EVERY_SECONDS
            if busy and calm_looks >= _CALM_LOOKS:
                spares.enter_context(_in_background(_hold_spare_threads))
            calm_looks = 0 if busy else calm_looks + 1
            if calm_looks == _CALM_LOOKS:
                spares.close()


def _hold_spare_threads(released: threading.Event) -> None:
    """Start an OpenMP team of more threads than cores, and keep it idle until ``released`` is set.

    OpenMP keeps a team's threads for as long as the thread lives that started them.
    """
    _torch().GOMP_parallel(ctypes.CDLL(None).getpid, None, len(os.sched_getaffinity(0)) + 1, 0)
    released.wait()
