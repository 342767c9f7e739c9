"""The checks of each class, under the class rule by which policies of format 2 keep their flags."""

import itertools

import nibabel as nib
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from monai_unc.metrics.shapes import measure_mask
from monai_unc.quality.checks import best_matches, overlaps, run_checks
from monai_unc.quality.judge import flagged
from monai_unc.quality.policy import Evidence, Policy, Reference
from tests.policy.drawn import MODEL, SCORES, SHAPE, ball, case, hundred_organs, lesions, organs, with_back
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
    return Policy(false_alarm=false_alarm, scores=SCORES, cases=references, **shared)


@pytest.fixture(scope="module")
def policy():
    return policy_of([case(organs(seed), seed) for seed in range(19)])


@pytest.mark.parametrize(
    ("back", "sentence"),
    [
        (np.zeros(SHAPE, bool), "back is missing, though the calibration masks have it."),
        (ball((20, 28, 15), 3.01), "back is 0.12 mL, where 1.3 to 1.6 mL is usual."),
        (sum(ball((x, 28, 15), 4.8) for x in (8, 20, 32)), "back is in three pieces."),
        (ball((30, 28, 15), 7), "back lies 9.9 mm from its usual place"),
        (ball((20, 28, 15), (17, 4.5, 4.5)), "back has an odd shape"),
        (ball((20, 37, 15), 8), "back is cut off by the edge of the image."),
    ],
    ids=["missing", "size", "pieces", "displaced", "shape", "cut_off"],
)
def test_each_fault_of_a_mask_is_named_for_its_class(policy, back, sentence):
    found = flagged(policy, *case(with_back(back), 99))
    assert any(sentence in each for each in found.reasons), found.reasons
    assert (found.review, found.unfamiliar, found.classes["back"].review) == (True, False, True)
    assert found.scores["p_value"] == 1 / 20


def test_one_unstable_class_is_not_averaged_away(policy):
    record, *rest = case(organs(99), 99)
    assert not flagged(policy, record, *rest).review
    worse = record.classes["back"].model_copy(update={"soft_dice": 0.8})
    better = record.classes["front"].model_copy(update={"soft_dice": 0.999})
    found = flagged(policy, record.model_copy(update={"classes": {"front": better, "back": worse}}), *rest)
    assert [each.review for each in found.classes.values()] == [False, True]
    assert [(each.kind, each.class_name) for each in found.findings] == [("unstable", "back")]


def test_lesions_are_not_flagged_for_being_what_they_are():
    policy = policy_of([case(lesions(seed), seed) for seed in range(30)])
    assert sum(flagged(policy, *case(lesions(seed), seed)).review for seed in range(100, 140)) <= 4
    without_organ = flagged(policy, *case(lesions(101) // 2 * 2, 101))
    assert "front is missing" in without_organ.reasons[0]


@pytest.mark.parametrize("features", [{"spectrum": np.zeros(9)}, {"spectrum": np.full(4, np.nan)}, {}])
def test_features_that_cannot_be_compared_never_pass(policy, features):
    record, _, masks = case(organs(99), 99)
    found = flagged(policy, record, features, masks)
    assert (found.review, found.unfamiliar) == (True, True)
    assert "cannot be compared with the calibration scans" in found.reasons[0]


def test_a_policy_of_19_cases_can_flag_one_of_its_own(policy):
    assert sum(flagged(policy, *case(organs(seed), seed)).review for seed in range(19)) == 1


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


def test_one_failed_class_among_a_hundred_is_found_at_the_same_rate():
    policy = policy_of([hundred_organs(seed) for seed in range(9)], 0.1)
    found = flagged(policy, *hundred_organs(50, failed=41))
    assert [name for name, each in found.classes.items() if each.review] == ["organ42"]
    assert sum(flagged(policy, *hundred_organs(seed)).review for seed in range(9)) == 1


def test_one_odd_calibration_mask_lets_no_missing_organ_pass():
    odd = [case(organs(19) % 2, 19), case(organs(20), 20, spacing=2.0)]
    found = flagged(policy_of([*(case(organs(seed), seed) for seed in range(19)), *odd]), *case(organs(99) % 2, 99))
    assert (found.review, found.scores["risk"], found.findings[0].kind) == (True, 1, "missing")
