import json
import pickle
import shutil

import nibabel as nib
import numpy as np
import pytest
import torch
from batchgenerators.augmentations.utils import resize_segmentation
from nnunet.inference.segmentation_export import save_segmentation_nifti_from_softmax
from nnunet.postprocessing.connected_components import load_postprocessing, load_remove_save
from nnunet.training.model_restore import load_model_and_checkpoint_files
from nnunet.utilities.one_hot_encoding import to_one_hot

from monai_unc import UncertaintyError, load_nnunet
from monai_unc.io.read import read_image
from monai_unc.models.nnunet.v1_plans import PlansV1
from monai_unc.models.weights import load_pickle, load_weights
from tests.models.nnunet_folders import unperturbed, v1_folder, v1_plans, v1_stage, v2_folder, write_case
from tests.support import SHARED, needs_shared, record, save, volume

REAL = SHARED / "formats" / "nnunet_v1"
THICK = v1_stage([4, 16, 12], [4.0, 1.2, 1.2], [[1, 2, 2], [2, 2, 2]], [[1, 3, 3], [3, 3, 3], [3, 3, 3]])
FINE, COARSE = v1_stage([8, 16, 12], [2.0, 1.2, 1.2]), v1_stage([8, 12, 12], [3.0, 2.0, 2.0])
COMPONENTS = {"for_which_classes": [[1, 2], 2], "min_valid_object_sizes": "{(1, 2): 1e9, 2: 30.0}"}

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::UserWarning", "ignore::DeprecationWarning")


@pytest.fixture(autouse=True)
def let_upstream_load_our_checkpoints(monkeypatch):
    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")


def upstream(folder, files, output, previous=None, mirroring=True, step=0.5):
    """The steps of v1's ``predict_cases``, without its worker processes. Returns the probabilities."""
    trainer, folds = load_model_and_checkpoint_files(str(folder), None, False, "model_final_checkpoint")
    data, _, properties = trainer.preprocess_patient([str(each) for each in files])
    if previous:
        coarse = np.asanyarray(nib.load(previous).dataobj).T.transpose(trainer.transpose_forward)
        data = np.vstack([data, to_one_hot(resize_segmentation(coarse, data.shape[1:], 1), [1, 2])], dtype=np.float32)
    predictions = []
    for fold in folds:
        trainer.load_checkpoint_ram(fold, False)
        axes = trainer.data_aug_params["mirror_axes"]
        predictions.append(
            trainer.predict_preprocessed_data_return_seg_and_softmax(
                data, mirroring, axes, step_size=step, mixed_precision=False
            )[1]
        )
    probabilities = np.mean(predictions, axis=0)
    restored = probabilities.transpose(0, *(axis + 1 for axis in trainer.transpose_backward))
    save_segmentation_nifti_from_softmax(restored, str(output), properties, 1)
    if (folder / "postprocessing.json").is_file():
        load_remove_save(str(output), str(output), *load_postprocessing(folder / "postprocessing.json"))
    return probabilities


def assert_as_upstream(cli, tmp_path, folder, files, previous=None, scan=None, model=()):
    probabilities = upstream(folder, files, tmp_path / "upstream.nii.gz", previous)
    np.testing.assert_allclose(unperturbed(load_nnunet(folder), files[0]), probabilities, atol=1e-3)
    cli("run", *(model or [folder]), scan or files[0], "-o", tmp_path / "out", "--samples", 2)
    (mask,) = tmp_path.glob("out/*/*_seg.nii.gz")
    theirs = nib.load(tmp_path / "upstream.nii.gz").get_fdata()
    assert len(np.unique(theirs)) > 1
    assert (nib.load(mask).get_fdata() == theirs).mean() > 0.9995


@pytest.mark.parametrize(
    ("plans", "settings"),
    [
        (v1_plans([THICK], ["nonCT", "CT2"], masked=True), {"folds": (0, 1), "postprocessing": COMPONENTS}),
        (v1_plans([v1_stage([16, 12], [9.0, 1.2, 1.2])], ["nonCT"]), {"name": "2d"}),
        (v1_plans([COARSE, FINE]), {"name": "3d_lowres"}),
        (v1_plans([COARSE, THICK], ["noNorm"], transpose=(2, 0, 1)), {"stage": 1}),
    ],
    ids=["3d_fullres with folds and postprocessing", "2d", "3d_lowres", "transposed"],
)
def test_each_configuration_matches_nnunet_v1(cli, tmp_path, plans, settings):
    files = write_case(tmp_path / "scans", plans["num_modalities"])
    assert_as_upstream(cli, tmp_path, v1_folder(tmp_path, plans, **settings), files)


def test_the_step_and_mirroring_are_those_of_nnunet_v1(tmp_path):
    folder, files = v1_folder(tmp_path, v1_plans([FINE])), write_case(tmp_path / "scans")
    probabilities = upstream(folder, files, tmp_path / "upstream.nii.gz", mirroring=False, step=0.8)
    ours = unperturbed(load_nnunet(folder, mirroring=False, window_step=0.8), files[0])
    np.testing.assert_allclose(ours, probabilities, atol=1e-3)


def test_the_cascade_matches_nnunet_v1(cli, tmp_path):
    plans, files = v1_plans([COARSE, FINE]), write_case(tmp_path / "scans", border=False)
    upstream(v1_folder(tmp_path, plans, "3d_lowres"), files, tmp_path / "coarse.nii.gz")
    cascade = v1_folder(tmp_path, plans, "3d_cascade_fullres", stage=1)
    assert_as_upstream(cli, tmp_path, cascade, files, tmp_path / "coarse.nii.gz")


def real_prostate_plans(width):
    return load_pickle(REAL / "Task005_Prostate" / "nnUNetPlansv2.1_plans_3D.pkl") | {"base_num_features": width}


def liver_plans(width):
    return v1_plans([v1_stage([128] * 3, [2.473, 1.898, 1.898], [[2, 2, 2]] * 5)]) | {"base_num_features": width}


@needs_shared
def test_the_real_prostate_plan_on_a_real_4d_scan_matches_nnunet_v1(cli, tmp_path):
    scan = SHARED / "msd_prostate" / "imagesTr" / "prostate_00.nii.gz"
    image = nib.load(scan)
    files = [save(tmp_path / f"p_{n:04}.nii.gz", image.get_fdata()[..., n], image.affine) for n in range(2)]
    folder = v1_folder(tmp_path, real_prostate_plans(1))
    assert_as_upstream(cli, tmp_path, folder, files, scan=scan, model=["msd_prostate", "--model-dir", folder])
    assert list(record(tmp_path / "out", "prostate_00")["classes"]) == ["peripheral_zone", "transition_zone"]


@needs_shared
def test_a_liver_shaped_plan_on_a_real_ct_matches_nnunet_v1(cli, tmp_path):
    nib.save(
        nib.load(SHARED / "totalseg_examples" / "images" / "ct_sm.nii.gz").slicer[35:115, 15:95], tmp_path / "ct.nii.gz"
    )
    folder = v1_folder(tmp_path, liver_plans(1))
    assert_as_upstream(cli, tmp_path, folder, [tmp_path / "ct.nii.gz"], model=["msd_liver", "--model-dir", folder])


@needs_shared
@pytest.mark.parametrize(
    ("organ", "plans", "size"), [("prostate", real_prostate_plans, 44_798_816), ("liver", liver_plans, 31_195_584)]
)
def test_state_dicts_of_the_published_shapes_load_strictly(tmp_path, organ, plans, size):
    sidecar = tmp_path / "sidecar.pkl"
    sidecar.write_bytes(pickle.dumps({"name": "nnUNetTrainerV2", "init": (None,) * 9, "plans": plans(32)}, 3))
    shapes = json.loads((REAL / f"state_dict_shapes_{organ}_3d.json").read_text())
    state = {name: torch.zeros(shape) for name, shape in shapes.items()}
    network = load_weights(PlansV1.parse(sidecar, load_pickle(sidecar)).build_network(), state, sidecar)
    assert sum(weight.numel() for weight in network.parameters()) == size


def test_sidecars_with_code_or_another_network_are_refused(tmp_path):
    folder = v1_folder(tmp_path, v1_plans([FINE]))
    (sidecar,) = folder.glob("*/*.pkl")
    sidecar.write_bytes(pickle.dumps(load_pickle(sidecar) | {"name": "nnUNetTrainerV2_ReLU"}, 3))
    with pytest.raises(UncertaintyError, match="trainer 'nnUNetTrainerV2_ReLU'"):
        load_nnunet(folder)
    sidecar.write_bytes(pickle.dumps({"plans": print}))
    with pytest.raises(UncertaintyError, match=r"it holds builtins\.print"):
        load_nnunet(folder)


def test_msd_prostate_downloads_once_and_reads_any_layout_in_ras(cli, tmp_path, mirror):
    v1_folder(tmp_path / "archive", v1_plans([THICK], ["nonCT", "nonCT"]))
    shutil.make_archive(mirror / "Task005_Prostate", "zip", tmp_path / "archive")
    files = write_case(tmp_path / "scans", 2)
    stacked = nib.Nifti1Image(np.stack([read_image(each).data[0] for each in files], -1), nib.load(files[0]).affine)
    nib.save(nib.as_closest_canonical(stacked), tmp_path / "scans" / "stacked.nii.gz")
    run = ["run", "msd_prostate", tmp_path / "scans", "-o", tmp_path / "out", "--samples", 2]
    assert "non-commercial" in cli(*run)
    turned = volume(tmp_path / "out", "stacked", "seg")[::-1, ::-1]
    assert np.array_equal(turned, volume(tmp_path / "out", "scan", "seg"))
    (mirror / "Task005_Prostate.zip").unlink()
    assert "hold no 2d model" in cli(*run, "--configuration", "2d", code=2)


@pytest.mark.parametrize(
    ("channels", "labels", "message"),
    [(1, ["PZ", "TZ"], "this task has 2"), (2, ["gland"], "this task has 3"), (2, ["TZ", "PZ"], "otherwise than")],
)
def test_msd_prostate_refuses_a_model_for_another_task(cli, tmp_path, channels, labels, message):
    named = {name: label for label, name in enumerate(["background", *labels])}
    folder = v2_folder(tmp_path, channels=channels, dataset={"labels": named})
    assert message in cli("check", "msd_prostate", *write_case(tmp_path), "--model-dir", folder, code=2)
