"""The rule of ``--scores`` and of format 1: the case's mean scores and its image."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from monai_unc.policy import outliers, quality
from monai_unc.policy.stored import FEATURES, Policy, Reference
from monai_unc.policy.verdict import ClassVerdict, Verdict
from monai_unc.runs.records import CaseRecord, Finding


def by_plain_rule(
    policy: Policy, record: CaseRecord, features: Mapping[str, np.ndarray], others: list[Reference]
) -> Verdict:
    scores, findings = _compare(policy, record, features, others)
    if FEATURES in policy.scores:
        findings += _not_comparable([each for each in others if not each.empty], features)
    classes = {
        name: ClassVerdict(expected=None if findings else quality.expectation(name, each, record.voxel_ml, others))
        for name, each in record.classes.items()
    }
    return Verdict(bool(findings), any(each.kind != "unstable" for each in findings), findings, scores, classes)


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
