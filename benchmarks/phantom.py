"""A CT-like phantom, and a thin nnU-Net whose weights are set by hand to segment it."""

from pathlib import Path

import nibabel as nib
import numpy as np
import torch

from tests.models.nnunet_folders import configuration, v2_folder

SPACING = (0.75, 0.75, 1.0)

#: Each class's weight for the intensity, and its bias.
Head = tuple[torch.Tensor, torch.Tensor]
_LESION = torch.tensor([0.0, 14.0, 28.0]), torch.tensor([0.0, -17.0, -62.0])


def organs_scan(path: Path, shape: tuple[int, int, int], classes: int) -> Path:
    """99 soft-edged balls in noisy tissue, which take the foreground classes' intensities in turn."""
    if not path.exists():
        cells = [np.divmod(np.arange(size) * count / size, 1) for size, count in zip(shape, (5, 5, 4), strict=True)]
        number = np.ravel_multi_index(np.ix_(*(whole.astype(int) for whole, _ in cells)), (5, 5, 4))
        distance = np.sqrt(sum(each**2 for each in np.ix_(*(np.float32(part - 0.5) for _, part in cells))))
        rise = np.float32(_intensities(classes)[1:] - 45)[number % (classes - 1)] * (number < 99)
        voxels = 45 + rise * ((0.42 - distance) * min(shape) / 8).clip(0, 1)
        voxels += 0.1 * np.random.default_rng(0).standard_normal(shape, dtype=np.float32)
        path.parent.mkdir(parents=True, exist_ok=True)
        nib.save(nib.Nifti1Image(np.float32(voxels), np.diag([*SPACING, 1])), path)
    return path


def _intensities(classes: int) -> np.ndarray:
    return np.array([45, *np.linspace(60, 145, classes - 1)])


def organs_model(root: Path, classes: int, patch: int = 64, gap: float = 2.0) -> Path:
    """Gives each voxel the class of `organs_scan` whose intensity is nearest.

    Args:
        gap: in logits, between a class at its own intensity and the next. At 2 a voxel has about four possible classes.
    """
    centres = torch.tensor((_intensities(classes) - 90) / 25 + 2).float()
    sharpness = 2 * gap / (centres[2] - centres[1]) ** 2
    return phantom_model(root, patch, (2, 4, 4), 1, (sharpness * centres, -sharpness * centres**2 / 2))


def phantom_model(
    root: Path,
    patch: int,
    widths: tuple[int, int, int],
    first_kernel: int,
    head: Head = _LESION,
    mirror: tuple[int, ...] | None = None,
) -> Path:
    """One channel carries the intensity from input to output, and the random rest of the network adds to it."""
    stage = configuration([patch] * 3, [1.0, 0.7676, 0.7676]) | {"normalization_schemes": ["CTNormalization"]}
    stage["use_mask_for_norm"] = [False]
    stage["architecture"]["arch_kwargs"] |= {
        "features_per_stage": widths,
        "kernel_sizes": [[first_kernel] * 3] + [[3] * 3] * 2,
    }
    if existing := list(root.glob("*/plans.json")):
        return existing[0].parent
    labels = {f"class_{n}" if n else "background": n for n in range(len(head[0]))}
    folder = v2_folder(
        root, configurations={"3d_fullres": stage}, trainer="nnUNetTrainerBN", mirror=mirror, dataset={"labels": labels}
    )
    path = folder / "fold_0" / "checkpoint_final.pth"
    checkpoint = torch.load(path, weights_only=False)
    weights, middle = checkpoint["network_weights"], first_kernel // 2
    for unit, source, offset in (("encoder.stages.0.0.convs.0", 0, 2.0), ("decoder.stages.1.convs.0", widths[0], 0.0)):
        weights[f"{unit}.conv.weight"][0] *= 0.03 * (source > 0)
        weights[f"{unit}.conv.weight"][0, source, middle, middle, middle] = 1
        for name, value in {"conv.bias": offset, "norm.running_mean": 0, "norm.running_var": 1}.items():
            weights[f"{unit}.{name}"][0] = value
    weights["decoder.seg_layers.1.weight"].zero_()[:, 0] = head[0].view(-1, 1, 1, 1)
    weights["decoder.seg_layers.1.bias"].copy_(head[1])
    torch.save(checkpoint, path)
    return folder
