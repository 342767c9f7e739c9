"""Exporting finished cases. A case that cannot be exported keeps its results, and says why."""

import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from monai_unc.errors import UncertaintyError, first_line
from monai_unc.export.dicom import export_dicom, withdraw_dicom
from monai_unc.export.slicer import export_slicer, withdraw_slicer
from monai_unc.export.standing import Standing, standing_of
from monai_unc.files.extras import require
from monai_unc.files.write import WriteError
from monai_unc.runs.folder import RunFolder
from monai_unc.runs.records import CaseRecord


class Export(NamedTuple):
    """``copies`` names what a user may have taken from the run folder, where we cannot bring it up to date."""

    title: str
    make: Callable[[RunFolder, CaseRecord, Standing], None]
    withdraw: Callable[[RunFolder, CaseRecord], None]
    copies: str


EXPORTS = {
    "dicom": Export("DICOM", export_dicom, withdraw_dicom, "Any copies already sent to a PACS"),
    "slicer": Export("Slicer", export_slicer, withdraw_slicer, "Any copies already passed on"),
}


def choose_exports(given: str | Sequence[str] | None) -> list[str]:
    names = given.replace(",", " ").split() if isinstance(given, str) else list(map(str, given or ()))
    for name in map(str.lower, names):
        if name not in EXPORTS:
            raise UncertaintyError(f"export holds {name!r}, but takes only {' and '.join(EXPORTS)}.")
        if name == "dicom":
            require("highdicom", "dicom", "Exporting DICOM")
    return sorted(set(map(str.lower, names)))


def export_case(folder: RunFolder, record: CaseRecord, kinds: Sequence[str]) -> CaseRecord:
    """Bring these exports up to date in a locked folder, and return the record as it now stands there."""
    notes = {}
    if kinds and record.status != "failed":
        standing = standing_of(folder, record)
        notes = {kind: note for kind in kinds if (note := _update(EXPORTS[kind], folder, record, standing))}
    if notes == record.export_notes:
        return record
    earlier = record.export_notes.values()
    changes = {
        field: [*(sentence for sentence in getattr(record, field) if sentence not in earlier), *notes.values()]
        for field in ("notes", "reasons")
    }
    record = record.model_copy(update=changes | {"export_notes": notes})
    folder.save(folder.record_file(record.case), record)
    return record


def _update(export: Export, folder: RunFolder, record: CaseRecord, standing: Standing) -> str | None:
    """Make, renew or withdraw one export, and return what the user must know about it."""
    subject = f"The {export.title} export"
    if standing.is_withdrawn:
        export.withdraw(folder, record)
        return f"{subject} is withdrawn, because {standing.meaning}. {export.copies} are outdated."
    try:
        export.make(folder, record, standing)
    except WriteError:
        raise
    except Exception as error:  # whatever goes wrong here, the case's results are none the worse
        return f"{subject} was not made: {_cause(error)}"
    if standing.is_doubted:
        return f"{subject} holds the model's own mask, but {standing.meaning}. {export.copies} are outdated."
    return None


def _cause(error: Exception) -> str:
    """Word an error as the end of a sentence, without the paths and the header's values that a library may quote."""
    if isinstance(error, UncertaintyError):
        return str(error)
    if isinstance(error, MemoryError):
        return "there was not enough memory."
    if isinstance(error, OSError) and error.strerror:
        return f"a file cannot be read ({error.strerror})."
    return re.sub(r"(?<!\w)['\"].*['\"]", "*", first_line(error)) + "."
