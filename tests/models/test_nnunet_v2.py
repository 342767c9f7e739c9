import json
import os

import nibabel as nib
import numpy as np
import pytest
import torch
from nnunetv2.inference.export_prediction import export_prediction_from_logits
from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor
from nnunetv2.utilities.label_handling.label_handling import convert_labelmap_to_one_hot
from PIL import Image

from monai_unc import UncertaintyError, find_cases, load_nnunet
from monai_unc.io.read import read_scan
from monai_unc.metrics.interpolation import regrid
from monai_unc.models.nnunet.v2_plans import PlansV2
from tests.models.nnunet_folders import configuration, unperturbed, v2_folder, write_case
from tests.support import SHARED, needs_shared, record, save, volume

FLAT = {"2d": configuration([16, 12], [1.2, 1.2])}
REGIONS = {"labels": {"background": 0, "whole": [1, 2], "core": 2}, "regions_class_order": [1, 2]}
VARIANTS = {
    "3d with two channels": {"channels": 2, "mirror": (0, 1, 2)},
    "2d": {"name": "2d", "configurations": FLAT, "mirror": (0, 1)},
    "residual encoder": {"configurations": {"3d_fullres": configuration([8, 16, 12], [2, 1.2, 1.2], residual=True)}},
    "old plans": {"configurations": {"3d_fullres": configuration([8, 16, 12], [4, 1.2, 1.2], old=True)}},
    "several folds": {"folds": (0, 1, 3, "all")},
    "regions": {"dataset": REGIONS},
    "ignore label": {"dataset": {"labels": {"background": 0, "outer": 1, "inner": 2, "ignore": 3}}},
    "transposed": {"plans": {"transpose_forward": [2, 0, 1], "transpose_backward": [1, 2, 0]}},
    "no mirroring": {"mirror": None, "trainer": "nnUNetTrainerNoMirroring"},
    "batch norm": {"trainer": "nnUNetTrainerBN"},
    "reorienting reader": {"plans": {"image_reader_writer": "NibabelIOWithReorient"}},
}


def upstream(folder, files, output, previous=None, **options):
    """nnU-Net's own logits. Its mask goes to ``output`` plus the ending."""
    predictor = nnUNetPredictor(device=torch.device("cpu"), allow_tqdm=False, **options)
    predictor.initialize_from_trained_model_folder(str(folder), None)
    plans = (predictor.plans_manager, predictor.configuration_manager, predictor.dataset_json)
    data, coarse, properties = plans[1].preprocessor_class().run_case([str(each) for each in files], previous, *plans)
    if previous:
        data = np.vstack([data, convert_labelmap_to_one_hot(coarse[0], [1, 2], data.dtype)])
    with pytest.MonkeyPatch.context() as patch:
        # nnU-Net adds its windows up in half precision, which rounds logits at the image's corners to integers.
        patch.setattr(torch, "half", torch.float32)
        logits = predictor.predict_logits_from_preprocessed_data(torch.from_numpy(data))
    export_prediction_from_logits(logits, properties, plans[1], plans[0], plans[2], str(output))
    return logits.float()


def assert_as_upstream(cli, tmp_path, folder, files, previous=None):
    logits = upstream(folder, files, tmp_path / "upstream", previous)
    torch.testing.assert_close(unperturbed(load_nnunet(folder), files[0]), logits, atol=1e-3, rtol=0)
    cli("run", folder, files[0], "-o", tmp_path / "out", "--samples", 3, "--placement", "global")
    (written,) = tmp_path.glob("upstream.*")
    theirs = np.array(Image.open(written)).T if written.suffix == ".png" else nib.load(written).get_fdata()
    assert len(np.unique(theirs)) > 1
    assert (volume(tmp_path / "out", "scan", "seg") == theirs).mean() > 0.9995


@pytest.mark.filterwarnings("ignore:Detected old nnU-Net plans")
@pytest.mark.parametrize("variant", VARIANTS)
def test_each_variant_matches_nnunets_own_prediction(cli, tmp_path, variant):
    files = write_case(tmp_path / "scans", VARIANTS[variant].get("channels", 1))
    assert_as_upstream(cli, tmp_path, v2_folder(tmp_path, **VARIANTS[variant]), files)


@pytest.mark.parametrize(("step", "mirroring"), [(0.8, False), (1, True), (0.3, False)])
def test_the_step_and_mirroring_are_nnunets_own(tmp_path, step, mirroring):
    folder, files = v2_folder(tmp_path), write_case(tmp_path / "scans")
    logits = upstream(folder, files, tmp_path / "upstream", tile_step_size=step, use_mirroring=mirroring)
    ours = unperturbed(load_nnunet(folder, window_step=step, mirroring=mirroring), files[0])
    torch.testing.assert_close(ours, logits, atol=1e-3, rtol=0)
    assert (unperturbed(load_nnunet(folder), files[0]) - logits).abs().max() > 0.1


def test_a_cascade_matches_nnunets_own_prediction(cli, tmp_path):
    stages = {
        "3d_fullres": configuration([8, 16, 12], [2.0, 1.2, 1.2]),
        "3d_lowres": {"inherits_from": "3d_fullres", "spacing": [3.0, 2.0, 2.0]},
        "3d_cascade_fullres": {"inherits_from": "3d_fullres", "previous_stage": "3d_lowres"},
    }
    files = write_case(tmp_path / "scans")
    cascade = v2_folder(tmp_path, "3d_cascade_fullres", configurations=stages)
    with pytest.raises(UncertaintyError, match=r"needs its first stage in .*3d_lowres"):
        load_nnunet(cascade)
    upstream(v2_folder(tmp_path, "3d_lowres", configurations=stages), files, tmp_path / "coarse")
    assert_as_upstream(cli, tmp_path, cascade, files, str(tmp_path / "coarse.nii.gz"))


def test_a_colour_picture_matches_nnunets_own_prediction(cli, tmp_path):
    folder = v2_folder(
        tmp_path,
        "2d",
        configurations={"2d": configuration([16, 12], [1.0, 1.0], channels=3)},
        channels=3,
        plans={"image_reader_writer": "NaturalImage2DIO"},
        dataset={"file_ending": ".png"},
    )
    Image.fromarray(np.random.default_rng(0).integers(1, 255, (30, 41, 3), np.uint8)).save(tmp_path / "scan_0000.png")
    assert_as_upstream(cli, tmp_path, folder, [tmp_path / "scan_0000.png"])


@pytest.mark.parametrize("orientation", ["stored", "RAS", "SLP"])
def test_a_coordinate_ramp_comes_back_where_it_was(tmp_path, orientation):
    plans = {"transpose_forward": [2, 0, 1], "transpose_backward": [1, 2, 0]}
    stage = configuration([8, 16, 12], [0.8, 0.9, 1.1]) | {"normalization_schemes": ["NoNormalization"]}
    model = load_nnunet(v2_folder(tmp_path, configurations={"3d_fullres": stage}, plans=plans), orientation=orientation)
    ramp = np.pad(np.tensordot([1.0, 2.0, 3.0], np.indices((20, 22, 18)), 1) + 1, [(3, 0), (0, 2), (1, 4)])
    path = save(tmp_path / "ramp.nii.gz", ramp, np.diag([-1.0, 1.3, 1.5, 1])[[1, 2, 0, 3]])
    prepared = model.prepare(read_scan([path], model.needs), find_cases(path)[0])
    back = regrid(prepared.image[0], prepared.from_scan, ramp.shape).numpy()
    np.testing.assert_allclose(back[8:-5, 5:-7, 6:-9], ramp[8:-5, 5:-7, 6:-9], atol=0.01)
    assert np.array_equal(back > 0, ramp > 0)


def test_mixed_axis_orders_need_an_orientation(cli, tmp_path):
    folder, (path,) = v2_folder(tmp_path), write_case(tmp_path / "scans")
    nib.save(nib.as_closest_canonical(nib.load(path)), tmp_path / "scans" / "turned.nii.gz")
    run = ["run", folder, path.parent, "-o", tmp_path / "out", "--samples", 2]
    assert "different axis orders (scan is LPS, turned is RAS)" in cli(*run, code=2)
    cli(*run, "--orientation", "lps")
    for kind in ("seg", "uncertainty"):
        turned = volume(tmp_path / "out", "turned", kind)[::-1, ::-1]
        np.testing.assert_allclose(turned, volume(tmp_path / "out", "scan", kind), atol=1e-5)


def test_regions_are_the_classes(cli, tmp_path):
    cli("run", v2_folder(tmp_path, dataset=REGIONS), *write_case(tmp_path), "-o", tmp_path / "out", "--samples", 2)
    mask, classes = volume(tmp_path / "out", "scan", "seg"), record(tmp_path / "out", "scan")["classes"]
    assert {name: each["voxels"] for name, each in classes.items()} == {
        "whole": (mask > 0).sum(),
        "core": (mask == 2).sum(),
    }


def test_folds_can_be_picked(tmp_path):
    folder = v2_folder(tmp_path, folds=(0, 1, 3, "all"))
    assert load_nnunet(folder, folds="3,0").folds == ["0", "3"]
    assert load_nnunet(folder, folds="all").record() != load_nnunet(folder, folds=1).record()
    with pytest.raises(UncertaintyError, match="has only the folds 0, 1, 3, all"):
        load_nnunet(folder, folds=[2])
    with pytest.raises(UncertaintyError, match=f"did you mean {folder}"):
        load_nnunet(tmp_path)


@pytest.mark.parametrize(
    "name",
    [
        "dynamic_network_architectures.architectures.unet.PlainConvUNet",
        "torch.nn.LeakyReLU",
        "resample_data_or_seg_to_shape",
        "ZScoreNormalization",
        "DefaultPreprocessor",
        "SimpleITKIO",
    ],
)
def test_plans_that_name_other_code_are_refused(tmp_path, name):
    plans = v2_folder(tmp_path) / "plans.json"
    plans.write_text(plans.read_text().replace(name, "builtins.print"))
    with pytest.raises(UncertaintyError, match=r"refused.*'builtins\.print'"):
        load_nnunet(plans.parent)


def test_a_checkpoint_that_holds_code_is_refused(tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.makedirs, (str(tmp_path / "made"),)

    folder = v2_folder(tmp_path)
    torch.save({"network_weights": MakesAFolder()}, folder / "fold_0" / "checkpoint_final.pth")
    with pytest.raises(UncertaintyError, match=r"refused: it holds os\.makedirs"):
        load_nnunet(folder)
    assert not (tmp_path / "made").exists()


@needs_shared
@pytest.mark.parametrize("name", ["plans_new_format", "plans_old_format", "plans_resenc_m"])
def test_real_prostate_plans_build_their_network(tmp_path, name):
    source = SHARED / "formats" / "nnunet_v2" / "Dataset005_Prostate"
    (tmp_path / "plans.json").write_bytes((source / f"{name}.json").read_bytes())
    (tmp_path / "dataset.json").write_bytes((source / "dataset.json").read_bytes())
    patch = json.loads((tmp_path / "plans.json").read_text())["configurations"]["3d_fullres"]["patch_size"]
    with torch.device("meta"):
        network = PlansV2.read(tmp_path, "3d_fullres").build_network("nnUNetTrainer")
        assert network(torch.empty(1, 2, *patch)).shape == (1, 3, *patch)
