"""A trunk in Hounsfield units, and the ways in which such a scan is stored."""

import numpy as np


def trunk(shape=(40, 36, 10)):
    """Air, a ring of fat, muscle, a lung and a bone, with noise."""
    i, j, _ = np.meshgrid(*(np.linspace(-1, 1, size) for size in shape), indexing="ij")
    radius, bone = np.hypot(i, j), np.hypot(i, j - 0.4)
    places = [bone < 0.2, np.hypot(i - 0.3, j + 0.1) < 0.25, radius < 0.7, radius < 0.85]
    tissues = np.select(places, [1100 - 4500 * bone, -800, 50, -100], -1000)
    return (tissues + np.random.default_rng(0).normal(0, 15, shape)).clip(-1024).round().astype(np.float32)


def padded(voxels, value):
    return np.pad(voxels, [(4, 4), (4, 4), (0, 0)], constant_values=value)


def windowed(voxels):
    return (voxels.clip(-160, 240) + 160) / 400


#: From Hounsfield units to something else, and the words that name the cause.
NOT_HOUNSFIELD = {
    "plus_1024": (lambda ct: ct + 1024, "offset"),
    "plus_1000": (lambda ct: ct + 1000, "offset"),
    "plus_1024_padded": (lambda ct: padded(ct + 1024, -2000), "offset"),
    "plus_32768": (lambda ct: ct + 32768, "offset"),
    "minus_1024": (lambda ct: ct - 1024, "twice"),
    "windowed": (windowed, "0..1"),
    "unit": (lambda ct: (ct - ct.min()) / np.ptp(ct), "0..1"),
    "z_scored": (lambda ct: (ct - ct.mean()) / ct.std(), "z-scored"),
    "bytes": (lambda ct: np.floor(windowed(ct) * 255), "0..255"),
}
HOUNSFIELD = {
    "whole": lambda ct: ct,
    "padded_2000": lambda ct: padded(ct, -2000),
    "padded_3024": lambda ct: padded(ct, -3024),
    "clipped": lambda ct: ct.clip(-175, 250),
    "brain_window": lambda ct: ct.clip(0, 80),
    "soft_tissue": lambda ct: ct[10:19, 12:20],
    "bone": lambda ct: ct[17:23, 21:28],
    "masked": lambda ct: np.where((ct > 20) & (ct < 90), ct, 0),
}
