"""A case: the files or DICOM series of one scan under a name, and how they are read."""

from collections import Counter
from dataclasses import dataclass, field, replace
from pathlib import Path

from monai_unc.files import hash_files
from monai_unc.scans.dicom.header import read_header
from monai_unc.scans.dicom.read import open_stack, read_series
from monai_unc.scans.formats import with_data_file
from monai_unc.scans.read import UnreadableScan, read_geometry, read_scan
from monai_unc.scans.scan import Geometry, InputRequirements, Scan


@dataclass(frozen=True)
class Series:
    """The files of one DICOM series, in an order that does not depend on their names.

    Attributes:
        files: those that make its volume.
        left_out: its other files, each with what it is, as in `LeftOut`.
    """

    files: tuple[Path, ...]
    description: str = field(default="", compare=False)
    left_out: dict[Path, str] = field(default_factory=dict, compare=False, repr=False)


@dataclass(frozen=True)
class Case:
    """
    Attributes:
        name: the files' own, unless a list gave it.
        files: one file, or one for each channel.
        series: for DICOM, each channel's. ``files`` then has the first file of each.
        identity: for DICOM, a hash that stays the same while more files of the series or study arrive.
        problem: why the case cannot be run, if listing it showed that.
        study: for a message, the series among which it was chosen.
        columns: what else its row in a spreadsheet says of the case, by the column's heading. None without such a row.
    """

    name: str
    files: tuple[Path, ...]
    named_by_user: bool = field(default=False, compare=False)
    columns: dict[str, str] | None = field(default=None, compare=False, repr=False)
    series: tuple[Series, ...] = field(default=(), repr=False)
    identity: str | None = field(default=None, repr=False)
    problem: str = field(default="", repr=False)
    study: str = field(default="", compare=False, repr=False)

    @property
    def all_files(self) -> tuple[Path, ...]:
        return tuple(path for each in self.series for path in each.files) or self.files


def hash_input(case: Case) -> str | None:
    if case.series:
        return hash_files(case.all_files)
    return hash_files(path for listed in case.files for path in with_data_file(listed))


def read_case(case: Case, needs: InputRequirements) -> Scan:
    _check(case)
    if not case.series:
        return read_scan(case.files, needs)
    if needs.channels not in (None, len(case.series)):
        raise UnreadableScan(
            f"{case.files[0]}: the model takes {needs.channels} channel(s), not {len(case.series)}; "
            f"pass --series once for each.{case.study and f' The study has {case.study}.'}"
        )
    left_out = [[read_header(path) for path in series.left_out] for series in case.series]
    try:
        scan = read_series([series.files for series in case.series], needs, left_out)
    except UnreadableScan as error:
        raise UnreadableScan(" ".join([str(error), *_left_out_notes(case)])) from None
    scan.notes += _left_out_notes(case)
    return scan


def _left_out_notes(case: Case) -> list[str]:
    """A sentence that counts the files of the case's series that are no part of its volume, if there are any."""
    counts = Counter(reason for series in case.series for reason in series.left_out.values())
    listed = "; ".join(f"{reason} ({count})" for reason, count in counts.items())
    return [f"Left out of the series: {listed}."] if counts else []


def read_first_channel(case: Case) -> Scan:
    return read_case(replace(case, files=case.files[:1], series=case.series[:1]), InputRequirements())


def case_geometry(case: Case) -> Geometry:
    """From headers alone."""
    _check(case)
    return open_stack(case.series[0].files).geometry if case.series else read_geometry(case.files[0])


def _check(case: Case) -> None:
    if case.problem:
        raise UnreadableScan(case.problem)
