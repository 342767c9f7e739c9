"""Reading back the model's mask of a saved case, and comparing it with the case's labels."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from monai_unc.errors import UncertaintyError
from monai_unc.files import cached_until_changed
from monai_unc.io.case import Case, Series
from monai_unc.io.label_matching import NAMES_FILE, LabelScheme
from monai_unc.io.labels import Labels
from monai_unc.io.read import UnreadableScan, read_geometry, read_mask
from monai_unc.io.scan import Geometry
from monai_unc.quality.truth import LabelTally, Truth
from monai_unc.records.migration import mask_of_the_plain_pass
from monai_unc.records.names import DEFAULT_MAPS, RUN_FILE
from monai_unc.records.results import CaseRecord, RunRecord
from monai_unc.records.saved import read_maps
from monai_unc.runs.folder import RunFolder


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
    return LabelScheme(record.class_labels, _ignore_label(folder.path.resolve() / RUN_FILE), channelled=mask.ndim == 4)


@cached_until_changed
def _ignore_label(run_file: Path) -> int | None:
    """Read the run's ignore label. A case's record may lack it, but resuming puts it into the run's."""
    return RunRecord.load(run_file).ignore_label


def compare_with_labels(case: Case, mask: np.ndarray, geometry: Geometry, labels: Labels, scheme: LabelScheme) -> Truth:
    """Compare a case's mask with its label image."""
    true = labels.true_mask(case, geometry, scheme)
    truth = Truth.against(mask, true, scheme.classes)
    tally = LabelTally(labels.source)
    if true.by_number:
        tally.add(truth)
    if swapped := tally.swapped_classes():
        raise UncertaintyError(
            f"The segments of {labels.file(case)} are not named as the model's classes, and by their numbers the "
            f"model's {swapped[0]} lies where they have {swapped[1]}; name them, or match them in {NAMES_FILE}."
        )
    return truth


def read_truth(folder: RunFolder, record: CaseRecord, labels: Labels) -> Truth:
    """Read a finished case's mask from its run folder, and compare it with its label image."""
    mask, geometry = models_mask(folder, record)
    return compare_with_labels(case_of(record), mask, geometry, labels, scheme_of(folder, record, mask))


def has_lost_its_mask(folder: RunFolder, record: CaseRecord) -> bool:
    """Tell whether the model's mask was corrected in place, in a case that was saved without a copy of it."""
    is_corrected = folder.is_corrected(folder.mask_file(record.case))
    return is_corrected and read_maps(folder.saved_file(record.case)).mask is None


def models_mask(folder: RunFolder, record: CaseRecord, *, from_saved: bool = False) -> tuple[np.ndarray, Geometry]:
    """Read the mask that the model gave a saved case, as labels ``(i, j, k)`` or as a channel for each class.

    Where someone has corrected its file, or with ``from_saved``, it comes from the ``.npz``.
    """
    path = folder.mask_file(record.case)
    is_replaced = folder.is_corrected(path) if path.exists() else bool(folder.corrected_masks(record.case))
    try:
        if not (is_replaced or from_saved):
            return read_mask(path)
        geometry = read_geometry(folder.volume_file(record.case, DEFAULT_MAPS[0]))
    except UnreadableScan as error:
        raise UncertaintyError(f"{str(error).rstrip('.')}; run the batch again with --resume.") from None
    saved = read_maps(folder.saved_file(record.case))
    if saved.mask is None:
        return mask_of_the_plain_pass(record, saved, geometry.shape), geometry
    margins = [(side.start, size - side.stop) for side, size in zip(saved.box, geometry.shape, strict=True)]
    return np.pad(saved.mask.astype(np.uint16), [(0, 0), *margins][-saved.mask.ndim :]), geometry
