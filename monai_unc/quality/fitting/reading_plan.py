"""Fitting a policy's risk to its calibration cases, and telling the user what it will ask of them."""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np
from pydantic import BaseModel, Field
from scipy.special import betaincinv, expit, log_expit

from monai_unc.quality.built_in import BUILT_IN, Weights, holds_for
from monai_unc.quality.checks import run_checks
from monai_unc.quality.evidence import Reference, RiskModel, count_patients, patients_of
from monai_unc.quality.limits import MIN_DICE, Limits
from monai_unc.quality.risk import DiceEstimate, Pool, Regression, allowed_misses, miss_threshold
from monai_unc.quality.rule import ALWAYS_FLAGGED, COVERAGE, FEWEST_LABELLED, regression_of, volume_scale
from monai_unc.quality.wording import percent

#: The mean size of a logistic error, in units of its scale.
MEAN_LOGISTIC_ERROR = 2 * math.log(2)
_LEAST_SPREAD = 0.05


@dataclass(frozen=True)
class ReadingPlan:
    """How the calibration scans fare, each judged without the labels of its own patient. Arrays have one entry each.

    Attributes:
        patients: how many have labels, or were read in their place.
        all_patients: how many the scans are of.
        model_fails: as in `Policy`.
        lowest_risk: from about which a mask is flagged.
    """

    flagged: np.ndarray
    labelled: np.ndarray
    bad: np.ndarray
    patients: int
    lowest_risk: float
    miss_rate: float | None
    all_patients: int
    model_fails: bool = False

    def sentences(self) -> list[str]:
        """Say how many new scans the user should expect to read, and how many bad masks may pass."""
        flagged, scans = int(self.flagged.sum()), len(self.flagged)
        low, high = share_interval(flagged / scans, self.all_patients)
        lines = [
            f"Expect to read about {flagged / scans:.0%} of new scans ({low:.0%} to {high:.0%}): "
            f"those with a risk of about {percent(self.lowest_risk)} or more."
        ]
        if self.patients:
            bad, missed, labelled = self.bad.sum(), np.sum(self.bad & ~self.flagged), self.labelled.sum()
            lines.insert(
                0, f"The model's mask was bad in {bad} of the {labelled} labelled scans ({bad / labelled:.0%})."
            )
            if self.model_fails:
                return [
                    lines[0],
                    "The model fails on scans like these, so this policy passes no mask. Expect to read about 100% "
                    "of new scans. Use a better model, or a lower --min-dice if such masks are good enough for you.",
                ]
            if bad:
                lines.append(
                    f"Judged as new scans would be, {bad - missed} of those {bad} bad masks were flagged, "
                    f"and {missed} slipped through."
                )
        if self.miss_rate is None:
            return lines
        lower = [rate for rate in (0.1, 0.05, 0.02, 0.01, 0.005, 0.001) if rate < self.miss_rate][:2]
        needs = " and ".join(f"{100 * rate:g}% needs {patients_needed(rate)}" for rate in lower)
        rate = f"{100 * self.miss_rate:g}%"
        lines.append(f"On average, at most {rate} of new scans like these will pass unflagged with a bad mask.")
        if lower:
            lines.append(f"That rests on {self.patients} labelled patients. A miss rate of {needs}.")
        return lines


def patients_needed(rate: float, always_flagged: int = 0) -> int:
    """Return the fewest calibration patients from which a conformal rule can promise this rate.

    Args:
        always_flagged: how many of them use up a part of the rate whatever the threshold, as empty masks do.
    """
    return math.ceil((1 + always_flagged) / Fraction(str(rate))) - 1


def fit_risk(
    cases: Sequence[Reference],
    scores: Sequence[str],
    weights: Weights,
    *,
    scores_are_on_scale: bool,
    limits: Limits,
    miss_rate: float | None,
) -> tuple[RiskModel, ReadingPlan]:
    """Measure how far the estimates are off on patients that they have not seen, and what the flag then does."""
    members = [case.evidence for case in cases if case.evidence]
    pool = Pool.of(members, run_checks(members[:-1], members[-1], scores, is_member=True))
    model = RiskModel(
        weights=weights,
        scores_are_on_scale=scores_are_on_scale,
        **dict(limits),
        miss_rate=miss_rate,
        spread=weights.spread,
    )
    regression = regression_of(model, pool, cases)
    estimates = [regression.estimate(member) for member in range(len(cases))]
    if regression.has_dice:
        errors = np.concatenate([regression.errors(member, estimate) for member, estimate in enumerate(estimates)])
        # The built-in spread counts as two more masks, so that a few lucky ones do not make the policy too sure.
        spread = (np.abs(errors).sum() / MEAN_LOGISTIC_ERROR + 2 * weights.spread) / (len(errors) + 2)
        model.spread = max(float(spread), _LEAST_SPREAD)
        model.volume_errors = _volume_errors(cases, pool)
        if limits.has_units:
            model.unit_shift = _likeliest(
                regression, model, lambda shift: _worst_margins(regression, estimates, 0, shift)
            )
    elif regression.labelled.any():
        model.review_shift = _likeliest(regression, model, lambda shift: _worst_margins(regression, estimates, shift))
        if round(regression.shares.sum()) < FEWEST_LABELLED:  # so few may raise the risk, but cannot vouch for it
            model.review_shift = max(model.review_shift, 0.0)
    return model, _plan(model, regression, estimates, patients_of(cases))


class _StoredCases(BaseModel):
    cases: list[Reference] = Field(min_length=1)
    scores: list[str]
    recipe: dict[str, Any]
    min_dice: float | None = Field(default=None, gt=0, lt=1)


def fit_stored_cases(content: Mapping[str, Any]) -> dict[str, Any]:
    """Give the fields ``cases`` and ``risk`` for a stored policy that has its cases' evidence, but no risk model.

    Nothing says which of its scans are of one patient, so it promises no miss rate.
    """
    stored = _StoredCases.model_validate(content)
    cases, lowest = stored.cases, stored.min_dice or MIN_DICE
    if not all(case.evidence for case in cases):
        return {}
    limits = Limits(min_dice={name: lowest for case in cases if case.evidence for name in case.evidence.masks.classes})
    if sum(case.is_labelled for case in cases) < FEWEST_LABELLED:
        cases = [case.without_outcomes(limits) for case in cases]
    is_on_scale = holds_for(stored.recipe)
    risk, _ = fit_risk(cases, stored.scores, BUILT_IN, scores_are_on_scale=is_on_scale, limits=limits, miss_rate=None)
    return {"cases": cases, "risk": risk}


def _worst_margins(
    regression: Regression, estimates: Sequence[DiceEstimate], shift: float = 0.0, unit_shift: float = 0.0
) -> np.ndarray:
    """Give each member the margin of its worst class."""
    return np.array(
        [regression.margins(member, found.shifted(shift), unit_shift).max() for member, found in enumerate(estimates)]
    )


def _likeliest(regression: Regression, model: RiskModel, margins: Callable[[float], np.ndarray]) -> float:
    """Find the shift under whose ``margins`` it is likeliest that just the bad masks were bad, held towards 0."""

    def surprise(shift: float) -> float:
        logits = margins(shift).clip(-10, 10) / model.spread
        return shift**2 / 2 - float(regression.shares @ log_expit(np.where(regression.bad, logits, -logits)))

    return round(min(np.linspace(-3, 10, 131).tolist(), key=surprise), 1)


def _volume_errors(cases: Sequence[Reference], pool: Pool) -> dict[str, tuple[float, float]]:
    """Find for each class the range around its median error that holds a further one with a chance of `COVERAGE`."""
    ranges = {}
    for column, name in enumerate(pool.names):
        having = [case for member, case in enumerate(cases) if name in case.outcomes and pool.present[member, column]]
        errors = [
            case.outcomes[name].log_volume_ratio / volume_scale(case.evidence.class_scores[name])
            for case in having
            if case.evidence
        ]
        if count_patients(having) >= FEWEST_LABELLED:
            centre = float(np.median(errors))
            distances = [abs(error - np.median(np.delete(errors, place))) for place, error in enumerate(errors)]
            reach = float(sorted(distances)[math.ceil(COVERAGE * (len(errors) + 1)) - 1])
            ranges[name] = centre - reach, centre + reach
    return ranges


def _plan(
    model: RiskModel, regression: Regression, estimates: Sequence[DiceEstimate], patients: list[Hashable]
) -> ReadingPlan:
    """Flag each calibration scan by the threshold that the other patients' bad masks set."""
    bad, shares = regression.bad, regression.shares
    margins = _worst_margins(regression, estimates)
    risks = expit(_worst_margins(regression, estimates, model.review_shift, model.unit_shift) / model.spread)

    def threshold(without: Hashable) -> float:
        if model.miss_rate is None:
            return np.inf
        other_bad = bad & [patient != without for patient in patients]
        return miss_threshold(margins[other_bad], shares[other_bad], allowed_misses(model.miss_rate, shares.sum()))

    flagged = (risks >= ALWAYS_FLAGGED) | (margins >= [threshold(patient) for patient in patients])
    lowest_risk = min(ALWAYS_FLAGGED, float(expit((threshold(None) + model.review_shift) / model.spread)))
    if model.has_units:  # the risk then no longer follows from the margin alone
        lowest_risk = float(risks[flagged].min(initial=ALWAYS_FLAGGED))
    labelled = round(shares.sum())
    return ReadingPlan(flagged, regression.labelled, bad, labelled, lowest_risk, model.miss_rate, len(set(patients)))


def share_interval(share: float, patients: int) -> tuple[float, float]:
    """Give a share of scans the exact (Clopper-Pearson) 95% interval that it would have with one scan a patient."""
    count, rest = share * patients, (1 - share) * patients
    low = betaincinv(count, rest + 1, 0.025) if count else 0
    return float(low), float(betaincinv(count + 1, rest, 0.975) if rest else 1)
