"""The handlers that write a run's files."""

from typing import Any

from monai_unc.engine.evaluator import RunEvents, UncertaintyEvaluator
from monai_unc.io.saved import write_saved
from monai_unc.io.write import write_volume
from monai_unc.report.case import save_pictures
from monai_unc.report.page import write_report


class CaseSaver:
    """Writes each case's maps, mask and statistics, and last its JSON."""

    def attach(self, engine: UncertaintyEvaluator) -> None:
        engine.add_event_handler(RunEvents.CASE_COMPLETED, self)

    def __call__(self, engine: UncertaintyEvaluator) -> None:
        result, folder = engine.result, engine.folder
        case = result.record.case
        try:
            if arrays := result.arrays:
                for kind, voxels in arrays.volumes.items():
                    write_volume(folder.volume_file(case, kind), voxels, arrays.geometry)
                write_saved(folder.saved_file(case), arrays.box, arrays.cropped, arrays.features)
            result.record.save(folder.record_file(case))
        except BaseException:
            folder.clear(case)
            raise


class ScoreTableSaver:
    """Writes ``scores.csv`` from the case files, so that it covers every rank and every resumed run."""

    def attach(self, engine: UncertaintyEvaluator) -> None:
        engine.add_event_handler(RunEvents.BATCH_COMPLETED, self)

    def __call__(self, engine: UncertaintyEvaluator) -> None:
        engine.folder.write_table()


class ReportSaver:
    """Draws each case's pictures on the rank that ran it, and writes ``report.html`` when the batch ends."""

    def attach(self, engine: UncertaintyEvaluator) -> None:
        engine.add_event_handler(RunEvents.CASE_COMPLETED, self._draw)
        engine.add_event_handler(RunEvents.BATCH_COMPLETED, self._write)

    def _draw(self, engine: UncertaintyEvaluator) -> None:
        if arrays := engine.result.arrays:
            mask, uncertainty = arrays.volumes["seg"], arrays.volumes["uncertainty"]
            case: Any = engine.state.batch
            save_pictures(engine.folder, engine.result.record, case, arrays.geometry, mask, uncertainty)

    def _write(self, engine: UncertaintyEvaluator) -> None:
        write_report(engine.folder)
