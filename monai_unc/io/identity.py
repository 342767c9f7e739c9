"""Hashes of a mask's and a scan's voxels, which no change of a file's format, type or axis order alters."""

import hashlib
import math

import nibabel as nib
import numpy as np

from monai_unc.io.scan import Geometry, Scan

#: About so many voxels of each channel stand for a scan. Hashing all of a large CT would take seconds.
_SAMPLED_VOXELS = 2**18


def _upright(voxels: np.ndarray, geometry: Geometry) -> np.ndarray:
    """View ``(i, j, k)`` or ``(C, i, j, k)`` in the axis order RAS, with the channels last."""
    channels_last = np.moveaxis(voxels.reshape(-1, *geometry.shape), 0, -1)
    return nib.apply_orientation(channels_last, nib.io_orientation(geometry.affine))


def hash_mask(mask: np.ndarray, geometry: Geometry) -> str:
    """Hash a mask of labels ``(i, j, k)``, or of a channel for each class ``(C, i, j, k)``."""
    voxels, corner = _upright(mask, geometry), []
    shape = voxels.shape
    for axis in range(3):  # only the box around the mask is copied
        filled = np.flatnonzero(voxels.any(axis=tuple({0, 1, 2, 3} - {axis})))
        start, stop = (int(filled[0]), int(filled[-1]) + 1) if len(filled) else (0, 0)
        voxels = voxels[(slice(None),) * axis + (slice(start, stop),)]
        corner.append(start)
    digest = hashlib.sha256(repr((shape, corner, voxels.shape)).encode())
    for plane in voxels:
        digest.update(np.ascontiguousarray(plane, "<u2").data)
    return digest.hexdigest()


def hash_scan(scan: Scan) -> str:
    """Hash an evenly spaced sample of a scan's voxels. It tells one scan from another, but may miss a small edit."""
    step = math.ceil((math.prod(scan.geometry.shape) / _SAMPLED_VOXELS) ** (1 / scan.geometry.dims))
    sample = _upright(scan.data, scan.geometry)[::step, ::step, ::step]
    return hashlib.sha256(repr(sample.shape).encode() + sample.astype("<f4").tobytes()).hexdigest()
