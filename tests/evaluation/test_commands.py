import json
import shutil

import nibabel as nib
import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from monai_unc.apps.evaluation import tune
from monai_unc.quality.evaluation import metrics
from tests.cohorts import RECIPE, noisy, write_cohort
from tests.support import dice, record, volume


@pytest.fixture(autouse=True)
def few_resamples(monkeypatch):
    monkeypatch.setattr(metrics, "RESAMPLES", 40)


def test_evaluate_counts_every_case_and_gives_the_baselines(cli, cohort, unlabelled_policy, tmp_path):
    write_cohort(tmp_path, range(6))
    write_cohort(tmp_path, [6], lambda voxels: voxels - 5)
    images = write_cohort(tmp_path, [7], lambda voxels: voxels * 0)
    out, other, odd = tmp_path / "out", tmp_path / "other", tmp_path / "odd"
    cli("run", cohort / "model", images, "-o", out, *RECIPE, code=1)
    cli("run", cohort / "model", images, "-o", other, *RECIPE, "--rate", 0.4, code=1)
    cli("run", cohort / "model", write_cohort(odd, range(50, 54), noisy), "-o", odd / "out", *RECIPE)
    options = ["--labels", tmp_path / "labels", "--ood", odd / "out", "--policy", unlabelled_policy]
    printed = cli("evaluate", out, *options, "--compare", other)
    assert "8 cases, 6 ok, 1 empty, 1 failed" in printed
    tables = json.loads((out / "evaluation.json").read_text())["tables"]

    names = [f"case{seed:03}" for seed in range(6)]
    scores = [
        dice(volume(out, name, "seg") > 0, nib.load(tmp_path / "labels" / f"{name}.nii.gz").get_fdata() > 0)
        for name in names
    ]
    found = tables["masks"]["all classes"]["dice"]
    assert found["low"] < found["value"] == pytest.approx(sum(scores) / 8)
    assert f"{found['value']:.3f}" in printed
    assert set(tables["maps"]) == {"calibrated_error", "error_probability", "uncertainty", "one_pass", "all_zero"}
    assert {"fiu_od", "soft_dice", "volume", "p_value"} < set(tables["ranking"])
    assert tables[f"against {other}"]["uce_class_std"]["difference"]["value"] < 0

    detection = tables[f"unfamiliar {odd / 'out'}"]
    familiar = [record(out, name)["scores"]["fiu_od"] for name in names] + [9, 9]
    unfamiliar = [record(odd / "out", f"case{seed:03}")["scores"]["fiu_od"] for seed in range(50, 54)]
    assert detection["fiu_od"]["auroc"]["value"] == pytest.approx(
        roc_auc_score([0] * 8 + [1] * 4, familiar + unfamiliar)
    )
    assert detection["feature_distance"]["auroc"]["value"] == 6 / 8
    assert set(detection["fiu_od"]["auroc"]["p_against"]) == {"soft_dice", "volume"}

    assert "rate was 0.08 and is 0.4" in cli("evaluate", out, "--ood", odd / "out", other, code=2)
    assert "nothing to evaluate against" in cli("evaluate", out, code=2)
    assert "does not match case" in cli("evaluate", out, *options, "--patients", "^p", code=2)


def test_labels_of_another_task_are_refused(cli, cohort, tmp_path):
    labels = shutil.copytree(cohort / "labels", tmp_path / "labels")
    nib.save(nib.Nifti1Image(np.full((20, 20, 16), 2, np.uint8), np.eye(4)), labels / "case000.nii.gz")
    assert "has label 2, which is none of the model's" in cli("evaluate", cohort / "out", "--labels", labels, code=2)


@pytest.fixture
def search(cli, cohort, tmp_path):
    def run(*options, code=0):
        images = write_cohort(tmp_path, range(5))
        files = ["--labels", tmp_path / "labels", "-o", tmp_path / "recipe.json"]
        return cli("tune", cohort / "model", images, *files, "--sites", "conv", "--tta", "none", *options, code=code)

    return run


def test_tune_drops_poor_settings_keeps_the_drift_limit_and_writes_a_recipe_that_runs(cli, search, cohort, tmp_path):
    search("--max-drift", 0.002)
    recipe = json.loads((tmp_path / "recipe.json").read_text())
    best, *others = recipe["tuning"]["table"]
    assert (recipe["samples"], recipe["tta"], recipe["dropout"], recipe["rate"]) == (
        6,
        "none",
        best["dropout"],
        best["rate"],
    )
    assert (best["cases"], abs(best["drift"]) <= 0.002) == (5, True)
    rivals = [row for row in others if row["cases"] == 5]
    assert len(rivals) == 2 < len(others)
    assert all(row["average_precision"] <= best["average_precision"] or abs(row["drift"]) > 0.002 for row in rivals)
    cli("run", cohort / "model", tmp_path / "images", "-o", tmp_path / "out", "--recipe", tmp_path / "recipe.json")
    assert record(tmp_path / "out", "case000")["provenance"]["recipe"]["rate"] == best["rate"]
    assert "No setting that was tried" in search("--dropout", "signal", "--rate", 0.9, "--max-drift", 0, code=2)


def test_tune_stops_at_its_budget_and_resumes_without_repeating_a_trial(search, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        minutes = iter(range(0, 60000, 60))
        patch.setattr(tune, "monotonic", lambda: next(minutes))  # each trial takes one
        first = search("--minutes", 3, "--max-drift", 0.5)
    assert "The time ran out" in first
    second = search("--max-drift", 0.5)
    trials = [line for line in (first + second).splitlines() if line.startswith("case ")]
    assert first.count("case 1:") == 3
    assert len(trials) == len(set(trials)) == 12 * 2 + 4 * 2 + 3
    assert "case 1:" not in search("--max-drift", 0.5)
