"""Judging one case: from its record and mask to its flag, its calibrated error map and its regions.

`series_findings` looks for signs that the scan is an incomplete series, whose mask cannot be judged.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
from scipy import ndimage

from monai_unc.io.scan import Geometry, SeriesExtent
from monai_unc.metrics.boxes import ClassMasks
from monai_unc.metrics.shapes import MaskMeasures, measure_mask
from monai_unc.quality.broken import broken_classes
from monai_unc.quality.checks import IMAGE_KINDS
from monai_unc.quality.evidence import FEATURES, Evidence, count_patients
from monai_unc.quality.lesions import Pieces, is_named_as_lesions, lesion_weights, list_lesions
from monai_unc.quality.locate import Located, locate
from monai_unc.quality.plain_rule import by_plain_rule
from monai_unc.quality.policy import Policy, limits_under
from monai_unc.quality.rule import FEWEST_LABELLED, ClassVerdict, Verdict, by_built_in, by_risk
from monai_unc.quality.slices import slice_axis, slices_to_fix
from monai_unc.quality.wording import sentences
from monai_unc.records.results import CaseRecord, Finding
from monai_unc.records.saved import SavedMaps

#: A structure that ends by itself tapers. It is cut if an end slice holds this share of its largest cross-section.
_CUT = 0.2
#: A piece with less than this share of its class is a speck, which shows nothing.
_SPECK = 0.02

#: A gap or an island is no sign in a class that has one in over this share of the calibration masks.
_OFTEN_BROKEN = 0.2

#: The scores that some rule adds to a record.
_ADDED_SCORES = ("risk", "feature_distance", "extremity", "p_value")
#: The findings that are made while a case runs. They hold under any policy, so each verdict takes them over.
_RANDOM, _NOT_CHECKED = Finding(kind="random_network"), Finding(kind="not_checked")


def series_findings(extent: SeriesExtent, masks: ClassMasks[str]) -> list[Finding]:
    """Find the signs that a series is incomplete: what its headers show, or else the structures that an end cuts.

    Some of a whole-body model's structures reach the ends of any complete scan. So an end counts only if it cuts at
    least half of the mask's structures, or structures that make up half of its volume.
    """
    if extent.shortfalls:
        return [
            Finding(kind="incomplete_series", measure=sign.measure, value=sign.found, typical=sign.stated)
            for sign in extent.shortfalls
        ]
    if not extent.open_ends:
        return []
    sizes = {name: size for name in masks.names if (size := masks.count(name))}
    names = []
    for end in extent.open_ends:
        cut = [name for name in sizes if _is_cut(masks, name, extent.slice_axis, end)]
        if 2 * len(cut) >= len(sizes) or 2 * sum(sizes[name] for name in cut) >= sum(sizes.values()):
            names += cut
    largest_first = sorted(dict.fromkeys(names), key=lambda name: -sizes[name])
    return [Finding(kind="cut_by_series", class_name=name) for name in largest_first]


def _is_cut(masks: ClassMasks[str], name: str, axis: int, end: int) -> bool:
    """Whether the slice ``end`` cuts through the class as a whole, or through one of its pieces."""
    box = masks.box(name)
    if box is None or not box[axis].start <= end < box[axis].stop:
        return False
    inside = np.moveaxis(masks.within(name, box), axis, 0)
    end -= box[axis].start
    pieces, count = ndimage.label(inside, np.ones((3, 3, 3)))
    at_the_end = np.unique(pieces[end][inside[end]])
    areas = np.array([np.bincount(plane.ravel(), minlength=count + 1)[at_the_end] for plane in pieces])
    whole = inside.sum(axis=(1, 2))
    is_a_cut_piece = (areas[end] >= _CUT * areas.max(axis=0)) & (areas.sum(axis=0) >= _SPECK * whole.sum())
    return bool(whole[end] >= _CUT * whole.max() or is_a_cut_piece.any())


def unexplained_by(policy: Policy, findings: Sequence[Finding]) -> list[Finding]:
    """Drop the findings on a structure that the image's edge also cuts in most calibration masks."""

    def is_usually_cut(name: str) -> bool:
        measured = [case.evidence.masks.classes.get(name) for case in policy.cases if case.evidence]
        cut = [measures.cut_off >= _CUT for measures in measured if measures]
        return 2 * sum(cut) > len(cut)

    return [finding for finding in findings if not (finding.class_name and is_usually_cut(finding.class_name))]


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
    masks, measures = ClassMasks(mask, record.class_labels), None
    if policy and policy.shape_side:
        measures = measure_judged(record.about(policy.structures), mask, geometry, policy.shape_side)
    broken = broken_classes(masks, geometry, None if record.provenance.given_masks else saved)
    record = record.model_copy(update={"mask_findings": broken})
    record = flagged(policy, record, features, measures)
    fitting = policy if policy and policy.given_masks == record.provenance.given_masks else None
    record = _with_slices_and_lesions(record, masks, geometry, saved, fitting)
    # What a policy knows of where masks err, it has learnt from the model's own.
    return locate(record, mask, geometry, saved, policy, None if record.provenance.given_masks else measures)


def measure_judged(record: CaseRecord, mask: np.ndarray, geometry: Geometry, shape_side: int) -> MaskMeasures:
    """Measure the classes of a mask that are judged."""
    structures = record.provenance.structures
    return measure_mask(mask, record.class_labels, geometry.upright_affine, record.voxel_ml, shape_side, structures)


def _with_slices_and_lesions(
    record: CaseRecord, masks: ClassMasks[str], geometry: Geometry, saved: SavedMaps, policy: Policy | None
) -> CaseRecord:
    axis, lesions, counts = slice_axis(geometry), [], {}
    for name, weights in lesion_weights(masks.names, policy.lesion_weights if policy else {}).items():
        pieces = Pieces.of(name, masks, saved)
        lesions += list_lesions(name, pieces, weights, geometry, record.voxel_ml)
        counts[name] = int(pieces.in_mask.sum())
    classes = {
        name: part.model_copy(update={"lesion_count": counts.get(name)}) for name, part in record.classes.items()
    }
    slices = [] if axis is None else slices_to_fix(masks, saved, axis, record.provenance.structures)
    return record.model_copy(update={"slices": slices, "slice_axis": axis, "lesions": lesions, "classes": classes})


def flagged(
    policy: Policy | None, record: CaseRecord, features: Mapping[str, np.ndarray], masks: MaskMeasures | None = None
) -> CaseRecord:
    """Give the record this policy's verdict in the place of any earlier one.

    Args:
        masks: needed by a policy that has a ``shape_side``, unless the case failed.
    """
    record = record.about(policy.structures if policy else record.provenance.structures)
    verdict = _verdict(policy, record.model_copy(update={"classes": record.judged}), features, masks)
    classes = {
        name: class_record.model_copy(update=verdict.classes.get(name, ClassVerdict())._asdict())
        for name, class_record in record.classes.items()
    }
    measured_scores = {name: value for name, value in record.scores.items() if name not in _ADDED_SCORES}
    changes = {
        "review": verdict.review,
        "unfamiliar": verdict.unfamiliar,
        "findings": verdict.findings,
        "reasons": list(dict.fromkeys([*sentences(verdict.findings, flat=record.voxel_ml is None), *record.notes])),
        "scores": {"risk": None} | measured_scores | verdict.scores,
        "classes": classes,
        "policy_sha256": policy.sha256 if policy else None,
        "is_outdated": False,
    }
    return record.model_copy(update=changes)


def _verdict(
    policy: Policy | None, record: CaseRecord, features: Mapping[str, np.ndarray], masks: MaskMeasures | None
) -> Verdict:
    """Apply the policy's rule, and then what overrides it: an empty or broken mask, another axis order, an incomplete
    series. The record has only the classes that are judged.

    A failed case is always flagged, and so is each case of a random network.
    """
    if record.status == "failed":
        return Verdict(True, None, [], {"risk": 1.0}, {})
    verdict = _by_its_rule(policy, record, features, masks)
    if record.status == "empty":  # there is nothing to score, and nothing to expect
        classes = dict.fromkeys(record.classes, ClassVerdict(review=True, risk=1.0))
        verdict = Verdict(True, verdict.unfamiliar, [], dict.fromkeys(verdict.scores) | {"risk": 1.0}, classes)
    else:
        verdict = verdict.flagging([*_absent(policy, record), *_broken(policy, record)])
    seen_as = record.reoriented_to or record.orientation
    if policy and seen_as and not policy.model.reorients and seen_as not in policy.orientations:
        turned = Finding(kind="axis_order", value=seen_as, usual=policy.orientations)
        verdict = replace(verdict.not_judged([turned]), unfamiliar=True)
    incomplete = unexplained_by(policy, record.series_findings) if policy else record.series_findings
    incomplete = [finding for finding in incomplete if finding.class_name in (None, *record.classes)]
    verdict = verdict.not_judged(incomplete) if incomplete else verdict
    if _NOT_CHECKED in record.findings:
        verdict = replace(verdict, findings=[_NOT_CHECKED, *verdict.findings])
    return verdict.not_judged([_RANDOM]) if _RANDOM in record.findings else verdict


def _absent(policy: Policy | None, record: CaseRecord) -> list[Finding]:
    """Find the chosen structures that the mask lacks. Unless it lacks all, a policy knows better, and a lesion may."""
    absent = [name for name, part in record.classes.items() if record.provenance.structures and not part.voxels]
    if len(absent) < len(record.classes):
        absent = [name for name in absent if not (policy or is_named_as_lesions(name))]
    return [Finding(kind="absent", class_name=name) for name in absent]


def _broken(policy: Policy | None, record: CaseRecord) -> list[Finding]:
    """Select the gaps and islands that flag a case. A policy may know that a class has them by nature."""
    known = [case.evidence.broken for case in policy.cases if case.evidence] if policy else []

    def is_natural(name: str, kind: str) -> bool:
        is_common = sum(broken.get(name) == kind for broken in known) > _OFTEN_BROKEN * len(known)
        return is_common or bool(policy and name in policy.lesion_weights)

    found = [finding for finding in record.mask_findings if finding.class_name in record.classes]
    return [finding for finding in found if not is_natural(str(finding.class_name), finding.kind)]


def _by_its_rule(
    policy: Policy | None, record: CaseRecord, features: Mapping[str, np.ndarray], masks: MaskMeasures | None
) -> Verdict:
    """Judge a case by the rule that the policy follows, or without one by the built-in estimate.

    Only labels or readers of enough patients can clear a mask that the built-in estimate flags.
    """
    if policy is None:
        return by_built_in(record)
    others = policy.other_cases(record)
    if policy.risk is None:
        verdict = by_plain_rule(policy, record, features, others)
    else:
        assert masks is not None
        verdict = by_risk(policy, record, Evidence.of_record(record, policy.scores, features, masks), others)
    if policy.given_masks != record.provenance.given_masks or _NOT_CHECKED in record.findings:
        return _of_the_image(verdict, record)
    if not policy.risk or count_patients([case for case in policy.cases if case.is_labelled]) < FEWEST_LABELLED:
        verdict = verdict.at_least(by_built_in(record, limits_under(policy).min_dice_of))
    if policy.model_fails:
        return replace(verdict, review=True, findings=[Finding(kind="model_fails"), *verdict.findings])
    return verdict


def _of_the_image(verdict: Verdict, record: CaseRecord) -> Verdict:
    """Keep only what a policy says of the image, as its masks had another maker or this one was not checked."""
    calibrated_on = "the model's own masks" if record.provenance.given_masks else "masks from elsewhere"
    about_image = [finding for finding in verdict.findings if finding.kind in IMAGE_KINDS]
    if _NOT_CHECKED not in record.findings:
        about_image.append(Finding(kind="other_masks", value=calibrated_on))
    built_in = by_built_in(record)
    kept = replace(
        built_in,
        unfamiliar=verdict.unfamiliar,
        findings=[*built_in.findings, *about_image],
        scores={FEATURES: verdict.scores.get(FEATURES)} | built_in.scores,
    )
    far_out = [finding for finding in verdict.findings if finding.kind == "far_out"]
    return kept.not_judged(far_out) if far_out else kept
