import shutil

import pytest
from monai.bundle import ConfigWorkflow, verify_metadata, verify_net_in_out
from monai.utils import set_determinism

from monai_unc.files import BUNDLES
from monai_unc.models.weights import load_file
from tests.models.nnunet_folders import v2_folder
from tests.support import SHARED, needs_shared, save, smooth_noise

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
