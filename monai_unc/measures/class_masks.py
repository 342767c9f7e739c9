"""Each class's part of a mask, without a volume for each class."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Generic, TypeVar

import numpy as np
from scipy import ndimage

from monai_unc.measures.boxes import Box, enclosing, flat_positions

_Name = TypeVar("_Name")


class ClassMasks(Generic[_Name]):
    """Voxels go by their flat position in the grid.

    Args:
        mask: labels ``(i, j, k)``, or a channel for each class ``(C, i, j, k)``.
        classes: each class's labels, in the order of the channels.
    """

    def __init__(self, mask: np.ndarray, classes: Mapping[_Name, Sequence[int]]) -> None:
        self.names = list(classes)
        channelled = mask.ndim == 4
        whole = (mask > 0).view(np.uint8) if channelled else mask[None]
        self._volumes = np.ascontiguousarray(whole, np.min_scalar_type(int(whole.max())))
        self._parts = {name: (n, [1]) if channelled else (0, classes[name]) for n, name in enumerate(classes)}
        self.shape = self._volumes.shape[1:]
        labels = [label for each in classes.values() for label in each]
        self.are_exclusive = not channelled and len(set(labels)) == len(labels)

    @cached_property
    def _boxes(self) -> list[list[Box | None]]:
        return [ndimage.find_objects(each) for each in self._volumes]

    def box(self, name: _Name) -> Box | None:
        """Holds the class, but for its label 0. None if the mask lacks it."""
        channel, labels = self._parts[name]
        boxes = [box for label, box in enumerate(self._boxes[channel], 1) if box and label in labels]
        return enclosing(*boxes) if boxes else None

    def within(self, name: _Name, box: Box) -> np.ndarray:
        channel, labels = self._parts[name]
        return is_among(self._volumes[channel][box], labels)

    def at(self, name: _Name, voxels: np.ndarray) -> np.ndarray:
        """Whether each of these voxels belongs to the class."""
        channel, labels = self._parts[name]
        return is_among(self._volumes[channel].ravel()[voxels], labels)

    def voxels(self, name: _Name) -> np.ndarray:
        box = self.box(name)
        return flat_positions(np.nonzero(self.within(name, box)), box, self.shape) if box else np.empty(0, np.intp)

    def count(self, name: _Name) -> int:
        box = self.box(name)
        return int(np.count_nonzero(self.within(name, box))) if box else 0

    def counts_at(self, voxels: np.ndarray) -> dict[_Name, int]:
        """How many of these voxels each class has."""
        found = [dict(zip(*np.unique_counts(each.ravel()[voxels]), strict=True)) for each in self._volumes]
        return {
            name: int(sum(found[channel].get(label, 0) for label in labels))
            for name, (channel, labels) in self._parts.items()
        }

    def any(self) -> np.ndarray:
        """Where the mask has any class."""
        return self._volumes.max(axis=0) > 0


def is_among(values: np.ndarray, labels: Sequence[int]) -> np.ndarray:
    return values == labels[0] if len(labels) == 1 else np.isin(values, labels)
