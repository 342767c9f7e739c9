"""The structures that a user cares about: reading ``--structures``, and saying how often each one is flagged."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence

from monai_unc.errors import UncertaintyError, first_few
from monai_unc.quality.evidence import mostly
from monai_unc.records.results import CaseRecord

#: A list by structure names no more than so many.
_MOST_LISTED = 12


def read_structures(given: str | Sequence[str] | None, classes: Sequence[str]) -> list[str] | None:
    """Read ``--structures`` as sorted names of the classes, whatever its capitals and separators.

    Args:
        classes: empty if the model does not know them before it has run. The names are then taken as they are.
    """
    if given is None:
        return None
    parts = map(str, given) if isinstance(given, list | tuple) else str(given).split(",")
    if not (names := [part.strip() for part in parts if part.strip()]):
        raise UncertaintyError("--structures is empty, but takes the names of classes, such as liver,spleen.")
    known = {_plain(name): name for name in classes}
    names = [name if name in classes else known.get(_plain(name), name) for name in names]
    check_structures(names, classes or names)
    return sorted(set(names))


def _plain(name: str) -> str:
    return re.sub(r"[\s_-]", "", name.casefold())


def check_structures(structures: Sequence[str], classes: Sequence[str]) -> None:
    """Refuse a structure that is none of the classes."""
    if unknown := [name for name in structures if name not in classes]:
        raise UncertaintyError(f"--structures names {unknown[0]!r}, but the classes are {first_few(classes, most=20)}.")


def check_narrower(structures: Sequence[str] | None, before: Sequence[str] | None) -> None:
    """Refuse to judge more structures of a run than ``before``, as its readers may have looked at those alone."""
    if before and not (structures and set(structures) <= set(before)):
        raise UncertaintyError(
            f"The run is about {first_few(before)} alone, and cannot be widened; keep to these with --structures or a "
            "policy for them, or run it again into another folder."
        )


def check_same_structures(asked: Sequence[str] | None, of_the_policy: Sequence[str] | None) -> None:
    """Refuse other structures than a policy's, for which alone its promise holds."""
    if asked and asked != of_the_policy:
        raise UncertaintyError(
            f"The policy is about {first_few(of_the_policy) if of_the_policy else 'all structures'}, and promises "
            "nothing for another choice; leave --structures out, or give it to `calibrate`."
        )


def about_structures(structures: Sequence[str] | None) -> list[str]:
    """Say that the verdicts are about these structures alone, if any were chosen."""
    return [f"Only these structures are judged: {', '.join(structures)}."] if structures else []


def flags_by_structure(records: Iterable[CaseRecord]) -> Counter[str]:
    """Count for each judged structure the cases in which it is flagged."""
    counts: Counter[str] = Counter()
    for record in records:
        counts.update({name: int(bool(part.review)) for name, part in record.judged.items()})
    return counts


def by_structure(lead: str, counts: Counter[str], cases: int) -> list[str]:
    """List in how many cases each structure fails. If some do so far more often, offer to leave them out."""
    if len(counts) < 2 or not counts.total():
        return []
    listed = [f"{name} in {count}" for name, count in counts.most_common()]
    lines = [f"{lead}: {first_few(listed, most=_MOST_LISTED)}."]
    often = [name for name, count in counts.most_common() if mostly(1.5 * count, cases)]
    if 0 < len(often) < len(counts):
        lines.append(f"If you do not need {first_few(often)}, name the structures that you need with --structures.")
    return lines
