"""Finding the cases in a file, a folder tree, a Decathlon ``dataset.json`` or a list."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from monai_unc.cases import spreadsheet
from monai_unc.cases.channels import with_other_channels
from monai_unc.cases.lists import from_dataset_json, from_spreadsheet
from monai_unc.cases.search import search_folder
from monai_unc.cases.series import named_case
from monai_unc.errors import UncertaintyError
from monai_unc.runs.names import Case, name_cases
from monai_unc.runs.records import LeftOut, describe_left_out
from monai_unc.scans import formats
from monai_unc.scans.dicom.header import is_dicom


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
