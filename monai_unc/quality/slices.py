"""The slices of a mask that are most likely to need fixing."""

from collections.abc import Sequence

import numpy as np

from monai_unc.io.scan import Geometry
from monai_unc.metrics.boxes import ClassMasks
from monai_unc.records.results import SliceRecord
from monai_unc.records.saved import SavedMaps

_MOST_SLICES = 10
#: A lower chance of an error does not count, because a faint doubt over a wide background would add up.
_IN_DOUBT = 0.1
#: A slice with a lower risk is not listed.
_LEAST_RISK = 0.1
#: Every slice is given this share of the largest one's area, so that a trace of doubt beyond the mask ranks low.
_LEAST_AREA = 0.02
#: Slices are thick if their spacing exceeds both other spacings by this factor.
_THICK = 1.2


def slice_axis(geometry: Geometry) -> int | None:
    """Choose the axis across a scan's slices: that of thick slices, or else the file's third. None for one slice."""
    spacing = np.array(geometry.spacing[:3])
    if min(geometry.shape) == 1:
        return None
    return int(spacing.argmax()) if spacing.max() >= _THICK * np.median(spacing) else 2


def slices_to_fix(
    masks: ClassMasks[str], saved: SavedMaps, axis: int, structures: Sequence[str] | None = None
) -> list[SliceRecord]:
    """List the slices with the highest risk, the worst first.

    A slice's risk is the number of wrong voxels that the samples expect in it, over that number plus its mask's area.
    With ``structures``, only the voxels count where one of those is or varies.
    """
    others = tuple(other for other in range(3) if other != axis)
    error, inside = saved.maps["error_probability"], masks.any()[saved.box]
    if structures is not None:
        inside, varies = np.zeros((2, *error.shape), bool)
        for name, saved_class in zip(masks.names, saved.classes, strict=True):
            if name in structures:
                inside |= masks.within(name, saved.box)
                varies.ravel()[saved_class.voxels[2 * saved_class.std >= _IN_DOUBT]] = True
        error = error * (inside | varies)
    wrong = error.sum(axis=others, dtype=np.float64, where=error >= _IN_DOUBT)
    area = np.count_nonzero(inside, axis=others)
    risks = wrong / (wrong + area + max(_LEAST_AREA * area.max(), 1))
    return [
        SliceRecord(index=saved.box[axis].start + int(place), risk=round(float(risks[place]), 3))
        for place in np.argsort(-risks, kind="stable")[:_MOST_SLICES]
        if risks[place] >= _LEAST_RISK
    ]
