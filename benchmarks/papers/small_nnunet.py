"""A narrow nnU-Net, planned, preprocessed and trained by nnunetv2 itself."""

import json
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest.mock import patch

import nibabel as nib
import numpy as np
import torch
from PIL import Image

from monai_unc.devices import choose_device

_DATASET = 901
_NAME = f"Dataset{_DATASET}_Small"


@dataclass(frozen=True)
class SmallPlan:
    """What replaces the planner's choices. Axes are in nnU-Net's order, the slice axis first."""

    spacing: tuple[float, ...]
    patch: tuple[int, ...]
    features: tuple[int, ...]
    strides: tuple[tuple[int, ...], ...]
    kernels: tuple[tuple[int, ...], ...]
    batch: int
    epochs: int
    steps_per_epoch: int = 50

    @property
    def configuration(self) -> str:
        return "2d" if len(self.patch) == 2 else "3d_fullres"

    def apply(self, configuration: dict[str, Any]) -> None:
        stages = len(self.features)
        configuration |= {"spacing": self.spacing, "patch_size": self.patch, "batch_size": self.batch}
        configuration["architecture"]["arch_kwargs"] |= {
            "n_stages": stages,
            "features_per_stage": self.features,
            "strides": self.strides,
            "kernel_sizes": self.kernels,
            "n_conv_per_stage": [2] * stages,
            "n_conv_per_stage_decoder": [2] * (stages - 1),
        }


def _write_raw(pairs: Sequence[tuple[Path, Path]], channels: Sequence[str], labels: Sequence[str], raw: Path) -> None:
    """One file a channel, and labels counted from 0, as nnU-Net wants them."""
    truths = raw / "labelsTr"
    for folder in (raw / "imagesTr", truths):
        folder.mkdir(parents=True, exist_ok=True)
    ending = "".join(pairs[0][0].suffixes)
    listed = {}  # without a list, nnU-Net starts twelve processes to find the files, at every step
    for image, label in pairs:
        name = image.name.removesuffix(ending)
        files = [f"imagesTr/{name}_{number:04}{ending}" for number in range(len(channels))]
        listed[name] = {"images": files, "label": f"labelsTr/{name}{ending}"}
        if ending == ".png":
            Image.open(image).convert("L").save(raw / files[0])
            Image.open(label).convert("L").point(lambda value: value > 0).save(truths / f"{name}.png")
            continue
        volumes = nib.four_to_three(nib.load(image))
        for file, volume in zip(files, volumes, strict=True):
            nib.save(volume, raw / file)
        nib.save(nib.Nifti1Image(np.uint8(nib.load(label).dataobj), volumes[0].affine), truths / f"{name}{ending}")
    description = {
        "channel_names": dict(enumerate(channels)),
        "labels": {name: number for number, name in enumerate(["background", *labels])},
        "numTraining": len(pairs),
        "file_ending": ending,
        "dataset": listed,
    }
    (raw / "dataset.json").write_text(json.dumps(description))


def train_nnunet(
    pairs: Sequence[tuple[Path, Path]], channels: Sequence[str], labels: Sequence[str], plan: SmallPlan, work: Path
) -> Path:
    """The trained-model folder. Resumes after the last finished epoch."""
    model = work / "results" / _NAME / f"nnUNetTrainer__nnUNetPlans__{plan.configuration}"
    if (model / "fold_all" / "checkpoint_final.pth").exists():
        return model
    folders = {f"nnUNet_{kind}": str(work.resolve() / kind) for kind in ("raw", "preprocessed", "results")}
    with patch.dict(os.environ, folders):
        resuming = (model / "fold_all" / "checkpoint_latest.pth").exists()
        if not resuming:
            _write_raw(pairs, channels, labels, work / "raw" / _NAME)
            _prepare(plan, work / "preprocessed" / _NAME)
        if choose_device().type == "cpu":
            os.environ.update(nnUNet_n_proc_DA="0")  # workers that augment would only take the network's cores
        _fit(plan, resuming)
    return model


def _prepare(plan: SmallPlan, preprocessed: Path) -> None:
    from nnunetv2.experiment_planning import plan_and_preprocess_api as planning

    planning.extract_fingerprint_dataset(_DATASET, num_processes=1, verbose=False)
    plans, identifier = planning.plan_experiment_dataset(_DATASET)
    plan.apply(plans["configurations"][plan.configuration])
    (preprocessed / f"{identifier}.json").write_text(json.dumps(plans))
    planning.preprocess_dataset(_DATASET, identifier, [plan.configuration], [1])


def _fit(plan: SmallPlan, resuming: bool) -> None:
    from nnunetv2.run.run_training import get_trainer_from_args, maybe_load_checkpoint

    torch.manual_seed(0)
    np.random.seed(0)
    trainer = get_trainer_from_args(
        _NAME, plan.configuration, "all", continue_training=resuming, device=choose_device()
    )
    trainer.num_epochs, trainer.num_iterations_per_epoch = plan.epochs, plan.steps_per_epoch
    trainer.num_val_iterations_per_epoch = trainer.save_every = 1
    maybe_load_checkpoint(trainer, resuming, validation_only=False)
    trainer.run_training()
