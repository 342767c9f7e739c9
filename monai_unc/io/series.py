"""Sorting DICOM files into series, and making cases of them.

Headers decide. Pixels are decoded only to compare images that lie at the same position.
"""

import hashlib
import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from monai_unc.errors import UncertaintyError
from monai_unc.files import cached_until_changed
from monai_unc.io.case import Case, Series
from monai_unc.io.dicom.header import DAMAGED, Header, is_dicom, quietly, read_header
from monai_unc.io.dicom.read import is_stated_whole, open_stack
from monai_unc.io.dicom.stack import find_strays

_NOT_CHOSEN = "DICOM series that --series did not choose"
#: By about here, the file meta information of a DICOM file has given its UID.
_META_BYTES = 256
#: Among this many files from either end of a neighbouring folder, a DICOM file is looked for.
_PROBED_FILES = 10
#: A message lists at most this many of a study's series.
_MOST_LISTED = 30


@dataclass(eq=False)
class _SeriesFiles:
    """The files that were found of one DICOM series, with their headers.

    Attributes:
        left_out: the files with its UID that are no part of its volume, each with the reason.
        damaged: files beside it that may belong to it.
    """

    identity: str
    study: str
    files: dict[Path, Header] = field(default_factory=dict)
    left_out: dict[Path, str] = field(default_factory=dict)
    damaged: list[Path] = field(default_factory=list)

    @property
    def header(self) -> Header:
        return next(iter(self.files.values()))

    @property
    def places(self) -> set[object]:
        """The distinct positions of the images, with those of magnitude images told from the others."""
        return {(header.place, header.is_magnitude) for header in self.files.values()}

    def as_series(self) -> Series:
        files = sorted(self.files, key=lambda path: (self.files[path].instance, self.files[path].position, path))
        return Series(tuple(files), self.header.description, self.left_out)

    def __str__(self) -> str:
        number = f"#{self.header.number} " if self.header.number else ""
        return f'{number}"{self.header.description}" ({len(self.files)} files)'


def _common_folder(group: Iterable[_SeriesFiles]) -> Path:
    return Path(os.path.commonpath(list({path.parent for series in group for path in series.files})))


def _digest(*parts: object) -> str:
    return hashlib.sha256(os.fsencode(" ".join(map(str, parts)))).hexdigest()[:32]


def _group_series(files: Iterable[Path], left_out: dict[Path, str]) -> list[_SeriesFiles]:
    """Sort files into series, which may be spread over several folders. The rest go into ``left_out``."""
    in_folders: dict[tuple[Path, str], _SeriesFiles] = {}
    damaged: dict[Path, list[Path]] = defaultdict(list)
    no_images: dict[str, dict[Path, str]] = defaultdict(dict)
    for path in files:
        header = read_header(path)
        if header.left_out:
            left_out[path] = header.left_out
            if header.left_out == DAMAGED:
                damaged[path.parent].append(path)
            else:
                no_images[header.series][path] = header.left_out
            continue
        identity = header.series or _digest(path.parent, header.study, header.number, header.description)
        if (path.parent, identity) not in in_folders:
            in_folders[path.parent, identity] = _SeriesFiles(identity, header.study or _digest(path.parent.parent))
        in_folders[path.parent, identity].files[path] = header
    per_folder = Counter(folder for folder, _ in in_folders)
    copies: dict[str, list[_SeriesFiles]] = defaultdict(list)
    for (folder, identity), part in in_folders.items():
        if per_folder[folder] == 1:
            part.damaged = damaged[folder]
        if copies[identity] and _belong_together(copies[identity][-1], part):
            whole = copies[identity][-1]
            is_larger = len(part.files) > len(whole.files)  # of two equal images, the first stays
            whole.files = part.files | whole.files if is_larger else whole.files | part.files
            whole.damaged = whole.damaged + part.damaged
        else:
            copies[identity].append(part)
    all_series = [series for parts in copies.values() for series in parts]
    for series in all_series:
        folders = {path.parent for path in series.files}
        beside = {path: reason for path, reason in no_images[series.identity].items() if path.parent in folders}
        series.left_out = find_strays(series.files) | beside
        series.files = {path: header for path, header in series.files.items() if path not in series.left_out}
        left_out |= series.left_out
    return all_series


def _belong_together(first: _SeriesFiles, second: _SeriesFiles) -> bool:
    """Whether the files of one UID in two folders make one volume. If they are mostly the same, each is a copy."""
    shared = first.places & second.places
    if not shared:
        return True
    if 2 * len(shared) > max(len(first.places), len(second.places)):
        return False
    images = first.files | second.files
    strays = find_strays(images)
    return len({header.place for path, header in images.items() if path not in strays}) == len(images) - len(strays)


def series_cases(
    files: Iterable[Path], wanted: Sequence[str], left_out: dict[Path, str], inbox: Path | None = None
) -> list[Case]:
    """Make a case of each series; or of each study, with the series that ``wanted`` picks as its channels.

    A case is named after the folder that holds it. Where that holds others too, or will as it is an ``inbox``, a hash
    of the UID follows. Files that belong to no case are added to ``left_out``.
    """
    studies = defaultdict(list)
    for series in _group_series(files, left_out):
        studies[series.study].append(series)
    cases, folders = [], []
    for study in studies.values():
        listing = ", ".join(map(str, study[:_MOST_LISTED]))
        if len(study) > _MOST_LISTED:
            listing += f" and {len(study) - _MOST_LISTED} more"
        groups = [study] if wanted else [[series] for series in study]
        for group in groups:
            folders.append(_common_folder(group))
            chosen, problem = _choose(group, wanted) if wanted else (group, "")
            left_out |= {next(iter(series.files)): _NOT_CHOSEN for series in group if series not in chosen}
            case = _case(folders[-1].name, chosen, group[0].study if wanted else group[0].identity, listing)
            if problem:
                case = replace(case, problem=f"{case.files[0]}: {problem}; the study has {listing}.")
            cases.append(case)
    counts = Counter([*folders, inbox])
    return [
        replace(case, name=f"{case.name}_{case.identity!s:.8}") if counts[folder] > 1 else case
        for case, folder in zip(cases, folders, strict=True)
    ]


def _case(name: str, channels: Sequence[_SeriesFiles], identity: str, study: str = "") -> Case:
    series = tuple(channel.as_series() for channel in channels)
    damaged = next(filter(None, map(_lost_slice, channels)), None)
    problem = f"{damaged}: the file is damaged or cut short, so its series may be incomplete." if damaged else ""
    files = tuple(channel.files[0] for channel in series)
    patient = channels[0].header.person.sha256
    return Case(name, files, series=series, identity=identity, problem=problem, study=study, patient=patient)


def _lost_slice(series: _SeriesFiles) -> Path | None:
    """Find a damaged file that may be a slice of the series.

    That is one which is no broken copy of another, unless the headers say that all slices are there.
    """
    candidates = [path for path in series.damaged if not _is_a_broken_copy(path, series.files)]
    if not candidates:
        return None
    with suppress(UncertaintyError), quietly():
        if is_stated_whole(open_stack(list(series.files))):
            return None
    return candidates[-1]


def _is_a_broken_copy(damaged: Path, files: Iterable[Path]) -> bool:
    """Whether the file is the beginning of one of these, and long enough to hold its UID."""
    with suppress(OSError):
        start = _first_bytes(damaged)
        return sum(_first_bytes(path).startswith(start) for path in files) == 1 and len(start) > _META_BYTES
    return False


def _first_bytes(path: Path) -> bytes:
    with path.open("rb") as stream:
        return stream.read(2**14)


def _choose(study: list[_SeriesFiles], wanted: Sequence[str]) -> tuple[list[_SeriesFiles], str]:
    """Select a series for each text of ``--series``. On failure, return the whole study and the reason."""
    chosen = []
    for text in wanted:
        exact = [
            series
            for series in study
            if text == f"#{series.header.number}" or series.header.is_described_as(text, wholly=True)
        ]
        matches = exact or [series for series in study if series.header.is_described_as(text)]
        if len(matches) != 1:
            hint = ", so give its whole description or #NUMBER" if matches else ""
            return study, f"--series {text!r} matches {len(matches) or 'no'} series{hint}"
        chosen += matches
    if len(set(chosen)) < len(chosen):
        return study, "--series picks one series for two channels"
    return chosen, ""


def names_dicom(path: Path) -> bool:
    """Whether a path that stands for one scan is a DICOM file, or a folder with any."""
    return any(map(is_dicom, _files_under(path)))


def _files_under(path: Path) -> Iterable[Path]:
    return (file for file in path.rglob("[!.]*") if file.is_file()) if path.is_dir() else [path]


def named_case(channels: Sequence[Path | Sequence[Path]], wanted: Sequence[str] = ()) -> Case:
    """Make one case from DICOM paths. Each channel is a folder, one file of a series, or a list of all its files.

    If they name one study or one series, ``wanted`` chooses within it.
    """
    cases: dict[Case, None] = {}
    for channel in channels:
        if isinstance(channel, Path) and any(_holds(case, channel) for case in cases):
            continue  # a list of one series' files
        files = _files_of(channel)
        first = channel if isinstance(channel, Path) else channel[0]
        candidates = series_cases(files, wanted if len(channels) == 1 and first.is_dir() else (), {})
        candidates = [case for case in candidates if first.is_dir() or _holds(case, first)]
        if not candidates:
            raise UncertaintyError(
                f"{files[0]} is no CT or MR series; it is among the {read_header(files[0]).left_out}."
            )
        if len(candidates) > 1:
            raise UncertaintyError(
                f"The folder holds {len(candidates)} DICOM scans; name one, or choose with --series among "
                f"{candidates[0].study}."
            )
        channel_case = candidates[0]
        if read_header(first).is_multiframe:
            channel_case = replace(channel_case, name=first.stem)
        cases[channel_case] = None
    first_case = next(iter(cases))
    return replace(
        first_case,
        files=tuple(path for case in cases for path in case.files),
        series=tuple(series for case in cases for series in case.series),
        problem=next((case.problem for case in cases if case.problem), ""),
    )


def _holds(case: Case, path: Path) -> bool:
    return any(path in series.files or path in series.left_out for series in case.series)


def _files_of(channel: Path | Sequence[Path]) -> list[Path]:
    """List the DICOM files among which a channel's series is to be found."""
    if not isinstance(channel, Path):
        return list(channel)
    if channel.is_dir():
        return sorted(filter(is_dicom, _files_under(channel))) or [channel]
    return [channel] if read_header(channel).is_multiframe else files_around([channel])


def files_around(known: Sequence[Path]) -> list[Path]:
    """List the DICOM files in all folders that hold a part of one series, beginning with ``known[0]``.

    These are the known files' folders, and those above, beside and within them that hold the same series. Of an
    archive's other studies only two files in each folder are read.
    """
    header = read_header(known[0])
    folders = {path.parent for path in known}
    if header.series:
        parents = {folder.parent for folder in folders}
        near = parents.union(*(_listing(folder)[0] for folder in folders | parents))
        for folder in near - folders:
            if header.study not in _studies_in(folder):
                continue
            candidates = filter(is_dicom, _listing(folder)[1])
            if any(read_header(path).series == header.series for path in candidates):
                folders.add(folder)
    files = sorted(path for folder in folders for path in _listing(folder)[1] if is_dicom(path))
    return list(dict.fromkeys([known[0], *files]))


def _listing(folder: Path) -> tuple[list[Path], list[Path]]:
    """List a folder's visible subfolders and files. One that cannot be listed has none."""
    _, folders, files = next(os.walk(folder), ("", [], []))
    return _visible(folder, folders), _visible(folder, files)


def _visible(folder: Path, names: Iterable[str]) -> list[Path]:
    return [folder / name for name in sorted(names) if not name.startswith(".")]


@cached_until_changed
def _studies_in(folder: Path) -> frozenset[str]:
    """Return the studies of a folder's first and last DICOM files. A list of cases may ask for each of its rows."""
    files = _listing(folder)[1]
    ends = (next(filter(is_dicom, probed), None) for probed in (files[:_PROBED_FILES], files[::-1][:_PROBED_FILES]))
    return frozenset(read_header(path).study for path in ends if path)
