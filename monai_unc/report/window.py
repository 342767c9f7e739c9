"""How a scan's values become grey levels."""

from typing import NamedTuple

import numpy as np

from monai_unc.scans.scan import Scan

#: By the median inside the mask: up to which Hounsfield value each window applies, its name, level and width.
_CT_WINDOWS = ((-300, "lung", -600, 1500), (300, "soft tissue", 40, 400), (np.inf, "bone", 400, 1800))


class Window(NamedTuple):
    low: float
    high: float
    name: str

    def apply(self, values: np.ndarray) -> np.ndarray:
        return (np.clip((values - self.low) / (self.high - self.low), 0, 1) * 255).round().astype(np.uint8)


def choose_window(scan: Scan, structure: np.ndarray) -> Window:
    """For the first channel, or a picture's colours. A scan is taken for CT if it holds air at about -1000."""
    voxels = scan.data[0]
    if scan.geometry.is_picture and scan.data.max() <= 255:
        return Window(0, 255, "as stored")
    step = max(round((voxels.size / 2**20) ** (1 / scan.geometry.dims)), 1)
    thinned = voxels[::step, ::step, ::step]
    if np.mean(np.abs(thinned + 1000) < 100) > 0.01:
        inside = np.median(voxels[structure]) if structure.any() else 0
        name, level, width = next(each[1:] for each in _CT_WINDOWS if inside <= each[0])
        return Window(level - width / 2, level + width / 2, f"{name}, level {level}, width {width}")
    low, high = np.percentile(thinned, [0.5, 99.5]).tolist()
    if low == high:
        low, high = float(voxels.min()), max(float(voxels.max()), low + 1e-6)
    high += 0.15 * (high - low)  # overlays are hard to see on white
    return Window(low, high, f"{low:.4g} to {high:.4g}" + (", first channel" if len(scan.data) > 1 else ""))
