"""Writing a mask or map on its scan's grid."""

import gzip
from pathlib import Path

import nibabel as nib
import numpy as np

from monai_unc.files.write import whole_file
from monai_unc.scans.nrrd_output import write_nrrd
from monai_unc.scans.scan import Geometry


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
    kind = nib.Nifti2Image if isinstance(geometry.header, nib.Nifti2Header) else nib.Nifti1Image
    image = kind(stored, None, geometry.header, dtype=stored.dtype)
    image.header["pixdim"][:4] = geometry.header["pixdim"][:4]
    with whole_file(path) as stream, gzip.GzipFile("", "wb", compresslevel=1, fileobj=stream, mtime=0) as packed:
        image.to_stream(packed)
