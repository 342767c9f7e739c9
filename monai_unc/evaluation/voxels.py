"""One case's figures against its labels: Dice, its drift under sampling, and how well each map finds errors."""

from typing import NamedTuple

import numpy as np
from scipy import ndimage

from monai_unc.cases.truth import Truth
from monai_unc.evaluation.metrics import average_precision, binned, mean, uce
from monai_unc.runs.layout import CALIBRATED_MAP
from monai_unc.runs.saved import SavedMaps

#: "Near the structure" is the union of mask and label, dilated by this many voxels.
MARGIN = 3
MAPS = (CALIBRATED_MAP, "error_probability", "uncertainty", "one_pass", "all_zero")


class CaseFigures(NamedTuple):
    """
    Attributes:
        figures: with keys such as ``dice``, ``dice/liver`` and ``uce_near/one_pass``.
        bins: each map's voxels near the structure, `binned`.
    """

    figures: dict[str, float]
    bins: dict[str, np.ndarray]


def case_figures(truth: Truth, saved: SavedMaps, calibrated_error: np.ndarray | None = None) -> CaseFigures:
    """The saved maps are 0 outside their box. A policy's ``calibrated_error`` covers the whole scan.

    Voxels that the labels ignore count in no figure.
    """
    names, shape, box, maps = truth.true.names, truth.true.shape, saved.box, saved.maps
    errors = np.zeros(shape, bool)
    annotated = np.ones(shape, bool) if truth.ignored is None else ~truth.ignored
    size = int(np.count_nonzero(annotated))

    def whole(cropped: np.ndarray) -> np.ndarray:
        full = np.zeros(shape, cropped.dtype)
        full[box] = cropped
        return full

    def uce_whole(values: np.ndarray, wrong: np.ndarray, all_wrong: int) -> float:
        return uce(values, wrong, size - values.size, all_wrong - int(np.count_nonzero(wrong)))

    per_class = {}
    for name, own in zip(names, saved.classes, strict=True):
        wrong, voxels = truth.wrong(name), saved.in_scan(own.voxels, shape)
        errors.ravel()[wrong] = True
        kept = truth.annotated(voxels)
        sampled, usual = voxels[own.sampled_mask & kept], voxels[own.one_pass_mask & kept]
        differs = truth.predicted.at(name, voxels) != truth.true.at(name, voxels)
        per_class[name] = {
            "dice": truth.dice(name),
            "drift": truth.dice(name, sampled) - truth.dice(name, usual),
            "volume_drift": len(sampled) / len(usual) - 1 if len(usual) else np.nan,
            "uce_class_std": uce_whole(own.std[kept], differs[kept], len(wrong)),
        }
    figures = {key: mean(np.array([each[key] for each in per_class.values()])) for key in per_class[names[0]]}
    figures |= {f"{key}/{name}": value for name, each in per_class.items() for key, value in each.items()}

    near = ndimage.binary_dilation(truth.predicted.any() | truth.true.any(), iterations=MARGIN) & annotated
    bins = {}
    for name in MAPS:
        if name != CALIBRATED_MAP:
            cropped = np.zeros_like(maps["one_pass"]) if name == "all_zero" else maps[name]
            values = whole(cropped)[near].astype(np.float32)
            held = annotated[box]
            figures[f"uce/{name}"] = uce_whole(cropped[held], errors[box][held], int(np.count_nonzero(errors)))
        elif calibrated_error is not None:
            values, held = calibrated_error[near], (calibrated_error > 0) & annotated
            figures[f"uce/{name}"] = uce_whole(calibrated_error[held], errors[held], int(np.count_nonzero(errors)))
        else:
            continue
        figures[f"uce_near/{name}"] = uce(values, errors[near])
        figures[f"average_precision_near/{name}"] = average_precision(values, errors[near])
        bins[name] = binned(values, errors[near])
    return CaseFigures(figures, bins)
