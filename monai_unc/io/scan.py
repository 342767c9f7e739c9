"""A scan in memory, and the grid that its results are written on."""

from dataclasses import dataclass, field

import nibabel as nib
import numpy as np

from monai_unc.errors import UncertaintyError

#: ITK's world axes point left, posterior and up; NIfTI's point right, anterior and up.
LPS_TO_RAS = np.diag([-1.0, -1.0, 1.0, 1.0])


@dataclass(frozen=True, eq=False)
class Geometry:
    """A file's voxel grid.

    Attributes:
        shape: ``(i, j, k)`` in the file's own order, with ``k`` 1 for a 2D image. A picture's ``i`` counts columns
            from the left and its ``j`` rows from the top.
        affine: from voxel index to RAS world coordinates in mm.
        spacing: voxel size in mm, to the last digit that the file states.
        header: holds geometry and nothing else; every output is written with a copy.
        dims: 2 or 3.
        is_picture: the file has neither orientation nor spacing, so ``affine`` is only a convention.
    """

    shape: tuple[int, ...]
    affine: np.ndarray
    spacing: tuple[float, ...]
    header: nib.Nifti1Header
    dims: int = 3
    is_picture: bool = False

    def __post_init__(self) -> None:
        check_affine(self.affine)

    @classmethod
    def from_affine(cls, shape: tuple[int, ...], affine: np.ndarray, *, is_picture: bool = False) -> "Geometry":
        """For a 2D or 3D grid that did not come from a NIfTI file."""
        check_affine(affine)
        header = nib.Nifti1Header()
        header.set_qform(affine, code="scanner")
        header.set_sform(affine, code="scanner")
        header.set_xyzt_units("mm")
        spacing = tuple(nib.affines.voxel_sizes(affine).tolist())
        return cls((*shape, 1)[:3], affine, spacing, header, len(shape), is_picture)

    @property
    def orientation(self) -> str | None:
        """Where the three axes point, such as ``RAS``. None for a 2D image."""
        return "".join(nib.aff2axcodes(self.affine)) if self.dims == 3 else None

    @property
    def voxel_ml(self) -> float | None:
        return abs(float(np.linalg.det(self.affine[:3, :3]))) / 1000 if self.dims == 3 else None

    @property
    def upright_affine(self) -> np.ndarray:
        """The same axis order and spacing, without obliquity, tilt, origin or the header's rounding errors."""
        upright = np.diag([0.0, 0.0, 0.0, 1.0])
        for axis, (world_axis, sign) in enumerate(nib.io_orientation(self.affine)):
            upright[int(world_axis), axis] = sign * float(f"{self.spacing[axis]:.6g}")
        return upright

    def matches(self, other: "Geometry") -> bool:
        """The same voxels in the same places, to a twentieth of a voxel at every corner."""
        if self.shape != other.shape:
            return False
        corners = np.indices((2, 2, 2)).reshape(3, -1).T * self.shape
        moved = nib.affines.apply_affine(np.linalg.inv(self.affine) @ other.affine, corners)
        return bool(np.abs(moved - corners).max() < 0.05)


def check_affine(affine: np.ndarray) -> None:
    if not np.isfinite(affine).all() or np.linalg.matrix_rank(affine[:3, :3]) < 3:
        raise UncertaintyError("the header's orientation or spacing is zero or not a number.")


@dataclass(eq=False)
class Scan:
    """
    Attributes:
        data: float32, ``(C, i, j, k)``.
        notes: sentences about anything that had to be repaired.
    """

    data: np.ndarray
    geometry: Geometry
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Needs:
    """What a model takes. ``channels`` is None where any number may do; a 2D model also reads volumes."""

    channels: int | None = None
    dims: int = 2
