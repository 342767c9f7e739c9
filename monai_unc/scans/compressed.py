"""Compressed files, told by their content and checked to their end. nibabel and ITK stop before the checksum."""

import gzip
import zlib
from pathlib import Path
from typing import BinaryIO, cast

from monai_unc.errors import UncertaintyError

_BLOCK = 2**22
_GZIP = b"\x1f\x8b\x08"
_START = 4096


def is_gzip(path: Path) -> bool:
    with path.open("rb") as stream:
        return stream.read(len(_GZIP)) == _GZIP


def open_unpacked(path: Path, packed: bool) -> BinaryIO:
    return cast(BinaryIO, gzip.open(path)) if packed else path.open("rb")


def first_bytes(path: Path) -> bytes:
    """Enough of the unpacked file to tell its format, and nothing if it cannot be read."""
    try:
        if not path.is_file():
            return b""
        with path.open("rb") as stream:
            start = stream.read(_START)
        return zlib.decompressobj(zlib.MAX_WBITS | 16).decompress(start, _START) if start.startswith(_GZIP) else start
    except (OSError, zlib.error):
        return b""


def unpacked_size(stream: BinaryIO) -> int:
    """The bytes in the gzip or zlib data from here on, without holding them in memory."""
    size, packed = 0, stream.read(_BLOCK)
    while True:
        unpacker = zlib.decompressobj(zlib.MAX_WBITS | 32)  # either header
        while not unpacker.eof:
            try:
                unpacked = len(unpacker.decompress(packed, _BLOCK))
            except zlib.error:
                raise UncertaintyError("the file is corrupt (its gzip checksum fails).") from None
            size += unpacked
            packed = unpacker.unused_data or unpacker.unconsumed_tail or stream.read(_BLOCK)
            if not (packed or unpacked or unpacker.eof):
                raise UncertaintyError("the file is truncated.")
        if not packed.startswith(b"\x1f"):  # else another gzip member follows
            return size
