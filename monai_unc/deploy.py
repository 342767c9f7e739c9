"""An operator for the MONAI Deploy App SDK. It needs the ``deploy`` extra.

It takes the series that the SDK has selected to a run folder with DICOM objects, and a verdict for each study.
"""

import json
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from monai_unc.apps.batch.loop import Batch
from monai_unc.errors import CasesFailed, UncertaintyError
from monai_unc.files import require
from monai_unc.io.case import Case
from monai_unc.io.dicom.header import DAMAGED, read_header
from monai_unc.io.lists import Cases
from monai_unc.io.naming import name_cases
from monai_unc.io.series import files_around, named_case
from monai_unc.model import Model
from monai_unc.records.results import LeftOut, describe_left_out
from monai_unc.review.writer import OUTPUTS

require("holoscan", "deploy", "The Deploy operator")

from monai.deploy.core import ConditionType, Fragment, Operator, OperatorSpec  # noqa: E402


class UncertaintyOperator(Operator):
    """An operator that segments the ``study_selected_series_list`` from a ``DICOMSeriesSelectorOperator``.

    A study's selected series are the model's channels, in the order of the selection rules. For a model of one
    channel, each is a case. The output ``cases`` is a list with each case's JSON as a dictionary. A case that fails is
    in it too, with ``review`` true. Localisers and series that are no CT or MR images are left out.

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
        left_out: list[LeftOut] = []
        studies = op_input.receive("study_selected_series_list")
        cases = Cases(name_cases([case for study in studies for case in self._cases(study, left_out)]), left_out)
        if left_out and not cases:
            raise UncertaintyError(
                f"There is no scan to segment; left out were {'; '.join(describe_left_out(left_out))}."
            )
        if not cases:
            raise UncertaintyError("The selection rules match no series, so there is nothing to segment.")
        batch = Batch(self._model, cases, self._output, OUTPUTS, resume=True, export=self._export)
        with suppress(CasesFailed):
            batch.run()
        records = [json.loads(batch.folder.record_file(case.name).read_bytes()) for case in batch.plan.cases]
        op_output.emit(records, "cases")

    def _cases(self, study: Any, left_out: list[LeftOut]) -> list[Case]:
        """Return a study's cases. Its series that are no scans are added to ``left_out``.

        The SDK drops images of a series that share a position, so each series is read again from its folders.
        """
        channels = []
        for selected in study.selected_series:
            instances = selected.series.get_sop_instances()
            files = [Path(instance.get_native_sop_instance().filename).absolute() for instance in instances]
            if images := [path for path in files if read_header(path).left_out in ("", DAMAGED)]:
                channels.append(files_around(sorted(images, key=lambda path: (read_header(path).left_out, path))))
            else:
                left_out += [LeftOut.of(path, read_header(path).left_out) for path in files]
        if channels and (self._model.segmenter.needs.channels or 1) > 1:
            return [_case_or_failure(channels)]
        return [_case_or_failure([files]) for files in channels]


def _case_or_failure(channels: list[list[Path]]) -> Case:
    """Make one case from its channels' files. If they cannot be listed, only this case fails and the others run."""
    try:
        return named_case(channels)
    except UncertaintyError as error:
        return Case(channels[0][0].parent.name, tuple(files[0] for files in channels), problem=str(error))
