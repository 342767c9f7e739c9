"""Working on several cases at once: in the processes of ``torchrun``, and in threads beside the network."""

import os
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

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
    goes_alone: Callable[[_Job], bool] = lambda _: False,
) -> Iterator[_Outcome]:
    """Take each item through the three steps, and yield what ``store`` returns.

    ``predict`` runs in the caller's thread, beside a thread that reads the next item and one that stores the last.
    Every step holds one item, which bounds the memory. However this ends, the steps that have begun end first.

    Args:
        goes_alone: whether a job that has just been read must be stored before the next item is read.
    """
    with ThreadPoolExecutor(1, "read") as reader, ThreadPoolExecutor(1, "store") as writer:
        reading: Future[_Job] | None = None
        storing: deque[Future[_Outcome]] = deque()
        for number, item in enumerate(items, 1):
            job = reading.result() if reading else read(item)
            overlaps = not goes_alone(job) and number < len(items)
            reading = reader.submit(read, items[number]) if overlaps else None
            predict(job)
            if storing:
                yield storing.pop().result()  # its error must end the work before more is written
            if overlaps:
                storing.append(writer.submit(store, job))
            else:
                yield store(job)
