"""The layout of a run folder: the names of its files, and which names are safe for a case's folder."""

import hashlib
import os
import re
import unicodedata
from collections.abc import Iterable
from pathlib import Path

from monai_unc.files import printable

RUN_FILE = "run.json"
TABLE_FILE = "scores.csv"
LESIONS_FILE = "lesions.csv"
EVALUATION_FILE = "evaluation.json"
REPORT_FILE = "report.html"
POLICY_FILE = "applied_policy.json"
DECISIONS_FILE = "review_decisions.json"
RUN_FILES = (RUN_FILE, TABLE_FILE, EVALUATION_FILE, REPORT_FILE, POLICY_FILE, DECISIONS_FILE)
#: The folder that keeps the files which had to make way, and which may hold someone's work.
SET_ASIDE = "set_aside"
#: Within a case's folder.
DICOM_FOLDER = "dicom"
#: Within a case's folder. It keeps every correction that was ever read, and nothing is deleted from it.
CORRECTIONS_FOLDER = "corrections"
LEDGER_FILE = ".monai_unc.json"
#: The ledger of a release has another name, so that its folder is not taken for a run's.
RELEASE_LEDGER_FILE = ".monai_unc_release.json"
LOCK_FILE = ".monai_unc.lock"

#: Every case's volumes have the first. They also have the second where NIfTI cannot hold the scan's grid.
VOLUME_ENDINGS = (".nii.gz", ".nrrd")
DEFAULT_MAPS = ("uncertainty", "error_probability")
OPTIONAL_MAPS = ("mean", "std", "entropy", "mutual_information", "range")
#: The map that a policy adds.
CALIBRATED_MAP = "calibrated_error"

_MAX_NAME_BYTES = 150  # leaves room for the longest ending within a file name's 255


class RunLayout:
    """The paths of each case's files in a run folder. It does not touch the disk."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def volume_file(self, case: str, kind: str, ending: str = ".nii.gz") -> Path:
        return self.path / case / f"{case}_{kind}{ending}"

    def mask_file(self, case: str) -> Path:
        return self.volume_file(case, "seg")

    def mask_files(self, case: str) -> list[Path]:
        """List the paths of the mask and of its NRRD copy, whether or not they exist."""
        return [self.mask_file(case), *self.nrrd_copies(case, ())]

    def nrrd_copies(self, case: str, maps: Iterable[str]) -> list[Path]:
        """List the NRRD copies of the mask and maps. A case has them only where NIfTI cannot hold its scan's grid."""
        return [self.volume_file(case, kind, ".nrrd") for kind in ("seg", *maps)]

    def slicer_file(self, case: str) -> Path:
        return self.path / case / f"{case}.seg.nrrd"

    def correction_file(self, case: str) -> Path:
        return self.path / case / f"{case}_correction.json"

    def corrected_copy(self, case: str, ending: str = ".nii.gz") -> Path:
        """Return where a corrected mask is kept in the model's form. It is hidden, so that nobody edits this copy."""
        return self.path / case / f".corrected{ending}"

    def kept_correction(self, case: str, mask_id: str) -> Path:
        return self.path / case / CORRECTIONS_FOLDER / f"{mask_id}.nii.gz"

    def models_mask_copy(self, case: str, ending: str = ".nii.gz") -> Path:
        """Return where the model's own mask is put once its file was corrected in place."""
        return self.volume_file(case, "model_seg", ending)

    def record_file(self, case: str) -> Path:
        return self.path / case / f"{case}.json"

    def saved_file(self, case: str) -> Path:
        return self.path / case / f"{case}.npz"

    def slices_file(self, case: str) -> Path:
        return self.path / case / f"{case}_views.json"

    def preview_file(self, case: str) -> Path:
        return self.path / case / f"{case}_preview.png"

    def result_files(self, case: str, maps: Iterable[str]) -> list[Path]:
        """List the files that a case needs to be complete, unless it has failed. Its record comes first."""
        volumes = [self.volume_file(case, kind) for kind in ("seg", *maps)]
        return [self.record_file(case), self.saved_file(case), *volumes]

    def case_files(self, case: str, maps: Iterable[str]) -> list[Path]:
        """List a case's `result_files` and its pictures."""
        return [*self.result_files(case, maps), self.slices_file(case), self.preview_file(case)]


def safe_name(text: str) -> str:
    """Turn text into a name that means one visible folder on any system, and nothing above it."""
    name = unicodedata.normalize("NFC", printable(text)).replace("\N{NO-BREAK SPACE}", " ")
    name = re.sub(r'[\x00-\x1f\x7f/\\:*?"<>|]|^[. ]|[. ]$', "_", name) or "_"
    if len(name.encode()) > _MAX_NAME_BYTES:
        name = f"{name.encode()[: _MAX_NAME_BYTES - 9].decode(errors='ignore')}_{short_hash(text)}"
    return f"{name}_" if name.lower() in (*RUN_FILES, LESIONS_FILE, SET_ASIDE) else name


def short_hash(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:8]
