"""The checks of each class, under a policy without labels."""

import itertools

import nibabel as nib
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from monai_unc.metrics.shapes import measure_mask
from monai_unc.quality.checks import best_matches, overlaps, run_checks
from monai_unc.quality.evidence import Evidence, Reference
from monai_unc.quality.fitting.reading_plan import fit_stored_cases
from monai_unc.quality.judge import flagged
from monai_unc.quality.policy import Policy
from tests.policy.drawn import MODEL, SCORES, ball, case, lesions, organs
from tests.support import dice


def evidence_of(cases):
    found = [Evidence.of_record(record, SCORES, features, masks) for record, features, masks in cases]
    for each in found:
        others = [other for other in found if other is not each]
        each.matches = {name: best_matches(overlaps(each, others, name)) for name in each.masks.classes}
    return found


def policy_of(cases, false_alarm=0.05):
    references = [
        Reference(input_sha256=record.input_sha256, empty=False, scores={}, features={}, evidence=each)
        for (record, *_), each in zip(cases, evidence_of(cases), strict=True)
    ]
    shared = {"model": MODEL, "recipe": {}, "orientations": [], "shape_side": 16}
    fitted = fit_stored_cases({"cases": references, "scores": SCORES, "recipe": {}})
    return Policy(false_alarm=false_alarm, scores=SCORES, **fitted, **shared)


@pytest.fixture(scope="module")
def policy():
    return policy_of([case(organs(seed), seed) for seed in range(19)])


def test_one_unstable_class_is_not_averaged_away(policy):
    record, *rest = case(organs(99), 99)
    assert not flagged(policy, record, *rest).review
    worse = record.classes["back"].model_copy(update={"soft_dice": 0.7})
    better = record.classes["front"].model_copy(update={"soft_dice": 0.999})
    found = flagged(policy, record.model_copy(update={"classes": {"front": better, "back": worse}}), *rest)
    assert [each.review for each in found.classes.values()] == [False, True]
    assert [each.kind for each in found.findings if each.class_name] == ["at_risk", "unstable"]


@pytest.mark.parametrize("features", [{"spectrum": np.zeros(9)}, {"spectrum": np.full(4, np.nan)}, {}])
def test_features_that_cannot_be_compared_never_pass(policy, features):
    record, _, masks = case(organs(99), 99)
    found = flagged(policy, record, features, masks)
    assert (found.review, found.unfamiliar) == (True, True)
    assert "cannot be compared with the calibration scans" in found.reasons[-1]


@given(st.integers(0, 99), st.sampled_from([organs, lesions]))
@settings(max_examples=4)
def test_no_place_in_the_pool_is_special(seed, draw):
    """So the new case's rank is uniform, and over all rotations of a pool the rate is kept exactly."""
    cases = [case(draw(100 * seed + n), 100 * seed + n, 1 + n % 3 / 50, 4 + n % 2) for n in range(10)]
    largest = []
    for new in range(10):
        others = evidence_of(cases[:new] + cases[new + 1 :])
        checks = run_checks(others, evidence_of([cases[new]])[0], SCORES, is_member=False)
        each = np.max([check.deviations for check in checks], axis=0)
        largest.append(np.insert(each[:-1], new, each[-1]))
    np.testing.assert_allclose(largest, [largest[0]] * 10, atol=1e-6)
    judged = [flagged(policy_of(cases[:n] + cases[n + 1 :], 0.2), *cases[n]) for n in range(10)]
    assert sum(found.scores["p_value"] <= 0.2 for found in judged) <= 2


def test_a_shapes_overlap_is_the_dice_of_the_centred_masks():
    radii = [(7, 7, 7), (12, 5, 6), (4, 4, 4)]
    for first, second in itertools.combinations(radii, 2):
        moved = measure_mask(np.uint8(ball((15, 22, 12), first)), {"a": [1]}, np.eye(4), None, 24).classes["a"]
        finer = np.uint8(ball((20, 20, 15), second)).repeat(2, axis=2)
        other = measure_mask(finer, {"a": [1]}, np.diag([1, 1, 0.5, 1]), None, 24).classes["a"]
        expected = dice(ball((20, 20, 15), first), ball((20, 20, 15), second))
        assert moved.shape.overlap(other.shape) == other.shape.overlap(moved.shape) == pytest.approx(expected, abs=0.04)


def test_measures_do_not_depend_on_the_files_axis_order():
    image = nib.Nifti1Image(lesions(3), np.diag([1.0, 2.0, 3.0, 1.0]))
    turned = image.as_reoriented([[2, -1], [0, 1], [1, -1]])
    first, second = (
        measure_mask(np.asanyarray(each.dataobj), {"organ": [1], "both": [1, 2]}, each.affine, 0.006, 16)
        for each in (image, turned)
    )
    assert first == second
    assert first.classes["both"].size == pytest.approx((lesions(3) > 0).sum() * 0.006)


def test_one_odd_calibration_mask_lets_no_missing_organ_pass():
    odd = [case(organs(19) % 2, 19), case(organs(20), 20, spacing=2.0)]
    found = flagged(policy_of([*(case(organs(seed), seed) for seed in range(19)), *odd]), *case(organs(99) % 2, 99))
    assert (found.review, found.scores["risk"] > 0.99, found.findings[0].kind) == (True, True, "missing")
