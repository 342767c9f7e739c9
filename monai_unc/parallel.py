"""Spreading the host's work over its cores. It pays where SciPy, zlib or Pillow do the work, as they free the GIL."""

import math
from collections import deque
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

import torch

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")

#: More threads gain little, and each holds its item's temporary arrays.
_MOST_THREADS = 8
#: For a smaller image, Python itself does most of the work, and threads would only get in each other's way.
_LEAST_VOXELS = 2**21


def parallel_map(
    function: Callable[[_Item], _Result], items: Iterable[_Item], shape: Sequence[int]
) -> Generator[_Result, None, None]:
    """Yield each item's result in order, using as many threads as torch may.

    Items are taken in the caller's thread, and only as threads become free. The threads end when the generator does.

    Args:
        shape: of the image that the work is for.
    """
    threads = min(torch.get_num_threads(), _MOST_THREADS)
    if threads == 1 or math.prod(shape) < _LEAST_VOXELS:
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
