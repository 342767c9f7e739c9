"""The observers that write a run's files. Each is also a handler for `UncertaintyEvaluator`."""

from contextlib import suppress

from monai_unc.batch.loop import Batch, Observer
from monai_unc.core.model import CaseResult
from monai_unc.report.case import NoPictures, drawing, save_pictures
from monai_unc.report.page import write_report
from monai_unc.runs.names import Case
from monai_unc.runs.saved import write_saved


class CaseSaver(Observer):
    """Writes each case's maps, mask and statistics, and last its JSON."""

    def case_done(self, batch: Batch, case: Case, result: CaseResult) -> None:
        folder, record = batch.folder, result.record
        try:
            if arrays := result.arrays:
                folder.save_volumes(case.name, arrays.volumes, arrays.geometry, record.mask_origin)
                with folder.writing(folder.saved_file(case.name)) as staged:
                    write_saved(staged, arrays.box, arrays.cropped, arrays.features)
            folder.save(folder.record_file(case.name), record)
        except BaseException:
            folder.clear(case.name)
            raise


class ScoreTableSaver(Observer):
    """Writes ``scores.csv`` from the case files, so that it covers every rank and every resumed run."""

    def results_ready(self, batch: Batch) -> None:
        batch.folder.write_table()


class ReportSaver(Observer):
    """Draws each case's pictures on the rank that ran it, and writes ``report.html`` when the batch ends."""

    def case_done(self, batch: Batch, case: Case, result: CaseResult) -> None:
        if arrays := result.arrays:
            mask, uncertainty = arrays.volumes["seg"], arrays.volumes["uncertainty"]
            with suppress(NoPictures), drawing():  # the report tries again, and says what is missing
                save_pictures(batch.folder, result.record, case, arrays.geometry, mask, uncertainty)

    def results_ready(self, batch: Batch) -> None:
        write_report(batch.folder)
