"""A case's scan, from files or from DICOM series."""

from collections import Counter
from dataclasses import replace

from monai_unc.runs.names import Case
from monai_unc.scans.dicom.header import read_header
from monai_unc.scans.dicom.read import open_stack, read_series
from monai_unc.scans.read import UnreadableScan, read_geometry, read_scan
from monai_unc.scans.scan import Geometry, InputRequirements, Scan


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
