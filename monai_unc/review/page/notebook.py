"""A result as a notebook shows it: its verdict, its reasons and its preview."""

from collections.abc import Mapping

import numpy as np

from monai_unc.io.case import Case
from monai_unc.io.scan import Geometry, Scan
from monai_unc.records.results import CaseRecord
from monai_unc.review.page import worklist
from monai_unc.review.page.page import TEMPLATES
from monai_unc.review.page.pictures import preview_address


def as_html(record: CaseRecord, source: Case | Scan, geometry: Geometry, volumes: Mapping[str, np.ndarray]) -> str:
    return TEMPLATES.get_template("notebook.html").render(
        case=record.case,
        flag=worklist.FLAGS[worklist.flag(record)],
        verdict=worklist.verdict(record),
        reasons=record.reasons,
        preview=preview_address(record, source, geometry, volumes),
    )
