import shutil

import nibabel as nib
import numpy as np
import pytest
import torch
from monai.bundle import ConfigParser, ConfigWorkflow
from PIL import Image

from monai_unc.models.segmenter import hash_weights
from tests.models.hosts import ARGMAX, INVERT, OVERLAY, QUICK, host, random_host, step
from tests.processes import bundle_run
from tests.support import (
    MAP_STEP,
    SHARED,
    needs_shared,
    oblique_affine,
    record,
    save,
    smooth_noise,
    volume,
)


@pytest.fixture
def scan(tmp_path):
    return save(tmp_path / "scan.nii.gz", smooth_noise((24, 20, 16)), oblique_affine([-1.0, 1.5, 2.0])[:, [1, 0, 2, 3]])


@pytest.mark.parametrize(
    "before",
    [
        [step("Orientationd", axcodes="SAL", labels=None), step("Spacingd", pixdim=[0.6, 0.5, 0.7])],
        [step("Transposed", indices=[0, 3, 1, 2]), step("Flipd", spatial_axis=1)],
        [step("SpatialPadd", spatial_size=[31, 32, 33]), step("Rotate90d")],
        [step("Resized", spatial_size=[48, 44, 40], mode="trilinear"), step("Lambdad", func="$lambda x: x * 1")],
    ],
    ids=["spacing", "transposed", "padded", "resized"],
)
def test_mask_and_maps_lie_on_the_scan_after_any_spatial_steps(cli, tmp_path, scan, before):
    bundle = host(tmp_path / "host #1", before)
    cli("run", bundle, scan, "-o", tmp_path / "out", *QUICK, "--rate", 1e-9, "--tta", "none", "--maps", "mean")
    voxels = nib.load(scan).get_fdata()
    assert (volume(tmp_path / "out", "scan", "seg") == (voxels > 0.5)).mean() > 0.99
    assert np.abs(volume(tmp_path / "out", "scan", "mean")[..., 1] - 1 / (1 + np.exp(2 - 4 * voxels))).mean() < 0.015


def test_labels_are_not_put_through_the_inverse_of_a_normalisation(cli, tmp_path, scan):
    before = [
        step("NormalizeIntensityd", subtrahend=0.25, divisor=0.5),
        step("CenterSpatialCropd", roi_size=[24, 20, 8]),
    ]
    cli("run", host(tmp_path / "host", before, [ARGMAX, INVERT]), scan, "-o", tmp_path / "out", *QUICK)
    expected = nib.load(scan).get_fdata() > 0.5
    expected[..., :4] = expected[..., 12:] = False
    assert np.array_equal(volume(tmp_path / "out", "scan", "seg"), expected)
    assert volume(tmp_path / "out", "scan", "error_probability")[..., :4].max() == 0


def test_2d_networks_take_pictures_and_slices(cli, tmp_path, scan):
    grey = (smooth_noise((20, 30)) * 30 + 120).astype(np.uint8)
    Image.fromarray(grey).convert("RGB").save(tmp_path / "picture.png")
    before = [
        step("ScaleIntensityRanged", a_min=0, a_max=241, b_min=0, b_max=1),
        step("SpatialPadd", spatial_size=[33, 32]),
    ]
    flat = host(tmp_path / "flat", before, dims=2)
    cli("run", flat, tmp_path / "picture.png", "-o", tmp_path / "out", *QUICK, "--tta", "none", "--rate", 1e-9)
    assert np.array_equal(volume(tmp_path / "out", "picture", "seg"), grey.T > 120)
    expected = 1 / (1 + np.exp(np.abs(4 * grey.T.astype(float) / 241 - 2)))
    np.testing.assert_allclose(
        volume(tmp_path / "out", "picture", "error_probability"), expected, atol=MAP_STEP / 2 + 1e-5
    )
    assert "takes 2D images" in cli("run", flat, scan, "-o", tmp_path / "refused", *QUICK, code=1)

    slices = host(
        tmp_path / "slices", dims=2, inferer={"_target_": "SliceInferer", "spatial_dim": 2, "roi_size": [16, 16]}
    )
    cli("run", slices, scan, "-o", tmp_path / "sliced", *QUICK)
    assert np.array_equal(volume(tmp_path / "sliced", "scan", "seg"), nib.load(scan).get_fdata() > 0.5)


def test_overlapping_sigmoid_channels_give_a_4d_mask(cli, tmp_path, scan):
    after = [step("Activationsd", "pred", sigmoid=True), INVERT, step("AsDiscreted", "pred", threshold=0.5)]
    cli("run", host(tmp_path / "host", after=after), scan, "-o", tmp_path / "out", *QUICK)
    assert np.array_equal(volume(tmp_path / "out", "scan", "seg")[..., 1], nib.load(scan).get_fdata() > 0.5)


def test_renumbered_labels_need_their_classes_stated(cli, tmp_path, scan):
    after = [ARGMAX, step("MapLabelValued", "pred", orig_labels=[1], target_labels=[300])]
    run = ["run", host(tmp_path / "host", after=after), scan, "-o", tmp_path / "out", *QUICK]
    assert "set `classes`" in cli(*run, code=1)
    cli(*run, "--classes", '{"background": 0, "$lesion": 300}')
    mask = volume(tmp_path / "out", "scan", "seg")
    assert mask.dtype == np.uint16
    assert record(tmp_path / "out", "scan")["classes"]["$lesion"]["voxels"] == (mask == 300).sum() > 0


@pytest.mark.parametrize(
    ("settings", "code", "message"),
    [
        ({"before": [step("Lambdad", func="$lambda x: x.flip(2)")]}, 1, "flips or swaps axes"),
        ({"before": [step("Lambdad", func="$lambda x: x[:, 2:]")]}, 1, "could not be laid over"),
        ({"network": {"_target_": "tests.support.Threshold", "dims": 2}}, 2, "weights do not fit"),
        ({"after": []}, 2, "set `activation`"),
        (
            {
                "handlers": [
                    {"_target_": "CheckpointLoader", "load_path": "absent.pt", "load_dict": {"model": "@network"}}
                ]
            },
            2,
            "Cannot open absent.pt",
        ),
    ],
)
def test_a_bundle_that_cannot_be_followed_is_refused(cli, tmp_path, scan, settings, code, message):
    assert message in cli("run", host(tmp_path / "host", **settings), scan, "-o", tmp_path / "out", *QUICK, code=code)


def test_check_reports_sites_axes_geometry_drift_and_time(cli, tmp_path, scan):
    bundle = host(tmp_path / "host", [step("Spacingd", pixdim=[0.5, 0.5, 2.0])])
    printed = cli("check", bundle, scan, "--rate", 1e-9, "--tta", "none")
    assert "conv (2 x 70 x 39 x 16)" in printed
    assert "found by watching one pass" in printed
    assert "back-front, left-right\n" in printed
    assert "image correlation 1.000, mask Dice 0.9" in printed
    assert "class_1 +0.0%" in printed
    assert "Time per case" in printed


def test_a_recipe_setting_without_its_prefix_is_not_ignored(tmp_path, scan):
    configs = str([str(host(tmp_path / "host") / "configs" / "inference.json"), str(OVERLAY)])
    result = bundle_run(configs, dataset_dir=scan, output_dir=tmp_path / "out", samples=5)
    assert result.stderr.endswith("did you mean --uncertainty#samples?\n")


def zoo_bundle(name, root):
    """The zoo's configs as they are, with random weights."""
    shutil.copytree(SHARED / "formats" / "monai_bundle" / name, root / "configs")
    parser = ConfigParser()
    parser.read_config(root / "configs" / "inference.json")
    torch.manual_seed(1)
    (root / "models").mkdir()
    torch.save(parser.get_parsed_content("network_def").state_dict(), root / "models" / "model.pt")
    return root / "configs" / "inference.json"


@needs_shared
def test_the_zoos_spleen_bundle_gives_its_own_mask_through_the_overlay(tmp_path):
    config = zoo_bundle("spleen_ct_segmentation", tmp_path / "spleen")
    scan = save(tmp_path / "imagesTs" / "scan.nii.gz", smooth_noise((50, 40, 20)) * 90, oblique_affine([-2, 2, 5]))
    settings = {"dataset_dir": str(tmp_path), "output_dir": str(tmp_path / "own"), "dataloader#num_workers": 0}
    own = ConfigWorkflow(str(config), workflow_type="infer", bundle_root=str(tmp_path / "spleen"), **settings)
    own.initialize()
    own.run()
    configs = str([str(config), str(OVERLAY)])
    result = bundle_run(configs, dataset_dir=scan.parent, output_dir=tmp_path / "out", **{"uncertainty#samples": 2})
    assert result.returncode == 0, result.stderr
    theirs = nib.load(tmp_path / "own" / "scan" / "scan_trans.nii.gz").get_fdata()
    assert 0 < theirs.mean() < 1
    assert np.array_equal(volume(tmp_path / "out", "scan", "seg"), theirs)
    assert list(record(tmp_path / "out", "scan")["classes"]) == ["spleen"]


@needs_shared
def test_the_zoos_prostate_bundle_runs_with_the_weights_that_its_handler_loads(cli, tmp_path, scan):
    bundle = zoo_bundle("prostate_mri_anatomy", tmp_path / "prostate").parents[1]
    weights = torch.load(bundle / "models" / "model.pt")
    head = [name for name in weights if name.startswith("model.2.") and name.endswith("conv.bias")][-1]
    weights[head][2] = 1e4
    torch.save(weights, bundle / "models" / "model.pt")
    cli("run", bundle, scan, "-o", tmp_path / "out", "--samples", 2, "--dropout", "native")
    assert np.unique(volume(tmp_path / "out", "scan", "seg")).tolist() == [2]
    assert record(tmp_path / "out", "scan")["provenance"]["model"]["weights_sha256"] == hash_weights([weights])


def test_a_colour_network_without_metadata_takes_a_picture_saved_as_grey(cli, tmp_path):
    network = {"_target_": "BasicUNet", "spatial_dims": 2, "in_channels": 3, "features": [2] * 6}
    model = random_host(tmp_path / "model", network)
    grey = Image.fromarray(np.uint8(120 + 30 * smooth_noise((32, 32))))
    (tmp_path / "pictures").mkdir()
    for mode in ("L", "RGB"):
        grey.convert(mode).save(tmp_path / "pictures" / f"{mode}.png")
    cli("run", model, tmp_path / "pictures", "-o", tmp_path / "out", "--samples", 2)
    assert np.array_equal(*(volume(tmp_path / "out", mode, "uncertainty") for mode in ("L", "RGB")))


@pytest.mark.parametrize(("norm", "preserved"), [("batch", True), ("instance", False)])
def test_dropout_keeps_the_energy_where_the_network_cannot_restore_it(cli, tmp_path, norm, preserved):
    network = {"_target_": "BasicUNet", "spatial_dims": 2, "features": [2] * 6, "norm": norm}
    model = random_host(tmp_path / "model", network)
    Image.fromarray(np.uint8(120 + 30 * smooth_noise((32, 32)))).save(tmp_path / "a.png")
    (tmp_path / "recipe.json").write_text('{"preserve_energy": false}')
    for out, options, expected in (("own", [], preserved), ("given", ["--recipe", tmp_path / "recipe.json"], False)):
        cli("run", model, tmp_path / "a.png", "-o", tmp_path / out, "--samples", 2, *options)
        assert record(tmp_path / out, "a")["provenance"]["recipe"]["preserve_energy"] is expected


def test_a_policy_sees_grain_that_shrinking_a_picture_averages_away(cli, tmp_path):
    model = host(tmp_path / "model", before=[step("Resized", spatial_size=[16, 16], mode="area")], dims=2)
    grain = 12 * (np.indices((64, 64)).sum(axis=0) % 2 * 2 - 1)
    for folder, seeds, added in (("usual", range(19), 0), ("grainy", [30], grain)):
        (tmp_path / folder).mkdir()
        for seed in seeds:
            pixels = (120 + 20 * smooth_noise((64, 64), seed)).round() + added
            Image.fromarray(np.uint8(pixels)).save(tmp_path / folder / f"{seed}.png")
        cli("run", model, tmp_path / folder, "-o", tmp_path / f"{folder}_out", *QUICK)
    cli("calibrate", tmp_path / "usual_out", "-o", tmp_path / "policy.json", "--scores", "feature_distance")
    cli("report", tmp_path / "grainy_out", "--policy", tmp_path / "policy.json")
    assert "grain at full size" in record(tmp_path / "grainy_out", "30")["reasons"][0]
