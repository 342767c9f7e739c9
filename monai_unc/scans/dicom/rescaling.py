"""From a slice's stored values to those that it measures, and whether the slices of a series agree on that."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from monai_unc.errors import UncertaintyError
from monai_unc.scans.dicom.header import frame_value

_PHILIPS_SCALE, _PHILIPS_FRAME = 0x2005100E, 0x2005140F
_GROUP = "PixelValueTransformationSequence"
#: A change of rescaling is wrong if it makes two neighbours this many times less alike than their stored values are,
#: and sets them apart by this share of their range of values.
_LESS_ALIKE, _APART = 4, 0.05


class Rescaling(NamedTuple):
    """A value is ``slope * stored + intercept``.

    Attributes:
        stated: which of ``slope``, ``intercept`` and ``Philips scale`` the header gives.
        unit: empty where the header names none.
    """

    slope: float
    intercept: float
    stated: frozenset[str]
    unit: str

    @classmethod
    def of(cls, dataset: Any, places: Sequence[Any]) -> "Rescaling":
        """Read a frame's rescaling as dcm2niix does. ``places`` are its functional groups.

        Philips may give it as a real-world value mapping, which counts where the standard fields change nothing. Its
        MR has a second scale too, which leads from the values on its screen to those that it measured.
        """
        slope = frame_value(dataset, places, _GROUP, "RescaleSlope")
        intercept = frame_value(dataset, places, _GROUP, "RescaleIntercept")
        scale = None
        if "philips" in str(dataset.get("Manufacturer")).lower():
            mapping = [*places, dataset], "RealWorldValueMappingSequence"
            real_slope = frame_value(dataset, *mapping, "RealWorldValueSlope")
            real_intercept = frame_value(dataset, *mapping, "RealWorldValueIntercept")
            if slope in (None, 1) and real_slope and real_slope < 1e38:  # the largest float stands for none
                slope = real_slope
            if not intercept and real_intercept is not None:
                intercept = real_intercept
            scale = _philips_scale(dataset, places)
        given = {"slope": slope or None, "intercept": intercept, "Philips scale": scale}
        stated = frozenset(name for name, value in given.items() if value is not None)
        slope, intercept = float(slope or 1), float(intercept or 0)
        if scale:
            slope, intercept = 1 / scale, intercept / (slope * scale)
        unit = frame_value(dataset, places, _GROUP, "RescaleType") or dataset.get("Units") or ""
        return cls(slope, intercept, stated, str(unit).upper())


def _philips_scale(dataset: Any, places: Sequence[Any]) -> float | None:
    holders = [*(groups[_PHILIPS_FRAME].value[0] for groups in places if _PHILIPS_FRAME in groups), dataset]
    scale = next((holder[_PHILIPS_SCALE].value for holder in holders if _PHILIPS_SCALE in holder), None)
    return float(np.frombuffer(scale, "<f4")[0] if isinstance(scale, bytes) else scale or 0) or None


def check_stated_alike(rescalings: Sequence[Rescaling]) -> None:
    """Refuse slices whose headers put them on different scales. Each may still have a slope of its own."""
    if not np.isfinite([rescaling[:2] for rescaling in rescalings]).all():
        raise UncertaintyError("a slice's rescale slope or intercept is not a number.")
    needed = {
        "slope": any(rescaling.slope != 1 for rescaling in rescalings),
        "intercept": any(rescaling.intercept != 0 for rescaling in rescalings),
        "Philips scale": True,
    }
    for name in filter(needed.get, needed):
        lacking = [number for number, rescaling in enumerate(rescalings, 1) if name not in rescaling.stated]
        if 0 < len(lacking) < len(rescalings):
            subject = f"slice {lacking[0]} lacks" if len(lacking) == 1 else f"{len(lacking)} slices lack"
            raise UncertaintyError(
                f"{subject} the rescale {name} that the others have, so the slices' values are not on one scale; "
                "export the series again."
            )
    if len({rescaling.unit for rescaling in rescalings} - {""}) > 1:
        raise UncertaintyError("the slices' values are in different units (RescaleType); export the series again.")


def check_no_jump(slices: np.ndarray, rescalings: Sequence[Rescaling]) -> None:
    """Refuse a series in which a few slices have another rescaling than the rest, but the same stored values.

    Where a scanner rescales a slice differently, it also stores it differently, and the values join up.

    Args:
        slices: the rescaled values, ``(slices, rows, columns)``.
    """
    changes = [number for number, (one, other) in enumerate(pairwise(rescalings)) if one[:2] != other[:2]]
    if len(changes) > max(2, len(rescalings) // 3) or len(changes) == len(rescalings) - 1:
        return  # every slice has its own
    for number in changes:
        (one, other), (below, above) = rescalings[number : number + 2], slices[number : number + 2]
        rescaled_alike = (above - other.intercept) / other.slope * one.slope + one.intercept
        jump = np.abs(above - below).mean()
        if jump > max(_LESS_ALIKE * np.abs(rescaled_alike - below).mean(), _APART * np.ptp([below, above])):
            raise UncertaintyError(
                f"the rescale slope or intercept changes after slice {number + 1}, and the values jump by {jump:.4g} "
                "there, so the slices are not on one scale; export the series again."
            )
