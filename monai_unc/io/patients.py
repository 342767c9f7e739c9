"""Telling which scans are of one patient, since every promise and interval counts patients."""

import re
import shlex
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from monai_unc.errors import UncertaintyError
from monai_unc.io.dicom.header import Header, read_header
from monai_unc.io.dicom.person import patient_hash
from monai_unc.io.spreadsheet import column_name
from monai_unc.metrics.scores import SCORES
from monai_unc.records.results import CaseRecord, RunRecord

#: The value of ``--patients`` which says that no two scans are of one patient.
EACH = "each"

_PATIENT_WORDS = "patient|pat|pt|subject|subj|sub|participant|person"
_NUMBER_WORDS = "id|no|nr|num|number|code|key|identifier"
#: The headings of a column of patients without their gaps and punctuation, the most telling first.
_HEADINGS = (
    rf"(?:anon|pseudo|study)?(?:{_PATIENT_WORDS})(?:{_NUMBER_WORDS})|mrn|pid|medicalrecordnumber|pseudonym",
    rf"(?:{_PATIENT_WORDS})s?",
    rf"(?:{_PATIENT_WORDS})s?name",
)

_START, _END = r"(?<![^\W_])", r"(?![^\W_])"
#: What tells the scans of one person apart, wherever it stands in a name.
_SCAN_WORD = re.compile(
    rf"{_START}(?:e[ds]|(?:end)?(?:dia|sy)stol(?:e|ic)|(?:pre|post)(?:op|contrast)?|before|after|base(?:line)?"
    rf"|follow[-_ ]?up\d*|fu\d*|left|right|[lr]|o[ds]|(?:in|ex)hale|rest|stress|prone|supine|retest|rescan){_END}"
)
#: The same with a number, which might instead be all that tells patients apart.
_SCAN_NUMBER = re.compile(
    rf"{_START}(?:(?:ses|session|visit|timepoint|tp|frame|phase|slice|day|week|month)[-_ ]?\d+|[tvz]\d+|ses-[a-z\d]+"
    r"|^scan\d"
    rf"|(?:19|20)\d\d[-_.]?[01]\d[-_.]?[0-3]\d|[0-3]\d[-_.][0-3]\d[-_.](?:19|20)\d\d){_END}"
)
_PATIENT_NUMBER = re.compile(rf"(?<![^\W\d_])(?:{_PATIENT_WORDS}|case|p)[-_ ]?\d+(?=[a-z]{{0,9}}\d*{_END})")
_GROUP_NUMBER = re.compile(
    r"(?:site|cent(?:er|re)|hosp(?:ital)?|clinic|inst|scanner|vendor|batch|cohort|group|set|task|fold)[-_ ]?\d+"
    r"|(?<!\d)(?:19|20)\d\d(?:[01]\d[0-3]\d)?(?!\d)"
)
#: A number that may be a patient's. A short one before a longer one, as in ``02-0047``, is a site's.
_NUMBER = re.compile(rf"(?<!\d)(?!\d\d?[-_ .]\d{{3}})\d+(?=[a-z]{{0,4}}{_END})")
#: The digits of a hash are no numbers.
_HASH = re.compile(rf"{_START}(?=\d*[a-f]+\d)[\da-f]{{8,}}{_END}|(?<=_)\d{{1,7}}[a-f]+(?<=[\da-f]{{8}}){_END}")
_AS_LETTERS = str.maketrans("0123456789", "ghijklmnop")
#: A part of the names with fewer values than this is taken for a site or a collection, unless a word says otherwise.
_FEWEST_PEOPLE = 4


@dataclass(frozen=True)
class Patients:
    """Whose scans some cases are.

    Attributes:
        numbers: for each case its patient's, counted from 0. They say nothing of who that is.
        assumed: how many scans were each taken as one patient, because nothing says whose they are.
        source: what tells the other scans' patients, for a sentence.
    """

    numbers: list[int]
    assumed: int
    source: str

    @property
    def count(self) -> int:
        return len(set(self.numbers))

    def sentence(self) -> str:
        """Say how the patients were counted."""
        advice = "if any patient has several, pass --patients"
        if self.assumed == len(self.numbers):
            return f"Each scan was taken as one patient; {advice}."
        lead = f"By {self.source}, the {len(self.numbers)} scans are of {self.count} patient(s)."
        if self.assumed:
            return f"{lead} Each of the {self.assumed} scans without a known patient was taken as one; {advice}."
        return lead


def patient_in_row(row: Mapping[str, str]) -> str | None:
    """Hash the patient that a row of a list names, if it has such a column. Its keys are the headings."""
    cells = {re.sub(r"[\W_]", "", column_name(heading)): cell for heading, cell in row.items()}
    named = (cell for pattern in _HEADINGS for heading, cell in cells.items() if re.fullmatch(pattern, heading))
    return next(filter(None, map(patient_hash, named)), None)


def scan_keys(records: Sequence[CaseRecord]) -> list[list[Hashable]]:
    """List for each case what it has in common with the copies of its scan.

    Where a record has no hash of its scan's voxels, a copy is known by having the very scores of its original.
    """
    by_scores = any(record.status == "ok" and not record.scan_sha256 for record in records)
    keys: list[list[Hashable]] = [[*filter(None, (record.input_sha256, record.scan_sha256))] for record in records]
    for of_case, record in zip(keys, records, strict=True):
        if by_scores and record.status == "ok":
            of_case.append((*map(record.scores.get, SCORES), *(part.voxels for part in record.classes.values())))
    return keys


def linked(keys: Sequence[Iterable[Hashable]]) -> list[int]:
    """Number items from 0, so that those which have any key in common share their number."""
    from scipy.cluster.hierarchy import DisjointSet  # slow to import, and a run never needs it

    groups = DisjointSet(range(len(keys)))
    first_with: dict[Hashable, int] = {}
    for index, of_item in enumerate(keys):
        for key in of_item:
            groups.merge(index, first_with.setdefault(key, index))
    numbers: dict[int, int] = {}
    return [numbers.setdefault(groups[index], len(numbers)) for index in range(len(keys))]


def find_patients(
    cases: Sequence[tuple[RunRecord, CaseRecord]], pattern: str | None, *, guess: bool = False
) -> Patients:
    """Group finished cases by ``--patients``, or else by their lists and DICOM headers. Copies are always one patient.

    Args:
        guess: where the names suggest several scans of one person, follow them instead of refusing.
    """
    names, copies = [record.case for _, record in cases], scan_keys([record for _, record in cases])
    if pattern is not None:
        people: Sequence[Hashable] = range(len(names)) if pattern.lower() == EACH else names_by(pattern, names)
        return Patients(linked([[*keys, (who,)] for keys, who in zip(copies, people, strict=True)]), 0, "--patients")
    headers = [_header(record) for _, record in cases]
    known = [
        record.patient_sha256 or patient_in_row(run.columns.get(record.case, {})) or header.person.sha256
        for (run, record), header in zip(cases, headers, strict=True)
    ]
    stated = [
        [*keys, *filter(None, [who or header.study])] for keys, who, header in zip(copies, known, headers, strict=True)
    ]
    numbers, stems = linked(stated), _stems(names)
    open_stems = {stem for stem, who in zip(stems, known, strict=True) if who is None}
    suggested = linked([[number, *{stem} & open_stems] for number, stem in zip(numbers, stems, strict=True)])
    if suggested != numbers and not guess:
        raise _refusal(names, stems, numbers, suggested)
    sizes = Counter(suggested)
    assumed = sum(who is None and sizes[number] == 1 for who, number in zip(known, suggested, strict=True))
    source = "their DICOM headers or their list" if any(known) or any(h.study for h in headers) else "their voxels"
    return Patients(suggested, assumed, source)


def names_by(pattern: str, names: Sequence[str]) -> list[str]:
    """Find the part of each case's name that names its patient."""
    try:
        matches = [re.search(pattern, name) for name in names]
    except re.error as error:
        raise UncertaintyError(f"The patient pattern {pattern!r} is not a regular expression ({error}).") from None
    for name, match in zip(names, matches, strict=True):
        if not match or not match[0]:
            raise UncertaintyError(f"The patient pattern {pattern!r} does not match case {name}.")
    return [match[0] for match in matches if match]


def _header(record: CaseRecord) -> Header:
    """Read a DICOM case's header if its series is still there. For any other case it is blank."""
    header = read_header(Path(record.series_files[0][0])) if record.series_files else Header()
    return header if record.series_sha256 in (header.series, header.study) else Header()


def _stems(names: Sequence[str]) -> list[str]:
    """Reduce each name to what seems to name a person, such as ``p003`` of ``p003_ED``."""

    def without(pattern: re.Pattern[str], name: str) -> str:
        return re.sub(r"[-_ .]+", "_", pattern.sub("", name)).strip("_")

    plain = [_HASH.sub(lambda found: found[0].translate(_AS_LETTERS), name.casefold()) for name in names]
    stems = [without(_SCAN_WORD, name) or name for name in plain]
    shorter = [without(_SCAN_NUMBER, stem) for stem in stems]
    are_people = len(set(shorter)) >= _FEWEST_PEOPLE
    stems = [
        short if re.search(r"\d", _GROUP_NUMBER.sub("", short)) or (are_people and _is_a_word(short)) else stem
        for stem, short in zip(stems, shorter, strict=True)
    ]
    heads = [[stem[: number.end()] for number in _NUMBER.finditer(stem)] for stem in stems]
    values = Counter(_form(head) for head in {head for of_stem in heads for head in of_stem})

    def cut(stem: str, of_stem: list[str]) -> str:
        if labelled := _PATIENT_NUMBER.search(stem):
            return stem[: labelled.end()]
        groups = {number.end() for number in _GROUP_NUMBER.finditer(stem)}
        return next((h for h in of_stem if len(h) not in groups and values[_form(h)] >= _FEWEST_PEOPLE), stem)

    return list(map(cut, stems, heads))


def _is_a_word(stem: str) -> bool:
    """Whether a stem without a number may be a person's name, unlike ``site_a``."""
    return bool(stem) and not _GROUP_NUMBER.search(re.sub(r"_?[a-z]?$", "0", stem)) and not _GROUP_NUMBER.search(stem)


def _form(head: str) -> str:
    """Blank the last number, so that the heads of one series of names are alike."""
    return head.rstrip("0123456789")


def _refusal(names: Sequence[str], stems: Sequence[str], numbers: list[int], suggested: list[int]) -> UncertaintyError:
    first_of: dict[int, int] = {}
    second = next(at for at, group in enumerate(suggested) if numbers[first_of.setdefault(group, at)] != numbers[at])
    first, pattern = first_of[suggested[second]], _pattern_for(names, stems)
    return UncertaintyError(
        f"The names {names[first]} and {names[second]} suggest several scans of one patient, who must count once; pass "
        f"--patients {shlex.quote(pattern)}, which finds {len(set(names_by(pattern, names)))} patients in the "
        f"{len(names)} scans, or --patients {EACH} if every scan is of another patient."
    )


def _pattern_for(names: Sequence[str], stems: Sequence[str]) -> str:
    """Find a simple pattern that groups the names as their stems do, or else the finest that parts no stem's names."""
    labels = Counter(label for name in names for label in re.findall(r"([A-Za-z]+[-_ ]?)\d", name))
    word, gap = "[^-_ .]+", "[-_ .]+"
    parts = [
        *(rf"{label}\d+" for label, _ in labels.most_common(8)),
        r"^\D*\d+",
        *(rf"^(\D*\d+){{{count}}}" for count in range(2, 7)),
        *(r"\d+$", r"\d{2,}", r"\d{3,}", f"^{word}", f"{word}$"),
        *(rf"^.+(?=({gap}{word}){{{count}}}$)" for count in range(1, 4)),
        *(rf"({gap}{word}){{{count}}}$" for count in range(2, 4)),
    ]
    with_the_rest = [f"{part}|^(?!.*(?:{part})).+" for part in parts]
    found = {}
    for pattern in (*parts, "^.+", *with_the_rest, "."):
        if all(re.search(pattern, name) for name in names):
            people = names_by(pattern, names)
            pairs = len(set(zip(stems, people, strict=True)))
            found[pattern] = (len(set(stems)) - pairs, len(set(people)))
    return max(found, key=found.__getitem__)
