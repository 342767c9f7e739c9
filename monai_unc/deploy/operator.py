"""From the series that the SDK has selected to a run folder with DICOM objects, and a verdict for each study."""

import json
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from monai.deploy.core import ConditionType, Fragment, Operator, OperatorSpec

from monai_unc.batch.loop import Batch
from monai_unc.batch.savers import CaseSaver, ReportSaver, ScoreTableSaver
from monai_unc.cases.series import named_case
from monai_unc.core.model import Model
from monai_unc.errors import CasesFailed, UncertaintyError
from monai_unc.runs.names import Case, name_cases


class UncertaintyOperator(Operator):
    """Takes ``study_selected_series_list`` from a ``DICOMSeriesSelectorOperator``.

    A study's selected series are the model's channels, in the order of the selection rules. For a model of one
    channel, each is a case. The output ``cases`` is a list with each case's JSON as a dictionary. A case that fails is
    in it too, with ``review`` true.

    Args:
        model: from `monai_unc.load`.
        output_folder: becomes a run folder, as that of ``monai-unc run --resume``.
    """

    def __init__(
        self,
        fragment: Fragment,
        *args: Any,
        model: Model,
        output_folder: str | os.PathLike[str],
        export: str | Sequence[str] = "dicom",
        **kwargs: Any,
    ) -> None:
        self._model, self._output, self._export = model, Path(output_folder), export
        super().__init__(fragment, *args, **kwargs)

    def setup(self, spec: OperatorSpec) -> None:
        spec.input("study_selected_series_list")
        spec.output("cases").condition(ConditionType.NONE)

    def compute(self, op_input: Any, op_output: Any, context: Any) -> None:
        cases = name_cases(
            [case for study in op_input.receive("study_selected_series_list") for case in self._cases(study)]
        )
        if not cases:
            raise UncertaintyError("The selection rules match no series, so there is nothing to segment.")
        observers = [CaseSaver(), ScoreTableSaver(), ReportSaver()]
        batch = Batch(self._model, cases, self._output, observers, resume=True, export=self._export)
        with suppress(CasesFailed):
            batch.run()
        op_output.emit(
            [json.loads(batch.folder.record_file(each.name).read_bytes()) for each in batch.plan.cases], "cases"
        )

    def _cases(self, study: Any) -> list[Case]:
        """The SDK drops images of a series that share a position, so each series is read again from its files."""
        firsts = [each.series.get_sop_instances()[0].get_native_sop_instance() for each in study.selected_series]
        files = [Path(each.filename).absolute() for each in firsts]
        several = (self._model.segmenter.needs.channels or 1) > 1
        return [named_case(channels) for channels in ([files] if several else [[each] for each in files]) if channels]
