"""Checkpoints, folds, zips and trainers: the mask is that of the model which the user means, or the run is refused."""

import json
import pickle
import re
import shutil
import zipfile
from pathlib import Path

import nibabel as nib
import nnunetv2
import numpy as np
import pytest
import torch

from monai_unc import UncertaintyError, load_nnunet
from monai_unc.io.downloads import cache_folder
from monai_unc.models.nnunet.folds import V2_TRAINERS
from tests.models.nnunet_folders import configuration, v1_folder, v1_plans, v1_stage, v2_folder, write_case
from tests.models.test_nnunet_v1 import upstream as upstream_v1
from tests.models.test_nnunet_v2 import upstream as upstream_v2
from tests.support import record, volume

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::UserWarning", "ignore::DeprecationWarning")

STAGE = v1_stage([16, 24, 24], [2.5, 1.2, 1.2])
STAGES = {
    "3d_fullres": configuration([16, 24, 24], [2.5, 1.2, 1.2]),
    "3d_lowres": {"inherits_from": "3d_fullres", "spacing": [3.0, 2.0, 2.0]},
    "3d_cascade_fullres": {"inherits_from": "3d_fullres", "previous_stage": "3d_lowres"},
}
BEST = {1: "model_best.model", 2: "checkpoint_best.pth"}
both_versions = pytest.mark.parametrize("version", [1, 2])


def trained(version, root, name="3d_fullres", folds=(0,)):
    if version == 1:
        return v1_folder(root, v1_plans([STAGE], ["nonCT"]), name, folds=folds)
    return v2_folder(root / "Dataset001_Test", name, configurations=STAGES, folds=folds)


def make_best(folder, fold):
    for path in (folder / f"fold_{fold}").glob("*final*"):
        path.rename(path.with_name(path.name.replace("final_checkpoint", "best").replace("final", "best")))


def rename_trainer(folder, name):
    for path in folder.glob("*/*.pth"):
        torch.save(torch.load(path, weights_only=False) | {"trainer_name": name}, path)
    for path in folder.glob("*/*.model.pkl"):
        path.write_bytes(pickle.dumps(pickle.loads(path.read_bytes()) | {"name": name}, 3))


@pytest.fixture
def scan(tmp_path):
    return write_case(tmp_path / "scans")[0]


@pytest.fixture
def nnunets_mask(tmp_path, scan, monkeypatch):
    def predict(version, folder):
        with monkeypatch.context() as patch:
            patch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")
            if version == 1:
                upstream_v1(folder, [scan], tmp_path / "theirs.nii.gz")
            else:
                upstream_v2(folder, [scan], tmp_path / "theirs")
        return nib.load(tmp_path / "theirs.nii.gz").get_fdata()

    return predict


@pytest.fixture
def run(cli, tmp_path, scan):
    def invoke(model, *options, code=0):
        out = tmp_path / "out"
        shutil.rmtree(out, ignore_errors=True)
        printed = cli("run", model, scan, "-o", out, "--samples", 2, *options, code=code)
        return printed if code else volume(out, "scan", "seg")

    return invoke


def assert_same(ours, theirs):
    assert len(np.unique(theirs)) > 1
    assert (ours == theirs).mean() > 0.9995


@both_versions
def test_a_missing_fold_is_refused_and_a_checkpoint_can_be_picked(version, tmp_path, run, nnunets_mask):
    folder = trained(version, tmp_path, folds=(0, 1))
    alone = shutil.copytree(folder, tmp_path / "alone", ignore=shutil.ignore_patterns("fold_0"))
    theirs = nnunets_mask(version, alone)
    make_best(folder, 1)
    assert "in fold 1; pass --folds 0." in run(folder, code=2)
    assert "in fold 0; pass --folds 1." in run(folder, "--checkpoint", "best", code=2)
    best = folder / "fold_1" / BEST[version]
    assert_same(run(best), theirs)
    assert "give the folder" in run(best, "--folds", 0, code=2)
    assert load_nnunet(folder, folds=1, checkpoint=best.name).record() == load_nnunet(best).record()
    assert "without its nnU-Net folder" in run(shutil.copy(best, tmp_path), code=2)

    shutil.rmtree(folder / "fold_0")
    assert "pass --checkpoint best." in run(folder, code=2)
    assert_same(run(folder, "--checkpoint", "best"), theirs)
    assert record(tmp_path / "out", "scan")["provenance"]["model"]["settings"]["checkpoint"] == best.name


@both_versions
def test_an_ordinary_model_keeps_the_record_that_policies_hold(version, tmp_path):
    settings = load_nnunet(trained(version, tmp_path)).record().settings
    assert set(settings) == {"plans_sha256", "folds", "orientation", "mirror_axes", "classes", "previous_stage"}


def test_folds_that_were_trained_differently_are_refused(tmp_path):
    folder, other = v2_folder(tmp_path / "a"), v2_folder(tmp_path / "b", folds=(1,), mirror=None)
    shutil.move(other / "fold_1", folder)
    with pytest.raises(UncertaintyError, match="different plans or mirrors"):
        load_nnunet(folder)


@both_versions
def test_an_exported_zip_runs_once_a_model_is_chosen(version, tmp_path, run, nnunets_mask):
    folder = trained(version, tmp_path / "results")
    (folder / "crossval_results_folds_0").mkdir()
    (folder / "crossval_results_folds_0" / "plans.json").write_text("{}")
    archive = shutil.make_archive(tmp_path / "model", "zip", tmp_path / "results")
    assert_same(run(archive), nnunets_mask(version, folder))
    next(cache_folder().rglob("fold_0/*final*")).unlink()
    assert load_nnunet(archive).record() == load_nnunet(folder).record()

    trained(version, tmp_path / "results", "3d_lowres")
    cascade = trained(version, tmp_path / "results", "3d_cascade_fullres")
    shutil.make_archive(tmp_path / "model", "zip", tmp_path / "results")
    assert "--configuration with one of 3d_cascade_fullres, 3d_fullres, 3d_lowres." in run(archive, code=2)
    assert "no model '2d'" in run(archive, "--configuration", "2d", code=2)
    assert load_nnunet(archive, configuration="3d_cascade_fullres").record() == load_nnunet(cascade).record()


@pytest.mark.parametrize(
    ("names", "message"),
    [(["bundle/model.pt"], "holds no nnU-Net"), (["plans.json", "fold_0/a.pth", "../../../outside"], "Unsafe path")],
)
def test_other_zips_are_refused(tmp_path, run, names, message):
    with zipfile.ZipFile(tmp_path / "model.zip", "w") as archive:
        for name in names:
            archive.writestr(name, "x")
    assert message in run(tmp_path / "model.zip", code=2)
    assert not list(tmp_path.rglob("outside"))


@both_versions
def test_an_unknown_trainer_runs_only_on_the_users_word(version, tmp_path, run, nnunets_mask):
    folder = trained(version, tmp_path)
    theirs = nnunets_mask(version, folder)
    rename_trainer(folder, "MyTrainer")
    assert "--trust-trainer MyTrainer." in run(folder, code=2)
    assert "unknown trainer" in run(folder, "--trust-trainer", "Another", code=2)
    assert_same(run(folder, "--trust-trainer", "MyTrainer"), theirs)
    assert json.loads((tmp_path / "out" / "run.json").read_text())["model"]["settings"]["trusted_trainers"] == [
        "MyTrainer"
    ]

    changed = {1: "nnUNetTrainerV2_GeLU", 2: "nnUNet_Primus_S_Trainer"}[version]
    rename_trainer(folder, changed)
    assert "changes the network" in run(folder, "--trust-trainer", changed, code=2)


@both_versions
def test_a_cascades_first_stage_is_held_to_the_same_choices(version, tmp_path):
    first, cascade = (trained(version, tmp_path, name) for name in ("3d_lowres", "3d_cascade_fullres"))
    make_best(cascade, 0)
    with pytest.raises(UncertaintyError, match=f"3d_lowres.* has no {BEST[version]}"):
        load_nnunet(cascade, checkpoint="best")
    make_best(first, 0)
    rename_trainer(first, "MyTrainer")
    with pytest.raises(UncertaintyError, match="unknown trainer"):
        load_nnunet(cascade, checkpoint="best")
    assert load_nnunet(cascade, checkpoint="best", trust_trainer="MyTrainer").previous.trusted_trainers == ["MyTrainer"]


def test_every_trainer_of_nnunet_v2_is_known_and_only_two_kinds_build_their_own_network():
    for path in Path(nnunetv2.__path__[0], "training", "nnUNetTrainer").rglob("*.py"):
        source = path.read_text()
        if "def build_network_architecture" in source:
            assert path.stem in ("nnUNetTrainer", "nnUNetTrainerBN", "primus_trainers")
        for name in re.findall(r"^class (\w*(?:Trainer|Primus)\w*)", source, re.MULTILINE):
            assert re.fullmatch(V2_TRAINERS.unsupported if "Primus" in name else V2_TRAINERS.supported, name), name


@pytest.mark.parametrize("labels", [{"outer": 1, "inner": 4}, {"inner": 7, "outer": 3, "rim": 3}])
def test_labels_with_gaps_give_nnunets_own_mask(tmp_path, run, nnunets_mask, labels):
    folder = v2_folder(tmp_path, configurations=STAGES, dataset={"labels": {"background": 0, **labels}})
    assert_same(run(folder), nnunets_mask(2, folder))
    case = record(tmp_path / "out", "scan")
    assert case["classes"]["inner"]["labels"] == [2]
    assert f"dataset.json says {labels['inner']}" in case["reasons"][-1]
