"""A scan in memory: its voxels, its grid, how complete its DICOM series is, and what a model requires of it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

import nibabel as nib
import numpy as np

from monai_unc.errors import UncertaintyError, dimensions

#: Voxels times channels, in a file and on the network's grid: four times a 512 x 512 x 2000 CT.
_MAX_VOXELS = 2**31
#: ITK's world axes point left, posterior and up; NIfTI's point right, anterior and up.
LPS_TO_RAS = np.diag([-1.0, -1.0, 1.0, 1.0])


def check_voxels(shape: Sequence[float], subject: str) -> None:
    """Refuse an image with too many voxels. ``subject`` completes "... 30000 x 30000 x 30000 voxels"."""
    if math.prod(float(size) for size in shape) > _MAX_VOXELS:
        raise UncertaintyError(f"{subject} {dimensions(shape)} voxels, more than the limit of {_MAX_VOXELS:,}.")


@dataclass(frozen=True, eq=False)
class ItkGrid:
    """Where ITK places a file's voxels.

    Attributes:
        affine: from voxel index to LPS world coordinates, in the file's own numbers, as ITK converts no units.
        unit: of those numbers.
    """

    affine: np.ndarray
    unit: str = "mm"

    def is_kept_by(self, header: nib.Nifti1Header) -> bool:
        """Whether ITK's filters take a NIfTI file with this header for the same space.

        They allow a millionth of a voxel, which float32 misses for most origins; and ITK reads no tilt from NIfTI.
        """
        if isinstance(header, nib.Nifti2Header):  # which ITK cannot read
            return False
        stored = LPS_TO_RAS @ header.get_sform()
        spacing = nib.affines.voxel_sizes(self.affine)
        direction = self.affine[:3, :3] / spacing
        errors = (
            (stored[:3, 3] - self.affine[:3, 3]) / spacing[0],
            (header["pixdim"][1:4] - spacing) / spacing[0],
            stored[:3, :3] / nib.affines.voxel_sizes(stored) - direction,
            (direction @ direction.T - np.eye(3)) / 50,  # beyond 1e-4 ITK turns to the qform
        )
        return all(np.abs(error).max() < 0.9e-6 for error in errors)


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
        has_spacing: False where the file states no voxel size, and 1 stands in for it.
        itk: where ITK places the file, unless it does so by ``header``.
    """

    shape: tuple[int, ...]
    affine: np.ndarray
    spacing: tuple[float, ...]
    header: nib.Nifti1Header
    dims: int = 3
    is_picture: bool = False
    has_spacing: bool = True
    itk: ItkGrid | None = None

    def __post_init__(self) -> None:
        check_affine(self.affine)

    @classmethod
    def from_affine(cls, shape: tuple[int, ...], affine: np.ndarray, *, is_picture: bool = False) -> "Geometry":
        """Describe a 2D or 3D grid that did not come from a NIfTI file, and make a NIfTI header for it."""
        check_affine(affine)
        header = nib.Nifti1Header() if max(shape) < 2**15 else nib.Nifti2Header()
        header.set_qform(affine, code="scanner")
        header.set_sform(affine, code="scanner")
        header.set_xyzt_units("mm")
        spacing = tuple(nib.affines.voxel_sizes(affine).tolist())
        return cls((*shape, 1)[:3], affine, spacing, header, len(shape), is_picture)

    @classmethod
    def without_spacing(cls, shape: tuple[int, ...], itk_spacing: Sequence[float], *, is_picture: bool) -> "Geometry":
        """Describe the grid of a picture or stack whose file states no voxel size.

        Models get voxels of size 1. Outputs get the size that ITK makes of the file's print resolution.
        """
        in_itk = cls.from_affine(shape, LPS_TO_RAS @ np.diag([*itk_spacing, 1, 1]))
        plain = cls.from_affine(shape, LPS_TO_RAS, is_picture=is_picture)
        return replace(plain, header=in_itk.header, has_spacing=False)

    @property
    def output_endings(self) -> tuple[str, ...]:
        """The formats to write each output in: NIfTI, and NRRD too if ITK would not lay the NIfTI file on the scan."""
        return (".nii.gz",) if self.itk is None or self.itk.is_kept_by(self.header) else (".nii.gz", ".nrrd")

    @property
    def orientation(self) -> str | None:
        """Where the three axes point, such as ``RAS``. None for a 2D image."""
        return "".join(nib.aff2axcodes(self.affine)) if self.dims == 3 else None

    @property
    def voxel_ml(self) -> float | None:
        """A voxel's volume in ml. None for a 2D image, or one without spacing."""
        return abs(float(np.linalg.det(self.affine[:3, :3]))) / 1000 if self.dims == 3 and self.has_spacing else None

    @property
    def upright_affine(self) -> np.ndarray:
        """An affine with the same axis order and spacing, but no obliquity, tilt, origin or rounding errors."""
        upright = np.diag([0.0, 0.0, 0.0, 1.0])
        for axis, (world_axis, sign) in enumerate(nib.io_orientation(self.affine)):
            upright[int(world_axis), axis] = sign * float(f"{self.spacing[axis]:.6g}")
        return upright

    def matches(self, other: "Geometry") -> bool:
        """Whether two grids have the same voxels in the same places, to a twentieth of a voxel at every corner.

        A grid without spacing takes the other's.
        """
        if self.shape != other.shape:
            return False
        corners = np.indices((2, 2, 2)).reshape(3, -1).T * self.shape
        change = np.linalg.inv(self.affine) @ other.affine
        if not (self.has_spacing and other.has_spacing):
            change[:3, :3] /= nib.affines.voxel_sizes(change)
        moved = nib.affines.apply_affine(change, corners)
        return bool(np.abs(moved - corners).max() < 0.05)


def spans_space(affine: np.ndarray) -> bool:
    """Whether an affine is finite and its three axes are independent."""
    return bool(np.isfinite(affine).all() and np.linalg.matrix_rank(affine[:3, :3]) == 3)


def check_affine(affine: np.ndarray) -> None:
    if not spans_space(affine):
        raise UncertaintyError("the header's orientation or spacing is zero or not a number.")


class Shortfall(NamedTuple):
    """A sign in the headers of a DICOM series that slices are missing.

    Attributes:
        measure: the number of ``slices`` or ``files``, the ``first_number`` of its images, the ``number_step`` between
            them, or how many images that were ``left_out`` may stand for a slice.
        stated: what the headers say that it should be, if they do.
    """

    measure: Literal["slices", "files", "first_number", "number_step", "left_out"]
    found: int
    stated: int | None = None


@dataclass(frozen=True)
class SeriesExtent:
    """How much of a scan's DICOM series is known to be there.

    Attributes:
        open_ends: the slices, along ``slice_axis``, at which a series ends whose headers do not say that it is whole.
    """

    slice_axis: int
    shortfalls: list[Shortfall]
    open_ends: list[int]


@dataclass(eq=False)
class Scan:
    """An image in memory, with the grid that it lies on.

    Attributes:
        data: float32, ``(C, i, j, k)``.
        notes: sentences about anything that had to be repaired.
        extent: how complete its DICOM series is. None for any other format.
    """

    data: np.ndarray
    geometry: Geometry
    notes: list[str] = field(default_factory=list)
    extent: SeriesExtent | None = None


@dataclass(frozen=True)
class InputRequirements:
    """What a model takes. ``channels`` is None where any number may do; a 2D model also reads volumes."""

    channels: int | None = None
    dims: int = 2
