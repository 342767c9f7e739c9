"""The cases that a Decathlon ``dataset.json`` or a spreadsheet lists."""

import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from monai_unc.cases.channels import with_other_channels
from monai_unc.cases.series import named_case, names_dicom
from monai_unc.cases.spreadsheet import Layout, read_sheet
from monai_unc.errors import UncertaintyError
from monai_unc.files.text import read_json
from monai_unc.runs.names import Case
from monai_unc.runs.records import LeftOut
from monai_unc.scans import formats

_IMAGE_COLUMN = re.compile(r"(image|scan|file|path|filename|(?:image|file)_(?:path|file|name))(?:_?(\d+))?")


def from_dataset_json(path: Path) -> tuple[list[Case], list[LeftOut]]:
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
            image = entry.get("image") if isinstance(entry, dict) else entry
            listed: list[Any] = image if isinstance(image, list) else [image]
            if not listed or not all(isinstance(each, str) and each.strip() for each in listed):
                raise UncertaintyError(f"{path}: entry {number} of `{split}` names no image.")
            entries.append((f"{path}, entry {number} of `{split}`", _listed_case(path, listed)))
    return _without_repeats(entries)


def from_spreadsheet(path: Path, series: Sequence[str] = ()) -> tuple[list[Case], list[LeftOut]]:
    sheet = read_sheet(path, Layout("an `image` column", lambda names: bool(_image_columns(names)), _names_an_image))
    entries = []
    for line, row in sheet.rows:
        kinds = _image_columns(row)
        if len(kinds) > 1 and "image" not in kinds:
            raise UncertaintyError(f"{path} has the columns {' and '.join(kinds)}; name the one to read `image`.")
        channels = kinds.get("image") or next(iter(kinds.values()))
        images = [row[column] for column in channels]
        if not all(images):
            raise UncertaintyError(f"{path}, line {line}: the row names no image.")
        case = _listed_case(path, images, series)
        if name := row.get("case"):  # a column such as `id` or `name` may well be the patient's
            case = replace(case, name=name, named_by_user=True)
        others = {sheet.headings[column]: cell for column, cell in row.items() if column not in (*channels, "case")}
        entries.append((f"{path}, line {line}", replace(case, columns=others)))
    cases, repeats = _without_repeats(entries)
    return cases, sheet.comments + repeats


def _image_columns(names: Collection[str]) -> dict[str, list[str]]:
    """Each word that heads a column of images, such as ``image``, with its numbered columns in order."""
    matches = [match for name in names if (match := _IMAGE_COLUMN.fullmatch(name))]
    kinds = defaultdict(list)
    for match in sorted(matches, key=lambda match: int(match[2] or -1)):
        kinds[match[1]].append(match[0])
    return kinds


def _names_an_image(row: Mapping[str, str]) -> bool:
    return any(formats.ending(Path(cell)) for name, cell in row.items() if _IMAGE_COLUMN.fullmatch(name))


def _without_repeats(entries: Iterable[tuple[str, Case]]) -> tuple[list[Case], list[LeftOut]]:
    cases: dict[Case, None] = {}
    repeats = []
    for place, case in entries:
        if case in cases:
            repeats.append(LeftOut.of(place, "repeats of an earlier entry"))
        cases.setdefault(case)
    return list(cases), repeats


def _listed_case(listing: Path, names: list[str], series: Sequence[str] = ()) -> Case:
    """Paths are relative to the list's folder. As in nnU-Net v1, ``case.nii.gz`` may stand for its channel files."""
    files = tuple(Path(os.path.normpath(listing.parent / name.strip().replace("\\", "/"))) for name in names)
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
