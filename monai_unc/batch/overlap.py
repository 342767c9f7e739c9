"""Keeping the device busy: the next case is read and the last one stored while the network runs."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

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
