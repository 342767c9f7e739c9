"""Removing the names of folders from the sentences of the tables and the page, which are meant to be shared."""

import os
import re
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path, PurePath

from monai_unc.files import printable
from monai_unc.io import formats
from monai_unc.io.naming import people_in
from monai_unc.records.results import CaseRecord, RunRecord
from monai_unc.runs.layout import RunLayout

#: Where a path begins at a root, a home or a drive.
_ROOT = r"""(?<![\w.)\]])~?/(?=\S)|\b[A-Za-z]:[\\/]"""
#: A folder within a path. Its name may hold spaces.
_FOLDER = r"""[^\s\\/]+(?:(?<![:;.'")]) [^\s\\/]+)*[\\/]"""
_FOLDERS = re.compile(rf"(?:{_ROOT}|\\\\)(?:{_FOLDER})+(?=\S)")
_FILE = r"[^\s\\/]+\.[A-Za-z]"
_FOLDERS_OF_A_RELATIVE_FILE = re.compile(rf"""(?:[^\s\\/'"(]+[\\/])+(?={_FILE})""")
_IMAGE_NAME = re.compile(rf"(?<=[\\/])[^\\/]+?(?:{'|'.join(map(re.escape, formats.ENDINGS))})(?![\w\\/]|\.\w)")


def without_folders(text: str, files: Iterable[str | Path] = ()) -> str:
    """Replace each path by its file's name, and a folder's path by the words "its folder".

    The folders of ``files`` and those that exist on this machine are found whatever their names hold.
    """
    if not re.search(r"[\\/]", text):
        return text
    folders = {folder for file in files for folder in PurePath(file).parents if folder.name}
    folders |= set(_existing_folders(text))
    tails = {PurePath(*folder.parts[start:]) for folder in folders for start in range(len(folder.parts))}
    for folder in sorted(tails, key=lambda folder: (not folder.is_absolute(), -len(str(folder)), folder)):
        start = rf"(?<![\w/\\])(?:\.\.?[\\/])*{re.escape(str(folder))}"
        if folder.is_absolute():
            text = re.sub(rf"{start}[\\/](?:{_FOLDER})*(?=\S)", "", text)
            text = re.sub(rf"{start}[\\/]?(?![\w-]|\.\w)", "its folder", text)
        else:  # only a file's ending tells this from words such as left/right
            text = re.sub(rf"{start}[\\/](?:{_FOLDER})*(?={_FILE})", "", text)
    return _FOLDERS_OF_A_RELATIVE_FILE.sub("", _FOLDERS.sub("", text))


def _existing_folders(text: str) -> Iterator[PurePath]:
    """Yield the folders of this machine whose absolute paths occur in the text.

    Nothing in a sentence shows where a path ends, or whether its last part is a folder. The disk does.
    """
    for root in re.finditer(_ROOT, text):
        rest = text[root.start() :]
        for end in re.finditer(r"\W|$", rest):
            path = rest[: end.start()]
            if PurePath(path).name and os.path.isdir(path):  # noqa: PTH112 - never raises
                yield PurePath(path)


def known_files(folder: RunLayout, run: RunRecord, record: CaseRecord) -> list[Path]:
    """List files in each folder that a sentence about this case may name: the scan's, the output's and the model's."""
    files = [Path(file) for series in record.series_files for file in series]
    given = [*([] if files else record.files), record.given_mask or ""]
    if source := run.model_source:
        given += [path for path in (source.model, *source.settings.values()) if isinstance(path, str)]
    for path in filter(Path.is_absolute, map(Path, given)):
        is_file = formats.ending(path) or os.path.isfile(path)  # noqa: PTH113 - never raises
        files.append(path if is_file else path / "any")
    record_file = Path(printable(folder.record_file(record.case)))
    return [*files, record_file, record_file.absolute()]


def for_sharing(folder: RunLayout, run: RunRecord, record: CaseRecord) -> CaseRecord:
    """Return the record with no folder's name in its reasons and notes, and no file's name that names the patient."""
    if not record.reasons and not record.notes:
        return record
    files = known_files(folder, run, record)

    def shared(text: str) -> str:
        private = _private_file_names(text, record)
        text = without_folders(text, files)
        for name in sorted(private, key=len, reverse=True):
            text = text.replace(name, "its file")
        return text

    return record.model_copy(update={name: list(map(shared, getattr(record, name))) for name in ("reasons", "notes")})


def _private_file_names(text: str, record: CaseRecord) -> set[str]:
    """Find the names of files in a sentence that name the patient of a DICOM case, while its headers are there."""
    if not re.search(r"[\\/]", text):
        return set()
    scans = {PurePath(file).name for file in chain(record.files, *record.series_files)}
    names = {
        *_IMAGE_NAME.findall(text),
        *re.findall(r"(?<=[\\/])[^\\/]+?(?=: )", text),
        *(n for n in scans if n in text),
    }
    people = people_in(map(Path, record.files))
    return {name for name in names if any(person.is_named_in(name) for person in people)}
