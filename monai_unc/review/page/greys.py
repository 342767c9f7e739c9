"""Storing a scan's intensities as 8-bit greys from which the page can make any window, and choosing the first one."""

from functools import cached_property
from typing import NamedTuple

import numpy as np
from pydantic import BaseModel

from monai_unc.io.scan import Scan

#: The level and width of each window that the page offers for a CT, in Hounsfield units.
CT_WINDOWS = {
    "soft tissue": (40, 400),
    "lung": (-600, 1500),
    "bone": (400, 1800),
    "liver": (70, 160),
    "brain": (40, 80),
}
#: Hounsfield values with the greys that store them. Soft tissue, whose contrast is the faintest, gets most of them.
_CT_KNOTS = [(-1024.0, 0), (-160.0, 52), (240.0, 212), (1600.0, 255)]
#: Other scans spend the greys above this one on what is brighter than their window.
_GREY_OF_WHITE = 228
_TABLE_STEPS = 4096


class Window(NamedTuple):
    """A grey window: the intensities that become black and white, and its name in the page."""

    low: float
    high: float
    name: str
    is_ct: bool = False


_AS_STORED = Window(0, 255, "as stored")


class Greys(BaseModel):
    """How the greys of a case's stored slices stand for the scan's intensities.

    Attributes:
        knots: rising pairs of an intensity and its grey, from grey 0 to 255, with straight lines between them.
        window: the intensities that are black and white when the case opens.
    """

    knots: list[tuple[float, int]]
    window: tuple[float, float]
    is_ct: bool

    @cached_property
    def _table(self) -> np.ndarray:
        intensities, greys = np.transpose(self.knots)
        steps = np.linspace(intensities[0], intensities[-1], _TABLE_STEPS)
        return np.interp(steps, intensities, greys).round().astype(np.uint8)

    def encode(self, intensities: np.ndarray) -> np.ndarray:
        """Map intensities to uint8 greys. A table does so several times faster than `numpy.interp`."""
        lowest, highest = self.knots[0][0], self.knots[-1][0]
        shares = np.clip((intensities - lowest) / (highest - lowest), 0, 1)
        return self._table.take((shares * (_TABLE_STEPS - 1) + 0.5).astype(np.intp), mode="clip")

    def shades(self) -> list[int]:
        """Return the shade that each of the 256 stored greys has in the opening window."""
        intensities, greys = np.transpose(self.knots)
        decoded = np.interp(np.arange(256), greys, intensities)
        return np.interp(decoded, self.window, (0, 255)).round().astype(int).tolist()


def greys_for(window: Window) -> Greys:
    """Choose how to store a scan that opens in this window."""
    low, high = window.low, window.high
    if window.is_ct:
        knots = _CT_KNOTS
    elif window == _AS_STORED:
        knots = [(low, 0), (high, 255)]
    else:
        knots = [(low, 0), (high, _GREY_OF_WHITE), (high + 2 * (high - low), 255)]
    return Greys(knots=knots, window=(low, high), is_ct=window.is_ct)


def _ct_window(inside: np.ndarray) -> Window:
    """Choose a CT's window by the values inside its mask. A mask of lungs and other organs opens on soft tissue."""
    median, upper = np.percentile(inside, [50, 80]) if inside.size else (0, 0)
    name = "soft tissue"
    if upper <= -300:
        name = "lung"
    elif median > 300:
        name = "bone"
    level, width = CT_WINDOWS[name]
    return Window(level - width / 2, level + width / 2, f"{name}, level {level}, width {width}", is_ct=True)


def choose_window(scan: Scan, structure: np.ndarray) -> Window:
    """Choose the window in which a scan's first channel, or a picture's colours, open.

    A scan is taken for CT if it holds air at about -1000. The values inside ``structure`` then select the window.
    """
    voxels = scan.data[0]
    if scan.geometry.is_picture and scan.data.max() <= 255:
        return _AS_STORED
    step = max(round((voxels.size / 2**20) ** (1 / scan.geometry.dims)), 1)
    subsample = voxels[::step, ::step, ::step]
    if np.mean(np.abs(subsample + 1000) < 100) > 0.01:
        return _ct_window(voxels[structure])
    low, high = np.percentile(subsample, [0.5, 99.5]).tolist()
    if low == high:
        low, high = float(voxels.min()), max(float(voxels.max()), low + 1e-6)
    high += 0.15 * (high - low)  # overlays are hard to see on white
    return Window(low, high, f"{low:.4g} to {high:.4g}" + (", first channel" if len(scan.data) > 1 else ""))
