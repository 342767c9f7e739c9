"""A plain MONAI bundle, as someone else would write it."""

import json

import torch

from monai_unc.resources import BUNDLES
from tests.support import Threshold

OVERLAY = BUNDLES / "overlay" / "uncertainty.json"
QUICK = ["--samples", 2, "--sites", "conv"]


def step(name, keys="image", **settings):
    return {"_target_": name, "keys": keys, **settings}


INVERT = step("Invertd", "pred", transform="@preprocessing", orig_keys="image", nearest_interp=False)
ARGMAX = step("AsDiscreted", "pred", argmax=True)


def host(root, before=(), after=(INVERT, ARGMAX), dims=3, **ids):
    """A plain bundle whose weights, which segment the voxels above 0.5, are loaded by a handler."""
    config = {
        "bundle_root": ".",
        "device": "cuda:0",
        "network": {"_target_": "tests.support.Threshold", "dims": dims, "level": 9.0},
        "preprocessing": {
            "_target_": "Compose",
            "transforms": [step("LoadImaged"), step("EnsureChannelFirstd"), *before],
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
