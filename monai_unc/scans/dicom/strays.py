"""Telling the files that make a series' volume from the others that share its UID."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping
from functools import lru_cache
from pathlib import Path

import numpy as np

from monai_unc.scans.dicom.header import Header, quietly, read_dataset

REPEATS = "copies of a DICOM image"
OTHER_LAYOUT = "DICOM images in another plane or size than their series"
OTHER_TYPE = "DICOM images of another type than their series"
NOT_MAGNITUDE = "DICOM phase, real or imaginary images beside their magnitude"

#: A volume outnumbers its strays at least this many times. The planes of a localiser are about equally many.
_MAJORITY = 3
#: In mm, how close two slices must lie to be at one position.
SAME_POSITION = 0.01

Images = Mapping[Path, Header]


def find_strays(images: Images) -> dict[Path, str]:
    """The files of a series that are no part of its volume, each with the reason. Of equal images the first stays."""
    steps: dict[str, Callable[[Images], Iterable[Path]]] = {
        OTHER_LAYOUT: _in_another_layout,
        NOT_MAGNITUDE: _beside_the_magnitude,
        OTHER_TYPE: _of_another_type,
        REPEATS: _repeats,
    }
    strays: dict[Path, str] = {}
    for reason, find in steps.items():
        strays |= dict.fromkeys(find({path: images[path] for path in images if path not in strays}), reason)
    return strays


def _outnumbered(images: Images, kind_of: Callable[[Header], object]) -> list[Path]:
    """The images that are not of the commonest kind, if that has a clear majority."""
    counts = Counter[object]()
    for header in images.values():
        counts[kind_of(header)] += header.frames
    ((commonest, count),) = counts.most_common(1)
    if count < _MAJORITY * (counts.total() - count):
        return []
    return [path for path, header in images.items() if kind_of(header) != commonest]


def _in_another_layout(images: Images) -> list[Path]:
    """Such as the picture that shows where a reformat's slices were cut. Headers round, so layouts are not equal."""
    layouts = Counter(header.layout for header in images.values())
    ((commonest, _),) = layouts.most_common(1)
    usual = {layout for layout in layouts if layout.matches(commonest)}
    return _outnumbered(images, lambda header: None if header.layout in usual else header.layout)


def _beside_the_magnitude(images: Images) -> list[Path]:
    others = [path for path, header in images.items() if not header.is_magnitude]
    return others if len(others) < len(images) else []


def _of_another_type(images: Images) -> list[Path]:
    """Such as a projection. Scanners also vary the type among true slices, but those take a free place in the row."""
    odd = {path for path in _outnumbered(images, lambda header: header.image_type) if images[path].point}
    usual = [header for path, header in images.items() if path not in odd and header.point]
    normal = usual[0].layout.normal if usual else None
    if not odd or normal is None:
        return []
    heights = np.sort([header.point @ normal for header in usual])
    gaps = np.diff(heights)
    if not (gaps > SAME_POSITION).any():
        return []
    step, reach = np.median(gaps[gaps > SAME_POSITION]), len(odd) + 0.5

    def is_a_slice(header: Header) -> bool:
        distance = np.abs(heights - header.point @ normal).min() / step
        return bool(0.75 < distance < reach)

    return [path for path in odd if not is_a_slice(images[path])]


def _repeats(images: Images) -> list[Path]:
    """The files that show an earlier one's image again, under whatever UID, name and compression.

    A series with different images at one position is no volume, so it is left as it is, and fails when it is read.
    """
    by_place = defaultdict(list)
    for path, header in images.items():
        by_place[header.place or path].append(path)
    repeats = []
    for paths in (paths for paths in by_place.values() if len(paths) > 1):
        kept = next((path for path in paths if _image_digest(path)), paths[0])
        for path in (path for path in paths if path != kept):
            is_broken_copy = images[path].instance == images[kept].instance and not _image_digest(path)
            if _image_digest(path) != _image_digest(kept) and not is_broken_copy:
                return []
            repeats.append(path)
    return repeats


def _image_digest(path: Path) -> str | None:
    """A hash of the file's pixels and their rescaling. None if they cannot be decoded."""
    try:
        status = path.stat()
    except OSError:
        return None
    return _cached_digest(path, status.st_size, status.st_ctime_ns)


@lru_cache(maxsize=2**16)
def _cached_digest(path: Path, *_stamp: int) -> str | None:
    with quietly():
        try:
            dataset = read_dataset(path)
            rescaling = float(dataset.get("RescaleSlope") or 1), float(dataset.get("RescaleIntercept") or 0)
            return hashlib.sha256(np.append(dataset.pixel_array, rescaling).tobytes()).hexdigest()
        except MemoryError:
            raise
        except Exception:  # pydicom and its decoders raise a dozen kinds
            return None
