"""The report's colours. They are the same for every case and run, and differ in lightness as well as in hue."""

from functools import cache

import numpy as np
from matplotlib import colormaps

#: The highest value of each map that is drawn. A standard deviation of probabilities cannot exceed 0.5.
TOPS = {"uncertainty": 0.5, "calibrated_error": 1.0}
#: Of the box around a region.
MARK = "#ff7ad9"
LEVELS = 20

_OUTLINES = ("#4dd9ff", "#ffffff", "#2ee66b", "#6f8cff", "#b8b8b8")


def outline_colour(number: int) -> str:
    """Cool or neutral, so that no outline can be taken for uncertainty."""
    return _OUTLINES[number % len(_OUTLINES)]


@cache
def scale() -> np.ndarray:
    """Uint8 RGBA ``(LEVELS, 4)`` for equal steps from 0 to a map's top. The lowest step is clear."""
    colours = colormaps["inferno"](np.linspace(0.4, 0.98, LEVELS))
    colours[:, 3] = np.interp(np.arange(LEVELS), [0, 1, 8], [0, 0.25, 0.8])
    return (255 * colours).round().astype(np.uint8)


def levels(values: np.ndarray, top: float) -> np.ndarray:
    """Return the step of the `scale` that each of a map's values has, as uint8."""
    return np.minimum(values * np.float32(LEVELS / top), LEVELS - 1).astype(np.uint8, order="C")
