"""Giving the mask of a published model's own tool, and reading units as nnU-Net's readers do."""

import json

import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk
import torch
from monai.bundle import ConfigWorkflow
from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor
from nnunetv2.inference.sliding_window_prediction import compute_steps_for_sliding_window

from monai_unc import UncertaintyError, load, load_nnunet
from monai_unc.files import BUNDLES
from monai_unc.models.nnunet.windows import EvenWindowInferer
from monai_unc.records.results import RunRecord
from tests.models.nnunet_folders import v2_folder, write_case
from tests.models.test_nnunet_v2 import upstream
from tests.support import save, smooth_noise, volume

QUICK = {"samples": 2, "tta": "none"}
VOXELS = smooth_noise((22, 26, 11)) * 20 + 100


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return v2_folder(tmp_path_factory.mktemp("model"))


def test_totalsegmentators_options_give_nnunets_mask_and_identify_the_model(cli, folder, tmp_path):
    (scan,) = write_case(tmp_path / "scans")
    ras = tmp_path / "ras.nii.gz"
    nib.save(nib.as_closest_canonical(nib.load(scan)), ras)
    upstream(folder, [ras], tmp_path / "upstream", tile_step_size=0.8, use_mirroring=False)
    run = ["run", folder, scan, "-o", tmp_path / "out", "--samples", 2, "--orientation", "RAS", "--folds", 0]
    cli(*run, "--no-mirroring", "--window-step", 0.8)
    theirs = nib.load(tmp_path / "upstream.nii.gz").get_fdata()[::-1, ::-1]
    assert (volume(tmp_path / "out", "scan", "seg") == theirs).mean() > 0.9995
    assert "window_step was 0.8" in cli(*run, "--resume", "--no-mirroring", code=2)
    assert "mirror_axes was []" in cli(*run, "--resume", "--window-step", 0.8, code=2)

    config = json.loads((BUNDLES / "nnunet/configs/inference.json").read_text())
    ids = {"model_dir": str(folder), "dataset_dir": str(scan), "output_dir": str(tmp_path / "bundle")}
    ids |= {"orientation": "RAS", "mirroring": "false", "window_step": 0.8, "handlers": config["handlers"][:1]}
    workflow = ConfigWorkflow(str(BUNDLES / "nnunet/configs/inference.json"), workflow_type="infer", **ids, **QUICK)
    workflow.initialize()
    workflow.run()
    assert np.array_equal(volume(tmp_path / "bundle", "scan", "seg"), volume(tmp_path / "out", "scan", "seg"))
    for name in ("out", "bundle"):  # as calibrate loads the model again
        stored = RunRecord.load(tmp_path / name / "run.json")
        assert load(stored.model_source.model, **stored.model_source.settings).provenance.model == stored.model


def test_the_defaults_add_nothing_to_a_models_identity(folder):
    stated = load_nnunet(folder, mirroring=True, window_step=0.5).record()
    assert stated == load_nnunet(folder).record()
    assert set(stated.settings) == {"plans_sha256", "folds", "orientation", "mirror_axes", "classes", "previous_stage"}


@pytest.mark.parametrize("setting", [{"window_step": step} for step in (0, 80, "0,8", np.nan)] + [{"mirroring": "no"}])
def test_impossible_settings_are_refused(folder, setting):
    with pytest.raises(UncertaintyError, match=f"{next(iter(setting))} is .*, but must be"):
        load_nnunet(folder, **setting)


@pytest.mark.parametrize("step", [0.1, 0.5, 0.8, 1])
def test_windows_lie_where_nnunet_puts_them_and_blend_to_the_whole(step):
    image, corners = torch.arange(16.0 * 9).reshape(1, 1, 16, 9), []

    def network(windows):
        corners.extend(divmod(int(window[0, 0, 0]), 9) for window in windows)
        return windows

    torch.testing.assert_close(EvenWindowInferer([4, 4], step=step)(image, network), image, atol=1e-3, rtol=0)
    rows, columns = compute_steps_for_sliding_window((16, 9), (4, 4), step)
    assert corners == [(row, column) for row in rows for column in columns]


def test_lps_gives_the_mask_of_a_tool_that_reorients_as_mrsegmentator_does(folder, tmp_path, monkeypatch):
    scan = save(tmp_path / "scan.nii.gz", VOXELS, np.diag([1.0, 1.1, 2.5, 1]))
    image = sitk.DICOMOrient(sitk.ReadImage(scan), "LPS")
    predictor = nnUNetPredictor(device=torch.device("cpu"), allow_tqdm=False)
    predictor.initialize_from_trained_model_folder(str(folder), None)
    with monkeypatch.context() as patch:
        patch.setattr(torch, "half", torch.float32)
        theirs = predictor.predict_single_npy_array(
            sitk.GetArrayFromImage(image)[None], {"spacing": image.GetSpacing()[::-1]}
        )
    assert (load(folder, orientation="LPS", **QUICK)(scan).volumes["seg"] == theirs.T[::-1, ::-1]).mean() > 0.9995


def in_unit(path, unit, scale=1.0):
    image = nib.Nifti1Image(VOXELS, np.diag([scale, 1.1 * scale, 2.5 * scale, 1]))
    image.header.set_xyzt_units(unit)
    nib.save(image, path)
    return path


def test_a_unit_gives_nnunets_mask_or_a_sentence(folder, tmp_path):
    by_nibabel = v2_folder(tmp_path, plans={"image_reader_writer": "NibabelIO"})
    upstream(by_nibabel, [in_unit(tmp_path / "scan.nii.gz", "micron")], tmp_path / "upstream")
    theirs = nib.load(tmp_path / "upstream.nii.gz").get_fdata()
    nibabel_model, itk_model = load(by_nibabel, **QUICK), load(folder, **QUICK)
    for unit, word in {"micron": "microns", "meter": "metres"}.items():
        result = nibabel_model(in_unit(tmp_path / "scan.nii.gz", unit))
        assert (result.volumes["seg"] == theirs).mean() > 0.9995
        assert word in result.record.notes[0]
        with pytest.raises(UncertaintyError, match=f"unit is {word}"):
            itk_model(tmp_path / "scan.nii.gz")
    for model in (nibabel_model, itk_model):  # the unit is meant
        assert (model(in_unit(tmp_path / "scan.nii.gz", "micron", 1000)).volumes["seg"] == theirs).mean() > 0.9995
    with pytest.raises(UncertaintyError, match="correct the unit"):
        itk_model(in_unit(tmp_path / "scan.nii.gz", "mm", 0.001))

    nrrd = tmp_path / "scan.nrrd"
    sitk.WriteImage(sitk.ReadImage(in_unit(tmp_path / "scan.nii.gz", "mm")), nrrd)
    nrrd.write_bytes(nrrd.read_bytes().replace(b"\nkinds:", b'\nspace units: "um" "um" "um"\nkinds:', 1))
    assert (itk_model(nrrd).volumes["seg"] == theirs).mean() > 0.9995
