"""The layout of a run folder: the names of its files, and a safe and unique name for each case."""

import hashlib
import os
import re
import unicodedata
from collections import Counter
from collections.abc import Container, Iterable
from dataclasses import replace
from pathlib import Path

from monai_unc.files import printable
from monai_unc.scans.case import Case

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
        name = f"{name.encode()[: _MAX_NAME_BYTES - 9].decode(errors='ignore')}_{_digest(text)}"
    return f"{name}_" if name.lower() in (*RUN_FILES, LESIONS_FILE, SET_ASIDE) else name


def name_cases(cases: list[Case]) -> list[Case]:
    """Give each case a safe name that no other has.

    Cases that share a name get their folders in front (``site_a_scan``), or else their file's ending or series'
    identity behind, or else a hash.
    """
    names = [safe_name(case.name) for case in cases]
    clashing: dict[str, list[int]] = {}
    for index in _clashes(names):
        clashing.setdefault(names[index].casefold(), []).append(index)
    for indices in clashing.values():
        paths = [cases[index].files[0] for index in indices]
        common = os.path.commonpath([path.parent for path in paths])
        for index, path in zip(indices, paths, strict=True):
            folders, name = path.parent.relative_to(common).parts, cases[index].name
            if cases[index].series and name in folders:  # it is named after one of them
                folders = folders[: folders.index(name)]
            names[index] = safe_name("_".join([*folders, name]))
    for index in _clashes(names):
        ending = (cases[index].identity or "")[:8] or cases[index].files[0].name.removeprefix(cases[index].name)
        names[index] = safe_name(f"{names[index]}_{ending.strip('._').replace('.', '_')}")
    for index in _clashes(names):
        given = f"Found(name={cases[index].name!r}, files={cases[index].files!r})"  # stored names came from this text
        names[index] = safe_name(f"{names[index]}_{_digest(given)}")
    return [replace(case, name=name) for name, case in zip(names, cases, strict=True)]


def with_digest(case: Case, taken: Container[str]) -> Case:
    """Add a hash of the case's path to its name, and hash again while that is among the casefolded ``taken``."""
    digest = _digest((case.identity or "") + str(case.files[0]))
    while (name := safe_name(f"{case.name}_{digest}")).casefold() in taken:
        digest = _digest(digest)
    return replace(case, name=name)


def _clashes(names: list[str]) -> list[int]:
    """Return the indices of the names that occur more than once.

    macOS and Windows take names that differ only in case for one folder, so those count as the same.
    """
    counts = Counter(name.casefold() for name in names)
    return [index for index, name in enumerate(names) if counts[name.casefold()] > 1]


def _digest(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:8]
