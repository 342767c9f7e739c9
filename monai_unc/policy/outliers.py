"""How far each case of a pool stands out from the others.

The pool is the calibration cases and the new case together, and every function here treats its members alike. So
if the new case is exchangeable with the others, its rank is uniform whatever is fitted (full conformal prediction),
and no calibration case has to be set aside for fitting.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from monai_unc.measures.summary import higher_is_better

#: The extremity of a score that could not be computed.
UNDEFINED = 1e6

#: Added to the diagonal of the standardised features' covariance, which has more features than cases.
_RIDGE = 0.1


def log_badness(name: str, values: Sequence[float | None] | np.ndarray) -> np.ndarray:
    """A score on a log scale on which higher is worse. NaN where it is undefined."""
    scores = np.array(values, dtype=float)
    return np.log(np.maximum(1 - scores if higher_is_better(name) else scores, 0) + 1e-6)


def _centre_and_spread(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    centre = np.median(values, axis=0)
    centred = values - centre
    spread = np.maximum(1.4826 * np.median(np.abs(centred), axis=0), 0.05 * centred.std(axis=0))
    return centre, np.maximum(spread, 1e-9)


def standardise(values: np.ndarray) -> np.ndarray:
    """Along the first axis, by median and median deviation, which one wild case cannot inflate."""
    centre, spread = _centre_and_spread(values)
    return (values - centre) / spread


def score_at(name: str, values: Sequence[float], extremity: float) -> float:
    """The inverse of `score_extremity`: the score that lies so many robust deviations out."""
    centre, spread = _centre_and_spread(log_badness(name, values))
    score = float(np.exp(min(centre + extremity * spread, 50))) - 1e-6
    return 1 - score if higher_is_better(name) else score


def score_extremity(name: str, values: Sequence[float | None]) -> np.ndarray:
    """In robust deviations. An undefined score counts as worse than any other."""
    scaled = log_badness(name, values)
    defined = np.isfinite(scaled)
    result = np.full(len(scaled), UNDEFINED)
    if defined.any():
        result[defined] = standardise(scaled[defined])
    return result


def left_out_distances(features: np.ndarray, patients: Sequence[int | None] = ()) -> np.ndarray:
    """The squared Mahalanobis distance of each row of ``(n, d)`` under the scatter of the other patients' rows.

    Rows are standardised first. Leaving one out is a rank-one change, so a leverage h gives h / (1 - h). For the rows
    of one patient, h is their block of the hat matrix.
    """
    rows = standardise(features)
    vectors, lengths, _ = np.linalg.svd(rows, full_matrices=False)
    shrinking = lengths**2 / (lengths**2 + _RIDGE * len(rows))
    leverage = vectors**2 @ shrinking
    distances = leverage / np.maximum(1 - leverage, 1e-12)
    for patient in set(patients) - {None}:
        own = np.array([number == patient for number in patients])
        block = (vectors[own] * shrinking) @ vectors[own].T
        distances[own] = np.linalg.solve((1 + 1e-12) * np.eye(len(block)) - block, block).diagonal()
    return len(rows) * np.maximum(distances, 0)


def feature_extremities(blocks: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """For each block of features ``(n, d)``, the log distances in robust deviations."""
    return {name: standardise(np.log(left_out_distances(block) + 1e-9)) for name, block in blocks.items()}


def p_value(extremity: float, calibration: np.ndarray, always_flagged: int = 0) -> float:
    """``always_flagged`` calibration cases count as more extreme than any."""
    return (1 + always_flagged + int(np.sum(calibration >= extremity))) / (1 + always_flagged + len(calibration))
