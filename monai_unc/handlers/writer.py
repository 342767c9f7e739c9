"""The one way into a run folder, for a batch, a watcher and `Result.save` alike.

A `RunWriter` hands each finished case to its observers, and then exports it. The three savers are the observers that
write the files. They are also the handlers of our bundles, so a copy of a bundle can leave any of them out.
"""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from monai_unc.errors import UncertaintyError
from monai_unc.records.names import CALIBRATED_MAP, RUN_FILE
from monai_unc.records.results import CaseRecord, RunRecord
from monai_unc.result import Result
from monai_unc.review.corrections import update_corrections
from monai_unc.review.export.cases import choose_exports, export_case
from monai_unc.review.migration import migrate_review
from monai_unc.review.page.page import write_report
from monai_unc.review.page.pictures import NoPictures, drawing, save_pictures
from monai_unc.runs.folder import RunFolder
from monai_unc.runs.judging import check_room_for, keep_copy
from monai_unc.runs.resume import admit, mask_in_the_way, still_the_run
from monai_unc.runs.withdrawal import EXPORT_WITHDRAWN, Withdrawal

if TYPE_CHECKING:
    from monai_unc.apps.batch.loop import Batch

#: How long `Result.save` and a watcher wait for another command that is writing to the folder.
_SAVE_PATIENCE_SECONDS = 120
_WATCH_PATIENCE_SECONDS = 3600


class Observer:
    """A listener to the events of a run. Writing the results and showing progress are both done by observers."""

    def attach(self, engine: Any) -> None:
        """Join a MONAI workflow as one of its handlers."""
        engine.observers.append(self)

    def batch_started(self, batch: "Batch") -> None:
        """Called once the folder is claimed. ``batch.todo`` holds this rank's cases."""

    def sample_done(self, done: int, total: int) -> None:
        """Called after each sample of the running case."""

    def case_done(self, writer: "RunWriter", record: CaseRecord, result: Result | None) -> None:
        """Called with each finished case. A failed case has no result."""

    def export_failed(self, record: CaseRecord) -> None:
        """Called when a case's ``export_notes`` say that an export was not made or is outdated."""

    def result_withdrawn(self, withdrawal: Withdrawal) -> None:
        """Called on the first rank when an earlier result was set aside, because its scan or boxes have changed."""

    def results_ready(self, writer: "RunWriter") -> None:
        """Called on the first rank whenever every case has a record. This may happen more than once."""

    def page_progress(self) -> None:
        """Called between the steps of writing the page. An observer may raise here to postpone the page."""

    def batch_ended(self, *, finished: bool) -> None:
        """Called last, also if the batch was cut short."""


class RunWriter:
    """Adds cases to a run folder. The caller holds the folder's lock, unless it has called `share_folder`.

    Attributes:
        run: the folder's ``run.json``. It is set once the folder is claimed.
        page_size: about how many cases the page will hold. The more there are, the fewer slices are worth drawing.
    """

    run: RunRecord

    def __init__(self, output: Path, observers: Sequence[Observer]) -> None:
        self.folder = RunFolder(output)
        self.observers = observers
        self.page_size = 1
        self._start = time.perf_counter()
        self._is_shared = False
        self._exported: set[str] = set()
        #: The cases whose DICOM export was withdrawn, which their new records must say.
        self._withdrawn_exports: set[str] = set()

    def share_folder(self) -> None:
        """Let other commands, such as ``report``, use the folder between our writes, because a watcher never ends."""
        self.folder.save(self.folder.path / RUN_FILE, self.folder.run_record().model_copy(update={"seconds": 0}))
        self._is_shared = True

    @contextmanager
    def holding_the_folder(self) -> Iterator[None]:
        """Lock a shared folder, and take up what another command, such as ``report --export``, has changed."""
        if not self._is_shared:
            yield
            return
        with self.folder.locked(_WATCH_PATIENCE_SECONDS):
            self.run = still_the_run(self.folder, self.run) or self.run
            yield

    def refusal(self, result: Result) -> str | None:
        """Return why this result cannot be added, if someone's correction of another mask stands in its place."""
        return mask_in_the_way(self.folder, result.record, result.volumes["seg"])

    def add(self, record: CaseRecord, result: Result | None = None) -> None:
        """Write and export one case. A failed case has no result."""
        if record.case in self._withdrawn_exports:
            changes = {"notes": [*record.notes, EXPORT_WITHDRAWN], "reasons": [*record.reasons, EXPORT_WITHDRAWN]}
            record = record.model_copy(update=changes)
            result = replace(result, record=record) if result else None
        for observer in self.observers:
            observer.case_done(self, record, result)
        if self.run.exports and self.folder.record_file(record.case).is_file():
            self._export(record)

    def note_withdrawal(self, withdrawal: Withdrawal, *, announce: bool = True) -> None:
        """Remember that a case's earlier result was set aside, so that its next record can say so."""
        if withdrawal.was_exported:
            self._withdrawn_exports.add(withdrawal.case)
        if announce:
            for observer in self.observers:
                observer.result_withdrawn(withdrawal)

    def export_earlier_cases(self) -> None:
        """Bring the exports of a resumed run's cases up to date. They may lack one, or have another policy's."""
        if self.run.exports:
            for record in self.folder.records():
                if record.case not in self._exported:
                    self._export(record)

    def _export(self, record: CaseRecord) -> None:
        self._exported.add(record.case)
        record = export_case(self.folder, record, self.run.exports)
        if record.export_notes:
            for observer in self.observers:
                observer.export_failed(record)

    def summarise(self) -> dict[str, str]:
        """Write ``run.json``, the table and the page for all cases so far, and return each case's status."""
        records = list(self.folder.records())
        update_corrections(self.folder, records)
        statuses: dict[str, str] = {record.case: record.status for record in records}
        earlier = {record.case: masks for record in records if (masks := self.run.masks_before(record))}
        ended = {"seconds": round(time.perf_counter() - self._start, 2), "cases": statuses, "earlier_masks": earlier}
        self.folder.save(self.folder.path / RUN_FILE, self.run.model_copy(update=ended))
        for observer in self.observers:
            observer.results_ready(self)
        return statuses

    def page_progress(self) -> None:
        for observer in self.observers:
            observer.page_progress()


class CaseSaver(Observer):
    """Writes each case's maps, mask and statistics, and last its JSON."""

    def case_done(self, writer: RunWriter, record: CaseRecord, result: Result | None) -> None:
        if result:
            writer.folder.add(record, result.volumes, result.geometry, result.saved, result.features)
        else:
            writer.folder.save(writer.folder.record_file(record.case), record)


class ScoreTableSaver(Observer):
    """Writes ``scores.csv`` from the case files, so that it covers every rank and every resumed run."""

    def results_ready(self, writer: RunWriter) -> None:
        writer.folder.write_table()


class ReportSaver(Observer):
    """Draws each case's pictures on the rank that ran it, and writes ``report.html`` when the batch ends."""

    def case_done(self, writer: RunWriter, record: CaseRecord, result: Result | None) -> None:
        if result:
            scan = result.scan or result.case
            with suppress(NoPictures), drawing():  # the report tries again, and says what is missing
                save_pictures(writer.folder, record, scan, result.geometry, result.volumes, cases=writer.page_size)

    def results_ready(self, writer: RunWriter) -> None:
        write_report(writer.folder, writer.page_progress)


def save_result(result: Result, output: Path, export: str | Sequence[str] | None) -> None:
    """Add one result to a run folder without reading its other cases, and so without the table and the page."""
    writer, record = RunWriter(output, [CaseSaver(), ReportSaver()]), result.record
    run = RunRecord(
        **dict(record.provenance),
        maps=[name for name in result.volumes if name not in ("seg", CALIBRATED_MAP)],
        model_source=result.model_source,
        policy_sha256=record.policy_sha256,
        exports=choose_exports(export),
        time=record.time,
    )
    with writer.folder.locked(_SAVE_PATIENCE_SECONDS):
        migrate_review(writer.folder, [record.case])
        if result.policy:
            check_room_for(result.policy, writer.folder)
        if refusal := writer.refusal(result):
            raise UncertaintyError(refusal)
        writer.run, withdrawal = admit(writer.folder, run, result.case, record)
        if withdrawal:
            writer.note_withdrawal(withdrawal)
        if result.policy:
            keep_copy(result.policy, writer.folder)
        writer.add(record, result)
