"""Working out a ledger for a run folder that has none: version 0.2.0 wrote it, or a copy left hidden files behind.

Its records say which names are ours. Nothing proves such a file unchanged, so none is ever deleted, only set aside.
"""

import numpy as np

from monai_unc.errors import UncertaintyError
from monai_unc.measures.class_masks import ClassMasks
from monai_unc.runs.layout import (
    CALIBRATED_MAP,
    DEFAULT_MAPS,
    OPTIONAL_MAPS,
    POLICY_FILE,
    RUN_FILE,
    RUN_FILES,
    RunLayout,
)
from monai_unc.runs.ledger import Entries
from monai_unc.runs.records import CaseRecord, RunRecord, hash_files
from monai_unc.runs.saved import read_maps
from monai_unc.scans.read import read_geometry, read_image


def run_entries(folder: RunLayout) -> Entries:
    run = RunRecord.load_if_whole(folder.path / RUN_FILE)
    names = [name for name in RUN_FILES if name != POLICY_FILE or (run and run.policy_sha256)]
    return Entries(files={name: [] for name in names if (folder.path / name).exists()})


def case_names(folder: RunLayout, case: str, *, in_unrecorded_run: bool) -> list[str]:
    """The files that a case's record accounts for. Without a record, the map that is written first shows that the
    folder is a case's."""
    record = CaseRecord.load_if_whole(folder.record_file(case))
    if record and record.case == case and record.status == "failed":
        return [folder.record_file(case).name]
    if (record and record.case == case) or (in_unrecorded_run and folder.volume_file(case, DEFAULT_MAPS[0]).is_file()):
        maps = (*DEFAULT_MAPS, *OPTIONAL_MAPS, CALIBRATED_MAP)
        copies = folder.nrrd_copies(case, maps) if folder.volume_file(case, maps[0], ".nrrd").exists() else []
        return [path.name for path in (*folder.case_files(case, maps), *copies) if path.exists()]
    return []


def case_entries(folder: RunLayout, case: str, *, in_unrecorded_run: bool) -> Entries:
    files: dict[str, list[str]] = {name: [] for name in case_names(folder, case, in_unrecorded_run=in_unrecorded_run)}
    record, mask = CaseRecord.load_if_whole(folder.record_file(case)), folder.mask_file(case)
    if record is None or mask.name not in files:
        return Entries(case=case, files=files)
    likely = hash_files([mask]) if _fits_its_record(folder, record) else None
    return Entries(case=case, files=files, mask_of=record.mask_origin, likely_mask=likely)


def _fits_its_record(folder: RunLayout, record: CaseRecord) -> bool:
    """The record counts each class's voxels, and the ``.npz`` has the mask wherever the model was sure."""
    try:
        mask = read_image(folder.mask_file(record.case))
        saved = read_maps(folder.saved_file(record.case))
        if not mask.geometry.matches(read_geometry(folder.volume_file(record.case, DEFAULT_MAPS[0]))):
            return False
    except UncertaintyError:
        return False
    masks = ClassMasks(mask.data[0] if len(mask.data) == 1 else mask.data, record.class_labels)
    if [masks.count(name) for name in masks.names] != [each.voxels for each in record.classes.values()]:
        return False
    held, agreed = masks.any(), saved.maps["one_pass"] < 0.49
    for name, own in zip(masks.names, saved.classes, strict=True):
        stored = own.voxels[own.one_pass_mask]
        if not np.array_equal(np.flatnonzero(masks.within(name, saved.box) & agreed), stored[agreed.ravel()[stored]]):
            return False
    return np.count_nonzero(held[saved.box]) == np.count_nonzero(held)
