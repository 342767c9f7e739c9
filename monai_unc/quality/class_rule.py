"""The rule of stored policies of format 2, by which they keep their flags. New policies do not use it.

It checks each class against the calibration cases, and asks a rehearsal's trees whether what it found matters.
"""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from monai_unc.quality.checks import (
    IMAGE_KINDS,
    MOST_FINDINGS,
    WORTH_NAMING,
    Check,
    as_finding,
    deviations,
    feature_distance,
    log_badness,
    run_checks,
    worth_naming,
)
from monai_unc.quality.plain_rule import ORDINARY_DEVIATIONS, expectation, with_risks
from monai_unc.quality.policy import FEATURES, DiceRegressor, Evidence, Policy, Reference, error_scale
from monai_unc.quality.rule import ClassVerdict, Interval, Verdict, expected
from monai_unc.records.results import Agreement, CaseRecord, ClassRecord, Finding

_PRESENCE = ("missing", "unexpected")


def by_class_rule(policy: Policy, record: CaseRecord, evidence: Evidence, others: list[Reference]) -> Verdict:
    """Judge a case under a policy of format 2. ``others`` are the policy's cases, less this one if it is among them."""
    scored = [case.evidence for case in others if case.evidence and not case.empty]
    checks = run_checks(scored, evidence, policy.scores, is_member=len(others) < len(policy.cases))
    largest = np.max([check.deviations for check in checks], axis=0)

    def rank(deviation: float) -> float:
        """Return the p-value of a deviation.

        A calibration case is ranked among as many as a new case is, so that the most unusual one can be flagged.
        """
        return (1 + len(others) - len(scored) + int(np.sum(largest[:-1] >= deviation))) / (1 + len(policy.cases))

    unusual = [check for check in checks if rank(check.deviations[-1]) <= policy.false_alarm]
    about_image = [check for check in unusual if check.kind in IMAGE_KINDS]
    findings: list[Finding] = []
    if (forecast := policy.forecast) is None:
        classes = _without_forecast(record, checks, unusual, others)
        losses, review = None, bool(unusual)
    else:
        classes, findings, losses = _with_forecast(forecast, record, checks)
        if any(check.deviations[-1] > forecast.harmless[check.kind] for check in about_image):
            findings.append(Finding(kind="beyond_rehearsal"))
        seems_bad = bool(findings) or any(class_verdict.review for class_verdict in classes.values())
        review = (bool(unusual) or policy.min_dice is not None) and seems_bad
    findings = [*findings[-MOST_FINDINGS:], *(as_finding(check, record) for check in worth_naming(checks, unusual))]
    if not review:
        findings = []
    verdict = Verdict(
        review=review,
        unfamiliar=bool(about_image),
        findings=[*findings, *(as_finding(check, record) for check in about_image)],
        scores={
            FEATURES: feature_distance(checks),
            "extremity": _extremity(checks, losses),
            "p_value": rank(largest[-1]),
        },
        classes={
            name: class_verdict._replace(review=review and class_verdict.review)
            for name, class_verdict in classes.items()
        },
    )
    return with_risks(verdict, policy, record, others)


def _without_forecast(
    record: CaseRecord, checks: Sequence[Check], unusual: Sequence[Check], others: list[Reference]
) -> dict[str, ClassVerdict]:
    """Judge each class under a policy that had no rehearsal.

    The labelled cases then speak only for masks that are as ordinary as theirs.
    """
    odd = {check.class_name for check in checks if check.deviations[-1] > ORDINARY_DEVIATIONS}
    return {
        name: ClassVerdict(
            review=any(check.class_name == name for check in unusual),
            expected=None if unusual or name in odd else expectation(name, class_record, record.voxel_ml, others),
        )
        for name, class_record in record.classes.items()
    }


def _with_forecast(
    forecast: DiceRegressor, record: CaseRecord, checks: Sequence[Check]
) -> tuple[dict[str, ClassVerdict], list[Finding], np.ndarray]:
    """Judge each class by the rehearsal's trees.

    Returns:
        Each class's verdict, a finding for each that is low or unknown, and each pool member's largest loss.
    """
    inputs = _forecast_inputs(checks, forecast.usual)
    rows = np.array(list(inputs.values())).reshape(len(inputs), len(forecast.lowest))
    dice = forecast.shares(rows) * [forecast.usual[name] for name in inputs]
    estimates = dict(zip(inputs, dice.clip(0, 1), strict=True))
    image_seen = all(
        check.deviations[-1] <= max(forecast.rehearsed[check.kind], WORTH_NAMING)
        for check in checks
        if check.kind in IMAGE_KINDS
    )
    seen = dict(zip(inputs, forecast.has_seen(rows) & image_seen, strict=True))
    odd_presence = {check.class_name for check in checks if check.kind in _PRESENCE and check.deviations[-1]}
    classes, findings = {}, []
    for name, class_record in record.classes.items():
        if name in odd_presence or not class_record.voxels:
            classes[name] = ClassVerdict(review=name in odd_presence)
        elif not seen.get(name):
            classes[name] = ClassVerdict(review=True)
            findings.append(Finding(kind="unknown_quality", class_name=name))
        else:
            estimate, lowest = float(estimates[name]), forecast.tolerated[name]
            verdict = _forecast_verdict(forecast, estimate, class_record, record.voxel_ml)
            classes[name] = verdict._replace(review=estimate < lowest)
            if estimate < lowest:
                usual = forecast.usual[name]
                findings.append(
                    Finding(kind="low_quality", class_name=name, measure=forecast.target, value=estimate, typical=usual)
                )
    loss = 1.0 if odd_presence else 1 - min(estimates.values(), default=0.0)
    return classes, findings, np.array([*forecast.usual_losses, loss])


def _forecast_verdict(
    forecast: DiceRegressor, estimate: float, class_record: ClassRecord, voxel_ml: float | None
) -> ClassVerdict:
    """Give the trees' estimate its interval, as an expected Dice or, without labels, as an expected agreement."""
    low, high = np.clip(estimate + np.multiply(forecast.dice_errors, error_scale(estimate)), 0, 1).tolist()
    if forecast.target == "agreement":
        return ClassVerdict(expected_agreement=Agreement(value=estimate, interval=(low, high)))
    ratios = np.multiply(forecast.volume_errors, error_scale(estimate))
    return ClassVerdict(expected=expected(Interval(estimate, low, high), ratios, class_record, voxel_ml))


def _extremity(checks: Sequence[Check], losses: np.ndarray | None) -> float:
    """Average what the model's confidence, the samples and the rehearsal say of the worst class, in deviations.

    Each errs in its own way, so together they order masks better than any one. A missing class comes on top.
    """

    def worst(kind: str, measure: str | None = None) -> float:
        matching = (check for check in checks if (check.kind, check.measure) == (kind, measure))
        return max((check.deviations[-1] for check in matching), default=0)

    opinions = [worst("unstable", "soft_dice"), worst("unstable", "pairwise_dice")]
    if losses is not None:
        opinions.append(deviations(np.log(losses + 0.02), 0.05)[-1])
    return float(np.mean(opinions) + worst("missing"))


def _change(values: np.ndarray) -> float:
    """Return the new case's value less the median of the others, or 0 where either is unknown."""
    others = values[:-1][np.isfinite(values[:-1])]
    return float(np.nan_to_num(values[-1] - np.median(others))) if len(others) else 0.0


def _forecast_inputs(checks: Sequence[Check], usual: dict[str, float]) -> dict[str, np.ndarray]:
    """Make the trees' row for each of these classes that the new case's mask has."""
    by_class: dict[str | None, dict[tuple[str, str | None], Check]] = defaultdict(dict)
    for check in checks:
        by_class[check.class_name][check.kind, check.measure] = check
    rows = {}
    for name in (name for name in usual if name in by_class):
        of_class = by_class[name]
        size = of_class["size", None].values
        if np.isfinite(size[-1]):
            displaced = max(check.deviations[-1] for (kind, _), check in of_class.items() if kind == "displaced")
            confidence, shape = of_class["unstable", "soft_dice"].values, of_class["shape", None].values
            rows[name] = [
                _change(log_badness("soft_dice", confidence)),
                _change(shape),
                _change(np.log(size)),
                float(np.arcsinh(of_class["pieces", None].deviations[-1])),
                float(np.arcsinh(of_class["cut_off", None].deviations[-1])),
                float(np.arcsinh(displaced)),
            ]
    of_the_case = np.mean([row[:3] for row in rows.values()], axis=0).tolist() if rows else []
    return {name: np.array([*row, *of_the_case, usual[name]]) for name, row in rows.items()}
