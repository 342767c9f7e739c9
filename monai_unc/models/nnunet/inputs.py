"""Fitting a scan to what an nnU-Net was trained on: its channels, its intensities and its unit of length.

Every other scheme takes its statistics from the scan itself, and so forgives an offset or a scale.

The plans hold the numbers that nnU-Net's reader gave for the training scans, and no unit. SimpleITK converts a NIfTI
file's lengths to mm. It converts no other format's, and nibabel converts none.
"""

import math
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from monai_unc.errors import UncertaintyError
from monai_unc.files import read_json
from monai_unc.models.hounsfield import Storage, not_hounsfield, other_storage, share, unpadded
from monai_unc.scans.case import Case
from monai_unc.scans.itk import MM_PER_UNIT
from monai_unc.scans.scan import Geometry, Scan

# CT is not among these: authors give that name to any channel that should be normalised like one.
_SEQUENCES = {
    "ADC": r"adc|apparent.?diffusion",
    "FLAIR": r"flair|t2f\b",
    "T2": r"t.?2",
    "T1": r"t.?1",
    "DWI": r"dwi|hbv|high.?b|diffusion",
    "DCE": r"dce|ktrans",
    "PET": r"pet|suv",
}


def listed_names(names: Mapping[Any, Any]) -> tuple[str, ...]:
    """nnU-Net keeps them by number, in any order."""
    return tuple(str(names[key]) for key in sorted(names, key=lambda key: (len(str(key)), str(key))))


def sequence_of(name: str) -> str | None:
    """``T2`` for ``t2w`` or ``MRI_T2_tra``. None for a name that tells nothing, such as ``MR`` or ``zscore``."""
    return next(
        (
            kind
            for kind, words in _SEQUENCES.items()
            if re.search(rf"(?<![a-z])({words})|(?<=mri)({words})", name.lower())
        ),
        None,
    )


def channel_order(wanted: Sequence[str], given: Sequence[str]) -> tuple[int, ...] | None:
    """For each wanted channel, its place among those given. None if the names contradict each other.

    Channels whose names tell nothing take the places that are left, in order.
    """
    kinds = [sequence_of(name) for name in given]
    known = {number: kind for number, name in enumerate(wanted) if (kind := sequence_of(name))}
    if len(set(known.values())) < len(known) or not set(known.values()) <= set(kinds):
        return None
    left = (place for place, kind in enumerate(kinds) if kind not in known.values())
    return tuple(kinds.index(known[number]) if number in known else next(left) for number in range(len(wanted)))


def refuse_other_order(cases: Sequence[Case], expected: Sequence[str]) -> None:
    """Scans in ``imagesTr`` or ``imagesTs`` have their channels named in the ``dataset.json`` above them."""
    stated_in, wanted = cache(_stated_names), [sequence_of(name) or name.lower() for name in expected]
    for case in cases:
        described = [sequence_of(each.description) or "" for each in case.series]
        if not case.problem and described != wanted and sorted(described) == sorted(wanted):
            raise UncertaintyError(
                f"The series of {case.name} are {', '.join(described)}, but the model takes {', '.join(expected)}; "
                "give them in that order."
            )
        if case.series or not case.files[0].parent.name.startswith("images"):
            continue
        description = case.files[0].parent.parent / "dataset.json"
        stated = stated_in(description)
        if len(case.files) > 1:
            numbers = [re.search(r"_(\d{4})\.[^_]*$", file.name) for file in case.files]
            stated = tuple(stated[int(each[1])] for each in numbers if each and int(each[1]) < len(stated))
        found = [sequence_of(name) or name.lower() for name in stated]
        if found != wanted and sorted(found) == sorted(wanted):
            raise UncertaintyError(
                f"{description} says that the channels of {case.name} are {', '.join(stated)}, but they must come as "
                f"{', '.join(expected)}; list one file per channel in that order in a CSV of cases."
            )


def _stated_names(description: Path) -> tuple[str, ...]:
    with suppress(UncertaintyError, AttributeError, KeyError, TypeError):  # no such file, or another tool's
        content = read_json(description)
        return listed_names(content.get("channel_names") or content["modality"])
    return ()


@dataclass(frozen=True)
class TrainedRange:
    """One channel's name, and the mean and outer percentiles of the training scans' foreground."""

    name: str
    low: float
    mean: float
    high: float

    def misfit(self, channel: np.ndarray, is_picture: bool) -> str | None:
        """The cause and its remedy, as the start of a sentence."""
        storage = other_storage(channel)
        if storage and self._is_ct and not self._may_be(storage, is_picture):
            return not_hounsfield(channel, storage)
        values, trained = (
            unpadded(channel),
            f"the model was trained on {self.name} values of {self.low:.4g} to {self.high:.4g}",
        )
        if not storage and share(values, -1100, -500) > 0.01 and (self._has_offset or self.high - self.low < 20):
            return f"the scan seems to be in Hounsfield units, but {trained}; convert it as the training scans were"
        if values.size and (values.max() <= self.low or values.min() >= self.high):
            return (
                f"the scan's values are {values.min():.4g} to {values.max():.4g}, but {trained} and sees no others; "
                "convert it as the training scans were"
            )
        return None

    @property
    def _is_ct(self) -> bool:
        """The scheme also serves MR and PET, whose values are never negative."""
        return self.low < 0 or not (sequence_of(self.name) or self.name.lower().startswith(("mr", "nonct")))

    @property
    def _has_offset(self) -> bool:
        """Bone in Hounsfield units may have such a mean too, but then reaches much higher."""
        return 600 <= self.mean <= 1300 and self.high <= 1500 and self.low > -200

    def _may_be(self, storage: Storage, is_picture: bool) -> bool:
        """Whether the training scans seem to have been stored in that way too."""
        if storage is Storage.OFFSET:
            return self._has_offset or self.low > 600
        if storage is Storage.NEGATIVE_OFFSET:
            return self.low < -1100
        if storage is Storage.BYTES:  # a soft-tissue window puts organs in the upper half
            return self.low >= 0 and self.high <= 255 and (is_picture or self.mean >= 100)
        return self.low > -12 and self.mean < 20  # PET that is called CT has a long tail, so `high` tells nothing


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
