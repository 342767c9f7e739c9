"""Someone else's trained network for the whole prostate, put in a plain bundle, and scans for it.

The weights are ``taps/resources/model_v1.pth`` from the wheel of lavlab-taps 0.1.0 (MIT licence).
"""

import json
from pathlib import Path

import nibabel as nib
import numpy as np
import torch

from monai_unc.models.weights import load_checkpoint

_SIDE = 100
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


def bundle(data: Path, root: Path) -> Path:
    if not (root / "model.pt").exists():
        (root / "configs").mkdir(parents=True, exist_ok=True)
        (root / "configs" / "inference.json").write_text(json.dumps(BUNDLE))
        weights = load_checkpoint(data / "taps" / "model_v1.pth")
        torch.save({name.removeprefix("_orig_mod."): tensor for name, tensor in weights.items()}, root / "model.pt")
    return root


def glands(data: Path, folder: Path) -> Path:
    """Write the T2 scans of both collections into ``images``, and the whole gland into ``labels``.

    Each is cropped to its central 100 mm in the plane, as the Decathlon's copies are, so that few windows cover it.
    """
    sets = data / "prostate_t2" / "labels", data / "msd_prostate" / "labelsTr"
    for path in (path for labels in sets for path in sorted(labels.iterdir())):
        if not (folder / "labels" / path.name).exists():
            zones = nib.load(path)
            scan = nib.load(path.parents[1] / path.parent.name.replace("labels", "images") / path.name)
            gland = nib.Nifti1Image((zones.get_fdata() > 0).astype(np.uint8), zones.affine)
            rims = np.round(np.subtract(zones.shape[:2], _SIDE / np.array(zones.header.get_zooms()[:2])) / 2).clip(0)
            box = tuple(slice(int(rim), size - int(rim)) for rim, size in zip(rims, zones.shape[:2], strict=True))
            for part, image in {"images": scan.slicer[..., 0] if scan.ndim == 4 else scan, "labels": gland}.items():
                (folder / part).mkdir(parents=True, exist_ok=True)
                nib.save(image.slicer[box], folder / part / path.name)
    return folder
