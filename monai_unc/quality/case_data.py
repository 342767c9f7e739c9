"""All that is known of one case in memory, which the run folder's writer takes and a `Result` offers to the user."""

from dataclasses import dataclass

import numpy as np

from monai_unc.io.case import Case
from monai_unc.io.scan import Geometry, Scan
from monai_unc.quality.policy import Policy
from monai_unc.records.results import CaseRecord, ModelSource
from monai_unc.records.saved import SavedMaps


@dataclass(frozen=True, eq=False, repr=False)
class CaseData:
    """A case's record with its arrays, which lie on the scan's grid.

    Attributes:
        volumes: each map and last the mask (``seg``), as ``(i, j, k)`` or ``(C, i, j, k)``.
        saved, features: what goes into the ``.npz``.
        scan: kept only for an image that came from memory, whose pictures could not be drawn otherwise.
    """

    case: Case
    record: CaseRecord
    geometry: Geometry
    volumes: dict[str, np.ndarray]
    saved: SavedMaps
    features: dict[str, np.ndarray]
    policy: Policy | None = None
    model_source: ModelSource | None = None
    scan: Scan | None = None
