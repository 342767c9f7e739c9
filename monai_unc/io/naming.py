"""Giving each case of a batch a name of its own, which does not give its patient away."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Container, Iterable
from dataclasses import replace
from pathlib import Path

from monai_unc.files import printable
from monai_unc.io.case import Case
from monai_unc.io.dicom.header import is_dicom, read_header
from monai_unc.io.dicom.person import Person
from monai_unc.records.names import safe_name, short_hash


def name_cases(cases: list[Case]) -> list[Case]:
    """Give each case a safe name that no other has.

    Cases that share a name get their folders in front (``site_a_scan``), or else their file's ending or series'
    identity behind, or else a hash. Whatever names the patient is then taken out again.
    """
    in_front: dict[int, list[Path]] = {}
    names = [safe_name(case.name) for case in cases]
    clashing: dict[str, list[int]] = {}
    for index in _clashes(names):
        clashing.setdefault(names[index].casefold(), []).append(index)
    for indices in clashing.values():
        paths = [cases[index].files[0] for index in indices]
        common = os.path.commonpath([path.parent for path in paths])
        for index, path in zip(indices, paths, strict=True):
            folders, name = path.parent.relative_to(common).parts, cases[index].name
            if cases[index].series and name in folders:  # it is named after one of them
                folders = folders[: folders.index(name)]
            names[index] = safe_name("_".join([*folders, name]))
            in_front[index] = [Path(common, *folders[: depth + 1]) for depth in range(len(folders))]
    for index in _clashes(names):
        ending = (cases[index].identity or "")[:8] or cases[index].files[0].name.removeprefix(cases[index].name)
        names[index] = safe_name(f"{names[index]}_{ending.strip('._').replace('.', '_')}")
    for index in _clashes(names):
        given = f"Found(name={cases[index].name!r}, files={cases[index].files!r})"  # stored names came from this text
        names[index] = safe_name(f"{names[index]}_{short_hash(given)}")
    people = [people_in(case.files) if case.series or case.problem else set() for case in cases]
    within: dict[Path, set[Person]] = defaultdict(set)
    for case, of_case in zip(cases, people, strict=True):
        for folder in case.files[0].parents if of_case else ():
            within[folder] |= of_case
    return [
        _without_the_patient(case, names[index], in_front.get(index, []), people[index], within)
        for index, case in enumerate(cases)
    ]


def people_in(paths: Iterable[Path]) -> set[Person]:
    """Read the patients of these DICOM files, and of all those in these folders."""
    files = (file for path in paths for file in (path.rglob("*") if path.is_dir() else [path]))
    return {read_header(file).person for file in files if is_dicom(file)}


def _without_the_patient(
    case: Case, name: str, in_front: list[Path], people: set[Person], within: dict[Path, set[Person]]
) -> Case:
    """Give the case this name, or what of it names no patient followed by a `_seal` of the whole.

    A name that the user gave may be the patient's ID, since that is often a pseudonym.

    Args:
        in_front: the folders whose names precede the case's own in ``name``.
        people, within: the patients of the case, and those of all cases under each folder.
    """

    def is_private(text: str, among: Iterable[Person]) -> bool:
        return any(person.is_named_in(text, by_id=not case.named_by_user) for person in among)

    own = case.name.removesuffix(f"_{case.identity!s:.8}")
    own_folder = next((folder for folder in case.files[0].parents if case.series and folder.name == own), None)
    parts = [(folder.name, within[folder]) for folder in in_front]
    parts.append((own, people | within[own_folder] if own_folder else people))
    public = [text for text, among in parts if not is_private(text, among)]
    if len(public) == len(parts) and not is_private("_".join(public), people):
        return replace(case, name=name)
    lead = "_".join(public) if public and not is_private("_".join(public), people) else "case"
    return replace(case, name=f"{safe_name(lead)[:32]}_{_seal(case, name)}", named_by_user=False)


def _seal(case: Case, name: str) -> str:
    """Hash a name together with something of the scan that no page or table shows, so that nobody can guess it."""
    return short_hash(f"{case.identity or printable(case.files[0])} {name.casefold()}")


def private_name(case: Case, names: Iterable[str]) -> str | None:
    """Find among these names, such as those of label files, the one that the case lost for naming its patient."""
    seals = re.findall(r"_([\da-f]{8})(?=_|$)", case.name)
    return next((name for name in names if _seal(case, name) in seals), None) if seals and case.files else None


def with_digest(case: Case, taken: Container[str]) -> Case:
    """Add a hash of the case's path to its name, and hash again while that is among the casefolded ``taken``."""
    digest = short_hash((case.identity or "") + str(case.files[0]))
    while (name := safe_name(f"{case.name}_{digest}")).casefold() in taken:
        digest = short_hash(digest)
    return replace(case, name=name)


def _clashes(names: list[str]) -> list[int]:
    """Return the indices of the names that occur more than once.

    macOS and Windows take names that differ only in case for one folder, so those count as the same.
    """
    counts = Counter(name.casefold() for name in names)
    return [index for index, name in enumerate(names) if counts[name.casefold()] > 1]
