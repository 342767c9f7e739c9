"""Writing a mask or map on its scan's grid, as NIfTI or NRRD.

SimpleITK's writer takes no stream and cannot state a unit, so the NRRD header's few lines are written here.
"""

import gzip
from collections.abc import Mapping
from pathlib import Path
from typing import BinaryIO

import nibabel as nib
import numpy as np

from monai_unc.files import whole_file
from monai_unc.io.scan import LPS_TO_RAS, Geometry, ItkGrid

_NRRD_FLOATS = {"float32": "float", "float64": "double"}  # whole numbers have NumPy's names


def write_nrrd(
    stream: BinaryIO, voxels: np.ndarray, geometry: Geometry, segments: Mapping[str, str] | None = None
) -> None:
    """Write voxels ``(i, j, k)`` or ``(C, i, j, k)`` to a stream as gzipped NRRD.

    Args:
        segments: the fields of a Slicer segmentation. That is always 3D, and its channels are a list of layers.
    """
    grid = geometry.itk or ItkGrid(LPS_TO_RAS @ geometry.affine)
    dims = 3 if segments else geometry.dims
    columns = grid.affine[:dims, [*range(dims), 3]].T.tolist()
    *axes, origin = (f"({','.join(map(repr, column))})" for column in columns)
    channels = voxels.shape[:-3]
    lines = [
        "NRRD0004",
        f"type: {_NRRD_FLOATS.get(voxels.dtype.name, voxels.dtype.name)}",
        f"dimension: {len(channels) + dims}",
        "space: left-posterior-superior" if dims == 3 else "space dimension: 2",
        "sizes: " + " ".join(map(str, channels + geometry.shape[:dims])),
        "space directions: " + " ".join(["none"] * len(channels) + axes),
        "kinds: " + " ".join(["list" if segments else "vector"] * len(channels) + ["domain"] * dims),
        "space units: " + " ".join([f'"{grid.unit}"'] * dims),
        f"space origin: {origin}",
        "endian: little",
        "encoding: gzip",
        *(f"{key}:={value}" for key, value in (segments or {}).items()),
    ]
    stream.write("\n".join([*lines, "", ""]).encode())
    with gzip.GzipFile("", "wb", compresslevel=1, fileobj=stream, mtime=0) as packed:
        for plane in np.moveaxis(voxels, -1, 0):
            packed.write(plane.astype(voxels.dtype.newbyteorder("<"), copy=False).tobytes("F"))


def write_volume(path: Path, voxels: np.ndarray, geometry: Geometry) -> None:
    """Write ``(i, j, k)`` or ``(C, i, j, k)`` in the array's own type, with no text in the header.

    ``path`` ends in one of ``geometry.output_endings``.
    """
    if voxels.shape[-3:] != geometry.shape:
        raise ValueError(f"{path.name} has shape {voxels.shape}, but its scan has {geometry.shape}.")
    if path.suffix == ".nrrd":
        with whole_file(path) as stream:
            write_nrrd(stream, voxels, geometry)
        return
    stored = np.moveaxis(voxels, 0, -1) if voxels.ndim == 4 else voxels.reshape(geometry.shape[: geometry.dims])
    image_class = nib.Nifti2Image if isinstance(geometry.header, nib.Nifti2Header) else nib.Nifti1Image
    image = image_class(stored, None, geometry.header, dtype=stored.dtype)
    image.header["pixdim"][:4] = geometry.header["pixdim"][:4]
    with whole_file(path) as stream, gzip.GzipFile("", "wb", compresslevel=1, fileobj=stream, mtime=0) as packed:
        image.to_stream(packed)
