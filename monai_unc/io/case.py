"""A case: the files or DICOM series of one scan under a name, and how they are read."""

from collections import Counter
from dataclasses import dataclass, field, replace
from pathlib import Path

from monai_unc.files import hash_files
from monai_unc.io.dicom.header import read_header
from monai_unc.io.dicom.read import open_stack, read_series
from monai_unc.io.formats import with_data_file
from monai_unc.io.read import UnreadableScan, read_geometry, read_scan
from monai_unc.io.scan import Geometry, InputRequirements, Scan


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
    """One scan of a batch, under the name that its results get.

    Attributes:
        name: taken from its files, unless a list gave it.
        files: one file, or one for each channel.
        series: for DICOM, the series of each channel. ``files`` then has the first file of each.
        identity: for DICOM, a hash that stays the same while more files of the series or study arrive.
        problem: why the case cannot be run, if listing it showed that.
        study: for DICOM, a listing of the study's series, for use in messages.
        columns: what else its row in a spreadsheet says of the case, by the column's heading. None without such a row.
        patient: a hash of whose scan it is, where its DICOM headers or its row in a spreadsheet say that.
        label: its reference labels, where a MONAI datalist names them.
    """

    name: str
    files: tuple[Path, ...]
    named_by_user: bool = field(default=False, compare=False)
    columns: dict[str, str] | None = field(default=None, compare=False, repr=False)
    series: tuple[Series, ...] = field(default=(), repr=False)
    identity: str | None = field(default=None, repr=False)
    problem: str = field(default="", repr=False)
    study: str = field(default="", compare=False, repr=False)
    patient: str | None = field(default=None, compare=False, repr=False)
    label: Path | None = field(default=None, compare=False, repr=False)

    @property
    def all_files(self) -> tuple[Path, ...]:
        """Every file of the case's DICOM series, or ``files`` for any other format."""
        return tuple(path for series in self.series for path in series.files) or self.files


def hash_input(case: Case) -> str | None:
    """Hash the content of the case's files, including the data files that their headers refer to."""
    if case.series:
        return hash_files(case.all_files)
    return hash_files(path for listed in case.files for path in with_data_file(listed))


def read_case(case: Case, needs: InputRequirements) -> Scan:
    """Read a case's scan, and check it against what the model takes."""
    _check_no_problem(case)
    if not case.series:
        return read_scan(case.files, needs)
    if needs.channels not in (None, len(case.series)):
        study = f" The study has {case.study}." if case.study else ""
        raise UnreadableScan(
            f"{case.files[0]}: the model takes {needs.channels} channel(s), not {len(case.series)}; "
            f"pass --series once for each.{study}"
        )
    left_out = [[read_header(path) for path in series.left_out] for series in case.series]
    try:
        scan = read_series([series.files for series in case.series], needs, left_out)
    except UnreadableScan as error:
        raise UnreadableScan(" ".join([str(error), *_left_out_notes(case)])) from None
    scan.notes += _left_out_notes(case)
    return scan


def _left_out_notes(case: Case) -> list[str]:
    """Return a sentence that counts the files left out of the case's series, if there are any."""
    counts = Counter(reason for series in case.series for reason in series.left_out.values())
    listed = "; ".join(f"{reason} ({count})" for reason, count in counts.items())
    return [f"Left out of the series: {listed}."] if counts else []


def read_first_channel(case: Case) -> Scan:
    """Read only the case's first file or series, without checking it against a model."""
    return read_case(replace(case, files=case.files[:1], series=case.series[:1]), InputRequirements())


def case_geometry(case: Case) -> Geometry:
    """Read the grid of the case's first channel. For a volume, the headers are enough."""
    _check_no_problem(case)
    return open_stack(case.series[0].files).geometry if case.series else read_geometry(case.files[0])


def _check_no_problem(case: Case) -> None:
    if case.problem:
        raise UnreadableScan(case.problem)
