"""Making room for a case's new result without losing the old one, and cleaning up when a signal ends the process."""

import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from monai_unc.files import copy_file, printable, writing
from monai_unc.records.names import DICOM_FOLDER, EVALUATION_FILE
from monai_unc.runs.folder import RunFolder
from monai_unc.runs.ledger import Owner, set_aside_together

#: This is also added to the case's new record, so that the page and the table say it too.
EXPORT_WITHDRAWN = (
    "An earlier result of this case was exported to DICOM and has been withdrawn; "
    "if its objects were sent on, delete them from the PACS."
)
#: Slurm, Kubernetes and torchrun send SIGTERM. LSF and Grid Engine warn of a limit with the last three.
_EXIT_SIGNALS = ("SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2", "SIGXCPU")


@dataclass(frozen=True)
class Withdrawal:
    """What was moved into ``set_aside`` to make room for a case.

    Attributes:
        result, evaluation: where the case's earlier files and the run's evaluation are now, if they were moved.
        was_exported: whether DICOM objects were among those files.
    """

    case: str
    result: Path | None
    evaluation: Path | None
    was_exported: bool

    def __str__(self) -> str:
        sentences = []
        if self.result:
            sentences.append(f"The earlier result no longer stands, and is kept in {printable(self.result)}.")
        if self.was_exported:
            sentences.append(EXPORT_WITHDRAWN)
        if self.evaluation:
            sentences.append(f"The evaluation covered this case, so it is kept as {printable(self.evaluation)}.")
        return f"{self.case}: {' '.join(sentences)}"


def restore_correction(folder: RunFolder, case: str, *, is_same_scan: bool) -> None:
    """Put a case's last good correction back where its file is damaged, so that running the case again keeps it.

    A file that was moved away to make way for another scan's mask stays away.
    """
    kept = folder.last_good_correction(case)
    damaged = folder.damaged_masks(case) if kept else []
    if kept and any(is_same_scan or path.exists() for path in damaged) and not folder.corrected_masks(case):
        ledger, path = folder.ledger(case), folder.mask_file(case)
        with writing(path):
            if ledger.owner(path) is Owner.SHARED:
                ledger.set_aside(path)
        copy_file(kept, path)


def make_room(folder: RunFolder, case: str, origin: str | None) -> Withdrawal | None:
    """Clear a case's files from a locked folder, and set aside those that the next result will not bring back.

    Args:
        origin: the `mask_origin` of the result that is about to be made, or None if none is.
    """
    record = folder.stored_record(case)
    has_failed = record is not None and record.status == "failed"
    is_another_mask = not has_failed and folder.ledger(case).entries.mask_of not in (None, origin)
    restore_correction(folder, case, is_same_scan=not is_another_mask)
    files = _result_files(folder, case) if is_another_mask else []
    result = evaluation = None
    with writing(folder.path):
        if files or (has_failed and _was_evaluated(folder, case)):
            evaluation = _set_evaluation_aside(folder)
        if files:
            result = set_aside_together(folder.path, files) / case
    folder.clear(case)
    was_exported = any(path.parent == folder.path / case / DICOM_FOLDER for path in files)
    return Withdrawal(case, result, evaluation, was_exported) if result or evaluation else None


def _result_files(folder: RunFolder, case: str) -> list[Path]:
    """List the files that we wrote for a case, except a corrected mask, which stays in its place."""
    ledgers = [folder.ledger(f"{case}/{DICOM_FOLDER}"), folder.ledger(case)]
    paths = [ledger.folder / name for ledger in ledgers for name in ledger.entries.files]
    corrected = folder.corrected_masks(case)
    return [path for path in paths if path.exists() and path not in corrected]


def _was_evaluated(folder: RunFolder, case: str) -> bool:
    evaluation = folder.evaluation()
    return evaluation is not None and case in evaluation.cases


def _set_evaluation_aside(folder: RunFolder) -> Path | None:
    """Move the run's evaluation into ``set_aside`` and return its new path, or None if we wrote none."""
    path = folder.path / EVALUATION_FILE
    if folder.owner(path) in (Owner.NOBODY, Owner.USER):
        return None
    return set_aside_together(folder.path, [path]) / EVALUATION_FILE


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

    numbers = [getattr(signal, name) for name in _EXIT_SIGNALS if hasattr(signal, name)]
    with handling([number for number in numbers if signal.getsignal(number) == signal.SIG_DFL], exit_once):
        yield
