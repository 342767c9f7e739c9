"""Label images, matched to cases by name and checked against their scans."""

import os
from pathlib import Path

import nibabel as nib
import numpy as np

from monai_unc.errors import UncertaintyError, dimensions
from monai_unc.io import formats
from monai_unc.io.names import Case, safe_name
from monai_unc.io.read import read_image
from monai_unc.io.scan import Geometry

_SUFFIXES = ("", "_seg", "_segmentation", "_label", "_mask")


class Labels:
    """A folder of label images, or one such file for any case."""

    def __init__(self, source: str | os.PathLike[str]) -> None:
        self.source = Path(source)
        if not self.source.exists():
            raise UncertaintyError(f"{source} does not exist.")
        self._files: dict[str, list[Path]] = {}
        for path in sorted(self.source.rglob("*")):
            if formats.ending(path) and not path.name.startswith("._"):
                folders = path.parent.relative_to(self.source).parts
                for depth in range(len(folders) + 1):  # site_a/scan also answers to site_a_scan
                    self._files.setdefault(safe_name("_".join([*folders[depth:], formats.stem(path)])), []).append(path)

    def file(self, case: Case) -> Path:
        """Named as the case, or with ``_seg``, ``_segmentation``, ``_label`` or ``_mask`` behind."""
        if self.source.is_file():
            return self.source
        found = [
            path for suffix in _SUFFIXES for path in self._files.get(case.name + suffix, []) if path not in case.files
        ]
        if not found:
            raise UncertaintyError(f"There is no label image for case {case.name} in {self.source}.")
        if len(found) > 1:
            raise UncertaintyError(f"Both {found[0]} and {found[1]} could be the labels of case {case.name}.")
        return found[0]

    def read(self, case: Case, geometry: Geometry) -> np.ndarray:
        """Whole labels ``(i, j, k)`` in the scan's axis order. In a picture of 0 and 255, 255 is label 1."""
        path = self.file(case)
        image = read_image(path)
        labels, grid = image.data[0], image.geometry
        if grid.is_picture and (image.data[:3] == labels).all():
            labels = labels / 255 if set(np.unique(labels)) <= {0, 255} else labels
        elif len(image.data) > 1:
            raise UncertaintyError(f"{path} has {len(image.data)} channels, but a label image has one.")
        if not grid.matches(geometry):
            change = nib.orientations.ornt_transform(*(nib.io_orientation(each.affine) for each in (grid, geometry)))
            labels = nib.apply_orientation(labels, change)
            turned = Geometry.from_affine(labels.shape, grid.affine @ nib.orientations.inv_ornt_aff(change, grid.shape))
            if not turned.matches(geometry):
                raise UncertaintyError(
                    f"{path} ({dimensions(grid.shape)}) does not lie on the grid of its scan "
                    f"({dimensions(geometry.shape)}): its size, spacing or position differs."
                )
        whole = labels.round()
        if not np.abs(labels - whole).max() < 0.01 or whole.min() < 0 or whole.max() >= 2**16:
            raise UncertaintyError(f"{path} is not a label image: its values are not whole numbers from 0 to 65535.")
        return whole.astype(np.min_scalar_type(int(whole.max())))
