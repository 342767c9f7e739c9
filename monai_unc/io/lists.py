"""Making cases of channel files, and of the entries of a MONAI datalist, a ``dataset.json`` or a spreadsheet."""

import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeGuard

from monai_unc.errors import UncertaintyError
from monai_unc.files import read_json
from monai_unc.io import formats
from monai_unc.io.case import Case
from monai_unc.io.patients import patient_in_row
from monai_unc.io.series import named_case, names_dicom
from monai_unc.io.spreadsheet import ListLayout, read_sheet
from monai_unc.records.results import LeftOut

#: More numbered files than this are a series of scans, such as ``test_0000.png`` to ``test_0599.png``.
_MAX_CHANNEL_FILES = 8

_CHANNEL_FILE = re.compile(r"(.+)_(\d{4})")
_IMAGE_COLUMN = re.compile(r"(image|scan|file|path|filename|(?:image|file)_(?:path|file|name))(?:_?(\d+))?")


def group_channels(files: Iterable[Path]) -> list[Case]:
    """Make a case of each file, or of each set of channel files numbered ``_0000``, ``_0001`` and so on.

    The cases' names are those that the files suggest, and may still clash.
    """
    groups: dict[tuple[Any, ...], dict[int, Path]] = defaultdict(dict)
    for path in files:
        if match := _CHANNEL_FILE.fullmatch(formats.stem(path)):
            groups[path.parent, path.name[match.end() :], match[1]][int(match[2])] = path
        else:
            groups[(path,)][-1] = path
    cases = []
    for key, numbered in groups.items():
        if sorted(numbered) == list(range(len(numbered))) and len(numbered) <= _MAX_CHANNEL_FILES:
            cases.append(Case(key[-1], tuple(numbered[number] for number in sorted(numbered))))
        else:
            cases += [Case(formats.stem(path), (path,)) for path in numbered.values()]
    return cases


def with_other_channels(path: Path) -> Case:
    """Make the case of one file. A file named ``*_0000`` brings the other channels beside it."""
    if not formats.stem(path).endswith("_0000"):
        return Case(formats.stem(path), (path,))
    return next(case for case in group_channels(sorted(path.parent.iterdir())) if path in case.files)


def from_dataset_json(path: Path) -> tuple[list[Case], list[LeftOut]]:
    """Return the cases in all splits of a Decathlon ``dataset.json``, and the repeats that were left out."""
    content = read_json(path)
    splits = [
        key for key in ("training", "validation", "test", "testing") if isinstance(content, dict) and key in content
    ]
    if not splits:
        raise UncertaintyError(f"{path} has no `training` or `test` list of scans; give their folder instead.")
    entries = []
    for split in splits:
        if not isinstance(content[split], list):
            raise UncertaintyError(f"{path}: `{split}` is not a list of scans.")
        for number, entry in enumerate(content[split], 1):
            case = _listed_case(path.parent, _image_paths(entry, f"{path}: entry {number} of `{split}`"))
            entries.append((f"{path}, entry {number} of `{split}`", case))
    return _without_repeats(entries)


def from_datalist(datalist: Iterable[Any], series: Sequence[str] = ()) -> tuple[list[Case], list[LeftOut]]:
    """Return the cases in a MONAI datalist, and the repeats that were left out. Paths start in the working folder."""
    entries = []
    for number, entry in enumerate(datalist, 1):
        place = f"Entry {number} of the datalist"
        case = entry if isinstance(entry, Case) else _listed_case(Path.cwd(), _image_paths(entry, place), series)
        if isinstance(entry, Mapping) and _is_path(label := entry.get("label")):
            case = replace(case, label=Path.cwd() / label)
        entries.append((place, case))
    return _without_repeats(entries)


def _is_path(value: Any) -> TypeGuard[str | os.PathLike[str]]:
    return isinstance(value, str | os.PathLike) and bool(os.fspath(value).strip())


def _image_paths(entry: Any, place: str) -> list[str]:
    """Read a datalist's entry: a path, a list of one path for each channel, or either under ``image``."""
    image = entry.get("image") if isinstance(entry, Mapping) else entry
    paths: Sequence[Any] = image if isinstance(image, list | tuple) else [image]
    if not paths or not all(map(_is_path, paths)):
        raise UncertaintyError(f"{place} names no image.")
    return [os.fspath(path) for path in paths]


def from_spreadsheet(path: Path, series: Sequence[str] = ()) -> tuple[list[Case], list[LeftOut]]:
    """Return the cases in a CSV file or workbook, and the comments and repeats that were left out."""
    sheet = read_sheet(
        path, ListLayout("an `image` column", lambda names: bool(_image_columns(names)), _names_an_image)
    )
    entries = []
    for line, row in sheet.rows:
        kinds = _image_columns(row)
        if len(kinds) > 1 and "image" not in kinds:
            raise UncertaintyError(f"{path} has the columns {' and '.join(kinds)}; name the one to read `image`.")
        channels = kinds.get("image") or next(iter(kinds.values()))
        images = [row[column] for column in channels]
        if not all(images):
            raise UncertaintyError(f"{path}, line {line}: the row names no image.")
        case = _listed_case(path.parent, images, series)
        if name := row.get("case"):  # a column such as `id` or `name` may well be the patient's
            case = replace(case, name=name, named_by_user=True)
        others = {sheet.headings[column]: cell for column, cell in row.items() if column not in (*channels, "case")}
        patient = patient_in_row(others) or case.patient
        entries.append((f"{path}, line {line}", replace(case, columns=others, patient=patient)))
    cases, repeats = _without_repeats(entries)
    return cases, sheet.comments + repeats


def _image_columns(names: Collection[str]) -> dict[str, list[str]]:
    """Map each word that heads a column of images, such as ``image``, to its numbered columns in order."""
    matches = [match for name in names if (match := _IMAGE_COLUMN.fullmatch(name))]
    kinds = defaultdict(list)
    for match in sorted(matches, key=lambda match: int(match[2] or -1)):
        kinds[match[1]].append(match[0])
    return kinds


def _names_an_image(row: Mapping[str, str]) -> bool:
    return any(formats.ending(Path(cell)) for name, cell in row.items() if _IMAGE_COLUMN.fullmatch(name))


def _without_repeats(entries: Iterable[tuple[str, Case]]) -> tuple[list[Case], list[LeftOut]]:
    """Keep the first of equal cases, and report the others by their place in the list."""
    cases: dict[Case, None] = {}
    repeats = []
    for place, case in entries:
        if case in cases:
            repeats.append(LeftOut.of(place, "repeats of an earlier entry"))
        cases.setdefault(case)
    return list(cases), repeats


def _listed_case(folder: Path, names: list[str], series: Sequence[str] = ()) -> Case:
    """Make the case of one entry in a list, from its paths relative to ``folder``.

    As in nnU-Net v1, ``case.nii.gz`` may stand for its channel files.
    """
    files = tuple(Path(os.path.normpath(folder / name.strip().replace("\\", "/"))) for name in names)
    name = formats.stem(files[0])
    if not formats.ending(files[0]) and names_dicom(files[0]):
        try:
            return named_case(files, series)
        except UncertaintyError as error:
            return Case(name, files, problem=str(error))
    if len(files) > 1:
        return Case(name.removesuffix("_0000"), files)
    first_channel = files[0].parent / f"{name}_0000{files[0].name[len(name) :]}"
    if not os.path.exists(files[0]) and os.path.exists(first_channel):  # noqa: PTH110 - never raises
        return with_other_channels(first_channel)
    return Case(name, files)


class Cases(list[Case]):
    """A list of cases that also knows what was ``left_out`` of it, and why."""

    def __init__(self, cases: Iterable[Case] = (), left_out: Iterable[LeftOut] = ()) -> None:
        super().__init__(cases)
        all_series = [series for case in self for series in case.series]
        strays = [LeftOut.of(path, reason) for series in all_series for path, reason in series.left_out.items()]
        self.left_out = list(dict.fromkeys([*left_out, *strays]))
