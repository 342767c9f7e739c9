"""The names of a run's files and maps, and which names are safe for a case's folder."""

import hashlib
import os
import re
import unicodedata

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


def safe_name(text: str) -> str:
    """Turn text into a name that means one visible folder on any system, and nothing above it."""
    name = unicodedata.normalize("NFC", printable(text)).replace("\N{NO-BREAK SPACE}", " ")
    name = re.sub(r'[\x00-\x1f\x7f/\\:*?"<>|]|^[. ]|[. ]$', "_", name) or "_"
    if len(name.encode()) > _MAX_NAME_BYTES:
        name = f"{name.encode()[: _MAX_NAME_BYTES - 9].decode(errors='ignore')}_{short_hash(text)}"
    return f"{name}_" if name.lower() in (*RUN_FILES, LESIONS_FILE, SET_ASIDE) else name


def short_hash(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:8]
