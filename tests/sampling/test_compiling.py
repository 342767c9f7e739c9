"""Compiled networks against plain ones. Users compile only on a GPU; here a CPU also does, to test the tracing."""

import gc
import logging
import os
import shutil
import threading
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import torch

from monai_unc import load, load_nnunet
from monai_unc.errors import UncertaintyError
from monai_unc.inferers.compiler import compiled_and_proved
from monai_unc.networks.fast import compiling
from tests.models.nnunet_folders import configuration, v1_folder, v1_plans, v1_stage, v2_folder, write_case
from tests.simulated_gpu import FULL, simulated_gpu


@pytest.fixture
def compiled_graphs(monkeypatch):
    """Lets everything happen but the generation of code, which takes seconds for each stage."""
    graphs = []
    monkeypatch.setattr(torch, "compile", lambda graph, **_: graphs.append(graph) or graph)
    return graphs


@pytest.fixture
def gpu(monkeypatch):
    """The simulated GPU, which cannot follow tracing."""
    monkeypatch.setattr(compiling.Graph, "_compile", untraced)
    with simulated_gpu() as device:
        yield device


def compiled_on_a_cpu(folder, **settings):
    segmenter = load_nnunet(folder)
    predictor = compiled_and_proved(segmenter.predictor, torch.randn(1, 8, 16, 16), torch.float)
    return load(replace(segmenter, predictor=predictor), **settings)


def assert_alike(found, expected, bound):
    assert np.mean(found.mask != expected.mask) <= bound
    assert expected.maps["uncertainty"].max() > 0.05
    np.testing.assert_allclose(found.maps["uncertainty"], expected.maps["uncertainty"], atol=10 * bound)
    np.testing.assert_allclose(found.features["encoder"], expected.features["encoder"], atol=10 * bound)


@pytest.mark.parametrize(
    "device",
    [
        pytest.param("cpu", marks=pytest.mark.skipif(not shutil.which("c++"), reason="needs a C++ compiler")),
        pytest.param("cuda", marks=pytest.mark.gpu),
    ],
)
def test_a_compiled_nnunet_gives_the_plain_result_and_leaves_no_thread(device, tmp_path, monkeypatch):
    monkeypatch.delenv("TORCHINDUCTOR_COMPILE_THREADS", raising=False)
    stage = configuration([8, 16, 12], [2.0, 1.6, 2.0])
    for name, values in stage["architecture"]["arch_kwargs"].items():  # two levels are enough, and quicker
        if isinstance(values, list):
            stage["architecture"]["arch_kwargs"][name] = values[:-1]
    stage["architecture"]["arch_kwargs"]["n_stages"] = 2
    folder, scan = v2_folder(tmp_path, configurations={"3d_fullres": stage}, folds=(0, 1)), write_case(tmp_path)
    settings = {"device": device, "samples": 4, "placement": "encoder"}
    plain, threads = load(folder, compile=False, **settings)(scan), set(threading.enumerate())
    fast = (compiled_on_a_cpu if device == "cpu" else load)(folder, compile=True, **settings)(scan)
    assert (plain.record.compiled, fast.record.compiled) == (False, True)
    assert_alike(fast, plain, 1e-4 if device == "cpu" else 5e-3)
    assert set(threading.enumerate()) <= threads
    assert "TORCHINDUCTOR_COMPILE_THREADS" not in os.environ


FOLDERS = {
    "plain": lambda root: v2_folder(root, folds=(0, 1)),
    "residual": lambda root: v2_folder(
        root, configurations={"3d_fullres": configuration([8, 16, 12], [2.0, 1.6, 2.0], residual=True)}, folds=(0, 1)
    ),
    "2d": lambda root: v2_folder(root, configurations={"3d_fullres": configuration([16, 16], [1.5, 1.5])}, mirror=(0,)),
    "batch_norm": lambda root: v2_folder(root, trainer="nnUNetTrainerBN"),
    "v1": lambda root: v1_folder(root, v1_plans([v1_stage([8, 16, 16], [2.5, 2.0, 2.0])], ("nonCT",))),
}


@pytest.mark.parametrize("kind", FOLDERS)
def test_every_architecture_is_traced_once_for_all_folds_and_scans(kind, tmp_path, compiled_graphs):
    folder, scan = FOLDERS[kind](tmp_path), write_case(tmp_path)
    model = compiled_on_a_cpu(folder, samples=4, placement="global")
    model(scan)
    fast = model(scan)
    assert fast.record.compiled
    assert len(compiled_graphs) == 5 + (kind == "residual")  # three stages down, two up, and the stem
    assert not any("batch_norm" in graph.code for graph in compiled_graphs) or kind == "batch_norm"
    assert_alike(fast, load(folder, samples=4, placement="global")(scan), 1e-4)


def test_on_a_gpu_it_begins_once_the_work_repays_it_and_runs_in_half_precision(tmp_path, gpu, monkeypatch):
    folder, scan = v2_folder(tmp_path), write_case(tmp_path)
    model = load(folder, samples=4)
    plain = model(scan)
    monkeypatch.setattr("monai_unc.inferers.compiler.WORTHWHILE_WORK", 2.5 * model._compiler._work)
    second, third, never = model(scan), model(scan), load(folder, samples=12, compile="false")(scan)
    np.testing.assert_array_equal(never.mask, plain.mask)
    assert [each.record.compiled for each in (plain, second, third, never)] == [False, False, True, False]
    assert_alike(third, plain, 5e-3)
    assert not np.array_equal(third.maps["uncertainty"], plain.maps["uncertainty"])


def untraced(graph, _features, _weights):
    """The simulated GPU cannot follow tracing."""

    def forward(features, *weights):
        assert features.dtype == torch.half
        with compiling._LayoutKeepingNorm():
            named = dict(zip(compiling._tensors(graph._stage), weights, strict=True))
            return torch.func.functional_call(graph._stage, named, (features,))

    return forward


def without_a_compiler(*_):
    print("AUTOTUNE")
    logging.getLogger("torch._inductor").warning("Not enough SMs to use max_autotune_gemm mode")
    raise RuntimeError("Failed to find C compiler")


def wrong(*arguments):
    forward = untraced(*arguments)
    return lambda *inputs: forward(*inputs).roll(1, -1)


@pytest.mark.parametrize("compiler", [without_a_compiler, wrong])
def test_a_compiler_that_is_missing_or_wrong_is_tried_once_and_only_adds_a_note(compiler, tmp_path, gpu, capfd, caplog):
    folder, scan = v2_folder(tmp_path), write_case(tmp_path)
    plain, model = load(folder, samples=2)(scan), load(folder, samples=2, compile=True)
    capfd.readouterr()
    with mock.patch.object(compiling.Graph, "_compile", compiler):
        first = model(scan)
    for result in (first, model(scan)):
        assert not result.record.compiled
        assert sum("ran uncompiled" in note for note in result.record.notes) == 1
        np.testing.assert_array_equal(result.maps["uncertainty"], plain.maps["uncertainty"])
    assert capfd.readouterr() == ("", "") and not caplog.records


@pytest.mark.usefixtures("no_collector", "single_windows")
def test_compiling_fails_no_case_for_which_the_gpu_has_room(tmp_path, gpu):
    folder = v2_folder(tmp_path, configurations={"3d_fullres": configuration([8, 16, 12], [3.0, 1.2, 2.0])}, mirror=())
    scan, plain = write_case(tmp_path), load(folder, samples=2, compile=False)
    idle, usual, outcomes = gpu.used, plain(scan), set()
    for number, room in enumerate(np.geomspace(0.1, 0.5, 7) * (gpu.peak - idle)):
        gpu.cap, gpu.when_full = float("inf"), FULL[number % len(FULL)]
        model = None  # its compiled copy goes
        gc.collect()
        model = load(plain.segmenter, samples=2, compile=True)
        gpu.cap = idle + room
        try:
            result = model(scan)
        except UncertaintyError:
            with pytest.raises(UncertaintyError, match="too little free memory"):
                plain(scan)
        else:
            assert np.mean(result.mask != usual.mask) < 5e-3
            assert result.record.compiled != any("no room for the compiled" in note for note in result.record.notes)
            outcomes.add(result.record.compiled)
    assert outcomes == {False, True}


def test_a_site_or_hook_within_a_stage_keeps_the_network_as_it_is(tmp_path, gpu):
    segmenter, scan, seen = load_nnunet(v2_folder(tmp_path), device="cuda"), write_case(tmp_path), []
    assert not load(segmenter, samples=2, compile=True, sites="decoder.stages.0.convs.0")(scan).record.compiled
    segmenter.predictor.networks[0].decoder.stages[0].convs.register_forward_hook(lambda *_: seen.append(1))
    assert not load(segmenter, samples=2, compile=True)(scan).record.compiled
    assert seen
