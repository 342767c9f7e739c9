import json
import shutil

import pytest
import torch
from monai.bundle import ConfigParser, ConfigWorkflow, verify_metadata, verify_net_in_out
from monai.utils import set_determinism

from monai_unc import load
from monai_unc.files import BUNDLES
from monai_unc.models.weights import load_file
from tests.models.nnunet_folders import configuration, v2_folder
from tests.models.tiny_sam import tiny_sam
from tests.support import ROOT, SHARED, needs_shared, save, smooth_noise

CONFIGS = sorted(BUNDLES.glob("*/configs"))
HIPPOCAMPUS = BUNDLES / "hippocampus"
each_bundle = pytest.mark.parametrize("configs", CONFIGS, ids=lambda path: path.parent.name)


@needs_shared
@each_bundle
def test_metadata_is_valid(configs, tmp_path):
    schema = shutil.copy(SHARED / "formats" / "monai_bundle" / "meta_schema_20240725.json", tmp_path)
    assert verify_metadata(meta_file=str(configs / "metadata.json"), filepath=schema) is None


def initialised(config, workflow_type="infer", **settings):
    workflow = ConfigWorkflow(str(config), workflow_type=workflow_type, **settings)
    workflow.initialize()
    return workflow


def test_the_nnunet_bundle_has_monais_properties(tmp_path):
    model = str(v2_folder(tmp_path))
    assert initialised(BUNDLES / "nnunet" / "configs" / "inference.json", model_dir=model).check_properties() == []


@each_bundle
def test_licence_and_model_card_are_there(configs):
    assert (configs.parent / "LICENSE").is_file()
    assert (configs.parent / "docs" / "README.md").is_file()


def test_the_embedded_network_fits_its_metadata_and_its_training_config(tmp_path):
    configs = HIPPOCAMPUS / "configs"
    verify_net_in_out("network_def", str(configs / "metadata.json"), str(configs / "inference.json"))
    inference = initialised(configs / "inference.json")
    assert inference.check_properties() == []
    assert (HIPPOCAMPUS / "models" / "model.pt").stat().st_size <= 5e6

    for number in range(2):
        image = smooth_noise((36, 50, 36), number)
        save(tmp_path / "imagesTr" / f"{number}.nii.gz", image)
        save(tmp_path / "labelsTr" / f"{number}.nii.gz", (image > 1).astype("uint8"))
    training = initialised(configs / "train.json", "train", dataset_dir=str(tmp_path), ckpt_dir=str(tmp_path), epochs=1)
    assert training.check_properties() == []
    training.run()
    set_determinism(None)
    load_file(inference.network_def, tmp_path / "model.pt")


@pytest.mark.parametrize(
    ("name", "model"),
    [
        ("nnunet", {}),
        ("nnunet", {"channels": 2, "configurations": {"3d_fullres": configuration([16, 12], [1.2, 1.2], channels=2)}}),
        ("msd_liver", {"dataset": {"channel_names": {0: "CT"}}}),
        ("msd_prostate", {"channels": 2, "dataset": {"channel_names": {0: "T2", 1: "ADC"}}}),
        ("medsam", None),
    ],
)
def test_a_bundles_network_fits_its_metadata(name, model, tmp_path):
    if model is None:
        torch.save(tiny_sam().state_dict(), tmp_path / "sam.pth")
        settings = {"checkpoint": str(tmp_path / "sam.pth"), "preprocess": "sam"}
    else:
        settings = {"model_dir": str(v2_folder(tmp_path, **model))}
    configs = BUNDLES / name / "configs"
    verify_net_in_out("network_def", str(configs / "metadata.json"), str(configs / "inference.json"), **settings)


@each_bundle
def test_metadata_and_large_files_say_where_the_weights_come_from(configs):
    metadata = json.loads((configs / "metadata.json").read_text())
    assert all(metadata[key] for key in ("data_source", "references", "image_classes", "label_classes"))
    manifest = ROOT / "data_manifests" / f"{configs.parent.name}_weights.json"
    assert manifest.exists() == (configs.parent / "large_files.yml").exists()
    if manifest.exists():
        (file,) = json.loads(manifest.read_text())["files"]
        (large,) = ConfigParser.load_config_file(configs.parent / "large_files.yml")["large_files"]
        assert (large["path"], large["url"]) == (f"models/{file['name']}", file["url"])
        assert large["hash_val"] == (file["checksum"] or {}).get("value", "")
        assert f"large_file('{large['path']}')" in (configs / "inference.json").read_text()


def test_a_large_file_in_the_bundle_is_used_in_the_place_of_a_download(tmp_path, monkeypatch):
    monkeypatch.setattr("monai_unc.models.nnunet.loader.download", None)
    bundle = shutil.copytree(BUNDLES / "msd_liver", tmp_path / "liver")
    models = [v2_folder(tmp_path / "all", name, dataset={"channel_names": {0: "CT"}}) for name in ("2d", "3d_fullres")]
    shutil.make_archive(bundle / "models" / "Task003_Liver", "zip", tmp_path / "all")
    assert load(bundle).provenance == load("msd_liver", model_dir=models[1]).provenance
