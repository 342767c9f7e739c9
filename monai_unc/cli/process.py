"""Settings for the command's own process, which must be made before torch is imported."""

import gc
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

#: How often an idle thread of GNU OpenMP looks for work before it sleeps. At the default of 300,000 it keeps a core
#: from the thread that it waits for whenever the machine is busy; at 0, waking it slows every small operation.
_SPIN_COUNT = "1000"


def set_environment() -> None:
    """What the user has set stays."""
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # huge pages spare large tensors most of their page faults
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", _SPIN_COUNT)


@contextmanager
def importing() -> Iterator[None]:
    """Torch and MONAI make a million objects that live to the end. Searching them for garbage takes seconds."""
    if "torch" in sys.modules:  # in someone else's process
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
