"""The rules of earlier releases, by which their stored policies keep their flags.

Both flag a case that is more unusual than all but a few calibration cases. The *plain rule* of format 1, which
``--scores`` still asks for, compares the case's mean scores and its image. The *class rule* of format 2 checks each
class, and asks a rehearsal's trees whether what it found matters. Where a model fails often, failure is not unusual, so
`_with_risks` adds the flags that these policies' own evidence calls for.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from scipy.special import expit

from monai_unc.policy import outliers
from monai_unc.policy.checks import (
    IMAGE_KINDS,
    MOST_FINDINGS,
    WORTH_NAMING,
    Check,
    as_finding,
    deviations,
    feature_distance,
    run_checks,
    usually_present,
    worth_naming,
)
from monai_unc.policy.forecast import Forecast, error_scale
from monai_unc.policy.outliers import log_badness
from monai_unc.policy.rule import built_in_risks
from monai_unc.policy.stored import FEATURES, Evidence, Policy, Reference
from monai_unc.policy.verdict import (
    COVERAGE,
    FEWEST_LABELLED,
    LOGISTIC_REACH,
    ClassVerdict,
    Interval,
    Verdict,
    expected,
)
from monai_unc.runs.records import Agreement, CaseRecord, ClassRecord, Expected, Finding

#: A mask further out than this is unlike those that the labelled cases can speak for.
ORDINARY_DEVIATIONS = 3.0

_PRESENCE = ("missing", "unexpected")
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
    return _with_risks(verdict, policy, record, others)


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
    sampled = {name: outliers.score_extremity(name, values) for name, values in pools.items()}
    unfamiliar = unfamiliarity(scored, features) if FEATURES in policy.scores else {}
    extremity = np.max([np.full(len(scored) + 1, -outliers.UNDEFINED), *sampled.values(), *unfamiliar.values()], axis=0)

    def p_value(values: np.ndarray) -> float:
        return outliers.p_value(values[-1], extremity[:-1], len(others) - len(scored))

    findings = [_unstable(name, pools[name]) for name, each in sampled.items() if p_value(each) <= policy.false_alarm]
    findings += [
        Finding(kind="unfamiliar", measure=name, value=each[-1], usual=[each[:-1].min(), each[:-1].max()])
        for name, each in unfamiliar.items()
        if p_value(each) <= policy.false_alarm
    ]
    distance = max((float(values[-1]) for values in unfamiliar.values()), default=None)
    return {FEATURES: distance, "extremity": float(extremity[-1]), "p_value": p_value(extremity)}, findings


def unfamiliarity(scored: list[Reference], features: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """Blocks of unequal length, as of grey and colour pictures in one cohort, cannot be compared."""
    blocks = {
        name: np.array([*(each.features[name] for each in scored), values], dtype=np.float32).astype(float)
        for name, values in features.items()
        if np.isfinite(values).all() and all(len(each.features.get(name, ())) == len(values) for each in scored)
    }
    return outliers.feature_extremities(blocks)


def _unstable(name: str, pool: list[float | None]) -> Finding:
    """The case's own value is the pool's last."""
    usual = [each for each in pool[:-1] if each is not None]
    if pool[-1] is None or not usual:
        return Finding(kind="unstable", measure=name)
    return Finding(
        kind="unstable", measure=name, value=pool[-1], usual=[min(usual), max(usual)], typical=float(np.median(usual))
    )


def by_class_rule(policy: Policy, record: CaseRecord, evidence: Evidence, others: list[Reference]) -> Verdict:
    """``others`` are the policy's cases, less this one if it is among them."""
    scored = [each.evidence for each in others if each.evidence and not each.empty]
    checks = run_checks(scored, evidence, policy.scores, is_member=len(others) < len(policy.cases))
    largest = np.max([each.deviations for each in checks], axis=0)

    def p_value(deviation: float) -> float:
        """A calibration case is ranked among as many as a new case is, so that the most unusual one can be flagged."""
        return (1 + len(others) - len(scored) + int(np.sum(largest[:-1] >= deviation))) / (1 + len(policy.cases))

    unusual = [each for each in checks if p_value(each.deviations[-1]) <= policy.false_alarm]
    about_image = [each for each in unusual if each.kind in IMAGE_KINDS]
    findings: list[Finding] = []
    if (forecast := policy.forecast) is None:
        classes = _without_forecast(record, checks, unusual, others)
        losses, review = None, bool(unusual)
    else:
        classes, findings, losses = _with_forecast(forecast, record, checks)
        beyond = [each for each in about_image if each.deviations[-1] > forecast.harmless[each.kind]]
        findings += [Finding(kind="beyond_rehearsal")] * bool(beyond)
        review = (bool(unusual) or policy.min_dice is not None) and (bool(findings) or _any_review(classes))
    findings = [*findings[-MOST_FINDINGS:], *(as_finding(each, record) for each in worth_naming(checks, unusual))]
    verdict = Verdict(
        review=review,
        unfamiliar=bool(about_image),
        findings=[*findings * review, *(as_finding(each, record) for each in about_image)],
        scores={
            FEATURES: feature_distance(checks),
            "extremity": _extremity(checks, losses),
            "p_value": p_value(largest[-1]),
        },
        classes={name: each._replace(review=review and each.review) for name, each in classes.items()},
    )
    return _with_risks(verdict, policy, record, others)


def _any_review(classes: dict[str, ClassVerdict]) -> bool:
    return any(each.review for each in classes.values())


def _without_forecast(
    record: CaseRecord, checks: Sequence[Check], unusual: Sequence[Check], others: list[Reference]
) -> dict[str, ClassVerdict]:
    """The labelled cases then speak only for masks that are as ordinary as theirs."""
    odd = {each.class_name for each in checks if each.deviations[-1] > ORDINARY_DEVIATIONS}
    return {
        name: ClassVerdict(
            review=any(each.class_name == name for each in unusual),
            expected=None if unusual or name in odd else expectation(name, found, record.voxel_ml, others),
        )
        for name, found in record.classes.items()
    }


def _with_forecast(
    forecast: Forecast, record: CaseRecord, checks: Sequence[Check]
) -> tuple[dict[str, ClassVerdict], list[Finding], np.ndarray]:
    """Each class's verdict, a finding for each that is low or unknown, and each pool member's largest loss."""
    inputs = _forecast_inputs(checks, forecast.usual)
    rows = np.array(list(inputs.values())).reshape(len(inputs), len(forecast.lowest))
    estimates = dict(zip(inputs, (forecast.shares(rows) * [forecast.usual[n] for n in inputs]).clip(0, 1), strict=True))
    image_seen = all(
        each.deviations[-1] <= max(forecast.rehearsed[each.kind], WORTH_NAMING)
        for each in checks
        if each.kind in IMAGE_KINDS
    )
    seen = dict(zip(inputs, forecast.has_seen(rows) & image_seen, strict=True))
    odd_presence = {each.class_name for each in checks if each.kind in _PRESENCE and each.deviations[-1]}
    classes, findings = {}, []
    for name, found in record.classes.items():
        if name in odd_presence or not found.voxels:
            classes[name] = ClassVerdict(review=name in odd_presence)
        elif not seen.get(name):
            classes[name] = ClassVerdict(review=True)
            findings.append(Finding(kind="unknown_quality", class_name=name))
        else:
            estimate, lowest = float(estimates[name]), forecast.tolerated[name]
            classes[name] = _forecast_verdict(forecast, estimate, found, record.voxel_ml)._replace(
                review=estimate < lowest
            )
            low = Finding(
                kind="low_quality",
                class_name=name,
                measure=forecast.target,
                value=estimate,
                typical=forecast.usual[name],
            )
            findings += [low] * (estimate < lowest)
    loss = 1.0 if odd_presence else 1 - min(estimates.values(), default=0.0)
    return classes, findings, np.array([*forecast.usual_losses, loss])


def _forecast_verdict(forecast: Forecast, estimate: float, found: ClassRecord, voxel_ml: float | None) -> ClassVerdict:
    low, high = np.clip(estimate + np.multiply(forecast.dice_errors, error_scale(estimate)), 0, 1).tolist()
    if forecast.target == "agreement":
        return ClassVerdict(expected_agreement=Agreement(value=estimate, interval=(low, high)))
    ratios = np.multiply(forecast.volume_errors, error_scale(estimate))
    return ClassVerdict(expected=expected(Interval(estimate, low, high), ratios, found, voxel_ml))


def _extremity(checks: Sequence[Check], losses: np.ndarray | None) -> float:
    """The mean of what the model's confidence, the samples and the rehearsal say of the worst
    class. Each errs in its own way, so together they order masks better than any one."""

    def worst(kind: str, measure: str | None = None) -> float:
        return max((each.deviations[-1] for each in checks if (each.kind, each.measure) == (kind, measure)), default=0)

    opinions = [worst("unstable", "soft_dice"), worst("unstable", "pairwise_dice")]
    opinions += [] if losses is None else [deviations(np.log(losses + 0.02), 0.05)[-1]]
    return float(np.mean(opinions) + worst("missing"))


def _change(values: np.ndarray) -> float:
    """Of the new case from the median of the others; 0 where either is unknown."""
    others = values[:-1][np.isfinite(values[:-1])]
    return float(np.nan_to_num(values[-1] - np.median(others))) if len(others) else 0.0


def _forecast_inputs(checks: Sequence[Check], usual: dict[str, float]) -> dict[str, np.ndarray]:
    """Make the trees' row for each of these classes that the new case's mask has."""
    by_class: dict[str | None, dict[tuple[str, str | None], Check]] = defaultdict(dict)
    for check in checks:
        by_class[check.class_name][check.kind, check.measure] = check
    own = {}
    for name in (each for each in usual if each in by_class):
        found = by_class[name]
        if np.isfinite((size := found["size", None].values)[-1]):
            confidence, shape = found["unstable", "soft_dice"].values, found["shape", None].values
            own[name] = [
                _change(outliers.log_badness("soft_dice", confidence)),
                _change(shape),
                _change(np.log(size)),
                float(np.arcsinh(found["pieces", None].deviations[-1])),
                float(np.arcsinh(found["cut_off", None].deviations[-1])),
                float(np.arcsinh(max(each.deviations[-1] for (kind, _), each in found.items() if kind == "displaced"))),
            ]
    of_the_case = np.mean([row[:3] for row in own.values()], axis=0).tolist() if own else []
    return {name: np.array([*row, *of_the_case, usual[name]]) for name, row in own.items()}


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


def _with_risks(verdict: Verdict, policy: Policy, record: CaseRecord, others: Sequence[Reference]) -> Verdict:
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
