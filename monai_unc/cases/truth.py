"""A finished case's mask beside its reference labels."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from monai_unc.cases.labels import Labels
from monai_unc.errors import UncertaintyError
from monai_unc.measures.class_masks import ClassMasks
from monai_unc.runs.folder import RunFolder
from monai_unc.runs.names import Case, Series
from monai_unc.runs.records import CaseRecord
from monai_unc.scans.read import UnreadableScan, read_image


def case_of(record: CaseRecord) -> Case:
    series = tuple(Series(tuple(map(Path, files))) for files in record.series_files)
    return Case(record.case, tuple(map(Path, record.files)), series=series, identity=record.series_sha256)


def labelled_records(
    folder: RunFolder, records: Sequence[CaseRecord], labels: Labels
) -> tuple[list[CaseRecord], list[CaseRecord]]:
    """The cases that can be measured against their labels, and those whose mask is no longer the model's."""
    names = {case.name for case in labels.labelled([case_of(each) for each in records])}
    corrected = [each for each in records if each.case in names and folder.is_corrected(folder.mask_file(each.case))]
    names -= {each.case for each in corrected}
    if not names:
        raise UncertaintyError(
            f"The masks of all labelled cases in {folder.path} were changed after the run, so they no longer show what "
            "the model did; run it again into another folder."
        )
    return [each for each in records if each.case in names], corrected


@dataclass(frozen=True)
class Truth:
    predicted: ClassMasks[str]
    true: ClassMasks[str]

    @classmethod
    def of(cls, mask: np.ndarray, labels: np.ndarray, classes: dict[str, list[int]], source: Path) -> "Truth":
        """``mask`` holds labels ``(i, j, k)``, or a channel for each class."""
        if unknown := set(np.unique(labels).tolist()) - {0, *(label for each in classes.values() for label in each)}:
            raise UncertaintyError(
                f"{source} has label {min(unknown)}, which is none of the model's classes {classes}."
            )
        return cls(ClassMasks(mask, classes), ClassMasks(labels, classes))

    @classmethod
    def read(cls, folder: RunFolder, record: CaseRecord, labels: Labels) -> "Truth":
        try:
            mask = read_image(folder.mask_file(record.case))
        except UnreadableScan as error:
            raise UncertaintyError(f"{str(error).rstrip('.')}; run the batch again with --resume.") from None
        case = case_of(record)
        voxels = mask.data[0] if len(mask.data) == 1 else mask.data
        return cls.of(voxels, labels.read(case, mask.geometry), record.class_labels, labels.file(case))

    def dice(self, name: str, voxels: np.ndarray | None = None) -> float:
        """Of the class's mask, or of these flat positions, against the labels. Two empty masks have Dice 1."""
        voxels = self.predicted.voxels(name) if voxels is None else voxels
        total = len(voxels) + self.true.count(name)
        return float(2 * np.count_nonzero(self.true.at(name, voxels)) / total) if total else 1.0

    def wrong(self, name: str) -> np.ndarray:
        """The flat positions where mask and labels disagree about the class."""
        predicted, true = self.predicted.voxels(name), self.true.voxels(name)
        return np.concatenate([predicted[~self.true.at(name, predicted)], true[~self.predicted.at(name, true)]])
