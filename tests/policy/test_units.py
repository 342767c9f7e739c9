"""Masks that are bad in the user's units: by their volume, or by the distance of their surface."""

import json
import shutil

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from monai.metrics import compute_average_surface_distance, compute_hausdorff_distance
from scipy import ndimage

from monai_unc import UncertaintyError
from monai_unc.metrics.boxes import ClassMasks
from monai_unc.quality import rule
from monai_unc.quality.judge import flagged
from monai_unc.quality.limits import AskedLimits, Limits, Outcome
from monai_unc.quality.truth import Truth
from tests.policy.test_risk import calibrated, simulated
from tests.review.readers import decide, flag_only
from tests.support import overwrite_mask, save, smooth_noise, table, volume


def test_limits_are_read_for_all_classes_or_for_each():
    classes = ["liver", "Left kidney", "tumour"]
    limits = AskedLimits(" left kidney = .5, 0.8,", "tumour=0.4", "5,liver=12").read(classes)
    assert limits.min_dice == {"liver": 0.8, "Left kidney": 0.5, "tumour": 0.8}
    assert limits.max_volume_error == {"tumour": 0.4}
    assert limits.max_distance == {"liver": 12, "Left kidney": 5, "tumour": 5}
    for kind in ("min_dice", "max_volume_error"):
        for wrong in ("70", "0,7", "0.7,0.5", "tumour=", "nan", "tumour:0.5"):
            with pytest.raises(UncertaintyError, match="such as"):
                AskedLimits(**{kind: wrong}).read(classes)
    with pytest.raises(UncertaintyError, match="--max-distance names 'spleen'"):
        AskedLimits(max_distance="spleen=3").read(classes)


def test_a_volume_error_is_a_share_of_the_true_volume():
    limits = Limits(max_volume_error={"a": 0.15})
    answers = [limits.is_bad("a", Outcome.of(0.9, 10000, voxels)) for voxels in (8490, 8510, 11490, 11510)]
    assert answers == [True, False, False, True] and not limits.is_bad("b", Outcome.of(0.9, 10000, 8000))


@given(st.integers(0, 99), st.sampled_from([(14, 12, 9), (20, 18, 1)]))
def test_distances_are_monais(seed, shape):
    masks, spacing = [np.uint8(smooth_noise(shape, seed + n) > 0.5) for n in (0, 100)], [0.7, 1.1, 3.0]
    ours = Truth(*(ClassMasks(mask, {"a": [1]}) for mask in masks)).surface_distances("a", spacing)
    tensors = [torch.tensor(np.pad(mask.squeeze(), 1))[None, None] for mask in masks]
    settings = {"include_background": True, "spacing": spacing[: tensors[0].ndim - 2]}
    theirs = (
        compute_hausdorff_distance(*tensors, percentile=95, **settings),
        compute_average_surface_distance(*tensors, symmetric=True, **settings),
    )
    assert ours == pytest.approx([float(each) for each in theirs], rel=1e-4)


@pytest.mark.parametrize("limit", [{"max_volume_error": 0.15}, {"max_distance": 5}])
@pytest.mark.parametrize("seed", range(3))
def test_the_miss_rate_is_kept_exactly_even_where_they_go_with_a_high_dice(monkeypatch, limit, seed):
    monkeypatch.setattr(rule, "ALWAYS_FLAGGED", 2)
    rng, pool = np.random.default_rng(seed), []
    for number in range(20):
        drawn, (dice,) = simulated(rng, 0.8, True, number / 10 - 2)
        is_off = number % 4 == seed
        pool.append((drawn, Outcome.of(max(dice, 0.71), 1000, 1000 + 300 * is_off, 1 + 9 * is_off)))
    passed = 0
    for at in range(seed, 20, 4):
        policy = calibrated(pool[:at] + pool[at + 1 :], min_dice=0.7, **limit)[0]
        passed += not flagged(policy, *pool[at][0]).review
    assert passed <= 1


@pytest.mark.parametrize(
    ("option", "words"),
    [(("--max-volume-error", 0.3), "a volume error over 30%"), (("--max-distance", 1.5), "distance over 1.5 mm")],
)
@pytest.mark.usefixtures("few_resamples")
def test_calibrate_evaluate_and_the_audit_agree_on_what_is_bad(cli, cohort, tmp_path, option, words):
    out = shutil.copytree(cohort / "out", tmp_path / "out")

    def grown(mask):
        """Half of the ball grows by three voxels, which leaves a Dice over 0.5."""
        return np.uint8(mask | ndimage.binary_dilation(mask, iterations=3) & (np.arange(20)[:, None, None] < 9))

    for number, case in enumerate(table(out)):
        mask = volume(out, case, "seg") > 0
        save(tmp_path / "labels" / f"{case}.nii.gz", grown(mask) if number < 3 else np.uint8(mask))
    labels = "--labels", tmp_path / "labels", "--min-dice", 0.5
    assert "bad in 0 of the 20" in cli("calibrate", out, *labels, "-o", tmp_path / "dice.json")
    printed = cli("calibrate", out, *labels, *option, "-o", tmp_path)
    assert "bad in 3 of the 20" in printed and words in printed and "at most 5%" in printed
    for judging in (option, ("--policy", tmp_path / "policy.json")):
        cli("evaluate", out, *labels, *judging)
        flag = json.loads((out / "evaluation.json").read_text())["tables"]["flag"]
        assert flag["bad masks flagged"]["value"]["total"] == 3
    assert flag["bad masks flagged"]["value"]["count"] >= 2
    cli("report", out, "--policy", tmp_path / "policy.json")
    assert any(words in row["reasons"] for row in table(out).values())
    flag_only(out, set())
    cli("report", out, "--audit", 2)
    first, second = (case for case, row in table(out).items() if row["audit"] == "true")
    overwrite_mask(out, first, grown(volume(out, first, "seg") > 0))
    assert "1 of them (50.0%) had a bad mask" in decide(cli, out, {second: "accept"})
