"""From the risk of each class to the flag: under a policy, and by the built-in estimate where there is none.

`Verdict` is what every rule returns, the plain rule included.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from scipy.special import expit, logit

from monai_unc.quality.built_in import BUILT_IN, FOR_GIVEN_MASKS, as_dice, log_odds, log_score
from monai_unc.quality.checks import IMAGE_KINDS, Check, as_finding, feature_distance, run_checks, worth_naming
from monai_unc.quality.evidence import FEATURES, Evidence, Reference, RiskModel, patient_shares, patients_of
from monai_unc.quality.limits import MIN_DICE
from monai_unc.quality.risk import DiceEstimate, Pool, Regression
from monai_unc.records.results import CaseRecord, ClassRecord, Expected, Finding

if TYPE_CHECKING:  # a policy is fitted with this module
    from monai_unc.quality.policy import Policy

#: The share of true values that an interval should hold.
COVERAGE = 0.9
#: With fewer labelled cases such an interval is the whole range.
FEWEST_LABELLED = 9
#: How far such an interval of a logistic distribution reaches to each side, in units of the distribution's scale.
LOGISTIC_REACH = logit(0.5 + COVERAGE / 2)
#: The least risk of a mask that cannot be judged.
_NOT_JUDGED = 0.5

#: A mask with this risk is flagged, whether or not the miss rate calls for it.
ALWAYS_FLAGGED = 0.25
#: Beyond the first deviations an image is treated as unfamiliar, even if one calibration scan was odder still. From the
#: second on, its mask cannot be judged.
_ODD_IMAGE, _FAR_OUT = 3.0, 12.0
#: On an unfamiliar image a model is surer than it should be, so the estimate is lowered and its interval widened.
_UNFAMILIAR_SHIFT, _UNFAMILIAR_WIDENING = 0.2, 1.6
#: Labels of familiar scans say little of it, so they may make its estimate only this much better than the built-in one.
_UNFAMILIAR_CREDIT = 1.0
#: How many classes a case names, and how many with a lower risk than `ALWAYS_FLAGGED` it flags.
_MOST_NAMED = 5
_VOLUME_SCORES, _LEAST_VOLUME_SCALE = ("pairwise_dice", "soft_dice"), 0.02


class ClassVerdict(NamedTuple):
    """What a rule says of one class. The fields are named as in the class's record, and None where it cannot say."""

    review: bool | None = None
    risk: float | None = None
    expected: Expected | None = None


@dataclass(frozen=True)
class Verdict:
    """What a rule says of one case.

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
        classes = {name: verdict._replace(expected=None) for name, verdict in self.classes.items()}
        return replace(self, classes=classes).flagging(findings)

    def flagging(self, findings: Sequence[Finding]) -> "Verdict":
        """Flag the case and the classes that these findings name. Those get no Dice, and at least an even risk."""
        if not findings:
            return self
        classes = dict(self.classes)
        for name in filter(None, (finding.class_name for finding in findings)):
            classes[name] = ClassVerdict(True, max(classes.get(name, ClassVerdict()).risk or 0, _NOT_JUDGED))
        scores = self.scores | {"risk": max(self.scores.get("risk") or 0, _NOT_JUDGED)}
        return replace(self, review=True, findings=[*findings, *self.findings], scores=scores, classes=classes)

    def at_least(self, other: "Verdict") -> "Verdict":
        """Add another verdict's flags and higher risks, for the classes that have no expected Dice from labels."""
        classes, added = dict(self.classes), set()
        stated = {finding.class_name for finding in self.findings if finding.kind == "at_risk"}
        for name, theirs in other.classes.items():
            ours = classes.get(name, ClassVerdict())
            if ours.expected is None:
                risk = max(ours.risk or 0, theirs.risk or 0)
                classes[name] = ours._replace(review=theirs.review or ours.review, risk=risk)
                was_flagged = self.review if ours.review is None else ours.review  # the plain rule flags whole cases
                if theirs.review and (not was_flagged or (name in stated and risk != ours.risk)):
                    added.add(name)
        findings = [finding for finding in other.findings if finding.class_name in added]
        named = {finding.class_name for finding in findings}
        findings[:0] = [found for found in self.findings if found.kind != "at_risk" or found.class_name not in named]
        findings.sort(key=lambda finding: finding.kind in IMAGE_KINDS)
        risks = [self.scores.get("risk"), *(verdict.risk for verdict in classes.values())]
        scores = self.scores | {"risk": max((risk for risk in risks if risk is not None), default=None)}
        return Verdict(bool(added) or self.review, self.unfamiliar, findings, scores, classes)


def by_built_in(record: CaseRecord, min_dice_of: Callable[[str], float] = lambda _name: MIN_DICE) -> Verdict:
    """Judge a case by the built-in estimate. A mask is never called fine, so ``review`` is true or None.

    A given mask has a risk also for a class that it lacks and the model finds. One that equals the model's own is
    flagged where that would be, and has no risk elsewhere, which would read as the outcome of a check.
    """
    is_unchecked = any(finding.kind == "not_checked" for finding in record.findings)
    is_given = record.provenance.given_masks and not is_unchecked
    classes, findings = {}, {}
    for name, class_record in record.classes.items():
        if not (class_record.voxels or is_given):
            continue
        risk = _built_in_risk(class_record, min_dice_of(name), is_given=is_given)
        agreement = class_record.score("soft_dice")
        if is_given:
            # If the model is unstable the risk may be low, as the fault may be the model's. Only a person can tell.
            if risk is not None and (risk >= ALWAYS_FLAGGED or (agreement or 0) < min_dice_of(name)):
                findings[name] = Finding(kind="disagreement", class_name=name, value=agreement)
        elif _is_lost_in_samples(class_record) and (risk or 0) < _NOT_JUDGED:
            risk, findings[name] = _NOT_JUDGED, Finding(kind="lost_in_samples", class_name=name)
        elif risk is not None and risk >= ALWAYS_FLAGGED:
            findings[name] = Finding(
                kind="at_risk", class_name=name, measure="built_in", value=risk, typical=min_dice_of(name)
            )
        if risk is not None and (name in findings or not is_unchecked):
            classes[name] = ClassVerdict(review=name in findings or None, risk=risk)
    risks = {name: verdict.risk or 0.0 for name, verdict in classes.items()}
    named = [findings[name] for name in sorted(findings, key=risks.__getitem__, reverse=True)[:_MOST_NAMED]]
    return Verdict(bool(findings) or None, None, named, {"risk": max(risks.values(), default=None)}, classes)


def _built_in_risk(class_record: ClassRecord, min_dice: float, *, is_given: bool) -> float | None:
    """Return the chance of a Dice under ``min_dice``, or None if a score that it needs is undefined."""
    weights = FOR_GIVEN_MASKS if is_given else BUILT_IN
    odds = weights.estimate({name: log_score(name, class_record.score(name)) for name in weights.scores})
    return float(expit((odds - log_odds(min_dice)) / weights.spread)) if np.isfinite(odds) else None


def _is_lost_in_samples(class_record: ClassRecord) -> bool:
    """Whether the samples mostly lack a class of the mask. Its scores then look good, as empty samples agree.

    If half of the samples or more are empty, their volumes' ``cv`` is at least 1, or undefined. A score that the record
    does not hold at all shows nothing.
    """
    scores = class_record.model_extra or {}
    return None in scores.values() or scores.get("cv", 0) >= 1


def regression_of(model: RiskModel, pool: Pool, cases: Sequence[Reference]) -> Regression:
    """Fit the regression. The pool holds these cases, and may end with a new one."""
    dice = np.full(pool.present.shape, np.nan)
    for row, case in zip(dice, cases, strict=False):
        row[:] = [case.outcomes[name].dice if name in case.outcomes else np.nan for name in pool.names]
    patients = [*patients_of(cases), object()][: len(dice)]
    built_in = pool.built_in_estimates(model.weights, scores_are_on_scale=model.scores_are_on_scale)
    was_bad = [*(case.is_bad(model) for case in cases), None][: len(dice)]
    return Regression(pool, built_in, dice, was_bad, patients, model)


def by_risk(policy: "Policy", record: CaseRecord, evidence: Evidence, others: list[Reference]) -> Verdict:
    """Judge a case by a policy's risk model. ``others`` are the policy's cases, less this one's patient."""
    model = policy.risk
    assert model is not None
    members = [case.evidence for case in others if case.evidence]
    checks = run_checks(members, evidence, policy.scores, is_member=len(others) < len(policy.cases))
    p_value, unfamiliar = _unfamiliar(checks, patients_of(policy.cases), patients_of(others), policy.false_alarm)
    pool = Pool.of([*members, evidence], checks)
    new = len(members)  # this case's place in the pool
    regression = regression_of(model, pool, others)
    estimate = regression.estimate(new)
    oddness = max(check.deviations[-1] for check in checks if check.kind in IMAGE_KINDS)
    if is_odd := bool(unfamiliar or oddness > _ODD_IMAGE):
        odds = np.maximum(estimate.odds + _UNFAMILIAR_SHIFT, regression.built_in[new] - _UNFAMILIAR_CREDIT)
        estimate = DiceEstimate(odds, estimate.widening * _UNFAMILIAR_WIDENING)
    margins = dict(zip(pool.names, regression.margins(new, estimate), strict=True))
    chances = expit(regression.margins(new, estimate.shifted(model.review_shift), model.unit_shift) / model.spread)
    risks = {name: float(chances[pool.names.index(name)]) for name in record.classes}

    threshold = regression.threshold(new, model.miss_rate) if model.miss_rate else np.inf
    flagged = [
        name
        for place, name in enumerate(sorted(record.classes, key=margins.__getitem__, reverse=True))
        if risks[name] >= ALWAYS_FLAGGED or (margins[name] >= threshold and place < _MOST_NAMED)
    ]
    classes = {}
    for name, class_record in record.classes.items():
        column = pool.names.index(name)
        seems_good = as_dice(estimate.odds[column]) >= model.min_dice_of(name)
        is_alarm_alone = pool.alarms[new, column] >= 0 and seems_good  # the regression does not see what is wrong
        expectation = None
        if name in model.volume_errors and class_record.voxels and not is_alarm_alone:
            expectation = _expected(
                model, name, record, estimate.odds[column], estimate.widening[column], is_odd=is_odd
            )
        classes[name] = ClassVerdict(review=name in flagged, risk=risks[name], expected=expectation)

    findings = [finding for name in flagged[:_MOST_NAMED] for finding in _explain(name, model, risks, record, checks)]
    verdict = Verdict(
        review=bool(flagged),
        unfamiliar=bool(unfamiliar),
        findings=[*findings, *(as_finding(check, record) for check in unfamiliar)],
        scores={"risk": max(risks.values()), FEATURES: feature_distance(checks), "p_value": p_value},
        classes=classes,
    )
    return verdict.not_judged([Finding(kind="far_out")]) if oddness >= _FAR_OUT else verdict


def _expected(
    model: RiskModel, name: str, record: CaseRecord, odds: float, widening: float, *, is_odd: bool
) -> Expected:
    """Give the Dice the interval of the logistic distribution from which the risk comes, and the volume its own.

    Args:
        is_odd: the image is unfamiliar, so the model is surer than it should be.
    """
    class_record, reach = record.classes[name], model.spread * widening * LOGISTIC_REACH
    dice, lowest, highest = (float(as_dice(odds + step)) for step in (0, reach, -reach))
    voxel_ml = record.voxel_ml
    scale = volume_scale({score: class_record.score(score) for score in _VOLUME_SCORES})
    log_ratios = np.multiply(model.volume_errors[name], scale * (_UNFAMILIAR_WIDENING if is_odd else 1))
    ratios = np.exp([*log_ratios, np.mean(log_ratios)])
    low, high, likeliest = np.maximum((class_record.voxels + 1) * ratios - 1, 0).tolist()
    return Expected(
        dice=dice,
        dice_interval=(lowest, highest),
        voxels_interval=(low, high),
        volume_ml=None if voxel_ml is None else likeliest * voxel_ml,
        volume_ml_interval=None if voxel_ml is None else (low * voxel_ml, high * voxel_ml),
    )


def volume_scale(scores: Mapping[str, float | None]) -> float:
    """Return the unit of the errors in a class's log volume: how far its pairwise and soft Dice fall short of 1."""
    return max(sum(1 - (scores.get(name) or 0) for name in _VOLUME_SCORES), _LEAST_VOLUME_SCALE)


def _explain(
    name: str, model: RiskModel, risks: dict[str, float], record: CaseRecord, checks: Sequence[Check]
) -> list[Finding]:
    """Say why a class is flagged: its risk, and the checks that stand out."""
    of_class = [check for check in checks if check.class_name == name]
    presence = next(check for check in of_class if check.kind in ("missing", "unexpected"))
    if not record.classes[name].voxels:
        return [Finding(kind="missing" if risks[name] > 0.5 else "maybe_missed", class_name=name)]
    further = model.in_units(name, flat=record.voxel_ml is None) or None
    at_risk = Finding(
        kind="at_risk", class_name=name, value=risks[name], typical=model.min_dice_of(name), usual=further
    )
    is_alone = presence.values.sum() == 1
    named = worth_naming([check for check in of_class if check is not presence or is_alone])
    return [at_risk, *(as_finding(check, record) for check in named)]


def _unfamiliar(
    checks: Sequence[Check], everyone: Sequence[Hashable], others: Sequence[Hashable], false_alarm: float
) -> tuple[float, list[Check]]:
    """Give the image's p-value, and the checks that make it unfamiliar. No check of the mask has a say in these."""
    of_the_image = [check for check in checks if check.kind in IMAGE_KINDS]
    largest = np.max([check.deviations for check in of_the_image], axis=0)
    shares = patient_shares(others)

    def p_value(deviation: float) -> float:
        return float(1 + shares[largest[:-1] >= deviation].sum()) / (1 + len(set(everyone)))

    return p_value(largest[-1]), [check for check in of_the_image if p_value(check.deviations[-1]) <= false_alarm]
