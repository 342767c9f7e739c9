"""The risk, the flag that bounds the misses, and the built-in estimate."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import expit
from sklearn.linear_model import Ridge

from monai_unc import Recipe, load
from monai_unc.apps.calibration.calibrate import Goals, risk_policy
from monai_unc.apps.calibration.cohort import SavedCase, as_a_cohort
from monai_unc.files import DEMO_SCANS
from monai_unc.quality import rule
from monai_unc.quality.evidence import Evidence, Reference
from monai_unc.quality.fitting.defaults import CLASS_SCORES
from monai_unc.quality.judge import flagged
from monai_unc.quality.limits import Limits, Outcome
from monai_unc.quality.risk import INPUTS, Pool, Regression, lowered_min_dice
from monai_unc.review.page.worklist import verdict
from tests.policy.drawn import SHAPE, ball, case, hundred_organs, lesions, organs, with_back
from tests.support import table

DEFAULT_RECIPE = Recipe().model_dump(mode="json")
TINY = np.pad(np.uint8([[[1, 1], [1, 1]], [[2, 2], [2, 2]]]), 1)
ONE_CLASS = {"lesion": [1]}
BLANK = {False: case(TINY, 0), True: case(TINY, 0, labels=ONE_CLASS)}


def scored(drawn, doubts, recipe=DEFAULT_RECIPE):
    """Give each class the scores of a mask whose doubt is about 1 - its Dice."""
    record, features, masks = drawn
    classes = {}
    for (name, found), doubt in zip(record.classes.items(), np.broadcast_to(doubts, len(record.classes)), strict=True):
        scores = {"pairwise_dice": 1 - doubt / 2, "soft_dice": 1 - doubt / 3, "ape": doubt / 2, "fiu_od": doubt}
        classes[name] = found.model_copy(update=scores if found.voxels else {"pairwise_dice": 1.0})
    provenance = record.provenance.model_copy(update={"recipe": recipe})
    return record.model_copy(update={"classes": classes, "provenance": provenance}), features, masks


def simulated(rng, signal, one_class=False, difficulty=None):
    """A scan with its true Dice, of which the scores show this share. A class is bad in one scan of four."""
    record, _, masks = BLANK[one_class]
    count = len(record.classes)
    truth = (rng.normal() if difficulty is None else difficulty) * 0.8 + 0.6 * rng.normal(size=count)
    shown = signal * truth + np.sqrt(1 - signal**2) * rng.normal(size=count)
    record = record.model_copy(update={"input_sha256": str(rng.random())})
    drawn = scored((record, {"spectrum": rng.standard_normal(4)}, masks), expit(0.6 * shown - 2.2))
    return drawn, expit(1.45 - 0.9 * truth)


def calibrated(cases, patients=None, **goals):
    """From pairs of a drawn case and its classes' Dice, or one `Outcome`, or None."""
    references = []
    for (record, features, masks), dice in cases:
        values = zip(record.classes, np.broadcast_to(dice, len(record.classes)), strict=True)
        outcomes = {
            name: value if isinstance(value, Outcome) else Outcome.of(value, 1, 1)
            for name, value in values
            if dice is not None
        }
        evidence = Evidence.of_record(record, CLASS_SCORES, features, masks)
        blank = {"empty": False, "scores": {}, "features": {}}
        references.append(Reference(input_sha256=record.input_sha256, outcomes=outcomes, evidence=evidence, **blank))
    saved = [SavedCase(None, record) for (record, _, _), _ in cases]
    references = as_a_cohort(references, patients or [None] * len(cases))
    return risk_policy(saved[0].record.provenance, saved, references, Goals(**goals))


def passes_badly(policy, drawn, dice):
    return dice.min() < 0.7 and not flagged(policy, *drawn).review


@pytest.fixture
def bound_alone(monkeypatch):
    """No mask is flagged for its risk as such, so only the bound on the misses is at work."""
    monkeypatch.setattr(rule, "ALWAYS_FLAGGED", 2)


@pytest.mark.parametrize(("signal", "one_class"), [(0.8, True), (0.8, False), (0, True), (-0.8, False)])
@pytest.mark.parametrize("seed", range(2))
def test_over_all_rotations_of_a_pool_the_miss_rate_is_kept_exactly(bound_alone, seed, signal, one_class):
    """Each rotation is as likely as any other, so this is the guarantee, even where the scores mislead."""
    rng = np.random.default_rng(seed)
    pool = [simulated(rng, signal, one_class, difficulty) for difficulty in np.linspace(-1.5, 2, 20)]
    bad = [at for at, (_, dice) in enumerate(pool) if dice.min() < 0.7]
    for rate, allowed in ((0.05, 1), (0.1, 2)):
        policies = [calibrated(pool[:at] + pool[at + 1 :], miss_rate=rate, min_dice=0.7)[0] for at in bad]
        assert sum(passes_badly(policy, *pool[at]) for policy, at in zip(policies, bad, strict=True)) <= allowed
    assert len(bad) > 2


@pytest.mark.parametrize("scans", [1, 2])
def test_in_a_simulation_few_bad_masks_pass_and_the_plan_foretells_the_reading(scans):
    rng, outcomes, planned = np.random.default_rng(1), [], []
    for _ in range(20):
        cases = [simulated(rng, 0.8, True, difficulty) for difficulty in rng.normal(size=20).repeat(scans)]
        policy, plan, _ = calibrated(cases, np.arange(20).repeat(scans).tolist())
        planned.append(plan.flagged.mean())
        for drawn, (dice,) in (simulated(rng, 0.8, True) for _ in range(20)):
            found = flagged(policy, *drawn)
            low, high = found.classes["lesion"].expected.dice_interval
            outcomes.append((dice < 0.7 and not found.review, found.review, low <= dice <= high, found.scores["risk"]))
    missed, read, covered, risk = np.mean(outcomes, axis=0)
    assert missed <= 0.05
    assert 0.55 > read == pytest.approx(np.mean(planned), abs=0.08)
    assert (covered, risk) == pytest.approx((0.9, 0.25), abs=0.05)


@given(st.integers(0, 99))
@settings(max_examples=8)
def test_an_estimate_is_ridge_regression_and_the_bound_is_the_least_that_a_bad_mask_leads_to(seed):
    rng = np.random.default_rng(seed)
    inputs, built_in = rng.normal(size=(8, 2, len(INPUTS))), rng.normal(-2, 0.5, (8, 2))
    pool = Pool(["a", "b"], np.ones((8, 2), bool), inputs, {}, np.full((8, 2), -np.inf), np.ones((8, 2)))
    dice = np.r_[rng.uniform(0.4, 0.95, (7, 2)), [[np.nan] * 2]]

    def refitted(dice):
        """Of the first member, from the others. A column's firmness is the same as scaling it down."""
        design = np.concatenate([inputs, np.broadcast_to([[1, 1, 0], [1, 0, 1]], (8, 2, 3))], axis=-1)
        design /= np.sqrt([1, 1, 1, 0.25, 1.5, 1.5])
        errors = np.log((1 - dice) / dice) - built_in
        known = np.isfinite(errors) & (np.arange(8) > 0)[:, None]
        return built_in[0] + Ridge(1, fit_intercept=False).fit(design[known], errors[known]).predict(design[0])

    regression = Regression(pool, built_in, dice, [None] * 8, range(8), Limits(min_dice={"b": 0.5}))
    np.testing.assert_allclose(regression.estimate(0).odds, refitted(dice))
    corners = [(a, b) for a in (0.1, 0.7, 0.99) for b in (0.1, 0.5, 0.99) if a <= 0.7 or b <= 0.5]
    least = np.min([refitted(np.r_[dice[:7], [corner]]) for corner in corners], axis=0)
    np.testing.assert_allclose(regression.estimate(0, beside=7).odds, least)


def test_the_risk_agrees_with_the_expected_dice_and_the_verdict():
    rng = np.random.default_rng(0)
    policy = calibrated([simulated(rng, 0.9, True) for _ in range(20)])[0]
    judged = [flagged(policy, *scored(BLANK[True], doubt)) for doubt in np.geomspace(0.02, 0.6, 12)]
    risks, reviews = [found.scores["risk"] for found in judged], [found.review for found in judged]
    assert (risks, reviews, reviews[0], reviews[-1]) == (sorted(risks), sorted(reviews), False, True)
    for found in judged:
        lesion = found.classes["lesion"]
        assert lesion.risk == found.scores["risk"]
        assert (lesion.risk > 0.5) == (lesion.expected.dice < 0.7) == ("probably bad" in verdict(found))
        assert (lesion.risk > 0.05) == (lesion.expected.dice_interval[0] < 0.7)


@pytest.fixture(scope="module")
def with_odd_scans():
    """One calibration mask lacks an organ, one scan has other voxels, and one is noise to the image's checks."""
    drawn = [case(organs(seed), seed) for seed in range(19)] + [case(organs(19) % 2, 19), case(organs(20), 20, 2.0)]
    drawn[0][1]["spectrum"] *= 1000
    return calibrated([(scored(each, 0.08), 0.92) for each in drawn])[0]


@pytest.mark.parametrize(
    ("back", "sentence"),
    [
        (np.zeros(SHAPE, bool), "back is missing, though the calibration masks have it."),
        (ball((20, 28, 15), 3.01), "back is 0.12 mL, where"),
        (sum(ball((x, 28, 15), 4.8) for x in (8, 20, 32)), "back is in three pieces."),
        (ball((30, 28, 15), 7), "from its usual place"),
        (ball((20, 28, 15), (17, 4.5, 4.5)), "back has an odd shape"),
        (ball((20, 37, 15), 8), "back is cut off by the edge of the image."),
    ],
    ids=["missing", "size", "pieces", "displaced", "shape", "cut_off"],
)
def test_a_plainly_wrong_mask_is_flagged_though_the_model_is_sure_and_other_scans_were_odd(
    with_odd_scans, back, sentence
):
    assert not flagged(with_odd_scans, *scored(case(organs(99), 99), 0.08)).review
    found = flagged(with_odd_scans, *scored(case(with_back(back), 99), 0.08))
    assert any(sentence in reason for reason in found.reasons), found.reasons
    assert (found.review, found.unfamiliar, found.classes["back"].risk >= 0.5) == (True, False, True)
    assert found.classes["back"].expected is None or found.classes["back"].expected.dice < 0.7


def test_one_odd_calibration_image_does_not_let_another_pass(with_odd_scans):
    record, _, masks = scored(case(organs(99), 99), 0.08)
    usual, odd = (flagged(with_odd_scans, record, {"spectrum": np.full(4, apart)}, masks) for apart in (0, 15))
    assert odd.classes["back"].expected.dice < usual.classes["back"].expected.dice - 0.01
    assert flagged(with_odd_scans, *scored(case(organs(99), 99, spacing=1.9), 0.08)).findings[0].kind == "far_out"


def test_an_odd_calibration_mask_does_not_silence_the_images_alarm_which_keeps_its_rate():
    drawn = [scored(case(organs(seed) % (3 if seed else 2), seed), 0.08) for seed in range(10)]
    policies = [calibrated([(each, None) for each in drawn if each is not new], false_alarm=0.2)[0] for new in drawn]
    assert sum(flagged(policy, *new).unfamiliar for policy, new in zip(policies, drawn, strict=True)) == 2
    far = flagged(policies[-1], *scored(case(organs(99), 99, features=9), 0.08))
    assert (far.unfamiliar, far.review, far.scores["risk"] >= 0.5) == (True, True, True)


def test_labels_of_familiar_scans_do_not_vouch_for_an_unsure_mask_of_an_unfamiliar_one():
    policy = calibrated([(scored(case(organs(seed), seed), 0.15), 0.98) for seed in range(20)])[0]
    record, _, masks = scored(case(organs(99), 99), 0.6)
    judged = [flagged(policy, record, {"spectrum": np.full(4, apart)}, masks) for apart in (0, 10)]
    assert [(found.unfamiliar, found.review) for found in judged] == [(False, False), (True, True)]
    assert judged[1].classes["back"].expected.dice < 0.7


def test_lesions_are_not_flagged_for_coming_and_going():
    policy = calibrated([(scored(case(lesions(seed), seed), 0.08), 0.92) for seed in range(25)])[0]
    assert sum(flagged(policy, *scored(case(lesions(seed), seed), 0.08)).review for seed in range(100, 130)) <= 3


def test_a_hundred_classes_of_which_many_are_hard_give_a_short_list_of_structures():
    rng = np.random.default_rng(0)
    usual = rng.uniform(0.45, 0.95, 100)

    def drawn(seed, failed=None):
        dice = expit(np.log(usual / (1 - usual)) + rng.normal(0, 0.12, 100))
        return scored(hundred_organs(seed, failed), 1 - dice), dice

    policy, _, said = calibrated([drawn(seed) for seed in range(9)], miss_rate=0.1, false_alarm=0.1)
    assert "does not dependably reach 0.70" in said[-1]
    assert sum(flagged(policy, *drawn(seed)[0]).review for seed in range(50, 54)) <= 1
    found = flagged(policy, *drawn(60, failed=41)[0])
    assert [name for name, each in found.classes.items() if each.review] == ["organ42"]


def test_the_default_dice_is_lowered_only_for_a_class_that_seldom_reaches_it():
    often_bad, seldom_good = np.linspace(0.3, 0.95, 20), np.linspace(0.4, 0.72, 20)
    assert lowered_min_dice({"liver": often_bad, "tumour": seldom_good}) == {"tumour": 0.4}


def test_without_labels_frequent_failure_does_not_count_as_ordinary():
    policy = calibrated([(scored(case(organs(seed), seed), 0.45), None) for seed in range(19)])[0]
    reviews = [flagged(policy, *scored(case(organs(99), 99), doubt)).review for doubt in (0.05, 0.45)]
    assert reviews == [False, True]


def by_hand(found):
    """The built-in risk, from the formula and the weights in docs/flag.md."""
    odds = 2.452 + 0.729 * np.log(1.001 - found["pairwise_dice"]) + 0.821 * np.log(found["ape"] + 0.001)
    return expit((odds - np.log(0.3 / 0.7)) / 0.305)


@pytest.mark.parametrize(
    "settings", [{"samples": 5}, {"samples": 4, "dropout": "signal"}, {"samples": 4, "adapt_rate": True, "rate": 0.5}]
)
def test_the_built_in_estimate_applies_under_every_recipe(settings):
    result = load("hippocampus", **settings)(DEMO_SCANS / "cerebellum.nii.gz")
    present = [found for found in result.classes.values() if found["voxels"]]
    assert [found["risk"] for found in present] == pytest.approx([by_hand(found) for found in present])
    assert result.review


@pytest.mark.parametrize(
    "lost", [{"cv": None, "pairwise_dice": 1.0}, {"cv": 3.3, "pairwise_dice": 0.83}, {"ape": None}]
)
def test_a_class_that_the_samples_lack_is_flagged_though_they_agree(lost):
    record, *rest = scored(BLANK[True], 0.02)
    record = record.model_copy(update={"classes": {"lesion": record.classes["lesion"].model_copy(update=lost)}})
    found = flagged(None, record, *rest)
    assert (found.review, found.scores["risk"], found.findings[0].kind) == (True, 0.5, "lost_in_samples")


@pytest.mark.parametrize("change", [{}, {"samples": 20}])
@pytest.mark.parametrize("usual", [0.02, 0.45])
def test_a_policy_without_labels_flags_whatever_no_policy_does(change, usual):
    recipe = DEFAULT_RECIPE | change
    policy = calibrated([(scored(case(organs(seed), seed), usual, recipe), None) for seed in range(19)])[0]
    for doubt in (0.05, 0.25, 0.45):
        new = scored(case(organs(99), 99), doubt, recipe)
        without, under = flagged(None, *new), flagged(policy, *new)
        assert under.scores["risk"] >= without.scores["risk"]
        assert under.review >= bool(without.review) == (doubt > 0.05)
        said = [finding.value for finding in under.findings if finding.kind == "at_risk"]
        assert said == [found.risk for found in under.classes.values() if found.review]


def test_without_a_policy_a_bad_mask_is_flagged_and_none_is_called_fine(cli, tmp_path):
    (tmp_path / "scans.csv").write_text(
        "\n".join(["image", *(str(DEMO_SCANS / f"{name}.nii.gz") for name in ("cerebellum", "left_hippocampus"))])
    )
    printed = cli("run", "hippocampus", tmp_path / "scans.csv", "-o", tmp_path / "out")
    bad, other = table(tmp_path / "out").values()
    assert (bad["review"], other["review"], float(bad["risk"]) > 0.5 > float(other["risk"])) == ("true", "", True)
    assert "[1/2] cerebellum: REVIEW, risk " in printed and "[2/2] left_hippocampus: not calibrated, risk " in printed
    assert "1 of 2 cases need review. Without a policy, nothing says that the rest are fine." in printed
    assert load("hippocampus")(DEMO_SCANS / "cerebellum.nii.gz").scores["risk"] == pytest.approx(float(bad["risk"]))
