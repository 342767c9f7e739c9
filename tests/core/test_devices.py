"""Every family under CUDA's rules for devices, simulated on a CPU; and on a real GPU where there is one."""

import runpy
from contextlib import contextmanager, nullcontext

import numpy as np
import pytest
import torch
from monai.inferers import SlidingWindowInferer

from monai_unc import UncertaintyInferer, load
from monai_unc.core.devices import choose_device
from monai_unc.sampling import accumulator, replay
from monai_unc.sampling.device_masks import dropped_on, half_spectrum_gains
from tests.models.hosts import host, step
from tests.models.nnunet_folders import v1_folder, v1_plans, v1_stage, v2_folder, write_case
from tests.models.tiny_sam import tiny_sam
from tests.support import SHARED, needs_shared, save, small_dynunet, smooth_noise


@pytest.fixture
def simulated(monkeypatch):
    """Gives a context, which yields the counter of waits for the device and refuses operations that mix devices."""
    for name in ("device_count", "get_device_name", "empty_cache"):
        monkeypatch.setattr(torch.cuda, name, getattr(torch.cuda, name))  # so that they are put back
    tool = runpy.run_path(SHARED.parent / "tools" / "fake_cuda.py")

    @contextmanager
    def rules():
        tool["WAITS"].clear()
        with tool["install"]():
            yield tool["WAITS"]
        assert not tool["MIXED"]

    return rules


@pytest.fixture(params=[pytest.param("simulated", marks=needs_shared), pytest.param("real", marks=pytest.mark.gpu)])
def gpu(request):
    return request.getfixturevalue("simulated") if request.param == "simulated" else nullcontext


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


@pytest.mark.parametrize("family", [nnunet_v2, nnunet_v1, pinned_bundle, medsam])
def test_every_family_gives_its_mask_and_like_maps_on_a_gpu(family, gpu, tmp_path):
    model, scan, settings = family(tmp_path)
    on_cpu = load(model, device="cpu", samples=8, **settings)(scan)
    with gpu():
        on_gpu = load(model, device="cuda", samples=8, maps="mean,entropy", **settings)(scan)
        on_gpu.save(tmp_path / "out")
    assert np.mean(on_gpu.mask != on_cpu.mask) < 0.005
    assert 1 / 2 < on_gpu.maps["uncertainty"].mean() / on_cpu.maps["uncertainty"].mean() < 2  # the draws differ


@needs_shared
@pytest.mark.parametrize(("dense_voxels", "most"), [(2**20, 0), (0, 1)], ids=["small", "large"])
@pytest.mark.parametrize("settings", [{}, {"recipe": "papers", "dropout": "signal"}], ids=["default", "papers"])
def test_a_sample_waits_for_the_device_at_most_once(simulated, tmp_path, monkeypatch, dense_voxels, most, settings):
    monkeypatch.setattr(accumulator, "DENSE_VOXELS", dense_voxels)
    model, scan = v2_folder(tmp_path), write_case(tmp_path)
    totals = []
    for samples in (4, 8):
        with simulated() as waits:
            load(model, device="cuda", samples=samples, **settings)(scan)
        totals.append(waits.total())
    assert totals[1] - totals[0] <= 4 * most


@needs_shared
def test_a_gpu_that_runs_out_of_memory_late_gives_the_same_result(simulated, tmp_path, monkeypatch):
    model, scan, finish = v2_folder(tmp_path), write_case(tmp_path), accumulator.DenseAccumulator.classes

    def fails_once(self):
        monkeypatch.setattr(accumulator.DenseAccumulator, "classes", finish)
        raise torch.OutOfMemoryError

    with simulated():
        loaded = load(model, device="cuda", samples=2)
        usual = loaded(scan)
        monkeypatch.setattr(accumulator.DenseAccumulator, "classes", fails_once)
        assert loaded(scan).scores == pytest.approx(usual.scores, abs=1e-5)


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
    room = replay.Room()
    assert sum(room.take(2**26, torch.device("cuda")) for _ in range(50)) == 8


@pytest.mark.parametrize("rate", [0.001, 0.12, 0.5, 0.9])
def test_masks_drawn_on_a_device_are_independent_draws_at_the_rate(rate):
    size, rng = 2**20, np.random.default_rng(0)
    first, second = (dropped_on(torch.device("cpu"), (size,), rate, rng).double() for _ in range(2))
    assert first.mean() == pytest.approx(rate, abs=4 * (rate * (1 - rate) / size) ** 0.5)
    for other in (second, *(first.roll(lag) for lag in (1, 2, 64, 4096))):
        assert abs(np.corrcoef(first, other)[0, 1]) < 0.005


@pytest.mark.parametrize("shape", [(6, 7), (4, 5, 8)])
def test_the_gains_of_a_device_mask_give_the_complex_transforms_real_part(shape):
    maps, axes = torch.randn(3, *shape), tuple(range(1, len(shape) + 1))
    dropped = dropped_on(maps.device, maps.shape, 0.4, np.random.default_rng(1))
    gains = half_spectrum_gains(dropped, preserve_dc=True)
    dropped.flatten(1)[:, 0] = False
    expected = torch.fft.ifftn(torch.fft.fftn(maps, dim=axes) * ~dropped, dim=axes).real
    torch.testing.assert_close(torch.fft.irfftn(torch.fft.rfftn(maps, dim=axes) * gains, shape, axes), expected)
