"""From a scan's values to the 0 to 255 that SAM was trained on, as MedSAM prepares its data."""

from typing import Any

import numpy as np

from monai_unc.errors import UncertaintyError
from monai_unc.models.hounsfield import (
    Storage,
    check_hounsfield,
    has_tissue_at_1000,
    other_storage,
    share,
    unpadded,
)
from monai_unc.scans.scan import Scan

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
    if window == "auto" and scan.geometry.is_picture and data.max() <= 255:
        return data
    if window == "auto" and (storage := _disguised_ct(data)):
        raise UncertaintyError(
            f"the scan looks like a CT, but not in Hounsfield units: {storage.value}, or set `window` to "
            "LEVEL,WIDTH in its own values, or to percentile if it is no CT."
        )
    if window == "auto" and scan.geometry.is_picture:
        return _stretch(data)
    if window == "auto" and np.mean(data < -100) > 0.01:  # fat and air; magnitude images are never negative
        window = CT_WINDOWS["abdomen"]
        scan.notes.append("The scan was taken for CT, and shown to the model at level 40 and width 400.")
    elif window == "auto":
        scan.notes.append("The scan was not taken for CT, and was shown to the model between its outer percentiles.")
    if window in CT_WINDOWS.values():
        check_hounsfield(data)
    if isinstance(window, tuple):
        level, width = window
        return _stretch(data.clip(level - width / 2, level + width / 2))
    if not (data > 0).any():
        raise UncertaintyError("the scan has no positive voxel to take percentiles of; set `window`.")
    return _stretch(data.clip(*np.percentile(data[data > 0], [0.5, 99.5]))) * (data != 0)


def _disguised_ct(data: np.ndarray) -> Storage | None:
    """Most MRs would fail `check_hounsfield`, so this also demands something that only a CT has."""
    storage, values = other_storage(data), unpadded(data)
    if storage is Storage.OFFSET and any(_has_ct_peak(values - more) for more in (0, 1024, 32768 - 1024)):
        return storage
    if storage in (Storage.RESCALED, Storage.BYTES) and (_is_windowed(data) or _has_ct_peak(_on_ct_scale(values))):
        return storage
    return None


def _is_windowed(data: np.ndarray) -> bool:
    """Air lies at the lowest value, and bone at the highest, with little just below it."""
    low, high = data.min(), data.max()
    top_tenth = np.mean(data > high - 0.1 * (high - low))
    return bool(np.mean(data == low) > 0.15 and np.mean(data == high) > max(0.001, top_tenth / 2))


def _on_ct_scale(values: np.ndarray) -> np.ndarray:
    """With the darkest voxels at 0 and the commonest bright value at 1050, as air and muscle are at +1024."""
    counts, edges = np.histogram(values[values >= values.mean()], 200)
    air = np.percentile(values, 1)
    return (values - air) * 1050 / max(edges[counts.argmax()] - air, 1e-6)


def _has_ct_peak(values: np.ndarray) -> bool:
    """With air at 0, a CT has much of the body within 40 units near 1000. An MR's tissues are spread more widely."""
    densest = max(share(values, start, start + 40) for start in range(880, 1100, 10))
    return has_tissue_at_1000(values, contrast=8) and densest > 0.15 * share(values, 500, np.inf)


def _stretch(data: np.ndarray) -> np.ndarray:
    low, high = data.min(), data.max()
    if low == high:
        raise UncertaintyError("nothing of the scan is visible in this window; set `window`.")
    return np.floor((data - low) / (high - low) * 255).astype(np.float32)
