"""From a case's mask and saved maps to its calibrated error map and its regions."""

from collections.abc import Iterator
from dataclasses import dataclass

import nibabel as nib
import numpy as np

from monai_unc.measures.boxes import box_around
from monai_unc.measures.class_masks import ClassMasks
from monai_unc.measures.mask_measures import MaskMeasures
from monai_unc.policy.error_map import ClassErrors, by_samples, with_policy
from monai_unc.policy.regions import SuspectRegion, find_regions
from monai_unc.policy.stored import Policy
from monai_unc.policy.voxel_inputs import MaskOnScan, class_inputs
from monai_unc.runs.records import CaseRecord, RegionRecord
from monai_unc.runs.saved import SavedMaps
from monai_unc.scans.scan import Geometry


@dataclass(frozen=True, eq=False)
class Located:
    """``record`` has the regions. ``calibrated_error`` is float32 ``(i, j, k)``, and None without a policy."""

    record: CaseRecord
    regions: list[SuspectRegion]
    calibrated_error: np.ndarray | None


def locate(
    record: CaseRecord,
    mask: np.ndarray,
    geometry: Geometry,
    saved: SavedMaps,
    policy: Policy | None = None,
    measures: MaskMeasures | None = None,
) -> Located:
    """
    Args:
        record: with the policy's verdict.
        measures: of the mask, for a policy that keeps shapes. Another policy has nothing to add to the samples.
    """
    on_scan = MaskOnScan(
        ClassMasks(mask, record.class_labels), geometry.upright_affine, saved.box, saved.maps["one_pass"]
    )
    flagged = [name for name, each in record.classes.items() if each.review]
    classes, calibrated = by_samples(on_scan, saved), None
    if policy:
        calibrated = np.zeros(geometry.shape, np.float32)
        calibrated[saved.box] = saved.maps["error_probability"]
        if measures:
            classes = _calibrated(classes, calibrated, on_scan, measures, policy, record)
    regions = find_regions(on_scan, classes, flagged)
    listed = [_as_record(each, geometry, record.voxel_ml) for each in regions]
    return Located(record.model_copy(update={"regions": listed}), regions, calibrated)


def _calibrated(
    sampled: Iterator[ClassErrors],
    total: np.ndarray,
    mask: MaskOnScan,
    measures: MaskMeasures,
    policy: Policy,
    record: CaseRecord,
) -> Iterator[ClassErrors]:
    """One class at a time. Their chances take the place of what ``total`` holds: the largest, or in the background
    their sum, if a voxel can have only one class."""
    others = [each.evidence for each in policy.other_cases(record) if each.evidence and not each.empty]
    flat, replaced = total.ravel(), np.zeros(total.size, bool)
    adds = ~mask.classes.any().ravel() if mask.classes.are_exclusive else np.zeros(total.size, bool)
    for errors in sampled:
        if inputs := class_inputs(errors.name, mask, measures, others):
            errors = with_policy(errors, inputs, policy, total.shape)
        before = flat[errors.voxels] * replaced[errors.voxels]
        both = np.where(adds[errors.voxels], before + errors.chance, np.maximum(before, errors.chance))
        flat[errors.voxels] = both.clip(0, 1)
        replaced[errors.voxels] = True
        yield errors


def _as_record(region: SuspectRegion, geometry: Geometry, voxel_ml: float | None) -> RegionRecord:
    centre = [int(each) for each in np.unravel_index(region.centre, geometry.shape)]
    box = box_around(np.unravel_index(region.voxels, geometry.shape))
    in_mm = nib.affines.apply_affine(geometry.affine, centre).round(2).tolist()
    return RegionRecord(
        kind=region.kind,
        class_name=region.class_name,
        voxels=len(region.voxels),
        volume_ml=None if voxel_ml is None else round(len(region.voxels) * voxel_ml, 6),
        centre_voxel=centre,
        centre_mm=None if voxel_ml is None else in_mm,
        box=[(side.start, side.stop) for side in box],
    )
