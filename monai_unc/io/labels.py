"""Label images, matched to cases by name and checked against their scans."""

import hashlib
import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cache, cached_property
from itertools import chain
from pathlib import Path

import numpy as np

from monai_unc.errors import UncertaintyError
from monai_unc.files import hash_files
from monai_unc.io import formats
from monai_unc.io.annotations import read_annotation
from monai_unc.io.case import Case
from monai_unc.io.label_matching import LabelScheme, SegmentMatcher, TrueMask
from monai_unc.io.legends import FolderLegends, Segment
from monai_unc.io.naming import private_name
from monai_unc.io.read import MASK_WORDS, is_mask, read_segments
from monai_unc.io.scan import Geometry
from monai_unc.records.names import SET_ASIDE, safe_name

_SUFFIXES = ("", *(f"{gap}{word}" for word in MASK_WORDS for gap in "_-."))
#: Tools pile such words up, as in Slicer's ``scan-Segmentation-label.nrrd`` and labelme's ``scan_json/label.png``.
_MASK_ENDING = re.compile(rf"(_json)?([ _.-]({'|'.join(MASK_WORDS)}))+$", re.IGNORECASE)
#: Of the folders that CVAT and labelme export, these hold the classes; others hold instances, overlays or the scans.
_CLASS_FOLDERS = ("SegmentationClass", "SegmentationClassPNG")


class Labels:
    """A folder of label images, or one such file for any case.

    Args:
        folder: for one file, the folder above it up to which the names of its segments are looked for.
    """

    def __init__(self, source: str | os.PathLike[str], *, folder: Path | None = None) -> None:
        self.source = Path(source).absolute()  # in a sentence, only an absolute path can be told from the words
        if not self.source.exists():
            raise UncertaintyError(f"{source} does not exist.")
        self._folder = self.source if self.source.is_dir() else folder or self.source.parent
        self._legends_in = cache(FolderLegends)
        self._remarks: dict[str, tuple[str, ...]] = {}
        self._files: dict[str, list[Path]] = {}
        self._loosely_named: dict[str, list[Path]] = {}
        self._private_name = cache(lambda case: private_name(case, chain(self._loosely_named, self._files)))
        for path in _images(self.source):
            folders = path.parent.relative_to(self.source).parts
            for depth in range(len(folders) + 1):  # site_a/scan also answers to site_a_scan
                name = safe_name("_".join([*folders[depth:], formats.stem(path)]))
                self._files.setdefault(name, []).append(path)
                self._loosely_named.setdefault(_MASK_ENDING.sub("", name), []).append(path)

    @cached_property
    def _matcher(self) -> SegmentMatcher:
        return SegmentMatcher(self._folder)

    def find(self, case: Case) -> Path | None:
        """Find the case's label image, if any. It has the case's name, perhaps with a word such as ``_seg``.

        A case whose folder names its patient also answers to the name that it would have had.
        """
        if self.source.is_file():
            return self._choose(case, [self.source])
        return self._named(case, case.name) or self._named(case, self._private_name(case))

    def _named(self, case: Case, name: str | None) -> Path | None:
        if name is None:
            return None
        named = [path for suffix in _SUFFIXES for path in self._files.get(name + suffix, [])]
        return self._choose(case, named) or self._choose(case, self._loosely_named.get(name, []))

    def _choose(self, case: Case, named: list[Path]) -> Path | None:
        """Select the label image among the files named like the case, or refuse if several remain.

        The scan itself is never taken. Preferred are, in turn, a file in a folder of classes, one that looks like a
        mask, and one in a folder named as the scan's.
        """
        scans = {path.resolve() for path in case.files}
        distinct = {path.resolve(): path for path in named}
        candidates = self._usable([path for real, path in distinct.items() if real not in scans])
        for is_preferred in (
            lambda path: path.parent.name in _CLASS_FOLDERS,
            is_mask,
            lambda path: case.files and path.parent.name == case.files[0].parent.name,
        ):
            if len(candidates) > 1:
                candidates = list(filter(is_preferred, candidates)) or candidates
        if len(candidates) > 1:
            raise UncertaintyError(f"Both {candidates[0]} and {candidates[1]} could be the labels of case {case.name}.")
        return candidates[0] if candidates else None

    def _usable(self, candidates: list[Path]) -> list[Path]:
        return candidates

    def file(self, case: Case) -> Path:
        """Find the case's label image, which must exist."""
        if (path := self.find(case)) is None:
            raise self._missing(f"case {case.name}")
        return path

    def labelled(self, cases: Sequence[Case]) -> list[Case]:
        """Select the cases that have a label image. It is an error if none has."""
        labelled = [case for case in cases if self.find(case)]
        if not labelled:
            others = " or any other" if len(cases) > 1 else ""
            raise self._missing(f"case {cases[0].name}{others}")
        return labelled

    def _missing(self, which: str) -> UncertaintyError:
        """Word a missing file without its folder, since the sentence may go into the page."""
        return UncertaintyError(f"There is no label image for {which}; name each as its case.")

    def read(self, case: Case, geometry: Geometry) -> np.ndarray:
        """Read the file's own numbers ``(i, j, k)`` on the scan's grid. In a picture of 0 and 255, 255 is label 1."""
        return read_annotation(self.file(case), geometry, self._legend(case)).flattened()

    def true_mask(self, case: Case, geometry: Geometry, scheme: LabelScheme) -> TrueMask:
        """Read the case's labels on the scan's grid, numbered as the model numbers its classes."""
        path = self.file(case)
        mask = self._matcher.match(read_annotation(path, geometry, self._legend(case), scheme.labels), scheme, path)
        if mask.ignored is not None and mask.ignored.all():
            raise UncertaintyError(f"Every voxel of {path} is to be ignored; leave the file out.")
        self._remarks[case.name] = mask.remarks
        return mask

    def remarks(self) -> dict[str, int]:
        """Count the cases read so far that have each remark on how their segments were matched to classes."""
        return Counter(remark for remarks in self._remarks.values() for remark in remarks)

    def notes(self) -> list[str]:
        """Put the `remarks` into sentences."""
        return [f"There are {count} case(s) {remark}." for remark, count in self.remarks().items()]

    def digest(self, case: Case) -> str | None:
        """Hash the case's label image together with the names of its segments. None if it has no such image."""
        if (path := self.find(case)) is None:
            return None
        content = hash_files(formats.with_data_file(path))
        names = (read_segments(path) or self._legend(case), self._matcher.stated)
        return hashlib.sha256(ascii((content, names)).encode()).hexdigest() if any(names) else content

    def _legend(self, case: Case) -> list[Segment]:
        """Find the names in the nearest file that gives any, from the label image's folder up to the given one."""
        path = self.file(case)
        folders = [folder for folder in path.parents if folder.is_relative_to(self._folder)]
        if path.parent.name in _CLASS_FOLDERS:
            folders.append(path.parent.resolve().parent)
        name = self._private_name(case) or case.name
        legends = (self._legends_in(folder).for_image(path, name) for folder in folders)
        return next(filter(None, legends), [])


def _images(root: Path) -> Iterator[Path]:
    """Yield the image files under a folder. Linked folders are followed, each once."""
    seen = set()
    for name, folders, names in os.walk(root, followlinks=True):
        folder = Path(name)
        if folder.resolve() in seen:
            folders.clear()
            continue
        seen.add(folder.resolve())
        folders[:] = sorted(entry for entry in folders if entry != SET_ASIDE)
        for entry in sorted(names):
            if formats.ending(Path(entry)) and not entry.startswith("._"):
                yield folder / entry
