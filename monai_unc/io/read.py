"""Reading image files into a `Scan` that fits the model, and telling masks from scans.

Every format but DICOM is read through here, so that any fault becomes one sentence with the file's path.
"""

import re
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from types import ModuleType

import numpy as np

from monai_unc.errors import UncertaintyError, first_line
from monai_unc.io import formats, itk, picture
from monai_unc.io.legends import Segment, header_segments
from monai_unc.io.scan import Geometry, InputRequirements, Scan, check_voxels

#: The words that may follow a case's name in the name of its mask.
MASK_WORDS = ("seg", "dseg", "segmentation", "label", "labels", "mask", "gt")

_MASK_NAME = re.compile(rf"(^|[\W_])({'|'.join(MASK_WORDS)}|probseg|masks|segmentations)($|[\W_\d])", re.IGNORECASE)
_FEW_LABELS, _MANY_LABELS = 16, 256
#: A mask packs to under this many bytes, so that a larger file need not be read unless it is stored unpacked.
_PACKED_MASK = 2**22


class UnreadableScan(UncertaintyError):
    """A scan cannot be read, or does not fit the model. The message begins with the file's path."""


@contextmanager
def _reader(path: Path) -> Iterator[ModuleType]:
    """Yield the module that reads this file, and turn errors inside the block into `UnreadableScan`."""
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
    """Read a file's grid. For a volume, the header is enough."""
    with _reader(path) as reader:
        return reader.geometry(path)


def read_image(path: Path) -> Scan:
    """Read one file as it is, without checking it against a model."""
    with _reader(path) as reader:
        return reader.read(path)


def read_mask(path: Path) -> tuple[np.ndarray, Geometry]:
    """Read a mask in a model's form, as labels ``(i, j, k)`` or a channel for each class, with its grid."""
    mask = read_image(path)
    return (mask.data[0] if len(mask.data) == 1 else mask.data).astype(np.uint16), mask.geometry


def read_segments(path: Path) -> list[Segment]:
    """List the segments that a label image's header names."""
    with _reader(path) as reader:
        return header_segments(itk.header_fields(path)) if reader is itk else []


def read_scan(files: Sequence[Path], needs: InputRequirements) -> Scan:
    """Read a scan from one file, or from one file per channel, and check it against what the model takes."""
    scan = read_image(files[0])
    other_channels = []
    for path in files[1:]:
        with _reader(path) as reader:
            check_voxels([*scan.geometry.shape, len(files)], "the channels have")
            channel = reader.read(path)
            if not channel.geometry.matches(scan.geometry):
                raise UncertaintyError(f"this channel does not lie on the grid of {files[0].name}.")
            other_channels.append(channel.data)
            scan.notes += [note for note in channel.notes if note not in scan.notes]
    if other_channels:
        scan.data = np.concatenate([scan.data, *other_channels])
    with _reader(files[0]):
        return fit_scan(scan, needs, from_several_files=bool(other_channels))


def fit_scan(scan: Scan, needs: InputRequirements, *, from_several_files: bool = False) -> Scan:
    """Check a scan's dimensions, channels and values against the model, and repair it in place where that is safe."""
    _check_dims(scan.geometry, needs)
    if scan.geometry.is_picture and not from_several_files:
        scan.data = picture.fit_channels(scan.data, needs.channels)
    if needs.channels not in (None, len(scan.data)):
        hint = "; if these numbered files are separate scans, list them in a CSV" if from_several_files else ""
        raise UncertaintyError(f"{len(scan.data)} channel(s) found, but the network takes {needs.channels}{hint}.")
    _check_and_fill_values(scan)
    return scan


def _check_dims(geometry: Geometry, needs: InputRequirements) -> None:
    if needs.dims == 3 and geometry.is_picture:
        raise UncertaintyError("this is a 2D picture without orientation or spacing, not a 3D scan.")
    if needs.dims == 3 and min(geometry.shape) == 1:
        raise UncertaintyError("the image has only one slice, but the network is 3D.")


def _check_and_fill_values(scan: Scan) -> None:
    """Refuse an image that shows nothing, and fill in NaN, which is ordinary outside the field of view."""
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
        value = f"{scan.data.flat[0]:g}"
        raise UncertaintyError(f"the image is constant (all {'zero' if value == '0' else value}).")
    if constant and not scan.geometry.is_picture:
        raise UncertaintyError(f"channel {constant[0]} is constant, so part of the scan is missing.")


def is_mask(path: Path) -> bool:
    """Whether an image file is a mask rather than a scan.

    The values decide. A name such as ``a_seg.nii.gz`` or ``masks/a.png`` settles the doubtful ones.
    """
    try:
        stamps = tuple((file.stat().st_size, file.stat().st_ctime_ns) for file in formats.with_data_file(path))
    except OSError:
        stamps = ()
    return _is_mask(path, stamps)


@lru_cache(maxsize=2**14)  # a watched folder is searched again and again
def _is_mask(path: Path, _stamps: object) -> bool:
    named_as_mask = bool(_MASK_NAME.search(formats.stem(path)) or _MASK_NAME.fullmatch(path.parent.name))
    try:
        if not named_as_mask and not _packs_like_a_mask(formats.with_data_file(path)[-1]):
            return False
        image = read_image(path)
    except (UncertaintyError, OSError, MemoryError):
        return named_as_mask
    voxels = image.data[:3] if image.geometry.is_picture else image.data
    low, high = voxels.min(), voxels.max()
    if low == high or low != 0:
        return named_as_mask and low == high
    if named_as_mask and high <= 1:
        return True  # probabilities count too
    values = np.unique(voxels)
    if len(values) > _MANY_LABELS * (64 if named_as_mask else 1) or not np.array_equal(values, values.round()):
        return False
    if len(values) <= _FEW_LABELS:
        return True
    alike = _share_like_their_neighbour(voxels)
    return alike > 0.5 if named_as_mask else alike > 0.8 and image.geometry.dims == 3


def _packs_like_a_mask(path: Path) -> bool:
    """Whether the file is small, or a sample from its middle compresses more than twentyfold."""
    size = path.stat().st_size
    if size < _PACKED_MASK:
        return True
    with path.open("rb") as stream:
        stream.seek(size // 2)
        middle = stream.read(2**20)
    return 20 * len(zlib.compress(middle, 1)) < len(middle)


def _share_like_their_neighbour(voxels: np.ndarray) -> float:
    """Return the share of non-zero voxels that equal their neighbour along the first spatial axis.

    It is high in a mask, which is made of flat patches.
    """
    inside = voxels[:, 1:] != 0
    return float((voxels[:, 1:] == voxels[:, :-1])[inside].mean()) if inside.any() else 0.0
