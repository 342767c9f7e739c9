"""How well a policy's flag tells bad masks from good ones."""

from collections.abc import Mapping, Sequence

import numpy as np

from monai_unc.runs.records import CaseRecord


def flag_figures(
    records: Sequence[CaseRecord], figures: Mapping[str, np.ndarray], min_dice: float
) -> dict[str, np.ndarray]:
    """For each figure a value for each case, whose mean it is. NaN where a case does not count.

    A mask is bad if its worst class has a Dice under ``min_dice``, or if the case failed.
    """
    dice = [{name: figures[f"dice/{name}"][at] for name in each.classes} for at, each in enumerate(records)]
    worst = np.array([min(each.values(), default=0.0) for each in dice])
    flagged, bad = np.array([float(bool(each.review)) for each in records]), worst < min_dice

    def among(chosen: np.ndarray, values: np.ndarray) -> np.ndarray:
        return np.where(chosen, values, np.nan)

    def over_classes(measure: str, *, only_bad: bool) -> np.ndarray:
        means = np.full(len(records), np.nan)
        for at, record in enumerate(records):
            pairs = [(each.expected, dice[at][name]) for name, each in record.classes.items()]
            pairs = [(expected, true) for expected, true in pairs if true < min_dice or not only_bad]
            known = [(expected, true) for expected, true in pairs if expected]
            values = {
                "known": [float(bool(expected)) for expected, _ in pairs],
                "error": [abs(expected.dice - true) for expected, true in known],
                "covered": [float(each.dice_interval[0] <= true <= each.dice_interval[1]) for each, true in known],
            }[measure]
            means[at] = np.mean(values) if values else np.nan
        return means

    return {
        "bad masks flagged": among(bad, flagged),
        "good masks flagged": among(~bad, flagged),
        "share to review": flagged,
        "worst Dice of flagged cases": among(flagged > 0, worst),
        "worst Dice of unflagged cases": among(flagged == 0, worst),
        "expected Dice: mean error": over_classes("error", only_bad=False),
        "expected Dice: mean error on bad classes": over_classes("error", only_bad=True),
        "interval covers": over_classes("covered", only_bad=False),
        "interval covers bad classes": over_classes("covered", only_bad=True),
        "bad classes with an expected Dice": over_classes("known", only_bad=True),
    }


def decision_figures(flagged: np.ndarray, decisions: np.ndarray) -> dict[str, np.ndarray]:
    """As `flag_figures`, with a reviewer's decision about each case in the place of its labels."""
    bad = decisions != "accept"
    return {
        "bad masks flagged": np.where(bad, flagged, np.nan),
        "rejected masks flagged": np.where(decisions == "reject", flagged, np.nan),
        "accepted masks flagged": np.where(bad, np.nan, flagged),
        "flagged masks that were bad": np.where(flagged, bad, np.nan),
        "unflagged masks that were bad": np.where(flagged, np.nan, bad),
    }
