"""The model's mask of a saved case, and what a policy makes of it."""

from dataclasses import replace

import numpy as np

from monai_unc.errors import UncertaintyError
from monai_unc.measures.mask_measures import MaskMeasures, measure_mask
from monai_unc.policy.judge import flagged, judge
from monai_unc.policy.locate import Located
from monai_unc.policy.stored import Policy
from monai_unc.runs.folder import RunFolder
from monai_unc.runs.layout import DEFAULT_MAPS
from monai_unc.runs.records import CaseRecord
from monai_unc.runs.saved import read_features, read_maps
from monai_unc.scans.read import UnreadableScan, read_geometry, read_image
from monai_unc.scans.scan import Geometry


def models_mask(folder: RunFolder, record: CaseRecord) -> tuple[np.ndarray, Geometry]:
    """Labels ``(i, j, k)`` or a channel for each class. Where someone has corrected the mask, the unperturbed pass
    that the ``.npz`` holds stands in for it."""
    try:
        if not folder.is_corrected(folder.mask_file(record.case)):
            mask = read_image(folder.mask_file(record.case))
            return (mask.data[0] if len(mask.data) == 1 else mask.data).astype(np.uint16), mask.geometry
        geometry = read_geometry(folder.volume_file(record.case, DEFAULT_MAPS[0]))
    except UnreadableScan as error:
        raise UncertaintyError(f"{str(error).rstrip('.')}; run the batch again with --resume.") from None
    saved, labels = read_maps(folder.saved_file(record.case)), list(record.class_labels.values())
    voxels = [saved.in_scan(each.voxels[each.one_pass_mask], geometry.shape) for each in saved.classes]
    overlap = any(len(each) > 1 for each in labels) or len(np.unique(np.concatenate(voxels))) < sum(map(len, voxels))
    volumes = np.zeros((len(labels) if overlap else 1, *geometry.shape), np.uint16)
    for number, own in enumerate(voxels):
        volumes[number * overlap].ravel()[own] = 1 if overlap else labels[number][0]
    return volumes if overlap else volumes[0], geometry


def saved_mask(folder: RunFolder, record: CaseRecord) -> tuple[np.ndarray, Geometry]:
    """As `models_mask`, but without the print resolution that a picture's outputs carry, which the model never saw."""
    mask, geometry = models_mask(folder, record)
    spacing = tuple(record.spacing or geometry.spacing)
    return mask, replace(geometry, affine=geometry.affine * [*np.divide(spacing, geometry.spacing), 1], spacing=spacing)


def measure_saved_mask(folder: RunFolder, record: CaseRecord, shape_side: int) -> MaskMeasures:
    mask, geometry = saved_mask(folder, record)
    return measure_mask(mask, record.class_labels, geometry.upright_affine, record.voxel_ml, shape_side)


def flagged_from_disk(policy: Policy | None, folder: RunFolder, record: CaseRecord) -> CaseRecord:
    """Give a saved case its verdict, without the regions and the map that `judged_from_disk` adds."""
    if policy is None or record.status == "failed":
        return flagged(policy, record, {})
    masks = measure_saved_mask(folder, record, policy.shape_side) if policy.shape_side else None
    return flagged(policy, record, read_features(folder.saved_file(record.case)), masks)


def judged_from_disk(policy: Policy | None, folder: RunFolder, record: CaseRecord) -> Located:
    """Judge a saved case that has not failed."""
    path = folder.saved_file(record.case)
    return judge(policy, record, *saved_mask(folder, record), read_maps(path), read_features(path))
