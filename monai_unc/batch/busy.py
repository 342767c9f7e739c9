"""Letting OpenMP's threads spin on an idle machine, and sleep on a busy one.

Between operations the threads spin, which is a third faster than waking them each time. But when other work competes
for the cores, a spinning thread holds up the very thread that it waits for, and a case takes many times as long.

GNU OpenMP reads its waiting policy only when it is loaded. It does, however, all but stop spinning while it has more
threads than the process has cores. So whenever our threads are kept waiting for a core, we give it spare threads
that do nothing. No result depends on this.
"""

import ctypes
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import torch

_LOOK_EVERY_SECONDS = 0.1
#: The machine is busy if the threads together wait for this share of the time, and idle after so many calm looks.
_WAITING, _CALM_LOOKS = 0.2, 10
_TASKS = Path("/proc/self/task")


@contextmanager
def sparing_a_busy_machine() -> Iterator[None]:
    """Does nothing where the user has chosen a policy, or without Linux and GNU OpenMP."""
    chosen = {"OMP_WAIT_POLICY", "GOMP_SPINCOUNT"} & os.environ.keys()
    with ExitStack() as stack:
        if not chosen and torch.get_num_threads() > 1 and _TASKS.is_dir() and hasattr(_torch(), "GOMP_parallel"):
            stack.enter_context(_in_background(_watch))
        yield


@contextmanager
def _in_background(work: Callable[[threading.Event], None]) -> Iterator[None]:
    """``work`` must return once its event is set, which happens when the block ends."""
    ended = threading.Event()
    thread = threading.Thread(target=work, args=(ended,), daemon=True)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join()


def _torch() -> ctypes.CDLL:
    """Finds the names of the OpenMP that torch was linked with."""
    return ctypes.CDLL(torch._C.__file__)


def _seconds_waited() -> float:
    """By all threads of this process, while they were ready to run."""
    total = 0
    for task in _TASKS.iterdir():
        with suppress(OSError):  # it has just ended, or the kernel keeps no such figure
            total += int((task / "schedstat").read_text().split()[1])
    return total / 1e9


def _watch(done: threading.Event) -> None:
    waited, calm = _seconds_waited(), _CALM_LOOKS
    with ExitStack() as spares:
        while not done.wait(_LOOK_EVERY_SECONDS):
            before, waited = waited, _seconds_waited()
            busy = waited - before > _WAITING * _LOOK_EVERY_SECONDS
            if busy and calm >= _CALM_LOOKS:
                spares.enter_context(_in_background(_hold_spare_threads))
            calm = 0 if busy else calm + 1
            if calm == _CALM_LOOKS:
                spares.close()


def _hold_spare_threads(released: threading.Event) -> None:
    """OpenMP keeps a team's threads for as long as the thread lives that started them."""
    _torch().GOMP_parallel(ctypes.CDLL(None).getpid, None, len(os.sched_getaffinity(0)) + 1, 0)
    released.wait()
