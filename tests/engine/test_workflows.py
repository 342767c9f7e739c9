"""Our bundles under MONAI's own workflow."""

import json
import shutil
import subprocess
import sys

import pytest
import torch
from monai.bundle import ConfigParser, ConfigWorkflow

from monai_unc import load
from monai_unc.errors import root_cause
from monai_unc.files import BUNDLES
from monai_unc.models.segmenter import hash_weights
from tests.models.nnunet_folders import v2_folder, write_case
from tests.models.tiny_sam import tiny_sam
from tests.processes import bundle_run
from tests.support import ROOT, record, save, smooth_noise


@pytest.fixture
def copy(tmp_path):
    """The hippocampus bundle with other weights and small windows, and a scan for it."""
    bundle = shutil.copytree(BUNDLES / "hippocampus", tmp_path / "$copy #1")
    weights = {name: each * 1.01 for name, each in torch.load(bundle / "models" / "model.pt").items()}
    torch.save(weights, bundle / "models" / "model.pt")
    config = bundle / "configs" / "inference.json"
    config.write_text(config.read_text().replace("[40, 56, 40]", "[16, 16, 16]"))
    save(tmp_path / "scan.nii.gz", smooth_noise((12, 12, 12)))
    return config


@pytest.mark.parametrize("old", [None, "stored/v0.2.0/inference.json", "bundles/v0.4.0/hippocampus.json"])
def test_a_copy_of_a_bundle_runs_its_own_weights_with_any_setting_as_an_id(copy, tmp_path, old):
    if old:
        copy.write_text((ROOT / "tests" / old).read_text().replace("[40, 56, 40]", "[16, 16, 16]"))
    paths = {"dataset_dir": str(tmp_path / "scan.nii.gz"), "output_dir": str(tmp_path / "out")}
    workflow = ConfigWorkflow(str(copy), workflow_type="infer", samples=3, preserve_dc=False, maps="range", **paths)
    workflow.initialize()
    workflow.run()
    stored = record(tmp_path / "out", "scan")
    weights = torch.load(copy.parents[1] / "models" / "model.pt")
    assert stored["provenance"]["model"]["weights_sha256"] == hash_weights([weights])
    assert (tmp_path / "out" / "scan" / "scan_range.nii.gz").is_file()
    assert load(copy.parents[1], samples=3, preserve_dc=False)(paths["dataset_dir"]).scores == stored["scores"]


def test_a_parser_that_cannot_know_the_bundles_folder_loads_no_weights(copy):
    parser = ConfigParser()
    parser.read_config(copy)
    with pytest.raises(RuntimeError) as raised:
        parser.get_parsed_content("initialize")
    assert "bundle_root is not set" in str(root_cause(raised.value))


def test_the_command_heeds_the_settings_and_handlers_of_a_copy(cli, copy, tmp_path):
    config = json.loads(copy.read_text()) | {"samples": 2, "rate": 0.3}
    config["handlers"] = [each for each in config["handlers"] if not each["_target_"].endswith("ReportSaver")]
    copy.write_text(json.dumps(config))
    cli("run", copy.parents[1], tmp_path / "scan.nii.gz", "-o", tmp_path / "out", "--rate", 0.2)
    recipe = record(tmp_path / "out", "scan")["provenance"]["recipe"]
    assert (recipe["samples"], recipe["rate"]) == (2, 0.2)
    assert not [*tmp_path.rglob("*.png"), *tmp_path.rglob("*.html")]


def test_the_shown_recipe_gives_way_to_others_until_it_is_changed(copy, tmp_path):
    paths = {"dataset_dir": tmp_path / "scan.nii.gz", "output_dir": tmp_path / "out"}
    (tmp_path / "recipe.json").write_text('{"samples": 2, "rate": 0.2, "tta": "none", "placement": "encoder"}')

    def recipe_with(**settings):
        done = bundle_run(copy, **paths, **settings)
        assert done.returncode == 0, done.stderr
        recipe = record(tmp_path / "out", "scan")["provenance"]["recipe"]
        return recipe["samples"], recipe["rate"], recipe["tta"], recipe["placement"]

    assert recipe_with(recipe=tmp_path / "recipe.json") == (2, 0.2, "none", "encoder")
    assert recipe_with(resume=True) == (2, 0.2, "none", "encoder")
    copy.write_text(copy.read_text().replace('"samples": 6', '"samples": 3').replace('"degrees": 10', '"degrees": 7'))
    typed = {"rate": 0.08, "sampling#placement": "decoder"}
    samples, rate, tta, placement = recipe_with(recipe=tmp_path / "recipe.json", overwrite=True, **typed)
    assert (samples, rate, placement) == (3, 0.08, "decoder")
    assert "'degrees': 7" in str(tta)
    assert load(copy.parents[1]).recipe.samples == 3


def test_a_copy_that_loads_no_weights_is_refused(cli, copy, tmp_path):
    copy.write_text(json.dumps(json.loads(copy.read_text()) | {"initialize": []}))
    assert "loads no weights" in cli("run", copy.parents[1], tmp_path / "scan.nii.gz", "-o", tmp_path / "out", code=2)


def test_loading_one_of_our_bundles_prints_nothing():
    code = "import monai_unc; monai_unc.load('hippocampus')"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert done.stdout + done.stderr == ""


@pytest.mark.parametrize("name", ["hippocampus", "nnunet", "msd_liver", "msd_prostate", "medsam"])
def test_a_bundles_name_gives_the_model_that_its_config_describes(name, tmp_path):
    settings = {}
    if name == "medsam":
        torch.save(tiny_sam().state_dict(), tmp_path / "sam.pth")
        settings = {"checkpoint": str(tmp_path / "sam.pth"), "preprocess": "sam"}
    elif name != "hippocampus":
        channels = {"msd_prostate": ["T2", "ADC"]}.get(name, ["CT"])
        folder = v2_folder(tmp_path, channels=len(channels), dataset={"channel_names": dict(enumerate(channels))})
        settings = {"model_dir": str(folder), "window_step": 0.7}
    assert load(name, **settings).provenance == load(BUNDLES / name, **settings).provenance
    others = {"samples": 5, "tta": "full", "dropout": "signal", "placement": "global", "rate": 0.3, "seed": 1}
    (tmp_path / "recipe.json").write_text(json.dumps(others))
    recipe = load(BUNDLES / name, recipe=tmp_path / "recipe.json", **settings).recipe
    assert recipe.model_dump(include=set(others)) == others


def test_an_nnunet_runs_without_importing_monai(tmp_path):
    words = ["run", "msd_liver", write_case(tmp_path)[0], "-o", tmp_path / "out", "--samples", 2, "--model-dir"]
    words += [v2_folder(tmp_path, dataset={"channel_names": {0: "CT"}})]
    code = "import sys; from monai_unc.cli import app; app(standalone_mode=False); print('monai' in sys.modules)"
    done = subprocess.run([sys.executable, "-c", code, *map(str, words)], capture_output=True, text=True, check=True)
    assert (done.stdout, record(tmp_path / "out", "scan")["status"]) == ("False\n", "ok")
