"""Reading FreeSurfer's ``.mgz`` and ``.mgh``."""

from pathlib import Path
from typing import Any

import numpy as np
from nibabel.freesurfer.mghformat import MGHHeader, header_dtype

from monai_unc.errors import UncertaintyError
from monai_unc.io.binary import VoxelBlock, is_gzip, open_unpacked
from monai_unc.io.scan import Geometry, Scan


def recognises(start: bytes) -> bool:
    return start.startswith(b"\0\0\0\1") and len(start) >= header_dtype.itemsize


def data_files(path: Path) -> list[Path]:
    return []


def geometry(path: Path) -> Geometry:
    return header_geometry(_open(path).header)


def read(path: Path) -> Scan:
    block = _open(path)
    return Scan(block.read(), header_geometry(block.header))


def header_geometry(header: Any) -> Geometry:
    """Return the grid that nibabel's MGH header describes."""
    return Geometry.from_affine(tuple(map(int, header.get_data_shape()[:3])), header.get_affine().astype(float))


def _open(path: Path) -> VoxelBlock:
    with open_unpacked(path, is_gzip(path)) as stream:
        start = stream.read(header_dtype.itemsize)
    if not recognises(start):
        raise UncertaintyError("the file cannot be read, as it is damaged or not an image; export the scan again.")
    if np.frombuffer(start, header_dtype)["goodRASFlag"][0] <= 0:  # nibabel would make one up
        raise UncertaintyError("the header has no orientation (goodRASFlag is unset); convert the scan again.")
    return VoxelBlock(MGHHeader(start), path, is_gzip(path))
