"""What every export shows of a case: its classes as segments, and whether the mask was flagged, reviewed or edited."""

import colorsys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from pathlib import Path

import numpy as np

from monai_unc.errors import UncertaintyError
from monai_unc.io.read import UnreadableScan, read_image
from monai_unc.metrics.boxes import ClassMasks, is_among
from monai_unc.records.results import CaseRecord
from monai_unc.review.outcomes import ReviewedCase
from monai_unc.runs.folder import RunFolder


def colour(number: int) -> tuple[int, int, int]:
    """Give the RGB colour of a class, counted from 0. Neighbouring classes differ widely in hue."""
    red, green, blue = colorsys.hsv_to_rgb((0.53 + 0.381966 * number) % 1, 0.75, 1 - 0.15 * (number // 8 % 3))
    return round(255 * red), round(255 * green), round(255 * blue)


def class_colour(record: CaseRecord, name: str) -> tuple[int, int, int]:
    return colour(list(record.classes).index(name))


def unreadable_result(path: Path) -> UncertaintyError:
    """Name an unreadable file of a case without its folder, since the message goes into the table and the page."""
    return UncertaintyError(f"{path.name} is missing or damaged; run the batch again with --resume.")


def read_result(path: Path) -> np.ndarray:
    """Read a case's mask or map as ``(channels, i, j, k)``."""
    try:
        return read_image(path).data
    except UnreadableScan:
        raise unreadable_result(path) from None


def filled_classes(record: CaseRecord) -> list[str]:
    """Choose the classes that become DICOM segments.

    Slicer names the segments that have voxels by their position, so an empty one would misname all later ones. A
    Segmentation needs at least one segment, so an empty mask keeps its first class.
    """
    return [name for name, class_record in record.classes.items() if class_record.voxels] or list(record.classes)[:1]


def label_names(record: CaseRecord) -> Iterator[tuple[int, int, str]]:
    """Yield each label of the mask file, with the number and name of the class of fewest labels that has it."""
    classes = [(number, name, labels) for number, (name, labels) in enumerate(record.class_labels.items())]
    classes.sort(key=lambda entry: len(entry[2]))
    for label in sorted({label for labels in record.class_labels.values() for label in labels} - {0}):
        yield next((label, number, name) for number, name, labels in classes if label in labels)


class MaskStatus(StrEnum):
    """What an export says of a mask: the policy's flag, or what became of the mask in review.

    The values are short, because a viewer's list of series shows only a description's first words.
    """

    NOT_FLAGGED = "Not flagged"
    NOT_CALIBRATED = "Not calibrated"
    REVIEW = "REVIEW"
    TO_EDIT = "TO EDIT"
    DISPUTED = "DISPUTED"
    REJECTED = "REJECTED"
    CORRECTED = "CORRECTED"
    UNUSABLE = "UNUSABLE"
    ACCEPTED = "Accepted"

    @property
    def is_warning(self) -> bool:
        return self not in (MaskStatus.NOT_FLAGGED, MaskStatus.NOT_CALIBRATED, MaskStatus.ACCEPTED)

    @property
    def is_doubted(self) -> bool:
        """Whether a reviewer found fault with the mask, which is still exported."""
        return self in (MaskStatus.TO_EDIT, MaskStatus.DISPUTED)

    @property
    def is_withdrawn(self) -> bool:
        """Whether the mask was rejected or changed into something unusable, so that it is no longer exported."""
        return self in (MaskStatus.REJECTED, MaskStatus.UNUSABLE)

    @property
    def meaning(self) -> str:
        """The status explained as a clause in lower case."""
        return _MEANINGS[self]

    @property
    def headline(self) -> str:
        return f"{self}: {self.meaning}."


_MEANINGS = {
    MaskStatus.NOT_FLAGGED: "the checks found no reason to doubt the mask",
    MaskStatus.NOT_CALIBRATED: "no policy has judged the mask",
    MaskStatus.REVIEW: "a person should look at the mask",
    MaskStatus.TO_EDIT: "a reviewer has marked the mask to edit",
    MaskStatus.DISPUTED: "the reviewers disagree about the mask",
    MaskStatus.REJECTED: "the mask was rejected",
    MaskStatus.CORRECTED: "a person has edited the mask",
    MaskStatus.UNUSABLE: "the mask was changed, and cannot be used as it is now",
    MaskStatus.ACCEPTED: "a reader has accepted the mask",
}
_BY_DECISION = {"reject": MaskStatus.REJECTED, "edit": MaskStatus.TO_EDIT, "disputed": MaskStatus.DISPUTED}
_BY_FLAG = {True: MaskStatus.REVIEW, False: MaskStatus.NOT_FLAGGED, None: MaskStatus.NOT_CALIBRATED}


@dataclass(frozen=True)
class ExportedMask:
    """The final mask of a case that has not failed, as the exports show it.

    Attributes:
        record: for a corrected mask, it has the corrected volumes and no scores.
    """

    record: CaseRecord
    path: Path
    status: MaskStatus
    is_corrected: bool

    @classmethod
    def of(cls, folder: RunFolder, case: ReviewedCase) -> "ExportedMask":
        """Describe the mask for the run folder's exports. Accepting it changes nothing, so no object is sent twice."""
        record, correction = case.record, case.correction
        if correction and correction.problem:
            status = MaskStatus.UNUSABLE
        elif case.decision in _BY_DECISION:
            status = _BY_DECISION[case.decision]
        else:
            status = MaskStatus.CORRECTED if correction else _BY_FLAG[record.review]
        final = correction.applied_to(record) if correction else record
        return cls(final, folder.final_mask_file(record.case), status, bool(correction))

    @classmethod
    def released(cls, folder: RunFolder, case: ReviewedCase) -> "ExportedMask":
        """Describe the mask for a release, in which an accepted one no longer asks for review."""
        mask = cls.of(folder, case)
        return replace(mask, status=MaskStatus.ACCEPTED) if case.outcome == "accepted" else mask

    def segments(self, names: Sequence[str]) -> np.ndarray:
        """Read these classes from the mask.

        Returns:
            ``(i, j, k)`` with their numbers from 1; or, if classes may overlap, ``(i, j, k, names)`` of 0 and 1.
        """
        record, mask = self.record, read_result(self.path).astype(np.uint16)
        if len(mask) > 1:
            return np.stack([mask[list(record.classes).index(name)] > 0 for name in names], axis=-1).view(np.uint8)
        class_labels = [record.classes[name].labels for name in names]
        if not ClassMasks(mask[0], record.class_labels).are_exclusive:
            return np.stack([is_among(mask[0], labels) for labels in class_labels], axis=-1).view(np.uint8)
        numbers = np.zeros(2**16, np.min_scalar_type(len(names)))
        for number, labels in enumerate(class_labels, 1):
            numbers[labels] = number
        return numbers[mask[0]]
