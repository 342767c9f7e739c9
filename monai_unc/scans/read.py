"""The one reader: from a case's files to a `Scan` that fits the model, or a sentence that says why not."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType

import numpy as np

from monai_unc.errors import UncertaintyError, first_line
from monai_unc.scans import formats, itk, picture
from monai_unc.scans.legends import Segment, header_segments
from monai_unc.scans.limits import check_voxels
from monai_unc.scans.scan import Geometry, InputRequirements, Scan


class UnreadableScan(UncertaintyError):
    """The message begins with the file's path."""


@contextmanager
def _reader(path: Path) -> Iterator[ModuleType]:
    """The module that reads this file. Whatever goes wrong inside is told with the file's path."""
    try:
        if path.name.startswith("._"):
            raise UncertaintyError("this is a macOS companion file, not an image.")
        reader = formats.reader(path)
        if reader is None:
            raise UncertaintyError(f"the file is not one of {', '.join(formats.ENDINGS)}.")
        for needed in formats.with_data_file(path):
            if not needed.is_file():
                raise UncertaintyError(f"{'the file' if needed == path else needed.name} does not exist.")
        yield reader
    except UncertaintyError as error:
        raise UnreadableScan(f"{path}: {error}") from None
    except MemoryError:
        raise
    except Exception as error:  # the libraries raise a dozen kinds for a damaged file
        raise UnreadableScan(f"{path}: the file cannot be read ({first_line(error)}).") from None


def read_geometry(path: Path) -> Geometry:
    """A volume's grid from its header alone."""
    with _reader(path) as reader:
        return reader.geometry(path)


def read_image(path: Path) -> Scan:
    """One file as it is."""
    with _reader(path) as reader:
        return reader.read(path)


def read_segments(path: Path) -> list[Segment]:
    """List the segments that a label image's header names."""
    with _reader(path) as reader:
        return header_segments(itk.header_fields(path)) if reader is itk else []


def read_scan(files: Sequence[Path], needs: InputRequirements) -> Scan:
    """One file, or one file per channel."""
    scan = read_image(files[0])
    others = []
    for path in files[1:]:
        with _reader(path) as reader:
            check_voxels([*scan.geometry.shape, len(files)], "the channels have")
            other = reader.read(path)
            if not other.geometry.matches(scan.geometry):
                raise UncertaintyError(f"this channel does not lie on the grid of {files[0].name}.")
            others.append(other.data)
            scan.notes += [note for note in other.notes if note not in scan.notes]
    if others:
        scan.data = np.concatenate([scan.data, *others])
    with _reader(files[0]):
        return fit_scan(scan, needs, from_several_files=bool(others))


def fit_scan(scan: Scan, needs: InputRequirements, *, from_several_files: bool = False) -> Scan:
    """Check a scan's dimensions, channels and values against the model, and repair it in place where that is safe."""
    _check_dims(scan.geometry, needs)
    if scan.geometry.is_picture and not from_several_files:
        scan.data = picture.fit_channels(scan.data, needs.channels)
    if needs.channels not in (None, len(scan.data)):
        hint = "; if these numbered files are separate scans, list them in a CSV" if from_several_files else ""
        raise UncertaintyError(f"{len(scan.data)} channel(s) found, but the network takes {needs.channels}{hint}.")
    _check_values(scan)
    return scan


def _check_dims(geometry: Geometry, needs: InputRequirements) -> None:
    if needs.dims == 3 and geometry.is_picture:
        raise UncertaintyError("this is a 2D picture without orientation or spacing, not a 3D scan.")
    if needs.dims == 3 and min(geometry.shape) == 1:
        raise UncertaintyError("the image has only one slice, but the network is 3D.")


def _check_values(scan: Scan) -> None:
    """NaN outside the field of view is ordinary, and is filled in. An image that shows nothing is refused."""
    filled = 0
    for channel in scan.data:
        finite = np.isfinite(channel)
        if not finite.any():
            raise UncertaintyError("the image holds only NaN or infinity.")
        if missing := finite.size - np.count_nonzero(finite):
            channel[~finite] = channel.min(where=finite, initial=np.inf)
            filled += missing
    if filled:
        scan.notes.append(f"{filled} voxels were NaN or infinite, and were set to their channel's minimum.")
    constant = [number for number, channel in enumerate(scan.data) if channel.min() == channel.max()]
    if len(constant) == len(scan.data):
        raise UncertaintyError(f"the image is constant (all {scan.data.flat[0]:g}).".replace("all 0)", "all zero)"))
    if constant and not scan.geometry.is_picture:
        raise UncertaintyError(f"channel {constant[0]} is constant, so part of the scan is missing.")
