"""Settings for the command's own process, which must be made before torch is imported."""

import atexit
import gc
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager


def set_environment() -> None:
    """Set the environment variables that speed up torch, unless the user has set them."""
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # huge pages spare large tensors most of their page faults
    if "OMP_WAIT_POLICY" not in os.environ:  # long enough to bridge two operations, but no longer; see `machine`
        os.environ.setdefault("GOMP_SPINCOUNT", "10000")
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", str(min(os.cpu_count() or 1, 8)))


@contextmanager
def importing() -> Iterator[None]:
    """Pause the garbage collector while torch and MONAI are imported, and exempt what they made from it.

    They make a million objects that live to the end, and searching those for garbage takes seconds. A model
    may import as many again, so searches of all objects become rare, and none is made on exit.
    """
    if "torch" in sys.modules:  # in someone else's process
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.set_threshold(*gc.get_threshold()[:2], 200)
        gc.enable()
        atexit.register(gc.freeze)
