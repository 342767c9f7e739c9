"""Giving each case a name that is safe as a folder and that no other case has."""

import hashlib
import os
import re
import unicodedata
from collections import Counter
from collections.abc import Container
from dataclasses import dataclass, field, replace
from pathlib import Path

from monai_unc.runs.layout import RUN_FILES, SET_ASIDE

_MAX_BYTES = 150  # leaves room for the longest ending within a file name's 255


@dataclass(frozen=True)
class Series:
    """The files of one DICOM series, in an order that does not depend on their names.

    Attributes:
        files: those that make its volume.
        left_out: its other files, each with what it is, as in `LeftOut`.
    """

    files: tuple[Path, ...]
    description: str = field(default="", compare=False)
    left_out: dict[Path, str] = field(default_factory=dict, compare=False, repr=False)


@dataclass(frozen=True)
class Case:
    """
    Attributes:
        name: the files' own, unless a list gave it.
        files: one file, or one for each channel.
        series: for DICOM, each channel's. ``files`` then has the first file of each.
        identity: for DICOM, a hash that stays the same while more files of the series or study arrive.
        problem: why the case cannot be run, if listing it showed that.
        study: for a message, the series among which it was chosen.
        columns: what else its row in a spreadsheet says of the case, by the column's heading. None without such a row.
    """

    name: str
    files: tuple[Path, ...]
    named_by_user: bool = field(default=False, compare=False)
    columns: dict[str, str] | None = field(default=None, compare=False, repr=False)
    series: tuple[Series, ...] = field(default=(), repr=False)
    identity: str | None = field(default=None, repr=False)
    problem: str = field(default="", repr=False)
    study: str = field(default="", compare=False, repr=False)

    @property
    def all_files(self) -> tuple[Path, ...]:
        return tuple(path for each in self.series for path in each.files) or self.files


def printable(text: str | Path) -> str:
    """A path as text that any encoder takes, even if its bytes are not UTF-8."""
    return os.fsencode(text).decode(errors="backslashreplace")


def safe_name(text: str) -> str:
    """Text that names one visible folder on any system, and nothing above it."""
    name = unicodedata.normalize("NFC", printable(text)).replace("\N{NO-BREAK SPACE}", " ")
    name = re.sub(r'[\x00-\x1f\x7f/\\:*?"<>|]|^[. ]|[. ]$', "_", name) or "_"
    if len(name.encode()) > _MAX_BYTES:
        name = f"{name.encode()[: _MAX_BYTES - 9].decode(errors='ignore')}_{_digest(text)}"
    return f"{name}_" if name.lower() in (*RUN_FILES, SET_ASIDE) else name


def name_cases(found: list[Case]) -> list[Case]:
    """Cases that share a name get their folders in front (``site_a_scan``), or else their file's ending behind."""
    names = [safe_name(each.name) for each in found]
    clashing: dict[str, list[int]] = {}
    for index in _clashes(names):
        clashing.setdefault(names[index].casefold(), []).append(index)
    for indices in clashing.values():
        paths = [found[index].files[0] for index in indices]
        common = os.path.commonpath([path.parent for path in paths])
        for index, path in zip(indices, paths, strict=True):
            folders, name = path.parent.relative_to(common).parts, found[index].name
            if found[index].series and name in folders:  # it is named after one of them
                folders = folders[: folders.index(name)]
            names[index] = safe_name("_".join([*folders, name]))
    for index in _clashes(names):
        ending = (found[index].identity or "")[:8] or found[index].files[0].name.removeprefix(found[index].name)
        names[index] = safe_name(f"{names[index]}_{ending.strip('._').replace('.', '_')}")
    for index in _clashes(names):
        given = f"Found(name={found[index].name!r}, files={found[index].files!r})"  # stored names came from this text
        names[index] = safe_name(f"{names[index]}_{_digest(given)}")
    return [replace(each, name=name) for name, each in zip(names, found, strict=True)]


def with_digest(case: Case, taken: Container[str]) -> Case:
    """Add a hash of the case's path to its name, and hash again while that is among the casefolded ``taken``."""
    digest = _digest((case.identity or "") + str(case.files[0]))
    while (name := safe_name(f"{case.name}_{digest}")).casefold() in taken:
        digest = _digest(digest)
    return replace(case, name=name)


def _clashes(names: list[str]) -> list[int]:
    """macOS and Windows take names that differ only in case for one folder."""
    counts = Counter(name.casefold() for name in names)
    return [index for index, name in enumerate(names) if counts[name.casefold()] > 1]


def _digest(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:8]
