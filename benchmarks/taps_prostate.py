"""Whole-gland Dice of someone else's trained network, put in a plain bundle and run through the overlay.

python -m benchmarks.taps_prostate DATA WORK WEIGHTS

WEIGHTS is taps/resources/model_v1.pth from the wheel of lavlab-taps 0.1.0 (MIT licence).
"""

import argparse
import json
from pathlib import Path

import nibabel as nib
import numpy as np
import torch

from benchmarks.common import dice, run, written
from monai_unc.models.weights import load_checkpoint

BUNDLE = {
    "bundle_root": ".",
    "device": "cpu",
    "network_def": {
        "_target_": "SegResNetDS",
        "init_filters": 32,
        "out_channels": 1,
        "norm": ["group", {"num_groups": 8}],
        "act": "mish",
        "dsdepth": 4,
    },
    "network": "$@network_def.to(@device)",
    "preprocessing": {
        "_target_": "Compose",
        "transforms": [
            {"_target_": "LoadImaged", "keys": "image"},
            {"_target_": "EnsureChannelFirstd", "keys": "image"},
            {"_target_": "Orientationd", "keys": "image", "axcodes": "RAS", "labels": None},
            {"_target_": "Spacingd", "keys": "image", "pixdim": [0.8, 0.8, 3.0]},
            {"_target_": "NormalizeIntensityd", "keys": "image", "nonzero": True},
            {"_target_": "CropForegroundd", "keys": "image", "source_key": "image"},
        ],
    },
    "inferer": {"_target_": "SlidingWindowInferer", "roi_size": [128, 128, 32], "overlap": 0.5},
    "postprocessing": {
        "_target_": "Compose",
        "transforms": [
            {"_target_": "Activationsd", "keys": "pred", "sigmoid": True},
            {
                "_target_": "Invertd",
                "keys": "pred",
                "transform": "@preprocessing",
                "orig_keys": "image",
                "nearest_interp": False,
            },
            {"_target_": "AsDiscreted", "keys": "pred", "threshold": 0.5},
        ],
    },
    "handlers": [
        {"_target_": "CheckpointLoader", "load_path": "$@bundle_root + '/model.pt'", "load_dict": {"model": "@network"}}
    ],
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("data", "work", "weights"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--cases", type=int, default=10)
    args = parser.parse_args()
    for folder in ("bundle/configs", "t2"):
        (args.work / folder).mkdir(parents=True, exist_ok=True)
    (args.work / "bundle" / "configs" / "inference.json").write_text(json.dumps(BUNDLE))
    state = {name.removeprefix("_orig_mod."): tensor for name, tensor in load_checkpoint(args.weights).items()}
    torch.save(state, args.work / "bundle" / "model.pt")
    labels = sorted((args.data / "msd_prostate" / "labelsTr").iterdir())[: args.cases]
    for path in labels:
        nib.save(nib.load(path.parents[1] / "imagesTr" / path.name).slicer[..., 0], args.work / "t2" / path.name)
    folder = run(args.work / "bundle", args.work / "t2", args.work / "out", samples=2)
    scores = [dice(written(folder, path.name[:-7]) > 0, nib.load(path).get_fdata() > 0) for path in labels]
    print(f"{len(scores)} scans: mean Dice {np.mean(scores):.3f}, from {min(scores):.3f} to {max(scores):.3f}")


if __name__ == "__main__":
    main()
