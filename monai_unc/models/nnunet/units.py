"""Scans whose header states its lengths in another unit than mm.

The plans hold the numbers that nnU-Net's reader gave for the training scans, and no unit. SimpleITK converts a NIfTI
file's lengths to mm. It converts no other format's, and nibabel converts none.
"""

import math
from dataclasses import dataclass, replace

from monai_unc.errors import UncertaintyError
from monai_unc.scans.itk import MM_PER_UNIT
from monai_unc.scans.scan import Geometry, Scan

_NIFTI_UNITS = {1: "m", 3: "um"}
_UNIT_NAMES = {"m": "metres", "cm": "centimetres", "um": "microns", "nm": "nanometres"}


@dataclass(frozen=True)
class TrainedSpacing:
    """
    Attributes:
        finest: the smallest voxel size in the plans.
        converts_nifti: the plans' reader gives a NIfTI file's lengths in mm.
    """

    finest: float
    converts_nifti: bool

    def in_models_unit(self, scan: Scan) -> Scan:
        """Give the scan its spacing in mm or in the header's own numbers, whichever is nearer to the plans'."""
        geometry, unit = scan.geometry, _stated_unit(scan.geometry)
        in_mm = min(geometry.spacing[: geometry.dims])
        as_stated = in_mm / MM_PER_UNIT[unit]
        if abs(math.log(in_mm / self.finest)) <= abs(math.log(as_stated / self.finest)):
            return scan
        stated = f"The header's unit is {_UNIT_NAMES[unit]}"
        if self.converts_nifti and geometry.itk is None:
            raise UncertaintyError(
                f"{stated}, so a voxel is {in_mm:.3g} mm wide, but the model was trained on {self.finest:.3g} mm; "
                "correct the unit in the header, or use a model for such scans."
            )
        scan.notes.append(
            f"{stated}. The model got the voxel size without its unit, as in nnU-Net; volumes follow the unit."
        )
        spacing = tuple(float(f"{size / MM_PER_UNIT[unit]:.12g}") for size in geometry.spacing)
        return replace(scan, geometry=replace(geometry, spacing=spacing))


def _stated_unit(geometry: Geometry) -> str:
    return geometry.itk.unit if geometry.itk else _NIFTI_UNITS.get(int(geometry.header["xyzt_units"]), "mm")
