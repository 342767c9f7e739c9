"""The default rule: check each class and the image, take the most unusual, and ask the rehearsal whether it matters."""

from collections.abc import Sequence

import numpy as np

from monai_unc.policy import quality
from monai_unc.policy.checks import IMAGE_KINDS, Check, deviations, run_checks
from monai_unc.policy.forecast import Forecast, error_scale
from monai_unc.policy.forecast_inputs import forecast_inputs
from monai_unc.policy.stored import FEATURES, Evidence, Policy, Reference
from monai_unc.policy.verdict import ClassVerdict, Verdict
from monai_unc.runs.records import Agreement, CaseRecord, ClassRecord, Finding

#: A case that is flagged anyway also names its checks with more deviations than this.
_WORTH_NAMING = 4.0
_MOST_FINDINGS = 8
_PRESENCE = ("missing", "unexpected")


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
    findings = [*findings[-_MOST_FINDINGS:], *(_finding(each, record) for each in _worth_naming(checks, unusual))]
    distances = [float(each.deviations[-1]) for each in checks if each.kind == "unfamiliar"]
    return Verdict(
        review=review,
        unfamiliar=bool(about_image),
        findings=[*findings * review, *(_finding(each, record) for each in about_image)],
        scores={
            FEATURES: max(distances, default=None),
            "extremity": _extremity(checks, losses),
            "p_value": p_value(largest[-1]),
        },
        classes={name: each._replace(review=review and each.review) for name, each in classes.items()},
    )


def _worth_naming(checks: Sequence[Check], unusual: Sequence[Check]) -> list[Check]:
    """The checks of the mask that stand out most. The scores all say that a class is unstable, so one is enough."""
    named: dict[tuple[str, str], Check] = {}
    for check in sorted(checks, key=lambda each: -each.deviations[-1]):
        if check.class_name and (check in unusual or check.deviations[-1] > _WORTH_NAMING):
            named.setdefault((check.class_name, check.kind), check)
    return sorted(list(named.values())[:_MOST_FINDINGS], key=lambda each: each.kind == "unstable")


def _any_review(classes: dict[str, ClassVerdict]) -> bool:
    return any(each.review for each in classes.values())


def _without_forecast(
    record: CaseRecord, checks: Sequence[Check], unusual: Sequence[Check], others: list[Reference]
) -> dict[str, ClassVerdict]:
    """The labelled cases then speak only for masks that are as ordinary as theirs."""
    odd = {each.class_name for each in checks if each.deviations[-1] > quality.ORDINARY_DEVIATIONS}
    return {
        name: ClassVerdict(
            review=any(each.class_name == name for each in unusual),
            expected=None if unusual or name in odd else quality.expectation(name, found, record.voxel_ml, others),
        )
        for name, found in record.classes.items()
    }


def _with_forecast(
    forecast: Forecast, record: CaseRecord, checks: Sequence[Check]
) -> tuple[dict[str, ClassVerdict], list[Finding], np.ndarray]:
    """Each class's verdict, a finding for each that is low or unknown, and each pool member's largest loss."""
    inputs = forecast_inputs(checks, forecast.usual)
    rows = np.array(list(inputs.values())).reshape(len(inputs), len(forecast.lowest))
    estimates = dict(zip(inputs, (forecast.shares(rows) * [forecast.usual[n] for n in inputs]).clip(0, 1), strict=True))
    image_seen = all(
        each.deviations[-1] <= max(forecast.rehearsed[each.kind], _WORTH_NAMING)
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
    return ClassVerdict(expected=quality.expected(quality.Interval(estimate, low, high), ratios, found, voxel_ml))


def _extremity(checks: Sequence[Check], losses: np.ndarray | None) -> float:
    """The worklist's order: the mean of what the model's confidence, the samples and the rehearsal say of the worst
    class. Each errs in its own way, so together they order masks better than any one."""

    def worst(kind: str, measure: str | None = None) -> float:
        return max((each.deviations[-1] for each in checks if (each.kind, each.measure) == (kind, measure)), default=0)

    opinions = [worst("unstable", "soft_dice"), worst("unstable", "pairwise_dice")]
    opinions += [] if losses is None else [deviations(np.log(losses + 0.02), 0.05)[-1]]
    return float(np.mean(opinions) + worst("missing"))


def _finding(check: Check, record: CaseRecord) -> Finding:
    usual = check.values[:-1][np.isfinite(check.values[:-1])]
    measure = check.measure
    if check.kind == "size":
        measure = "pixels" if record.voxel_ml is None else "mL"
    if check.kind in _PRESENCE or not len(usual) or not np.isfinite(check.values[-1]):
        return Finding(kind=check.kind, class_name=check.class_name, measure=measure)
    return Finding(
        kind=check.kind,
        class_name=check.class_name,
        measure=measure,
        value=float(check.values[-1]),
        usual=np.quantile(usual, [0.025, 0.975], method="nearest").tolist(),
        typical=float(np.median(usual)),
    )
