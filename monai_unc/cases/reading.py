"""A case's scan, from files or from DICOM series."""

from dataclasses import replace

from monai_unc.runs.names import Case
from monai_unc.scans.dicom.read import open_stack, read_series
from monai_unc.scans.read import UnreadableScan, read_geometry, read_scan
from monai_unc.scans.scan import Geometry, InputRequirements, Scan


def read_case(case: Case, needs: InputRequirements) -> Scan:
    _check(case)
    if not case.series:
        return read_scan(case.files, needs)
    if needs.channels not in (None, len(case.series)):
        raise UnreadableScan(
            f"{case.files[0].parent}: the model takes {needs.channels} channel(s), not {len(case.series)}; "
            f"pass --series once for each.{case.study and f' The study has {case.study}.'}"
        )
    return read_series([each.files for each in case.series], needs)


def read_first_channel(case: Case) -> Scan:
    return read_case(replace(case, files=case.files[:1], series=case.series[:1]), InputRequirements())


def case_geometry(case: Case) -> Geometry:
    """From headers alone."""
    _check(case)
    return open_stack(case.series[0].files).geometry if case.series else read_geometry(case.files[0])


def _check(case: Case) -> None:
    if case.problem:
        raise UnreadableScan(case.problem)
