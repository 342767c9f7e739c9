"""Fitting a scan to what an nnU-Net was trained on: its channels, its intensities and its unit of length.

Intensities are checked only for channels with CT normalisation, which uses the training scans' statistics, or with
none. Every other scheme takes its statistics from the scan itself, and so forgives an offset or a scale.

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
from monai_unc.io.case import Case
from monai_unc.io.itk import MM_PER_UNIT
from monai_unc.io.scan import Geometry, Scan
from monai_unc.models.hounsfield import Storage, not_hounsfield, other_storage, share, unpadded

#: Patterns for the names of MR sequences and PET.
#: CT is not among these: authors give that name to any channel that should be normalised like one.
_SEQUENCES = {
    "ADC": r"adc|apparent.?diffusion",
    "FLAIR": r"flair|t2f\b",
    "T2": r"t.?2",
    "T1": r"t.?1",
    "DWI": r"dwi|hbv|high.?b|diffusion",
    "DCE": r"dce|ktrans",
    "PET": r"pet|suv",
}
#: A scan is in another unit if this share of its values lies so many widths of the trained range above that range.
_FAR_SHARE, _FAR_WIDTHS = 0.05, 25
#: It is also in another unit if all of its values are smaller than the trained range's end by this factor.
_FAR_SMALLER = 100
#: Only metal has more Hounsfield units.
_DENSEST_BONE = 3100
#: Neither z-scores nor the noise of an MR or a PET reach under this.
_NEGATIVE = -12
_NIFTI_UNITS = {1: "m", 3: "um"}
_UNIT_NAMES = {"m": "metres", "cm": "centimetres", "um": "microns", "nm": "nanometres"}


def listed_names(names: Mapping[Any, Any]) -> tuple[str, ...]:
    """List the names of channels by their numbers, under which nnU-Net keeps them in any order."""
    return tuple(str(names[key]) for key in sorted(names, key=lambda key: (len(str(key)), str(key))))


def _sequence_of(name: str) -> str | None:
    """Return the sequence that a channel's name shows, such as ``T2`` for ``t2w`` or ``MRI_T2_tra``.

    A name that tells nothing, such as ``MR`` or ``zscore``, gives None.
    """
    for sequence, pattern in _SEQUENCES.items():
        if re.search(rf"(?<![a-z])({pattern})|(?<=mri)({pattern})", name.lower()):
            return sequence
    return None


def channel_order(wanted: Sequence[str], given: Sequence[str]) -> tuple[int, ...] | None:
    """Return each wanted channel's place among those given, or None if the names contradict each other.

    Channels whose names tell nothing take the places that are left, in order.
    """
    kinds = [_sequence_of(name) for name in given]
    named = {number: kind for number, name in enumerate(wanted) if (kind := _sequence_of(name))}
    if len(set(named.values())) < len(named) or not set(named.values()) <= set(kinds):
        return None
    left = (place for place, kind in enumerate(kinds) if kind not in named.values())
    return tuple(kinds.index(named[number]) if number in named else next(left) for number in range(len(wanted)))


def refuse_other_order(cases: Sequence[Case], expected: Sequence[str]) -> None:
    """Refuse a case that is known to have the expected channels in another order.

    DICOM series show theirs in their descriptions. Scans in ``imagesTr`` or ``imagesTs`` have their channels named in
    the ``dataset.json`` above them.
    """
    stated_in = cache(_stated_names)
    wanted = [_sequence_of(name) or name.lower() for name in expected]
    for case in cases:
        described = [_sequence_of(series.description) or "" for series in case.series]
        if not case.problem and described != wanted and sorted(described) == sorted(wanted):
            raise UncertaintyError(
                f"The series of {case.name} are {', '.join(described)}, but the model takes {', '.join(expected)}; "
                "give them in that order."
            )
        if case.series or not case.files[0].parent.name.startswith("images"):
            continue
        dataset_file = case.files[0].parent.parent / "dataset.json"
        stated = stated_in(dataset_file)
        if len(case.files) > 1:
            matches = [re.search(r"_(\d{4})\.[^_]*$", file.name) for file in case.files]
            stated = tuple(stated[int(match[1])] for match in matches if match and int(match[1]) < len(stated))
        given = [_sequence_of(name) or name.lower() for name in stated]
        if given != wanted and sorted(given) == sorted(wanted):
            raise UncertaintyError(
                f"{dataset_file} says that the channels of {case.name} are {', '.join(stated)}, but they must come as "
                f"{', '.join(expected)}; list one file per channel in that order in a CSV of cases."
            )


def _stated_names(description: Path) -> tuple[str, ...]:
    """Read the names of the channels from a ``dataset.json``. Empty if it does not give them."""
    with suppress(UncertaintyError, AttributeError, KeyError, TypeError):  # no such file, or another tool's
        content = read_json(description)
        return listed_names(content.get("channel_names") or content["modality"])
    return ()


@dataclass(frozen=True)
class TrainedRange:
    """One channel's name, and the mean and outer percentiles of the training scans' foreground.

    The model ``clips`` a scan to those percentiles, unless it takes the values as they are.
    """

    name: str
    low: float
    mean: float
    high: float
    clips: bool = True

    def misfit(self, channel: np.ndarray, is_picture: bool) -> str | None:
        """Say why a channel's values do not fit this range, and the remedy, as the start of a sentence.

        Values that fit give None.
        """
        values = unpadded(channel)
        if not values.size:
            return None
        trained = f"the model was trained on {self.name} values of {self.low:.4g} to {self.high:.4g}"
        compared = f"the scan's values are {values.min():.4g} to {values.max():.4g}, but {trained}"
        remedy = "convert it as the training scans were"
        is_far = self._is_far_from(values)
        if self.clips:
            storage = other_storage(channel)
            may_be_hounsfield = self._is_ct and not (is_far and (self._is_rescaled or self.mean > _DENSEST_BONE))
            if storage and may_be_hounsfield and not self._was_stored_as(storage, is_picture):
                return not_hounsfield(channel, storage)
            if not storage and share(values, -1100, -500) > 0.01 and (self._has_offset or self.high - self.low < 20):
                return f"the scan seems to be in Hounsfield units, but {trained}; {remedy}"
            if values.max() <= self.low or values.min() >= self.high:
                return f"{compared} and sees no others; {remedy}"
        return f"{compared}, so the unit seems to differ; {remedy}" if is_far else None

    def _is_far_from(self, values: np.ndarray) -> bool:
        """Whether the values are on another scale altogether, as those of a PET in Bq/mL are from one in SUV.

        The range is that of the structures alone. Much of any scan lies under it, and in a CT bone lies far above it.
        """
        limit = self.high + _FAR_WIDTHS * max(self.high - self.low, abs(self.high))
        if self._is_ct and (self.low < _NEGATIVE or share(values, -np.inf, _NEGATIVE) > 0.001):
            limit = max(limit, _DENSEST_BONE)
        is_above = self.high > self.low and share(values, limit, np.inf) > _FAR_SHARE
        return bool(is_above or np.abs(values).max() < self.high / _FAR_SMALLER)

    @property
    def _is_rescaled(self) -> bool:
        """Whether the training scans seem to be z-scored, scaled to 0..1 or in SUV, whose ``high`` tells nothing."""
        return self.low > _NEGATIVE and self.mean < 20

    @property
    def _is_ct(self) -> bool:
        """Whether the channel is a CT. CT normalisation also serves MR and PET, whose values are never negative."""
        return self.low < 0 or not (_sequence_of(self.name) or self.name.lower().startswith(("mr", "nonct")))

    @property
    def _has_offset(self) -> bool:
        """Whether the training scans seem to be CTs with an offset of about 1024.

        Bone in Hounsfield units may have such a mean too, but then reaches much higher.
        """
        return 600 <= self.mean <= 1300 and self.high <= 1500 and self.low > -200

    def _was_stored_as(self, storage: Storage, is_picture: bool) -> bool:
        """Whether the training scans seem to have been stored in that way too."""
        if storage is Storage.OFFSET:
            return self._has_offset or self.low > 600
        if storage is Storage.NEGATIVE_OFFSET:
            return self.low < -1100
        if storage is Storage.BYTES:  # a soft-tissue window puts organs in the upper half
            return self.low >= 0 and self.high <= 255 and (is_picture or self.mean >= 100)
        return self._is_rescaled


@dataclass(frozen=True)
class TrainedSpacing:
    """The scale of the training scans' voxels, which shows in what unit the model expects a scan's spacing.

    Attributes:
        finest: the smallest voxel size in the plans.
        converts_nifti: the plans' reader gives a NIfTI file's lengths in mm.
    """

    finest: float
    converts_nifti: bool

    def in_models_unit(self, scan: Scan) -> Scan:
        """Give the scan its spacing in mm or in the header's own numbers, whichever is nearer to the plans'."""
        geometry = scan.geometry
        unit = _stated_unit(geometry)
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
