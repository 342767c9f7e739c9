"""A case's classes as the segments that viewers show."""

import colorsys
from collections.abc import Iterator

import numpy as np

from monai_unc.errors import UncertaintyError
from monai_unc.measures.class_masks import ClassMasks, is_among
from monai_unc.runs.folder import RunFolder
from monai_unc.runs.records import CaseRecord
from monai_unc.scans.read import read_image


def colour(number: int) -> tuple[int, int, int]:
    """RGB. Neighbouring numbers differ widely in hue."""
    red, green, blue = colorsys.hsv_to_rgb((0.53 + 0.381966 * number) % 1, 0.75, 1 - 0.15 * (number // 8 % 3))
    return round(255 * red), round(255 * green), round(255 * blue)


def segments_of(folder: RunFolder, record: CaseRecord) -> np.ndarray:
    """``(i, j, k)`` with each class's number from 1; or, if classes may overlap, ``(i, j, k, classes)`` of 0 and 1."""
    if folder.is_corrected(folder.mask_file(record.case)):
        raise UncertaintyError("the mask was changed after the run, so it is no longer the model's.")
    data = read_image(folder.mask_file(record.case)).data.astype(np.uint16)
    labels = list(record.class_labels.values())
    if len(data) > 1:
        return np.moveaxis(data > 0, 0, -1).astype(np.uint8)
    if not ClassMasks(data[0], record.class_labels).are_exclusive:
        return np.stack([is_among(data[0], each) for each in labels], axis=-1).view(np.uint8)
    numbers = np.zeros(2**16, np.min_scalar_type(len(labels)))
    for number, own in enumerate(labels, 1):
        numbers[own] = number
    return numbers[data[0]]


def label_names(record: CaseRecord) -> Iterator[tuple[int, int, str]]:
    """For each label of the mask file, the number and name of the smallest class that has it."""
    classes = sorted(enumerate(record.class_labels.items()), key=lambda each: len(each[1][1]))
    for label in sorted({label for labels in record.class_labels.values() for label in labels} - {0}):
        yield next((label, number, name) for number, (name, labels) in classes if label in labels)
