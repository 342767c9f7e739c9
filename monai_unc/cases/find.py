"""Finding the cases in a file, a folder tree, a Decathlon ``dataset.json`` or a list."""

import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from monai_unc.cases import spreadsheet
from monai_unc.cases.patients import patient_in_row
from monai_unc.cases.series import named_case, names_dicom, series_cases
from monai_unc.cases.spreadsheet import ListLayout, read_sheet
from monai_unc.errors import UncertaintyError
from monai_unc.files import read_json
from monai_unc.records.results import LeftOut, describe_left_out
from monai_unc.runs.folder import RunFolder
from monai_unc.runs.layout import DEFAULT_MAPS, SET_ASIDE
from monai_unc.runs.naming import name_cases
from monai_unc.scans import formats
from monai_unc.scans.case import Case
from monai_unc.scans.dicom.header import is_dicom
from monai_unc.scans.read import is_mask

#: More numbered files than this are a series of scans, such as ``test_0000.png`` to ``test_0599.png``.
_MAX_CHANNEL_FILES = 8

_CHANNEL_FILE = re.compile(r"(.+)_(\d{4})")
_IMAGE_COLUMN = re.compile(r"(image|scan|file|path|filename|(?:image|file)_(?:path|file|name))(?:_?(\d+))?")

_RESULTS = "results of monai-unc"
_HIDDEN = "hidden files and folders"
_SKIPPED_FOLDERS = {
    **dict.fromkeys(["labelsTr", "labelsTs", "labelsVal"], "folders of labels"),
    "derivatives": "BIDS derivatives",
}
_RESULT_ENDINGS = ("_preview.png", *(f"_{name}{ending}" for name in DEFAULT_MAPS for ending in (".nii.gz", ".nrrd")))


def _group_channels(files: Iterable[Path]) -> list[Case]:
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
    return next(case for case in _group_channels(sorted(path.parent.iterdir())) if path in case.files)


def _from_dataset_json(path: Path) -> tuple[list[Case], list[LeftOut]]:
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
            image = entry.get("image") if isinstance(entry, dict) else entry
            names: list[Any] = image if isinstance(image, list) else [image]
            if not names or not all(isinstance(name, str) and name.strip() for name in names):
                raise UncertaintyError(f"{path}: entry {number} of `{split}` names no image.")
            entries.append((f"{path}, entry {number} of `{split}`", _listed_case(path, names)))
    return _without_repeats(entries)


def _from_spreadsheet(path: Path, series: Sequence[str] = ()) -> tuple[list[Case], list[LeftOut]]:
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
        case = _listed_case(path, images, series)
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


def _listed_case(listing: Path, names: list[str], series: Sequence[str] = ()) -> Case:
    """Make the case of one entry in a list, from its paths relative to the list's folder.

    As in nnU-Net v1, ``case.nii.gz`` may stand for its channel files.
    """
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


def search_folder(
    root: Path, series: Sequence[str] = (), *, is_inbox: bool = False
) -> tuple[list[Case], list[LeftOut]]:
    """Return the cases in a folder tree, and what was left out, such as masks and earlier results.

    ``is_inbox`` says that ``root`` is watched, so that more DICOM series may arrive in it.
    """
    left_out: dict[Path, str] = {}
    files = list(_candidate_files(root, left_out))
    images = [path for path in files if formats.ending(path)]
    accounted = {part for path in images for part in formats.with_data_file(path)}
    dicom_files = []
    for path in files:
        if path in accounted:
            continue
        if not path.name.startswith(".") and is_dicom(path):
            dicom_files.append(path)
        else:
            left_out[path] = _why_not_an_image(path)
    dicom_cases = series_cases(dicom_files, series, left_out, root if is_inbox else None)
    cases = []
    for case in _group_channels(images):
        if len(case.files) == 1 and case.files[0].is_file() and is_mask(case.files[0]):
            left_out[case.files[0]] = "masks"
        else:
            cases.append(case)
    return cases + dicom_cases, [LeftOut.of(path, reason) for path, reason in sorted(left_out.items())]


def _candidate_files(root: Path, left_out: dict[Path, str]) -> Iterator[Path]:
    """Yield the files under ``root`` that could be scans, and note what is skipped in ``left_out``.

    The results of a run are left out under the name of its folder.
    """

    def refuse(error: OSError) -> None:
        raise UncertaintyError(f"Cannot list {error.filename}: {error.strerror}.")

    seen = set()
    results: set[Path] = set()
    if RunFolder(root.parent).holds_a_run():
        results.update(RunFolder(root.parent).written_files())
    for name, folders, names in os.walk(root, onerror=refuse, followlinks=True):
        folder = Path(name)
        if folder.resolve() in seen:
            left_out[folder] = "links to folders that were searched already"
            folders.clear()
            continue
        seen.add(folder.resolve())
        if RunFolder(folder).holds_a_run():
            results.update(RunFolder(folder).written_files(), [folder / SET_ASIDE])
            left_out[folder] = _RESULTS
        skipped = {child: _HIDDEN if child.startswith(".") else _SKIPPED_FOLDERS.get(child) for child in folders}
        left_out |= {folder / child: reason for child, reason in skipped.items() if reason}
        folders[:] = sorted(child for child in folders if not skipped[child] and folder / child not in results)
        for path in sorted(folder / file_name for file_name in names):
            if path in results:
                continue
            if path.name.endswith(_RESULT_ENDINGS):
                left_out[path] = _RESULTS
            elif path.name.startswith("._"):
                left_out[path] = _HIDDEN
            else:
                yield path


def _why_not_an_image(path: Path) -> str:
    if not path.exists():
        return "links that lead nowhere"
    return _HIDDEN if path.name.startswith(".") else "files that are not in a known image format"


class Cases(list[Case]):
    """A list of cases that also knows what was ``left_out`` of it, and why."""

    def __init__(self, cases: Iterable[Case] = (), left_out: Iterable[LeftOut] = ()) -> None:
        super().__init__(cases)
        all_series = [series for case in self for series in case.series]
        strays = [LeftOut.of(path, reason) for series in all_series for path, reason in series.left_out.items()]
        self.left_out = list(dict.fromkeys([*left_out, *strays]))


def find_cases(
    source: str | os.PathLike[str], exclude: str | os.PathLike[str] | None = None, series: Sequence[str] = ()
) -> Cases:
    """Find every case in ``source``, in a fixed order and under a unique name. Finding none is an error.

    Args:
        exclude: the output folder, which may lie inside ``source`` but cannot be ``source`` itself.
        series: for each channel, a part of the description of the DICOM series to take from each study.
    """
    path = Path(os.path.abspath(source))  # noqa: PTH100 - resolving links would rename the cases
    endings = ", ".join(formats.ENDINGS)
    if not path.exists():
        raise UncertaintyError(f"{source} does not exist; give a scan, a folder, a dataset.json or a list of cases.")
    if path.is_dir():
        if exclude is not None and path.resolve() == Path(exclude).resolve():
            raise UncertaintyError(f"The output folder is the folder of scans, {path}; choose another.")
        cases, left_out = search_folder(path, series)
    elif path.suffix.lower() == ".json":
        cases, left_out = _from_dataset_json(path)
    elif path.suffix.lower() in spreadsheet.ENDINGS:
        cases, left_out = _from_spreadsheet(path, series)
    elif formats.ending(path):
        cases, left_out = [with_other_channels(path)], []
    elif is_dicom(path):
        cases, left_out = [named_case([path])], []
    else:
        raise UncertaintyError(
            f"{source} is neither a scan (DICOM, {endings}) nor a list of cases (.csv, .xlsx, .json)."
        )
    if not cases:
        if left_out:
            why = f"left out were {'; '.join(describe_left_out(left_out))}"
        else:
            why = f"the endings read are {endings}" if path.is_dir() else "the list has no entries"
        raise UncertaintyError(f"There are no scans in {source}; {why}.")
    if series and not any(case.series for case in cases):
        raise UncertaintyError(f"--series chooses among DICOM series, but {source} holds none.")
    return Cases(name_cases(cases), left_out)
