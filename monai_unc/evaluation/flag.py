"""How well the flag tells bad masks from good ones."""

from collections.abc import Mapping, Sequence

import numpy as np
from scipy import stats

from monai_unc.runs.evaluation import Estimate
from monai_unc.runs.records import CaseRecord, Expected


def share(among: np.ndarray, counted: np.ndarray) -> Estimate:
    """Count some of the chosen cases, and give their share with its exact (Clopper-Pearson) 95% interval."""
    count, total = int(np.sum(among & counted)), int(np.sum(among))
    if not total:
        return Estimate(value=None, low=None, high=None, count=0, total=0)
    low, high = stats.binomtest(count, total).proportion_ci()
    return Estimate(value=count / total, low=low, high=high, count=count, total=total)


def flag_figures(
    records: Sequence[CaseRecord], figures: Mapping[str, np.ndarray], min_dice: Mapping[str, float]
) -> tuple[dict[str, Estimate], dict[str, np.ndarray]]:
    """Measure the flag against labels. A mask is bad if a class is under its ``min_dice``, or if the case failed.

    Returns:
        The shares of cases; and for each further figure a value for each case, which is NaN where it does not count.
    """
    classes = [
        [(figures[f"dice/{name}"][at], min_dice[name], found.expected) for name, found in record.classes.items()]
        for at, record in enumerate(records)
    ]
    bad_classes = [[(dice, lowest, known) for dice, lowest, known in case if dice < lowest] for case in classes]
    worst = np.array([min((dice for dice, _, _ in case), default=0.0) for case in classes])
    flagged = np.array([bool(record.review) for record in records])
    bad = np.array([bool(wrong) or not case for case, wrong in zip(classes, bad_classes, strict=True)])
    everyone = np.ones(len(records), bool)
    shares = {
        "bad masks flagged": share(bad, flagged),
        "good masks flagged": share(~bad, flagged),
        "share to review": share(everyone, flagged),
        "bad masks among the unflagged": share(~flagged, bad),
        "scans that pass with a bad mask": share(everyone, bad & ~flagged),
    }
    by_case = {
        "worst Dice of flagged cases": np.where(flagged, worst, np.nan),
        "worst Dice of unflagged cases": np.where(flagged, np.nan, worst),
    }
    for suffix, cases in {"": classes, " on bad classes": bad_classes}.items():
        by_case[f"expected Dice: mean error{suffix}"] = np.array([_mean_error(case) for case in cases])
    for name, cases in {"interval covers": classes, "interval covers bad classes": bad_classes}.items():
        covered = [
            known.dice_interval[0] <= dice <= known.dice_interval[1]
            for case in cases
            for dice, _, known in case
            if known
        ]
        shares[name] = _share_of(covered)
    shares["bad classes with an expected Dice"] = _share_of([bool(known) for case in bad_classes for *_, known in case])
    return shares, by_case


def _share_of(answers: Sequence[bool]) -> Estimate:
    return share(np.ones(len(answers), bool), np.array(answers, bool))


def _mean_error(classes: Sequence[tuple[float, float, Expected | None]]) -> float:
    errors = [abs(known.dice - dice) for dice, _, known in classes if known]
    return float(np.mean(errors)) if errors else np.nan


def decision_figures(flagged: np.ndarray, decisions: np.ndarray) -> dict[str, Estimate]:
    """Measure the flag against a reviewer's decision about each case."""
    bad = decisions != "accept"
    return {
        "bad masks flagged": share(bad, flagged),
        "rejected masks flagged": share(decisions == "reject", flagged),
        "accepted masks flagged": share(~bad, flagged),
        "flagged masks that were bad": share(flagged, bad),
        "unflagged masks that were bad": share(~flagged, bad),
    }
