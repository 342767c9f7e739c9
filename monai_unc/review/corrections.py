"""Masks that someone has corrected in the run folder, in place or from 3D Slicer.

A changed file may be cropped, layered or numbered otherwise than the model's mask. So it is read once, as labels are,
and kept in the model's own form at `RunFolder.final_mask_file`. ``<case>_correction.json`` holds its measures.
"""

from collections.abc import Iterable
from datetime import UTC, datetime
from pathlib import Path

import numpy as np

from monai_unc.cases.label_matching import LabelScheme, SegmentMatcher
from monai_unc.cases.truth import Truth, models_mask
from monai_unc.errors import UncertaintyError
from monai_unc.measures.boxes import ClassMasks
from monai_unc.records.decisions import Correction
from monai_unc.records.results import CaseRecord
from monai_unc.runs.folder import RunFolder
from monai_unc.runs.layout import DEFAULT_MAPS, VOLUME_ENDINGS
from monai_unc.runs.ledger import Owner
from monai_unc.runs.sharing import without_folders
from monai_unc.scans.annotations import read_annotation
from monai_unc.scans.read import read_geometry
from monai_unc.scans.scan import Geometry
from monai_unc.scans.write import write_volume


def correction_of(folder: RunFolder, record: CaseRecord) -> Correction | None:
    """Describe a case's corrected mask, without writing anything. Return None if its mask is still the model's."""
    mask_id = folder.changed_mask_id(record)
    if mask_id is None:
        return None
    correction = folder.stored_correction(record.case, mask_id) or _measure(folder, record, mask_id)[0]
    return correction if correction.differs else None


def update_corrections(folder: RunFolder, records: Iterable[CaseRecord]) -> None:
    """Bring the files that describe these cases' corrections up to date, in a locked folder."""
    for record in records:
        case, mask_id = record.case, folder.changed_mask_id(record)
        if mask_id is None:
            if folder.correction_file(case).exists():
                _remove_derived_files(folder, case)
        elif not _is_up_to_date(folder, case, mask_id):
            _remove_derived_files(folder, case)
            _write_derived_files(folder, record, mask_id)


def _is_up_to_date(folder: RunFolder, case: str, mask_id: str) -> bool:
    """Tell whether the stored correction is of the present files. One that had a problem is always read again."""
    stored = folder.stored_correction(case, mask_id)
    return bool(stored and not stored.problem) and folder.owner(folder.final_mask_file(case)) is Owner.US


def _remove_derived_files(folder: RunFolder, case: str) -> None:
    """Remove what was made from an earlier state of the mask, including our own export for Slicer."""
    ledger = folder.ledger(case)
    copies = [folder.corrected_copy(case, ending) for ending in VOLUME_ENDINGS]
    copies += [folder.models_mask_copy(case, ending) for ending in VOLUME_ENDINGS]
    ledger.remove(folder.correction_file(case), *copies)
    if ledger.owner(folder.slicer_file(case)) is Owner.US:
        ledger.remove(folder.slicer_file(case))


def _write_derived_files(folder: RunFolder, record: CaseRecord, mask_id: str) -> None:
    """Write the corrected mask in the model's form, the model's own mask if it was overwritten, and last the JSON."""
    case = record.case
    correction, masks = _measure(folder, record, mask_id)
    if masks:
        corrected, original = masks
        counted = ClassMasks(original, record.class_labels)
        is_exact = all(counted.count(name) == part.voxels for name, part in record.classes.items())
        for ending, geometry in _grids(folder, case).items():
            volumes = {folder.corrected_copy(case, ending): corrected}
            if is_exact and folder.is_corrected(folder.volume_file(case, "seg", ending)):
                volumes[folder.models_mask_copy(case, ending)] = original
            for path, voxels in volumes.items():
                if folder.owner(path) is not Owner.USER:
                    with folder.writing(path) as staged:
                        write_volume(staged, voxels.astype(np.min_scalar_type(int(voxels.max()))), geometry)
    folder.save(folder.correction_file(case), correction)


def _grids(folder: RunFolder, case: str) -> dict[str, Geometry]:
    """Read the scan's grid in each format that the case's results have, by the format's ending."""
    paths = {ending: folder.volume_file(case, DEFAULT_MAPS[0], ending) for ending in VOLUME_ENDINGS}
    return {ending: read_geometry(path) for ending, path in paths.items() if ending != ".nrrd" or path.is_file()}


def _measure(
    folder: RunFolder, record: CaseRecord, mask_id: str
) -> tuple[Correction, tuple[np.ndarray, np.ndarray] | None]:
    """Compare a case's changed files with the model's mask.

    Returns:
        The correction; and unless it has a problem, the corrected mask and the model's.
    """
    files = folder.corrected_masks(record.case)
    time = datetime.fromtimestamp(int(max(path.stat().st_mtime for path in files)), UTC)
    try:
        original = models_mask(folder, record)[0]
        corrected = _read_corrected(folder, record, files, original)
    except UncertaintyError as error:
        return Correction(mask_id=mask_id, time=time, problem=without_folders(str(error), files)), None
    truth = Truth(ClassMasks(original, record.class_labels), ClassMasks(corrected, record.class_labels))
    correction = Correction(
        mask_id=mask_id,
        time=time,
        voxels={name: truth.true.count(name) for name in record.classes},
        dice={name: truth.dice(name) for name in record.classes},
    )
    return correction, (corrected, original)


def _read_corrected(folder: RunFolder, record: CaseRecord, files: list[Path], original: np.ndarray) -> np.ndarray:
    """Read the mask that the changed files hold. Those that differ from the model's mask must agree."""
    grids = _grids(folder, record.case)
    scheme = LabelScheme(record.class_labels, channelled=original.ndim == 4)
    corrected, source = original, None
    for path in files:
        annotation = read_annotation(path, grids.get(path.suffix, grids[".nii.gz"]), expected=scheme.labels)
        voxels = SegmentMatcher(None).match(annotation, scheme, path).voxels
        if np.array_equal(voxels, original):
            continue
        if source and not np.array_equal(voxels, corrected):
            raise UncertaintyError(
                f"Both {source.name} and {path.name} were changed, and they differ; "
                "keep the right one, and move the other out of the folder."
            )
        corrected, source = voxels, path
    return corrected
