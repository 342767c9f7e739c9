"""Turning a model's input into a named case, and preparing a scan in another axis order."""

import hashlib
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np
from torch import Tensor

from monai_unc.errors import UncertaintyError
from monai_unc.io import formats
from monai_unc.io.case import Case, hash_input, read_case
from monai_unc.io.given_masks import GivenMasks
from monai_unc.io.in_memory import scan_from_image
from monai_unc.io.lists import with_other_channels
from monai_unc.io.naming import name_cases
from monai_unc.io.read import fit_scan
from monai_unc.io.scan import InputRequirements, Scan
from monai_unc.io.series import named_case, names_dicom
from monai_unc.metrics.boxes import opposite, reoriented
from monai_unc.models.segmenter import Prepared
from monai_unc.records.names import safe_name


@dataclass(frozen=True)
class ScanSource:
    """A case and the hash of its scan. An image that came from memory has its ``scan`` in the place of files.

    Attributes:
        mask: a mask from elsewhere that was given for this scan alone.
    """

    case: Case
    sha256: str | None
    scan: Scan | None = None
    mask: GivenMasks | None = None

    @classmethod
    def of_case(cls, case: Case) -> "ScanSource":
        return cls(case, hash_input(case))

    @classmethod
    def of(cls, given: Any, name: str | None = None, series: Sequence[str] = ()) -> "ScanSource":
        """Make a source from a path, a list of one path per channel, or an image.

        By default it is named after its file, unless that names the patient of a DICOM series.
        """
        listed = list(given) if isinstance(given, list | tuple) else [given]
        if (channels := _dicom_channels(listed)) is not None:
            case = named_case(channels, series)
            return cls.of_case(replace(case, name=safe_name(name)) if name else name_cases([case])[0])
        if _are_paths(listed):
            files = tuple(Path(os.path.abspath(path)) for path in listed)  # noqa: PTH100 - as `find_cases` does
            if files[0].is_dir():
                raise UncertaintyError(f"{files[0]} is a folder; pass one scan, or use `find_cases` to list them.")
            case = Case(formats.stem(files[0]).removesuffix("_0000"), files)
            if len(files) == 1 and files[0].exists():
                case = with_other_channels(files[0])
            return cls.of_case(Case(safe_name(name or case.name), case.files))
        scan = scan_from_image(given)
        digest = hashlib.sha256(repr((scan.data.shape, scan.geometry.affine.tolist())).encode())
        digest.update(scan.data.tobytes())
        name = name or _file_stem(given) or f"scan_{digest.hexdigest()[:8]}"
        return cls(Case(safe_name(name), ()), digest.hexdigest(), scan)

    def read(self, needs: InputRequirements) -> Scan:
        """Read the scan, or take the one in memory, and fit it to the model's needs."""
        return read_case(self.case, needs) if self.scan is None else fit_scan(self.scan, needs)


def _are_paths(values: Sequence[Any]) -> bool:
    """Tell whether there are values, and all of them are paths."""
    return bool(values) and all(isinstance(value, str | os.PathLike) for value in values)


def _dicom_channels(listed: list[Any]) -> list[Path | list[Path]] | None:
    """Return each channel's absolute path or paths if the input is DICOM, or else None.

    It is DICOM if the first channel is a DICOM file, a folder of them, or a list of a series' files.
    """
    nested = [channel if isinstance(channel, list | tuple) else [channel] for channel in listed]
    if not nested or not all(map(_are_paths, nested)):
        return None
    paths = [[Path(path).absolute() for path in channel] for channel in nested]
    if formats.ending(paths[0][0]) or not names_dicom(paths[0][0]):
        return None
    return [files if isinstance(given, list | tuple) else files[0] for given, files in zip(listed, paths, strict=True)]


def _file_stem(image: Any) -> str | None:
    """Return the stem of the file that an image in memory was loaded from, if it knows that."""
    file = None
    if isinstance(image, Tensor):
        file = getattr(image, "meta", {}).get("filename_or_obj")
    elif isinstance(image, nib.spatialimages.SpatialImage):
        file = image.get_filename()
    return formats.stem(Path(file)).removesuffix("_0000") if isinstance(file, str | os.PathLike) else None


def prepared_as(order: str, scan: Scan, prepare: Callable[[Scan], Prepared]) -> Prepared:
    """Prepare the scan as if it were stored in this order, such as ``RAS``. Results return to its own grid."""
    stored = nib.io_orientation(scan.geometry.affine)
    wanted = nib.orientations.axcodes2ornt(tuple(order))
    there = nib.orientations.ornt_transform(stored, wanted)
    back = opposite(there)
    to_stored = nib.orientations.inv_ornt_aff(there, scan.geometry.shape)
    data = reoriented(scan.data, there)
    spacing = tuple(np.take(scan.geometry.spacing, back[:, 0].astype(int)).tolist())
    geometry = replace(scan.geometry, shape=data.shape[1:], affine=scan.geometry.affine @ to_stored, spacing=spacing)
    prepared = prepare(Scan(np.ascontiguousarray(data), geometry, scan.notes))

    def deliver(output: Any) -> np.ndarray:
        return reoriented(prepared.deliver(output), back)

    return replace(prepared, from_scan=prepared.from_scan @ np.linalg.inv(to_stored), deliver=deliver)
