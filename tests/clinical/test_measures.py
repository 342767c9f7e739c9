"""Volumes with error bars, the slices to fix, and the list of lesions."""

import csv
import json
import shutil

import nibabel as nib
import numpy as np
import pytest
import torch
from monai.metrics import compute_average_surface_distance, compute_hausdorff_distance
from scipy import ndimage

from monai_unc import load
from monai_unc.quality.fitting.lesions import LabelledPieces, fit_lesion_weights
from tests.cohorts import RECIPE, write_cohort
from tests.models.hosts import host
from tests.support import oblique_affine, record, save, table, volume

NAMED = json.dumps({"background": 0, "liver tumour": 1})


@pytest.fixture(scope="module")
def lesions(cli, tmp_path_factory):
    """A phantom with 200 lesions, 10 that are just too faint, and 5 that cannot be seen; and 7 false ones."""
    root, rng = tmp_path_factory.mktemp("lesions"), np.random.default_rng(0)
    image, labels = np.zeros((2, 64, 64, 32), np.float32)
    corners = 8 * rng.permutation(np.argwhere(np.ones((8, 8, 4)))) + 2
    for corner, brightness in zip(corners, [1.0] * 200 + [0.49] * 10 + [0.0] * 5 + [-1.0] * 7, strict=False):
        box = tuple(map(slice, corner, corner + rng.integers(2, 5, 3)))
        image[box], labels[box] = abs(brightness), brightness >= 0
    affine = oblique_affine([1, 1, 2])
    save(root / "labels" / "a.nii.gz", np.uint8(labels), affine)
    (root / "recipe.json").write_text(json.dumps({"dropout": "none", "tta": [{"_target_": "TTANoise", "std": 0.03}]}))
    recipe = ["--samples", 12, "--classes", NAMED, "--recipe", root / "recipe.json"]
    cli("run", host(root / "model"), save(root / "a.nii.gz", image, affine), "-o", root / "out", *recipe)
    return root


def test_each_of_200_lesions_is_listed_with_its_volume_and_place_and_faint_ones_as_candidates(lesions):
    listed, mask = record(lesions / "out", "a")["lesions"], volume(lesions / "out", "a", "seg")
    pieces, count = ndimage.label(mask, np.ones((3, 3, 3)))
    in_mask = [lesion for lesion in listed if lesion["in_mask"]]
    assert sorted(pieces[*lesion["centre_voxel"]] for lesion in in_mask) == list(range(1, count + 1)) and count == 207
    for lesion in in_mask:
        assert lesion["volume_ml"] == pytest.approx(np.sum(pieces == pieces[*lesion["centre_voxel"]]) * 0.002)
        place = nib.affines.apply_affine(oblique_affine([1, 1, 2]), lesion["centre_voxel"])
        assert lesion["centre_mm"] == pytest.approx(place, abs=0.01)
    image, candidates = nib.load(lesions / "a.nii.gz").get_fdata(), listed[207:]
    assert len(candidates) >= 10 and {round(image[*found["centre_voxel"]], 2) for found in candidates} == {0.49}
    assert max(found["confidence"] for found in candidates) < min(found["confidence"] for found in in_mask)
    with (lesions / "out" / "lesions.csv").open() as stream:
        rows = list(csv.DictReader(stream))
    assert [(row["class"], json.loads(row["centre_mm"]), row["in_mask"]) for row in rows] == [
        ("liver tumour", found["centre_mm"], str(found["in_mask"]).lower()) for found in listed
    ]


def test_evaluate_counts_lesions_and_measures_volumes_and_surfaces(cli, lesions, tmp_path, few_resamples):
    out = shutil.copytree(lesions / "out", tmp_path / "out")
    cli("evaluate", out, "--labels", lesions / "labels")
    tables = json.loads((out / "evaluation.json").read_text())["tables"]
    found = {key: cell["value"] for name in tables for key, cell in tables[name].get("liver tumour", {}).items()}
    assert (found["sensitivity"], found["sensitivity_with_candidates"]) == pytest.approx((200 / 215, 210 / 215))
    assert (found["false_findings"], found["false_candidates"]) == (7, 0)
    mask, labels = volume(out, "a", "seg"), np.asanyarray(nib.load(lesions / "labels" / "a.nii.gz").dataobj)
    assert found["volume_bias"] == pytest.approx(int(mask.sum()) / int(labels.sum()) - 1)
    pair, options = [torch.tensor(side)[None, None] for side in (mask, labels)], {"spacing": (1.0, 1.0, 2.0)}
    distances = (
        compute_hausdorff_distance(*pair, include_background=True, percentile=95, **options),
        compute_average_surface_distance(*pair, include_background=True, symmetric=True, **options),
    )
    assert (found["hausdorff_95"], found["surface_distance"]) == pytest.approx(tuple(map(float, distances)), abs=1e-3)


def test_a_file_of_the_users_named_as_the_lesions_table_stays(cli, lesions, tmp_path):
    out = shutil.copytree(lesions / "out", tmp_path / "out")
    ledger = json.loads((out / ".monai_unc.json").read_text())
    del ledger["files"]["lesions.csv"]
    (out / ".monai_unc.json").write_text(json.dumps(ledger))
    (out / "lesions.csv").write_text("mine")
    assert "a file of yours has that name" in cli("report", out) and (out / "lesions.csv").read_text() == "mine"


def test_labels_show_which_classes_come_in_pieces_and_calibrate_their_confidence():
    rng = np.random.default_rng(0)

    def scan(true_count):
        inputs = np.c_[np.ones(60), rng.normal(0, 2, (60, 2)), np.zeros(60)]
        return LabelledPieces(true_count, inputs, rng.random(60) < 1 / (1 + np.exp(-inputs @ [-1, 0.3, 1.5, 0])))

    weights = fit_lesion_weights(
        [{"kidneys": scan(2), "spots": scan(count % 5), "tumour": scan(1)} for count in range(20)]
    )
    assert set(weights) == {"spots", "tumour"} and weights["spots"] == pytest.approx([-1, 0.3, 1.5, 0], abs=0.25)


@pytest.mark.parametrize(("spacing", "axis"), [([1, 1, 1], 2), ([1, 3, 1], 1)])
def test_the_slice_that_the_model_is_unsure_of_comes_first(cohort, spacing, axis):
    image = np.pad(np.ones((12, 12, 12), np.float32), 4)
    np.moveaxis(image, axis, 0)[9] *= 0.5
    result = load(cohort / "model", samples=4, tta="none")(nib.Nifti1Image(image, np.diag([*spacing, 1])))
    assert (result.record.slice_axis, result.slices[0]["index"], result.lesions) == (axis, 9, [])
    assert [found["risk"] for found in result.slices] == sorted(
        (found["risk"] for found in result.slices), reverse=True
    )


def test_the_table_has_volumes_without_the_models_bias_and_intervals_that_cover(cli, cohort, tmp_path):
    cli("run", cohort / "model", write_cohort(tmp_path, range(40, 90)), "-o", tmp_path / "calibration", *RECIPE)
    cli("calibrate", tmp_path / "calibration", "--labels", tmp_path / "labels", "-o", tmp_path)
    cli("report", out := shutil.copytree(cohort / "out", tmp_path / "out"), "--policy", tmp_path / "policy.json")
    (name,), rows = record(out, "case000")["classes"], [row for row in table(out).values() if row["review"] == "false"]
    true = np.array([nib.load(cohort / "labels" / f"{row['case']}.nii.gz").get_fdata().sum() / 1000 for row in rows])
    of_the_mask, corrected, low, high = (
        np.array([float(row[f"{column}_{name}"]) for row in rows])
        for column in ("volume_ml", "expected_volume_ml", "volume_ml_low", "volume_ml_high")
    )
    assert abs(np.median(corrected / true) - 1) < 0.015 < 0.03 < np.median(of_the_mask / true) - 1
    assert np.mean((low <= true) & (true <= high)) >= 0.75 and np.median((high - low) / true) < 0.15
