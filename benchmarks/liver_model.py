"""Train a narrow 3D nnU-Net for the liver and its tumours, in folds by patient. An interrupted training resumes.

python -m benchmarks.liver_model DATA WORK [--steps N]

The network, its folder and its inference are nnU-Net's. The training is shortened to suit a CPU: a coarse grid, AdamW,
bfloat16, and only mirrors, zooms and changes of brightness as augmentation.
"""

import argparse
import time
from pathlib import Path
from typing import NamedTuple

import nibabel as nib
import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from benchmarks.full_width import full_width_stage
from monai_unc import load_nnunet
from monai_unc.devices import choose_device
from tests.models.nnunet_folders import v2_folder

FOLDS = 3
#: In nnU-Net's order of axes, across the slices first.
_SPACING, _PATCH = [3.0, 2.5, 2.5], [48, 64, 64]
_STAGES = {"kernel_sizes": [[3] * 3] * 5, "strides": [[1] * 3] + [[2] * 3] * 4}
_WIDTHS = [16, 32, 48, 64, 96]
#: The scans hold a window of -40 to 160 HU.
_INTENSITIES = {"mean": 80.0, "std": 50.0, "percentile_00_5": -40.0, "percentile_99_5": 160.0}
#: Scans that look like one patient's go by the first one's number.
_SAME_PATIENT = {8: 7, 9: 7, 10: 7, 12: 11, 15: 14}
#: Of the body and of the last layer. That one learns faster, or so few steps would leave even the air in doubt.
_LEARNING_RATES = 4e-3, 3e-2
_STEPS_PER_SAVE = 100


def patient_of(case: str) -> str:
    number = int(case.removeprefix("lits_")[:3])
    return f"lits_{_SAME_PATIENT.get(number, number):03}"


def held_out(data: Path, fold: int) -> list[Path]:
    """The scans that this fold's network never saw."""
    scans = sorted((data / "liver_ct" / "images").iterdir())
    patients = sorted({patient_of(scan.name) for scan in scans})[fold::FOLDS]
    return [scan for scan in scans if patient_of(scan.name) in patients]


class _Example(NamedTuple):
    """A scan and its labels as two channels on the network's grid, and the voxels of each class that it has."""

    voxels: Tensor
    places: list[np.ndarray]


def _example(scan: Path) -> _Example:
    image, truth = nib.load(scan), nib.load(scan.parents[1] / "labels" / scan.name)
    shape = np.round(np.multiply(image.shape, image.header.get_zooms())[::-1] / _SPACING).astype(int).tolist()
    values, labels = (torch.tensor(each.get_fdata(dtype=np.float32).T)[None, None] for each in (image, truth))
    values = (functional.interpolate(values, shape, mode="trilinear") - _INTENSITIES["mean"]) / _INTENSITIES["std"]
    labels = functional.interpolate(labels, shape, mode="nearest-exact")
    places = [np.argwhere(labels[0, 0].numpy() == label) for label in (1, 2)]
    return _Example(torch.cat([values, labels], dim=1), [each for each in places if len(each)])


def _window(example: _Example, rng: np.random.Generator, *, on_a_label: bool) -> tuple[Tensor, Tensor]:
    """Cut a zoomed and mirrored window, anywhere or near a voxel of a random class."""
    shape, sides = np.array(example.voxels.shape[2:]), np.round(np.multiply(_PATCH, rng.uniform(0.8, 1.25))).astype(int)
    centre = rng.integers(shape)
    if on_a_label:
        centre = rng.choice(example.places[rng.integers(len(example.places))]) + rng.integers(-sides // 3, sides // 3)
    corner = (centre - sides // 2).clip(0, np.maximum(shape - sides, 0))
    cut = example.voxels[..., *map(slice, corner, corner + sides)]
    cut = functional.pad(cut, [side for gap in (sides - cut.shape[2:])[::-1] for side in (gap // 2, gap - gap // 2)])
    cut = cut.flip([axis for axis in (2, 3, 4) if rng.random() < 0.5])
    values = functional.interpolate(cut[:, :1], _PATCH, mode="trilinear") * rng.uniform(0.8, 1.2) + rng.normal(0, 0.15)
    noise = torch.tensor(rng.normal(0, rng.uniform(0, 0.2), _PATCH), dtype=torch.float)
    return values + noise, functional.interpolate(cut[:, 1:], _PATCH, mode="nearest-exact")[:, 0].long()


def _loss(logits: Tensor, labels: Tensor) -> Tensor:
    """nnU-Net's sum of the cross-entropy and the soft Dice loss over the batch."""
    found, truth = logits.softmax(1).movedim(1, -1).flatten(0, -2), functional.one_hot(labels.flatten(), 3)
    dice = (2 * (found * truth).sum(0) + 1) / (found.sum(0) + truth.sum(0) + 1)
    return functional.cross_entropy(logits, labels) + 1 - dice[1:].mean()


def _train(network: nn.Module, examples: list[_Example], steps: int, progress: Path) -> None:
    device = next(network.parameters()).device
    network.to(memory_format=torch.channels_last_3d).train()
    head = network.decoder.seg_layers[-1]
    body = [weight for weight in network.parameters() if weight is not head.weight and weight is not head.bias]
    optimiser, done = torch.optim.AdamW([{"params": body}, {"params": head.parameters()}], fused=True), 0
    head.bias.data.copy_(torch.tensor([3.0, 0.5, -1.5]))  # about the classes' log odds
    if progress.exists():
        done, weights, state = torch.load(progress)
        network.load_state_dict(weights)
        optimiser.load_state_dict(state)
    for step in range(done, steps):
        rng = np.random.default_rng(step)
        for group, rate in zip(optimiser.param_groups, _LEARNING_RATES, strict=True):
            group["lr"] = rate * min((step + 1) / 20, 1 - step / steps)
        windows = [
            _window(examples[rng.integers(len(examples))], rng, on_a_label=near) for near in (True, step % 3 == 0)
        ]
        images, labels = (torch.cat(part).to(device) for part in zip(*windows, strict=True))
        with torch.autocast(device.type, torch.bfloat16):
            logits = network(images)
        loss = _loss(logits.float(), labels)
        optimiser.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(network.parameters(), 2)
        optimiser.step()
        if (step + 1) % _STEPS_PER_SAVE == 0:
            torch.save((step + 1, network.state_dict(), optimiser.state_dict()), progress.with_suffix(".partial"))
            progress.with_suffix(".partial").replace(progress)
            print(f"{time.strftime('%X')} {progress.parent.name}, step {step + 1}: loss {loss.item():.3f}", flush=True)


def trained_liver(data: Path, work: Path, steps: int = 1000) -> Path:
    """Train the folds that are not finished, and return the trained-model folder."""
    root = work / "liver_model"
    if not root.exists():
        stage = full_width_stage(_PATCH, _SPACING, ["CTNormalization"], _STAGES)
        stage["architecture"]["arch_kwargs"]["features_per_stage"] = _WIDTHS
        v2_folder(
            root,
            configurations={"3d_fullres": stage},
            folds=range(FOLDS),
            mirror=(0, 1, 2),
            plans={"foreground_intensity_properties_per_channel": {"0": _INTENSITIES}},
            dataset={"channel_names": {"0": "CT"}, "labels": {"background": 0, "liver": 1, "tumour": 2}},
        )
    (folder,) = root.iterdir()
    for fold in range(FOLDS):
        file = folder / f"fold_{fold}" / "checkpoint_final.pth"
        checkpoint = torch.load(file, weights_only=False)
        if "current_epoch" not in checkpoint:
            others = [scan for other in range(FOLDS) if other != fold for scan in held_out(data, other)]
            (network,) = load_nnunet(folder, folds=fold, device=choose_device()).predictor.networks
            _train(network.requires_grad_(), list(map(_example, others)), steps, file.with_name("progress.pt"))
            weights = {name: tensor.cpu().contiguous() for name, tensor in network.state_dict().items()}
            torch.save(checkpoint | {"network_weights": weights, "current_epoch": 1}, file.with_suffix(".partial"))
            file.with_suffix(".partial").replace(file)
    return folder


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--steps", type=int, default=1000)
    print(trained_liver(**vars(parser.parse_args())))
