"""``monai_unc.load``: one scan in, one result out."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk
import torch
from monai import transforms
from monai.inferers import SlidingWindowInferer

import monai_unc
from monai_unc import UncertaintyError, load
from tests.cohorts import noisy, write_cohort
from tests.models.nnunet_folders import v2_folder, write_case
from tests.stored_models import FAMILIES
from tests.support import (
    ROOT,
    Threshold,
    correct_mask,
    oblique_affine,
    record,
    save,
    small_dynunet,
    smooth_noise,
    table,
    volume,
)

STORED = ROOT / "tests" / "stored" / "v0.2.0"
FORMS = {
    "path": str,
    "nibabel": nib.load,
    "SimpleITK": sitk.ReadImage,
    "MetaTensor": transforms.LoadImage(ensure_channel_first=True),
}


def assert_as_stored(result, out, case):
    stored = record(out, case)
    assert np.array_equal(result.mask, volume(out, case, "seg"))
    for name, values in result.maps.items():
        np.testing.assert_allclose(values, volume(out, case, name), atol=1e-6)
    np.testing.assert_allclose(result.affine, nib.load(out / case / f"{case}_seg.nii.gz").affine, atol=1e-5)
    assert (result.review, result.reasons) == (stored["review"], stored["reasons"])
    assert result.scores == pytest.approx(stored["scores"], abs=1e-5)
    assert [each["voxels"] for each in result.classes.values()] == [
        each["voxels"] for each in stored["classes"].values()
    ]


@pytest.mark.parametrize("family", FAMILIES)
def test_a_call_equals_the_command_and_leaves_no_trace(cli, tmp_path, monkeypatch, capfd, family):
    model, *options = FAMILIES[family](tmp_path)
    scan, policy = STORED / "scans" / "scan10.nii.gz", STORED / family / "policy.json"
    cli("run", model, scan, "-o", tmp_path / "out", "--policy", policy, "--maps", "mean", *options)
    monkeypatch.chdir(tmp_path)
    before, _ = set(tmp_path.rglob("*")), capfd.readouterr()
    settings = {name[2:]: value for name, value in zip(options[::2], options[1::2], strict=True)}
    loaded = load(model, policy=policy, maps=["mean"], **settings)
    for read in FORMS.values():
        assert_as_stored(loaded(read(scan), name="scan10"), tmp_path / "out", "scan10")
    assert (set(tmp_path.rglob("*")), tuple(capfd.readouterr())) == (before, ("", ""))


def test_findings_are_the_reasons_as_data(tmp_path):
    model, *_ = FAMILIES["bundle"](tmp_path)
    result = load(model, policy=STORED / "bundle" / "policy.json")(STORED / "scans" / "scan10.nii.gz")
    first = result.findings[0]
    assert (first["kind"], first["class"], first["measure"]) == ("unstable", None, "fiu_od")
    assert first["usual"][0] < first["typical"] < first["usual"][1] < first["value"] == result.scores["fiu_od"]


def test_a_calibration_scan_in_memory_is_not_compared_with_itself(cohort, unlabelled_policy):
    model, path = load(cohort / "model", policy=unlabelled_policy), cohort / "images" / "case003.nii.gz"
    assert model(nib.load(path)).scores == pytest.approx(model(path).scores)


def test_channel_files_and_an_oblique_scan(cli, tmp_path):
    folder, files = v2_folder(tmp_path, channels=2), write_case(tmp_path / "scans", 2)
    cli("run", folder, files[0], "-o", tmp_path / "out", "--samples", 2)
    model = load(folder, samples=2)
    for given in (files, files[0]):
        assert_as_stored(model(given), tmp_path / "out", "scan")
    with pytest.raises(UncertaintyError, match=r"scan_0001.nii.gz: 1 channel\(s\) found"):
        model(files[1])
    with pytest.raises(UncertaintyError, match="of type ndarray, which has no known orientation"):
        model(np.zeros((8, 8, 8)))


def test_medsam_takes_its_boxes_in_the_call(tmp_path):
    checkpoint, *_, listing = FAMILIES["medsam"](tmp_path)
    model, scan = load(checkpoint, preprocess="medsam", samples=2), STORED / "scans" / "scan9.nii.gz"
    listed = model(scan, boxes=listing)
    direct = model(sitk.ReadImage(scan), boxes=[{"slice": 4, "x0": 2, "y0": 2, "x1": 10, "y1": 10}])
    assert listed.mask.any()
    assert (direct.scores, direct.mask.tolist()) == (listed.scores, listed.mask.tolist())
    with pytest.raises(UncertaintyError, match="needs prompts"):
        model(scan)


def test_a_network_with_its_transforms_gives_monais_own_mask(tmp_path):
    network, inferer = small_dynunet().eval(), SlidingWindowInferer(16)
    before = transforms.Compose(
        [transforms.Orientationd("image", "LPS", labels=None), transforms.ScaleIntensityd("image")]
    )
    scan = save(tmp_path / "scan.nii.gz", smooth_noise((20, 18, 16)), oblique_affine([1, 1, 2]))
    image = before({"image": transforms.LoadImage(ensure_channel_first=True)(scan)})["image"]
    with torch.no_grad():
        expected = inferer(image[None], network)[0].argmax(dim=0).numpy()[::-1, ::-1]
    after = transforms.AsDiscreted("pred", argmax=True)
    parts = {"preprocessing": before, "inferer": inferer, "postprocessing": after, "samples": 2}
    plain, fast = (load(network, cpu_kernels=each, **parts)(scan) for each in (False, True))
    assert np.array_equal(plain.mask, expected)
    assert (fast.mask == expected).mean() > 0.999
    assert [each.record.provenance.cpu_kernels for each in (plain, fast)] == [False, True]
    with pytest.raises(UncertaintyError, match="use ScaleIntensityd"):
        load(network, preprocessing=transforms.ScaleIntensity(), activation="softmax")


def test_calls_from_several_threads_and_the_users_own_passes_do_not_disturb_each_other():
    network = small_dynunet().eval()
    before = [transforms.Spacingd("image", [1.2] * 3), transforms.DivisiblePadd("image", 4)]
    model = load(network, preprocessing=before, activation="softmax", samples=3, rate=0.3)
    scans = [nib.Nifti1Image(smooth_noise((14, 12 + seed, 10), seed), np.eye(4)) for seed in range(4)]
    window = torch.randn(1, 1, 8, 8, 8)

    def work(scan):
        with torch.no_grad():
            return [network(window) for _ in range(30)] if scan is None else model(scan).maps["uncertainty"]

    jobs = [scans[0], None, *scans[1:], None]
    expected = [work(each) for each in jobs]
    with ThreadPoolExecutor(4) as pool:
        for found, alone in zip(pool.map(work, jobs), expected, strict=True):
            assert np.array_equal(found, alone)


def test_saved_results_make_a_run_folder(cli, cohort, unlabelled_policy, tmp_path):
    shutil.copy(unlabelled_policy, tmp_path)
    scans = sorted(write_cohort(tmp_path, [100, 101], noisy).iterdir())
    cli("run", cohort / "model", scans[0].parent, "-o", tmp_path / "theirs", "--policy", tmp_path / "policy.json")
    model, out = load(cohort / "model", policy=tmp_path / "policy.json"), tmp_path / "out"
    with ThreadPoolExecutor(2) as pool:
        folders = list(pool.map(lambda scan: model(scan).save(out), [scans[0], nib.load(scans[1])]))
    for folder in folders:
        for path in (tmp_path / "theirs" / folder.name).glob("*.[gp][zn]*"):
            assert (folder / path.name).read_bytes() == path.read_bytes()
    cli("report", out)
    assert table(out) == table(tmp_path / "theirs")
    assert json.loads((out / "run.json").read_text())["cases"] == {"case100": "ok", "case101": "ok"}

    mine = correct_mask(out, "case100")
    model(scans[0]).save(out)
    assert (out / "case100" / "case100_seg.nii.gz").read_bytes() == mine
    with pytest.raises(UncertaintyError, match="holds case case101 from another scan"):
        model(scans[0], name="case101").save(out)
    with pytest.raises(UncertaintyError, match="not flagged by the same policy"):
        load(cohort / "model", sites="conv", samples=2)(scans[0]).save(out)


def test_a_result_cannot_be_changed_behind_its_back_nor_does_it_change_the_image():
    voxels = smooth_noise((8, 8, 8))
    voxels[0, 0, 0] = np.nan
    result = load(Threshold(), activation="softmax", sites="conv", samples=2)(nib.Nifti1Image(voxels, np.eye(4)))
    assert np.isnan(voxels[0, 0, 0])
    with pytest.raises(ValueError, match="read-only"):
        result.mask[0] = 7
    assert isinstance(result, monai_unc.Result)
