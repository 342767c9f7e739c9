"""Giving each case of a batch a name of its own."""

import os
from collections import Counter
from collections.abc import Container
from dataclasses import replace

from monai_unc.runs.layout import safe_name, short_hash
from monai_unc.scans.case import Case


def name_cases(cases: list[Case]) -> list[Case]:
    """Give each case a safe name that no other has.

    Cases that share a name get their folders in front (``site_a_scan``), or else their file's ending or series'
    identity behind, or else a hash.
    """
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
    for index in _clashes(names):
        ending = (cases[index].identity or "")[:8] or cases[index].files[0].name.removeprefix(cases[index].name)
        names[index] = safe_name(f"{names[index]}_{ending.strip('._').replace('.', '_')}")
    for index in _clashes(names):
        given = f"Found(name={cases[index].name!r}, files={cases[index].files!r})"  # stored names came from this text
        names[index] = safe_name(f"{names[index]}_{short_hash(given)}")
    return [replace(case, name=name) for name, case in zip(names, cases, strict=True)]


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
