"""What a rule says of one case."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy.special import logit

from monai_unc.runs.records import Agreement, ClassRecord, Expected, Finding

#: The share of true values that an interval should hold.
COVERAGE = 0.9
#: With fewer labelled cases such an interval is the whole range.
FEWEST_LABELLED = 9
#: How far such an interval of a logistic distribution reaches to each side, in units of the distribution's scale.
LOGISTIC_REACH = logit(0.5 + COVERAGE / 2)
#: The least risk of a mask that cannot be judged.
_NOT_JUDGED = 0.5


class Interval(NamedTuple):
    estimate: float
    low: float
    high: float


def log_ratio(true_voxels: int, voxels: int) -> float:
    return float(np.log1p(true_voxels) - np.log1p(voxels))


def expected(dice: Interval, log_ratios: np.ndarray, found: ClassRecord, voxel_ml: float | None) -> Expected:
    """Put a class's expectations together. ``log_ratios`` are the ends of the interval for `log_ratio`."""
    low, high = np.maximum((found.voxels + 1) * np.exp(log_ratios) - 1, 0).tolist()
    return Expected(
        dice=dice.estimate,
        dice_interval=(dice.low, dice.high),
        voxels_interval=(low, high),
        volume_ml_interval=None if voxel_ml is None else (low * voxel_ml, high * voxel_ml),
    )


class ClassVerdict(NamedTuple):
    """Each is named as its field in the class's record, and is None where the rule cannot say."""

    review: bool | None = None
    risk: float | None = None
    expected: Expected | None = None
    expected_agreement: Agreement | None = None


@dataclass(frozen=True)
class Verdict:
    """
    Attributes:
        review: the mask may be bad, or cannot be judged. Only a policy can say that it need not be looked at.
        unfamiliar: the image differs from the calibration scans. None without a policy, or without an image.
        scores: those that a rule adds, ``risk`` among them.
    """

    review: bool | None
    unfamiliar: bool | None
    findings: list[Finding]
    scores: dict[str, float | None]
    classes: dict[str, ClassVerdict]

    def not_judged(self, findings: Sequence[Finding]) -> "Verdict":
        """Flag the case because of these findings, under which no Dice is expected and the risk is at least even."""
        named = {finding.class_name for finding in findings}
        classes = {
            name: ClassVerdict(True, max(found.risk or 0, _NOT_JUDGED))
            if name in named
            else ClassVerdict(found.review, found.risk)
            for name, found in self.classes.items()
        }
        scores = self.scores | {"risk": max(self.scores.get("risk") or 0, _NOT_JUDGED)}
        return replace(self, review=True, findings=[*findings, *self.findings], scores=scores, classes=classes)
