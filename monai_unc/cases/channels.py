"""nnU-Net's ``case_0000``, ``case_0001``, ... are the channels of one case."""

import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from monai_unc.runs.names import Case
from monai_unc.scans import formats

#: More numbered files than this are a series of scans, such as ``test_0000.png`` to ``test_0599.png``.
MAX_CHANNEL_FILES = 8

_CHANNEL_FILE = re.compile(r"(.+)_(\d{4})")


def group_channels(files: Iterable[Path]) -> list[Case]:
    """The cases' names are those that the files suggest, and may still clash."""
    series: dict[tuple[Any, ...], dict[int, Path]] = defaultdict(dict)
    for path in files:
        if match := _CHANNEL_FILE.fullmatch(formats.stem(path)):
            series[path.parent, path.name[match.end() :], match[1]][int(match[2])] = path
        else:
            series[(path,)][-1] = path
    cases = []
    for key, numbered in series.items():
        if sorted(numbered) == list(range(len(numbered))) and len(numbered) <= MAX_CHANNEL_FILES:
            cases.append(Case(key[-1], tuple(numbered[number] for number in sorted(numbered))))
        else:
            cases += [Case(formats.stem(path), (path,)) for path in numbered.values()]
    return cases


def with_other_channels(path: Path) -> Case:
    if not formats.stem(path).endswith("_0000"):
        return Case(formats.stem(path), (path,))
    return next(case for case in group_channels(sorted(path.parent.iterdir())) if path in case.files)
