"""Making a volume of one DICOM series.

`find_strays` picks out the files that are no part of it. `read_stack` arranges the frames of the rest as a regular
grid, in the axis order that dcm2niix gives, or says why they form none.
"""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np

from monai_unc.errors import UncertaintyError
from monai_unc.files import cached_until_changed
from monai_unc.io.dicom.header import (
    Header,
    Rescaling,
    check_stated_alike,
    frame_value,
    is_magnitude,
    quietly,
    read_dataset,
    whole_number,
)
from monai_unc.io.scan import LPS_TO_RAS, Geometry, ItkGrid, check_voxels
from monai_unc.metrics.boxes import opposite

_REPEATS = "copies of a DICOM image"
_OTHER_LAYOUT = "DICOM images in another plane or size than their series"
_OTHER_TYPE = "DICOM images of another type than their series"
_NOT_MAGNITUDE = "DICOM phase, real or imaginary images beside their magnitude"

#: A volume outnumbers its strays at least this many times. The planes of a localiser are about equally many.
_MAJORITY = 3
#: In mm, how close two slices must lie to be at one position.
SAME_POSITION = 0.01
#: How far a slice may lie from its place on a regular grid, as a share of the step. Positions are rounded in headers.
_OFF_GRID = 0.1

_Images = Mapping[Path, Header]


def find_strays(images: _Images) -> dict[Path, str]:
    """Find the files of a series that are no part of its volume, each with the reason.

    Of equal images, the first stays.
    """
    steps: dict[str, Callable[[_Images], Iterable[Path]]] = {
        _OTHER_LAYOUT: _in_another_layout,
        _NOT_MAGNITUDE: _beside_the_magnitude,
        _OTHER_TYPE: _of_another_type,
        _REPEATS: _repeats,
    }
    strays: dict[Path, str] = {}
    for reason, find in steps.items():
        remaining = {path: header for path, header in images.items() if path not in strays}
        strays |= dict.fromkeys(find(remaining), reason)
    return strays


def _outnumbered(images: _Images, kind_of: Callable[[Header], object]) -> list[Path]:
    """Find the images that are not of the commonest kind, if that has a clear majority."""
    counts = Counter[object]()
    for header in images.values():
        counts[kind_of(header)] += header.frames
    ((commonest, count),) = counts.most_common(1)
    if count < _MAJORITY * (counts.total() - count):
        return []
    return [path for path, header in images.items() if kind_of(header) != commonest]


def _in_another_layout(images: _Images) -> list[Path]:
    """Find the images in another plane or size, such as the picture of where a reformat's slices were cut.

    Headers round, so layouts that nearly match count as one.
    """
    layouts = Counter(header.layout for header in images.values())
    ((commonest, _),) = layouts.most_common(1)
    usual = {layout for layout in layouts if layout.matches(commonest)}
    return _outnumbered(images, lambda header: None if header.layout in usual else header.layout)


def _beside_the_magnitude(images: _Images) -> list[Path]:
    """Find the phase, real and imaginary images, unless the series has nothing else."""
    others = [path for path, header in images.items() if not header.is_magnitude]
    return others if len(others) < len(images) else []


def _of_another_type(images: _Images) -> list[Path]:
    """Find the images with another ``ImageType`` than the rest, such as a projection.

    Scanners also vary the type among true slices, but those take a free place in the row of slices, and are kept.
    """
    odd = {path for path in _outnumbered(images, lambda header: header.image_type) if images[path].point}
    usual = [header for path, header in images.items() if path not in odd and header.point]
    normal = usual[0].layout.normal if usual else None
    if not odd or normal is None:
        return []
    heights = np.sort([header.point @ normal for header in usual])
    gaps = np.diff(heights)
    if not (gaps > SAME_POSITION).any():
        return []
    step = np.median(gaps[gaps > SAME_POSITION])
    reach = len(odd) + 0.5

    def is_a_slice(header: Header) -> bool:
        distance = np.abs(heights - header.point @ normal).min() / step
        return bool(0.75 < distance < reach)

    return [path for path in odd if not is_a_slice(images[path])]


def _repeats(images: _Images) -> list[Path]:
    """Find the files that show an earlier one's image again, under whatever UID, name and compression.

    A series with different images at one position is no volume, so it is left as it is, and fails when it is read.
    """
    by_place = defaultdict(list)
    for path, header in images.items():
        by_place[header.place or path].append(path)
    repeats = []
    for paths in by_place.values():
        if len(paths) == 1:
            continue
        kept = next((path for path in paths if _image_digest(path)), paths[0])
        for path in paths:
            if path == kept:
                continue
            is_broken_copy = images[path].instance == images[kept].instance and not _image_digest(path)
            if _image_digest(path) != _image_digest(kept) and not is_broken_copy:
                return []
            repeats.append(path)
    return repeats


@cached_until_changed
def _image_digest(path: Path) -> str | None:
    """Hash the file's pixels and their rescaling, or return None if they cannot be decoded."""
    with quietly():
        try:
            dataset = read_dataset(path)
            rescaling = float(dataset.get("RescaleSlope") or 1), float(dataset.get("RescaleIntercept") or 0)
            return hashlib.sha256(np.append(dataset.pixel_array, rescaling).tobytes()).hexdigest()
        except MemoryError:
            raise
        except Exception:  # pydicom and its decoders raise a dozen kinds
            return None


@dataclass(frozen=True, eq=False)
class Frame:
    """One slice of a series: a classic file's image, or a frame of an enhanced file.

    Attributes:
        file, number: the index of its file in the series, and its own index in that file.
        directions: in LPS, the steps in mm from one column and from one row to the next.
        thickness: in mm, and 0 where the header has none.
        image_number: the scanner's own, which is the instance number or the position in an enhanced file's stack.
    """

    file: int
    number: int
    position: np.ndarray
    directions: np.ndarray
    thickness: float
    rescaling: Rescaling
    image_number: int | None
    is_magnitude: bool


@dataclass(frozen=True, eq=False)
class Stack:
    """The frames of a series on a regular grid, without their pixels.

    Attributes:
        datasets: each file's header.
        frames: sorted along the slices' normal.
        turn: nibabel's orientation array, from the axes column, row and frame to those of ``geometry``.
        other_frames: how many phase, real or imaginary frames the files hold beside ``frames``.
    """

    datasets: list[Any]
    frames: list[Frame]
    turn: np.ndarray
    geometry: Geometry
    other_frames: int = 0

    @property
    def slice_axis(self) -> int:
        """The axis of ``geometry`` along which the frames follow each other."""
        return int(self.turn[2, 0])

    def as_frames(self, volume: np.ndarray) -> np.ndarray:
        """Turn ``(i, j, k, ...)`` into ``(frames, rows, columns, ...)``, with the frames in their files' order."""
        order = np.lexsort(([frame.number for frame in self.frames], [frame.file for frame in self.frames]))
        return nib.apply_orientation(volume, opposite(self.turn)).swapaxes(0, 2)[order]


def read_stack(files: Sequence[Path]) -> Stack:
    """Arrange a series' frames as a regular grid from the headers alone, or refuse it if they form none."""
    datasets = [read_dataset(path, stop_before_pixels=True) for path in files]
    first = datasets[0]
    if "MOSAIC" in (first.get("ImageType") or ""):
        raise UncertaintyError("the series is a mosaic of many volumes; convert it with dcm2niix, and choose one.")
    if first.get("SamplesPerPixel", 1) != 1:
        raise UncertaintyError("the series holds colour pictures, not a scan's own values.")
    frame_count = sum(int(dataset.get("NumberOfFrames") or 1) for dataset in datasets)
    check_voxels([first.Columns, first.Rows, frame_count], "it has")
    all_frames = [frame for number, dataset in enumerate(datasets) for frame in _frames(dataset, number)]
    frames = [frame for frame in all_frames if frame.is_magnitude] or all_frames
    _check_alike(datasets, frames)
    directions = frames[0].directions
    normal = np.cross(*directions) / np.linalg.norm(np.cross(*directions))
    frames.sort(key=lambda frame: frame.position @ normal)
    positions = np.array([frame.position for frame in frames])
    step = _step(positions, normal) if len(frames) > 1 else normal * (frames[0].thickness or 1)
    check_stated_alike([frame.rescaling for frame in frames])
    is_tilted = np.linalg.norm(np.cross(step, normal)) > 1e-3 * np.linalg.norm(step)
    step = step if is_tilted else normal * (step @ normal)
    affine = LPS_TO_RAS @ nib.affines.from_matvec(np.column_stack([*directions, step]), frames[0].position)
    shape = (first.Columns, first.Rows, len(frames))
    turn = np.array([[0, 1], [1, -1], [2, 1]])
    if _is_3d_acquisition(first) and len(frames) > 1:
        turn = nib.io_orientation(affine)
    affine = affine @ nib.orientations.inv_ornt_aff(turn, shape)
    geometry = Geometry.from_affine(tuple(np.take(shape, np.argsort(turn[:, 0])).tolist()), affine)
    if is_tilted:
        geometry = replace(geometry, itk=ItkGrid(LPS_TO_RAS @ affine))
    return Stack(datasets, frames, turn, geometry, len(all_frames) - len(frames))


def _is_3d_acquisition(dataset: Any) -> bool:
    """Whether the series is a 3D MR acquisition that is not echo-planar.

    dcm2niix turns these to RAS. All others keep their columns and slices, and have their rows reversed.
    """
    echo_planar = "EP" in (dataset.get("ScanningSequence") or "") or dataset.get("EchoPlanarPulseSequence") == "YES"
    return dataset.get("MRAcquisitionType") == "3D" and not echo_planar


def _frames(dataset: Any, file: int) -> Iterator[Frame]:
    shared = dataset.get("SharedFunctionalGroupsSequence") or []
    per_frame = dataset.get("PerFrameFunctionalGroupsSequence") or [{}]
    if len(per_frame) != int(dataset.get("NumberOfFrames") or 1):
        raise UncertaintyError("the file does not say where each of its frames lies.")
    for number, groups in enumerate(per_frame):
        places = [groups, *shared]
        position = frame_value(dataset, places, "PlanePositionSequence", "ImagePositionPatient")
        orientation = frame_value(dataset, places, "PlaneOrientationSequence", "ImageOrientationPatient")
        spacing = frame_value(dataset, places, "PixelMeasuresSequence", "PixelSpacing")
        if position is None or orientation is None or spacing is None:
            raise UncertaintyError("an image of the series lacks its position, its orientation or its pixel spacing.")
        directions = np.array(orientation, float).reshape(2, 3)
        directions *= np.array(spacing, float)[::-1, None] / np.linalg.norm(directions, axis=1, keepdims=True)
        image_number = frame_value(dataset, places, "FrameContentSequence", "InStackPositionNumber")
        if image_number is None and len(per_frame) == 1:
            image_number = frame_value(dataset, (), "", "InstanceNumber")
        yield Frame(
            file=file,
            number=number,
            position=np.array(position, float),
            directions=directions,
            thickness=_thickness(frame_value(dataset, places, "PixelMeasuresSequence", "SliceThickness")),
            rescaling=Rescaling.of(dataset, places),
            image_number=whole_number(image_number),
            is_magnitude=is_magnitude(dataset, places),
        )


def _thickness(stated: Any) -> float:
    """Read a slice's thickness in mm. Geometry comes from the positions, so a spoilt one counts as not stated."""
    with suppress(ValueError, TypeError):
        if 0 < float(stated) < np.inf:
            return float(stated)
    return 0.0


def _check_alike(datasets: Sequence[Any], frames: Sequence[Frame]) -> None:
    """Refuse frames that differ in plane, size, pixel spacing or photometric interpretation."""
    directions = np.array([frame.directions for frame in frames])
    spacings = np.linalg.norm(directions, axis=2, keepdims=True)
    if not np.isfinite(directions).all() or not np.isfinite([frame.position for frame in frames]).all():
        raise UncertaintyError("the header's orientation or spacing is zero or not a number.")
    if np.ptp(directions / spacings, axis=0).max() > 2e-3:
        raise UncertaintyError("the series has slices in several planes, as a localiser does, so it is no volume.")
    sizes = {(dataset.Rows, dataset.Columns) for dataset in datasets}
    if len(sizes) > 1 or np.ptp(np.log(spacings), axis=0).max() > 1e-3:
        raise UncertaintyError("the slices of the series differ in their size or pixel spacing.")
    if len({dataset.get("PhotometricInterpretation") for dataset in datasets}) > 1:
        raise UncertaintyError("the slices differ in their photometric interpretation, so some are inverted.")


def _step(positions: np.ndarray, normal: np.ndarray) -> np.ndarray:
    """Return the vector in mm from one slice to the next, or refuse positions that are not evenly spaced.

    Under a tilted gantry it is not along the normal.
    """
    gaps = np.diff(positions @ normal)
    places = np.count_nonzero(gaps > SAME_POSITION) + 1
    if places < len(positions) < 1.25 * places:
        doubled = np.argmax(gaps <= SAME_POSITION) + 1
        raise UncertaintyError(
            f"the series has different images at the position of slice {doubled}, and nothing says "
            "which is right; remove the wrong one, or export the series again."
        )
    if places < len(positions):
        raise UncertaintyError(
            f"the series has {len(positions)} images at {places} positions, so it is 4D, with several times, echoes or "
            "b-values; export one volume as a series of its own."
        )
    step = (positions[-1] - positions[0]) / len(gaps)
    off_grid = positions - positions[0] - np.arange(len(positions))[:, None] * step
    if np.linalg.norm(off_grid, axis=1).max() <= _OFF_GRID * (step @ normal):
        return step
    multiples = gaps / gaps.min()
    if multiples.max() > 1.5 and np.abs(multiples - multiples.round()).max() < _OFF_GRID:
        raise UncertaintyError(
            f"a slice is missing: there is a gap of {gaps.max():.3g} mm after slice {gaps.argmax() + 1}, where the "
            f"others are {gaps.min():.3g} mm apart; export the series again."
        )
    if np.ptp(gaps) < 0.02 * gaps.min():
        raise UncertaintyError("the slices are shifted against each other, so they lie on no regular grid.")
    raise UncertaintyError(
        f"the gaps between the slices are uneven, from {gaps.min():.3g} to {gaps.max():.3g} mm; reconstruct the series "
        "with one spacing, or resample it with dcm2niix."
    )
