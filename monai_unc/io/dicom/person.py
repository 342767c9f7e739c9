"""What a DICOM header says of its patient: who it is, and whether a text gives them away."""

import calendar
import hashlib
import itertools
import re
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import lru_cache

#: What anonymisers and people write where they do not know the patient, without its gaps and punctuation.
_PLACEHOLDER = re.compile(
    r"(anon(ym(ous|e|i[sz]ed|isiert)?)?|unknown|unbekannt|none|null|nan|na|no|missing|removed|redacted|deidentified"
    r"|dummy|patient|first|last|name|id|x{3,})*"
)
_TITLES = {"mr", "mrs", "ms", "dr", "prof", "jr", "sr"}
#: Letters that have no accent to drop, and those that German and Nordic names spell out.
_PLAIN = str.maketrans({"ø": "o", "ł": "l", "đ": "d", "æ": "ae", "œ": "oe", "\N{LATIN SMALL LETTER DOTLESS I}": "i"})
_SPELT_OUT = str.maketrans({"ä": "ae", "ö": "oe", "ü": "ue", "ø": "oe", "å": "aa"})
_GAP = r"[\W_]*"


def _folded(text: str) -> str:
    """Drop a text's case and accents."""
    letters = unicodedata.normalize("NFKD", text.casefold().translate(_PLAIN))
    return "".join(letter for letter in letters if not unicodedata.combining(letter))


def _pieces(text: str) -> list[str]:
    return re.findall(r"\d+|[^\W\d_]+", _folded(text))


def patient_hash(identifier: str) -> str | None:
    """Hash a patient's identifier, whatever its case, gaps and leading zeros. A placeholder has no hash."""
    pieces = _pieces(re.sub(r"^(\d+)[.,]0$", r"\1", identifier.strip()))  # spreadsheets write 7 as 7.0
    if _PLACEHOLDER.fullmatch("".join(pieces)):
        return None
    return hashlib.sha256(" ".join(piece.lstrip("0") or "0" for piece in pieces).encode()).hexdigest()


@dataclass(frozen=True)
class Person:
    """A patient's names, IDs and birth date as a header has them. The main name and ID come first."""

    names: tuple[str, ...] = field(default=("",), repr=False)
    ids: tuple[str, ...] = field(default=("",), repr=False)
    birth_date: str = field(default="", repr=False)

    @property
    def sha256(self) -> str | None:
        """The hash of the ID, or else of the name and birth date. None if an anonymiser has left neither."""
        by_id = patient_hash(self.ids[0]) if self.ids[0].strip("0") else None
        return by_id or (patient_hash(self.names[0]) and patient_hash(f"{self.names[0]} {self.birth_date}"))

    def is_named_in(self, text: str, *, by_id: bool = True) -> bool:
        """Whether the text holds a part of the name, the birth date or an ID, in any usual spelling and order."""
        humps_apart = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", " ", text)
        return any(_pattern(self, by_id).search(_folded(spelling)) for spelling in (text, humps_apart))


@lru_cache(maxsize=2**14)
def _pattern(person: Person, by_id: bool) -> re.Pattern[str]:
    """Match whatever names the person in a folded text. A name with a digit is a pseudonym, and so an ID."""
    pseudonyms = [name for name in person.names if re.search(r"\d", name) and not re.search(r"\D\^[^\W\d]", name)]
    patterns = [*_birth_dates(person.birth_date)]
    for name in set(person.names) - {*pseudonyms, *person.ids} | {name for name in person.names if "^" in name}:
        patterns += _spellings_of_name(name)
    for identifier in (*person.ids, *pseudonyms) if by_id else ():
        patterns += _spellings_of_id(identifier)
    return re.compile("|".join(patterns) or "(?!)")


def _spellings_of_name(name: str) -> Iterator[str]:
    """Match a long word anywhere, and a short one where it stands alone or beside another word or its initial."""
    composed = unicodedata.normalize("NFC", name).casefold()
    spellings = (composed, composed.translate(_SPELT_OUT), re.sub(r"[^\0-\x7f]|'", "", composed))
    words = {word for spelling in spellings for word in _pieces(spelling) if word.isalpha()}
    words = {word for word in words - _TITLES if not _PLACEHOLDER.fullmatch(word)}
    joined = {
        spelling
        for word, other in itertools.permutations(words, 2)
        if len(word) > 1 or not word.isascii()
        for spelling in (word + other, word + other[0], other[0] + word)
    }
    for word in words | joined:
        if len(word) > (3 if word.isascii() else 1):
            yield word
        elif len(word) > 1:
            yield rf"(?<![^\W\d_]){word}(?![^\W\d_])"


def _spellings_of_id(identifier: str) -> Iterator[str]:
    """Match an ID with any gaps and leading zeros, and its long numbers alone. A tiny one must be the whole text."""
    if patient_hash(identifier) is None:
        return
    pieces = _pieces(identifier)
    spelt = [
        f"0*{_GAP.join(piece.lstrip('0') or '0')}" if piece.isdigit() and len(pieces) > 1 else _GAP.join(piece)
        for piece in pieces
    ]
    whole, length = _GAP.join(spelt), len("".join(pieces))
    if length < 3:
        yield rf"^{whole}$" if identifier.strip().isdigit() else rf"(?<![^\W_]){whole}(?![^\W_])"
    else:
        yield whole if length > 5 else rf"(?<!\d){whole}(?!\d)"
    yield from (number for piece in pieces if piece.isdigit() and len(number := piece.lstrip("0")) > 4)


def _birth_dates(date: str) -> Iterator[str]:
    """Match a date with its year first or last, and its month as a number or a word."""
    match = re.fullmatch(r"(\d\d)(\d\d)\D?(0[1-9]|1[0-2])\D?(\d\d)", date.strip())
    if match:
        month_name = calendar.month_abbr[int(match[3])].casefold()
        year, day = f"(?:{match[1]})?{match[2]}", f"0?{int(match[4])}(?:st|nd|rd|th)?"
        month = f"(?:0?{int(match[3])}|{month_name}[a-z]*)"
        for order in ((year, month, day), (day, month, year), (month, day, year)):
            yield rf"(?<!\d){_GAP.join(order)}(?!\d)"
        yield "".join(match.groups())
