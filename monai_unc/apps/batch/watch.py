"""``run --watch``: a batch without an end, which takes each scan of a folder once it is complete."""

import math
import os
import signal
import threading
import time
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from time import monotonic
from typing import Any

from monai_unc.apps.batch.loop import Batch
from monai_unc.errors import UncertaintyError
from monai_unc.io import formats
from monai_unc.io.case import Case, hash_input
from monai_unc.io.naming import name_cases
from monai_unc.machine import release_freed_memory
from monai_unc.model import Model
from monai_unc.models.inputs import ScanSource
from monai_unc.records.results import CaseRecord, LeftOut
from monai_unc.result import Result
from monai_unc.runs.masks import case_of
from monai_unc.runs.resume import MOST_ATTEMPTS, crash_count, is_complete, refuse_users_files, under_known_names
from monai_unc.runs.search import search_folder
from monai_unc.runs.withdrawal import handling, make_room

_LOOK_EVERY_SECONDS = 0.2
#: While scans keep coming, the table and the page wait for a pause, but no longer than this.
_STALEST_SECONDS = 60


class Inbox:
    """A watched folder of scans, which knows when each of its cases last changed.

    Neither a file nor a DICOM series says that it is complete. It is taken to be once it has stopped changing.

    Args:
        settle: for how many seconds a scan must stay unchanged.

    Attributes:
        cases: each case with the time of its last change, by `monotonic`.
    """

    def __init__(self, root: Path, output: Path, series: Sequence[str], settle: float) -> None:
        if not root.is_dir() or root.resolve() == output.resolve():
            raise UncertaintyError(
                f"--watch needs a folder of scans that is not the output folder, and {root} is none."
            )
        self.root = Path(os.path.abspath(root))  # noqa: PTH100 - as `find_cases` does
        self.settle = settle
        self.cases: dict[Case, float] = {}
        self.left_out: list[LeftOut] = []
        self._output = output.resolve()
        self._series = series
        self._stamps: dict[str, tuple[int, int]] = {}
        self._changed: dict[str, float] = {}

    def look(self) -> bool:
        """Look at the folder, and tell whether anything has changed. Only then are the cases found anew."""
        stamps, now = self._stamps_now(), monotonic()
        if stamps == self._stamps:
            return False
        changed = {
            path: self._changed[path] if self._stamps.get(path) == stamp else now for path, stamp in stamps.items()
        }
        try:
            cases, left_out = search_folder(self.root, self._series, is_inbox=True)
        except UncertaintyError:
            if self._stamps_now() == stamps:
                raise
            return False  # a folder went away during the search
        self._stamps, self._changed = stamps, changed
        self.left_out = [entry for entry in left_out if not Path(entry.source).resolve().is_relative_to(self._output)]
        self.cases = {
            case: max(changed.get(str(path), now) for path in self._files_of(case)) for case in name_cases(cases)
        }
        return True

    @staticmethod
    def _files_of(case: Case) -> Sequence[Path]:
        return case.all_files if case.series else [part for path in case.files for part in formats.with_data_file(path)]

    def _stamps_now(self) -> dict[str, tuple[int, int]]:
        """Return each file's size and time of change in nanoseconds, by its path.

        A copy can set the time of modification back, but not the time of change.
        """
        stamps = {}
        seen = {self._output}
        for folder, folders, names in os.walk(self.root, followlinks=True):
            if (real := Path(folder).resolve()) in seen:
                folders.clear()
                continue
            seen.add(real)
            for path in (f"{folder}{os.sep}{name}" for name in names):
                with suppress(OSError):
                    status = os.stat(path)  # noqa: PTH116 - a Path for each file would take most of the time
                    stamps[path] = status.st_size, max(status.st_ctime_ns, status.st_mtime_ns)
        return stamps


class _Interrupted(BaseException):
    """Stops a running case or the page. It is no `Exception`, which would count as the case's failure."""


class Watch(Batch):
    """A batch that takes its cases as they arrive.

    The output folder is locked only while something is written, so that a review can be kept with the run meanwhile.
    """

    def __init__(
        self, model: Model, inbox: Inbox, output: Path, outputs: Collection[str] | None = None, **flags: Any
    ) -> None:
        super().__init__(model, [], output, outputs, watched=inbox.root, **flags)
        self.inbox = inbox
        self.stop = threading.Event()
        self._retries = bool(flags.get("retry"))
        #: By name, the record of each case in the output folder, without its large fields.
        self._records: dict[str, CaseRecord] = {}
        #: The cases that are yet to run, each with the time of its last change.
        self._waiting: dict[Case, float] = {}
        #: By name, the time of the change that was last dealt with.
        self._handled: dict[str, float] = {}
        #: For the scans that are in the folder, the change at which each was last hashed, and its hash.
        self._hashes: dict[tuple[Path, ...], tuple[float, str | None]] = {}
        self._without_room: dict[Path, LeftOut] = {}
        #: Since when the table and the page are out of date, if they are.
        self._stale_since: float | None = None
        self._next_look = 0.0
        #: When the folder was first seen to have changed, if its cases have not been queued since.
        self._changed_since: float | None = None

    def run(self) -> None:
        """Run until SIGINT or SIGTERM, which end the running case at its next sample, or until ``stop`` is set."""
        with handling((signal.SIGINT, signal.SIGTERM), lambda _: self.stop.set()), self.running():
            with self.writer.holding_the_folder():
                for record in self.folder.records():
                    self._remember(record)
            for case in self._arrivals():
                with suppress(_Interrupted):
                    self.run_case(case)
                release_freed_memory(above=0)
            self._write_summaries()

    def _arrivals(self) -> Iterator[Case]:
        """Yield each case that is complete and has room in the folder. In the pauses, write the table and the page."""
        while not self.stop.is_set():
            self._look()
            if self._changed_since is not None:
                self._changed_since = None
                self._queue_changed_cases()
            is_overdue = self._stale_since is not None and time.monotonic() > self._stale_since + _STALEST_SECONDS
            self.writer.page_size = max(len(self._records), len(self.inbox.cases))
            case = self._next_settled()
            if case and not is_overdue:
                if self._admit(case):
                    yield case
                    self._next_look = 0
            elif self._stale_since is not None:
                with suppress(_Interrupted):
                    self._write_summaries()
            else:
                time.sleep(_LOOK_EVERY_SECONDS / 2)

    def _look(self) -> None:
        """Look at the inbox if that is due.

        A large folder is looked at less often, so that looking takes at most a fifth of the time.
        """
        if (start := time.monotonic()) >= self._next_look:
            if self.inbox.look():
                self._changed_since = self._changed_since or start
            self._next_look = start + max(_LOOK_EVERY_SECONDS, 5 * (time.monotonic() - start))

    def _next_settled(self) -> Case | None:
        """Return the case that has waited longest, if it has been unchanged for long enough."""
        case = min(self._waiting, key=self._waiting.__getitem__, default=None)
        return case if case and time.monotonic() >= self._waiting[case] + self.inbox.settle else None

    def _queue_changed_cases(self) -> None:
        """Queue the cases that have changed since they were dealt with, and withdraw their results at once."""
        present = {case.files for case in self.inbox.cases}
        self._hashes = {files: hashed for files, hashed in self._hashes.items() if files in present}
        named = under_known_names(list(self.inbox.cases), self._records, keeps_others=True, hash_of=self._hash_of)
        self._waiting = {}
        for case, changed in zip(named, self.inbox.cases.values(), strict=True):
            if changed <= self._handled.get(case.name, -1):
                continue
            if self._result_stands(case):
                self._handled[case.name] = changed
            else:
                self._waiting[case] = changed
                self._withdraw(case.name, case)
        left_out = {entry.source for entry in self.inbox.left_out}
        for name in self._records.keys() - {case.name for case in named}:
            if self._records[name].status == "failed" and self._records[name].source in left_out:  # a half-copied mask
                self._withdraw(name)
        self._update_left_out()

    def _update_left_out(self) -> None:
        if (left_out := [*self.inbox.left_out, *self._without_room.values()]) != self.left_out:
            self.left_out = left_out
            self._mark_stale()

    def _hash_of(self, case: Case) -> str | None:
        """Hash a scan once for each of its changes, because every new arrival has all the cases named anew."""
        changed = self.inbox.cases[case]
        if self._hashes.get(case.files, (None, None))[0] != changed:
            self._hashes[case.files] = changed, hash_input(case)
        return self._hashes[case.files][1]

    def _result_stands(self, case: Case) -> bool:
        """Tell whether a case's result is still valid. It also is while its scan is being deleted file by file."""
        record = self._records.get(case.name)
        if record is None or record.status == "failed":
            return False
        recorded_files = case_of(record).all_files
        is_partial = case.problem or set(case.all_files) < set(recorded_files)
        if is_partial and not all(path.exists() for path in recorded_files):
            return True
        try:
            return is_complete(self.folder, case, record, self.model.hash_prompts(case), self.writer.run.maps)
        except UncertaintyError:  # it has just gone
            return True

    def _withdraw(self, name: str, successor: Case | None = None) -> None:
        """Take back a case's result, if it has one. ``successor`` is the scan that will replace it."""
        if record := self._records.pop(name, None):
            with self.writer.holding_the_folder():
                self.folder.save_run(self.writer.run.remembering([record]))
                self._make_room(name, self.model.mask_origin(ScanSource.of_case(successor)) if successor else None)
            self._mark_stale()

    def _make_room(self, name: str, origin: str | None) -> None:
        if withdrawal := make_room(self.folder, name, origin):
            self.writer.note_withdrawal(withdrawal)

    def _admit(self, case: Case) -> bool:
        """Make room for a case and return True, or record why it cannot be run."""
        self._handled[case.name] = self._waiting.pop(case)
        segmenter, source = self.model.segmenter, ScanSource.of_case(case)
        with self.writer.holding_the_folder():
            try:
                refuse_users_files(self.folder, self.writer.run, [case])
            except UncertaintyError as error:
                self._without_room[case.files[0]] = LeftOut.of(case.files[0], f"scans with no room, as {error}")
            else:
                self._without_room.pop(case.files[0], None)
            self._update_left_out()
            if case.files[0] in self._without_room:
                return False
            try:
                segmenter.check_batch([case])
                if self.model.axis_order is None:
                    orders = {record.orientation: name for name, record in self._records.items() if record.orientation}
                    segmenter.check_axis_orders([case], orders)
            except UncertaintyError as error:
                self.add(self.model.failure(source, str(error)))
                return False
            origin = self.model.mask_origin(source)
            if crash_count(self.folder, case.name, origin) >= MOST_ATTEMPTS and not self._retries:
                self.add(self.record_of_a_crash(case))
                return False
            self._make_room(case.name, origin)
            return True

    def sample_done(self, done: int, total: int) -> None:
        if self.stop.is_set():
            raise _Interrupted

    def add(self, record: CaseRecord, result: Result | None = None) -> None:
        super().add(record, result)
        self._remember(record)

    def _remember(self, record: CaseRecord) -> None:
        """Keep a case's record without its large fields, and mark the table and the page as out of date."""
        emptied: dict[str, Any] = {"classes": {}, "regions": [], "findings": [], "provenance": self.model.provenance}
        self._records[record.case] = record.model_copy(update=emptied)
        self._mark_stale()

    def _mark_stale(self) -> None:
        self._stale_since = self._stale_since or time.monotonic()

    def _may_write_page(self) -> None:
        """Postpone the page if a new scan is waiting, or may be."""
        if not self.stop.is_set() and time.monotonic() < (self._stale_since or 0) + _STALEST_SECONDS:
            self._look()
            if self._next_settled() or time.monotonic() >= (self._changed_since or math.inf) + self.inbox.settle:
                raise _Interrupted

    def _write_summaries(self) -> None:
        """Write ``run.json``, the table and the page, if they are out of date."""
        if self._stale_since is None:
            return
        with self.writer.holding_the_folder():
            self.writer.run = self.writer.run.model_copy(update={"left_out": self.left_out})
            if self._records:
                self.writer.summarise(self._may_write_page)
                self.progress.tell_left_out(self.left_out)
            else:
                self.folder.remove_summaries()
                self.folder.save_run(self.writer.run, cases={})
        self._stale_since = None
