"""The plain rule, which ``--scores`` asks for.

It flags a case whose mean scores or image are more unusual than those of all but a few calibration cases, or whose mask
lacks a structure. `scales_of` gives the report the calibration scores and thresholds of any policy.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from monai_unc.metrics.scores import SCORES
from monai_unc.quality.checks import (
    MOST_FINDINGS,
    UNDEFINED,
    feature_extremities,
    p_value,
    run_checks,
    score_at,
    score_extremity,
    usually_present,
)
from monai_unc.quality.evidence import FEATURES, Reference
from monai_unc.quality.policy import Policy
from monai_unc.quality.rule import ClassVerdict, Verdict
from monai_unc.records.results import CaseRecord, Finding


def by_plain_rule(
    policy: Policy, record: CaseRecord, features: Mapping[str, np.ndarray], others: list[Reference]
) -> Verdict:
    """Judge a case by the plain rule. ``others`` are the policy's cases, less this one if it is among them."""
    scores, findings = _compare(policy, record, features, others)
    if FEATURES in policy.scores:
        findings += _not_comparable([case for case in others if not case.empty], features)
    unfamiliar = any(finding.kind != "unstable" for finding in findings)
    missing = [name for name, found in record.classes.items() if not found.voxels and _is_usual(name, others)]
    findings[:0] = [Finding(kind="missing", class_name=name) for name in missing[:MOST_FINDINGS]]
    classes = dict.fromkeys(missing, ClassVerdict(review=True, risk=1.0))
    return Verdict(bool(findings), unfamiliar, findings, scores | {"risk": 1.0 if missing else None}, classes)


def _is_usual(name: str, others: Sequence[Reference]) -> bool:
    """Whether the calibration masks have this class so regularly that a mask without it is missing it."""
    has_it = [case.present[name] for case in others if name in case.present and not case.empty]
    return bool(usually_present(sum(has_it), len(has_it) - sum(has_it) + 1))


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
