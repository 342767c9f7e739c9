"""Matching a model's input channels to a scan's by their names."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from monai_unc.errors import UncertaintyError
from monai_unc.files.text import read_json
from monai_unc.runs.names import Case

# CT is not among these: authors give that name to any channel that should be normalised like one.
_SEQUENCES = {
    "ADC": r"adc|apparent.?diffusion",
    "FLAIR": r"flair|t2f\b",
    "T2": r"t.?2",
    "T1": r"t.?1",
    "DWI": r"dwi|hbv|high.?b|diffusion",
    "DCE": r"dce|ktrans",
    "PET": r"pet|suv",
}


def listed_names(names: Mapping[Any, Any]) -> tuple[str, ...]:
    """nnU-Net keeps them by number, in any order."""
    return tuple(str(names[key]) for key in sorted(names, key=lambda key: (len(str(key)), str(key))))


def sequence_of(name: str) -> str | None:
    """``T2`` for ``t2w`` or ``MRI_T2_tra``. None for a name that tells nothing, such as ``MR`` or ``zscore``."""
    return next(
        (
            kind
            for kind, words in _SEQUENCES.items()
            if re.search(rf"(?<![a-z])({words})|(?<=mri)({words})", name.lower())
        ),
        None,
    )


def channel_order(wanted: Sequence[str], given: Sequence[str]) -> tuple[int, ...] | None:
    """For each wanted channel, its place among those given. None if the names contradict each other.

    Channels whose names tell nothing take the places that are left, in order.
    """
    kinds = [sequence_of(name) for name in given]
    known = {number: kind for number, name in enumerate(wanted) if (kind := sequence_of(name))}
    if len(set(known.values())) < len(known) or not set(known.values()) <= set(kinds):
        return None
    left = (place for place, kind in enumerate(kinds) if kind not in known.values())
    return tuple(kinds.index(known[number]) if number in known else next(left) for number in range(len(wanted)))


def refuse_other_order(cases: Sequence[Case], expected: Sequence[str]) -> None:
    """Scans in ``imagesTr`` or ``imagesTs`` have their channels named in the ``dataset.json`` above them."""
    stated_in, wanted = cache(_stated_names), [sequence_of(name) or name.lower() for name in expected]
    for case in cases:
        described = [sequence_of(each.description) or "" for each in case.series]
        if not case.problem and described != wanted and sorted(described) == sorted(wanted):
            raise UncertaintyError(
                f"The series of {case.name} are {', '.join(described)}, but the model takes {', '.join(expected)}; "
                "give them in that order."
            )
        if case.series or not case.files[0].parent.name.startswith("images"):
            continue
        description = case.files[0].parent.parent / "dataset.json"
        stated = stated_in(description)
        if len(case.files) > 1:
            numbers = [re.search(r"_(\d{4})\.[^_]*$", file.name) for file in case.files]
            stated = tuple(stated[int(each[1])] for each in numbers if each and int(each[1]) < len(stated))
        found = [sequence_of(name) or name.lower() for name in stated]
        if found != wanted and sorted(found) == sorted(wanted):
            raise UncertaintyError(
                f"{description} says that the channels of {case.name} are {', '.join(stated)}, but they must come as "
                f"{', '.join(expected)}; list one file per channel in that order in a CSV of cases."
            )


def _stated_names(description: Path) -> tuple[str, ...]:
    with suppress(UncertaintyError, AttributeError, KeyError, TypeError):  # no such file, or another tool's
        content = read_json(description)
        return listed_names(content.get("channel_names") or content["modality"])
    return ()
