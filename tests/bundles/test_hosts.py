"""The overlay keeps what its host bundle says about cases and the GPU."""

from pathlib import Path

import numpy as np
import pytest
import torch
from monai.bundle import ConfigWorkflow

from monai_unc import load
from tests.models.hosts import OVERLAY, convolution, host, random_host, step
from tests.processes import bundle_run
from tests.simulated_gpu import simulated_gpu
from tests.support import record, save, smooth_noise

AS_IN_THE_ZOO = {
    "imports": ["$import glob"],
    "datalist": "$sorted(glob.glob(@dataset_dir + '/imagesTs/*.nii.gz'))",
    "dataset": {"_target_": "Dataset", "data": "$[{'image': i} for i in @datalist]", "transform": "@preprocessing"},
    "dataloader": {"_target_": "DataLoader", "dataset": "@dataset"},
    "amp": True,
    "evaluator": {
        "_target_": "SupervisedEvaluator",
        "device": "@device",
        "val_data_loader": "@dataloader",
        "network": "@network",
        "inferer": "@inferer",
        "postprocessing": "@postprocessing",
        "val_handlers": "@handlers",
        "amp": "@amp",
    },
}
READS_A_LIST = {"datalist": "$open(@dataset_dir + '/test.txt').read().split()"}


@pytest.fixture
def task(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for seed, name in enumerate(["imagesTs/a", "imagesTr/b", "imagesTr/c"]):
        save(tmp_path / "task" / f"{name}.nii.gz", smooth_noise((8, 8, 8), seed))
    return tmp_path / "task"


def overlaid(bundle, overlay=OVERLAY):
    return [str(bundle / "configs" / "inference.json"), str(overlay)]


def cases_in(out):
    return "".join(sorted(path.parent.name for path in Path(out).glob("*/*_seg.nii.gz")))


@pytest.mark.parametrize(
    ("ids", "options", "expected"),
    [
        ({}, {}, "a"),
        ({}, {"datalist": "['task/imagesTr/c.nii.gz']"}, "c"),
        ({}, {"dataset_dir": "task/imagesTr"}, "bc"),
        (READS_A_LIST, {"dataset_dir": "task/imagesTr"}, "bc"),
        ({"datalist": ["task/imagesTs/a.nii.gz"]}, {"dataset_dir": "task/imagesTr"}, "bc"),
    ],
    ids=["own", "datalist", "finds none", "fails", "reads no folder"],
)
def test_the_overlay_runs_the_hosts_cases_and_searches_only_where_the_host_cannot(task, ids, options, expected):
    bundle = host(task.parent / "host", **AS_IN_THE_ZOO | ids, dataset_dir=str(task))
    done = bundle_run(str(overlaid(bundle)), output_dir="out", **options, **{"uncertainty#samples": 2})
    assert done.returncode == 0, done.stderr
    assert cases_in("out") == expected
    assert record(Path("out"), expected[0])["provenance"]["recipe"]["adapt_rate"]


def test_an_earlier_overlay_searches_the_folder_as_it_did(task):
    configs = overlaid(host(task.parent / "host", **AS_IN_THE_ZOO), Path(__file__).parent / "v0.4.0" / "overlay.json")
    done = bundle_run(str(configs), dataset_dir=task, output_dir="out", **{"uncertainty#samples": 2})
    assert (done.returncode, cases_in("out")) == (0, "abc")


def test_the_dataloaders_entries_give_the_channels_in_the_order_of_the_hosts_keys(task):
    files = {"adc": str(task / "imagesTr" / "b.nii.gz"), "t2": str(task / "imagesTr" / "c.nii.gz")}
    read = [
        step("LoadImaged", ["t2", "adc"], ensure_channel_first=True),
        step("ConcatItemsd", ["t2", "adc"]) | {"name": "image"},
    ]
    dataset = {"_target_": "CacheDataset", "data": [files | {"label": "absent.nii.gz"}], "transform": "$1 / 0"}
    ids = AS_IN_THE_ZOO | {"dataloader": {"_target_": "DataLoader", "dataset": dataset}}
    bundle = random_host(task.parent / "host", convolution(channels=2), read=read, **ids)
    settings = {"uncertainty#samples": 2, "uncertainty#dropout": "none"}
    workflow = ConfigWorkflow(overlaid(bundle), workflow_type="infer", output_dir="out", **settings)
    workflow.initialize()
    workflow.run()
    assert record(Path("out"), "c")["files"] == [files["t2"], files["adc"]]


@pytest.mark.parametrize(
    ("arguments", "half"), [({}, True), ({"amp": False}, False), ({"amp_kwargs": {"enabled": False}}, False)]
)
def test_the_hosts_amp_is_followed_on_a_gpu(task, arguments, half):
    ids = AS_IN_THE_ZOO | {"evaluator": AS_IN_THE_ZOO["evaluator"] | arguments}
    bundle = host(task.parent / "host", **ids, dataset_dir=str(task))
    workflow = ConfigWorkflow(overlaid(bundle), workflow_type="infer", output_dir="out")
    workflow.initialize()
    overlaid_model = workflow.evaluator.segmenter
    workflow.evaluator.load_weights()
    for segmenter in (load(overlaid_model).segmenter, load(bundle).segmenter):
        seen = set()
        network = segmenter.predictor.networks[0]
        network.register_forward_hook(lambda *call, seen=seen: seen.add((call[2].is_cuda, torch.is_autocast_enabled())))
        with simulated_gpu():
            network.to("cuda")
            load(segmenter, samples=2)(task / "imagesTs" / "a.nii.gz")
        assert seen == {(True, half)}


@pytest.mark.parametrize("known", [True, False])
def test_the_mask_takes_the_hosts_batches_and_no_result_depends_on_them(task, known):
    unet = {"_target_": "UNet", "spatial_dims": 3, "in_channels": 1, "out_channels": 2}
    network = unet | {"channels": [2, 4, 4], "strides": [2, 1]} if known else convolution()
    results = []
    for size in (1, 3):
        inferer = {"_target_": "SlidingWindowInferer", "roi_size": [4, 4, 4], "overlap": 0, "sw_batch_size": size}
        model = load(random_host(task.parent / str(size), network, inferer=inferer), samples=2)
        batches = []
        hook = torch.nn.modules.module.register_module_forward_pre_hook
        with hook(lambda _, inputs, batches=batches: batches.append(len(inputs[0]))):
            results.append(model(task / "imagesTs" / "a.nii.gz"))
        assert max(batches) == size
    single, batched = results
    assert np.array_equal(single.mask, batched.mask)
    assert batched.scores == pytest.approx(single.scores, abs=1e-4)
    assert ("encoder" in single.features) == known
    for name, values in single.features.items():
        np.testing.assert_allclose(batched.features[name], values, atol=1e-4)
