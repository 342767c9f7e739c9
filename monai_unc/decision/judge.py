"""Comparing one case with a policy's calibration cases."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from monai_unc.decision import outliers, quality
from monai_unc.decision.policy import FEATURES, Policy, Reference
from monai_unc.runs.records import CaseRecord, ClassRecord, Expected, Finding


@dataclass(frozen=True)
class Verdict:
    """
    Attributes:
        scores: those that only a policy can give.
        expected: for each class.
    """

    review: bool
    findings: list[Finding]
    scores: dict[str, float | None]
    expected: dict[str, Expected | None]


def judge(policy: Policy, record: CaseRecord, features: Mapping[str, np.ndarray]) -> Verdict:
    """Failed and empty cases are always to be reviewed. A calibration case is compared with the others only."""
    others = [each for each in policy.cases if not _is_the_same_scan(each, record)]
    scores: dict[str, float | None] = dict.fromkeys([FEATURES, "extremity", "p_value"])
    findings: list[Finding] = []
    if record.status == "ok":
        scores, findings = _compare(policy, record, features, others)
    if record.orientation and not policy.model.reorients and record.orientation not in policy.orientations:
        findings.append(Finding(kind="axis_order", value=record.orientation, usual=policy.orientations))
    expected = {name: _expectation(name, each, record, others) for name, each in record.classes.items()}
    return Verdict(record.status != "ok" or bool(findings), findings, scores, expected)


def _is_the_same_scan(reference: Reference, record: CaseRecord) -> bool:
    """An image in memory has no file to know it by, but it has the very scores that its file had."""
    if record.files or reference.empty:
        return bool(reference.input_sha256) and reference.input_sha256 == record.input_sha256
    pairs = np.array([(value, record.scores.get(name)) for name, value in reference.scores.items()], dtype=float)
    return bool(np.allclose(pairs[:, 0], pairs[:, 1], rtol=1e-6, atol=0, equal_nan=True))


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
        if all(len(each.features.get(name, ())) == len(values) for each in scored)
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


def _expectation(name: str, found: ClassRecord, record: CaseRecord, others: list[Reference]) -> Expected | None:
    known = [each.outcomes[name] for each in others if name in each.outcomes]
    if len(known) < quality.FEWEST_LABELLED:
        return None
    outcomes = np.array([(each.dice, each.log_volume_ratio) for each in known])
    return quality.expect(found, record.voxel_ml, [each.predictors for each in known], outcomes)
