"""Noticing that a case's scan, given mask or boxes have changed since it was run, so that its mask is outdated.

An input that is gone has not changed: scans are often moved or deleted once they have been run.
"""

import os
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

from monai_unc.errors import UncertaintyError
from monai_unc.files import hash_json
from monai_unc.io.case import Case, hash_input
from monai_unc.io.dicom.header import read_header
from monai_unc.io.labels import Labels
from monai_unc.io.series import named_case
from monai_unc.models.medsam.boxes import ListedBoxes, MaskBoxes, open_boxes
from monai_unc.records.results import CaseRecord, RunRecord
from monai_unc.runs.masks import case_of


class RunInputs:
    """The files that a run's cases were made from, as they are now."""

    def __init__(self, run: RunRecord, records: Sequence[CaseRecord]) -> None:
        self._boxes_file = run.model_source.settings.get("boxes") if run.model_source else None
        self._results = {(record.source, record.input_sha256) for record in records}

    def why_outdated(self, record: CaseRecord) -> str:
        """Say in a sentence which of a case's inputs has changed. It is empty if none has."""
        advice = "changed since the case was run; run the batch again with --resume."
        if self._scan_has_changed(record):
            return f"The scan has {advice}"
        if record.prompts_sha256 and self._prompts_have_changed(record):
            return f"The given mask has {advice}" if record.given_mask else f"The boxes have {advice}"
        return ""

    def _scan_has_changed(self, record: CaseRecord) -> bool:
        """A scan has not changed if another took its place that is a case of its own, as under ``--watch``."""
        case = case_of(record)
        present = [path for path in case.all_files if os.path.exists(path)]  # noqa: PTH110 - never raises
        if not present:
            return False
        if case.series:
            header = read_header(present[0])
            if header.series and record.series_sha256 not in (header.series, header.study):
                return False
        return (record.source, hash_input(case)) not in self._results or _has_grown(case, record)

    @cached_property
    def _boxes(self) -> ListedBoxes | MaskBoxes | None:
        exists = isinstance(self._boxes_file, str) and os.path.exists(self._boxes_file)  # noqa: PTH110
        return open_boxes(Path(str(self._boxes_file))) if exists else None

    def _prompts_have_changed(self, record: CaseRecord) -> bool:
        """Hash the boxes and the given mask as `Model.hash_prompts` does, and compare."""
        case, mask = case_of(record), Path(record.given_mask or "")
        try:
            boxes = self._boxes.digest(case) if self._boxes else None
            if record.provenance.model.family == "medsam" and not (self._boxes and self._boxes.has(case)):
                return False
            if not record.given_mask:
                return boxes != record.prompts_sha256
            if not (mask.is_absolute() and os.path.exists(mask)):  # noqa: PTH110
                return False
            # The record does not say which folder was given, and that may hold the names of the segments.
            digests = (Labels(mask, folder=folder).digest(case) for folder in mask.parents)
            return all(hash_json([boxes, digest]) != record.prompts_sha256 for digest in digests)
        except UncertaintyError:
            return True


def _has_grown(case: Case, record: CaseRecord) -> bool:
    """Tell whether more slices of a DICOM series have arrived. Headers are read only if its folder has changed."""
    folders = {path.parent for path in case.all_files} if case.series else set()
    if not any(record.time is None or folder.stat().st_mtime >= record.time.timestamp() for folder in folders):
        return False
    try:
        return set(named_case(case.files).all_files) > set(case.all_files)
    except UncertaintyError:
        return False
