"""The series that a case was read from, as something that new DICOM objects can refer to.

Its headers may break the standard, so each field that our objects copy from them is first mended, or else emptied.
"""

import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from datetime import date
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from monai_unc.errors import UncertaintyError
from monai_unc.files import hash_json
from monai_unc.io.case import hash_input
from monai_unc.io.dicom.header import frame_value
from monai_unc.io.dicom.read import open_stack
from monai_unc.io.dicom.stack import Frame, Stack
from monai_unc.io.read import UnreadableScan
from monai_unc.records.results import CaseRecord
from monai_unc.runs.masks import case_of
from monai_unc.runs.sharing import without_folders

MAKER = "monai_unc"

_SERIES_UIDS = ("SeriesInstanceUID", "StudyInstanceUID", "FrameOfReferenceUID")
_IMAGE_UIDS = ("SOPClassUID", "SOPInstanceUID")
_SINGLE_FRAME_CLASS = "1.2.840.10008.5.1.4.1.1.4"

#: How far from unit length and from a right angle the validator dciodvfy lets direction cosines be.
_COSINE_TOLERANCE = 1e-4

#: For each kind of text in our objects, how long a value may be.
_MOST_BYTES = {"SH": 16, "LO": 64, "PN": 64, "ST": 1024, "UT": 2**32 - 2}


def short_text(text: str) -> str:
    """Fit text into a value of at most 64 bytes."""
    return _one_value(text).encode(errors="replace")[:64].decode(errors="ignore").strip()


def _one_value(text: str) -> str:
    """Blank out control characters, and the backslash that would start another value."""
    return re.sub(r"[\\\x00-\x1f\x7f-\x9f]", " ", text).strip()


def _identifier(text: str, length: int = 64) -> str:
    """Clean an identifier, or empty it if it is too long, because a part of it could be someone else's."""
    return _one_value(text) if len(_one_value(text)) <= length else ""


def _name(text: str) -> str:
    """Clean a person's name, keeping up to three spellings of five components and 64 characters each."""
    spellings = _one_value(text).split("=")[:3]
    return "=".join("^".join(spelling.split("^")[:5])[:64] for spelling in spellings)


def _date(text: str) -> str:
    """Write a date as ``YYYYMMDD``. It must begin with the year, since 01.02.1970 may be in either of two months."""
    parts = re.fullmatch(r"([12]\d{3})[-./ ]?(\d\d)[-./ ]?(\d\d)", text)
    return f"{date(*map(int, parts.groups())):%Y%m%d}" if parts else ""


def _time(text: str) -> str:
    """Write a time as ``HHMMSS.FFFFFF``, as far as it is given, or return nothing if it is invalid."""
    digits = re.sub(r"^(\d):", r"0\1", text).replace(":", "")
    valid = re.fullmatch(r"(([01]\d|2[0-3])([0-5]\d([0-5]\d(\.\d{1,6})?)?)?)((?<=\.\d{6})\d+)?", digits)
    return valid[1] if valid else ""


def _age(text: str) -> str:
    return text.upper().zfill(4) if re.fullmatch(r"\d{1,3}[DWMY]", text.upper()) else ""


def _positive_number(text: str) -> str:
    return f"{float(text):g}" if 0 < float(text) < float("inf") else ""


def _one_of(*words: str) -> Callable[[str], str]:
    """Make a mender that takes these words or their first letters, in any case, and gives the letter."""
    letters = {spelling: word[0] for word in words for spelling in (word, word[0])}
    return lambda text: letters.get(text.upper(), "")


#: The function that mends each field. These fields must be present, but may be empty.
_REQUIRED: dict[str, Callable[[str], str]] = {
    "PatientName": _name,
    "PatientID": _identifier,
    "PatientBirthDate": _date,
    "PatientSex": _one_of("MALE", "FEMALE", "OTHER"),
    "StudyID": partial(_identifier, length=16),
    "StudyDate": _date,
    "StudyTime": _time,
    "AccessionNumber": partial(_identifier, length=16),
    "ReferringPhysicianName": _name,
    "PositionReferenceIndicator": short_text,
    "Laterality": _one_of("LEFT", "RIGHT"),
}
#: These are left out if they are empty.
_OPTIONAL: dict[str, Callable[[str], str]] = {
    "IssuerOfPatientID": _identifier,
    "PatientAge": _age,
    "PatientSize": _positive_number,
    "PatientWeight": _positive_number,
    "StudyDescription": short_text,
    "LossyImageCompression": lambda text: "01" if int(text) else "00",
}


def _mended_fields(header: Any) -> dict[str, str]:
    """Give valid values, by keyword, for the fields that file an object under this image's patient and study."""
    fields = {keyword: _mended(header, keyword, mend) for keyword, mend in _REQUIRED.items()}
    fields |= {keyword: value for keyword, mend in _OPTIONAL.items() if (value := _mended(header, keyword, mend))}
    if _mended(header, "PatientIdentityRemoved", str.upper) == "YES":
        fields["PatientIdentityRemoved"] = "YES"
        fields["DeidentificationMethod"] = _mended(header, "DeidentificationMethod", short_text) or "As in the source"
    return fields


def fit_character_set(dataset: Any, header: Any) -> None:
    """Change an object from UTF-8 to its source's character set, if only that keeps its fields within their lengths.

    The standard counts characters, but dciodvfy counts bytes, and a Cyrillic or Greek letter takes two in UTF-8.
    """
    from pydicom.charset import python_encoding

    texts = [(element.VR, str(element.value)) for element in dataset.iterall() if element.VR in _MOST_BYTES]
    if all(len(text.encode()) <= _MOST_BYTES[kind] for kind, text in texts):
        return
    stated = str(header.get("SpecificCharacterSet"))
    with suppress(KeyError, UnicodeEncodeError):
        "".join(text for _, text in texts).encode(python_encoding[stated])
        dataset.SpecificCharacterSet = stated


def _stated_number(header: Any, keyword: str) -> str:
    """Give a field's digits, or nothing if it holds no whole number."""
    return _mended(header, keyword, lambda text: str(int(text)))


def _mended(header: Any, keyword: str, mend: Callable[[str], str]) -> str:
    """Return a header's field as text that ``mend`` has made valid, or nothing if that cannot be done."""
    try:
        element = header[keyword]
        if element.is_empty or element.VR == "SQ" or isinstance(element.value, bytes):
            return ""
        return mend(" ".join(map(str, element.value if element.VM > 1 else [element.value])).strip())
    except Exception:  # the field is absent, pydicom cannot convert it, or it is no date or number
        return ""


def uid_of(*parts: object) -> str:
    """Derive a UID from these parts, so that a PACS takes an object that is made again for the one that it has."""
    return f"2.25.{int(hash_json(parts)[:32], 16)}"


def _decimals(numbers: Any) -> list[str]:
    """Write numbers as exactly as the 16 characters of a decimal string allow."""
    from pydicom.valuerep import format_number_as_ds

    return [format_number_as_ds(float(number)) for number in np.ravel(numbers)]


def _orientation(header: Any, frame: Frame) -> np.ndarray:
    """Give a frame's direction cosines as its header states them, or the nearest valid ones if those are not.

    OHIF shows a map only if its cosines equal those of the lowest slice to the last digit.
    """
    per_frame = (header.get("PerFrameFunctionalGroupsSequence") or [])[frame.number : frame.number + 1]
    groups = [*per_frame, *(header.get("SharedFunctionalGroupsSequence") or [])]
    stated = frame_value(header, groups, "PlaneOrientationSequence", "ImageOrientationPatient")
    cosines = np.array(stated, float).reshape(2, 3)
    errors = [*(np.linalg.norm(cosines, axis=1) - 1), cosines[0] @ cosines[1]]
    if np.abs(errors).max() < _COSINE_TOLERANCE:
        return cosines
    left, _, right = np.linalg.svd(cosines, full_matrices=False)
    return left @ right


def _image_uid(header: Any, keyword: str) -> str:
    """Return an image's SOP class or instance UID, from the file meta information if the header lacks it."""
    return header.get(keyword) or header.file_meta.get(f"MediaStorage{keyword}")


@dataclass(frozen=True)
class SourceSeries:
    """The DICOM series that a case was segmented from, with valid headers to derive new objects from.

    Attributes:
        files: the files of the first channel's series, on whose grid the results lie.
        fields: what every object takes from the series' headers, by keyword.
    """

    record: CaseRecord
    files: tuple[Path, ...]
    stack: Stack
    fields: dict[str, str]

    @classmethod
    def of(cls, record: CaseRecord) -> "SourceSeries":
        """Open a case's series. Refuse one that has changed since the run, or that lacks a UID to refer to."""
        case = case_of(record)
        if hash_input(case) != record.input_sha256:
            raise UncertaintyError("the series has moved or changed since the run.")
        files = case.series[0].files
        try:
            stack = open_stack(files)
        except UnreadableScan as error:
            raise UncertaintyError(without_folders(str(error), files)) from None
        headers = [stack.datasets[frame.file] for frame in stack.frames]
        uids = {name: next((header.get(name) for header in headers if header.get(name)), "") for name in _SERIES_UIDS}
        lacking = [name for name in _IMAGE_UIDS if not all(_image_uid(header, name) for header in headers)]
        lacking += [name for name, uid in uids.items() if not uid]
        if lacking:
            raise UncertaintyError(f"the series cannot be referenced without its {' and '.join(lacking)}.")
        return cls(record, files, stack, _mended_fields(headers[0]) | uids)

    @cached_property
    def frames(self) -> list[Frame]:
        """The frames in the order in which `Stack.as_frames` gives their pixels."""
        return sorted(self.stack.frames, key=lambda frame: (frame.file, frame.number))

    @cached_property
    def slices(self) -> list[Any]:
        """A valid single-frame header for each of `frames`, to give to highdicom in the place of the real ones.

        highdicom copies its sources' geometry and patient as they are, and takes no series of several multi-frame
        files. These headers have the geometry that the results were computed on. Their SOP instance UID is their
        place in this list, until `refer_to_images` puts the real one in.
        """
        shared = self._geometry() | {"SOPClassUID": _SINGLE_FRAME_CLASS}
        return [
            self._header(**shared, SOPInstanceUID=str(place), ImagePositionPatient=_decimals(frame.position))
            for place, frame in enumerate(self.frames)
        ]

    @cached_property
    def images(self) -> list[Any]:
        """A valid header for each image of the series, which holds its UIDs, its patient and its study."""
        uids = dict.fromkeys(self._uids_of(frame) for frame in self.stack.frames)
        return [self._header(SOPClassUID=kind, SOPInstanceUID=instance) for kind, instance in uids]

    @staticmethod
    def place_of(groups: Any) -> int:
        """Tell from a new frame's functional groups which of `slices` it was made from."""
        return int(groups.DerivationImageSequence[0].SourceImageSequence[0].ReferencedSOPInstanceUID)

    def refer_to_images(self, dataset: Any) -> None:
        """Point a multi-frame object that was made from `slices` at the series' real images and frames."""
        from pydicom import Dataset

        # All places are read first, because the frames of several segments share one reference to their slice.
        frames = [self.frames[self.place_of(groups)] for groups in dataset.PerFrameFunctionalGroupsSequence]
        for groups, frame in zip(dataset.PerFrameFunctionalGroupsSequence, frames, strict=True):
            reference = groups.DerivationImageSequence[0].SourceImageSequence[0]
            reference.ReferencedSOPClassUID, reference.ReferencedSOPInstanceUID = self._uids_of(frame)
            if "PerFrameFunctionalGroupsSequence" in self.stack.datasets[frame.file]:
                reference.ReferencedFrameNumber = frame.number + 1
        references = [Dataset() for _ in self.images]
        for reference, image in zip(references, self.images, strict=True):
            reference.ReferencedSOPClassUID = image.SOPClassUID
            reference.ReferencedSOPInstanceUID = image.SOPInstanceUID
        dataset.SourceImageSequence = dataset.ReferencedSeriesSequence[0].ReferencedInstanceSequence = references

    def name_of(self, place: int) -> str:
        """Name one of `frames` by the numbers that a viewer shows for it, as far as its header has them."""
        frame = self.frames[place]
        header = self.stack.datasets[frame.file]
        numbers = {"series": _stated_number(header, "SeriesNumber"), "image": _stated_number(header, "InstanceNumber")}
        if "PerFrameFunctionalGroupsSequence" in header:
            numbers["frame"] = str(frame.number + 1)
        return ", ".join(f"{name} {number}" for name, number in numbers.items() if number) or "an unnumbered image"

    def _uids_of(self, frame: Frame) -> tuple[str, ...]:
        return tuple(_image_uid(self.stack.datasets[frame.file], keyword) for keyword in _IMAGE_UIDS)

    def _header(self, **fields: Any) -> Any:
        from pydicom import Dataset

        header: Any = Dataset()
        header.update({"SpecificCharacterSet": "ISO_IR 192", **self.fields, **fields})
        return header

    def _geometry(self) -> dict[str, Any]:
        """Measure the grid. A header's own slice thickness and spacing may be absent, or stale after a reformat."""
        first, last = self.stack.frames[0], self.stack.frames[-1]
        header = self.stack.datasets[first.file]
        orientation = _orientation(header, first)
        gaps = len(self.frames) - 1
        normal = np.cross(*first.directions) / np.linalg.norm(np.cross(*first.directions))
        step = (last.position - first.position) @ normal / gaps if gaps else abs(first.thickness) or 1
        return {
            "Rows": header.Rows,
            "Columns": header.Columns,
            "ImageOrientationPatient": _decimals(orientation),
            "PixelSpacing": _decimals(np.linalg.norm(first.directions, axis=1)[::-1].round(9)),
            "SliceThickness": _decimals(round(step, 6)),
            "SpacingBetweenSlices": _decimals(round(step, 6)),
        }

    @property
    def version(self) -> str:
        """The version of this package that segmented the case."""
        return self.record.provenance.versions.get("monai-unc", "unknown")

    @property
    def algorithm(self) -> str:
        """The model's family, and the start of its weights' hash."""
        model = self.record.provenance.model
        return f"{model.family} {model.weights_sha256[:12]}"

    @property
    def mask_title(self) -> str:
        """Whose mask it is, for an object's description."""
        return "a mask from elsewhere" if self.record.given_mask else "the algorithm's mask"

    def identity(self, uid: str, number: int, description: str) -> dict[str, Any]:
        """Give highdicom's arguments for an object that is a series of its own."""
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
