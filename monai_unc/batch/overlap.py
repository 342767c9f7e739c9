"""Keeping the machine busy with several cases at once. Their results are still stored one by one, in order."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import torch

_Item = TypeVar("_Item")
_Job = TypeVar("_Job")


def overlapped(
    items: Sequence[_Item],
    read: Callable[[_Item], _Job],
    predict: Callable[[_Job], None],
    store: Callable[[_Job], None],
) -> Iterator[_Item]:
    """Take each item through the three steps, and yield it once it is stored.

    ``predict`` runs in the caller's thread, and the other two in a thread each. Every step holds one item at a time,
    which bounds the memory. However this ends, the steps that have begun end first.
    """
    if not items:
        return
    with ThreadPoolExecutor(1, "read") as reader, ThreadPoolExecutor(1, "store") as writer:
        reading, storing = reader.submit(read, items[0]), None
        for number in range(len(items)):
            job = reading.result()
            if number + 1 < len(items):
                reading = reader.submit(read, items[number + 1])
            predict(job)
            if storing:
                storing.result()
            had_one, storing = storing is not None, writer.submit(store, job)
            if had_one:
                yield items[number - 1]
        assert storing is not None
        storing.result()
    yield items[-1]


def two_at_once(
    items: Sequence[_Item], work: Callable[[_Item], _Job], store: Callable[[_Job], None]
) -> Iterator[_Item]:
    """Work on two items at once, each with half of torch's threads. Yield each once the caller's thread stored it.

    However this ends, the work that has begun ends first.
    """
    threads = torch.get_num_threads()
    try:
        with ThreadPoolExecutor(2, "work", torch.set_num_threads, (threads // 2,)) as pool:
            working = deque(pool.submit(work, item) for item in items[:2])
            for number, item in enumerate(items):
                job = working.popleft().result()
                working.extend(pool.submit(work, later) for later in items[number + 2 : number + 3])
                store(job)
                yield item
    finally:
        torch.set_num_threads(threads)  # the workers have also set the number for every later thread
