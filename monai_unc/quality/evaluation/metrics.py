"""Metrics as plain functions, and one case's figures against its labels.

Counts are integers and sums float64. An undefined metric is NaN.
"""

import math
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

import numpy as np
from scipy import ndimage, stats
from sklearn.metrics import average_precision_score, roc_curve

from monai_unc.quality.truth import Truth
from monai_unc.records.names import CALIBRATED_MAP
from monai_unc.records.saved import SavedMaps

_BINS = 15
RESAMPLES = 1000

#: "Near the structure" is the union of mask and label, dilated by this many voxels.
MARGIN = 3
MAPS = (CALIBRATED_MAP, "error_probability", "uncertainty", "one_pass", "all_zero")


def binned(uncertainty: np.ndarray, errors: np.ndarray) -> np.ndarray:
    """Sort voxels by their uncertainty into equal bins on [0, 1], both ends included.

    Returns:
        ``(3, bins)``: each bin's number of voxels, their summed uncertainty, and the number of wrong ones.
    """
    values = uncertainty.ravel().astype(np.float64)
    bins = np.minimum((values * _BINS).astype(np.intp), _BINS - 1)
    wrong = np.bincount(bins[errors.ravel()], minlength=_BINS)
    return np.stack([np.bincount(bins, minlength=_BINS), np.bincount(bins, values, _BINS), wrong])


def reliability(bins: np.ndarray) -> np.ndarray:
    """Return the mean uncertainty and the error rate of each bin of `binned` that holds a voxel."""
    return bins[1:, bins[0] > 0] / bins[0, bins[0] > 0]


def uce(uncertainty: np.ndarray, errors: np.ndarray, certain: int = 0, certain_errors: int = 0) -> float:
    """Return the uncertainty calibration error (Laves et al. 2019), over the bins of `binned`.

    Args:
        uncertainty, errors: of the same shape; ``errors`` is boolean.
        certain, certain_errors: how many more voxels have uncertainty 0, and how many of those are wrong.
    """
    _, sums, wrong = binned(uncertainty, errors)
    gaps = sums - wrong
    voxels = uncertainty.size + certain
    gaps[0] -= certain_errors
    return float(np.abs(gaps).sum() / voxels) if voxels else math.nan


def average_precision(uncertainty: np.ndarray, errors: np.ndarray) -> float:
    """Return the average precision of the uncertainty at finding wrong voxels. It is undefined if there are none."""
    return float(average_precision_score(errors, uncertainty)) if errors.any() else math.nan


def auroc(familiar: np.ndarray, unfamiliar: np.ndarray) -> float:
    """Return the chance that an unfamiliar case has the higher badness, with ties as half. Values may be infinite."""
    ranks = stats.rankdata(np.concatenate([unfamiliar, familiar]))[: len(unfamiliar)]
    return float((ranks.sum() - len(ranks) * (len(ranks) + 1) / 2) / (len(familiar) * len(unfamiliar)))


def roc(familiar: np.ndarray, unfamiliar: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the shares of unfamiliar and of familiar cases that pass, as the threshold rises."""
    ranks = stats.rankdata(np.concatenate([familiar, unfamiliar]))
    return roc_curve(np.arange(len(ranks)) < len(familiar), -ranks)[:2]


def at_pass_rate(familiar: np.ndarray, unfamiliar: np.ndarray, rate: float) -> tuple[float, float]:
    """Return the accuracy and false-positive rate at the lowest threshold that ``rate`` of the familiar cases pass.

    Familiar is the positive class, so a false positive is an unfamiliar case that passes. Infinite badness never does.
    """
    threshold = min(np.sort(familiar)[math.ceil(rate * len(familiar) - 1e-9) - 1], np.finfo(float).max)
    missed = int(np.sum(unfamiliar <= threshold))
    right = int(np.sum(familiar <= threshold)) + len(unfamiliar) - missed
    return right / (len(familiar) + len(unfamiliar)), missed / len(unfamiliar)


def risk_coverage(badness: np.ndarray, risk: np.ndarray) -> np.ndarray:
    """Return for each k the mean risk of the k cases of least badness.

    Cases of equal badness share their mean risk, so their order does not matter.
    """
    _, level, counts = np.unique(badness, return_inverse=True, return_counts=True)
    ordered = np.repeat(np.bincount(level, risk) / counts, counts)
    return np.cumsum(ordered) / np.arange(1, len(ordered) + 1)


def aurc(badness: np.ndarray, risk: np.ndarray) -> float:
    """Return the area under the `risk_coverage` curve. Lower is better."""
    return float(risk_coverage(badness, risk).mean())


def spearman(first: np.ndarray, second: np.ndarray) -> float:
    """Return Spearman's rank correlation, which is undefined if either array is constant."""
    if (first == first[0]).all() or (second == second[0]).all():
        return math.nan
    return float(np.corrcoef(stats.rankdata(first), stats.rankdata(second))[0, 1])


def mean(values: np.ndarray) -> float:
    """Return the mean of the values that are not NaN."""
    defined = values[~np.isnan(values)]
    return float(defined.mean()) if len(defined) else math.nan


def paired_p(first: np.ndarray, second: np.ndarray, patients: np.ndarray) -> float:
    """Return the p-value of Wilcoxon's two-sided signed-rank test on each patient's mean difference."""
    gaps = np.array([mean((first - second)[patients == patient]) for patient in np.unique(patients)])
    gaps = gaps[~np.isnan(gaps)]
    if not len(gaps):
        return math.nan
    return float(stats.wilcoxon(gaps).pvalue) if gaps.any() else 1.0


def bootstrap(statistic: Callable[..., float], *cohorts: np.ndarray) -> np.ndarray:
    """Compute the statistic on `RESAMPLES` resamples of whole patients.

    They are the same ones at every call, so that results are paired. One patient alone shows no spread, and gives NaN.

    Args:
        statistic: takes an array of case indices for each cohort.
        cohorts: the patient of each case.
    """
    rng = np.random.default_rng(0)
    grouped = [[np.flatnonzero(patients == patient) for patient in np.unique(patients)] for patients in cohorts]
    if max(map(len, grouped)) < 2:
        return np.full(RESAMPLES, np.nan)

    def resample(cases: Sequence[np.ndarray]) -> np.ndarray:
        return np.concatenate([cases[index] for index in rng.integers(len(cases), size=len(cases))])

    return np.array([statistic(*map(resample, grouped)) for _ in range(RESAMPLES)])


def bootstrap_p(gaps: np.ndarray) -> float:
    """Return the two-sided p-value from the resampled differences of two methods."""
    gaps = gaps[~np.isnan(gaps)]
    return min(2 * (1 + int(min(np.sum(gaps <= 0), np.sum(gaps >= 0)))) / (1 + len(gaps)), 1.0)


class CaseFigures(NamedTuple):
    """How one case's mask and maps fare against its labels.

    Attributes:
        figures: with keys such as ``dice``, ``dice/liver`` and ``uce_near/one_pass``.
        bins: each map's voxels near the structure, `binned`.
    """

    figures: dict[str, float]
    bins: dict[str, np.ndarray]


def case_figures(
    truth: Truth,
    saved: SavedMaps,
    calibrated_error: np.ndarray | None = None,
    structures: Collection[str] | None = None,
) -> CaseFigures:
    """Measure a case's mask and maps against its labels. Voxels that the labels ignore count in no figure.

    The saved maps are 0 outside their box. A policy's ``calibrated_error`` covers the whole scan. With
    ``structures``, the maps are measured near those, and the voxels of the other classes count in no figure of a map.
    """
    names, shape = truth.true.names, truth.true.shape
    errors = np.zeros(shape, bool)
    annotated = np.ones(shape, bool) if truth.ignored is None else ~truth.ignored
    near = np.zeros(shape, bool)
    for name in names if structures is None else structures:
        near.ravel()[np.r_[truth.predicted.voxels(name), truth.true.voxels(name)]] = True
    size = int(np.count_nonzero(annotated))

    def uce_whole(values: np.ndarray, wrong: np.ndarray, all_wrong: int) -> float:
        """Return the `uce` of the whole scan, whose voxels other than these have an uncertainty of 0."""
        return uce(values, wrong, size - values.size, all_wrong - int(np.count_nonzero(wrong)))

    per_class = {}
    for name, saved_class in zip(names, saved.classes, strict=True):
        if structures is not None and name not in structures:
            continue
        wrong = truth.wrong(name)
        voxels = saved.in_scan(saved_class.voxels, shape)
        errors.ravel()[wrong] = True
        kept = truth.annotated(voxels)
        sampled, unperturbed = voxels[saved_class.sampled_mask & kept], voxels[saved_class.one_pass_mask & kept]
        differs = truth.predicted.at(name, voxels) != truth.true.at(name, voxels)
        per_class[name] = {
            "dice": truth.dice(name),
            "drift": truth.dice(name, sampled) - truth.dice(name, unperturbed),
            "volume_drift": len(sampled) / len(unperturbed) - 1 if len(unperturbed) else np.nan,
            "uce_class_std": uce_whole(saved_class.std[kept], differs[kept], len(wrong)),
        }
    figures = {key: mean(np.array([row[key] for row in per_class.values()])) for key in next(iter(per_class.values()))}
    figures |= {f"{key}/{name}": value for name, row in per_class.items() for key, value in row.items()}

    annotated &= near | ~(truth.predicted.any() | truth.true.any())
    size, near = int(np.count_nonzero(annotated)), ndimage.binary_dilation(near, iterations=MARGIN) & annotated
    bins = {}
    for name in MAPS:
        whole = calibrated_error if name == CALIBRATED_MAP else np.zeros(shape, np.float32)
        if whole is None:
            continue
        if name in saved.maps:
            whole[saved.box] = saved.maps[name]
        values, held = whole[near], (whole > 0) & annotated
        figures[f"uce/{name}"] = uce_whole(whole[held], errors[held], int(np.count_nonzero(errors)))
        figures[f"uce_near/{name}"] = uce(values, errors[near])
        figures[f"average_precision_near/{name}"] = average_precision(values, errors[near])
        bins[name] = binned(values, errors[near])
    return CaseFigures(figures, bins)
