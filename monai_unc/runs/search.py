"""Finding the cases in a file, a list or a folder tree, which may also hold the results of runs."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from monai_unc.errors import UncertaintyError
from monai_unc.io import formats, spreadsheet
from monai_unc.io.case import Case
from monai_unc.io.dicom.header import is_dicom
from monai_unc.io.lists import (
    Cases,
    from_datalist,
    from_dataset_json,
    from_spreadsheet,
    group_channels,
    with_other_channels,
)
from monai_unc.io.naming import name_cases
from monai_unc.io.read import is_mask
from monai_unc.io.series import named_case, series_cases
from monai_unc.records.names import DEFAULT_MAPS, SET_ASIDE
from monai_unc.records.results import LeftOut, describe_left_out
from monai_unc.runs.folder import RunFolder

_RESULTS = "results of monai-unc"
_HIDDEN = "hidden files and folders"
_SKIPPED_FOLDERS = {
    **dict.fromkeys(["labelsTr", "labelsTs", "labelsVal"], "folders of labels"),
    "derivatives": "BIDS derivatives",
}
_RESULT_ENDINGS = ("_preview.png", *(f"_{name}{ending}" for name in DEFAULT_MAPS for ending in (".nii.gz", ".nrrd")))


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
    for case in group_channels(images):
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


def find_cases(
    source: str | os.PathLike[str] | Iterable[Any],
    exclude: str | os.PathLike[str] | None = None,
    series: Sequence[str] = (),
) -> Cases:
    """Find every case in ``source``, in a fixed order and under a unique name. Finding none is an error.

    Args:
        source: the path of a scan, a folder, a ``dataset.json`` or a spreadsheet; or a MONAI datalist. An entry of a
            datalist is a path, a list of one path for each channel, or a dictionary that has either under ``image``
            and may have a path under ``label``.
        exclude: the output folder, which may lie inside ``source`` but cannot be ``source`` itself.
        series: for each channel, a part of the description of the DICOM series to take from each study.
    """
    if isinstance(source, str | os.PathLike):
        cases, left_out = _cases_at(source, exclude, series)
    else:
        cases, left_out = from_datalist([source] if isinstance(source, Mapping) else source, series)
        source = "the datalist"
    if not cases:
        why = f"left out were {'; '.join(describe_left_out(left_out))}" if left_out else "the list has no entries"
        raise UncertaintyError(f"There are no scans in {source}; {why}.")
    if series and not any(case.series for case in cases):
        raise UncertaintyError(f"--series chooses among DICOM series, but {source} holds none.")
    return Cases(name_cases(cases), left_out)


def _cases_at(
    source: str | os.PathLike[str], exclude: str | os.PathLike[str] | None, series: Sequence[str]
) -> tuple[list[Case], list[LeftOut]]:
    """Return the cases in a file or folder, and what was left out."""
    path = Path(os.path.abspath(source))  # noqa: PTH100 - resolving links would rename the cases
    endings = ", ".join(formats.ENDINGS)
    if not path.exists():
        raise UncertaintyError(f"{source} does not exist; give a scan, a folder, a dataset.json or a list of cases.")
    if path.is_dir():
        if exclude is not None and path.resolve() == Path(exclude).resolve():
            raise UncertaintyError(f"The output folder is the folder of scans, {path}; choose another.")
        cases, left_out = search_folder(path, series)
        if not (cases or left_out):
            raise UncertaintyError(f"There are no scans in {source}; the endings read are {endings}.")
        return cases, left_out
    if path.suffix.lower() == ".json":
        return from_dataset_json(path)
    if path.suffix.lower() in spreadsheet.ENDINGS:
        return from_spreadsheet(path, series)
    if formats.ending(path):
        return [with_other_channels(path)], []
    if is_dicom(path):
        return [named_case([path])], []
    raise UncertaintyError(f"{source} is neither a scan (DICOM, {endings}) nor a list of cases (.csv, .xlsx, .json).")
