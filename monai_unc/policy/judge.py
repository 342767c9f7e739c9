"""A policy's verdict on one case."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from monai_unc.measures.mask_measures import MaskMeasures
from monai_unc.policy.class_rule import by_class_rule
from monai_unc.policy.plain_rule import by_plain_rule
from monai_unc.policy.stored import FEATURES, Evidence, Policy, Reference
from monai_unc.policy.verdict import ClassVerdict, Verdict
from monai_unc.runs.records import CaseRecord, Finding


def judge(
    policy: Policy, record: CaseRecord, features: Mapping[str, np.ndarray], masks: MaskMeasures | None
) -> Verdict:
    """Failed and empty cases are always to be reviewed. A calibration case is compared with the others only.

    Args:
        masks: needed by a policy that has a ``shape_side``, unless the case failed.
    """
    others = other_cases(policy, record)
    if record.status == "failed":
        verdict = Verdict(True, None, [], {}, {})
    elif policy.shape_side is None:
        verdict = by_plain_rule(policy, record, features, others)
    else:
        assert masks is not None
        verdict = by_class_rule(policy, record, Evidence.of_record(record, policy.scores, features, masks), others)
    if record.status != "ok":  # there is nothing to score, and nothing to expect
        classes = dict.fromkeys(record.classes, ClassVerdict(review=True))
        verdict = Verdict(True, verdict.unfamiliar, [], dict.fromkeys([FEATURES, "extremity", "p_value"]), classes)
    seen_as = record.reoriented_to or record.orientation
    if seen_as and not policy.model.reorients and seen_as not in policy.orientations:
        findings = [*verdict.findings, Finding(kind="axis_order", value=seen_as, usual=policy.orientations)]
        classes = {name: ClassVerdict(review=each.review) for name, each in verdict.classes.items()}
        verdict = replace(verdict, review=True, unfamiliar=True, findings=findings, classes=classes)
    return verdict


def other_cases(policy: Policy, record: CaseRecord) -> list[Reference]:
    return [each for each in policy.cases if not _is_the_same_scan(each, record)]


def _is_the_same_scan(reference: Reference, record: CaseRecord) -> bool:
    """An image in memory has no file to know it by, but it has the very scores that its file had."""
    if record.files or reference.empty:
        return bool(reference.input_sha256) and reference.input_sha256 == record.input_sha256
    pairs = np.array([(value, record.scores.get(name)) for name, value in reference.scores.items()], dtype=float)
    return bool(np.allclose(pairs[:, 0], pairs[:, 1], rtol=1e-6, atol=0, equal_nan=True))
