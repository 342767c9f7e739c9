"""The signals by which a scheduler, a container or a closed terminal asks a process to end."""

import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager

#: Slurm, Kubernetes and torchrun send SIGTERM. LSF and Grid Engine warn of a limit with the last three.
_NAMES = ("SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2", "SIGXCPU")


@contextmanager
def handling(numbers: Iterable[int], handler: Callable[[int], None]) -> Iterator[None]:
    """Call ``handler`` for these signals, and put the earlier handlers back afterwards.

    Python lets only the main thread handle signals, so in any other this does nothing.
    """
    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for number in numbers:
                stack.callback(signal.signal, number, signal.signal(number, lambda number, _frame: handler(number)))
        yield


@contextmanager
def exiting_on_request() -> Iterator[None]:
    """Turn a request to end into `SystemExit`, so that cleaning up still happens. The code is 128 plus the signal.

    A signal that the program already handles or ignores is left alone.
    """
    is_exiting = False

    def exit_once(number: int) -> None:
        nonlocal is_exiting
        if not is_exiting:  # a second signal must not cut the cleaning up short
            is_exiting = True
            raise SystemExit(128 + number)

    numbers = [getattr(signal, name) for name in _NAMES if hasattr(signal, name)]
    with handling([number for number in numbers if signal.getsignal(number) == signal.SIG_DFL], exit_once):
        yield
