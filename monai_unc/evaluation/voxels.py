"""One case's figures against its labels: Dice, its drift under sampling, and how well each map finds errors."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from scipy import ndimage

from monai_unc.cases.truth import Truth
from monai_unc.evaluation.metrics import average_precision, binned, mean, uce
from monai_unc.runs.saved import Box

#: "Near the structure" is the union of mask and label, dilated by this many voxels.
MARGIN = 3
MAPS = ("error_probability", "uncertainty", "one_pass", "all_zero")


class CaseFigures(NamedTuple):
    """
    Attributes:
        figures: with keys such as ``dice``, ``dice/liver`` and ``uce_near/one_pass``.
        bins: each map's voxels near the structure, `binned`.
    """

    figures: dict[str, float]
    bins: dict[str, np.ndarray]


def case_figures(truth: Truth, box: Box, maps: Mapping[str, np.ndarray]) -> CaseFigures:
    """The maps are 0 outside ``box``."""
    names = list(truth.true)
    shape = truth.true[names[0]].shape

    def whole(cropped: np.ndarray) -> np.ndarray:
        full = np.zeros(shape, cropped.dtype)
        full[box] = cropped
        return full

    def uce_whole(cropped: np.ndarray, errors: np.ndarray) -> float:
        outside = np.count_nonzero(errors) - np.count_nonzero(errors[box])
        return uce(cropped, errors[box], errors.size - cropped.size, int(outside))

    wrong = {name: truth.predicted[name] != truth.true[name] for name in names}
    per_class = {
        name: {
            "dice": truth.dice(name),
            "drift": truth.dice(name, whole(sampled)) - truth.dice(name, whole(usual)),
            "volume_drift": np.count_nonzero(sampled) / np.count_nonzero(usual) - 1 if usual.any() else np.nan,
            "uce_class_std": uce_whole(std, wrong[name]),
        }
        for name, sampled, usual, std in zip(
            names, maps["sampled_mask"], maps["one_pass_mask"], maps["std"], strict=True
        )
    }
    figures = {key: mean(np.array([each[key] for each in per_class.values()])) for key in per_class[names[0]]}
    figures |= {f"{key}/{name}": value for name, each in per_class.items() for key, value in each.items()}

    errors = np.logical_or.reduce(list(wrong.values()))
    near = np.logical_or.reduce([*truth.predicted.values(), *truth.true.values()])
    near = ndimage.binary_dilation(near, iterations=MARGIN)
    bins = {}
    for name in MAPS:
        cropped = np.zeros_like(maps["one_pass"]) if name == "all_zero" else maps[name]
        values = whole(cropped)[near].astype(np.float32)
        figures[f"uce/{name}"] = uce_whole(cropped, errors)
        figures[f"uce_near/{name}"] = uce(values, errors[near])
        figures[f"average_precision_near/{name}"] = average_precision(values, errors[near])
        bins[name] = binned(values, errors[near])
    return CaseFigures(figures, bins)
