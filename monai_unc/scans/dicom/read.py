"""From one DICOM series for each channel to a `Scan`."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import nibabel as nib
import numpy as np
import torch

from monai_unc.errors import UncertaintyError
from monai_unc.scans.dicom.completeness import is_stated_whole, shortfalls
from monai_unc.scans.dicom.header import Header, quietly, read_dataset
from monai_unc.scans.dicom.rescaling import check_no_jump
from monai_unc.scans.dicom.stack import Stack, read_stack
from monai_unc.scans.limits import check_voxels
from monai_unc.scans.read import UnreadableScan, fit_scan
from monai_unc.scans.regrid import regrid
from monai_unc.scans.scan import Geometry, InputRequirements, Scan, SeriesExtent


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    """A library's own message is left out, because it may quote the header."""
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
    with _reading(files[0]):
        return read_stack(files)


def _voxels(files: Sequence[Path], stack: Stack) -> np.ndarray:
    """Float32 ``(i, j, k)``."""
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
    geometry, notes = stacks[0].geometry, []
    with _reading(channels[0][0]):
        check_voxels([*geometry.shape, len(channels)], "the channels have")
        if len({uid for each in stacks if (uid := each.datasets[0].get("FrameOfReferenceUID"))}) > 1:
            raise UncertaintyError("the channels' series are in different frames of reference, so may not line up.")
    data = np.empty((len(channels), *geometry.shape), np.float32)
    axis, signs, open_ends = stacks[0].slice_axis, [], set()
    for number, (files, stack) in enumerate(zip(channels, stacks, strict=True)):
        voxels, reached = _voxels(files, stack), np.arange(geometry.shape[axis])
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


def _resampled(voxels: np.ndarray, own: Geometry, wanted: Geometry) -> tuple[np.ndarray, np.ndarray]:
    """The voxels on the wanted grid, and where on it they reach."""
    to_own = np.linalg.inv(own.affine) @ wanted.affine
    result = regrid(torch.from_numpy(voxels.copy()), to_own, wanted.shape, np.nan).numpy()
    return np.nan_to_num(result), np.isfinite(result)
