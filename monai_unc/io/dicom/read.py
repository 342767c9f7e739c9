"""Reading one DICOM series for each channel into a `Scan`, and finding signs that slices are missing."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np
import torch

from monai_unc.errors import UncertaintyError
from monai_unc.io.dicom.header import (
    Header,
    check_no_jump,
    image_type,
    private_value,
    quietly,
    read_dataset,
    whole_number,
)
from monai_unc.io.dicom.stack import SAME_POSITION, Stack, read_stack
from monai_unc.io.read import UnreadableScan, fit_scan
from monai_unc.io.scan import Geometry, InputRequirements, Scan, SeriesExtent, Shortfall, check_voxels
from monai_unc.metrics.interpolation import regrid

_STANDARD_COUNTS = ("ImagesInAcquisition", "NumberOfSlices", "NumberOfSeriesRelatedInstances")
#: By a word of the manufacturer's name: GE's locations in the acquisition, and Philips' number of slices.
_VENDORS_COUNTS = {"ge": 0x0021104F, "philips": 0x20011018}
#: Where Siemens keeps the protocol as text: in the CSA series header, and from version XA on in a sequence.
_SIEMENS_PROTOCOLS = (0x00291020, 0x00211019)
#: Images of these types have other slices than the acquisition whose counts they may carry.
_REFORMATS = {"REFORMATTED", "MPR", "MIP", "PROJECTION IMAGE", "COMPOSED", "CSA MPR", "CSAPARALLEL"}
#: Numbers that begin more than this many lengths of the series too late are taken to run on from other series.
_LATEST_START = 4


def is_stated_whole(stack: Stack, left_out: Sequence[Header] = ()) -> bool:
    """Whether the headers state a number of slices, and the stack has that many."""
    return _slice_counts(stack, left_out) == {len(stack.frames)}


def shortfalls(stack: Stack, left_out: Sequence[Header] = ()) -> list[Shortfall]:
    """List the signs that slices are missing from a stack.

    ``left_out`` are the series' other images, which account for some of its counts and image numbers.
    """
    if is_stated_whole(stack, left_out):
        return []
    signs = []
    slices = len(stack.frames)
    stated_slices = min(_slice_counts(stack, left_out), default=0)
    if stated_slices > slices:
        signs.append(Shortfall("slices", slices, stated_slices))
    stated_files = whole_number(stack.datasets[0].get("InConcatenationTotalNumber")) or 0
    if stated_files > len(stack.datasets):
        signs.append(Shortfall("files", len(stack.datasets), stated_files))
    signs += _numbering_shortfalls(stack, {header.image_number for header in left_out})
    if lost := sum(_may_be_a_slice(header, stack) for header in left_out):
        signs.append(Shortfall("left_out", lost))
    return signs


def _slice_counts(stack: Stack, left_out: Sequence[Header]) -> set[int]:
    """Return the numbers of slices that all the files state.

    One that is lower than the stack's counts something else, such as one of several acquisitions. One that equals the
    number of all images may count the phase images too, so it tells nothing.
    """
    slices = len(stack.frames)
    counts = set.intersection(*({count for count in _stated_counts(dataset) if count} for dataset in stack.datasets))
    images = slices + stack.other_frames + len({header.image_number for header in left_out} - _image_numbers(stack))
    return {count for count in counts if count == slices or (count > slices and count != images)}


def _stated_counts(dataset: Any) -> Iterator[int | None]:
    """Yield each count of slices or images in a file's standard and private fields, with None for an absent one."""
    yield from (whole_number(dataset.get(name)) for name in _STANDARD_COUNTS)
    if _REFORMATS.intersection(image_type(dataset)):
        return
    maker = re.findall(r"[a-z]+", str(dataset.get("Manufacturer")).lower())
    yield from (whole_number(private_value(dataset, tag)) for name, tag in _VENDORS_COUNTS.items() if name in maker)
    if "siemens" in maker:
        yield _siemens_count(dataset)


def _siemens_count(dataset: Any) -> int | None:
    """Read the number of slices in Siemens' protocol: for a 3D sequence, its slabs times the images of each."""
    holders = [dataset, *(dataset.get("SharedFunctionalGroupsSequence") or [])]
    holders += [item for holder in holders for item in private_value(holder, 0x002110FE) or () if hasattr(item, "get")]
    texts = (private_value(holder, tag) for holder in holders for tag in _SIEMENS_PROTOCOLS)
    protocol = b"".join(text for text in texts if isinstance(text, bytes))

    def setting(name: bytes) -> int:
        match = re.search(re.escape(name) + rb"\s*=\s*(\d+)", protocol)
        return int(match[1]) if match else 0

    per_slab = setting(b"sKSpace.lImagesPerSlab") if dataset.get("MRAcquisitionType") == "3D" else 1
    return setting(b"sSliceArray.lSize") * per_slab


def _image_numbers(stack: Stack) -> set[int]:
    return {frame.image_number for frame in stack.frames if frame.image_number is not None}


def _numbering_shortfalls(stack: Stack, left_out_numbers: set[int | None]) -> Iterator[Shortfall]:
    """Yield the signs of missing slices in the image numbers: a late start, or steps that leave gaps.

    Images are numbered from 1 or 0, though some systems count in steps, or on from the study's other series.
    """
    numbers = _image_numbers(stack)
    slices = len(stack.frames)
    if len(numbers) < max(slices, 2):
        return
    all_numbers = sorted(numbers | {number for number in left_out_numbers if number is not None})
    step = min(later - earlier for earlier, later in pairwise(all_numbers))
    missing_before = (min(numbers) - 1) // step - sum(0 < number < min(numbers) for number in all_numbers)
    if 0 < missing_before <= _LATEST_START * slices:
        yield Shortfall("first_number", min(numbers))
    first, second = stack.frames[:2]
    if step > 1 and first.thickness and np.linalg.norm(second.position - first.position) > 1.5 * first.thickness:
        yield Shortfall("number_step", step)


def _may_be_a_slice(header: Header, stack: Stack) -> bool:
    """Whether a left-out image may stand for a slice that the stack lacks.

    That is a phase image without its magnitude, or an image of the slices' own type whose size or place is spoilt.
    """
    if header.left_out or header.frames > 1:
        return False
    if header.is_magnitude and header.image_type != image_type(stack.datasets[0]):
        return False
    normal = header.layout.normal
    if normal is None or not header.point:
        numbers = _image_numbers(stack) or {0}
        return header.image_number in (None, max(min(numbers) - 1, 1), max(numbers) + 1)
    if np.abs(stack.frames[0].directions @ normal).max() > 0.01 or len(stack.frames) < 2:
        return False
    heights = np.array([frame.position @ normal for frame in stack.frames])
    step = abs(heights[1] - heights[0])
    height = header.point @ normal
    beyond = max(heights.min() - height, height - heights.max())
    return bool(beyond > SAME_POSITION and (beyond < 1.5 * step or not header.is_magnitude))


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    """Turn errors inside the block into `UnreadableScan`, without a library's message, which may quote the header."""
    try:
        with quietly():
            yield
    except (UnreadableScan, MemoryError):
        raise
    except UncertaintyError as error:
        raise UnreadableScan(f"{path}: {error}") from None
    except OSError as error:
        raise UnreadableScan(f"{path}: a file of the series cannot be read ({error.strerror}).") from None
    except Exception:  # pydicom and its decoders raise a dozen kinds
        cause = "is damaged, cut short, or compressed in a way that cannot be decoded"
        raise UnreadableScan(f"{path}: the DICOM data {cause}.") from None


def open_stack(files: Sequence[Path]) -> Stack:
    """Read a series' headers as `read_stack` does, but raise `UnreadableScan` for any fault."""
    with _reading(files[0]):
        return read_stack(files)


def _voxels(files: Sequence[Path], stack: Stack) -> np.ndarray:
    """Decode and rescale a stack's pixels, as float32 ``(i, j, k)``."""
    size = stack.datasets[0].Rows, stack.datasets[0].Columns
    slices = np.empty((len(stack.frames), *size), np.float32)
    places = {(frame.file, frame.number): place for place, frame in enumerate(stack.frames)}
    for file, path in enumerate(files):
        with _reading(path):
            for number, pixels in enumerate(read_dataset(path).pixel_array.reshape(-1, *size)):
                if (place := places.pop((file, number), None)) is not None:
                    rescaling = stack.frames[place].rescaling
                    slices[place] = pixels * rescaling.slope + rescaling.intercept
    if places:
        raise UnreadableScan(f"{files[0]}: the series has fewer images than its headers say.")
    with _reading(files[0]):
        check_no_jump(slices, [frame.rescaling for frame in stack.frames])
    return nib.apply_orientation(slices.T, stack.turn)


def read_series(
    channels: Sequence[Sequence[Path]], needs: InputRequirements, left_out: Sequence[Sequence[Header]] = ()
) -> Scan:
    """Read a series for each channel. The first gives the grid, and the others are resampled to it.

    Args:
        channels: the files that make each series' volume.
        left_out: the other images of each series.
    """
    stacks = [open_stack(files) for files in channels]
    geometry = stacks[0].geometry
    with _reading(channels[0][0]):
        check_voxels([*geometry.shape, len(channels)], "the channels have")
        reference_uids = [stack.datasets[0].get("FrameOfReferenceUID") for stack in stacks]
        if len({uid for uid in reference_uids if uid}) > 1:
            raise UncertaintyError("the channels' series are in different frames of reference, so may not line up.")
    data = np.empty((len(channels), *geometry.shape), np.float32)
    axis = stacks[0].slice_axis
    notes, signs, open_ends = [], [], set()
    for number, (files, stack) in enumerate(zip(channels, stacks, strict=True)):
        voxels = _voxels(files, stack)
        reached = np.arange(geometry.shape[axis])
        if not stack.geometry.matches(geometry):
            voxels, inside = _resampled(voxels, stack.geometry, geometry)
            if (covered := inside.mean()) < 0.5:
                raise UnreadableScan(f"{files[0]}: this series covers only {covered:.0%} of the first channel's.")
            rest = f" It covers {covered:.0%} of that, and is 0 in the rest." if covered < 0.995 else ""
            notes.append(f"Channel {number} was resampled to the grid of the first.{rest}")
            reached = reached[inside.any(axis=tuple({0, 1, 2} - {axis}))]
        data[number] = voxels
        if stack.other_frames:
            notes.append(f"Only the magnitude was read, and {stack.other_frames} other frames were left out.")
        others = left_out[number] if left_out else ()
        with _reading(files[0]):
            signs += shortfalls(stack, others)
            if len(stack.frames) > 1 and not is_stated_whole(stack, others):
                ends = {int(reached[0]), int(reached[-1])}
                open_ends |= ends - {0, geometry.shape[axis] - 1} if number else ends
    with _reading(channels[0][0]):
        return fit_scan(Scan(data, geometry, notes, SeriesExtent(axis, signs, sorted(open_ends))), needs)


def _resampled(voxels: np.ndarray, source: Geometry, target: Geometry) -> tuple[np.ndarray, np.ndarray]:
    """Resample voxels to the target grid. Also return a mask of where on it they reach; the rest is 0."""
    to_source = np.linalg.inv(source.affine) @ target.affine
    result = regrid(torch.from_numpy(voxels.copy()), to_source, target.shape, np.nan).numpy()
    return np.nan_to_num(result), np.isfinite(result)
