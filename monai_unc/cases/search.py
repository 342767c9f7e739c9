"""Searching a folder tree for scans. Whatever else it holds is listed with the reason why it is none."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from monai_unc.cases.channels import group_channels
from monai_unc.cases.series import series_cases
from monai_unc.errors import UncertaintyError
from monai_unc.runs.folder import RunFolder
from monai_unc.runs.layout import DEFAULT_MAPS, SET_ASIDE
from monai_unc.runs.names import Case
from monai_unc.runs.records import LeftOut
from monai_unc.scans import formats
from monai_unc.scans.dicom.header import is_dicom
from monai_unc.scans.masks import is_mask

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
