"""The patient's and study's fields that new objects take from their source, mended or emptied where they are invalid.

Anonymisers and old systems write values that the standard forbids. A library refuses to copy some of them, and a PACS
may refuse an object for the others.
"""

import re
from collections.abc import Callable
from contextlib import suppress
from datetime import date
from functools import partial
from typing import Any

#: For each kind of text in our objects, how long a value may be.
_MOST_BYTES = {"SH": 16, "LO": 64, "PN": 64, "ST": 1024, "UT": 2**32 - 2}


def short_text(text: str) -> str:
    """Fit text into a value of at most 64 bytes."""
    return _one_value(text).encode(errors="replace")[:64].decode(errors="ignore").strip()


def _one_value(text: str) -> str:
    """Blank out control characters, and the backslash that would start another value."""
    return re.sub(r"[\\\x00-\x1f\x7f-\x9f]", " ", text).strip()


def _identifier(text: str, length: int = 64) -> str:
    """Empty one that is too long, because a part of it could be someone else's."""
    return _one_value(text) if len(_one_value(text)) <= length else ""


def _name(text: str) -> str:
    """Keep up to three spellings of five components and 64 characters each."""
    spellings = _one_value(text).split("=")[:3]
    return "=".join("^".join(spelling.split("^")[:5])[:64] for spelling in spellings)


def _date(text: str) -> str:
    """Accept only dates that begin with the year, since 01.02.1970 may be in either of two months."""
    parts = re.fullmatch(r"([12]\d{3})[-./ ]?(\d\d)[-./ ]?(\d\d)", text)
    return f"{date(*map(int, parts.groups())):%Y%m%d}" if parts else ""


def _time(text: str) -> str:
    digits = re.sub(r"^(\d):", r"0\1", text).replace(":", "")
    valid = re.fullmatch(r"(([01]\d|2[0-3])([0-5]\d([0-5]\d(\.\d{1,6})?)?)?)((?<=\.\d{6})\d+)?", digits)
    return valid[1] if valid else ""


def _age(text: str) -> str:
    return text.upper().zfill(4) if re.fullmatch(r"\d{1,3}[DWMY]", text.upper()) else ""


def _positive_number(text: str) -> str:
    return f"{float(text):g}" if 0 < float(text) < float("inf") else ""


def _one_of(*words: str) -> Callable[[str], str]:
    """Make a mender that takes these words or their first letters, in any case, and gives the letter."""
    letters = {spelling: word[0] for word in words for spelling in (word, word[0])}
    return lambda text: letters.get(text.upper(), "")


#: These must be present, but may be empty.
_REQUIRED: dict[str, Callable[[str], str]] = {
    "PatientName": _name,
    "PatientID": _identifier,
    "PatientBirthDate": _date,
    "PatientSex": _one_of("MALE", "FEMALE", "OTHER"),
    "StudyID": partial(_identifier, length=16),
    "StudyDate": _date,
    "StudyTime": _time,
    "AccessionNumber": partial(_identifier, length=16),
    "ReferringPhysicianName": _name,
    "PositionReferenceIndicator": short_text,
    "Laterality": _one_of("LEFT", "RIGHT"),
}
_OPTIONAL: dict[str, Callable[[str], str]] = {
    "IssuerOfPatientID": _identifier,
    "PatientAge": _age,
    "PatientSize": _positive_number,
    "PatientWeight": _positive_number,
    "StudyDescription": short_text,
    "LossyImageCompression": lambda text: "01" if int(text) else "00",
}


def mended_fields(header: Any) -> dict[str, str]:
    """Give valid values, by keyword, for the fields that file an object under this image's patient and study."""
    fields = {keyword: _mended(header, keyword, mend) for keyword, mend in _REQUIRED.items()}
    fields |= {keyword: value for keyword, mend in _OPTIONAL.items() if (value := _mended(header, keyword, mend))}
    if _mended(header, "PatientIdentityRemoved", str.upper) == "YES":
        fields["PatientIdentityRemoved"] = "YES"
        fields["DeidentificationMethod"] = _mended(header, "DeidentificationMethod", short_text) or "As in the source"
    return fields


def fit_character_set(dataset: Any, header: Any) -> None:
    """Change an object from UTF-8 to its source's character set, if only that keeps its fields within their lengths.

    The standard counts characters, but dciodvfy counts bytes, and a Cyrillic or Greek letter takes two in UTF-8.
    """
    from pydicom.charset import python_encoding

    texts = [(element.VR, str(element.value)) for element in dataset.iterall() if element.VR in _MOST_BYTES]
    if all(len(text.encode()) <= _MOST_BYTES[kind] for kind, text in texts):
        return
    stated = str(header.get("SpecificCharacterSet"))
    with suppress(KeyError, UnicodeEncodeError):
        "".join(text for _, text in texts).encode(python_encoding[stated])
        dataset.SpecificCharacterSet = stated


def stated_number(header: Any, keyword: str) -> str:
    """Give a field's digits, or nothing if it holds no whole number."""
    return _mended(header, keyword, lambda text: str(int(text)))


def _mended(header: Any, keyword: str, mend: Callable[[str], str]) -> str:
    try:
        element = header[keyword]
        if element.is_empty or element.VR == "SQ" or isinstance(element.value, bytes):
            return ""
        return mend(" ".join(map(str, element.value if element.VM > 1 else [element.value])).strip())
    except Exception:  # the field is absent, pydicom cannot convert it, or it is no date or number
        return ""
