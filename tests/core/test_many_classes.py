import json

import nibabel as nib
import numpy as np
import pytest
from bs4 import BeautifulSoup

from benchmarks.phantom import organs_model, organs_scan
from monai_unc import UncertaintyError, load
from monai_unc.inferers import statistics
from monai_unc.inferers.statistics import TOLERANCE
from monai_unc.models import scan_work
from monai_unc.records.saved import read_maps
from tests.support import record, save, table

SHAPE, CLASSES = (40, 40, 32), 100


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return organs_model(tmp_path_factory.mktemp("organs"), CLASSES, patch=32)


@pytest.fixture(scope="module")
def scan(model):
    return organs_scan(model.parent / "scan.nii.gz", SHAPE, CLASSES)


def test_each_class_on_its_own_voxels_gives_the_dense_result(model, scan, monkeypatch):
    dense = load(model, samples=4, maps="mean,std")(scan)
    monkeypatch.setattr(statistics, "SMALL_VALUES", 0)
    sparse = load(model, samples=4, maps="mean,std")(scan)
    assert len(np.unique(dense.mask)) > 80
    np.testing.assert_array_equal(sparse.mask, dense.mask)
    for name, values in dense.maps.items():
        np.testing.assert_allclose(sparse.maps[name], values, atol=TOLERANCE, err_msg=name)
    assert sparse.scores == pytest.approx(dense.scores, abs=2e-3)
    assert sum(len(each.voxels) for each in sparse.saved.classes) < 0.15 * CLASSES * np.prod(SHAPE)


def test_the_saved_statistics_are_those_of_the_maps(model, scan, tmp_path):
    result = load(model, samples=2, maps="mean,std")(scan)
    saved = read_maps(result.save(tmp_path) / "scan.npz")
    is_tied = np.equal(*np.sort(result.maps["mean"])[..., -2:].transpose(3, 0, 1, 2))  # as the map is rounded
    assert is_tied.mean() < 0.01
    for label, own in enumerate(saved.classes, 1):
        voxels, std, mask = saved.in_scan(own.voxels, SHAPE), np.zeros(SHAPE), np.zeros(SHAPE, bool)
        std.flat[voxels], mask.flat[voxels] = own.std, own.sampled_mask
        np.testing.assert_allclose(std, result.maps["std"][..., label], atol=3e-4)
        np.testing.assert_array_equal(mask[~is_tied], (result.maps["mean"].argmax(axis=-1) == label)[~is_tied])


def test_evaluate_and_calibrate_take_a_hundred_classes(cli, model, scan, tmp_path, few_resamples):
    image = nib.load(scan)
    for number in range(3):
        save(tmp_path / "scans" / f"s{number}.nii.gz", np.roll(image.get_fdata(), number, 0), image.affine)
    out = tmp_path / "out"
    cli("run", model, tmp_path / "scans", "-o", out, "--samples", 2)
    masks = {name: np.asanyarray(nib.load(out / name / f"{name}_seg.nii.gz").dataobj) for name in table(out)}
    for name, mask in masks.items():
        labels = mask.copy()
        labels[:, :, ::2][labels[:, :, ::2] == 7] = 0
        save(tmp_path / "labels" / f"{name}.nii.gz", labels, image.affine)
    cli("calibrate", out, "--labels", tmp_path / "labels", "--false-alarm", 0.5, "-o", tmp_path / "p.json")
    cli("evaluate", out, "--labels", tmp_path / "labels")
    figures, seven = json.loads((out / "evaluation.json").read_text())["cases"]["s2"], masks["s2"] == 7
    assert figures["dice/class_7"] == pytest.approx(2 * (labels == 7).sum() / ((labels == 7).sum() + seven.sum()))
    assert figures["dice/class_99"] == 1
    page = BeautifulSoup((out / "report.html").read_text(), "html.parser")
    shown = json.loads(page.find(id="case-0").string)
    doubts = [each["risk"] or 0 for each in record(out, shown["case"])["classes"].values()]
    assert [doubts[number] for number in shown["listed"]] == sorted(doubts, reverse=True)


def test_a_case_that_cannot_fit_fails_before_its_first_pass_with_the_figure(model, scan, monkeypatch):
    loaded, passes = load(model, samples=2), []
    loaded.segmenter.predictor.networks[0].register_forward_hook(lambda *_: passes.append(1))
    monkeypatch.setattr(scan_work, "available_bytes", lambda: 30e6)
    with pytest.raises(UncertaintyError, match=r"needs at least 0\.05\d+ GB of memory, but only 0\.03 GB are free"):
        loaded(scan)
    assert not passes


def test_doubt_in_too_many_classes_fails_with_the_figure(model, scan, monkeypatch):
    monkeypatch.setattr(statistics, "SMALL_VALUES", 0)
    monkeypatch.setattr(statistics, "available_bytes", lambda: 1e5)
    with pytest.raises(UncertaintyError, match="so many classes in doubt that it needs about"):
        load(model, samples=2)(scan)
