"""A plain MONAI bundle, as someone else would write it."""

import json

import torch
from monai.bundle import ConfigParser
from monai.data import DataLoader, Dataset
from monai.engines import SupervisedEvaluator

from monai_unc.files import BUNDLES
from tests.support import Threshold

OVERLAY = BUNDLES / "overlay" / "uncertainty.json"
QUICK = ["--samples", 2, "--sites", "conv"]


def step(name, keys="image", **settings):
    return {"_target_": name, "keys": keys, **settings}


INVERT = step("Invertd", "pred", transform="@preprocessing", orig_keys="image", nearest_interp=False)
ARGMAX = step("AsDiscreted", "pred", argmax=True)


def host(root, before=(), after=(INVERT, ARGMAX), dims=3, read=None, **ids):
    """A plain bundle whose weights, which segment the voxels above 0.5, are loaded by a handler.

    ``read`` replaces the steps that load the scan and put its channels first.
    """
    config = {
        "bundle_root": ".",
        "device": "cuda:0",
        "network": {"_target_": "tests.support.Threshold", "dims": dims, "level": 9.0},
        "preprocessing": {
            "_target_": "Compose",
            "transforms": [*(read or [step("LoadImaged"), step("EnsureChannelFirstd")]), *before],
        },
        "inferer": {"_target_": "SimpleInferer"},
        "postprocessing": {"_target_": "Compose", "transforms": list(after)},
        "handlers": [
            {
                "_target_": "CheckpointLoader",
                "load_path": "$@bundle_root + '/model.pt'",
                "load_dict": {"model": "@network"},
            },
            {"_target_": "StatsHandler", "iteration_log": False},
        ],
        **ids,
    }
    (root / "configs").mkdir(parents=True)
    (root / "configs" / "inference.json").write_text(json.dumps(config))
    torch.save(Threshold(dims, level=0.5).state_dict(), root / "model.pt")
    return root


def random_host(root, network, **settings):
    """A host for any network, with random weights in its checkpoint."""
    host(root, network=network, **settings)
    torch.manual_seed(0)
    torch.save(ConfigParser({"network": dict(network)}).get_parsed_content("network").state_dict(), root / "model.pt")
    return root


def convolution(dims=3, channels=1, classes=2):
    """A network whose mask changes under any flip, transposition or change of the channels' order."""
    shape = {"spatial_dims": dims, "in_channels": channels, "out_channels": classes}
    return {"_target_": "monai.networks.blocks.Convolution", **shape, "conv_only": True, "bias": False}


def own_prediction(root, files):
    """What MONAI alone makes of the host, for one item of a dataset."""
    parser = ConfigParser(ConfigParser.load_config_file(root / "configs" / "inference.json"))
    parser["bundle_root"] = str(root)
    part = parser.get_parsed_content
    evaluator = SupervisedEvaluator(
        torch.device("cpu"),
        DataLoader(Dataset([files], part("preprocessing"))),
        part("network"),
        inferer=part("inferer"),
        postprocessing=part("postprocessing"),
        val_handlers=part("handlers"),
    )
    evaluator.run()
    return evaluator.state.output[0]["pred"]
