"""The plain rule, which ``--scores`` asks for and which all policies of format 1 follow.

It flags a case whose mean scores or image are more unusual than those of all but a few calibration cases. Where a model
fails often, failure is not unusual, so `with_risks` adds the flags that the policy's own evidence calls for.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from scipy.special import expit

from monai_unc.measures.scores import SCORES
from monai_unc.policy.checks import (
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
from monai_unc.policy.rule import (
    COVERAGE,
    FEWEST_LABELLED,
    LOGISTIC_REACH,
    ClassVerdict,
    Interval,
    Verdict,
    built_in_risks,
    expected,
)
from monai_unc.policy.stored import FEATURES, Policy, Reference
from monai_unc.records.results import CaseRecord, ClassRecord, Expected, Finding

#: A mask further out than this is unlike those that the labelled cases can speak for.
ORDINARY_DEVIATIONS = 3.0

_RIDGE = 10.0
_DICE = np.linspace(0, 1, 2001)
_LOG_RATIOS = np.sinh(np.linspace(-8, 8, 4001)) / 64  # fine near 0, and out to a ratio of 10^10


def by_plain_rule(
    policy: Policy, record: CaseRecord, features: Mapping[str, np.ndarray], others: list[Reference]
) -> Verdict:
    scores, findings = _compare(policy, record, features, others)
    if FEATURES in policy.scores:
        findings += _not_comparable([each for each in others if not each.empty], features)
    classes = {
        name: ClassVerdict(expected=None if findings else expectation(name, each, record.voxel_ml, others))
        for name, each in record.classes.items()
    }
    verdict = Verdict(bool(findings), any(each.kind != "unstable" for each in findings), findings, scores, classes)
    return with_risks(verdict, policy, record, others)


def _not_comparable(scored: list[Reference], features: Mapping[str, np.ndarray]) -> list[Finding]:
    """Features that no calibration case has in this form, or that are no numbers."""
    findings = []
    for name in dict.fromkeys([*features, *(name for each in scored for name in each.features)]):
        values = features.get(name, np.zeros(0))
        lengths = {len(each.features.get(name, ())) for each in scored}
        if (len(values) not in lengths and any(lengths)) or not np.isfinite(values).all():
            findings.append(Finding(kind="not_comparable", measure=name))
    return findings


def _compare(
    policy: Policy, record: CaseRecord, features: Mapping[str, np.ndarray], others: list[Reference]
) -> tuple[dict[str, float | None], list[Finding]]:
    scored = [each for each in others if not each.empty]
    pool = [*(each.scores for each in scored), record.scores]
    pools = {name: [each.get(name) for each in pool] for name in policy.scores if name != FEATURES}
    sampled = {name: score_extremity(name, values) for name, values in pools.items()}
    unfamiliar = unfamiliarity(scored, features) if FEATURES in policy.scores else {}
    extremity = np.max([np.full(len(scored) + 1, -UNDEFINED), *sampled.values(), *unfamiliar.values()], axis=0)

    def rank(values: np.ndarray) -> float:
        return p_value(values[-1], extremity[:-1], len(others) - len(scored))

    findings = [_unstable(name, pools[name]) for name, each in sampled.items() if rank(each) <= policy.false_alarm]
    findings += [
        Finding(kind="unfamiliar", measure=name, value=each[-1], usual=[each[:-1].min(), each[:-1].max()])
        for name, each in unfamiliar.items()
        if rank(each) <= policy.false_alarm
    ]
    distance = max((float(values[-1]) for values in unfamiliar.values()), default=None)
    return {FEATURES: distance, "extremity": float(extremity[-1]), "p_value": rank(extremity)}, findings


def unfamiliarity(scored: list[Reference], features: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """Blocks of unequal length, as of grey and colour pictures in one cohort, cannot be compared."""
    blocks = {
        name: np.array([*(each.features[name] for each in scored), values], dtype=np.float32).astype(float)
        for name, values in features.items()
        if np.isfinite(values).all() and all(len(each.features.get(name, ())) == len(values) for each in scored)
    }
    return feature_extremities(blocks)


def _unstable(name: str, pool: list[float | None]) -> Finding:
    """The case's own value is the pool's last."""
    usual = [each for each in pool[:-1] if each is not None]
    if pool[-1] is None or not usual:
        return Finding(kind="unstable", measure=name)
    return Finding(
        kind="unstable", measure=name, value=pool[-1], usual=[min(usual), max(usual)], typical=float(np.median(usual))
    )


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


def with_risks(verdict: Verdict, policy: Policy, record: CaseRecord, others: Sequence[Reference]) -> Verdict:
    """Add each class's risk, and flag a missing structure and a mask that the expected Dice calls bad."""
    built_in, classes, added = built_in_risks(record), {}, []
    said = {(finding.kind, finding.class_name) for finding in verdict.findings}
    for name, found in verdict.classes.items():
        lowest, risk, finding = policy.min_dice_of(name), built_in.get(name), None
        if not record.classes[name].voxels and _is_usually_present(name, others):
            risk, finding = 1.0, Finding(kind="missing", class_name=name)
        elif found.expected:
            risk = _risk_of(found.expected, lowest)
            if found.expected.dice < lowest and ("low_quality", name) not in said:
                finding = Finding(kind="at_risk", class_name=name, value=risk, typical=lowest)
        if finding and (finding.kind, name) not in said:
            added.append(finding)
        classes[name] = found._replace(review=True if finding else found.review, risk=risk)
    risk = max((found.risk for found in classes.values() if found.risk is not None), default=None)
    return replace(
        verdict,
        review=verdict.review or bool(added),
        findings=[*added[:MOST_FINDINGS], *verdict.findings],
        scores=verdict.scores | {"risk": risk},
        classes=classes,
    )


def _is_usually_present(name: str, others: Sequence[Reference]) -> bool:
    """A policy of format 1 knows which classes its masks had only from its labelled cases."""
    has_it = []
    for case in (case for case in others if not case.empty):
        if case.evidence and name in case.evidence.masks.classes:
            has_it.append(bool(case.evidence.masks.classes[name]))
        elif name in case.outcomes:
            has_it.append(bool(case.outcomes[name].predictors[-1]))
    return bool(usually_present(sum(has_it), len(has_it) - sum(has_it) + 1))


def _risk_of(known: Expected, lowest: float) -> float:
    """The chance of a Dice under ``lowest``, if each side of the interval is that of a logistic distribution."""
    end = known.dice_interval[known.dice < lowest]
    spread = max(abs(end - known.dice), 1e-3) / LOGISTIC_REACH
    return float(expit((lowest - known.dice) / spread))


class Scale(NamedTuple):
    """``threshold`` is None for a score that the policy does not use."""

    values: list[float]
    threshold: float | None


def scales_of(policy: Policy) -> dict[str, Scale]:
    """`judge` fits with the new case in the pool, which moves a threshold a little."""
    scored = [each for each in policy.cases if not each.empty]
    values = {name: [each.scores.get(name) for each in scored] for name in SCORES}
    if policy.shape_side:  # it checks each class, so no score of the whole case has a threshold
        *others, last = (each.evidence for each in scored if each.evidence)
        checks = run_checks(others, last, [FEATURES], is_member=True)
        distances = np.max([each.deviations for each in checks if each.kind == "unfamiliar"], axis=0).tolist()
        listed = {name: [value for value in each if value is not None] for name, each in values.items()}
        return {name: Scale(each, None) for name, each in {FEATURES: distances, **listed}.items()}
    sampled = [score_extremity(name, values[name]) for name in policy.scores if name != FEATURES]
    blocks = list(unfamiliarity(scored[:-1], scored[-1].features).values()) if FEATURES in policy.scores else []
    extremity = np.sort(np.max([np.full(len(scored), -UNDEFINED), *sampled, *blocks], axis=0))
    empty = len(policy.cases) - len(scored)
    beyond = [float(each) for each in extremity if p_value(each + 1e-9, extremity, empty) <= policy.false_alarm]
    limit = next((each for each in beyond if abs(each) < UNDEFINED), None)
    scales = {FEATURES: Scale(np.max(blocks, axis=0).tolist(), limit) if blocks else Scale([], None)}
    for name, all_cases in values.items():
        defined = [each for each in all_cases if each is not None]
        threshold = None
        if name in policy.scores and defined and limit is not None:
            threshold = score_at(name, defined, limit)
        scales[name] = Scale(defined, threshold)
    return scales
