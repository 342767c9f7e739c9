import json
import shutil

import nibabel as nib
import numpy as np
import pytest
import torch

from monai_unc.quality.judge import flagged
from monai_unc.quality.policy import Policy
from monai_unc.runs.folder import RunFolder
from monai_unc.runs.judging import flagged_from_disk
from tests.cohorts import RECIPE, noisy, write_cohort
from tests.models.nnunet_folders import configuration, v2_folder
from tests.support import Threshold, record, save, smooth_noise, volume


@pytest.fixture
def calibrate(cli, cohort, tmp_path):
    return lambda *options, code=0, run=cohort / "out": cli(
        "calibrate", run, "-o", tmp_path / "policy.json", *options, code=code
    )


@pytest.fixture
def run(cli, cohort, tmp_path):
    def with_policy(*options, code=0, model=cohort / "model"):
        files = [tmp_path / "images", "-o", tmp_path / "out", "--policy", tmp_path / "policy.json"]
        return cli("run", model, *files, *options, code=code)

    return with_policy


def test_a_policy_says_which_question_fired(calibrate, run, cohort, tmp_path):
    printed = calibrate("--labels", cohort / "labels", "--scores", "fiu_od,feature_distance")
    assert "takes from labels only" in printed
    assert "case0" not in (tmp_path / "policy.json").read_text()
    write_cohort(tmp_path, [100])
    write_cohort(tmp_path, [101], noisy)
    write_cohort(tmp_path, [102], lambda voxels: voxels - 5)
    write_cohort(tmp_path, [103], affine=np.diag([-1, -1, 1, 1]))
    write_cohort(tmp_path, [104], lambda voxels: voxels * 0)
    run(code=1)  # the recipe comes from the policy
    ordinary, degraded, empty, turned, failed = (record(tmp_path / "out", f"case{seed}") for seed in range(100, 105))
    assert (ordinary["review"], ordinary["reasons"]) == (False, [])
    assert ordinary["scores"]["p_value"] > 0.05
    assert ordinary["classes"]["class_1"]["expected"] is None
    assert (degraded["review"], degraded["scores"]["p_value"]) == (True, 1 / 21)
    assert (degraded["unfamiliar"], degraded["classes"]["class_1"]["expected"]) == (True, None)
    assert degraded["reasons"][-1].startswith("The image is unfamiliar")
    assert "stored as LPS and the calibration scans as RAS" in turned["reasons"][-1]
    assert [(each["review"], each["scores"]["risk"]) for each in (empty, failed)] == [(True, 1)] * 2


def test_one_score_gives_the_papers_rule(calibrate, cohort, tmp_path):
    calibrate("--scores", "fiu_od", "--false-alarm", 0.2)
    policy, records = Policy.load(tmp_path / "policy.json"), list(RunFolder(cohort / "out").records())
    scores = np.array([each.scores["fiu_od"] for each in records])
    judged = [flagged(policy, each, {}) for each in records]
    assert [each.scores["p_value"] for each in judged] == [np.sum(scores >= score) / 20 for score in scores]
    assert [each.review for each in judged] == (scores > np.quantile(scores, 0.8)).tolist()
    assert judged[scores.argmax()].reasons[0].startswith(f"The mask is unstable: fiu_od is {scores.max():.3f}")


def test_several_scores_share_one_false_alarm_rate(calibrate, cohort, tmp_path):
    calibrate("--scores", "fiu_od,cv,soft_dice,feature_distance", "--false-alarm", 0.1)
    policy, folder = Policy.load(tmp_path / "policy.json"), RunFolder(cohort / "out")
    judged = [flagged_from_disk(policy, folder, each) for each in folder.records()]
    assert sorted(each.scores["p_value"] for each in judged) == [rank / 20 for rank in range(1, 21)]
    assert sum(each.review for each in judged) == 2


def test_a_policy_refuses_another_model_or_recipe(calibrate, run, cohort, tmp_path):
    calibrate()
    write_cohort(tmp_path, [100])
    assert "samples was 4 and is 6" in run("--samples", 6, code=2)
    other = shutil.copytree(cohort / "model", tmp_path / "other")
    torch.save(Threshold(level=0.4).state_dict(), other / "model.pt")
    assert "the weights changed" in run(model=other, code=2)
    assert not (tmp_path / "out").exists()


def test_resuming_with_a_policy_flags_saved_cases_without_inference(cli, calibrate, run, cohort, tmp_path):
    calibrate()
    scans = write_cohort(tmp_path, [101], lambda voxels: voxels - (voxels > 0.5) * (np.indices(voxels.shape)[0] > 8))
    plain = ["run", cohort / "model", scans, "-o", tmp_path / "out", *RECIPE]
    cli(*plain)
    assert "case101:" not in run("--resume")
    assert record(tmp_path / "out", "case101")["review"] is True
    assert "case101,ok,true" in (tmp_path / "out" / "scores.csv").read_text()
    assert "pass --policy" in cli(*plain, "--resume", code=2)


def test_calibration_refusals(calibrate, cohort, tmp_path):
    assert "needs at least 99 calibration cases; the run has 20" in calibrate("--false-alarm", 0.01, code=2)
    assert "between 0 and 1" in calibrate("--false-alarm", 5, code=2)
    assert "no score 'dice'" in calibrate("--scores", "dice", code=2)
    assert "not the output folder of a run" in calibrate(run=cohort, code=2)
    assert "no label image for case case000" in calibrate("--labels", cohort / "model", code=2)
    copy = shutil.copytree(cohort / "out", tmp_path / "copy")
    for name in ("case000", "case001"):
        (copy / name / f"{name}.json").write_text(json.dumps(record(copy, name) | {"status": "empty"}))
    assert "at least 59 calibration cases, as 2 have an empty mask" in calibrate("--scores", "cv", run=copy, code=2)
    labelled = ["--labels", cohort / "labels"]
    assert "needs --labels or a review for at least 99 patients, and 20 have" in calibrate(
        *labelled, "--miss-rate", 0.01, code=2
    )
    assert "at least 19 calibration patients, and the 20 scans are of 2 by" in calibrate(
        "--patients", r"case\d\d", code=2
    )
    assert "the classes are class_1" in calibrate("--min-dice", "0.7,tumour=0.5", code=2)
    assert "takes no --min-dice" in calibrate("--scores", "cv", "--min-dice", 0.7, code=2)
    calibrate()
    assert "pass --overwrite" in calibrate(code=2)
    (tmp_path / "policy.json").write_text('{"format_version": 5}')
    with pytest.raises(ValueError, match="upgrade monai-unc"):
        Policy.load(tmp_path / "policy.json")


def test_new_scans_are_brought_to_the_axis_order_that_all_calibration_scans_had(cli, tmp_path):
    model = v2_folder(tmp_path, configurations={"3d_fullres": configuration([8, 8, 8], [1.0] * 3)})
    for seed in range(4):
        save(tmp_path / "usual" / f"{seed}.nii.gz", 100 + 20 * smooth_noise((10, 12, 8), seed), np.diag([1, 1.2, 2, 1]))
    cli("run", model, tmp_path / "usual", "-o", tmp_path / "first", "--samples", 2)
    cli("calibrate", tmp_path / "first", "--false-alarm", 0.2, "-o", tmp_path)
    change = np.array([[2, -1], [0, 1], [1, -1]])
    nib.save(nib.load(tmp_path / "usual" / "0.nii.gz").as_reoriented(change), tmp_path / "usual" / "turned.nii.gz")
    cli("run", model, tmp_path / "usual", "-o", tmp_path / "out", "--policy", tmp_path / "policy.json")
    for kind in ("seg", "uncertainty"):
        expected = nib.apply_orientation(volume(tmp_path / "first", "0", kind), change)
        np.testing.assert_allclose(volume(tmp_path / "out", "turned", kind), expected, atol=1e-5)
    turned = record(tmp_path / "out", "turned")
    assert (turned["reoriented_to"], "axis_order" in str(turned["findings"])) == ("RAS", False)


def test_the_plain_rule_flags_features_that_it_cannot_compare(calibrate, cohort, tmp_path):
    calibrate("--scores", "feature_distance")
    policy, usual = Policy.load(tmp_path / "policy.json"), next(RunFolder(cohort / "out").records())
    assert flagged(policy, usual, {"spectrum": np.zeros(3)}).findings[0].kind == "not_comparable"
