"""The series that a case was read from, as something that new DICOM objects can refer to."""

import os
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from monai_unc.cases.truth import case_of
from monai_unc.errors import UncertaintyError
from monai_unc.export.dicom_fields import mended_fields, stated_number
from monai_unc.runs.folder import hash_input
from monai_unc.runs.records import CaseRecord, hash_json
from monai_unc.scans.dicom.read import open_stack
from monai_unc.scans.dicom.stack import Frame, Stack
from monai_unc.scans.read import UnreadableScan

MAKER = "monai_unc"

_SERIES_UIDS = ("SeriesInstanceUID", "StudyInstanceUID", "FrameOfReferenceUID")
_IMAGE_UIDS = ("SOPClassUID", "SOPInstanceUID")
_SINGLE_FRAME_CLASS = "1.2.840.10008.5.1.4.1.1.4"

#: How far from unit length and from a right angle the validator dciodvfy lets direction cosines be.
_COSINE_TOLERANCE = 1e-4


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
    own = (header.get("PerFrameFunctionalGroupsSequence") or [])[frame.number : frame.number + 1]
    groups = [*own, *(header.get("SharedFunctionalGroupsSequence") or [])]
    holders = [*(item for group in groups for item in group.get("PlaneOrientationSequence") or []), header]
    stated = next(value for holder in holders if (value := holder.get("ImageOrientationPatient")))
    cosines = np.array(stated, float).reshape(2, 3)
    errors = [*(np.linalg.norm(cosines, axis=1) - 1), cosines[0] @ cosines[1]]
    if np.abs(errors).max() < _COSINE_TOLERANCE:
        return cosines
    left, _, right = np.linalg.svd(cosines, full_matrices=False)
    return left @ right


def _image_uid(header: Any, keyword: str) -> str:
    return header.get(keyword) or header.file_meta.get(f"MediaStorage{keyword}")


@dataclass(frozen=True)
class Source:
    """
    Attributes:
        files: those of the first channel's series, on whose grid the results lie.
        fields: what every object takes from the series' headers, by keyword.
    """

    record: CaseRecord
    files: tuple[Path, ...]
    stack: Stack
    fields: dict[str, str]

    @classmethod
    def of(cls, record: CaseRecord) -> "Source":
        case = case_of(record)
        if hash_input(case) != record.input_sha256:
            raise UncertaintyError("the series has moved or changed since the run.")
        files = case.series[0].files
        try:
            stack = open_stack(files)
        except UnreadableScan as error:
            cause = str(error)
            for folder in sorted({f"{path.parent}{os.sep}" for path in files}, key=len, reverse=True):
                cause = cause.replace(folder, "")
            raise UncertaintyError(cause) from None
        headers = [stack.datasets[frame.file] for frame in stack.frames]
        uids = {name: next((header.get(name) for header in headers if header.get(name)), "") for name in _SERIES_UIDS}
        lacking = [name for name in _IMAGE_UIDS if not all(_image_uid(header, name) for header in headers)]
        if lacking := lacking + [name for name, uid in uids.items() if not uid]:
            raise UncertaintyError(f"the series cannot be referenced without its {' and '.join(lacking)}.")
        return cls(record, files, stack, mended_fields(headers[0]) | uids)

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
        numbers = {"series": stated_number(header, "SeriesNumber"), "image": stated_number(header, "InstanceNumber")}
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
        orientation, gaps = _orientation(header, first), len(self.frames) - 1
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
        return self.record.provenance.versions.get("monai-unc", "unknown")

    @property
    def algorithm(self) -> str:
        model = self.record.provenance.model
        return f"{model.family} {model.weights_sha256[:12]}"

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
