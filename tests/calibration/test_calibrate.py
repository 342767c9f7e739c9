"""``calibrate`` makes a policy that flags bad masks and passes good ones."""

import json
import shutil

import nibabel as nib
import numpy as np
import pytest
from scipy import ndimage

from monai_unc import load
from monai_unc.quality.policy import Policy
from tests.cohorts import RECIPE, write_cohort
from tests.support import dice, record, table, volume


def blurred(voxels):
    return ndimage.gaussian_filter(voxels, 0.7)


def halved(voxels):
    return np.where(np.indices(voxels.shape)[0] < 9, voxels, voxels - (voxels > 0.5))


@pytest.fixture
def policy(labelled_policy):
    return labelled_policy


def judged(cli, cohort, folder, policy, **changes):
    for seed, change in enumerate(changes.values(), 100):
        write_cohort(folder, [seed], change)
    printed = cli("run", cohort / "model", folder / "images", "-o", folder / "out", "--policy", policy)
    return {name: record(folder / "out", f"case{seed}") for seed, name in enumerate(changes, 100)}, printed


def test_a_bad_mask_is_reviewed_and_a_good_one_on_an_unfamiliar_image_is_not(
    cli, cohort, policy, tmp_path, few_resamples
):
    cases, _ = judged(cli, cohort, tmp_path, policy, usual=lambda voxels: voxels, blurred=blurred, halved=halved)
    assert [(each["review"], each["unfamiliar"]) for each in cases.values()][:2] == [(False, False), (False, True)]
    assert cases["halved"]["review"] is cases["halved"]["classes"]["class_1"]["review"] is True
    assert cases["halved"]["reasons"][0].startswith("The chance that class_1 has a Dice under 0.70 is")
    assert cases["halved"]["scores"]["risk"] > 0.5 > 0.05 > cases["usual"]["scores"]["risk"]
    truths = []
    for case in cases.values():
        labels = nib.load(tmp_path / "labels" / f"{case['case']}.nii.gz").get_fdata() > 0
        truths.append(dice(volume(tmp_path / "out", case["case"], "seg") > 0, labels))
    usual, cautious, unknown = (case["classes"]["class_1"]["expected"] for case in cases.values())
    assert usual["dice_interval"][0] <= truths[0] <= usual["dice_interval"][1]
    assert (0.7 < cautious["dice"] <= truths[1], unknown) == (True, None)  # the model is sure of the halved mask
    assert truths[2] < 0.7 < 0.9 < min(truths[:2])

    before = table(tmp_path / "out")
    printed = cli("evaluate", tmp_path / "out", "--labels", tmp_path / "labels")
    assert "1 of 1: 1.000 [0.025, 1.000]" in printed  # one of one has a chance of 2.5% at a share of 0.025
    flag = json.loads((tmp_path / "out" / "evaluation.json").read_text())["tables"]["flag"]
    expected = {
        "bad masks flagged": 1,
        "good masks flagged": 0,
        "share to review": 1 / 3,
        "bad masks among the unflagged": 0,
    }
    expected |= {"worst Dice of flagged cases": truths[2], "worst Dice of unflagged cases": np.mean(truths[:2])}
    assert {name: flag[name]["value"]["value"] for name in expected} == pytest.approx(expected)

    cli("run", cohort / "model", tmp_path / "images", "-o", tmp_path / "later", *RECIPE)
    cli("report", tmp_path / "later", "--policy", policy)
    assert table(tmp_path / "later") == before


def test_an_image_far_from_all_calibration_scans_is_reviewed_and_has_no_expected_dice(cli, cohort, policy, tmp_path):
    write_cohort(tmp_path, [100], affine=np.diag([30, 30, 30, 1]))
    cli("run", cohort / "model", tmp_path / "images", "-o", tmp_path / "out", "--policy", policy)
    case = record(tmp_path / "out", "case100")
    assert (case["review"], case["unfamiliar"], case["classes"]["class_1"]["expected"]) == (True, True, None)
    assert "The voxel size is 30 mm left to right, where 1 mm is usual." in case["reasons"]
    assert table(tmp_path / "out")["case100"]["expected_dice_class_1"] == "not known"
    assert "expected Dice not known" in (tmp_path / "out" / "report.html").read_text()


def test_drift_is_said_once_and_calibrating_with_the_new_scans_ends_it(cli, cohort, tmp_path):
    cli("calibrate", cohort / "out", "-o", tmp_path)
    cases, printed = judged(cli, cohort, tmp_path, tmp_path / "policy.json", **dict.fromkeys("abcdef", blurred))
    assert all(case["unfamiliar"] for case in cases.values())
    for text in (printed, cli("report", tmp_path / "out"), (tmp_path / "out" / "report.html").read_text()):
        assert text.count("6 of 6 scans are unfamiliar") == 1
    both = cli("calibrate", cohort / "out", tmp_path / "out", "-o", tmp_path / "both.json")
    assert both.startswith("26 cases calibrate")
    assert "unfamiliar" not in cli("report", tmp_path / "out", "--policy", tmp_path / "both.json").replace(
        str(tmp_path), ""
    )


def test_without_labels_a_policy_gives_a_risk_and_promises_nothing(cli, cohort, tmp_path):
    assert "nothing bounds the misses" in cli("calibrate", cohort / "out", "-o", tmp_path)
    cases, _ = judged(cli, cohort, tmp_path, tmp_path / "policy.json", usual=lambda voxels: voxels, halved=halved)
    usual, half = (each["classes"]["class_1"] for each in cases.values())
    assert (usual["expected"], usual["review"], half["review"]) == (None, False, True)
    assert usual["risk"] < 0.25 < half["risk"]


def test_min_dice_says_what_is_bad_and_the_plan_says_what_that_costs(cli, cohort, tmp_path):
    reviews = []
    for goal, bad in (("0.3", 0), ("0.5,CLASS_1=0.99", 20)):
        options = ["--labels", cohort / "labels", "--min-dice", goal, "--overwrite"]
        printed = cli("calibrate", cohort / "out", *options, "-o", tmp_path)
        assert f"bad in {bad} of the 20 labelled scans" in printed
        assert f"Expect to read about {5 * bad}% of new scans" in printed
        assert ("The model fails" if bad else "2% needs 49 and 1% needs 99") in printed
        model = load(cohort / "model", policy=tmp_path / "policy.json")
        reviews.append(model(next(write_cohort(tmp_path, [100]).iterdir())).review)
    assert reviews == [False, True]


def test_calibrating_needs_neither_the_model_nor_the_scans_and_writes_one_file(cli, cohort, tmp_path):
    model = shutil.copytree(cohort / "model", tmp_path / "model")
    cli("run", model, write_cohort(tmp_path, range(9)), "-o", tmp_path / "out", *RECIPE)
    calibrate = ["calibrate", tmp_path / "out", "--labels", tmp_path / "labels", "--false-alarm", 0.1, "-o"]
    cli(*calibrate, tmp_path / "first.json")
    shutil.rmtree(model)
    shutil.rmtree(tmp_path / "images")
    cli(*calibrate, tmp_path / "second.json")
    first, second = map(Policy.load, sorted(tmp_path.glob("*.json")))
    assert first.error_model and first.sha256 == second.sha256


def test_a_policy_is_small_plain_data_without_names(policy, cohort):
    text = policy.read_text()
    assert len(text) < 2e6
    assert "case0" not in text and str(cohort) not in text
    assert json.loads(text)["format_version"] == Policy.newest_format == 4
