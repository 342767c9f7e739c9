"""Judging one case: from its record and mask to its flag, its calibrated error map and its regions."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from monai_unc.measures.mask_measures import MaskMeasures, measure_mask
from monai_unc.policy.earlier import by_class_rule, by_plain_rule
from monai_unc.policy.incomplete import unexplained_by
from monai_unc.policy.locate import Located, locate
from monai_unc.policy.rule import by_built_in, by_risk
from monai_unc.policy.stored import Evidence, Policy
from monai_unc.policy.verdict import ClassVerdict, Verdict
from monai_unc.policy.wording import sentences
from monai_unc.runs.records import CaseRecord, Finding
from monai_unc.runs.saved import SavedMaps
from monai_unc.scans.scan import Geometry

#: The scores that some rule adds to a record.
_ADDED_SCORES = ("risk", "feature_distance", "extremity", "p_value")


def judge(
    policy: Policy | None,
    record: CaseRecord,
    mask: np.ndarray,
    geometry: Geometry,
    saved: SavedMaps,
    features: Mapping[str, np.ndarray],
) -> Located:
    """Judge a case that has a mask, in a run or from its saved files. Without a policy, the built-in estimate does.

    Args:
        mask: labels ``(i, j, k)``, or a channel for each class, on the grid of ``geometry``.
    """
    measures = None
    if policy and policy.shape_side:
        measures = measure_mask(mask, record.class_labels, geometry.upright_affine, record.voxel_ml, policy.shape_side)
    return locate(flagged(policy, record, features, measures), mask, geometry, saved, policy, measures)


def flagged(
    policy: Policy | None, record: CaseRecord, features: Mapping[str, np.ndarray], masks: MaskMeasures | None = None
) -> CaseRecord:
    """Give the record this policy's verdict in the place of any earlier one.

    Args:
        masks: needed by a policy that has a ``shape_side``, unless the case failed.
    """
    verdict = _verdict(policy, record, features, masks)
    classes = {
        name: found.model_copy(update=verdict.classes.get(name, ClassVerdict())._asdict())
        for name, found in record.classes.items()
    }
    own_scores = {name: value for name, value in record.scores.items() if name not in _ADDED_SCORES}
    changes = {
        "review": verdict.review,
        "unfamiliar": verdict.unfamiliar,
        "findings": verdict.findings,
        "reasons": [*sentences(verdict.findings, flat=record.voxel_ml is None), *record.notes],
        "scores": {"risk": None} | own_scores | verdict.scores,
        "classes": classes,
        "policy_sha256": policy.sha256 if policy else None,
    }
    return record.model_copy(update=changes)


def _verdict(
    policy: Policy | None, record: CaseRecord, features: Mapping[str, np.ndarray], masks: MaskMeasures | None
) -> Verdict:
    if record.status == "failed":
        return Verdict(True, None, [], {"risk": 1.0}, {})
    verdict = _by_its_rule(policy, record, features, masks)
    if record.status == "empty":  # there is nothing to score, and nothing to expect
        classes = dict.fromkeys(record.classes, ClassVerdict(review=True, risk=1.0))
        verdict = Verdict(True, verdict.unfamiliar, [], dict.fromkeys(verdict.scores) | {"risk": 1.0}, classes)
    seen_as = record.reoriented_to or record.orientation
    if policy and seen_as and not policy.model.reorients and seen_as not in policy.orientations:
        turned = Finding(kind="axis_order", value=seen_as, usual=policy.orientations)
        verdict = replace(verdict.not_judged([turned]), unfamiliar=True)
    incomplete = unexplained_by(policy, record.series_findings) if policy else record.series_findings
    return verdict.not_judged(incomplete) if incomplete else verdict


def _by_its_rule(
    policy: Policy | None, record: CaseRecord, features: Mapping[str, np.ndarray], masks: MaskMeasures | None
) -> Verdict:
    if policy is None:
        return by_built_in(record)
    others = policy.other_cases(record)
    if policy.shape_side is None:
        return by_plain_rule(policy, record, features, others)
    assert masks is not None
    rule = by_risk if policy.risk else by_class_rule
    return rule(policy, record, Evidence.of_record(record, policy.scores, features, masks), others)
