"""Comparing a finished case's mask with its reference labels, and refusing labels that cannot be its truth."""

import itertools
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from scipy import ndimage
from scipy.spatial import KDTree

from monai_unc.errors import UncertaintyError
from monai_unc.metrics.boxes import ClassMasks, enclosing

if TYPE_CHECKING:
    from monai_unc.io.label_matching import TrueMask

#: With a Dice under this for every class, labels and masks have nothing to do with each other.
_UNRELATED_DICE = 0.05


@dataclass(frozen=True, eq=False)
class Truth:
    """A case's predicted and true masks, class by class.

    Neither side holds any of the ``ignored`` voxels, which nobody annotated, so they count in no figure.
    """

    predicted: ClassMasks[str]
    true: ClassMasks[str]
    ignored: np.ndarray | None = None

    @classmethod
    def against(cls, mask: np.ndarray, true: "TrueMask", classes: dict[str, list[int]]) -> "Truth":
        """Compare a mask of labels ``(i, j, k)``, or of a channel for each class, with the true one."""
        counted = mask if true.ignored is None else mask * ~true.ignored
        return cls(ClassMasks(counted, classes), ClassMasks(true.voxels, classes), true.ignored)

    def annotated(self, voxels: np.ndarray) -> np.ndarray:
        """Whether each of these flat positions was annotated."""
        return np.ones(len(voxels), bool) if self.ignored is None else ~self.ignored.flat[voxels]

    def dice(self, name: str, voxels: np.ndarray | None = None) -> float:
        """Return the Dice of a class's mask, or of these flat positions, against its labels.

        Two empty masks have Dice 1.
        """
        voxels = self.predicted.voxels(name) if voxels is None else voxels[self.annotated(voxels)]
        total = len(voxels) + self.true.count(name)
        return float(2 * np.count_nonzero(self.true.at(name, voxels)) / total) if total else 1.0

    def surface_distances(self, name: str, spacing: Sequence[float] | None) -> tuple[float | None, float | None]:
        """Measure how far apart a class's two surfaces lie, in mm, or in pixels for a picture.

        Returns:
            The larger of the two directions' 95th percentiles, and the mean of both; or None if a side lacks the class.
        """
        first, second = self.predicted.box(name), self.true.box(name)
        if first is None or second is None:
            return None, None
        flat = tuple(np.flatnonzero(np.equal(self.true.shape, 1)))
        masks = [side.within(name, enclosing(first, second)).squeeze(flat) for side in (self.predicted, self.true)]
        if np.array_equal(masks[0], masks[1]):
            return 0.0, 0.0
        steps = np.delete(spacing or [1.0] * 3, flat)
        surfaces = [np.argwhere(mask & ~ndimage.binary_erosion(mask)) * steps for mask in masks]
        distances = [KDTree(to).query(of)[0] for of, to in (surfaces, surfaces[::-1])]
        return max(float(np.percentile(each, 95)) for each in distances), float(np.concatenate(distances).mean())

    def wrong(self, name: str) -> np.ndarray:
        """Return the flat positions where mask and labels disagree about the class."""
        predicted, true = self.predicted.voxels(name), self.true.voxels(name)
        return np.concatenate([predicted[~self.true.at(name, predicted)], true[~self.predicted.at(name, true)]])


class LabelTally:
    """Adds up, case by case, how each class of the masks overlaps each class of the labels."""

    def __init__(self, source: Path) -> None:
        self._source = source
        self._cases = self._copies = 0
        self._found_in: Counter[str] = Counter()
        self._predicted: Counter[str] = Counter()
        self._true: Counter[str] = Counter()
        self._overlap: Counter[tuple[str, str]] = Counter()

    def add(self, truth: Truth, names: Collection[str] | None = None) -> None:
        """Add a case's classes, or only those of these names."""
        self._cases += 1
        same = True
        for name in truth.predicted.names if names is None else names:
            voxels = truth.predicted.voxels(name)
            true = truth.true.count(name)
            overlaps = truth.true.counts_at(voxels)
            same &= len(voxels) == true == overlaps[name]
            self._found_in[name] += bool(len(voxels))
            self._predicted[name] += len(voxels)
            self._true[name] += true
            self._overlap.update({(name, other): count for other, count in overlaps.items()})
        self._copies += same

    def _dice(self, predicted: str, true: str) -> float:
        return 2 * self._overlap[predicted, true] / max(self._predicted[predicted] + self._true[true], 1)

    def swapped_classes(self) -> tuple[str, str] | None:
        """Find a predicted class that lies on another true class, and return the two names."""
        for name, other in itertools.permutations(self._predicted, 2):
            if self._dice(name, other) > 0.4 and max(self._dice(name, name), self._dice(other, other)) < 0.1:
                return name, other
        return None

    def refuse_copies(self) -> None:
        """Refuse labels that equal the model's masks in every case, unless all of those are empty."""
        if self._copies == self._cases and self._predicted.total():
            raise UncertaintyError(
                f"Every label image in {self._source} equals the model's own mask; give a folder of reference labels."
            )

    def refuse_misfits(self) -> None:
        """Refuse labels that are empty, swap two classes, lack a class, or hardly touch the masks.

        Such labels would teach a policy that bad masks are usual.
        """
        source = self._source
        names = list(self._predicted)
        if not self._true.total():
            raise UncertaintyError(f"Every label image in {source} is all zero; were they exported empty?")
        if swapped := self.swapped_classes():
            raise UncertaintyError(
                f"The model's {swapped[0]} lies where the labels in {source} have {swapped[1]}; "
                "number their classes as the model does."
            )
        for name in names:
            if not self._true[name] and 2 * self._found_in[name] > self._cases:
                raise UncertaintyError(
                    f"No label image in {source} has {name}, which the model finds in most cases; "
                    "give labels with every class, numbered as the model does."
                )
        if all(self._dice(name, name) < _UNRELATED_DICE for name in names):
            raise UncertaintyError(
                f"The labels in {source} hardly touch the model's masks; check that they belong to these scans."
            )
