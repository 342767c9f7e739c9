"""Applying a policy to the saved cases of a run, and noticing when the run has drifted from the calibration scans."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from monai_unc.errors import UncertaintyError
from monai_unc.io.read import read_geometry
from monai_unc.io.scan import Geometry
from monai_unc.io.write import write_volume
from monai_unc.metrics.shapes import MaskMeasures
from monai_unc.quality.evidence import count_patients
from monai_unc.quality.judge import flagged, judge, measure_judged
from monai_unc.quality.locate import Located
from monai_unc.quality.policy import Policy, check_policy_fits
from monai_unc.quality.structures import check_narrower
from monai_unc.records.names import CALIBRATED_MAP, DEFAULT_MAPS, POLICY_FILE
from monai_unc.records.results import CaseRecord
from monai_unc.records.saved import read_features, read_maps
from monai_unc.runs.folder import RunFolder, is_whole_volume
from monai_unc.runs.ledger import Owner, in_the_way
from monai_unc.runs.masks import models_mask

#: A run has drifted if so many unfamiliar scans have a lower chance than this, and are at least this many.
_DRIFT_CHANCE, _FEWEST_UNFAMILIAR = 0.01, 5


def saved_mask(folder: RunFolder, record: CaseRecord) -> tuple[np.ndarray, Geometry]:
    """Read `models_mask`, without the print resolution that a picture's outputs carry, which the model never saw."""
    mask, geometry = models_mask(folder, record)
    spacing = tuple(record.spacing or geometry.spacing)
    return mask, replace(geometry, affine=geometry.affine * [*np.divide(spacing, geometry.spacing), 1], spacing=spacing)


def measure_saved_mask(folder: RunFolder, record: CaseRecord, shape_side: int) -> MaskMeasures:
    return measure_judged(record, *saved_mask(folder, record), shape_side)


def flagged_from_disk(policy: Policy | None, folder: RunFolder, record: CaseRecord) -> CaseRecord:
    """Give a saved case its verdict, without the regions and the map that `judged_from_disk` adds."""
    if policy is None or record.status == "failed":
        return flagged(policy, record, {})
    masks = (
        measure_saved_mask(folder, record.about(policy.structures), policy.shape_side) if policy.shape_side else None
    )
    return flagged(policy, record, read_features(folder.saved_file(record.case)), masks)


def judged_from_disk(policy: Policy | None, folder: RunFolder, record: CaseRecord) -> Located:
    """Judge a saved case that has not failed."""
    path = folder.saved_file(record.case)
    return judge(policy, record, *saved_mask(folder, record), read_maps(path), read_features(path))


def applied_policy(folder: RunFolder, sha256: str | None) -> Policy | None:
    """Load the folder's copy of the policy with this hash, if it has one."""
    policy = Policy.load_if_whole(folder.path / POLICY_FILE) if sha256 else None
    return policy if policy and policy.sha256 == sha256 else None


def check_room_for(policy: Policy, folder: RunFolder) -> None:
    """Refuse a folder in which another file of the user's stands where the policy's copy goes."""
    if folder.owner(folder.path / POLICY_FILE) is Owner.USER and not applied_policy(folder, policy.sha256):
        raise in_the_way(folder.path / POLICY_FILE)


def keep_copy(policy: Policy, folder: RunFolder) -> None:
    """Save a copy of the policy in the folder, unless it is there already."""
    if not applied_policy(folder, policy.sha256):
        folder.save(folder.path / POLICY_FILE, policy)


def flag_folder(policy: Policy, folder: RunFolder) -> None:
    """Flag a locked folder's saved cases anew, and keep a copy of the policy there."""
    run = folder.run_record()
    check_policy_fits(policy, run)
    check_narrower(policy.structures, run.structures)
    check_room_for(policy, folder)
    run = run.model_copy(update={"policy_sha256": policy.sha256, "structures": policy.structures})
    outdated = [record for record in folder.records() if not (record.is_judged_as(run) and _has_map(folder, record))]
    judged = [flagged_from_disk(policy, folder, record) for record in outdated]
    for record in judged:
        for path in _map_files(folder, record):
            if folder.owner(path) is Owner.USER:
                raise in_the_way(path)
    # In this order, an interruption leaves no outdated flags on show, and the next report finishes the job.
    folder.remove_summaries()
    keep_copy(policy, folder)
    folder.save_run(run)
    for record in judged:
        folder.save(folder.record_file(record.case), _with_new_map(policy, folder, record))


def add_missing_risks(folder: RunFolder) -> None:
    """Give the built-in estimate to those cases of a locked folder that have no policy and an outdated verdict."""
    run = folder.run_record()
    for record in folder.records():
        if not (run.policy_sha256 or record.policy_sha256 or record.is_judged_as(run)):
            judged = flagged(None, record.about(run.structures), {})
            if record.provenance.structures != run.structures and record.status != "failed":
                judged = judged_from_disk(None, folder, judged).record  # with the regions of these structures
            folder.save(folder.record_file(record.case), judged)


def _map_files(folder: RunFolder, record: CaseRecord) -> dict[Path, Path]:
    """Return the calibrated map's path in each of the case's formats, with the file that it takes its grid from."""
    siblings = {ending: folder.volume_file(record.case, DEFAULT_MAPS[0], ending) for ending in (".nii.gz", ".nrrd")}
    return {
        folder.volume_file(record.case, CALIBRATED_MAP, ending): sibling
        for ending, sibling in siblings.items()
        if record.status != "failed" and sibling.is_file()
    }


def _has_map(folder: RunFolder, record: CaseRecord) -> bool:
    return all(folder.owner(path) is Owner.US or is_whole_volume(path) for path in _map_files(folder, record))


def _with_new_map(policy: Policy, folder: RunFolder, record: CaseRecord) -> CaseRecord:
    """Write a case's calibrated map, and return its record with the regions.

    The plain rule needs no mask to flag a case, so a case whose volumes are gone just has neither.
    """
    if record.status == "failed":
        return record
    folder.ledger(record.case).remove(*_map_files(folder, record))
    try:
        located = judged_from_disk(policy, folder, record)
        grids = {path: read_geometry(sibling) for path, sibling in _map_files(folder, record).items()}
    except UncertaintyError:
        return record.model_copy(update={"regions": []})
    assert located.calibrated_error is not None
    for path, geometry in grids.items():
        with folder.writing(path) as staged:
            write_volume(staged, located.calibrated_error, geometry)
    return located.record


def drift_warning(policy: Policy, records: Sequence[CaseRecord]) -> str | None:
    """Return a warning if more cases are unfamiliar than all but one in a hundred policies would find by chance.

    A policy's own rate varies with its calibration patients, so the count is beta-binomial.
    """
    is_unfamiliar = [record.unfamiliar for record in records if record.unfamiliar is not None]
    count, total = sum(is_unfamiliar), len(is_unfamiliar)
    patients = count_patients(policy.cases)
    ranks = max(int(policy.false_alarm * (patients + 1)), 1)
    from scipy import stats  # this takes long to import, and a run without a policy never needs it

    chance = stats.betabinom.sf(count - 1, total, ranks, patients + 1 - ranks)
    if count < _FEWEST_UNFAMILIAR or not chance < _DRIFT_CHANCE:
        return None
    return (
        f"{count} of {total} scans are unfamiliar, far more than chance allows, so the scanner, protocol "
        "or patients have probably changed. Check some of their masks. If they are good, calibrate again with this "
        "run added: monai-unc calibrate EARLIER_RUN THIS_RUN."
    )
