"""Masks that someone has corrected in the run folder, in place or from 3D Slicer.

A changed file may be cropped, layered or numbered otherwise than the model's mask. So it is read once, as labels are,
and kept in the model's own form at `RunFolder.final_mask_file`. ``<case>_correction.json`` holds its measures. Every
correction that could be used also gets a copy at `RunFolder.kept_correction`, which is never deleted.
"""

from collections.abc import Iterable
from pathlib import Path

import numpy as np

from monai_unc.errors import UncertaintyError
from monai_unc.files import copy_file, writing
from monai_unc.io.annotations import read_annotation
from monai_unc.io.identity import hash_mask
from monai_unc.io.label_matching import LabelScheme, SegmentMatcher
from monai_unc.io.read import read_geometry
from monai_unc.io.scan import Geometry
from monai_unc.io.write import write_volume
from monai_unc.metrics.boxes import ClassMasks, whole_grid
from monai_unc.quality.truth import Truth
from monai_unc.records.decisions import Correction
from monai_unc.records.mask_ids import corrected_mask_id
from monai_unc.records.names import CORRECTIONS_FOLDER, DEFAULT_MAPS, VOLUME_ENDINGS
from monai_unc.records.results import CaseRecord, now
from monai_unc.runs.folder import RunFolder
from monai_unc.runs.ledger import Owner, is_the_models_mask
from monai_unc.runs.masks import models_mask
from monai_unc.runs.sharing import without_folders


def correction_of(folder: RunFolder, record: CaseRecord) -> Correction | None:
    """Describe a case's corrected mask, without writing anything. Return None if its mask is still the model's."""
    files_id = folder.changed_files_id(record)
    if files_id is None:
        return None
    correction = folder.stored_correction(record.case)
    if correction is None or correction.files_id != files_id:
        correction = _measure(folder, record, files_id)[0]
    return correction if correction.differs else None


def update_corrections(folder: RunFolder, records: Iterable[CaseRecord]) -> None:
    """Bring the files that describe these cases' corrections up to date, in a locked folder."""
    for record in records:
        case, files_id = record.case, folder.changed_files_id(record)
        if files_id is None:
            if folder.correction_file(case).exists():
                _remove_derived_files(folder, case)
                folder.ledger(case).remove(folder.correction_file(case))
        elif not _is_up_to_date(folder, case, files_id):
            _write_derived_files(folder, record, files_id)


def _is_up_to_date(folder: RunFolder, case: str, files_id: str) -> bool:
    """Tell whether the stored correction is of the present files. One that had a problem is always read again."""
    stored = folder.stored_correction(case)
    if stored is None or stored.files_id != files_id or stored.problem:
        return False
    is_kept = not stored.differs or folder.last_good_correction(case) is not None
    return is_kept and folder.owner(folder.final_mask_file(case)) is Owner.US


def _remove_derived_files(folder: RunFolder, case: str) -> None:
    """Remove the volumes that were made from an earlier state of the mask, including our own export for Slicer."""
    ledger = folder.ledger(case)
    copies = [folder.corrected_copy(case, ending) for ending in VOLUME_ENDINGS]
    ledger.remove(*copies, *(folder.models_mask_copy(case, ending) for ending in VOLUME_ENDINGS))
    if ledger.owner(folder.slicer_file(case)) is Owner.US:
        ledger.remove(folder.slicer_file(case))


def _write_derived_files(folder: RunFolder, record: CaseRecord, files_id: str) -> None:
    """Write the corrected mask in the model's form, the model's own mask if it was overwritten, and last the JSON."""
    case = record.case
    correction, masks = _measure(folder, record, files_id)
    _remove_derived_files(folder, case)
    if masks:
        corrected, original = masks
        for ending, geometry in _grids(folder, case).items():
            volumes = {folder.corrected_copy(case, ending): corrected}
            is_overwritten = folder.is_corrected(folder.volume_file(case, "seg", ending))
            if is_overwritten and is_the_models_mask(folder, record, original, geometry):
                volumes[folder.models_mask_copy(case, ending)] = original
            for path, voxels in volumes.items():
                if folder.owner(path) is not Owner.USER:
                    with folder.writing(path) as staged:
                        write_volume(staged, voxels.astype(np.min_scalar_type(int(voxels.max()))), geometry)
        if correction.differs:
            keep_correction(folder, case, correction.mask_id)
    folder.save(folder.correction_file(case), correction)


def keep_correction(folder: RunFolder, case: str, mask_id: str) -> None:
    """Copy the case's corrected mask to where it is kept for good. A copy that someone has changed is set aside."""
    source, kept = folder.corrected_copy(case), folder.kept_correction(case, mask_id)
    with writing(kept):
        if kept.exists() and kept.read_bytes() != source.read_bytes():
            folder.ledger(case).set_aside(kept)
    copy_file(source, kept)


def _grids(folder: RunFolder, case: str) -> dict[str, Geometry]:
    """Read the scan's grid in each format that the case's results have, by the format's ending."""
    paths = {ending: folder.volume_file(case, DEFAULT_MAPS[0], ending) for ending in VOLUME_ENDINGS}
    return {ending: read_geometry(path) for ending, path in paths.items() if ending != ".nrrd" or path.is_file()}


def _measure(
    folder: RunFolder, record: CaseRecord, files_id: str
) -> tuple[Correction, tuple[np.ndarray, np.ndarray] | None]:
    """Compare a case's changed files with the model's mask.

    Returns:
        The correction; and unless it has a problem, the corrected mask and the model's.
    """
    before, problem, masks = folder.stored_correction(record.case), "", None
    try:
        files = _ChangedFiles(folder, record)
        mask_id, corrected = files.read()
        masks = corrected, files.original
    except UncertaintyError as error:
        mask_id, problem = files_id, without_folders(str(error), [folder.mask_file(record.case).absolute()])
    time = before.time if before and before.mask_id == mask_id else now()
    correction = Correction(mask_id=mask_id, files_id=files_id, time=time, problem=problem)
    if masks is None:
        return correction.model_copy(update={"last_good": before and before.last_good}), None
    truth = Truth(ClassMasks(masks[1], record.class_labels), ClassMasks(masks[0], record.class_labels))
    measures = {
        "voxels": {name: truth.true.count(name) for name in record.classes},
        "dice": {name: truth.dice(name) for name in record.classes},
        "distance": {name: truth.surface_distances(name, record.spacing)[0] for name in record.classes},
        "last_good": mask_id if correction.differs else None,
    }
    return correction.model_copy(update=measures), masks


class _ChangedFiles:
    """The files that stand in for a case's mask. Whatever keeps them from being used is an `UncertaintyError`."""

    def __init__(self, folder: RunFolder, record: CaseRecord) -> None:
        self._folder, self._record = folder, record
        kept = folder.last_good_correction(record.case)
        if kept and (damaged := folder.damaged_masks(record.case)):
            raise UncertaintyError(
                f"{damaged[0].name} is missing or cannot be read; save it again, or put back the last good "
                f"correction, which is {kept.name} in the case's folder {CORRECTIONS_FOLDER}."
            )
        self.original = models_mask(folder, record)[0]
        self._grids = _grids(folder, record.case)

    def read(self) -> tuple[str, np.ndarray]:
        """Return the id and the voxels of the mask that the files hold. Those that are not the model's must agree."""
        case, models_id = self._record.case, self._record.mask_id
        mask_id, corrected, source = models_id, self.original, None
        for path in self._folder.corrected_masks(case):
            found_id, voxels = self._read(path)
            if source and found_id not in (models_id, mask_id):
                raise UncertaintyError(
                    f"Both {source.name} and {path.name} were changed, and they differ; "
                    "keep the right one, and move the other out of the folder."
                )
            if source is None:
                mask_id, corrected, source = found_id, voxels, None if found_id == models_id else path
        for path in self._folder.stray_masks(case):
            if not self._is_known(path, mask_id):
                raise UncertaintyError(
                    f"{path.name} holds another mask; if it is a correction, save it as "
                    f"{self._folder.mask_file(case).name}, and otherwise move it out of the case's folder."
                )
        return mask_id, corrected

    def _is_known(self, path: Path, present_id: str) -> bool:
        """Tell whether a file holds a mask that the case has, or has had, and so is a mere copy."""
        try:
            found_id = self._read(path)[0]
        except UncertaintyError:
            return False
        return found_id in (self._record.mask_id, present_id, *self._folder.kept_corrections(self._record.case))

    def _read(self, path: Path) -> tuple[str, np.ndarray]:
        """Read one file in the model's form, and return the id of its voxels with them."""
        record, grid = self._record, self._grids[".nii.gz"]
        scheme = LabelScheme(record.class_labels, channelled=self.original.ndim == 4)
        annotation = read_annotation(path, self._grids.get(path.suffix, grid), expected=scheme.labels)
        voxels = SegmentMatcher(None).match(annotation, scheme, path).voxels
        if scheme.channelled:
            masks = ClassMasks(voxels, record.class_labels)
            voxels = np.stack([masks.within(name, whole_grid(masks.shape)) for name in masks.names]).view(np.uint8)
        if is_the_models_mask(self._folder, record, voxels, grid):
            return record.mask_id, voxels
        return corrected_mask_id(record.mask_id, hash_mask(voxels, grid)), voxels
