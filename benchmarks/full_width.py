"""nnU-Nets of the sizes that the Decathlon's plans have, and scans of real sizes for them. They are only for timing.

Random weights would leave every class possible everywhere, so each network is briefly trained on its one scan.
"""

import shutil
import time
from pathlib import Path
from typing import NamedTuple

import nibabel as nib
import numpy as np
import torch
from torch.nn.functional import cross_entropy, interpolate, pad

from monai_unc import find_cases, load_nnunet
from monai_unc.devices import choose_device
from monai_unc.io.read import read_scan
from tests.models.nnunet_folders import configuration, v2_folder

_CT_STAGES = {"kernel_sizes": [[3] * 3] * 6, "strides": [[1] * 3] + [[2] * 3] * 5}
_PROSTATE_STAGES = {
    "kernel_sizes": [[1, 3, 3]] * 2 + [[3] * 3] * 5,
    "strides": [[1, 1, 1], [1, 2, 2], [1, 2, 2], [2, 2, 2], [2, 2, 2], [1, 2, 2], [1, 2, 2]],
}


class Task(NamedTuple):
    """``scans`` is a folder, and ``labels`` belong to its first scan. The last two are as in nnU-Net's plans."""

    scans: Path
    labels: np.ndarray
    stage: dict
    intensities: dict
    mirror: tuple[int, ...] | None = (0, 1, 2)


def full_width_stage(patch: list[int], spacing: list[float], schemes: list[str], stages: dict) -> dict:
    stage, depth = configuration(patch, spacing, channels=len(schemes)), len(stages["strides"])
    stage |= {"normalization_schemes": schemes, "use_mask_for_norm": [False] * len(schemes)}
    stage["architecture"]["arch_kwargs"] |= stages | {
        "n_stages": depth,
        "features_per_stage": [min(32 * 2**level, 320) for level in range(depth)],
        "n_conv_per_stage": [2] * depth,
        "n_conv_per_stage_decoder": [2] * (depth - 1),
    }
    return stage


def _voxels(path: Path) -> np.ndarray:
    return nib.load(path).get_fdata(dtype=np.float32)


def _enlarged_ct(data: Path, folder: Path, crop: tuple, shape: tuple, spacing: tuple) -> np.ndarray:
    """Write the example CT at a finer size, with the noise of a real one, and return its labels at their own size."""
    image, labels = (_voxels(data / "totalseg_examples" / part / "ct.nii.gz")[crop] for part in ("images", "labels"))
    finer = interpolate(torch.tensor(image)[None, None], shape, mode="trilinear")[0, 0].numpy()
    finer += np.random.default_rng(0).normal(0, 10, shape)
    folder.mkdir(parents=True, exist_ok=True)
    nib.save(nib.Nifti1Image(finer.round().astype(np.int16), np.diag([*spacing, 1])), folder / "ct_0000.nii.gz")
    return labels


def liver(data: Path, work: Path) -> Task:
    """The gallbladder stands in for a tumour."""
    labels = _enlarged_ct(data, work / "liver_scans", np.s_[..., -64:], (512, 512, 120), (0.75, 0.75, 1.6))
    stage = full_width_stage([128] * 3, [1.0, 0.7676, 0.7676], ["CTNormalization"], _CT_STAGES)
    intensities = {"mean": 99.4, "std": 39.4, "percentile_00_5": -17, "percentile_99_5": 201}
    return Task(work / "liver_scans", np.select([labels == 5, labels == 4], [1, 2]), stage, intensities)


def body(data: Path, work: Path) -> Task:
    labels = _enlarged_ct(data, work / "body_scans", np.s_[...], (244, 202, 224), (1.5,) * 3)
    stage = full_width_stage([128] * 3, [1.5] * 3, ["CTNormalization"], _CT_STAGES)
    intensities = {"mean": -100, "std": 450, "percentile_00_5": -1000, "percentile_99_5": 1500}
    numbered = np.unique(labels, return_inverse=True)[1].reshape(labels.shape)
    return Task(work / "body_scans", numbered, stage, intensities, mirror=None)


def prostates(data: Path, work: Path) -> Task:
    """Eight copies of one uncropped scan."""
    folder, source = work / "prostate_scans", data / "msd_prostate_full_view"
    folder.mkdir(parents=True, exist_ok=True)
    for channel, image in enumerate(nib.four_to_three(nib.load(source / "imagesTr" / "prostate_00.nii.gz"))):
        for copy in range(8):
            nib.save(image, folder / f"prostate{copy}_{channel:04}.nii.gz")
    stage = full_width_stage([20, 320, 256], [3.6, 0.625, 0.625], ["ZScoreNormalization"] * 2, _PROSTATE_STAGES)
    return Task(folder, _voxels(source / "labelsTr" / "prostate_00.nii.gz"), stage, {})


def trained_model(task: Task, root: Path, seconds: float) -> Path:
    """Build five equal folds. Their logits are tripled, which makes them as sure as long training would."""
    if existing := list(root.glob("*/fold_4/checkpoint_final.pth")):
        return existing[0].parents[1]
    shutil.rmtree(root, ignore_errors=True)
    channels = len(task.stage["normalization_schemes"])
    folder = v2_folder(
        root,
        configurations={"3d_fullres": task.stage},
        channels=channels,
        mirror=task.mirror,
        plans={"foreground_intensity_properties_per_channel": {str(n): task.intensities for n in range(channels)}},
        dataset={"labels": {f"class_{n}" if n else "background": n for n in range(int(task.labels.max()) + 1)}},
    )
    _copy_folds(folder, folder, _trained_weights(task, folder, seconds), 3.0)
    return folder


def unsure_copy(folder: Path, root: Path) -> Path:
    """The same model without the tripling, so that far more voxels are in doubt."""
    copy = root / folder.name
    if not copy.exists():
        shutil.copytree(folder, copy, ignore=shutil.ignore_patterns("fold_*"))
        _copy_folds(folder, copy, {}, 1 / 3)
    return copy


def _copy_folds(source: Path, target: Path, weights: dict, sharpening: float) -> None:
    checkpoint = torch.load(source / "fold_0" / "checkpoint_final.pth", weights_only=False)
    checkpoint["network_weights"] = {
        name: tensor.cpu() * sharpening if ".seg_layers." in name else tensor.cpu()
        for name, tensor in (weights or checkpoint["network_weights"]).items()
    }
    for fold in range(5):
        (target / f"fold_{fold}").mkdir(exist_ok=True)
        torch.save(checkpoint, target / f"fold_{fold}" / "checkpoint_final.pth")


def _trained_weights(task: Task, folder: Path, seconds: float) -> dict:
    """Half of the windows lie around a labelled voxel, and all are mirrored as the model allows."""
    device, rng, patch = choose_device(), np.random.default_rng(0), np.array(task.stage["patch_size"])
    model, case = load_nnunet(folder, device=device, trust_intensities=True), find_cases(task.scans)[0]
    image = model.prepare(read_scan(case.files, model.needs), case).image[None]
    labels = interpolate(torch.tensor(task.labels.T.copy())[None, None].to(image), image.shape[2:])
    margins = [side for lacking in (patch - image.shape[2:]).clip(0)[::-1] for side in (0, int(lacking))]
    image, labels = pad(image, margins), pad(labels, margins)
    inside, last = labels[0, 0].nonzero()[::97].cpu().numpy(), np.array(image.shape[2:]) - patch
    (network,) = model.predictor.networks
    optimiser, end = torch.optim.AdamW(network.parameters(), 1e-3), time.monotonic() + seconds
    while time.monotonic() < end:
        corner = (rng.choice(inside) - patch // 2).clip(0, last) if rng.random() < 0.5 else rng.integers(last + 1)
        window = np.s_[..., *map(slice, corner, corner + patch)]
        mirrored = [axis + 2 for axis in task.mirror or () if rng.random() < 0.5]
        with torch.autocast(device.type, torch.bfloat16):
            loss = cross_entropy(network(image[window].flip(mirrored)), labels[window].flip(mirrored)[:, 0].long())
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
    return network.state_dict()
