"""From one DICOM series for each channel to a `Scan`."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import nibabel as nib
import numpy as np

from monai_unc.errors import UncertaintyError
from monai_unc.scans.dicom.header import quietly, read_dataset
from monai_unc.scans.dicom.stack import Stack, read_stack
from monai_unc.scans.limits import check_voxels
from monai_unc.scans.read import UnreadableScan, fit_scan
from monai_unc.scans.regrid import regrid
from monai_unc.scans.scan import Geometry, InputRequirements, Scan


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
    except Exception as error:  # pydicom and its decoders raise a dozen kinds
        cause = "is damaged, cut short, or compressed in a way that cannot be decoded"
        raise UnreadableScan(f"{path}: the DICOM data {cause} ({type(error).__name__}).") from None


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
                frame = stack.frames[place := places.pop((file, number))]
                slices[place] = pixels * frame.slope + frame.intercept
    if places:
        raise UnreadableScan(f"{files[0]}: the series has fewer images than its headers say.")
    return nib.apply_orientation(slices.T, stack.turn)


def read_series(channels: Sequence[Sequence[Path]], needs: InputRequirements) -> Scan:
    """Each channel is its series' files. The first gives the grid, and the others are resampled to it."""
    stacks = [open_stack(files) for files in channels]
    geometry, notes = stacks[0].geometry, []
    with _reading(channels[0][0]):
        check_voxels([*geometry.shape, len(channels)], "the channels have")
        if len({uid for each in stacks if (uid := each.datasets[0].get("FrameOfReferenceUID"))}) > 1:
            raise UncertaintyError("the channels' series are in different frames of reference, so may not line up.")
    data = np.empty((len(channels), *geometry.shape), np.float32)
    for number, (files, stack) in enumerate(zip(channels, stacks, strict=True)):
        voxels = _voxels(files, stack)
        if not stack.geometry.matches(geometry):
            voxels, covered = _resampled(voxels, stack.geometry, geometry)
            if covered < 0.5:
                raise UnreadableScan(f"{files[0]}: this series covers only {covered:.0%} of the first channel's.")
            rest = f" It covers {covered:.0%} of that, and is 0 in the rest." * (covered < 0.995)
            notes.append(f"Channel {number} was resampled to the grid of the first.{rest}")
        data[number] = voxels
    with _reading(channels[0][0]):
        return fit_scan(Scan(data, geometry, notes), needs)


def _resampled(voxels: np.ndarray, own: Geometry, wanted: Geometry) -> tuple[np.ndarray, float]:
    """With the share of the wanted grid that it covers."""
    result = regrid(voxels, np.linalg.inv(own.affine) @ wanted.affine, wanted.shape, np.nan)
    return np.nan_to_num(result), float(np.isfinite(result).mean())
