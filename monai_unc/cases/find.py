"""Finding the cases in a file, a folder tree, a Decathlon ``dataset.json`` or a list."""

import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from monai_unc.cases import spreadsheet
from monai_unc.cases.series import named_case, names_dicom, series_cases
from monai_unc.cases.spreadsheet import ListLayout, read_sheet
from monai_unc.errors import UncertaintyError
from monai_unc.files import read_json
from monai_unc.records.results import LeftOut, describe_left_out
from monai_unc.runs.folder import RunFolder
from monai_unc.runs.layout import DEFAULT_MAPS, SET_ASIDE, name_cases
from monai_unc.scans import formats
from monai_unc.scans.case import Case
from monai_unc.scans.dicom.header import is_dicom
from monai_unc.scans.read import is_mask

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


_RESULTS, _HIDDEN = "results of monai-unc", "hidden files and folders"
_SKIPPED_FOLDERS = {
    **dict.fromkeys(["labelsTr", "labelsTs", "labelsVal"], "folders of labels"),
    "derivatives": "BIDS derivatives",
}
_RESULT_ENDINGS = ("_preview.png", *(f"_{name}{ending}" for name in DEFAULT_MAPS for ending in (".nii.gz", ".nrrd")))


def search_folder(
    root: Path, series: Sequence[str] = (), *, is_inbox: bool = False
) -> tuple[list[Case], list[LeftOut]]:
    left_out: dict[Path, str] = {}
    files = list(_files(root, left_out))
    images = [path for path in files if formats.ending(path)]
    accounted = {part for path in images for part in formats.with_data_file(path)}
    others = {path: not path.name.startswith(".") and is_dicom(path) for path in files if path not in accounted}
    left_out |= {path: _why_not_an_image(path) for path, dicom in others.items() if not dicom}
    dicom_cases = series_cases(filter(others.get, others), series, left_out, root if is_inbox else None)
    cases = []
    for case in group_channels(images):
        if len(case.files) == 1 and case.files[0].is_file() and is_mask(case.files[0]):
            left_out[case.files[0]] = "masks"
        else:
            cases.append(case)
    return cases + dicom_cases, [LeftOut.of(path, reason) for path, reason in sorted(left_out.items())]


def _files(root: Path, left_out: dict[Path, str]) -> Iterator[Path]:
    """The files that could be scans. The results of a run are left out under the name of its folder."""

    def refuse(error: OSError) -> None:
        raise UncertaintyError(f"Cannot list {error.filename}: {error.strerror}.")

    seen, results = set(), set[Path]()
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
        skipped = {each: _HIDDEN if each.startswith(".") else _SKIPPED_FOLDERS.get(each) for each in folders}
        left_out |= {folder / each: reason for each, reason in skipped.items() if reason}
        folders[:] = sorted(each for each in folders if not skipped[each] and folder / each not in results)
        for path in sorted(folder / each for each in names):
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
        strays = [LeftOut.of(*stray) for case in self for series in case.series for stray in series.left_out.items()]
        self.left_out = list(dict.fromkeys([*left_out, *strays]))


def find_cases(
    source: str | os.PathLike[str], exclude: str | os.PathLike[str] | None = None, series: Sequence[str] = ()
) -> Cases:
    """Every case in ``source``, in a fixed order and under a name of its own. No cases is an error.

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
        found, left_out = search_folder(path, series)
    elif path.suffix.lower() == ".json":
        found, left_out = from_dataset_json(path)
    elif path.suffix.lower() in spreadsheet.ENDINGS:
        found, left_out = from_spreadsheet(path, series)
    elif formats.ending(path):
        found, left_out = [with_other_channels(path)], []
    elif is_dicom(path):
        found, left_out = [named_case([path])], []
    else:
        raise UncertaintyError(
            f"{source} is neither a scan (DICOM, {endings}) nor a list of cases (.csv, .xlsx, .json)."
        )
    if not found:
        why = (
            f"left out were {'; '.join(describe_left_out(left_out))}" if left_out else f"the endings read are {endings}"
        )
        raise UncertaintyError(f"There are no scans in {source}; {why}.")
    if series and not any(each.series for each in found):
        raise UncertaintyError(f"--series chooses among DICOM series, but {source} holds none.")
    return Cases(name_cases(found), left_out)
