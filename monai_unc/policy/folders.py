"""Applying a policy to all the saved cases of a run."""

from pathlib import Path

from monai_unc.errors import UncertaintyError
from monai_unc.policy.saved_masks import flagged_from_disk, judged_from_disk
from monai_unc.policy.stored import Policy
from monai_unc.runs.comparison import differences
from monai_unc.runs.folder import RunFolder, is_whole_volume
from monai_unc.runs.layout import CALIBRATED_MAP, DEFAULT_MAPS, POLICY_FILE, REPORT_FILE, RUN_FILE, TABLE_FILE
from monai_unc.runs.ledger import Owner, in_the_way
from monai_unc.runs.records import CaseRecord, Provenance
from monai_unc.scans.read import read_geometry
from monai_unc.scans.write import write_volume


def check_policy_fits(policy: Policy, run: Provenance) -> None:
    """Scores of another model or recipe are on another scale."""
    if changes := differences(policy, run):
        raise UncertaintyError(
            f"The policy was calibrated with another model or recipe ({changes}); use the same, or calibrate again."
        )


def applied_policy(folder: RunFolder, sha256: str | None) -> Policy | None:
    """The folder's copy of the policy with this hash, if it has one."""
    policy = Policy.load_if_whole(folder.path / POLICY_FILE) if sha256 else None
    return policy if policy and policy.sha256 == sha256 else None


def check_room_for(policy: Policy, folder: RunFolder) -> None:
    """Refuse a folder in which another file of the user's stands where the policy's copy goes."""
    if folder.owner(folder.path / POLICY_FILE) is Owner.USER and not applied_policy(folder, policy.sha256):
        raise in_the_way(folder.path / POLICY_FILE)


def keep_copy(policy: Policy, folder: RunFolder) -> None:
    if not applied_policy(folder, policy.sha256):
        folder.save(folder.path / POLICY_FILE, policy)


def flag_folder(policy: Policy, folder: RunFolder) -> None:
    """Flag a locked folder's saved cases anew, and keep a copy of the policy there."""
    run = folder.run_record()
    check_policy_fits(policy, run)
    check_room_for(policy, folder)
    outdated = [each for each in folder.records() if not (each.is_judged_by(policy.sha256) and _has_map(folder, each))]
    judged = [flagged_from_disk(policy, folder, each) for each in outdated]
    for path in (path for each in judged for path in _map_files(folder, each)):
        if folder.owner(path) is Owner.USER:
            raise in_the_way(path)
    # In this order, an interruption leaves no outdated flags on show, and the next report finishes the job.
    folder.remove(TABLE_FILE, REPORT_FILE)
    keep_copy(policy, folder)
    folder.save(folder.path / RUN_FILE, run.model_copy(update={"policy_sha256": policy.sha256}))
    for record in judged:
        folder.save(folder.record_file(record.case), _with_new_map(policy, folder, record))


def add_missing_risks(folder: RunFolder) -> None:
    """Give the built-in estimate to those cases of a locked folder that an earlier release saved without a policy."""
    for record in folder.records():
        if record.policy_sha256 is None and not record.is_judged_by(None):
            folder.save(folder.record_file(record.case), flagged_from_disk(None, folder, record))


def _map_files(folder: RunFolder, record: CaseRecord) -> dict[Path, Path]:
    """The calibrated map in each of the case's formats, with the file that it takes its grid from."""
    siblings = {ending: folder.volume_file(record.case, DEFAULT_MAPS[0], ending) for ending in (".nii.gz", ".nrrd")}
    return {
        folder.volume_file(record.case, CALIBRATED_MAP, ending): sibling
        for ending, sibling in siblings.items()
        if record.status != "failed" and sibling.is_file()
    }


def _has_map(folder: RunFolder, record: CaseRecord) -> bool:
    return all(folder.owner(path) is Owner.US or is_whole_volume(path) for path in _map_files(folder, record))


def _with_new_map(policy: Policy, folder: RunFolder, record: CaseRecord) -> CaseRecord:
    """Writes the calibrated map, and gives the record its regions. The plain rule needs no mask to flag a case, so a
    case whose volumes are gone just has neither."""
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
