"""Telling a mask from a scan, by its values and its name."""

import re
import zlib
from functools import lru_cache
from pathlib import Path

import numpy as np

from monai_unc.errors import UncertaintyError
from monai_unc.scans import formats
from monai_unc.scans.read import read_image

#: What stands behind a case's name in the name of its mask.
MASK_WORDS = ("seg", "dseg", "segmentation", "label", "labels", "mask", "gt")

_MASK_NAME = re.compile(rf"(^|[\W_])({'|'.join(MASK_WORDS)}|probseg|masks|segmentations)($|[\W_\d])", re.IGNORECASE)
_FEW_LABELS, _MANY_LABELS = 16, 256
#: A mask packs to under this many bytes, so that a larger file need not be read unless it is stored unpacked.
_PACKED_MASK = 2**22


def is_mask(path: Path) -> bool:
    """The values decide. A name such as ``a_seg.nii.gz`` or ``masks/a.png`` settles the doubtful ones."""
    try:
        stamps = tuple((each.stat().st_size, each.stat().st_ctime_ns) for each in formats.with_data_file(path))
    except OSError:
        stamps = ()
    return _is_mask(path, stamps)


@lru_cache(maxsize=2**14)  # a watched folder is searched again and again
def _is_mask(path: Path, _stamps: object) -> bool:
    named = bool(_MASK_NAME.search(formats.stem(path)) or _MASK_NAME.fullmatch(path.parent.name))
    try:
        if not named and not _packs_like_a_mask(formats.with_data_file(path)[-1]):
            return False
        image = read_image(path)
    except (UncertaintyError, OSError, MemoryError):
        return named
    voxels = image.data[:3] if image.geometry.is_picture else image.data
    low, high = voxels.min(), voxels.max()
    if low == high or low != 0:
        return named and low == high
    if named and high <= 1:
        return True  # probabilities count too
    values = np.unique(voxels)
    if len(values) > _MANY_LABELS * (64 if named else 1) or not np.array_equal(values, values.round()):
        return False
    if len(values) <= _FEW_LABELS:
        return True
    alike = _share_like_their_neighbour(voxels)
    return alike > 0.5 if named else alike > 0.8 and image.geometry.dims == 3


def _packs_like_a_mask(path: Path) -> bool:
    size = path.stat().st_size
    if size < _PACKED_MASK:
        return True
    with path.open("rb") as stream:
        stream.seek(size // 2)
        middle = stream.read(2**20)
    return 20 * len(zlib.compress(middle, 1)) < len(middle)


def _share_like_their_neighbour(voxels: np.ndarray) -> float:
    """Among the voxels that are not 0, along the first spatial axis. A mask is made of flat patches."""
    inside = voxels[:, 1:] != 0
    return float((voxels[:, 1:] == voxels[:, :-1])[inside].mean()) if inside.any() else 0.0
