"""Masks that came from elsewhere, such as another tool or a person, and that the model is to check."""

import hashlib
import os
from pathlib import Path
from typing import Any

import numpy as np

from monai_unc.errors import UncertaintyError, dimensions
from monai_unc.files import printable
from monai_unc.io.annotations import annotation_of
from monai_unc.io.case import Case
from monai_unc.io.in_memory import scan_from_image
from monai_unc.io.label_matching import LabelScheme, SegmentMatcher
from monai_unc.io.labels import Labels
from monai_unc.io.scan import Geometry, Scan

#: What a mask in memory is called in a message, and in its case's record.
_IN_MEMORY = "the given mask"


class MaskFiles:
    """A folder of masks that are named as their cases, or one file for any case. They are read as labels are."""

    def __init__(self, source: str | os.PathLike[str]) -> None:
        self._labels = Labels(source)

    def check_apart_from(self, output: Path) -> None:
        """Refuse an output folder among the masks, because its results would be taken for them."""
        if output.resolve().is_relative_to(self._labels.source.resolve()):
            raise UncertaintyError(f"{output} lies within the folder of the masks; choose an output folder outside it.")

    def name(self, case: Case) -> str:
        """Return the path of the case's mask, and refuse a case that has none."""
        if (path := self._labels.find(case)) is None:
            raise UncertaintyError("There is no mask for it among the given masks; name each mask as its case.")
        return printable(path.absolute())

    def digest(self, case: Case) -> str | None:
        """Hash the case's mask. Return None if it cannot be found or read, which then fails the case."""
        try:
            return self._labels.digest(case)
        except UncertaintyError:
            return None

    def read(self, case: Case, geometry: Geometry, scheme: LabelScheme) -> np.ndarray:
        """Read the case's mask on the scan's grid: labels ``(i, j, k)`` as the model's, or a channel for each class."""
        return self._labels.true_mask(case, geometry, scheme).voxels


class MaskInMemory:
    """One scan's mask as an image with its own grid, or as an array that is laid out as `Result.mask` is."""

    def __init__(self, mask: Any) -> None:
        self._mask = mask if isinstance(mask, np.ndarray) else scan_from_image(mask)

    def name(self, _case: Case) -> str:
        return _IN_MEMORY

    def digest(self, _case: Case) -> str:
        mask = self._mask
        voxels, affine = (mask.data, mask.geometry.affine.tolist()) if isinstance(mask, Scan) else (mask, None)
        return hashlib.sha256(repr((voxels.shape, affine)).encode() + voxels.tobytes()).hexdigest()

    def read(self, _case: Case, geometry: Geometry, scheme: LabelScheme) -> np.ndarray:
        image = self._mask if isinstance(self._mask, Scan) else Scan(_as_layers(self._mask, geometry), geometry)
        annotation = annotation_of(Path(_IN_MEMORY), image, geometry)
        return SegmentMatcher(None).match(annotation, scheme, Path(_IN_MEMORY)).voxels


GivenMasks = MaskFiles | MaskInMemory


def open_masks(given: Any) -> GivenMasks:
    return MaskFiles(given) if isinstance(given, str | os.PathLike) else MaskInMemory(given)


def _as_layers(mask: np.ndarray, geometry: Geometry) -> np.ndarray:
    """Bring an array on the scan's grid, with any channels last, to ``(channels, i, j, k)``."""
    if mask.shape != geometry.shape[: geometry.dims] and not (mask.shape[:3] == geometry.shape and mask.ndim <= 4):
        raise UncertaintyError(
            f"The given mask is {dimensions(mask.shape)}, and the scan {dimensions(geometry.shape)}."
        )
    return np.moveaxis(mask.reshape(*geometry.shape, -1), -1, 0).astype(np.float32)
