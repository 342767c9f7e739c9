"""Checking a compressed stream to its end. nibabel and ITK both stop reading before its checksum."""

import zlib
from typing import BinaryIO

from monai_unc.errors import UncertaintyError

_BLOCK = 2**22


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
