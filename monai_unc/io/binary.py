"""The bytes of an image file: unpacking them, checking them to their end, and reading a block of voxels."""

import gzip
import math
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, cast

import numpy as np
from nibabel.arrayproxy import ArrayProxy
from numpy.lib.recfunctions import structured_to_unstructured

from monai_unc.errors import UncertaintyError, dimensions
from monai_unc.io.scan import check_voxels

_BLOCK_BYTES = 2**22
_GZIP_MAGIC = b"\x1f\x8b\x08"
_START_BYTES = 4096
#: Deflate cannot compress any data by more than this factor.
_MOST_DEFLATE_RATIO = 1032


def is_gzip(path: Path) -> bool:
    with path.open("rb") as stream:
        return stream.read(len(_GZIP_MAGIC)) == _GZIP_MAGIC


def open_unpacked(path: Path, packed: bool) -> BinaryIO:
    """Open a file for reading bytes, through gzip if it is ``packed``."""
    return cast(BinaryIO, gzip.open(path)) if packed else path.open("rb")


def first_bytes(path: Path) -> bytes:
    """Return enough of the unpacked file to tell its format, or no bytes if it cannot be read."""
    try:
        if not path.is_file():
            return b""
        with path.open("rb") as stream:
            start = stream.read(_START_BYTES)
        return (
            zlib.decompressobj(zlib.MAX_WBITS | 16).decompress(start, _START_BYTES)
            if start.startswith(_GZIP_MAGIC)
            else start
        )
    except (OSError, zlib.error):
        return b""


def unpacked_size(stream: BinaryIO) -> int:
    """Count the bytes that the rest of a gzip or zlib stream unpacks to, without holding them in memory."""
    size = 0
    packed = stream.read(_BLOCK_BYTES)
    while True:
        unpacker = zlib.decompressobj(zlib.MAX_WBITS | 32)  # either header
        while not unpacker.eof:
            try:
                unpacked = len(unpacker.decompress(packed, _BLOCK_BYTES))
            except zlib.error:
                raise UncertaintyError("the file is corrupt (its gzip checksum fails).") from None
            size += unpacked
            packed = unpacker.unused_data or unpacker.unconsumed_tail or stream.read(_BLOCK_BYTES)
            if not (packed or unpacked or unpacker.eof):
                raise UncertaintyError("the file is truncated.")
        if not packed.startswith(b"\x1f"):  # else another gzip member follows
            return size


@dataclass(frozen=True)
class VoxelBlock:
    """The voxels of a NIfTI or MGH file, not yet read.

    ``header`` is nibabel's. The size that it claims is checked first, as nibabel allocates that before it reads.
    """

    header: Any
    path: Path
    packed: bool

    def __post_init__(self) -> None:
        check_shape(self._shape)
        if self._end > self.path.stat().st_size * (_MOST_DEFLATE_RATIO if self.packed else 2):
            raise UncertaintyError(
                f"the header claims {dimensions(self._shape)} voxels, far more than the file holds; "
                "it is truncated or damaged."
            )
        check_voxels(self._shape, "the image has")

    @property
    def _shape(self) -> tuple[int, ...]:
        return tuple(int(size) for size in self.header.get_data_shape())

    @property
    def _end(self) -> int:
        """The offset in the unpacked file at which the voxels end."""
        return self.header.get_data_offset() + math.prod(self._shape) * self.header.get_data_dtype().itemsize

    def read(self) -> np.ndarray:
        """Read the voxels as float32 ``(C, i, j, k)``, after checking that the file is complete."""
        with self.path.open("rb") as stream:
            size = unpacked_size(stream) if self.packed else self.path.stat().st_size
        if size < self._end:
            raise UncertaintyError(
                f"the file is truncated: the header claims {dimensions(self._shape)} voxels, more than the file holds."
            )
        with open_unpacked(self.path, self.packed) as stream:
            return channels_first(ArrayProxy(stream, self.header, mmap=False))


def check_shape(shape: tuple[int, ...]) -> None:
    """Refuse a shape with fewer than two axes, or with an empty one."""
    if len(shape) < 2 or min(shape) < 1:
        raise UncertaintyError(f"the header claims {dimensions(shape)} voxels, which is not an image.")


def channels_first(voxels: Any) -> np.ndarray:
    """Convert nibabel's array or proxy to float32 ``(C, i, j, k)``. The result may share an array's memory."""
    space = (*voxels.shape, 1)[:3]
    if voxels.dtype.names:  # RGB or RGBA
        voxels = structured_to_unstructured(np.asarray(voxels)).reshape(*space, -1, len(voxels.dtype.names))
    if voxels.dtype.kind not in "biuf":
        raise UncertaintyError(f"the voxels are {voxels.dtype.name}, not real numbers.")
    if sum(size > 1 for size in voxels.shape[3:]) > 1:
        raise UncertaintyError(f"the image is {dimensions(voxels.shape)}, with more than one axis beyond space.")
    return np.moveaxis(np.asarray(voxels, dtype=np.float32).reshape(*space, -1), -1, 0)
