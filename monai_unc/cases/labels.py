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

from monai_unc.cases.label_matching import LabelScheme, SegmentMatcher, TrueMask
from monai_unc.errors import UncertaintyError
from monai_unc.files import hash_files
from monai_unc.runs.folder import RunFolder, is_a_runs_mask
from monai_unc.runs.layout import RELEASE_LEDGER_FILE, SET_ASIDE, safe_name
from monai_unc.runs.ledger import Owner
from monai_unc.runs.naming import private_name
from monai_unc.scans import formats
from monai_unc.scans.annotations import read_annotation
from monai_unc.scans.case import Case
from monai_unc.scans.legends import FolderLegends, Segment
from monai_unc.scans.read import MASK_WORDS, is_mask, read_segments
from monai_unc.scans.scan import Geometry

_SUFFIXES = ("", *(f"{gap}{word}" for word in MASK_WORDS for gap in "_-."))
#: Tools pile such words up, as in Slicer's ``scan-Segmentation-label.nrrd`` and labelme's ``scan_json/label.png``.
_MASK_ENDING = re.compile(rf"(_json)?([ _.-]({'|'.join(MASK_WORDS)}))+$", re.IGNORECASE)
#: Of the folders that CVAT and labelme export, these hold the classes; others hold instances, overlays or the scans.
_CLASS_FOLDERS = ("SegmentationClass", "SegmentationClassPNG")


class Labels:
    """A folder of label images, or one such file for any case.

    Args:
        reference: they are the truth that masks are measured against, so no mask that a run wrote is among them.
        folder: for one file, the folder above it up to which the names of its segments are looked for.
    """

    def __init__(self, source: str | os.PathLike[str], *, reference: bool = True, folder: Path | None = None) -> None:
        self.source = Path(source).absolute()  # in a sentence, only an absolute path can be told from the words
        self._reference = reference
        if not self.source.exists():
            raise UncertaintyError(f"{source} does not exist.")
        self._folder = self.source if self.source.is_dir() else folder or self.source.parent
        if reference and _is_a_release(self._folder):
            raise _no_release(self._folder)
        self._legends_in = cache(FolderLegends)
        self._remarks: dict[str, tuple[str, ...]] = {}
        self._files: dict[str, list[Path]] = {}
        self._loosely_named: dict[str, list[Path]] = {}
        self._skipped_model_masks = False
        self._skipped_release: Path | None = None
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
        candidates = [path for real, path in distinct.items() if real not in scans]
        if self._reference:
            releases = {path: release for path in candidates if (release := _release_of(path))}
            self._skipped_release = next(iter(releases.values()), self._skipped_release)
            model_masks = [path for path in candidates if path in releases or _is_model_output(path)]
            if model_masks:
                self._skipped_model_masks = True
                candidates = [path for path in candidates if path not in model_masks]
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
        if self._skipped_release:
            return _no_release(self._skipped_release)
        if self._skipped_model_masks:
            return UncertaintyError(
                f"{self.source} holds a model's own masks, which are no labels; give a folder of reference labels."
            )
        where = f" in {self.source}" if self._reference else ""  # a rough mask's absence is told in the page
        return UncertaintyError(f"There is no label image for {which}{where}; name each as its case.")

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


def _is_a_release(folder: Path) -> bool:
    """Whether a release wrote to the folder. A copy of one may lack its hidden ledger, but has its table."""
    return (folder / RELEASE_LEDGER_FILE).exists() or (folder / "released.csv").exists()


def _release_of(path: Path) -> Path | None:
    """Find the release that a file, or the file that it links to, lies in or was set aside by."""
    real = path.resolve()
    above_set_aside = [folder.parent for folder in real.parents if folder.name == SET_ASIDE]
    return next(filter(_is_a_release, [path.parent, real.parent, *above_set_aside]), None)


def _no_release(folder: Path) -> UncertaintyError:
    return UncertaintyError(
        f"{folder} is a release, whose masks are mostly the model's own; give reference labels, or leave out --labels "
        "to go by the run's review."
    )


def _is_model_output(path: Path) -> bool:
    """Whether the file is a run's mask, or a run's export for Slicer that nobody has saved again."""
    real = path.resolve()
    return is_a_runs_mask(real) or (
        real.name.endswith(".seg.nrrd") and RunFolder(real.parent.parent).owner(real) is Owner.US
    )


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
