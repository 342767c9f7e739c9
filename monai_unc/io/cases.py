"""Finding the cases in a file, a folder tree, a Decathlon ``dataset.json`` or a CSV."""

import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

from monai_unc.errors import UncertaintyError
from monai_unc.io import formats
from monai_unc.io.names import Case, Found, name_cases
from monai_unc.io.records import RUN_FILE, is_run_folder
from monai_unc.io.spreadsheet import read_rows
from monai_unc.io.text import read_json

#: More numbered files than this are a series of scans, such as ``test_0000.png`` to ``test_0599.png``.
MAX_CHANNEL_FILES = 8

_CHANNEL_FILE = re.compile(r"(.+)_(\d{4})")
_LABEL_FOLDERS = {"labelsTr", "labelsTs"}
_IMAGE_COLUMN = re.compile(r"(?:image|scan|file|path|filename|(?:image|file)_(?:path|file|name))(?:_?(\d+))?")
_CASE_COLUMNS = ("case", "case_id", "case_name", "id", "name")


def find_cases(source: str | os.PathLike[str], exclude: str | os.PathLike[str] | None = None) -> list[Case]:
    """Every case in ``source``, in a fixed order and under a name of its own. No cases is an error.

    Args:
        exclude: an output folder, which is not searched. Nor is the folder of any other run.
    """
    path = Path(os.path.abspath(source))  # noqa: PTH100 - resolving links would rename the cases
    if not path.exists():
        raise UncertaintyError(f"{source} does not exist; give a scan, a folder, a dataset.json or a CSV of cases.")
    if path.is_dir():
        found = _group_channels(_walk(path, None if exclude is None else Path(exclude).resolve()))
    elif path.suffix.lower() == ".json":
        found = _from_dataset_json(path)
    elif path.suffix.lower() in (".csv", ".tsv"):
        found = _from_csv(path)
    else:
        found = _with_other_channels(path)
    if not found:
        raise UncertaintyError(f"There are no scans in {source}; the endings read are {', '.join(formats.ENDINGS)}.")
    return name_cases(found)


def _walk(root: Path, exclude: Path | None) -> list[Path]:
    def refuse(error: OSError) -> None:
        raise UncertaintyError(f"Cannot list {error.filename}: {error.strerror}.")

    if root.resolve() == exclude:
        raise UncertaintyError(f"The output folder is the folder of scans, {root}; choose another.")
    files: list[Path] = []
    seen = {exclude}
    for name, folders, names in os.walk(root, onerror=refuse, followlinks=True):
        folder = Path(name)
        if folder.resolve() in seen or (RUN_FILE in names and is_run_folder(folder)):
            folders.clear()
            continue
        seen.add(folder.resolve())
        folders[:] = sorted(each for each in folders if not each.startswith(".") and each not in _LABEL_FOLDERS)
        files += [folder / each for each in sorted(names) if not each.startswith("._")]
    return [path for path in files if formats.ending(path)]


def _group_channels(files: Iterable[Path]) -> list[Found]:
    """nnU-Net's ``case_0000``, ``case_0001``, ... are the channels of one case."""
    series: dict[tuple[Any, ...], dict[int, Path]] = defaultdict(dict)
    for path in files:
        if match := _CHANNEL_FILE.fullmatch(formats.stem(path)):
            series[path.parent, path.name[match.end() :], match[1]][int(match[2])] = path
        else:
            series[(path,)][-1] = path
    found = []
    for key, numbered in series.items():
        if sorted(numbered) == list(range(len(numbered))) and len(numbered) <= MAX_CHANNEL_FILES:
            found.append(Found(key[-1], tuple(numbered[number] for number in sorted(numbered))))
        else:
            found += [Found(formats.stem(path), (path,)) for path in numbered.values()]
    return found


def _with_other_channels(path: Path) -> list[Found]:
    if not formats.stem(path).endswith("_0000"):
        return [Found(formats.stem(path), (path,))]
    return [found for found in _group_channels(sorted(path.parent.iterdir())) if path in found.files]


def _from_dataset_json(path: Path) -> list[Found]:
    content = read_json(path)
    splits = [
        key for key in ("training", "validation", "test", "testing") if isinstance(content, dict) and key in content
    ]
    if not splits:
        raise UncertaintyError(f"{path} has no `training` or `test` list of scans; give their folder instead.")
    found = []
    for split in splits:
        if not isinstance(content[split], list):
            raise UncertaintyError(f"{path}: `{split}` is not a list of scans.")
        for number, entry in enumerate(content[split], 1):
            image = entry.get("image") if isinstance(entry, dict) else entry
            listed: list[Any] = image if isinstance(image, list) else [image]
            if not listed or not all(isinstance(each, str) and each.strip() for each in listed):
                raise UncertaintyError(f"{path}: entry {number} of `{split}` names no image.")
            found.append(_listed_case(path, listed))
    return list(dict.fromkeys(found))


def _image_columns(names: Collection[str]) -> list[str]:
    matches = [match for name in names if (match := _IMAGE_COLUMN.fullmatch(name))]
    return [match[0] for match in sorted(matches, key=lambda match: int(match[1] or -1))]


def _from_csv(path: Path) -> list[Found]:
    found = []
    for line, row in read_rows(path, lambda names: bool(_image_columns(names)), "an `image` column"):
        columns = ["image"] if "image" in row and "image_1" not in row else _image_columns(row)
        if len({column.rstrip("_0123456789") for column in columns}) > 1:
            raise UncertaintyError(f"{path} has the columns {' and '.join(columns)}; name the one to read `image`.")
        if not all(row[column] for column in columns):
            raise UncertaintyError(f"{path}, line {line}: the row names no image.")
        case = _listed_case(path, [row[column] for column in columns])
        name = next((row[column] for column in _CASE_COLUMNS if column in row), "")
        found.append(Found(name or case.name, case.files))
    return list(dict.fromkeys(found))


def _listed_case(listing: Path, names: list[str]) -> Found:
    """Paths are relative to the list's folder. As in nnU-Net v1, ``case.nii.gz`` may stand for its channel files."""
    files = tuple(Path(os.path.normpath(listing.parent / name.strip().replace("\\", "/"))) for name in names)
    name = formats.stem(files[0])
    if len(files) > 1:
        return Found(name.removesuffix("_0000"), files)
    first_channel = files[0].parent / f"{name}_0000{files[0].name[len(name) :]}"
    if not os.path.exists(files[0]) and os.path.exists(first_channel):  # noqa: PTH110 - never raises
        return _with_other_channels(first_channel)[0]
    return Found(name, files)
