"""The names of a run folder's files."""

from collections.abc import Iterable
from pathlib import Path

RUN_FILE = "run.json"
TABLE_FILE = "scores.csv"
EVALUATION_FILE = "evaluation.json"
REPORT_FILE = "report.html"
POLICY_FILE = "applied_policy.json"
DECISIONS_FILE = "review_decisions.json"
RUN_FILES = (RUN_FILE, TABLE_FILE, EVALUATION_FILE, REPORT_FILE, POLICY_FILE, DECISIONS_FILE)
#: The folder that keeps the files which had to make way, and which may hold someone's work.
SET_ASIDE = "set_aside"
#: Within a case's folder.
DICOM_FOLDER = "dicom"
LEDGER_FILE = ".monai_unc.json"
LOCK_FILE = ".monai_unc.lock"

DEFAULT_MAPS = ("uncertainty", "error_probability")
OPTIONAL_MAPS = ("mean", "std", "entropy", "mutual_information", "range")
#: The map that a policy adds.
CALIBRATED_MAP = "calibrated_error"


class RunLayout:
    """Where each file of a case goes."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def volume_file(self, case: str, kind: str, ending: str = ".nii.gz") -> Path:
        return self.path / case / f"{case}_{kind}{ending}"

    def mask_file(self, case: str) -> Path:
        return self.volume_file(case, "seg")

    def mask_files(self, case: str) -> list[Path]:
        return [self.mask_file(case), *self.nrrd_copies(case, ())]

    def nrrd_copies(self, case: str, maps: Iterable[str]) -> list[Path]:
        """A case has these only where NIfTI cannot hold its scan's grid."""
        return [self.volume_file(case, kind, ".nrrd") for kind in ("seg", *maps)]

    def record_file(self, case: str) -> Path:
        return self.path / case / f"{case}.json"

    def saved_file(self, case: str) -> Path:
        return self.path / case / f"{case}.npz"

    def slices_file(self, case: str) -> Path:
        return self.path / case / f"{case}_views.json"

    def preview_file(self, case: str) -> Path:
        return self.path / case / f"{case}_preview.png"

    def result_files(self, case: str, maps: Iterable[str]) -> list[Path]:
        """What a case that has not failed needs to be complete, its record first."""
        volumes = [self.volume_file(case, kind) for kind in ("seg", *maps)]
        return [self.record_file(case), self.saved_file(case), *volumes]

    def case_files(self, case: str, maps: Iterable[str]) -> list[Path]:
        return [*self.result_files(case, maps), self.slices_file(case), self.preview_file(case)]
