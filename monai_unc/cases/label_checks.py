"""Refusing a cohort's labels where they cannot be the truth about its masks."""

import itertools
from collections import Counter
from pathlib import Path

from monai_unc.cases.truth import Truth, are_swapped
from monai_unc.errors import UncertaintyError

#: With a Dice under this for every class, labels and masks have nothing to do with each other.
_UNRELATED = 0.05


class LabelTally:
    """Adds up, case by case, how each class of the masks overlaps each class of the labels."""

    def __init__(self, source: Path) -> None:
        self._source = source
        self._cases = self._copies = 0
        self._found_in: Counter[str] = Counter()
        self._predicted: Counter[str] = Counter()
        self._true: Counter[str] = Counter()
        self._overlap: Counter[tuple[str, str]] = Counter()

    def add(self, truth: Truth) -> None:
        self._cases += 1
        same = True
        for name in truth.predicted.names:
            voxels, true = truth.predicted.voxels(name), truth.true.count(name)
            overlaps = truth.true.counts_at(voxels)
            same &= len(voxels) == true == overlaps[name]
            self._found_in[name] += bool(len(voxels))
            self._predicted[name] += len(voxels)
            self._true[name] += true
            self._overlap.update({(name, other): count for other, count in overlaps.items()})
        self._copies += same

    def _dice(self, predicted: str, true: str) -> float:
        return 2 * self._overlap[predicted, true] / max(self._predicted[predicted] + self._true[true], 1)

    def refuse_copies(self) -> None:
        if self._copies == self._cases and self._predicted.total():
            raise UncertaintyError(
                f"Every label image in {self._source} equals the model's own mask; give a folder of reference labels."
            )

    def refuse_misfits(self) -> None:
        """Such labels would teach a policy that bad masks are usual."""
        source, names = self._source, list(self._predicted)
        if not self._true.total():
            raise UncertaintyError(f"Every label image in {source} is all zero; were they exported empty?")
        for name, other in itertools.permutations(names, 2):
            if are_swapped(self._dice, name, other):
                raise UncertaintyError(
                    f"The model's {name} lies where the labels in {source} have {other}; "
                    "number their classes as the model does."
                )
        for name in names:
            if not self._true[name] and 2 * self._found_in[name] > self._cases:
                raise UncertaintyError(
                    f"No label image in {source} has {name}, which the model finds in most cases; "
                    "give labels with every class, numbered as the model does."
                )
        if all(self._dice(name, name) < _UNRELATED for name in names):
            raise UncertaintyError(
                f"The labels in {source} hardly touch the model's masks; check that they belong to these scans."
            )
