"""A folder in which scans keep arriving."""

import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from time import monotonic

from monai_unc.cases.search import search_folder
from monai_unc.errors import UncertaintyError
from monai_unc.runs.names import Case, name_cases
from monai_unc.runs.records import LeftOut
from monai_unc.scans import formats


class Inbox:
    """Neither a file nor a DICOM series says that it is complete. It is taken to be once it has stopped changing.

    Args:
        settle: for how many seconds that is.

    Attributes:
        cases: each with the time of its last change, by `monotonic`.
    """

    def __init__(self, root: Path, output: Path, series: Sequence[str], settle: float) -> None:
        if not root.is_dir() or root.resolve() == output.resolve():
            raise UncertaintyError(
                f"--watch needs a folder of scans that is not the output folder, and {root} is none."
            )
        self.root, self.settle = Path(os.path.abspath(root)), settle  # noqa: PTH100 - as `find_cases` does
        self.cases: dict[Case, float] = {}
        self.left_out: list[LeftOut] = []
        self._output, self._series = output.resolve(), series
        self._stamps: dict[str, tuple[int, int]] = {}
        self._changed: dict[str, float] = {}

    def look(self) -> bool:
        """Whether anything has changed since the last look. Only then are the cases found anew."""
        stamps, now = self._stamps_now(), monotonic()
        if stamps == self._stamps:
            return False
        changed = {
            path: self._changed[path] if self._stamps.get(path) == stamp else now for path, stamp in stamps.items()
        }
        try:
            found, left_out = search_folder(self.root, self._series, is_inbox=True)
        except UncertaintyError:
            if self._stamps_now() == stamps:
                raise
            return False  # a folder went away under our hands
        self._stamps, self._changed = stamps, changed
        self.left_out = [each for each in left_out if not Path(each.source).resolve().is_relative_to(self._output)]
        self.cases = {
            case: max(changed.get(str(path), now) for path in self._files_of(case)) for case in name_cases(found)
        }
        return True

    @staticmethod
    def _files_of(case: Case) -> Sequence[Path]:
        return case.all_files if case.series else [part for path in case.files for part in formats.with_data_file(path)]

    def _stamps_now(self) -> dict[str, tuple[int, int]]:
        """Size and time of change, which a copy cannot set back as it can the time of modification."""
        stamps, seen = {}, {self._output}
        for folder, folders, names in os.walk(self.root, followlinks=True):
            if (real := Path(folder).resolve()) in seen:
                folders.clear()
                continue
            seen.add(real)
            for path in (f"{folder}{os.sep}{name}" for name in names):
                with suppress(OSError):
                    status = os.stat(path)  # noqa: PTH116 - a Path for each file would take most of the time
                    stamps[path] = status.st_size, max(status.st_ctime_ns, status.st_mtime_ns)
        return stamps
