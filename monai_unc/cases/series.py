"""Sorting DICOM files into series, and choosing among a study's. Only headers are read."""

import hashlib
import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from monai_unc.errors import UncertaintyError
from monai_unc.runs.names import Case, Series
from monai_unc.scans.dicom.header import DAMAGED, Header, is_dicom, read_header

NOT_CHOSEN = "DICOM series that --series did not choose"


@dataclass(eq=False)
class _Found:
    """One series. ``damaged`` is a file beside it that may belong to it."""

    identity: str
    study: str
    files: dict[Path, Header] = field(default_factory=dict)
    damaged: Path | None = None

    @property
    def header(self) -> Header:
        return next(iter(self.files.values()))

    @property
    def folder(self) -> Path:
        return _common_folder([self])

    def as_series(self) -> Series:
        files = sorted(self.files, key=lambda path: (self.files[path].instance, self.files[path].position, path))
        return Series(tuple(files), self.header.description)

    def __str__(self) -> str:
        number = f"#{self.header.number} " * bool(self.header.number)
        return f'{number}"{self.header.description}" ({len(self.files)} files in {self.folder.name})'


def _common_folder(series: Iterable[_Found]) -> Path:
    return Path(os.path.commonpath(list({path.parent for each in series for path in each.files})))


def _digest(*parts: object) -> str:
    return hashlib.sha256(os.fsencode(" ".join(map(str, parts)))).hexdigest()[:32]


def _group(files: Iterable[Path], left_out: dict[Path, str]) -> list[_Found]:
    """A series may be spread over several folders. Where two hold the same images, each has a copy of its own."""
    in_folders: dict[tuple[Path, str], _Found] = {}
    seen, damaged = set(), {}
    for path in files:
        header = read_header(path)
        identity = header.series or _digest(path.parent, header.study, header.number, header.description)
        image = path.parent, identity, header.instance, header.position
        if header.left_out or (header.instance and image in seen):
            left_out[path] = header.left_out or "copies of a DICOM file in the same folder"
            if header.left_out == DAMAGED:
                damaged[path.parent] = path
            continue
        seen.add(image)
        if (path.parent, identity) not in in_folders:
            in_folders[path.parent, identity] = _Found(identity, header.study or _digest(path.parent.parent))
        in_folders[path.parent, identity].files[path] = header
    per_folder = Counter(folder for folder, _ in in_folders)
    copies: dict[str, list[tuple[_Found, set[str]]]] = defaultdict(list)
    for (folder, identity), found in in_folders.items():
        found.damaged = damaged.get(folder) if per_folder[folder] == 1 else None
        images = {each.position or each.instance for each in found.files.values()}
        if copies[identity] and images.isdisjoint(copies[identity][-1][1]):
            whole, known = copies[identity][-1]
            whole.files.update(found.files)
            whole.damaged = whole.damaged or found.damaged
            known.update(images)
        else:
            copies[identity].append((found, images))
    return [found for each in copies.values() for found, _ in each]


def series_cases(
    files: Iterable[Path], wanted: Sequence[str], left_out: dict[Path, str], inbox: Path | None = None
) -> list[Case]:
    """A case for each series; or for each study, with the series that ``wanted`` picks as its channels.

    A case is named after the folder that holds it. Where that holds others too, or will as it is an ``inbox``, a hash
    of the UID follows.
    """
    studies = defaultdict(list)
    for found in _group(files, left_out):
        studies[found.study].append(found)
    cases, folders = [], []
    for study in studies.values():
        listing = ", ".join(map(str, study[:30])) + f" and {len(study) - 30} more" * (len(study) > 30)
        for unit in [study] if wanted else [[each] for each in study]:
            folders.append(_common_folder(unit))
            chosen, problem = _choose(unit, wanted) if wanted else (unit, "")
            left_out |= {next(iter(each.files)): NOT_CHOSEN for each in unit if each not in chosen}
            case = _case(folders[-1].name, chosen, unit[0].study if wanted else unit[0].identity, listing)
            cases.append(
                replace(case, problem=f"{folders[-1]}: {problem}; the study has {listing}.") if problem else case
            )
    counts = Counter([*folders, inbox])
    return [
        replace(case, name=f"{case.name}_{case.identity!s:.8}") if counts[folder] > 1 else case
        for case, folder in zip(cases, folders, strict=True)
    ]


def _case(name: str, channels: Sequence[_Found], identity: str, study: str = "") -> Case:
    series = tuple(each.as_series() for each in channels)
    damaged = next((each.damaged for each in channels if each.damaged), None)
    problem = f"{damaged}: the file is damaged or cut short, so its series may be incomplete." if damaged else ""
    files = tuple(each.files[0] for each in series)
    return Case(name, files, series=series, identity=identity, problem=problem, study=study)


def _choose(study: list[_Found], wanted: Sequence[str]) -> tuple[list[_Found], str]:
    """A series for each text; or the whole study, and why not."""
    chosen = []
    for text in wanted:
        exact = [
            each for each in study if text.casefold() in (each.header.description.casefold(), f"#{each.header.number}")
        ]
        found = exact or [each for each in study if text.casefold() in each.header.description.casefold()]
        if len(found) != 1:
            hint = ", so give its whole description or #NUMBER" * bool(found)
            return study, f"--series {text!r} matches {len(found) or 'no'} series{hint}"
        chosen += found
    return (chosen, "") if len(set(chosen)) == len(chosen) else (study, "--series picks one series for two channels")


def names_dicom(path: Path) -> bool:
    """Whether a path that stands for one scan is a DICOM file, or a folder with any."""
    return any(map(is_dicom, _files_under(path)))


def _files_under(path: Path) -> Iterable[Path]:
    return (each for each in path.rglob("[!.]*") if each.is_file()) if path.is_dir() else [path]


def named_case(channels: Sequence[Path | Sequence[Path]], wanted: Sequence[str] = ()) -> Case:
    """One scan. Each channel is a folder, one file of a series, or a list of all its files.

    If they name one study or one series, ``wanted`` chooses within it.
    """
    cases: dict[Case, None] = {}
    for each in channels:
        if isinstance(each, Path) and any(each in case.all_files for case in cases):
            continue  # a list of one series' files
        files, first = _files_of(each), each if isinstance(each, Path) else each[0]
        found = series_cases(files, wanted if len(channels) == 1 and first.is_dir() else (), {})
        found = [case for case in found if first.is_dir() or first in case.all_files]
        if not found:
            raise UncertaintyError(f"{first} is no CT or MR series; it is among the {read_header(files[0]).left_out}.")
        if len(found) > 1:
            raise UncertaintyError(
                f"{first} holds {len(found)} DICOM scans; name one, or choose with --series among {found[0].study}."
            )
        cases[replace(found[0], name=first.stem) if read_header(first).is_multiframe else found[0]] = None
    first_case = next(iter(cases))
    return replace(
        first_case,
        files=tuple(path for case in cases for path in case.files),
        series=tuple(series for case in cases for series in case.series),
        problem=next((case.problem for case in cases if case.problem), ""),
    )


def _files_of(channel: Path | Sequence[Path]) -> list[Path]:
    if not isinstance(channel, Path):
        return list(channel)
    whole = channel.is_dir() or read_header(channel).is_multiframe
    beside = _files_under(channel) if whole else (each for each in channel.parent.glob("[!.]*") if each.is_file())
    return sorted(filter(is_dicom, beside), key=lambda path: (path != channel, path)) or [channel]
