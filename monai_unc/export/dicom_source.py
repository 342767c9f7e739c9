"""The series that a case was read from, as something that new DICOM objects can refer to."""

import hashlib
import re
from dataclasses import dataclass
from typing import Any

from monai_unc.cases.truth import case_of
from monai_unc.errors import UncertaintyError
from monai_unc.runs.folder import hash_input
from monai_unc.runs.records import CaseRecord
from monai_unc.scans.dicom.read import open_stack
from monai_unc.scans.dicom.stack import Stack

MAKER = "monai_unc"

_NEEDED = ("SOPClassUID", "SOPInstanceUID", "SeriesInstanceUID", "StudyInstanceUID", "FrameOfReferenceUID")
#: These may be empty, but must be there. Anonymisers remove them.
_MAY_BE_EMPTY = (
    *("PatientID", "PatientName", "PatientBirthDate", "PatientSex", "StudyID", "StudyDate", "StudyTime"),
    *("AccessionNumber", "ReferringPhysicianName", "PositionReferenceIndicator"),
)


def uid_of(*parts: object) -> str:
    """The same for the same parts, so that a PACS takes an object that is made again for the one that it has."""
    return f"2.25.{int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:16])}"


def short_text(text: str) -> str:
    """Fits a value of at most 64 bytes on one line, in which a backslash would start another."""
    return re.sub(r"[\\\x00-\x1f]", " ", text).encode()[:64].decode(errors="ignore").strip() or "unnamed"


def _share_geometry(dataset: Any) -> None:
    """Some scanners repeat for each frame what highdicom looks for once. The stack has shown it to be the same."""
    if frames := dataset.get("PerFrameFunctionalGroupsSequence"):
        dataset.SharedFunctionalGroupsSequence = dataset.get("SharedFunctionalGroupsSequence") or [type(frames[0])()]
        for name in ("PixelMeasuresSequence", "PlaneOrientationSequence"):
            if name in frames[0]:
                setattr(dataset.SharedFunctionalGroupsSequence[0], name, frames[0].get(name))


@dataclass(frozen=True)
class Source:
    record: CaseRecord
    stack: Stack

    @classmethod
    def of(cls, record: CaseRecord) -> "Source":
        """The first channel's series, on whose grid the results lie."""
        case = case_of(record)
        if hash_input(case) != record.input_sha256:
            raise UncertaintyError("the series has moved or changed since the run.")
        stack = open_stack(case.series[0].files)
        for dataset in stack.datasets:
            dataset.decode()
            for name in ("SOPClassUID", "SOPInstanceUID"):
                setattr(dataset, name, dataset.get(name) or dataset.file_meta.get(f"MediaStorage{name}"))
            if lacking := [name for name in _NEEDED if not dataset.get(name)]:
                raise UncertaintyError(f"the series cannot be referenced without its {' and '.join(lacking)}.")
            for name in _MAY_BE_EMPTY:
                setattr(dataset, name, dataset.get(name))
            dataset.SpecificCharacterSet = "ISO_IR 192"  # our objects take it from here, and hold the classes' names
            _share_geometry(dataset)
        return cls(record, stack)

    @property
    def images(self) -> list[Any]:
        return self.stack.datasets

    @property
    def version(self) -> str:
        return self.record.provenance.versions.get("monai-unc", "unknown")

    @property
    def algorithm(self) -> str:
        model = self.record.provenance.model
        return f"{model.family} {model.weights_sha256[:12]}"

    def identity(self, uid: str, number: int, description: str) -> dict[str, Any]:
        """Each object is a series of its own."""
        return {
            "sop_instance_uid": uid,
            "series_instance_uid": uid_of("series", uid),
            "series_number": 9900 + number,
            "series_description": description,
            "instance_number": 1,
            "manufacturer": MAKER,
            "manufacturer_model_name": MAKER,
            "software_versions": self.version,
            "device_serial_number": self.record.provenance.model.weights_sha256[:12],
        }
