"""A result as a notebook shows it: its verdict, its reasons and its preview."""

from collections.abc import Mapping

import numpy as np

from monai_unc.records.results import CaseRecord
from monai_unc.report import worklist
from monai_unc.report.page import TEMPLATES
from monai_unc.report.pictures import preview_address
from monai_unc.scans.case import Case
from monai_unc.scans.scan import Geometry, Scan


def as_html(record: CaseRecord, source: Case | Scan, geometry: Geometry, volumes: Mapping[str, np.ndarray]) -> str:
    return TEMPLATES.get_template("notebook.html").render(
        case=record.case,
        flag=worklist.FLAGS[worklist.flag(record)],
        verdict=worklist.verdict(record),
        reasons=record.reasons,
        preview=preview_address(record, source, geometry, volumes),
    )
