"""From a scan's values to the 0 to 255 that SAM was trained on, as MedSAM prepares its data."""

from typing import Any

import numpy as np

from monai_unc.errors import UncertaintyError
from monai_unc.io.scan import Scan

#: Level and width in Hounsfield units.
CT_WINDOWS = {"abdomen": (40.0, 400.0), "lung": (-600.0, 1500.0), "bone": (400.0, 1800.0), "brain": (40.0, 80.0)}

Window = str | tuple[float, float]


def check_window(window: Any) -> Window:
    """``auto``, ``percentile``, or a level and width, which may be given by name."""
    if window is None or window in ("auto", "percentile"):
        return window or "auto"
    try:
        parts = CT_WINDOWS.get(window, window.split(",")) if isinstance(window, str) else window
        level, width = map(float, parts)
        if np.isfinite([level, width]).all() and width > 0:
            return level, width
    except (TypeError, ValueError):
        pass
    raise UncertaintyError(
        f"window is {window!r}, but must be LEVEL,WIDTH, percentile or one of {', '.join(CT_WINDOWS)}."
    )


def to_bytes(scan: Scan, window: Window) -> np.ndarray:
    """Whole numbers from 0 to 255 as float32 ``(C, i, j, k)``. A guess at the modality goes into the scan's notes."""
    data = scan.data
    if window == "auto" and scan.geometry.is_picture:
        return data if data.max() <= 255 else _stretch(data)
    if window == "auto" and np.mean(data < -100) > 0.01:  # fat and air; magnitude images are never negative
        window = CT_WINDOWS["abdomen"]
        scan.notes.append("The scan was taken for CT, and shown to the model at level 40 and width 400.")
    if isinstance(window, tuple):
        level, width = window
        return _stretch(data.clip(level - width / 2, level + width / 2))
    if not (data > 0).any():
        raise UncertaintyError("the scan has no positive voxel to take percentiles of; set `window`.")
    return _stretch(data.clip(*np.percentile(data[data > 0], [0.5, 99.5]))) * (data != 0)


def _stretch(data: np.ndarray) -> np.ndarray:
    low, high = data.min(), data.max()
    if low == high:
        raise UncertaintyError("nothing of the scan is visible in this window; set `window`.")
    return np.floor((data - low) / (high - low) * 255).astype(np.float32)
