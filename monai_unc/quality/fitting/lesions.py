"""Learning from labels which classes come in pieces, and how far a piece of them can be trusted."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import optimize
from scipy.special import log_expit

from monai_unc.quality.lesions import UNCALIBRATED, Pieces, is_named_as_lesions, number_pieces
from monai_unc.quality.truth import Truth
from monai_unc.records.saved import SavedMaps

#: A labelled piece of fewer voxels is taken for a slip of the pen.
_SPECK_VOXELS = 10
#: A class comes in pieces if its commonest number of them is found in a smaller share of the scans that have it.
_SAME_COUNT = 0.7
#: How firmly each of the `UNCALIBRATED` weights holds against the labels.
_FIRMNESS = np.array([0.05, 1.0, 1.0, 0.5])


class LabelledPieces(NamedTuple):
    """One class in one labelled scan.

    Attributes:
        true_count: how many pieces its labels have.
        inputs, is_real: `Pieces.inputs` of what the model found, and whether each overlaps the labels.
    """

    true_count: int
    inputs: np.ndarray
    is_real: np.ndarray

    @classmethod
    def of(cls, name: str, truth: Truth, saved: SavedMaps, voxel_ml: float | None) -> "LabelledPieces":
        pieces = Pieces.of(name, truth.predicted, saved)
        true_sizes = np.bincount(number_pieces(truth.true.voxels(name), truth.true.shape))
        is_annotated = np.bincount(pieces.piece, truth.annotated(pieces.voxels)) > 0
        inputs, is_real = pieces.inputs(voxel_ml), pieces.overlapping(truth.true, name)
        return cls(int(np.sum(true_sizes >= _SPECK_VOXELS)), inputs[is_annotated], is_real[is_annotated])


def fit_lesion_weights(cases: Sequence[dict[str, LabelledPieces]]) -> dict[str, list[float]]:
    """Fit the weights of each class that comes in pieces, from each labelled case's pieces by class."""
    weights = {}
    for name in dict.fromkeys(name for case in cases for name in case):
        scans = [case[name] for case in cases if name in case]
        counts = Counter(scan.true_count for scan in scans if scan.true_count)
        if is_named_as_lesions(name) or max(counts.values(), default=0) < _SAME_COUNT * counts.total():
            inputs, is_real = (np.concatenate(part) for part in list(zip(*scans, strict=True))[1:])
            weights[name] = _logistic_regression(inputs, is_real)
    return weights


def _logistic_regression(inputs: np.ndarray, is_real: np.ndarray) -> list[float]:
    """Fit weights that are held towards `UNCALIBRATED`. Volumes are centred, so that their unit does not matter."""
    centre = np.array([0, 0, inputs[:, 2].mean() if len(inputs) else 0, 0])
    signed = (inputs - centre) * np.where(is_real, 1, -1)[:, None]

    def loss(weights: np.ndarray) -> float:
        return float(_FIRMNESS @ np.square(weights - UNCALIBRATED) / 2 - log_expit(signed @ weights).sum())

    weights = optimize.minimize(loss, UNCALIBRATED).x
    weights[0] -= weights @ centre
    return weights.round(4).tolist()
