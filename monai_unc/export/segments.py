"""What every export shows of a case: its classes as segments, and whether the mask was flagged, reviewed or edited."""

import colorsys
from collections.abc import Iterator, Sequence
from enum import StrEnum
from pathlib import Path

import numpy as np

from monai_unc.errors import UncertaintyError
from monai_unc.measures.boxes import ClassMasks, is_among
from monai_unc.records.results import CaseRecord
from monai_unc.runs.folder import RunFolder
from monai_unc.scans.read import UnreadableScan, read_image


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


def segments_of(folder: RunFolder, record: CaseRecord, names: Sequence[str]) -> np.ndarray:
    """Read these classes from the mask.

    Returns:
        ``(i, j, k)`` with their numbers from 1; or, if classes may overlap, ``(i, j, k, names)`` of 0 and 1.
    """
    mask = read_result(folder.mask_file(record.case)).astype(np.uint16)
    if len(mask) > 1:
        return np.stack([mask[list(record.classes).index(name)] > 0 for name in names], axis=-1).view(np.uint8)
    class_labels = [record.classes[name].labels for name in names]
    if not ClassMasks(mask[0], record.class_labels).are_exclusive:
        return np.stack([is_among(mask[0], labels) for labels in class_labels], axis=-1).view(np.uint8)
    numbers = np.zeros(2**16, np.min_scalar_type(len(names)))
    for number, labels in enumerate(class_labels, 1):
        numbers[labels] = number
    return numbers[mask[0]]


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

    @property
    def is_warning(self) -> bool:
        return self not in (MaskStatus.NOT_FLAGGED, MaskStatus.NOT_CALIBRATED)

    @property
    def is_doubted(self) -> bool:
        """Whether a reviewer found fault with the mask, which is still exported."""
        return self in (MaskStatus.TO_EDIT, MaskStatus.DISPUTED)

    @property
    def is_withdrawn(self) -> bool:
        """Whether the mask was rejected or corrected, so that it is no longer exported."""
        return self in (MaskStatus.REJECTED, MaskStatus.CORRECTED)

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
    MaskStatus.CORRECTED: "the mask was corrected after the run",
}
_BY_DECISION = {"reject": MaskStatus.REJECTED, "edit": MaskStatus.TO_EDIT, "disputed": MaskStatus.DISPUTED}
_BY_FLAG = {True: MaskStatus.REVIEW, False: MaskStatus.NOT_FLAGGED, None: MaskStatus.NOT_CALIBRATED}


def mask_status(folder: RunFolder, record: CaseRecord) -> MaskStatus:
    """Find the status of the mask of a case that has not failed. Accepting a mask does not change it."""
    if folder.corrected_masks(record.case):
        return MaskStatus.CORRECTED
    review = folder.decisions().by_case([record]).get(record.case)
    if review and review.decision in _BY_DECISION:
        return _BY_DECISION[review.decision]
    return _BY_FLAG[record.review]
