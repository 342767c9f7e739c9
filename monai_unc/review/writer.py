"""The one way into a run folder, for a batch, a watcher, the handlers and `Result.save` alike."""

import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path

from monai_unc.errors import UncertaintyError
from monai_unc.io.naming import with_digest
from monai_unc.quality.case_data import CaseData
from monai_unc.records.names import CALIBRATED_MAP
from monai_unc.records.results import CaseRecord, RunRecord
from monai_unc.review.corrections import update_corrections
from monai_unc.review.export.cases import choose_exports, export_case
from monai_unc.review.migration import migrate_review
from monai_unc.review.page.page import write_report
from monai_unc.review.page.pictures import NoPictures, drawing, save_pictures
from monai_unc.runs.folder import RunFolder
from monai_unc.runs.judging import check_room_for, keep_copy
from monai_unc.runs.resume import admit, mask_in_the_way, still_the_run
from monai_unc.runs.withdrawal import EXPORT_WITHDRAWN, Withdrawal

#: What a run can write: each case's files, ``scores.csv`` and ``report.html``.
OUTPUTS = ("cases", "table", "page")
#: How long to wait for another process that is writing to the folder.
PATIENCE_SECONDS = 3600


class RunWriter:
    """Adds cases to a run folder. The caller holds the folder's lock, unless it has called `share_folder`.

    Args:
        outputs: those of `OUTPUTS` to write.
        say: is called with each sentence that the user should read.

    Attributes:
        run: the folder's ``run.json``. It is set once the folder is claimed.
        page_size: about how many cases the page will hold. The more there are, the fewer slices are worth drawing.
    """

    run: RunRecord

    def __init__(
        self, output: Path, outputs: Collection[str] = OUTPUTS, say: Callable[[str], None] = lambda _: None
    ) -> None:
        self.folder = RunFolder(output)
        self.outputs, self._say = outputs, say
        self.page_size = 1
        self._start = time.perf_counter()
        self._is_shared = False
        self._exported: set[str] = set()
        #: The cases whose DICOM export was withdrawn, which their new records must say.
        self._withdrawn_exports: set[str] = set()

    def share_folder(self) -> None:
        """Let other commands, such as ``report``, use the folder between the writes of a watcher, which never ends."""
        self.folder.save_run(self.folder.run_record(), seconds=0)
        self._is_shared = True

    @contextmanager
    def holding_the_folder(self) -> Iterator[None]:
        """Lock a shared folder, and take up what another command, such as ``report --export``, has changed."""
        if not self._is_shared:
            yield
            return
        with self.folder.locked(PATIENCE_SECONDS):
            self.run = still_the_run(self.folder, self.run) or self.run
            yield

    def refusal(self, result: CaseData) -> str | None:
        """Return why this result cannot be added, if someone's correction of another mask stands in its place."""
        return mask_in_the_way(self.folder, result.record, result.volumes["seg"])

    def add(self, record: CaseRecord, result: CaseData | None = None) -> CaseRecord:
        """Write one case with its pictures and exports, and return its record. A failed case has no result."""
        if record.case in self._withdrawn_exports:
            changes = {"notes": [*record.notes, EXPORT_WITHDRAWN], "reasons": [*record.reasons, EXPORT_WITHDRAWN]}
            record = record.model_copy(update=changes)
        if "cases" not in self.outputs:
            return record
        if result is None:
            self.folder.save(self.folder.record_file(record.case), record)
        else:
            self.folder.add(record, result.volumes, result.geometry, result.saved, result.features)
        if result and "page" in self.outputs:
            scan = result.scan or result.case
            with suppress(NoPictures), drawing():  # the page tries again, and says what is missing
                save_pictures(self.folder, record, scan, result.geometry, result.volumes, cases=self.page_size)
        if self.run.exports:
            self._export(record)
        return record

    def add_by_itself(
        self, result: CaseData, export: str | Sequence[str] | None, *, may_rename: bool = False
    ) -> CaseRecord:
        """Lock the folder and add one result, without reading the other cases. Several processes may do so at once.

        Args:
            may_rename: if the scan of another file has the case's name, add a hash to it instead of refusing.
        """
        with self.folder.locked(PATIENCE_SECONDS):
            stored = self.folder.stored_record(result.case.name)
            if may_rename and stored and stored.source != result.record.source:
                case = with_digest(result.case, ())
                result = replace(result, case=case, record=result.record.model_copy(update={"case": case.name}))
            migrate_review(self.folder, [result.case.name])
            if result.policy:
                check_room_for(result.policy, self.folder)
            if refusal := self.refusal(result):
                raise UncertaintyError(refusal)
            self.run, withdrawal = admit(self.folder, run_of(result, export), result.case, result.record)
            if withdrawal:
                self.note_withdrawal(withdrawal)
            if result.policy:
                keep_copy(result.policy, self.folder)
            return self.add(result.record, result)

    def note_withdrawal(self, withdrawal: Withdrawal, *, announce: bool = True) -> None:
        """Remember that a case's earlier result was set aside, so that its next record can say so."""
        if withdrawal.was_exported:
            self._withdrawn_exports.add(withdrawal.case)
        if announce:
            self._say(str(withdrawal))

    def export_earlier_cases(self) -> None:
        """Bring the exports of a resumed run's cases up to date. They may lack one, or have another policy's."""
        if self.run.exports:
            for record in self.folder.records():
                if record.case not in self._exported:
                    self._export(record)

    def _export(self, record: CaseRecord) -> None:
        self._exported.add(record.case)
        if notes := export_case(self.folder, record, self.run.exports).export_notes:
            self._say(f"{record.case}: {' '.join(notes.values())}")

    def summarise(self, may_go_on: Callable[[], None] = lambda: None) -> dict[str, str]:
        """Write ``run.json``, the table and the page for all cases so far, and return each case's status.

        Args:
            may_go_on: is called between the steps of writing the page, and may raise to postpone that.
        """
        records = list(self.folder.records())
        update_corrections(self.folder, records)
        statuses: dict[str, str] = {record.case: record.status for record in records}
        earlier = {record.case: masks for record in records if (masks := self.run.masks_before(record))}
        ended = {"seconds": round(time.perf_counter() - self._start, 2), "cases": statuses, "earlier_masks": earlier}
        self.folder.save_run(self.run, **ended)
        if "table" in self.outputs:
            self.folder.write_table()
        if "page" in self.outputs:
            write_report(self.folder, may_go_on)
        return statuses


def run_of(result: CaseData, export: str | Sequence[str] | None) -> RunRecord:
    """Return the record of a run that begins with this result."""
    return RunRecord(
        **dict(result.record.provenance),
        maps=[name for name in result.volumes if name not in ("seg", CALIBRATED_MAP)],
        model_source=result.model_source,
        policy_sha256=result.record.policy_sha256,
        exports=choose_exports(export),
        time=datetime.now(UTC),
    )
