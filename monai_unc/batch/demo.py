"""The demo: the embedded model on the scans that ship with the package."""

from pathlib import Path

from monai_unc.batch.run import run_batch
from monai_unc.cases.find import find_cases
from monai_unc.errors import UncertaintyError
from monai_unc.resources import BUNDLES, DEMO_SCANS
from monai_unc.runs.folder import RunFolder
from monai_unc.runs.records import CaseRecord


def run_demo(output: Path) -> list[CaseRecord]:
    """Replaces an earlier demo's results, and nobody else's."""
    folder = RunFolder(output)
    names = {case.name for case in find_cases(DEMO_SCANS)}
    earlier = filter(None, (CaseRecord.load_if_whole(folder.record_file(name)) for name in folder.case_names()))
    if any(each.case not in names or Path(each.source).parent.name != DEMO_SCANS.name for each in earlier):
        raise UncertaintyError(f"{output} holds results that are not the demo's; choose another folder.")
    policy = BUNDLES / "hippocampus" / "policy.json"
    run_batch(BUNDLES / "hippocampus", DEMO_SCANS, output, policy=policy, overwrite=True)
    return list(folder.records())
