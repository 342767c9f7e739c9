import json

import numpy as np
import pytest
import torch

from monai_unc import Recipe, load
from monai_unc.inferers.predictor import Predictor
from monai_unc.inferers.recipe import schedule
from tests.models.hosts import host
from tests.models.nnunet_folders import v2_folder
from tests.support import Threshold, record, save, smooth_noise


@pytest.fixture
def run(cli, tmp_path):
    model = host(tmp_path / "host")

    def with_a_new_scan(name, *options, code=0):
        save(tmp_path / "scans" / f"{name}.nii.gz", smooth_noise((8, 8, 8)), np.eye(4))
        return cli("run", model, tmp_path / "scans", "-o", tmp_path / "out", *options, code=code)

    return with_a_new_scan


@pytest.mark.parametrize("damaged", [False, True])
def test_resume_takes_the_runs_own_recipe(run, tmp_path, damaged):
    run("a", "--samples", 3, "--tta", "full", "--sites", "conv", "--rate", 0.3)
    if damaged:
        (tmp_path / "out" / "run.json").write_text("{")
    assert "rate was 0.3 and is 0.2" in run("b", "--resume", "--rate", 0.2, code=2)
    run("b", "--resume")
    first, second = (record(tmp_path / "out", name) for name in "ab")
    assert (second["samples"], second["scores"]) == (3, first["scores"])


def test_the_papers_recipe_is_one_option_away(run, tmp_path):
    run("a", "--recipe", "papers", "--seed", 4)
    recipe = json.loads((tmp_path / "out" / "run.json").read_text())["recipe"]
    assert [recipe[name] for name in ("samples", "tta", "rate", "seed")] == [30, "full", 0.08, 4]


def test_the_default_samples_cover_every_fold_with_other_mirrors_and_their_views_cancel_out():
    predictor = Predictor((Threshold(),) * 5, "softmax", mirror_axes=(0, 1, 2), averages_mirrors=True)
    (upright, shared), *moved = schedule(predictor, Recipe(), predictor.grid(torch.zeros(1, 4, 4, 4)))
    members = [draw.member for draw in (*shared, *(draw for _, draws in moved for draw in draws))]
    assert (upright.is_identity, len(shared), len(moved), len(set(members))) == (True, 2, 4, 6)
    assert (len({each.fold for each in members}), len({each.mirror for each in members})) == (5, 6)
    for (first, _), (second, _) in zip(moved[::2], moved[1::2], strict=True):
        assert not np.allclose(np.abs(first.matrix), np.eye(3))
        np.testing.assert_allclose(first.then(second).matrix, np.eye(3), atol=1e-12)


def test_a_model_of_more_folds_than_default_samples_gets_one_for_each(tmp_path):
    assert load(v2_folder(tmp_path, folds=range(7))).recipe.samples == 7
