"""Label images, matched to cases by name and checked against their scans."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

import nibabel as nib
import numpy as np

from monai_unc.errors import UncertaintyError, dimensions
from monai_unc.runs.folder import is_a_runs_mask
from monai_unc.runs.layout import SET_ASIDE
from monai_unc.runs.names import Case, safe_name
from monai_unc.scans import formats
from monai_unc.scans.masks import MASK_WORDS, is_mask
from monai_unc.scans.read import read_image
from monai_unc.scans.scan import Geometry

_SUFFIXES = ("", *(f"{gap}{word}" for word in MASK_WORDS for gap in "_-."))


class Labels:
    """A folder of label images, or one such file for any case.

    Args:
        reference: they are the truth that masks are measured against, so no mask that a run wrote is among them.
    """

    def __init__(self, source: str | os.PathLike[str], *, reference: bool = True) -> None:
        self.source, self._reference = Path(source), reference
        if not self.source.exists():
            raise UncertaintyError(f"{source} does not exist.")
        self._files: dict[str, list[Path]] = {}
        self._passed_over = False
        for path in _images(self.source):
            folders = path.parent.relative_to(self.source).parts
            for depth in range(len(folders) + 1):  # site_a/scan also answers to site_a_scan
                self._files.setdefault(safe_name("_".join([*folders[depth:], formats.stem(path)])), []).append(path)

    def find(self, case: Case) -> Path | None:
        """The file that is named as the case, or with a word such as ``_seg`` or ``_label`` behind."""
        named = [path for suffix in _SUFFIXES for path in self._files.get(case.name + suffix, [])]
        scans = {path.resolve() for path in case.files}
        distinct = {path.resolve(): path for path in ([self.source] if self.source.is_file() else named)}
        found = [path for real, path in distinct.items() if real not in scans]
        if self._reference and (own := [path for path in found if is_a_runs_mask(path)]):
            self._passed_over, found = True, [path for path in found if path not in own]
        for narrower in (is_mask, lambda path: case.files and path.parent.name == case.files[0].parent.name):
            found = list(filter(narrower, found)) or found if len(found) > 1 else found
        if len(found) > 1:
            raise UncertaintyError(f"Both {found[0]} and {found[1]} could be the labels of case {case.name}.")
        return found[0] if found else None

    def file(self, case: Case) -> Path:
        if (path := self.find(case)) is None:
            raise self._missing(f"case {case.name}")
        return path

    def labelled(self, cases: Sequence[Case]) -> list[Case]:
        """The cases that have a label image. It is an error if none has."""
        found = [case for case in cases if self.find(case)]
        if not found:
            raise self._missing(f"case {cases[0].name}" + " or any other" * (len(cases) > 1))
        return found

    def _missing(self, which: str) -> UncertaintyError:
        if self._passed_over:
            return UncertaintyError(
                f"{self.source} holds a model's own masks, which are no labels; give a folder of reference labels."
            )
        return UncertaintyError(f"There is no label image for {which} in {self.source}; name each as its case.")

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


def _images(root: Path) -> Iterator[Path]:
    """Linked folders are followed, each once."""
    seen = set()
    for name, folders, names in os.walk(root, followlinks=True):
        folder = Path(name)
        if folder.resolve() in seen:
            folders.clear()
            continue
        seen.add(folder.resolve())
        folders[:] = sorted(each for each in folders if each != SET_ASIDE)
        yield from (folder / each for each in sorted(names) if formats.ending(Path(each)) and not each.startswith("._"))
