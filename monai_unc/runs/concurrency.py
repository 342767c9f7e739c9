"""Working on several cases at once: in the processes of ``torchrun``, and in threads beside the network."""

import os
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from monai_unc.errors import UncertaintyError

_Outcome = TypeVar("_Outcome")
_Item = TypeVar("_Item")
_Job = TypeVar("_Job")

#: A rank that has finished waits for the slowest, which may take a night.
_PATIENCE = timedelta(days=30)


@dataclass(frozen=True)
class Ranks:
    """This process's place among those of ``torchrun``. By default it is the only one."""

    rank: int = 0
    size: int = 1
    group: Any = None

    def once(self, action: Callable[[], _Outcome]) -> _Outcome:
        """Wait for all ranks, run ``action`` on the first, and give each its result or its refusal."""
        if self.size == 1:
            return action()
        dist.barrier(self.group)
        outcome: list[Any] = [None]
        if self.rank == 0:
            try:
                outcome[0] = action()
            except UncertaintyError as error:
                outcome[0] = error
        dist.broadcast_object_list(outcome, src=0, group=self.group)
        if isinstance(outcome[0], UncertaintyError):
            raise outcome[0]
        return outcome[0]


@contextmanager
def joined_ranks() -> Iterator[Ranks]:
    """Join the other processes of ``torchrun``, if there are any, in a Gloo group that lasts for the block."""
    if int(os.environ.get("WORLD_SIZE", "1")) == 1 or "RANK" not in os.environ:
        yield Ranks()
        return
    if dist.is_initialized():
        group = dist.new_group(backend="gloo", timeout=_PATIENCE)
    else:
        group = None
        dist.init_process_group("gloo", timeout=_PATIENCE)
    try:
        yield Ranks(dist.get_rank(), dist.get_world_size(), group)
    finally:
        dist.destroy_process_group(group)


def overlapped(
    items: Sequence[_Item],
    read: Callable[[_Item], _Job],
    predict: Callable[[_Job], None],
    store: Callable[[_Job], _Outcome],
) -> Iterator[_Outcome]:
    """Take each item through the three steps, and yield what ``store`` returns.

    ``predict`` runs in the caller's thread, and the other two in a thread each. Every step holds one item at a time,
    which bounds the memory. However this ends, the steps that have begun end first.
    """
    if not items:
        return
    with ThreadPoolExecutor(1, "read") as reader, ThreadPoolExecutor(1, "store") as writer:
        reading = reader.submit(read, items[0])
        storing: deque[Future[_Outcome]] = deque()
        for number in range(len(items)):
            job = reading.result()
            if number + 1 < len(items):
                reading = reader.submit(read, items[number + 1])
            predict(job)
            if storing:
                storing[0].result()  # its error must end the work before more is written
            storing.append(writer.submit(store, job))
            if number > 0:
                yield storing.popleft().result()
        yield storing.popleft().result()


def two_at_once(
    items: Sequence[_Item], work: Callable[[_Item], _Job], store: Callable[[_Job], _Outcome]
) -> Iterator[_Outcome]:
    """Work on two items at once, each with half of torch's threads. The caller's thread stores each, and yields that.

    However this ends, the work that has begun ends first.
    """
    threads = torch.get_num_threads()
    try:
        with ThreadPoolExecutor(2, "work", torch.set_num_threads, (threads // 2,)) as pool:
            working = deque(pool.submit(work, item) for item in items[:2])
            for number in range(len(items)):
                job = working.popleft().result()
                if number + 2 < len(items):
                    working.append(pool.submit(work, items[number + 2]))
                yield store(job)
    finally:
        torch.set_num_threads(threads)  # the workers have also set the number for every later thread
