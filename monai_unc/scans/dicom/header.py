"""What a DICOM file's header says about the series that it belongs to. Nothing here keeps a patient's name or ID."""

import hashlib
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, lru_cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

from monai_unc.files.extras import require

DAMAGED = "DICOM files that are damaged or cut short"
LOCALISERS = "DICOM localisers"
NO_IMAGES = "DICOM objects that are no CT or MR images"

_ENDINGS = (".dcm", ".dicom", ".ima")
#: Classic, enhanced and legacy converted CT and MR.
_IMAGE_CLASSES = {f"1.2.840.10008.5.1.4.1.1.{each}" for each in ("2", "2.1", "2.2", "4", "4.1", "4.4")}
_PRIVATE_FIELDS = ("PatientName", "PatientID", "PatientBirthDate", "AccessionNumber")
_FIELDS = [
    *("SpecificCharacterSet", "ImageType", "SOPClassUID", "SOPInstanceUID", "Modality", "SeriesDescription"),
    *("ProtocolName", "StudyInstanceUID", "SeriesInstanceUID", "SeriesNumber", "ImagePositionPatient", "Rows"),
    *("NumberOfFrames", *_PRIVATE_FIELDS),
]
_DATE = r"\d{6,}|\d{1,4}[-./]\d\d?[-./]\d{2,4}"


class Header(NamedTuple):
    """
    Attributes:
        study, series, instance: hashes, because a UID often holds a date. Empty where the file has no such UID.
        left_out: why the file is no part of a scan, if it is none.
    """

    left_out: str = ""
    study: str = ""
    series: str = ""
    instance: str = ""
    number: str = ""
    description: str = ""
    position: str = ""
    is_multiframe: bool = False


def is_dicom(path: Path) -> bool:
    """By its content or else its ending. Old files lack the preamble, and begin with an element of group 2 or 8."""
    if not path.is_file():  # a pipe would block
        return False
    try:
        with path.open("rb") as stream:
            start = stream.read(132)
    except OSError:
        return False
    bare = start[:2] in (b"\2\0", b"\x08\0") and start[3:4] == b"\0" and b"1.2.840." in start
    return start[128:] == b"DICM" or bare or path.suffix.lower() in _ENDINGS


@contextmanager
def quietly() -> Iterator[None]:
    """pydicom warns of each value that breaks the standard, and quotes it."""
    require("pydicom", "dicom", "DICOM")
    with warnings.catch_warnings(action="ignore"):
        yield


def read_dataset(path: Path, **options: Any) -> Any:
    import pydicom

    dataset = pydicom.dcmread(path, force=True, **options)
    if "TransferSyntaxUID" not in dataset.file_meta:
        implicit = dataset.original_encoding[0]
        uids = pydicom.uid
        dataset.file_meta.TransferSyntaxUID = uids.ImplicitVRLittleEndian if implicit else uids.ExplicitVRLittleEndian
    return dataset


def read_header(path: Path) -> Header:
    """A watched folder is listed again and again, so unchanged files are remembered."""
    if not _has_pydicom():  # other scans beside it still run
        return Header('DICOM files, which need the dicom extra: pip install ".[dicom]"')
    try:
        status = path.stat()
    except OSError:
        return Header(DAMAGED)
    return _header(path, status.st_size, status.st_ctime_ns)


@cache
def _has_pydicom() -> bool:
    return find_spec("pydicom") is not None


@lru_cache(maxsize=2**16)
def _header(path: Path, *_stamp: int) -> Header:
    with quietly():
        try:
            return _header_of(read_dataset(path, stop_before_pixels=True, specific_tags=_FIELDS))
        except Exception:  # a damaged file raises a dozen kinds
            return Header(DAMAGED)


def _header_of(dataset: Any) -> Header:
    kind = dataset.get("SOPClassUID") or dataset.file_meta.get("MediaStorageSOPClassUID")
    modality = dataset.get("Modality")
    if kind not in _IMAGE_CLASSES and (kind or modality not in ("CT", "MR")):
        return Header(NO_IMAGES if modality or (kind and kind.name != kind) else DAMAGED)
    if not dataset.get("Rows"):
        return Header(DAMAGED)
    if "LOCALIZER" in (dataset.get("ImageType") or ""):
        return Header(LOCALISERS)

    def digest(name: str) -> str:
        """With the patient's ID, as some anonymisers give everyone the same UIDs."""
        text = f"{dataset.get(name)} {dataset.get('StudyInstanceUID')} {dataset.get('PatientID')}"
        return hashlib.sha256(text.encode()).hexdigest()[:32] if dataset.get(name) else ""

    return Header(
        study=digest("StudyInstanceUID"),
        series=digest("SeriesInstanceUID"),
        instance=digest("SOPInstanceUID"),
        number=str(dataset.get("SeriesNumber") or ""),
        description=_without_the_patient(dataset),
        position=str(dataset.get("ImagePositionPatient") or ""),
        is_multiframe=int(dataset.get("NumberOfFrames") or 1) > 1,
    )


def _without_the_patient(dataset: Any) -> str:
    """The description is free text, into which people type names and dates."""
    text = " ".join(str(dataset.get("SeriesDescription") or dataset.get("ProtocolName") or "").split())
    words = {word for name in _PRIVATE_FIELDS for word in re.split(r"[\^=\s,]+", str(dataset.get(name) or ""))}
    patterns = [
        re.escape(word) if len(word) > 3 else rf"(?<![^\W_]){re.escape(word)}(?![^\W_])"
        for word in sorted(words, key=len, reverse=True)
        if len(word) > 1
    ]
    return re.sub("|".join([*patterns, _DATE]), "*", text, flags=re.IGNORECASE)
