"""The observers that write a run's files. Each is also a handler for `UncertaintyEvaluator`."""

from monai_unc.batch.loop import Batch, Observer
from monai_unc.core.result import Result
from monai_unc.report.page import write_report
from monai_unc.runs.records import CaseRecord


class CaseSaver(Observer):
    """Writes each case's maps, mask and statistics, and last its JSON."""

    def case_done(self, batch: Batch, record: CaseRecord, result: Result | None) -> None:
        if result:
            result.write_files(batch.folder)
        else:
            batch.folder.save(batch.folder.record_file(record.case), record)


class ScoreTableSaver(Observer):
    """Writes ``scores.csv`` from the case files, so that it covers every rank and every resumed run."""

    def results_ready(self, batch: Batch) -> None:
        batch.folder.write_table()


class ReportSaver(Observer):
    """Draws each case's pictures on the rank that ran it, and writes ``report.html`` when the batch ends."""

    def case_done(self, batch: Batch, record: CaseRecord, result: Result | None) -> None:
        if result:
            result.draw_pictures(batch.folder, batch.size)

    def results_ready(self, batch: Batch) -> None:
        write_report(batch.folder, batch.may_go_on)
