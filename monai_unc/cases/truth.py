"""Comparing a finished case's mask with its reference labels, and refusing labels that cannot be its truth."""

import itertools
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import numpy as np

from monai_unc.cases.label_matching import NAMES_FILE, LabelScheme, TrueMask
from monai_unc.cases.labels import Labels
from monai_unc.errors import UncertaintyError
from monai_unc.measures.boxes import ClassMasks
from monai_unc.records.results import CaseRecord, RunRecord
from monai_unc.runs.folder import RunFolder
from monai_unc.runs.layout import DEFAULT_MAPS, RUN_FILE
from monai_unc.runs.saved import read_maps
from monai_unc.scans.case import Case, Series
from monai_unc.scans.read import UnreadableScan, read_geometry, read_image
from monai_unc.scans.scan import Geometry

#: With a Dice under this for every class, labels and masks have nothing to do with each other.
_UNRELATED_DICE = 0.05


def case_of(record: CaseRecord) -> Case:
    """Rebuild the case that a record was made from."""
    series = tuple(Series(tuple(map(Path, files))) for files in record.series_files)
    return Case(record.case, tuple(map(Path, record.files)), series=series, identity=record.series_sha256)


def labelled_records(
    folder: RunFolder, records: Sequence[CaseRecord], labels: Labels
) -> tuple[list[CaseRecord], list[CaseRecord]]:
    """Return the records that can be measured against labels, and the labelled ones that have lost their mask."""
    names = {case.name for case in labels.labelled([case_of(record) for record in records])}
    corrected = [record for record in records if record.case in names and has_lost_its_mask(folder, record)]
    names -= {record.case for record in corrected}
    if not names:
        raise UncertaintyError(
            f"The masks of all labelled cases in {folder.path} were changed after the run, so they no longer show what "
            "the model did; run it again into another folder."
        )
    return [record for record in records if record.case in names], corrected


def scheme_of(folder: RunFolder, record: CaseRecord, mask: np.ndarray) -> LabelScheme:
    """Describe the classes of a finished case, whose ``mask`` holds labels or a channel for each class."""
    run_file = folder.path.resolve() / RUN_FILE
    ignore_label = _ignore_label(run_file, run_file.stat().st_ctime_ns, run_file.stat().st_size)
    return LabelScheme(record.class_labels, ignore_label, channelled=mask.ndim == 4)


@lru_cache(maxsize=8)
def _ignore_label(run_file: Path, *_stamps: int) -> int | None:
    """Read the run's ignore label. Cases of version 0.3.0 lack it, but resuming puts it into their run's record."""
    return RunRecord.load(run_file).ignore_label


def _are_swapped(dice: Callable[[str, str], float], name: str, other: str) -> bool:
    """Whether one class of the mask lies on another of the labels. ``dice`` takes a predicted and a true class."""
    return dice(name, other) > 0.4 and max(dice(name, name), dice(other, other)) < 0.1


@dataclass(frozen=True, eq=False)
class Truth:
    """A case's predicted and true masks, class by class.

    Neither side holds any of the ``ignored`` voxels, which nobody annotated, so they count in no figure.
    """

    predicted: ClassMasks[str]
    true: ClassMasks[str]
    ignored: np.ndarray | None = None

    @classmethod
    def against(cls, mask: np.ndarray, true: TrueMask, classes: dict[str, list[int]]) -> "Truth":
        """Compare a mask of labels ``(i, j, k)``, or of a channel for each class, with the true one."""
        counted = mask if true.ignored is None else mask * ~true.ignored
        return cls(ClassMasks(counted, classes), ClassMasks(true.voxels, classes), true.ignored)

    @classmethod
    def of_case(cls, case: Case, mask: np.ndarray, geometry: Geometry, labels: Labels, scheme: LabelScheme) -> "Truth":
        """Compare a case's mask with its label image."""
        true = labels.true_mask(case, geometry, scheme)
        truth = cls.against(mask, true, scheme.classes)
        if true.by_number and (swapped := truth._swapped_classes()):
            raise UncertaintyError(
                f"The segments of {labels.file(case)} are not named as the model's classes, and by their numbers the "
                f"model's {swapped[0]} lies where they have {swapped[1]}; name them, or match them in {NAMES_FILE}."
            )
        return truth

    @classmethod
    def read(cls, folder: RunFolder, record: CaseRecord, labels: Labels) -> "Truth":
        """Read a finished case's mask from its run folder, and compare it with its label image."""
        mask, geometry = models_mask(folder, record)
        return cls.of_case(case_of(record), mask, geometry, labels, scheme_of(folder, record, mask))

    def _swapped_classes(self) -> tuple[str, str] | None:
        """Find a predicted class that lies on another true class, and return the two names."""
        names = self.predicted.names
        overlaps = {name: self.true.counts_at(self.predicted.voxels(name)) for name in names}
        predicted = {name: self.predicted.count(name) for name in names}
        true = {name: self.true.count(name) for name in names}

        def dice(name: str, other: str) -> float:
            return 2 * overlaps[name][other] / max(predicted[name] + true[other], 1)

        return next((pair for pair in itertools.permutations(names, 2) if _are_swapped(dice, *pair)), None)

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

    def add(self, truth: Truth) -> None:
        self._cases += 1
        same = True
        for name in truth.predicted.names:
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
        for name, other in itertools.permutations(names, 2):
            if _are_swapped(self._dice, name, other):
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
        if all(self._dice(name, name) < _UNRELATED_DICE for name in names):
            raise UncertaintyError(
                f"The labels in {source} hardly touch the model's masks; check that they belong to these scans."
            )


def has_lost_its_mask(folder: RunFolder, record: CaseRecord) -> bool:
    """Tell whether the model's mask was corrected in place, in a case that was saved without a copy of it."""
    is_corrected = folder.is_corrected(folder.mask_file(record.case))
    return is_corrected and read_maps(folder.saved_file(record.case)).mask is None


def models_mask(folder: RunFolder, record: CaseRecord, *, from_saved: bool = False) -> tuple[np.ndarray, Geometry]:
    """Read the mask that the model gave a saved case, as labels ``(i, j, k)`` or as a channel for each class.

    Where someone has corrected its file, or with ``from_saved``, it comes from the ``.npz``. If that is of version
    0.3.0 or earlier, the unperturbed pass without postprocessing stands in for it.
    """
    path = folder.mask_file(record.case)
    is_replaced = folder.is_corrected(path) if path.exists() else bool(folder.corrected_masks(record.case))
    try:
        if not (is_replaced or from_saved):
            mask = read_image(path)
            return (mask.data[0] if len(mask.data) == 1 else mask.data).astype(np.uint16), mask.geometry
        geometry = read_geometry(folder.volume_file(record.case, DEFAULT_MAPS[0]))
    except UnreadableScan as error:
        raise UncertaintyError(f"{str(error).rstrip('.')}; run the batch again with --resume.") from None
    saved = read_maps(folder.saved_file(record.case))
    if saved.mask is not None:
        margins = [(side.start, size - side.stop) for side, size in zip(saved.box, geometry.shape, strict=True)]
        return np.pad(saved.mask.astype(np.uint16), [(0, 0), *margins][-saved.mask.ndim :]), geometry
    labels = list(record.class_labels.values())
    voxels = [
        saved.in_scan(saved_class.voxels[saved_class.one_pass_mask], geometry.shape) for saved_class in saved.classes
    ]
    has_joint_labels = any(len(class_labels) > 1 for class_labels in labels)
    overlap = has_joint_labels or len(np.unique(np.concatenate(voxels))) < sum(map(len, voxels))
    volumes = np.zeros((len(labels) if overlap else 1, *geometry.shape), np.uint16)
    for number, class_voxels in enumerate(voxels):
        if overlap:
            volumes[number].ravel()[class_voxels] = 1
        else:
            volumes[0].ravel()[class_voxels] = labels[number][0]
    return volumes if overlap else volumes[0], geometry
