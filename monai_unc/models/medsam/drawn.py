"""The axes in which boxes are drawn: those that ITK, and so ITK-SNAP, gives a scan."""

from dataclasses import dataclass

import nibabel as nib
import numpy as np

from monai_unc.errors import UncertaintyError
from monai_unc.runs.names import Case
from monai_unc.scans.dicom.read import open_stack
from monai_unc.scans.dicom.stack import Stack
from monai_unc.scans.scan import Geometry

_UNTURNED = np.array([[0, 1], [1, 1], [2, 1]])


@dataclass(frozen=True, eq=False)
class DrawnGrid:
    """A scan's voxels as x, y and slice.

    A file keeps its own axes. A DICOM series, which we read in dcm2niix's order, gets back its images' columns and
    rows, with the slices along their normal.

    Attributes:
        geometry: the scan's, as we read it.
        turn: from x, y and slice to the scan's axes, as in nibabel.
        slices: for each slice index that a viewer shows, the slice of this grid.
    """

    geometry: Geometry
    turn: np.ndarray
    slices: list[int]

    @classmethod
    def of(cls, case: Case, geometry: Geometry) -> "DrawnGrid":
        if not case.series:
            return cls(geometry, _UNTURNED, list(range(geometry.shape[2])))
        stack = open_stack(case.series[0].files)
        return cls(geometry, stack.turn, _in_itks_order(stack))

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.geometry.shape[int(axis)] for axis in self.turn[:, 0])

    @property
    def from_scan(self) -> np.ndarray:
        """The 4 x 4 matrix from a voxel index of the scan to one of this grid."""
        return nib.orientations.inv_ornt_aff(self.turn, self.shape)

    def as_drawn(self, voxels: np.ndarray) -> np.ndarray:
        """Turn an array ``(i, j, k, ...)`` of the scan to this grid."""
        return nib.apply_orientation(voxels, nib.io_orientation(self.from_scan))

    def as_scan(self, voxels: np.ndarray) -> np.ndarray:
        """Turn an array ``(x, y, slice, ...)`` to the scan's grid."""
        return nib.apply_orientation(voxels, self.turn)


def is_read_across_its_slices(case: Case) -> bool:
    """Whether the case is a DICOM series whose third axis, as we read it, lies within its images."""
    try:
        return bool(case.series) and open_stack(case.series[0].files).turn[2, 0] != 2
    except UncertaintyError:  # running the case will say why
        return False


def _in_itks_order(stack: Stack) -> list[int]:
    """ITK sorts a series' files along their normal, but leaves the frames of one file in their stored order."""
    file_places = {frame.file: place for place, frame in enumerate(stack.frames)}
    keys = [(file_places[frame.file], frame.number) for frame in stack.frames]
    return sorted(range(len(keys)), key=keys.__getitem__)
