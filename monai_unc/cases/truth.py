"""A finished case's mask beside its reference labels."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from monai_unc.cases.labels import Labels
from monai_unc.errors import UncertaintyError
from monai_unc.runs.folder import RunFolder
from monai_unc.runs.names import Case
from monai_unc.runs.records import CaseRecord
from monai_unc.scans.read import UnreadableScan, read_image


def case_of(record: CaseRecord) -> Case:
    return Case(record.case, tuple(map(Path, record.files)))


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
    """``predicted`` and ``true`` hold a boolean ``(i, j, k)`` for each foreground class."""

    predicted: dict[str, np.ndarray]
    true: dict[str, np.ndarray]

    @classmethod
    def of(cls, mask: np.ndarray, labels: np.ndarray, classes: dict[str, list[int]], source: Path) -> "Truth":
        """``mask`` holds labels ``(i, j, k)``, or a channel for each class."""
        if unknown := set(np.unique(labels).tolist()) - {0, *(label for each in classes.values() for label in each)}:
            raise UncertaintyError(
                f"{source} has label {min(unknown)}, which is none of the model's classes {classes}."
            )
        return cls(cls.masks_of(mask, classes), cls.masks_of(labels, classes))

    @staticmethod
    def masks_of(mask: np.ndarray, classes: dict[str, list[int]]) -> dict[str, np.ndarray]:
        masks = mask > 0 if mask.ndim == 4 else [np.isin(mask, each) for each in classes.values()]
        return dict(zip(classes, masks, strict=True))

    @classmethod
    def read(cls, folder: RunFolder, record: CaseRecord, labels: Labels) -> "Truth":
        try:
            mask = read_image(folder.mask_file(record.case))
        except UnreadableScan as error:
            raise UncertaintyError(f"{str(error).rstrip('.')}; run the batch again with --resume.") from None
        case = case_of(record)
        voxels = mask.data[0] if len(mask.data) == 1 else mask.data
        return cls.of(voxels, labels.read(case, mask.geometry), record.class_labels, labels.file(case))

    def dice(self, name: str, mask: np.ndarray | None = None) -> float:
        """Of the class's mask, or of another, against the labels. Two empty masks have Dice 1."""
        mask = self.predicted[name] if mask is None else mask
        total = np.count_nonzero(mask) + np.count_nonzero(self.true[name])
        return float(2 * np.count_nonzero(mask & self.true[name]) / total) if total else 1.0
