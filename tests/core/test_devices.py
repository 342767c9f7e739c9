"""Every family under CUDA's rules for devices, simulated on a CPU; and on a real GPU where there is one."""

import threading
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from monai.inferers import SlidingWindowInferer

from monai_unc import UncertaintyInferer, load
from monai_unc.models.on_scan import PredictionOnScan
from monai_unc.models.scan_work import choose_device
from monai_unc.networks.fast import replay
from tests.models.hosts import host, step
from tests.models.nnunet_folders import v1_folder, v1_plans, v1_stage, v2_folder, write_case
from tests.models.tiny_sam import tiny_sam
from tests.simulated_gpu import simulated_gpu
from tests.support import save, small_dynunet, smooth_noise, treat_every_image_as_large

pytestmark = pytest.mark.filterwarnings("ignore:.*Disabling autocast")


@pytest.fixture(params=["simulated", pytest.param("real", marks=pytest.mark.gpu)])
def gpu(request):
    return simulated_gpu if request.param == "simulated" else nullcontext


def nnunet_v2(root):
    return v2_folder(root, folds=(0, 1)), write_case(root), {}


def nnunet_v1(root):
    return v1_folder(root, v1_plans([v1_stage([8, 16, 16], [2.5, 2.0, 2.0])], ("nonCT",))), write_case(root), {}


def pinned_bundle(root):
    """Its preprocessing moves the image to the GPU, and its inferer names one."""
    inferer = {"_target_": "SlidingWindowInferer", "roi_size": 16, "sw_device": "cuda:0", "device": "cuda:0"}
    bundle = host(root / "host", [step("EnsureTyped", device="@device")], inferer=inferer)
    return bundle, save(root / "scan.nii.gz", smooth_noise((20, 18, 16)), np.eye(4)), {}


def medsam(root):
    torch.save(tiny_sam().state_dict(), root / "sam.pth")
    (root / "boxes.csv").write_text("case,slice,x0,y0,x1,y1\nscan,1,4,4,20,16\n")
    settings = {"boxes": root / "boxes.csv", "preprocess": "medsam", "window": "percentile"}
    return root / "sam.pth", save(root / "scan.nii.gz", smooth_noise((24, 20, 3)), np.eye(4)), settings


@pytest.mark.parametrize("is_large", [False, True], ids=["small", "large"])
@pytest.mark.parametrize("family", [nnunet_v2, nnunet_v1, pinned_bundle, medsam])
def test_every_family_gives_the_same_result_on_a_gpu(family, is_large, gpu, tmp_path, monkeypatch):
    if is_large:
        treat_every_image_as_large(monkeypatch, in_slabs=True)
    model, scan, settings = family(tmp_path)
    settings |= {"samples": 6, "maps": "mean,entropy"}
    on_cpu = load(model, device="cpu", **settings)(scan)
    with gpu():
        on_gpu = load(model, device="cuda", **settings)(scan)
        on_gpu.save(tmp_path / "out")
    bound = 0.002 if gpu is simulated_gpu else 0.05  # a real GPU computes in half precision
    assert np.mean(on_gpu.mask != on_cpu.mask) < 0.005
    assert on_cpu.maps["uncertainty"].max() > 0
    np.testing.assert_allclose(on_gpu.maps["uncertainty"], on_cpu.maps["uncertainty"], atol=bound)


@pytest.mark.parametrize("settings", [{}, {"recipe": "papers", "dropout": "signal"}], ids=["default", "papers"])
def test_a_sample_copies_nothing_to_the_host_and_a_small_one_never_waits(tmp_path, monkeypatch, settings):
    model, scan = v2_folder(tmp_path), write_case(tmp_path)

    def cost_of_four_samples():
        costs = []
        for samples in (4, 8):
            with simulated_gpu() as device:
                result = load(model, device="cuda", samples=samples, **settings)(scan)
            costs.append((device.waits, device.bytes_to_host / result.mask.size))
        return np.subtract(costs[1], costs[0])

    assert cost_of_four_samples()[0] == 0
    treat_every_image_as_large(monkeypatch)
    assert cost_of_four_samples()[1] < 1  # one sample's probabilities are about ten bytes for each voxel


def test_a_gpu_that_runs_out_of_memory_late_gives_the_same_result(tmp_path, monkeypatch):
    model, scan, finish = v2_folder(tmp_path), write_case(tmp_path), PredictionOnScan.saved

    def fails_once(self):
        monkeypatch.setattr(PredictionOnScan, "saved", finish)
        raise torch.OutOfMemoryError

    with simulated_gpu():
        loaded = load(model, device="cuda", samples=2)
        usual = loaded(scan)
        monkeypatch.setattr(PredictionOnScan, "saved", fails_once)
        assert loaded(scan).scores == pytest.approx(usual.scores, abs=1e-5)
    assert PredictionOnScan.saved is finish


def test_a_call_leaves_no_thread_behind(gpu, tmp_path):
    before = set(threading.enumerate())
    with gpu():
        load(v2_folder(tmp_path), device="cuda", samples=2)(write_case(tmp_path)).save(tmp_path / "out")
    assert set(threading.enumerate()) <= before


def test_check_and_tune_work_on_a_gpu(gpu, cli, tmp_path):
    model, labels = v2_folder(tmp_path, mirror=(0,)), tmp_path / "labels"
    save(tmp_path / "scans" / "s0.nii.gz", smooth_noise((16, 16, 8), 0) * 20 + 100)
    save(labels / "s0.nii.gz", np.digitize(smooth_noise((16, 16, 8), 0), [0, 1]).astype("u1"))
    with gpu():
        assert "sample" in cli("check", model, tmp_path / "scans" / "s0.nii.gz", "--samples", 2)
        cli(
            "tune",
            model,
            tmp_path / "scans" / "s0.nii.gz",
            "--labels",
            labels,
            "-o",
            tmp_path / "tuned",
            "--samples",
            2,
            "--rate",
            0.05,
        )


def test_an_inferer_that_names_a_gpu_follows_the_image_and_stays_as_it_is():
    pinned = SlidingWindowInferer(8, sw_device="cuda:3", device="cuda:3")
    assert UncertaintyInferer(inferer=pinned, samples=2)(torch.randn(1, 1, 12, 8, 8), small_dynunet()).mask.is_cpu
    assert pinned.sw_device == "cuda:3"


def test_each_rank_takes_its_own_gpu(monkeypatch):
    current = []
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setattr(torch.cuda, "set_device", current.append)
    monkeypatch.setenv("LOCAL_RANK", "6")
    assert [str(choose_device(each)) for each in (None, "cuda", "cuda:1", "cpu")] == [*["cuda:2"] * 2, "cuda:1", "cpu"]
    assert set(current) == {"cuda:2"}


def test_recordings_of_all_folds_share_half_a_gigabyte_of_a_gpu():
    room = replay.ReplayBudget()
    assert sum(room.take(2**26, torch.device("cuda")) for _ in range(50)) == 8
