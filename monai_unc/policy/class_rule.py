"""The rule of stored policies of format 2, by which they keep their flags. New policies do not use it.

It checks each class against the calibration cases, and asks a rehearsal's trees whether what it found matters.
"""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from monai_unc.policy.checks import (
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
from monai_unc.policy.plain_rule import ORDINARY_DEVIATIONS, expectation, with_risks
from monai_unc.policy.rule import (
    ClassVerdict,
    Interval,
    Verdict,
    expected,
)
from monai_unc.policy.stored import FEATURES, DiceRegressor, Evidence, Policy, Reference, error_scale
from monai_unc.records.results import Agreement, CaseRecord, ClassRecord, Finding

_PRESENCE = ("missing", "unexpected")


def by_class_rule(policy: Policy, record: CaseRecord, evidence: Evidence, others: list[Reference]) -> Verdict:
    """``others`` are the policy's cases, less this one if it is among them."""
    scored = [each.evidence for each in others if each.evidence and not each.empty]
    checks = run_checks(scored, evidence, policy.scores, is_member=len(others) < len(policy.cases))
    largest = np.max([each.deviations for each in checks], axis=0)

    def rank(deviation: float) -> float:
        """A calibration case is ranked among as many as a new case is, so that the most unusual one can be flagged."""
        return (1 + len(others) - len(scored) + int(np.sum(largest[:-1] >= deviation))) / (1 + len(policy.cases))

    unusual = [each for each in checks if rank(each.deviations[-1]) <= policy.false_alarm]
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
            "p_value": rank(largest[-1]),
        },
        classes={name: each._replace(review=review and each.review) for name, each in classes.items()},
    )
    return with_risks(verdict, policy, record, others)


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
    forecast: DiceRegressor, record: CaseRecord, checks: Sequence[Check]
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


def _forecast_verdict(
    forecast: DiceRegressor, estimate: float, found: ClassRecord, voxel_ml: float | None
) -> ClassVerdict:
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
                _change(log_badness("soft_dice", confidence)),
                _change(shape),
                _change(np.log(size)),
                float(np.arcsinh(found["pieces", None].deviations[-1])),
                float(np.arcsinh(found["cut_off", None].deviations[-1])),
                float(np.arcsinh(max(each.deviations[-1] for (kind, _), each in found.items() if kind == "displaced"))),
            ]
    of_the_case = np.mean([row[:3] for row in own.values()], axis=0).tolist() if own else []
    return {name: np.array([*row, *of_the_case, usual[name]]) for name, row in own.items()}
