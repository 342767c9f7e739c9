"""The processes of one ``torchrun``. They share only a list of cases and the output folder."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch.distributed as dist

from monai_unc.errors import UncertaintyError

T = TypeVar("T")

#: A rank that has finished waits for the slowest, which may take a night.
_PATIENCE = timedelta(days=30)


@dataclass(frozen=True)
class Ranks:
    rank: int = 0
    size: int = 1
    group: Any = None

    def once(self, action: Callable[[], T]) -> T:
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
