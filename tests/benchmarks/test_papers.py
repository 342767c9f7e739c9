"""Each experiment at toy size. Liver slices stand in for the chest X-rays, which may not be passed on."""

import csv
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image

from benchmarks.papers import data, defaults, dropout, light, ood, sobel, tasks
from benchmarks.papers.command import Bench
from benchmarks.papers.measure import measure
from monai_unc import Model, Recipe
from monai_unc.quality.evaluation import metrics
from monai_unc.runs.folder import RunFolder
from tests.models.tiny_sam import in_hub_format, tiny_sam
from tests.support import SHARED, needs_shared


@pytest.fixture(scope="module")
def bench(tmp_path_factory):
    root = tmp_path_factory.mktemp("papers")
    (root / "data").mkdir()
    (root / "results").mkdir()
    for folder in SHARED.iterdir():
        (root / "data" / folder.name).symlink_to(folder)
    (root / "data" / "montgomery").symlink_to(SHARED / "msd_liver_slices")
    torch.save(tiny_sam().state_dict(), root / "sam.pth")
    in_hub_format(root / "sam.pth", root / "facebook" / "sam-vit-base")
    return Bench(
        data.Data(root / "data"), root / "work", root / "results", "toy", sam=str(root / "facebook" / "sam-vit-base")
    )


@pytest.fixture(autouse=True)
def few_resamples(monkeypatch):
    monkeypatch.setattr(metrics, "RESAMPLES", 10)


def table(bench, name):
    with (bench.results / f"{name}.csv").open() as stream:
        return list(csv.DictReader(stream))


@needs_shared
def test_the_table_of_unfamiliar_pictures_is_that_of_the_saved_runs(bench):
    ood.run(bench)
    rows = {(row["set"], row["method"]): row for row in table(bench, "ood")}
    assert len(rows) == 4 * 7
    test, noise = (
        [
            each.scores["cv"] if each.status == "ok" else np.inf
            for each in RunFolder(bench.work / "ood" / "runs" / "paper" / name).records()
        ]
        for name in ("test", "deviation_30")
    )
    counted = np.mean([(theirs > ours) + (theirs == ours) / 2 for ours in test for theirs in noise])
    assert float(rows["deviation_30", "CV"]["auroc"]) == pytest.approx(counted, abs=1e-3)
    assert all(Image.open(bench.results / f"ood_{name}.png").width > 500 for name in ("roc", "scores"))


@needs_shared
@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # an untrained model may have Dice 0
def test_dropout_reports_the_setting_that_was_best_on_other_patients_and_resumes(bench, monkeypatch):
    dropout.run(bench, ["liver", "lungs"])
    settings, best = table(bench, "dropout_settings"), table(bench, "dropout_best")
    assert len(best) == 2 * 2 * 2
    for row in best:
        same = ("task", "dropout", "samples")
        rivals = [each for each in settings if each["patients"] == "choose" and all(each[k] == row[k] for k in same)]
        (chosen,) = [each for each in rivals if (each["placement"], each["rate"]) == (row["placement"], row["rate"])]
        assert float(chosen["uce"]) == min(float(each["uce"]) for each in rivals)
    assert {row["placement"] for row in settings if row["patients"] == "few"} == set(dropout.PLACEMENTS)
    monkeypatch.setattr(Model, "work_on", None)
    dropout.run(bench, ["liver"])
    assert table(bench, "dropout_best") == best[:4]


@needs_shared
def test_the_volumes_run_through_their_bundles_on_disjoint_patients(bench):
    for task in tasks.build(bench, ["prostate", "hippocampus"]):
        assert not set(task.choose) & set(task.report)
        (figures,) = measure(bench, task, defaults.degraded(task.choose[:1], bench.work / "bad"), [Recipe(samples=2)])
        assert figures["uce_class_std"].item() > 0
    assert figures["dice"].item() > 0.6


@needs_shared
def test_sobel_and_defaults(bench):
    sobel.run(bench)
    assert [0 < float(row["correlation"]) < 1 for row in table(bench, "sobel")] == [True, True]
    defaults.run(bench, ["skin"])
    rows = table(bench, "defaults")
    assert [row["recipe"] for row in rows] == list(defaults.VARIATIONS)
    assert len({row["dice"] for row in rows}) == 1 < len({row["uce"] for row in rows})
    light.run(bench, ["skin"])
    assert [row["recipe"] for row in table(bench, "light")] == list(light.RECIPES)
    assert 0 < float(table(bench, "defaults_held_out")[0]["uce"]) < 1


def test_a_set_that_the_folder_lacks_comes_from_its_manifest(tmp_path):
    root = tmp_path / "cache" / "montgomery" / "MontgomerySet"
    for folder, columns in {
        "CXR_png": np.s_[:],
        "ManualMask/leftMask": np.s_[:3],
        "ManualMask/rightMask": np.s_[6:],
    }.items():
        pixels = np.zeros((8, 10), np.uint8)
        pixels[2:, columns], pixels[0, 4] = 255, 255
        (root / folder).mkdir(parents=True)
        Image.fromarray(pixels).save(root / folder / "a.png")
    source = data.Data(tmp_path)
    lungs = np.asarray(Image.open(source.lung_labels(source.chest(), tmp_path / "labels") / "a.png"))
    assert np.count_nonzero(lungs) == 6 * (3 + 4)


def test_workers_return_results_in_order(tmp_path):
    bench = Bench(data.Data(None), tmp_path, tmp_path)
    assert replace(bench, workers=2).each(pow, [(2, 3), (3, 2)]) == bench.each(pow, [(2, 3), (3, 2)]) == [8, 9]
