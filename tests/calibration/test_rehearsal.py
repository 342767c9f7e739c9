"""``calibrate`` makes a policy that flags bad masks and passes good ones, and rehearses where masks go wrong."""

import itertools
import json
import re
import shutil

import nibabel as nib
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import ndimage

from monai_unc import Model, load
from monai_unc.apps.calibration import damage, rehearsal
from monai_unc.io.case import Case
from monai_unc.io.read import read_image
from monai_unc.io.scan import Geometry
from monai_unc.quality.policy import Policy
from tests.cohorts import RECIPE, write_cohort
from tests.models.hosts import random_host
from tests.models.nnunet_folders import v2_folder, write_case
from tests.stored_models import FAMILIES
from tests.support import dice, oblique_affine, record, save, smooth_noise, table, volume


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


@pytest.mark.parametrize(
    ("error", "options"), [(torch.OutOfMemoryError(), []), (RuntimeError("CUDA error: busy"), ["--overwrite"])]
)
def test_copies_that_met_a_passing_error_are_rehearsed_the_next_time(
    cli, cohort, tmp_path, monkeypatch, error, options
):
    def fail(*_):
        raise error

    with monkeypatch.context() as patch:
        patch.setattr(Model, "one_pass", fail)
        assert "There is no rehearsal" in cli("calibrate", cohort / "out", "-o", tmp_path)
    assert f"on {rehearsal.COPIES} damaged copies" in cli("calibrate", cohort / "out", "-o", tmp_path, *options)


def test_drift_is_said_once_and_calibrating_with_the_new_scans_ends_it(cli, cohort, tmp_path):
    assert "no rehearsal, because --minutes is 0" in cli("calibrate", cohort / "out", "--minutes", 0, "-o", tmp_path)
    cases, printed = judged(cli, cohort, tmp_path, tmp_path / "policy.json", **dict.fromkeys("abcdef", blurred))
    assert all(case["unfamiliar"] for case in cases.values())
    for text in (printed, cli("report", tmp_path / "out"), (tmp_path / "out" / "report.html").read_text()):
        assert text.count("6 of 6 scans are unfamiliar") == 1
    both = cli("calibrate", cohort / "out", tmp_path / "out", "--minutes", 0, "-o", tmp_path / "both.json")
    assert both.startswith("26 cases calibrate")
    assert "unfamiliar" not in cli("report", tmp_path / "out", "--policy", tmp_path / "both.json").replace(
        str(tmp_path), ""
    )


def test_without_labels_a_policy_gives_a_risk_and_promises_nothing(cli, cohort, tmp_path):
    assert "nothing bounds the misses" in cli("calibrate", cohort / "out", "--minutes", 0, "-o", tmp_path)
    cases, _ = judged(cli, cohort, tmp_path, tmp_path / "policy.json", usual=lambda voxels: voxels, halved=halved)
    usual, half = (each["classes"]["class_1"] for each in cases.values())
    assert (usual["expected"], usual["review"], half["review"]) == (None, False, True)
    assert usual["risk"] < 0.25 < half["risk"]


def test_min_dice_says_what_is_bad_and_the_plan_says_what_that_costs(cli, cohort, tmp_path):
    reviews = []
    for goal, bad in (("0.3", 0), ("0.5,CLASS_1=0.99", 20)):
        options = ["--labels", cohort / "labels", "--min-dice", goal, "--minutes", 0, "--overwrite"]
        printed = cli("calibrate", cohort / "out", *options, "-o", tmp_path)
        assert f"bad in {bad} of the 20 labelled scans" in printed
        assert f"Expect to read about {5 * bad}% of new scans" in printed
        assert ("The model fails" if bad else "2% needs 49 and 1% needs 99") in printed
        model = load(cohort / "model", policy=tmp_path / "policy.json")
        reviews.append(model(next(write_cohort(tmp_path, [100]).iterdir())).review)
    assert reviews == [False, True]


def test_a_rehearsal_keeps_to_its_time_and_goes_on_to_the_same_policy(cli, cohort, tmp_path, monkeypatch):
    command = ["calibrate", cohort / "out", "--minutes", 1, "-o"]
    cli(*command, tmp_path / "unbroken.json")
    clock = itertools.count(step=0.7)  # two looks at it for each copy
    monkeypatch.setattr(rehearsal, "monotonic", lambda: next(clock))
    first = cli(*command, tmp_path / "policy.json")
    assert "ran out before it was complete; run the same command again" in first
    assert Policy.load(tmp_path / "policy.json").error_model
    assert 30 < len(json.loads((tmp_path / "policy.rehearsal.json").read_text())["copies"]) < 45
    second = cli("calibrate", cohort / "out", "-o", tmp_path / "policy.json")
    assert "Rehearsed 8 of" in first and "Rehearsed 8 of" not in second
    assert Policy.load(tmp_path / "policy.json").sha256 == Policy.load(tmp_path / "unbroken.json").sha256


def test_the_flags_do_not_depend_on_the_time_for_a_rehearsal(cli, cohort, policy, tmp_path):
    printed = cli("calibrate", cohort / "out", "--labels", cohort / "labels", "--minutes", 1e-9, "-o", tmp_path)
    assert "at most 5% of new scans like these will pass unflagged with a bad mask" in printed
    hurried, whole = Policy.load(tmp_path / "policy.json"), Policy.load(policy)
    assert (hurried.risk, hurried.cases, hurried.error_model) == (whole.risk, whole.cases, None)


def test_a_model_that_has_moved_must_be_named_and_be_the_same(cli, cohort, tmp_path):
    model = shutil.copytree(cohort / "model", tmp_path / "model")
    cli("run", model, write_cohort(tmp_path, range(9)), "-o", tmp_path / "out", *RECIPE)
    calibrate = ["calibrate", tmp_path / "out", "--false-alarm", 0.1, "--overwrite", "-o", tmp_path]
    moved = model.rename(tmp_path / "moved")
    assert "no rehearsal, because the run's model cannot be used" in cli(*calibrate)
    assert "damaged copies of 9 scans" in cli(*calibrate, "--model", moved)
    assert "not the one of the run" in cli(*calibrate, "--model", moved, "--activation", "sigmoid", code=2)
    shutil.rmtree(tmp_path / "images")
    assert "only 0 with a mask are where the run read them" in cli(*calibrate, "--model", moved)


def test_a_policy_is_small_plain_data_without_names(policy, cohort):
    text = policy.read_text()
    assert len(text) < 2e6
    assert "case0" not in text and str(cohort) not in text
    assert json.loads(text)["format_version"] == Policy.newest_format == 3


def test_one_pass_gives_what_a_run_gives(tmp_path):
    model, (path,) = load(v2_folder(tmp_path, folds=(0, 1)), samples=2), write_case(tmp_path / "scans")
    result, (mask, error) = model(path), model.one_pass(read_image(path), Case("scan", (path,)))
    assert np.array_equal(mask, result.mask)
    np.testing.assert_allclose(error[result.saved.box], result.saved.maps["one_pass"], atol=1e-3)


@pytest.mark.parametrize("kind", damage.IN_PLACE + damage.MOVING, ids=lambda each: each.__name__)
@given(st.floats(0.3, 1), st.integers(0, 99), st.sampled_from([(24, 28, 12), (40, 32, 1)]))
@settings(max_examples=6)
def test_damage_changes_the_image_and_the_truth_moves_with_it(kind, strength, seed, shape):
    spacing, rng = np.array([1.0, 1.0, 2.0]), np.random.default_rng(seed)
    ball = np.linalg.norm((np.indices(shape).T - np.subtract(shape, 1) / 2) * spacing, axis=-1).T < 7
    geometry = Geometry.from_affine(shape, oblique_affine(spacing))
    before = damage.Subject(np.float32(ball + rng.normal(0, 0.05, shape))[None], np.uint8(ball)[None], geometry)
    after = kind(before, strength, rng)
    assert after.image.shape == after.truth.shape == (1, *after.geometry.shape)
    assert np.isfinite(after.image).all() and not np.array_equal(after.image, before.image)
    if kind in damage.IN_PLACE:
        assert np.array_equal(after.truth, before.truth)
    else:
        assert dice(after.image > 0.5, after.truth > 0) > 0.8
    if kind is damage.voxel_size:
        assert after.truth.sum() * after.geometry.voxel_ml == pytest.approx(ball.sum() * geometry.voxel_ml, rel=0.5)


def test_a_network_that_takes_only_some_sizes_rehearses_on_the_rest(cli, tmp_path):
    network = {"_target_": "UNet", "spatial_dims": 3, "in_channels": 1, "out_channels": 2}
    model = random_host(tmp_path / "model", network | {"channels": [2, 2, 2], "strides": [2, 2]})
    cli("run", model, write_cohort(tmp_path, range(9)), "-o", tmp_path / "out", "--samples", 2)
    printed = cli("calibrate", tmp_path / "out", "--false-alarm", 0.1, "-o", tmp_path)
    assert 60 <= int(re.search(r"on (\d+) damaged copies", printed)[1]) < rehearsal.COPIES


def test_medsam_rehearses_with_the_boxes_of_its_run(cli, tmp_path):
    model, *options = FAMILIES["medsam"](tmp_path)
    for seed in range(9):
        save(tmp_path / "scans" / f"scan{seed}.nii.gz", 100 + 20 * smooth_noise((12, 12, 8), seed))
    cli("run", model, tmp_path / "scans", "-o", tmp_path / "out", "--samples", 2, *options)
    calibrate = ["calibrate", tmp_path / "out", "--false-alarm", 0.1, "--overwrite", "-o", tmp_path]
    assert "damaged copies of 9 scans" in cli(*calibrate)
    copies = json.loads((tmp_path / "policy.rehearsal.json").read_text())["copies"].values()
    assert {each["kind"] for each in copies if each} == {each.__name__ for each in damage.IN_PLACE}
    options[-1].write_text(options[-1].read_text().replace(",10,10", ",11,11"))
    assert "the boxes are not those of the run" in cli(*calibrate)
