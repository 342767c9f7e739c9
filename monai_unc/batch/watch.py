"""``run --watch``: a batch without an end, which takes each scan of a folder once it is complete."""

import math
import signal
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from monai_unc.batch.busy import sparing_a_busy_machine
from monai_unc.batch.loop import Batch, Observer
from monai_unc.cases.inbox import Inbox
from monai_unc.cases.truth import case_of
from monai_unc.core.inputs import ScanSource
from monai_unc.core.model import Model
from monai_unc.core.result import Result
from monai_unc.errors import UncertaintyError
from monai_unc.runs.folder import hash_input
from monai_unc.runs.known_names import under_known_names
from monai_unc.runs.layout import REPORT_FILE, RUN_FILE, TABLE_FILE
from monai_unc.runs.names import Case
from monai_unc.runs.records import CaseRecord, LeftOut, mask_origin
from monai_unc.runs.resume import MOST_ATTEMPTS, deaths, is_complete, refuse_users_files, still_the_run
from monai_unc.runs.signals import handling
from monai_unc.runs.withdrawal import make_room
from monai_unc.sampling.allocator import keep_freed_memory, release_freed_memory

_LOOK_EVERY_SECONDS = 0.2
#: While scans keep coming, the table and the page wait for a pause, but no longer than this.
_STALEST_SECONDS = 60
#: How long to wait for another command, such as ``report``, that has the folder.
_PATIENCE_SECONDS = 3600


class _Interrupted(BaseException):
    """Not an `Exception`, which would count as the case's failure."""


class Watch(Batch):
    """It holds the output folder only while it writes, so that a review can be kept with the run meanwhile."""

    def __init__(self, model: Model, inbox: Inbox, output: Path, observers: Sequence[Observer], **flags: Any) -> None:
        self.inbox, self.watched, self.stop = inbox, inbox.root, threading.Event()
        super().__init__(model, [], output, observers, **flags)
        self._retries = bool(flags.get("retry"))
        #: The records without their bulk; the cases that wait; and for each name the change that was last dealt with.
        self._known: dict[str, CaseRecord] = {}
        self._waiting: dict[Case, float] = {}
        self._dealt_with: dict[str, float] = {}
        #: For the scans that are in the folder, the change at which each was last hashed, and its hash.
        self._hashes: dict[tuple[Path, ...], tuple[float, str | None]] = {}
        self._without_room: list[LeftOut] = []
        self._stale_since: float | None = None
        self._next_look = 0.0
        #: When the folder was first seen to have changed, if its cases have not been sorted out since.
        self._news_since: float | None = None

    @property
    def size(self) -> int:
        return max(len(self._known), len(self.inbox.cases))

    def run(self) -> None:
        """Until SIGINT or SIGTERM, which end the running case at its next sample, or until ``stop`` is set."""
        self._start = time.perf_counter()
        keep_freed_memory()
        with handling((signal.SIGINT, signal.SIGTERM), lambda _: self.stop.set()), sparing_a_busy_machine():
            with ExitStack() as held:
                self.plan, self._exports = self._claim_folder(held)
                self._announce_start()
                # A watched folder has no end to wait for, so `report` may open it from now on.
                self.folder.save(
                    self.folder.path / RUN_FILE, self.folder.run_record().model_copy(update={"seconds": 0})
                )
                self._export_the_rest()
                for record in self.folder.records():
                    self._remember(record)
            finished = False
            try:
                while not self.stop.is_set():
                    with suppress(_Interrupted):
                        self._step()
                self._write_summaries()
                finished = True
            finally:
                for observer in self.observers:
                    observer.batch_ended(self, finished=finished)

    @contextmanager
    def _holding_the_folder(self) -> Iterator[None]:
        """Lock the folder, and take up what another command, such as ``report --export``, has changed meanwhile."""
        with self.folder.locked(_PATIENCE_SECONDS):
            self._record = still_the_run(self.folder, self._record) or self._record
            self._exports = self._record.exports
            yield

    def _step(self) -> None:
        self._look()
        if self._news_since is not None:
            self._news_since = None
            self._sort_out()
        is_overdue = self._stale_since is not None and time.monotonic() > self._stale_since + _STALEST_SECONDS
        if (case := self._ready()) and not is_overdue:
            self._take(case)
        elif self._stale_since is not None:
            self._write_summaries()
        else:
            time.sleep(_LOOK_EVERY_SECONDS / 2)

    def _look(self) -> None:
        """A large folder is looked at less often, so that looking takes at most a fifth of the time."""
        if (start := time.monotonic()) >= self._next_look:
            if self.inbox.look():
                self._news_since = self._news_since or start
            self._next_look = start + max(_LOOK_EVERY_SECONDS, 5 * (time.monotonic() - start))

    def _ready(self) -> Case | None:
        case = min(self._waiting, key=self._waiting.__getitem__, default=None)
        return case if case and time.monotonic() >= self._waiting[case] + self.inbox.settle else None

    def _sort_out(self) -> None:
        """Find the cases that have changed since they were dealt with, and take back their results at once."""
        present = {case.files for case in self.inbox.cases}
        self._hashes = {files: known for files, known in self._hashes.items() if files in present}
        named = under_known_names(list(self.inbox.cases), self._known, keeps_others=True, hash_of=self._hash_of)
        self._waiting = {}
        for case, changed in zip(named, self.inbox.cases.values(), strict=True):
            if changed <= self._dealt_with.get(case.name, -1):
                continue
            if self._still_holds(case):
                self._dealt_with[case.name] = changed
            else:
                self._waiting[case] = changed
                self._withdraw(case.name, case)
        left_out = {each.source for each in self.inbox.left_out}
        for name in self._known.keys() - {case.name for case in named}:
            if self._known[name].status == "failed" and self._known[name].source in left_out:  # it was half a mask
                self._withdraw(name)
        if (now := [*self.inbox.left_out, *self._without_room]) != self.left_out:
            self.left_out = now
            self._mark_stale()

    def _hash_of(self, case: Case) -> str | None:
        """Hash a scan once for each of its changes, because every new arrival has all the cases named anew."""
        changed = self.inbox.cases[case]
        if self._hashes.get(case.files, (None, None))[0] != changed:
            self._hashes[case.files] = changed, hash_input(case)
        return self._hashes[case.files][1]

    def _origin_of(self, case: Case) -> str:
        return mask_origin(hash_input(case), self.model.segmenter.hash_prompts(case), self.model.provenance)

    def _still_holds(self, case: Case) -> bool:
        """A result also stands while its scan is being deleted file by file."""
        record = self._known.get(case.name)
        if record is None or record.status == "failed":
            return False
        before = case_of(record).all_files
        if (case.problem or set(case.all_files) < set(before)) and not all(path.exists() for path in before):
            return True
        try:
            return is_complete(self.folder, case, record, self.model.segmenter.hash_prompts(case), self._record.maps)
        except UncertaintyError:  # it has just gone
            return True

    def _withdraw(self, name: str, successor: Case | None = None) -> None:
        if self._known.pop(name, None):
            with self._holding_the_folder():
                self._make_room(name, self._origin_of(successor) if successor else None)
            self._mark_stale()

    def _make_room(self, name: str, origin: str | None) -> None:
        if withdrawal := make_room(self.folder, name, origin):
            self._announce(withdrawal)

    def _take(self, case: Case) -> None:
        self._dealt_with[case.name] = self._waiting.pop(case)
        segmenter, source = self.model.segmenter, ScanSource.of_case(case)
        with self._holding_the_folder():
            try:
                refuse_users_files(self.folder, self._record, [case])
            except UncertaintyError as error:
                self._without_room.append(LeftOut.of(case.files[0], f"scans with no room, as {error}"))
                self.left_out = [*self.inbox.left_out, *self._without_room]
                return self._mark_stale()
            try:
                segmenter.check_batch([case])
                if self.model.axis_order is None:
                    orders = {each.orientation: name for name, each in self._known.items() if each.orientation}
                    segmenter.check_axis_orders([case], orders)
            except UncertaintyError as error:
                return self._report(self.model.failure(source, str(error)))
            origin = mask_origin(source.sha256, segmenter.hash_prompts(case), self.model.provenance)
            if deaths(self.folder, case.name, origin) >= MOST_ATTEMPTS and not self._retries:
                return self._report(self._killed(case))
            self._make_room(case.name, origin)
        self.run_case(case)
        release_freed_memory()
        self._next_look = 0

    def _count_sample(self, done: int, total: int) -> None:
        if self.stop.is_set():
            raise _Interrupted
        super()._count_sample(done, total)

    def _report(self, record: CaseRecord, result: Result | None = None) -> None:
        super()._report(record, result)
        self._remember(record)

    def _remember(self, record: CaseRecord) -> None:
        bulk: dict[str, Any] = {"classes": {}, "regions": [], "findings": [], "provenance": self.model.provenance}
        self._known[record.case] = record.model_copy(update=bulk)
        self._mark_stale()

    def _mark_stale(self) -> None:
        self._stale_since = self._stale_since or time.monotonic()

    def may_go_on(self) -> None:
        """A scan that is ready, or may be, comes before the page."""
        if not self.stop.is_set() and time.monotonic() < (self._stale_since or 0) + _STALEST_SECONDS:
            self._look()
            if self._ready() or time.monotonic() >= (self._news_since or math.inf) + self.inbox.settle:
                raise _Interrupted

    def _write_summaries(self) -> None:
        if self._stale_since is None:
            return
        with self._holding_the_folder():
            self._record = self._record.model_copy(update={"left_out": self.left_out})
            if self._known:
                self._summarise()
            else:
                self.folder.remove(TABLE_FILE, REPORT_FILE)
                self.folder.save(self.folder.path / RUN_FILE, self._record.model_copy(update={"cases": {}}))
        self._stale_since = None
