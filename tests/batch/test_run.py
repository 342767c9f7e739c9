import csv
import json

import nibabel as nib
import numpy as np
import pytest

from monai_unc.files import BUNDLES, DEMO_SCANS
from tests.processes import bundle_run
from tests.support import NNUNET, SHARED, dice, needs_shared, oblique_affine, record, save, volume

LEFT = DEMO_SCANS / "left_hippocampus.nii.gz"
SCORES = ["fiu_od", "cv", "ape", "fiu_sq", "pairwise_dice", "soft_dice"]


def test_every_map_has_the_shape_and_affine_of_an_oblique_anisotropic_scan(cli, tmp_path):
    voxels = np.asanyarray(nib.load(LEFT).dataobj)[:, :, ::2]
    scan = save(tmp_path / "scan.nii.gz", voxels, oblique_affine([1, 1, 2]))
    out = tmp_path / "out"
    cli("run", "hippocampus", scan, "-o", out, "--samples", 3, "--maps", "mean,std,entropy,mutual_information,range")
    files = list(out.glob("scan/*.nii.gz"))
    assert len(files) == 8
    for path in files:
        image = nib.load(path)
        assert image.shape == voxels.shape + ((3,) if path.name in ("scan_mean.nii.gz", "scan_std.nii.gz") else ())
        assert np.array_equal(image.affine, nib.load(scan).affine)
        assert image.get_data_dtype() == (np.uint8 if path.name == "scan_seg.nii.gz" else np.float32)
    mask, mean = volume(out, "scan", "seg"), volume(out, "scan", "mean")
    assert dice(mask > 0, mean.argmax(-1) > 0) > 0.93
    chosen = np.take_along_axis(mean, mask[..., None], -1)[..., 0]
    np.testing.assert_allclose(volume(out, "scan", "error_probability"), 1 - chosen, atol=1e-6)

    stored = record(out, "scan")
    assert (stored["format_version"], stored["status"], stored["review"], stored["samples"]) == (1, "ok", None, 3)
    assert stored["classes"]["anterior"]["volume_ml"] == pytest.approx((mask == 1).sum() * 0.002, rel=1e-4)
    band = stored["classes"]["posterior"]["membership"]
    assert np.subtract(band["upper"], band["lower"]).mean() == pytest.approx(stored["classes"]["posterior"]["fiu_od"])
    with (out / "scores.csv").open() as stream:
        (row,) = csv.DictReader(stream)
    assert list(row)[:10] == ["case", "status", "review", "risk", *SCORES]
    assert {name: float(row[name]) if row[name] else None for name in ("risk", *SCORES)} == stored["scores"]


def test_both_commands_give_the_same_files(cli, tmp_path):
    cli("run", "hippocampus", LEFT, "-o", tmp_path / "cli", "--samples", 2, "--rate", 0.2)
    config = BUNDLES / "hippocampus" / "configs" / "inference.json"
    result = bundle_run(config, cwd=tmp_path, dataset_dir=LEFT, output_dir="2024_01", samples=2, rate=0.2)
    assert result.returncode == 0, result.stderr
    for name in ("scores.csv", "left_hippocampus/left_hippocampus_uncertainty.nii.gz"):
        assert (tmp_path / "2024_01" / name).read_bytes() == (tmp_path / "cli" / name).read_bytes()


@pytest.mark.parametrize(("version", "advice"), [(2, "upgrade monai-unc"), ("1", "plain whole number")])
def test_a_recipe_of_another_format_version_is_refused(cli, tmp_path, version, advice):
    (tmp_path / "recipe.json").write_text(json.dumps({"format_version": version}))
    assert advice in cli("check", "hippocampus", LEFT, "--recipe", tmp_path / "recipe.json", code=2)


def test_options_win_over_a_recipe_file(cli, tmp_path):
    recipe = {"format_version": 1, "samples": 2, "rate": 0.3, "tta": [{"_target_": "monai_unc.TTAGamma"}]}
    (tmp_path / "recipe.json").write_text(json.dumps(recipe))
    cli("run", "hippocampus", LEFT, "-o", tmp_path / "a", "--recipe", tmp_path / "recipe.json", "--rate", 0.1)
    used = json.loads((tmp_path / "a" / "run.json").read_text())["recipe"]
    assert (used["samples"], used["rate"], used["tta"][0]["strength"]) == (2, 0.1, 0.25)
    cli("run", "hippocampus", LEFT, "-o", tmp_path / "b", "--recipe", tmp_path / "a" / "run.json")
    assert (tmp_path / "a" / "scores.csv").read_text() == (tmp_path / "b" / "scores.csv").read_text()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["hippocampus", LEFT, "--rate", 2], "rate is 2.0"),
        (["hippocampus", LEFT, "--dropout", "$print(1)"], "dropout is '$print(1)'"),
        (["hippocampus", LEFT, "--dropout", "native"], "no dropout layers"),
        (["hippocampus", LEFT, "--maps", "variance"], "maps holds 'variance'"),
        (["hippocampus", LEFT, "--folds", 0], "--folds does not apply"),
        (["hippocampus", LEFT, "--device", "tpu"], "device is 'tpu'"),
        (["hippocampus", LEFT, "--recipe", "absent.json"], "Cannot read absent.json"),
        (["hippocampus", "absent"], "absent does not exist"),
        (["absent", LEFT], "one of our bundles: hippocampus"),
        ([DEMO_SCANS, LEFT], "is not an nnU-Net trained-model folder"),
    ],
)
def test_a_mistake_gives_one_sentence_and_no_files(cli, tmp_path, words, message):
    (line,) = cli("run", *words, "-o", tmp_path / "out", code=2).splitlines()
    assert message in line
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("settings", "message"),
    [({}, "model_dir is not set; pass --model_dir."), ({"sample": 5}, "did you mean --samples?")],
)
def test_monai_bundle_run_gives_one_sentence_too(tmp_path, settings, message):
    config = BUNDLES / "nnunet" / "configs" / "inference.json"
    result = bundle_run(config, dataset_dir=LEFT, output_dir=tmp_path, **settings)
    assert result.returncode == 2
    assert result.stderr.endswith(f"{message}\n")
    assert "Traceback" not in result.stderr + result.stdout


@needs_shared
def test_masks_match_upstream_nnunet_under_a_harsh_recipe(cli, tmp_path):
    upstream = sorted((NNUNET.parent / "upstream_predictions").iterdir())
    images = SHARED / "msd_hippocampus" / "imagesTr"
    (tmp_path / "cases.csv").write_text("\n".join(["image", *(str(images / path.name) for path in upstream)]))
    out = tmp_path / "out"
    cli("run", NNUNET, tmp_path / "cases.csv", "-o", out, "--samples", 2, "--rate", 0.5, "--placement", "global")
    for path in upstream:
        ours, theirs = volume(out, path.name.removesuffix(".nii.gz"), "seg"), nib.load(path).get_fdata()
        assert min(dice(ours == label, theirs == label) for label in (1, 2)) >= 0.995
