"""Predicting a mask's Dice and the true volume from its scores, with full conformal intervals."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from monai_unc.policy.checks import deviations
from monai_unc.policy.outliers import log_badness
from monai_unc.policy.stored import Reference
from monai_unc.runs.records import ClassRecord, Expected

COVERAGE = 0.9
#: With fewer labelled cases a 90% interval is the whole range.
FEWEST_LABELLED = 9
#: A mask further out than this is unlike those that the labelled cases can speak for.
ORDINARY_DEVIATIONS = 3.0

_RIDGE = 10.0
_DICE = np.linspace(0, 1, 2001)
_LOG_RATIOS = np.sinh(np.linspace(-8, 8, 4001)) / 64  # fine near 0, and out to a ratio of 10^10


class Interval(NamedTuple):
    estimate: float
    low: float
    high: float


def predictors(found: ClassRecord) -> list[float | None]:
    """What Dice and volume are predicted from. None where a score is undefined."""
    scaled = [log_badness(name, [found.score(name)])[0] for name in ("fiu_od", "pairwise_dice", "soft_dice")]
    return [*(None if np.isnan(each) else float(each) for each in scaled), float(np.log1p(found.voxels))]


def _residual_maker(inputs: np.ndarray) -> np.ndarray:
    """The matrix that turns targets into the residuals that ridge regression leaves on each when fitted without it."""
    undefined = np.isnan(inputs)
    means = np.nansum(inputs, axis=0) / np.maximum((~undefined).sum(axis=0), 1)
    columns = np.column_stack([np.where(undefined, means, inputs), undefined.any(axis=1)])
    columns = (columns - columns.mean(axis=0)) / np.maximum(columns.std(axis=0), 1e-9)
    hat = 1 / len(inputs) + columns @ np.linalg.solve(
        columns.T @ columns + _RIDGE * np.eye(columns.shape[1]), columns.T
    )
    return (np.eye(len(inputs)) - hat) / (1 - hat.diagonal())[:, None]


def explained(inputs: np.ndarray, targets: np.ndarray) -> float:
    """Leave-one-out R²: the share of the squared error of guessing the mean that the regression removes."""
    guessing = np.sum(((targets - targets.mean()) * len(targets) / (len(targets) - 1)) ** 2)
    return float(1 - np.sum((_residual_maker(inputs) @ targets) ** 2) / guessing) if guessing > 0 else 0.0


def conformal_interval(inputs: np.ndarray, targets: np.ndarray, candidates: np.ndarray) -> Interval:
    """The candidates that, as the last row's target, would not leave it among the worst tenth of residuals.

    This covers at least 90% of exchangeable cases, however badly the regression fits.

    Args:
        inputs: ``(n + 1, d)``, the new case last.
        targets: ``(n,)``.
    """
    maker = _residual_maker(inputs)
    known, slope = maker[:, :-1] @ targets, maker[:, -1]
    residuals = np.abs(known[:, None] + slope[:, None] * candidates)
    estimate = float(np.clip(-known[-1] / slope[-1], candidates[0], candidates[-1]))
    kept = np.flatnonzero((residuals >= residuals[-1]).mean(axis=0) > 1 - COVERAGE + 1e-9)
    kept = np.append(kept, np.abs(candidates - estimate).argmin())
    low, high = candidates[np.clip([kept.min() - 1, kept.max() + 1], 0, len(candidates) - 1)]
    return Interval(estimate, float(low), float(high))


def log_ratio(true_voxels: int, voxels: int) -> float:
    return float(np.log1p(true_voxels) - np.log1p(voxels))


def expectation(name: str, found: ClassRecord, voxel_ml: float | None, others: Sequence[Reference]) -> Expected | None:
    """None unless enough labelled cases had masks like this one. They are ordinary, and say nothing of a bad mask."""
    known = [each.outcomes[name] for each in others if name in each.outcomes]
    if len(known) < FEWEST_LABELLED or not found.voxels:
        return None
    pool = np.array([*(each.predictors for each in known), predictors(found)], dtype=float)
    if not np.isfinite(pool[-1]).all() or np.abs(deviations(pool, 0.05)[-1]).max() > ORDINARY_DEVIATIONS:
        return None
    dice = conformal_interval(pool, np.array([each.dice for each in known]), _DICE)
    _, *ratios = conformal_interval(pool, np.array([each.log_volume_ratio for each in known]), _LOG_RATIOS)
    return expected(dice, np.array(ratios), found, voxel_ml)


def expected(dice: Interval, log_ratios: np.ndarray, found: ClassRecord, voxel_ml: float | None) -> Expected:
    """``log_ratios`` are the ends of the interval for `log_ratio`."""
    low, high = np.maximum((found.voxels + 1) * np.exp(log_ratios) - 1, 0).tolist()
    return Expected(
        dice=dice.estimate,
        dice_interval=(dice.low, dice.high),
        voxels_interval=(low, high),
        volume_ml_interval=None if voxel_ml is None else (low * voxel_ml, high * voxel_ml),
    )
