"""The plain rule, which ``--scores`` asks for and which all policies of format 1 follow.

It flags a case whose mean scores or image are more unusual than those of all but a few calibration cases. With labels,
`expectation` estimates a class's Dice and volume by ridge regression with conformal intervals. Where a model fails
often, failure is not unusual, so `with_risks` adds the flags that the policy's own evidence calls for. Policies of
format 2 use those two as well. `scales_of` gives the report the calibration scores and thresholds of any policy.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from scipy.special import expit

from monai_unc.metrics.scores import SCORES
from monai_unc.quality.checks import (
    MOST_FINDINGS,
    UNDEFINED,
    deviations,
    feature_extremities,
    log_badness,
    p_value,
    run_checks,
    score_at,
    score_extremity,
    usually_present,
)
from monai_unc.quality.policy import FEATURES, Policy, Reference
from monai_unc.quality.rule import COVERAGE, FEWEST_LABELLED, LOGISTIC_REACH, ClassVerdict, Interval, Verdict, expected
from monai_unc.records.results import CaseRecord, ClassRecord, Expected, Finding

#: A mask further out than this is unlike those that the labelled cases can speak for.
ORDINARY_DEVIATIONS = 3.0

_RIDGE = 10.0
_DICE_CANDIDATES = np.linspace(0, 1, 2001)
_LOG_RATIO_CANDIDATES = np.sinh(np.linspace(-8, 8, 4001)) / 64  # fine near 0, and out to a ratio of 10^10


def by_plain_rule(
    policy: Policy, record: CaseRecord, features: Mapping[str, np.ndarray], others: list[Reference]
) -> Verdict:
    """Judge a case by the plain rule. ``others`` are the policy's cases, less this one if it is among them."""
    scores, findings = _compare(policy, record, features, others)
    if FEATURES in policy.scores:
        findings += _not_comparable([case for case in others if not case.empty], features)
    classes = {
        name: ClassVerdict(expected=None if findings else expectation(name, class_record, record.voxel_ml, others))
        for name, class_record in record.classes.items()
    }
    unfamiliar = any(finding.kind != "unstable" for finding in findings)
    verdict = Verdict(bool(findings), unfamiliar, findings, scores, classes)
    return with_risks(verdict, policy, record, others)


def _not_comparable(scored: list[Reference], features: Mapping[str, np.ndarray]) -> list[Finding]:
    """Make a finding for each block of features that no calibration case has in this form, or that is not finite."""
    findings = []
    for name in dict.fromkeys([*features, *(name for case in scored for name in case.features)]):
        values = features.get(name, np.zeros(0))
        lengths = {len(case.features.get(name, ())) for case in scored}
        if (len(values) not in lengths and any(lengths)) or not np.isfinite(values).all():
            findings.append(Finding(kind="not_comparable", measure=name))
    return findings


def _compare(
    policy: Policy, record: CaseRecord, features: Mapping[str, np.ndarray], others: list[Reference]
) -> tuple[dict[str, float | None], list[Finding]]:
    """Rank the case among the others, and return the scores that this adds and a finding for each unusual value."""
    scored = [case for case in others if not case.empty]
    pool = [*(case.scores for case in scored), record.scores]
    pools = {name: [scores.get(name) for scores in pool] for name in policy.scores if name != FEATURES}
    sampled = {name: score_extremity(name, values) for name, values in pools.items()}
    unfamiliar = _unfamiliarity(scored, features) if FEATURES in policy.scores else {}
    extremity = np.max([np.full(len(scored) + 1, -UNDEFINED), *sampled.values(), *unfamiliar.values()], axis=0)

    def rank(values: np.ndarray) -> float:
        return p_value(values[-1], extremity[:-1], len(others) - len(scored))

    findings = [
        _unstable_finding(name, pools[name]) for name, values in sampled.items() if rank(values) <= policy.false_alarm
    ]
    findings += [
        Finding(kind="unfamiliar", measure=name, value=values[-1], usual=[values[:-1].min(), values[:-1].max()])
        for name, values in unfamiliar.items()
        if rank(values) <= policy.false_alarm
    ]
    distance = max((float(values[-1]) for values in unfamiliar.values()), default=None)
    return {FEATURES: distance, "extremity": float(extremity[-1]), "p_value": rank(extremity)}, findings


def _unfamiliarity(scored: list[Reference], features: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """Return the `feature_extremities` of the calibration cases and the new one, for the blocks that all share.

    Blocks of unequal length, as of grey and colour pictures in one cohort, cannot be compared.
    """
    blocks = {
        name: np.array([*(case.features[name] for case in scored), values], dtype=np.float32).astype(float)
        for name, values in features.items()
        if np.isfinite(values).all() and all(len(case.features.get(name, ())) == len(values) for case in scored)
    }
    return feature_extremities(blocks)


def _unstable_finding(name: str, pool: list[float | None]) -> Finding:
    """State an unusual score beside the calibration cases' range. The case's own value is the pool's last."""
    usual = [value for value in pool[:-1] if value is not None]
    if pool[-1] is None or not usual:
        return Finding(kind="unstable", measure=name)
    return Finding(
        kind="unstable", measure=name, value=pool[-1], usual=[min(usual), max(usual)], typical=float(np.median(usual))
    )


def predictors(class_record: ClassRecord) -> list[float | None]:
    """Return the values from which a class's Dice and volume are predicted, with None for an undefined score."""
    scaled = [log_badness(name, [class_record.score(name)])[0] for name in ("fiu_od", "pairwise_dice", "soft_dice")]
    return [*(None if np.isnan(value) else float(value) for value in scaled), float(np.log1p(class_record.voxels))]


def _residual_maker(inputs: np.ndarray) -> np.ndarray:
    """Return the matrix that turns targets into the leave-one-out residuals of ridge regression."""
    undefined = np.isnan(inputs)
    means = np.nansum(inputs, axis=0) / np.maximum((~undefined).sum(axis=0), 1)
    columns = np.column_stack([np.where(undefined, means, inputs), undefined.any(axis=1)])
    columns = (columns - columns.mean(axis=0)) / np.maximum(columns.std(axis=0), 1e-9)
    hat = 1 / len(inputs) + columns @ np.linalg.solve(
        columns.T @ columns + _RIDGE * np.eye(columns.shape[1]), columns.T
    )
    return (np.eye(len(inputs)) - hat) / (1 - hat.diagonal())[:, None]


def explained(inputs: np.ndarray, targets: np.ndarray) -> float:
    """Return the leave-one-out R²: the share of the squared error of guessing the mean that the regression removes."""
    guessing = np.sum(((targets - targets.mean()) * len(targets) / (len(targets) - 1)) ** 2)
    return float(1 - np.sum((_residual_maker(inputs) @ targets) ** 2) / guessing) if guessing > 0 else 0.0


def conformal_interval(inputs: np.ndarray, targets: np.ndarray, candidates: np.ndarray) -> Interval:
    """Estimate the last row's target, with its full conformal interval.

    The interval spans the candidates that, as that target, would not leave it among the worst tenth of residuals. This
    covers at least 90% of exchangeable cases, however badly the regression fits.

    Args:
        inputs: ``(n + 1, d)``, the new case last.
        targets: ``(n,)``.
    """
    maker = _residual_maker(inputs)
    intercept, slope = maker[:, :-1] @ targets, maker[:, -1]
    residuals = np.abs(intercept[:, None] + slope[:, None] * candidates)
    estimate = float(np.clip(-intercept[-1] / slope[-1], candidates[0], candidates[-1]))
    kept = np.flatnonzero((residuals >= residuals[-1]).mean(axis=0) > 1 - COVERAGE + 1e-9)
    kept = np.append(kept, np.abs(candidates - estimate).argmin())
    low, high = candidates[np.clip([kept.min() - 1, kept.max() + 1], 0, len(candidates) - 1)]
    return Interval(estimate, float(low), float(high))


def expectation(
    name: str, class_record: ClassRecord, voxel_ml: float | None, others: Sequence[Reference]
) -> Expected | None:
    """Estimate a class's Dice and true volume, or return None unless enough labelled cases had masks like this one.

    Those are ordinary, and say nothing of a bad mask.
    """
    outcomes = [case.outcomes[name] for case in others if name in case.outcomes]
    if len(outcomes) < FEWEST_LABELLED or not class_record.voxels:
        return None
    pool = np.array([*(outcome.predictors for outcome in outcomes), predictors(class_record)], dtype=float)
    if not np.isfinite(pool[-1]).all() or np.abs(deviations(pool, 0.05)[-1]).max() > ORDINARY_DEVIATIONS:
        return None
    dice = conformal_interval(pool, np.array([outcome.dice for outcome in outcomes]), _DICE_CANDIDATES)
    log_ratios = np.array([outcome.log_volume_ratio for outcome in outcomes])
    ratio = conformal_interval(pool, log_ratios, _LOG_RATIO_CANDIDATES)
    return expected(dice, np.array([ratio.low, ratio.high]), class_record, voxel_ml)


def with_risks(verdict: Verdict, policy: Policy, record: CaseRecord, others: Sequence[Reference]) -> Verdict:
    """Add the risks that follow from the expected Dice, and flag a missing structure and a mask that it calls bad."""
    classes, added = {}, []
    reported = {(finding.kind, finding.class_name) for finding in verdict.findings}
    for name, class_verdict in verdict.classes.items():
        lowest = policy.min_dice_of(name)
        risk, finding = None, None
        if not record.classes[name].voxels and _is_usually_present(name, others):
            risk, finding = 1.0, Finding(kind="missing", class_name=name)
        elif class_verdict.expected:
            risk = _risk_of(class_verdict.expected, lowest)
            if class_verdict.expected.dice < lowest and ("low_quality", name) not in reported:
                finding = Finding(kind="at_risk", class_name=name, value=risk, typical=lowest)
        if finding and (finding.kind, name) not in reported:
            added.append(finding)
        classes[name] = class_verdict._replace(review=True if finding else class_verdict.review, risk=risk)
    risks = [class_verdict.risk for class_verdict in classes.values() if class_verdict.risk is not None]
    return replace(
        verdict,
        review=verdict.review or bool(added),
        findings=[*added[:MOST_FINDINGS], *verdict.findings],
        scores=verdict.scores | {"risk": max(risks, default=None)},
        classes=classes,
    )


def _is_usually_present(name: str, others: Sequence[Reference]) -> bool:
    """Whether the calibration masks have this class so regularly that a mask without it is missing it.

    A policy of format 1 knows which classes its masks had only from its labelled cases.
    """
    has_it = []
    for case in others:
        if case.empty:
            continue
        if case.evidence and name in case.evidence.masks.classes:
            has_it.append(bool(case.evidence.masks.classes[name]))
        elif name in case.outcomes:
            has_it.append(bool(case.outcomes[name].predictors[-1]))
    return bool(usually_present(sum(has_it), len(has_it) - sum(has_it) + 1))


def _risk_of(estimate: Expected, lowest: float) -> float:
    """Return the chance of a Dice under ``lowest``, if each side of the interval is that of a logistic distribution."""
    low, high = estimate.dice_interval
    end = high if estimate.dice < lowest else low
    spread = max(abs(end - estimate.dice), 1e-3) / LOGISTIC_REACH
    return float(expit((lowest - estimate.dice) / spread))


class Scale(NamedTuple):
    """A score's values in the calibration cases, and the ``threshold`` at which it flags, or None if it has none."""

    values: list[float]
    threshold: float | None


def scales_of(policy: Policy) -> dict[str, Scale]:
    """Return the `Scale` of each score under this policy.

    `judge` fits with the new case in the pool, which moves a threshold a little.
    """
    scored = [case for case in policy.cases if not case.empty]
    values = {name: [case.scores.get(name) for case in scored] for name in SCORES}
    defined = {name: [value for value in values[name] if value is not None] for name in SCORES}
    if policy.shape_side:  # it checks each class, so no score of the whole case has a threshold
        *others, last = (case.evidence for case in scored if case.evidence)
        checks = run_checks(others, last, [FEATURES], is_member=True)
        distances = np.max([check.deviations for check in checks if check.kind == "unfamiliar"], axis=0).tolist()
        return {name: Scale(listed, None) for name, listed in {FEATURES: distances, **defined}.items()}
    sampled = [score_extremity(name, values[name]) for name in policy.scores if name != FEATURES]
    blocks = list(_unfamiliarity(scored[:-1], scored[-1].features).values()) if FEATURES in policy.scores else []
    extremity = np.sort(np.max([np.full(len(scored), -UNDEFINED), *sampled, *blocks], axis=0))
    empty = len(policy.cases) - len(scored)
    beyond = [float(value) for value in extremity if p_value(value + 1e-9, extremity, empty) <= policy.false_alarm]
    limit = next((value for value in beyond if abs(value) < UNDEFINED), None)
    scales = {FEATURES: Scale(np.max(blocks, axis=0).tolist(), limit) if blocks else Scale([], None)}
    for name, listed in defined.items():
        threshold = None
        if name in policy.scores and listed and limit is not None:
            threshold = score_at(name, listed, limit)
        scales[name] = Scale(listed, threshold)
    return scales
