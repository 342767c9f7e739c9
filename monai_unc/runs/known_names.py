"""A name made from a file's depends on the scan's namesakes, which come and go. A scan keeps its first name."""

import os
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from monai_unc.runs.folder import hash_input
from monai_unc.runs.names import Case, printable, with_digest
from monai_unc.runs.records import CaseRecord


def under_known_names(
    cases: Sequence[Case],
    records: Mapping[str, CaseRecord],
    *,
    keeps_others: bool = False,
    hash_of: Callable[[Case], str | None] = hash_input,
) -> list[Case]:
    """Give each case the name under which ``records`` know its scan, or else one that is free.

    Args:
        keeps_others: a new scan that has the name or the path of another's result gets a name of its own. Another DICOM
            series always does.
        hash_of: stands in for `hash_input`, so that a caller can remember the hashes.
    """
    by_files, by_series, moved = defaultdict(list), defaultdict(list), defaultdict(list)
    for name, record in records.items():
        by_files[record.series_sha256, *record.files].append(name)
        by_series[record.series_sha256].append(name)
        if record.input_sha256 and not os.path.lexists(record.source):
            moved[Path(record.source).name].append(name)

    def at_its_path(case: Case) -> list[str]:
        names = by_files.get((case.identity, *map(printable, case.files)), [])
        if case.identity or not names or (len(names) == 1 and not keeps_others):
            return names
        digest = hash_of(case)  # several scans have had this path, one after another
        same = [name for name in names if records[name].input_sha256 == digest]
        failed = [name for name in names if records[name].status == "failed"]
        return same or failed or ([] if keeps_others else names)

    def after_a_move(case: Case) -> list[str]:
        names = moved.get(printable(case.files[0].name), [])
        digest = hash_of(case) if names else None
        return [name for name in names if records[name].input_sha256 == digest]

    ways: list[Callable[[Case], list[str]]] = [
        at_its_path,
        lambda case: by_series.get(case.identity, []) if case.identity else [],
        after_a_move,
    ]
    known = {case: case.name for case in cases if case.named_by_user}
    taken = set(known.values())
    for way in ways:
        for case in cases:
            if case not in known and (free := [name for name in way(case) if name not in taken]):
                known[case] = case.name if case.name in free else free[0]
                taken.add(known[case])
    in_use, on_record = ({name.casefold() for name in each} for each in (taken, records))

    def named(case: Case) -> Case:
        name = case.name.casefold()
        is_taken = name in in_use or (name in on_record and (keeps_others or case.series))
        return with_digest(case, on_record) if is_taken else case

    return [replace(case, name=known[case]) if case in known else named(case) for case in cases]
