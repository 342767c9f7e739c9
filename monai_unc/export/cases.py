"""Exporting finished cases. A case that cannot be exported keeps its results, and says why."""

from collections.abc import Sequence

from monai_unc.errors import UncertaintyError
from monai_unc.export.dicom import export_dicom
from monai_unc.export.slicer import export_slicer
from monai_unc.files.extras import require
from monai_unc.files.write import WriteError
from monai_unc.runs.folder import RunFolder
from monai_unc.runs.records import CaseRecord

EXPORTS = {"dicom": ("DICOM", export_dicom), "slicer": ("Slicer", export_slicer)}


def choose_exports(given: str | Sequence[str] | None) -> list[str]:
    names = given.replace(",", " ").split() if isinstance(given, str) else list(map(str, given or ()))
    for name in (each.lower() for each in names):
        if name not in EXPORTS:
            raise UncertaintyError(f"export holds {name!r}, but takes only {' and '.join(EXPORTS)}.")
        if name == "dicom":
            require("highdicom", "dicom", "Exporting DICOM")
    return sorted({each.lower() for each in names})


def export_case(folder: RunFolder, record: CaseRecord, kinds: Sequence[str]) -> CaseRecord:
    """Bring these exports up to date in a locked folder, and return the record as it now stands there."""
    problems = {}
    for kind in kinds if record.status != "failed" else ():
        title, export = EXPORTS[kind]
        try:
            export(folder, record)
        except WriteError:
            raise
        except UncertaintyError as error:
            problems[kind] = f"The {title} export was not made: {error}"
        except Exception as error:  # highdicom's own message may quote the header
            problems[kind] = f"The {title} export was not made: it could not be encoded ({type(error).__name__})."
    if problems == record.export_notes:
        return record
    earlier = record.export_notes.values()
    changes = {
        name: [*(each for each in getattr(record, name) if each not in earlier), *problems.values()]
        for name in ("notes", "reasons")
    }
    record = record.model_copy(update=changes | {"export_notes": problems})
    folder.save(folder.record_file(record.case), record)
    return record
