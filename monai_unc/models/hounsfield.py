"""Telling from its values that a CT is not in Hounsfield units."""

from enum import Enum

import numpy as np

from monai_unc.errors import UncertaintyError

_FEWEST_VOXELS, _MOST_VOXELS = 50, 1_000_000


class Storage(Enum):
    """The ways in which CTs commonly lose their units. Each value ends the sentence of a refusal."""

    OFFSET = "it seems to be stored with an offset, such as +1024; subtract that"
    NEGATIVE_OFFSET = "the intercept of -1024 seems to have been applied twice; add 1024"
    RESCALED = "it seems to be scaled to 0..1 or z-scored; give the scan as it was before"
    BYTES = "it seems to be scaled to 0..255; give the scan as it was before"


def check_hounsfield(channel: np.ndarray) -> None:
    """Refuse one channel of a scan that is known to be a CT, if its values cannot be Hounsfield units."""
    if storage := other_storage(channel):
        raise UncertaintyError(f"{not_hounsfield(channel, storage)}.")


def not_hounsfield(channel: np.ndarray, storage: Storage) -> str:
    """Return the clause of a message that gives the channel's range, the likely cause and the remedy."""
    return f"the CT's values, {channel.min():.4g} to {channel.max():.4g}, are not Hounsfield units: {storage.value}"


def other_storage(channel: np.ndarray) -> Storage | None:
    """Return how a CT seems to be stored instead of in Hounsfield units, or None if it can be in those.

    A crop may lack air, fat or bone, so no one tissue is demanded.
    """
    values = unpadded(channel)
    if values.size < _FEWEST_VOXELS:
        return None
    low, high = np.percentile(values, [0.5, 99.5])
    if low > -12 and high < 12:
        return Storage.RESCALED
    if channel.min() == 0 and 254 <= channel.max() <= 255:
        return Storage.BYTES
    if low > 700 or (share(values, -1100, -250) < 0.02 and has_tissue_at_1000(values, contrast=3)):
        return Storage.OFFSET
    if share(values, -150, 150) < 0.05 * share(values, -2100, -1200):  # air lies at -2024
        return Storage.NEGATIVE_OFFSET
    return None


def unpadded(channel: np.ndarray) -> np.ndarray:
    """Return an even sample of the voxels, without the lowest values and zero, which fill what was not scanned."""
    values = np.asarray(channel.flat[:: channel.size // _MOST_VOXELS | 1], np.float32)
    values = values[np.isfinite(values)]
    for _ in range(2):  # the scanner pads, and later software may pad again
        values = values[values > values.min(initial=np.inf)]
    return values[values != 0]


def share(values: np.ndarray, low: float, high: float) -> float:
    """Return the share of the values from ``low`` up to, but not including, ``high``."""
    return np.count_nonzero((values >= low) & (values < high)) / max(values.size, 1)


def has_tissue_at_1000(values: np.ndarray, contrast: float) -> bool:
    """Whether the histogram peaks near 1000, where an offset of 1024 puts fat and soft tissue.

    The peak must be ``contrast`` times as high as its surroundings, because bone of that density is spread widely.
    """
    peak = share(values, 880, 1150)
    return peak > 0.03 and peak > contrast * max(share(values, 550, 820), share(values, 1260, 1530))
