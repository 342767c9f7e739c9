"""A DICOM file's header: the fields that sort it into its series, and the rescaling of its stored values."""

import hashlib
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from importlib.util import find_spec
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from monai_unc.errors import UncertaintyError
from monai_unc.files import cached_until_changed, require
from monai_unc.io.dicom.person import Person
from monai_unc.per_thread import ignoring_warnings

DAMAGED = "DICOM files that are damaged or cut short"
_LOCALISERS = "DICOM localisers"
_NO_IMAGES = "DICOM objects that are no CT or MR images"

_ENDINGS = (".dcm", ".dicom", ".ima")
#: Classic, enhanced and legacy converted CT and MR.
_IMAGE_CLASSES = {f"1.2.840.10008.5.1.4.1.1.{suffix}" for suffix in ("2", "2.1", "2.2", "4", "4.1", "4.4")}
_NAME_FIELDS = ("PatientName", "OtherPatientNames", "PatientBirthName", "PatientMotherBirthName")
_PRIVATE_FIELDS = (*_NAME_FIELDS, "PatientID", "OtherPatientIDs", "PatientBirthDate", "AccessionNumber")
#: GE's kind of image: 0 is the magnitude, and 1 to 3 are the phase and the real and imaginary parts.
_GE_COMPONENT = 0x0043102F
_OTHER_COMPONENTS = {"P", "PHASE", "PHASE MAP", "R", "REAL", "I", "IMAGINARY"}
_FIELDS = [
    *("SpecificCharacterSet", "ImageType", "SOPClassUID", "SOPInstanceUID", "Modality", "SeriesDescription"),
    *("ProtocolName", "StudyInstanceUID", "SeriesInstanceUID", "SeriesNumber", "ImagePositionPatient", "Rows"),
    *("Columns", "SamplesPerPixel", "PixelSpacing", "ImageOrientationPatient", "InstanceNumber", "NumberOfFrames"),
    *("Manufacturer", "ComplexImageComponent", _GE_COMPONENT, *_PRIVATE_FIELDS),
]
_DATE = r"\d{6,}|\d{1,4}[-./]\d\d?[-./]\d{2,4}"

_PHILIPS_SCALE, _PHILIPS_FRAME = 0x2005100E, 0x2005140F
_RESCALE_GROUP = "PixelValueTransformationSequence"
#: A change of rescaling is wrong if it makes two neighbours this many times less alike than their stored values are,
#: and sets them apart by this share of their range of values.
_LESS_ALIKE, _APART = 4, 0.05


class FrameLayout(NamedTuple):
    """What the slices of one volume have in common. A part that the header lacks is empty.

    Attributes:
        size: rows, columns and samples per pixel.
    """

    size: tuple[int, ...] = ()
    spacing: tuple[float, ...] = ()
    orientation: tuple[float, ...] = ()

    def matches(self, other: "FrameLayout") -> bool:
        """Whether two layouts differ by no more than the rounding in headers."""
        ours, theirs = self.spacing + self.orientation, other.spacing + other.orientation
        return self.size == other.size and len(ours) == len(theirs) and np.allclose(ours, theirs, rtol=1e-3, atol=2e-3)

    @property
    def normal(self) -> np.ndarray | None:
        """The slices' normal in LPS, or None without an orientation."""
        return np.cross(self.orientation[:3], self.orientation[3:]) if self.orientation else None


@dataclass(frozen=True)
class Header:
    """The fields by which a file is sorted into its series and volume.

    Attributes:
        left_out: why the file is no part of a scan, if it is none.
        study, series, instance: hashes, because a UID often holds a date. Empty where the file has no such UID.
        number, image_number: the series' number in its study, and the image's in its series.
        description: with stars for the patient's name and IDs, and for dates.
        position: as the file writes it. It orders a series' files, and so enters their hash.
        point: the same position as numbers.
    """

    left_out: str = ""
    study: str = ""
    series: str = ""
    instance: str = ""
    number: str = ""
    image_number: int | None = None
    description: str = ""
    position: str = ""
    point: tuple[float, ...] = ()
    layout: FrameLayout = field(default_factory=FrameLayout)
    image_type: tuple[str, ...] = ()
    is_magnitude: bool = True
    frames: int = 1
    person: Person = field(default_factory=Person)
    _whole_description: str = field(default="", repr=False)

    @property
    def is_multiframe(self) -> bool:
        return self.frames > 1

    @cached_property
    def place(self) -> object:
        """What a file has in common with its copies: its position, or without one its UID."""
        if self.point and not self.is_multiframe:
            return tuple(round(coordinate, 2) for coordinate in self.point)
        return self.instance

    def is_described_as(self, text: str, *, wholly: bool = False) -> bool:
        """Whether the description holds this text, either as it is shown or as the file has it."""
        text = text.casefold()
        descriptions = (self.description.casefold(), self._whole_description.casefold())
        return text in descriptions if wholly else any(text in description for description in descriptions)


def is_dicom(path: Path) -> bool:
    """Whether a file is DICOM, by its content or else its ending.

    Old files lack the preamble, and begin with an element of group 2 or 8.
    """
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
    """Require pydicom, and silence its warnings, which quote each value that breaks the standard."""
    require("pydicom", "dicom", "DICOM")
    with ignoring_warnings():
        yield


def read_dataset(path: Path, **options: Any) -> Any:
    """Read a file with pydicom, even if it lacks the preamble or the transfer syntax."""
    import pydicom

    dataset = pydicom.dcmread(path, force=True, **options)
    if "TransferSyntaxUID" not in dataset.file_meta:
        implicit = dataset.original_encoding[0]
        uids = pydicom.uid
        dataset.file_meta.TransferSyntaxUID = uids.ImplicitVRLittleEndian if implicit else uids.ExplicitVRLittleEndian
    return dataset


@cached_until_changed
def read_header(path: Path) -> Header:
    """Read the fields that sort a file into its series. For an unusable file, ``left_out`` gives the reason."""
    if find_spec("pydicom") is None:  # other scans beside it still run
        return Header('DICOM files, which need the dicom extra: pip install ".[dicom]"')
    with quietly():
        try:
            return _header_of(read_dataset(path, stop_before_pixels=True, specific_tags=_FIELDS))
        except Exception:  # a damaged file raises a dozen kinds
            return Header(DAMAGED)


def _header_of(dataset: Any) -> Header:
    def digest(name: str) -> str:
        """Hash a UID with the study's and the patient's ID, as some anonymisers give everyone the same UIDs."""
        text = f"{dataset.get(name)} {dataset.get('StudyInstanceUID')} {dataset.get('PatientID')}"
        return hashlib.sha256(text.encode()).hexdigest()[:32] if dataset.get(name) else ""

    header = Header(
        left_out=_why_left_out(dataset),
        study=digest("StudyInstanceUID"),
        series=digest("SeriesInstanceUID"),
        instance=digest("SOPInstanceUID"),
        image_number=whole_number(_tolerant_value(dataset, "InstanceNumber")),
        person=_person(dataset),
    )
    if header.left_out:
        return header
    description = " ".join(str(dataset.get("SeriesDescription") or dataset.get("ProtocolName") or "").split())
    size = dataset.Rows, dataset.get("Columns"), dataset.get("SamplesPerPixel", 1)
    return replace(
        header,
        number=str(dataset.get("SeriesNumber") or ""),
        description=_without_the_patient(description, dataset),
        position=str(dataset.get("ImagePositionPatient") or ""),
        point=_decimals(dataset, "ImagePositionPatient", 3),
        layout=FrameLayout(
            size, _decimals(dataset, "PixelSpacing", 2), _decimals(dataset, "ImageOrientationPatient", 6)
        ),
        image_type=image_type(dataset),
        is_magnitude=is_magnitude(dataset),
        frames=int(dataset.get("NumberOfFrames") or 1),
        _whole_description=description,
    )


def _person(dataset: Any) -> Person:
    def texts(*names: str) -> tuple[str, ...]:
        return tuple(str(value) for name in names for value in _values(_tolerant_value(dataset, name)) or [""])

    return Person(texts(*_NAME_FIELDS), texts("PatientID", "OtherPatientIDs"), texts("PatientBirthDate")[0])


def _why_left_out(dataset: Any) -> str:
    """Return the reason why a file is no part of a CT or MR scan, or "" if it may be one."""
    sop_class = dataset.get("SOPClassUID") or dataset.file_meta.get("MediaStorageSOPClassUID")
    modality = dataset.get("Modality")
    if sop_class not in _IMAGE_CLASSES and (sop_class or modality not in ("CT", "MR")):
        return _NO_IMAGES if modality or (sop_class and sop_class.name != sop_class) else DAMAGED
    if not dataset.get("Rows"):
        return DAMAGED
    return _LOCALISERS if "LOCALIZER" in (dataset.get("ImageType") or "") else ""


def _without_the_patient(text: str, dataset: Any) -> str:
    """Replace the patient's names and IDs, and any dates, with stars. People type them into the description."""
    words = set()
    for name in _PRIVATE_FIELDS:
        for value in _values(dataset.get(name)):
            words.update(re.split(r"[\^=\s,]+", str(value)))
            if name in _NAME_FIELDS:  # each half of a double name
                words.update(re.findall(r"[^\W\d_]{3,}", str(value)))
    patterns = [
        re.escape(word) if len(word) > 3 else rf"(?<![^\W_]){re.escape(word)}(?![^\W_])"
        for word in sorted(words, key=len, reverse=True)
        if len(word) > 1
    ]
    return re.sub("|".join([*patterns, _DATE]), "*", text, flags=re.IGNORECASE)


def _values(value: Any) -> list[Any]:
    """List a field's values, whether it has none, one or several."""
    if isinstance(value, Sequence) and not isinstance(value, str | bytes):
        return list(value)
    return [] if value is None else [value]


def _tolerant_value(dataset: Any, name: str) -> Any:
    """Return a field's value, or None where it is too malformed for pydicom."""
    with suppress(ValueError, TypeError):
        return dataset.get(name)
    return None


def _decimals(dataset: Any, name: str, count: int) -> tuple[float, ...]:
    """Return a field's numbers if it has exactly ``count`` finite ones, and otherwise an empty tuple."""
    with suppress(ValueError, TypeError):
        numbers = tuple(map(float, _values(dataset.get(name))))
        if len(numbers) == count and np.isfinite(numbers).all():
            return numbers
    return ()


def whole_number(value: Any) -> int | None:
    """Convert a field's value to an integer, or return None if it is not one.

    An unknown private field of a file with implicit VR comes as bytes.
    """
    if isinstance(value, bytes):
        return int.from_bytes(value, "little", signed=True) if len(value) in (2, 4) else None
    with suppress(ValueError, TypeError):
        return int(value)
    return None


def private_value(dataset: Any, tag: int) -> Any:
    """Return a vendor's private field, or None where it is absent or an anonymiser has left it unreadable."""
    with suppress(Exception):  # pydicom raises several kinds for a value that does not fit its type
        return dataset[tag].value
    return None


def frame_value(dataset: Any, places: Sequence[Any], group: str, name: str) -> Any:
    """Look up a frame's field in its functional groups, and then in the file's header, as in a classic file.

    ``places`` are the frame's own functional groups and the shared ones. ``group`` is the sequence within them that
    holds the field.
    """
    holders = [groups.get(group)[0] for groups in places if groups.get(group)]
    for holder in [*holders, dataset]:
        value = _tolerant_value(holder, name)
        if value not in (None, ""):
            return value
    return None


def image_type(dataset: Any) -> tuple[str, ...]:
    """Return the values of ``ImageType`` in upper case."""
    return tuple(str(value).strip().upper() for value in _values(dataset.get("ImageType")))


def is_magnitude(dataset: Any, places: Sequence[Any] = ()) -> bool:
    """Whether an image, or the frame with these functional groups, is no MR phase, real or imaginary image."""
    if dataset.get("Modality") == "CT":
        return True
    if component := frame_value(dataset, places, "MRImageFrameTypeSequence", "ComplexImageComponent"):
        return str(component) not in _OTHER_COMPONENTS
    is_from_ge = str(dataset.get("Manufacturer")).upper().startswith("GE")
    if is_from_ge and whole_number(private_value(dataset, _GE_COMPONENT)) in (1, 2, 3):
        return False
    return _OTHER_COMPONENTS.isdisjoint(image_type(dataset)[2:])


class Rescaling(NamedTuple):
    """How a frame's stored values become measured ones: ``slope * stored + intercept``.

    Attributes:
        stated: which of ``slope``, ``intercept`` and ``Philips scale`` the header gives.
        unit: empty where the header names none.
    """

    slope: float
    intercept: float
    stated: frozenset[str]
    unit: str

    @classmethod
    def of(cls, dataset: Any, places: Sequence[Any]) -> "Rescaling":
        """Read a frame's rescaling as dcm2niix does. ``places`` are its functional groups.

        Philips may give it as a real-world value mapping, which counts where the standard fields change nothing. Its
        MR has a second scale too, which leads from the values on its screen to those that it measured.
        """
        slope = frame_value(dataset, places, _RESCALE_GROUP, "RescaleSlope")
        intercept = frame_value(dataset, places, _RESCALE_GROUP, "RescaleIntercept")
        scale = None
        if "philips" in str(dataset.get("Manufacturer")).lower():
            mapping = [*places, dataset], "RealWorldValueMappingSequence"
            real_slope = frame_value(dataset, *mapping, "RealWorldValueSlope")
            real_intercept = frame_value(dataset, *mapping, "RealWorldValueIntercept")
            if slope in (None, 1) and real_slope and real_slope < 1e38:  # the largest float stands for none
                slope = real_slope
            if not intercept and real_intercept is not None:
                intercept = real_intercept
            scale = _philips_scale(dataset, places)
        given = {"slope": slope or None, "intercept": intercept, "Philips scale": scale}
        stated = frozenset(name for name, value in given.items() if value is not None)
        slope, intercept = float(slope or 1), float(intercept or 0)
        if scale:
            slope, intercept = 1 / scale, intercept / (slope * scale)
        unit = frame_value(dataset, places, _RESCALE_GROUP, "RescaleType") or dataset.get("Units") or ""
        return cls(slope, intercept, stated, str(unit).upper())


def _philips_scale(dataset: Any, places: Sequence[Any]) -> float | None:
    """Return Philips' private scale slope for a frame, or None if it is absent or 0."""
    holders = [*(groups[_PHILIPS_FRAME].value[0] for groups in places if _PHILIPS_FRAME in groups), dataset]
    scale = next((holder[_PHILIPS_SCALE].value for holder in holders if _PHILIPS_SCALE in holder), None)
    return float(np.frombuffer(scale, "<f4")[0] if isinstance(scale, bytes) else scale or 0) or None


def check_stated_alike(rescalings: Sequence[Rescaling]) -> None:
    """Refuse slices whose headers put them on different scales. Each may still have a slope of its own."""
    if not np.isfinite([rescaling[:2] for rescaling in rescalings]).all():
        raise UncertaintyError("a slice's rescale slope or intercept is not a number.")
    needed = {
        "slope": any(rescaling.slope != 1 for rescaling in rescalings),
        "intercept": any(rescaling.intercept != 0 for rescaling in rescalings),
        "Philips scale": True,
    }
    for name, is_needed in needed.items():
        if not is_needed:
            continue
        lacking = [number for number, rescaling in enumerate(rescalings, 1) if name not in rescaling.stated]
        if 0 < len(lacking) < len(rescalings):
            subject = f"slice {lacking[0]} lacks" if len(lacking) == 1 else f"{len(lacking)} slices lack"
            raise UncertaintyError(
                f"{subject} the rescale {name} that the others have, so the slices' values are not on one scale; "
                "export the series again."
            )
    if len({rescaling.unit for rescaling in rescalings} - {""}) > 1:
        raise UncertaintyError("the slices' values are in different units (RescaleType); export the series again.")


def check_no_jump(slices: np.ndarray, rescalings: Sequence[Rescaling]) -> None:
    """Refuse a series in which a few slices have another rescaling than the rest, but the same stored values.

    Where a scanner rescales a slice differently, it also stores it differently, and the values join up.

    Args:
        slices: the rescaled values, ``(slices, rows, columns)``.
    """
    changes = [number for number, (lower, upper) in enumerate(pairwise(rescalings)) if lower[:2] != upper[:2]]
    if len(changes) > max(2, len(rescalings) // 3) or len(changes) == len(rescalings) - 1:
        return  # every slice has its own
    for number in changes:
        lower, upper = rescalings[number : number + 2]
        below, above = slices[number : number + 2]
        rescaled_alike = (above - upper.intercept) / upper.slope * lower.slope + lower.intercept
        jump = np.abs(above - below).mean()
        if jump > max(_LESS_ALIKE * np.abs(rescaled_alike - below).mean(), _APART * np.ptp([below, above])):
            raise UncertaintyError(
                f"the rescale slope or intercept changes after slice {number + 1}, and the values jump by {jump:.4g} "
                "there, so the slices are not on one scale; export the series again."
            )
