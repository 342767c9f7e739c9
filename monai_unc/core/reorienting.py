"""Showing a model a scan in another axis order than it is stored in."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import nibabel as nib
import numpy as np

from monai_unc.models.segmenter import Prepared
from monai_unc.scans.scan import Scan


def prepared_as(order: str, scan: Scan, prepare: Callable[[Scan], Prepared]) -> Prepared:
    """Prepare the scan as if it were stored in this order, such as ``RAS``. Results return to its own grid."""
    stored, wanted = nib.io_orientation(scan.geometry.affine), nib.orientations.axcodes2ornt(tuple(order))
    there, back = nib.orientations.ornt_transform(stored, wanted), nib.orientations.ornt_transform(wanted, stored)
    to_stored, data = nib.orientations.inv_ornt_aff(there, scan.geometry.shape), _turned(scan.data, there)
    spacing = tuple(np.take(scan.geometry.spacing, back[:, 0].astype(int)).tolist())
    geometry = replace(scan.geometry, shape=data.shape[1:], affine=scan.geometry.affine @ to_stored, spacing=spacing)
    prepared = prepare(Scan(np.ascontiguousarray(data), geometry, scan.notes))

    def deliver(output: Any) -> np.ndarray:
        return _turned(prepared.deliver(output), back)

    return replace(prepared, from_scan=prepared.from_scan @ np.linalg.inv(to_stored), deliver=deliver)


def _turned(voxels: np.ndarray, change: np.ndarray) -> np.ndarray:
    """``(i, j, k)`` or ``(C, i, j, k)``."""
    if voxels.ndim == 3:
        return nib.apply_orientation(voxels, change)
    return np.moveaxis(nib.apply_orientation(np.moveaxis(voxels, 0, -1), change), -1, 0)
