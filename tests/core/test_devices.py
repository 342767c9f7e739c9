"""Every family under CUDA's rules for devices, simulated on a CPU; and on a real GPU where there is one."""

import os
import threading
from contextlib import nullcontext
from unittest import mock

import numpy as np
import psutil
import pytest
import torch
from monai.data import DataLoader, Dataset
from monai.engines import SupervisedEvaluator
from monai.inferers import SlidingWindowInferer
from monai.transforms import LoadImaged

from monai_unc import CaseSaver, UncertaintyInferer, load
from monai_unc.devices import choose_device
from monai_unc.errors import UncertaintyError
from monai_unc.inferers.statistics import _overlaps
from monai_unc.machine import with_the_ranks_cores
from monai_unc.model import Model
from monai_unc.models import scan_work
from monai_unc.models.nnunet.resampling import resample
from monai_unc.models.on_scan import PredictionOnScan
from monai_unc.networks.fast import replay
from tests.models.hosts import host, step
from tests.models.nnunet_folders import configuration, v1_folder, v1_plans, v1_stage, v2_folder, write_case
from tests.models.tiny_sam import tiny_sam
from tests.simulated_gpu import FULL, simulated_gpu
from tests.support import record, save, small_dynunet, smooth_noise, treat_every_image_as_large


@pytest.fixture(params=["simulated", pytest.param("real", marks=pytest.mark.gpu)])
def gpu(request):
    return simulated_gpu if request.param == "simulated" else nullcontext


def nnunet_v2(root):
    return v2_folder(root, folds=(0, 1)), write_case(root), {}


def nnunet_v1(root):
    return v1_folder(root, v1_plans([v1_stage([8, 16, 16], [2.5, 2.0, 2.0])], ("nonCT",))), write_case(root), {}


def cascade(root):
    stages = {
        "3d_fullres": configuration([8, 16, 12], [2.0, 1.6, 2.0]),
        "3d_lowres": {"inherits_from": "3d_fullres", "spacing": [3.0, 1.2, 2.0]},
        "3d_cascade_fullres": {"inherits_from": "3d_fullres", "previous_stage": "3d_lowres"},
    }
    v2_folder(root, "3d_lowres", configurations=stages, mirror=())
    return v2_folder(root, "3d_cascade_fullres", configurations=stages, mirror=()), write_case(root), {}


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
    with gpu() as device:
        loaded = load(model, **settings)
        on_gpu = loaded(scan)
        on_gpu.save(tmp_path / "out")
        assert loaded.device.type == "cuda"
        assert on_gpu.record.provenance.device == torch.cuda.get_device_name()
    assert on_cpu.record.provenance.device == "cpu"
    assert on_gpu.record.notes == on_cpu.record.notes
    assert device is None or bool(device.half_products) == (family in (nnunet_v2, nnunet_v1))
    bound = 0.002 if gpu is simulated_gpu else 0.05  # a real GPU also rounds float32 convolutions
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
        late = loaded(scan)
    assert late.scores == pytest.approx(usual.scores, abs=1e-5)
    assert fell_back(late)


def fell_back(result):
    """Whether it did, which its note and its record must agree on."""
    noted = any("memory ran out" in note for note in result.record.notes)
    assert result.record.provenance.device == ("cpu, with the network on simulated" if noted else "simulated")
    return noted


@pytest.mark.usefixtures("no_collector", "single_windows")
@pytest.mark.parametrize("family", [nnunet_v2, nnunet_v1, cascade, pinned_bundle])
def test_any_amount_of_memory_gives_the_usual_result_or_a_refusal_and_harms_no_later_case(family, tmp_path):
    folder, scan, _ = family(tmp_path)
    with simulated_gpu() as gpu:
        model = load(folder, samples=2)
        weights, usual = gpu.used, model(scan)
        idle, outcomes = gpu.used, []
        shares = np.geomspace(0.02, 1.2, 10) * np.random.default_rng(0).uniform(0.9, 1.1, 10)
        for number, cap in enumerate(idle + shares * (gpu.peak - idle)):
            gpu.cap, gpu.when_full = cap, FULL[number % len(FULL)]
            try:
                result = model(scan)
            except UncertaintyError as error:
                assert "the GPU has too little free memory" in str(error) and "--device cpu" in str(error)
                outcomes.append(0)
            else:
                np.testing.assert_array_equal(result.mask, usual.mask)
                np.testing.assert_allclose(result.maps["uncertainty"], usual.maps["uncertainty"], atol=1e-5)
                assert len(result.record.notes) == len(usual.record.notes) + fell_back(result)
                outcomes.append(1 if fell_back(result) else 2)
            assert gpu.used <= idle
        assert outcomes == sorted(outcomes) and set(outcomes) == {0, 1, 2}
        gpu.cap, gpu.when_full = gpu.used + weights / 2, FULL[0]
        with pytest.raises(UncertaintyError, match=r"^The GPU has too little free memory"):
            load(folder)


@pytest.mark.parametrize("family", [nnunet_v2, nnunet_v1, cascade, pinned_bundle])
@pytest.mark.usefixtures("no_collector")
def test_a_scan_that_cannot_be_prepared_on_the_gpu_is_prepared_on_the_host(family, tmp_path, monkeypatch):
    folder, scan, _ = family(tmp_path)
    with simulated_gpu() as gpu:
        model = load(folder, samples=2)
        usual, prepare = model(scan), Model.prepare

        def with_little_room(*arguments, **named):
            gpu.peak = gpu.used
            prepare(*arguments, **named)
            gpu.cap, gpu.when_full = gpu.peak - 1, FULL[1]
            try:
                return prepare(*arguments, **named)
            finally:
                gpu.cap = float("inf")

        monkeypatch.setattr(Model, "prepare", with_little_room)
        result = model(scan)
    assert fell_back(result)
    np.testing.assert_array_equal(result.mask, usual.mask)


def test_an_error_that_is_no_lack_of_memory_fails_the_case_with_its_cause(tmp_path):
    with simulated_gpu() as gpu:
        model = load(v2_folder(tmp_path), samples=2)
        gpu.cap, gpu.when_full = 0, (torch.AcceleratorError, "CUDA error: an illegal memory access was encountered")
        with pytest.raises(UncertaintyError, match=r"could not process .*illegal memory access"):
            model(write_case(tmp_path))


def test_the_host_needs_room_only_for_what_it_holds(tmp_path, monkeypatch):
    folder = v2_folder(tmp_path, dataset={"labels": {"background": 0} | {f"c{n}": n for n in range(1, 20)}})
    scan = write_case(tmp_path)
    monkeypatch.setattr(scan_work, "available_bytes", lambda: 2e5)  # three volumes of the scan, not 20 of the output
    with simulated_gpu() as gpu:
        model = load(folder, samples=2)
        assert not fell_back(model(scan))
        gpu.cap = gpu.peak * 0.9
        for refusing in (model, load(folder, device="cpu")):
            with pytest.raises(UncertaintyError, match="needs at least"):
                refusing(scan)


@pytest.mark.parametrize("family", [nnunet_v2, pinned_bundle])
@pytest.mark.parametrize("cause", ["The NVIDIA driver on your system is too old", "no kernel image is available"])
def test_a_card_that_torch_cannot_use_is_passed_over_or_refused_with_the_remedy(family, cause, tmp_path):
    folder, scan, _ = family(tmp_path)
    with simulated_gpu() as gpu:
        gpu.broken = cause
        with pytest.raises(UncertaintyError, match=f"{cause}.*pip install.*--device cpu"):
            load(folder, device="cuda")
        result = load(folder, samples=2)(scan)
    assert result.record.provenance.device == "cpu"
    assert sum(cause in note and "pip install" in note for note in result.record.notes) == 1


def test_torchs_own_error_for_a_card_that_it_only_counts_is_understood(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    with pytest.raises(UncertaintyError, match="Torch cannot use the GPU"):
        choose_device("cuda")


@pytest.mark.filterwarnings("ignore:.*Disabling autocast")  # on the CPU
@pytest.mark.parametrize("amp", [False, True])
def test_a_plain_evaluator_with_our_inferer_and_saver_works_on_a_gpu(amp, gpu, tmp_path):
    scan = save(tmp_path / "scan.nii.gz", smooth_noise((16, 16, 16)), np.eye(4))
    dataset = Dataset([{"image": scan}], LoadImaged("image", ensure_channel_first=True))

    def scores(device):
        inferer, saver = UncertaintyInferer(8, samples=4), CaseSaver(tmp_path / device)
        network = small_dynunet().to(device)
        SupervisedEvaluator(device, DataLoader(dataset), network, inferer=inferer, val_handlers=[saver], amp=amp).run()
        return record(tmp_path / device, "scan")

    on_cpu = scores("cpu")
    with gpu() as device:
        on_gpu = scores("cuda")
    assert device is None or bool(device.half_products) == amp
    assert on_gpu["provenance"]["device"] != "cpu"
    assert on_gpu["scores"] == pytest.approx(on_cpu["scores"], abs=0.01)


def test_a_callers_tf32_and_autocast_reach_neither_the_resampling_nor_the_counts(gpu):
    image, masks = 1000 * torch.rand(1, 9, 70, 70), torch.full((1, 70_001), 3, dtype=torch.uint8)
    expected = resample(image, (12, 90, 50))
    torch.backends.cuda.matmul.allow_tf32 = True
    try:
        with gpu(), torch.autocast("cuda"):
            found, counts = resample(image.cuda(), (12, 90, 50)).cpu(), _overlaps(masks.cuda(), 2)
    finally:
        torch.backends.cuda.matmul.allow_tf32 = False
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=0)
    assert (counts == 70_001).all()


def test_a_batch_tunes_an_nnunets_convolutions_unless_it_must_be_repeatable(cli, tmp_path, monkeypatch):
    folder, (scan,), predict, tuned = v2_folder(tmp_path), write_case(tmp_path), Model.predict, []
    monkeypatch.setattr(
        Model, "predict", lambda *given: tuned.append(torch.backends.cudnn.benchmark) or predict(*given)
    )
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", False)  # nnU-Net's own code sets it in other tests
    with simulated_gpu():
        cli("run", folder, scan, "-o", tmp_path / "usual", "--samples", 2)
        cli("run", folder, scan, "-o", tmp_path / "same", "--samples", 2, "--no-compile")
        load(folder, samples=2)(scan)
    assert tuned == [True, False, False]


@pytest.mark.parametrize(("users", "threads"), [({}, 3), ({"OMP_NUM_THREADS": "1"}, 1)])
def test_a_rank_gets_its_share_of_the_cores_unless_the_user_has_chosen(users, threads, monkeypatch):
    calls = [1]
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    monkeypatch.setattr(psutil.Process, "cpu_affinity", lambda _: range(12), raising=False)
    monkeypatch.setattr(psutil.Process, "environ", lambda process: users if process.pid == os.getppid() else None)
    monkeypatch.setattr(torch, "get_num_threads", lambda: calls[-1])
    monkeypatch.setattr(torch, "set_num_threads", calls.append)
    with with_the_ranks_cores():
        assert calls[-1] == threads
    assert calls[-1] == 1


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
    monkeypatch.setenv("LOCAL_RANK", "6")
    with simulated_gpu(), mock.patch.multiple(torch.cuda, device_count=lambda: 4, set_device=current.append):
        chosen = [str(choose_device(each)) for each in (None, "cuda", "cuda:1", "cpu")]
    assert chosen == [*["cuda:2"] * 2, "cuda:1", "cpu"]
    assert set(map(str, current)) == {"cuda:2"}


def test_recordings_of_all_folds_share_half_a_gigabyte_of_a_gpu():
    room = replay.ReplayBudget()
    assert sum(room.take(2**26, torch.device("cuda")) for _ in range(50)) == 8
