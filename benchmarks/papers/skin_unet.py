"""Training the FIU-OD paper's 2D U-Net with dropout, and saving it as an ordinary MONAI bundle."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from monai.bundle import ConfigParser
from PIL import Image
from torch import Tensor, nn

from monai_unc.devices import choose_device
from monai_unc.files import whole_file

BATCH = 16


@dataclass(frozen=True)
class UNetTraining:
    """
    Attributes:
        width: the channels of the first of five levels; each level doubles them.
        patience: training stops after this many epochs without a better validation loss.
        anneal: lower the learning rate along a cosine, which a short training needs.
    """

    side: int
    width: int
    learning_rate: float
    epochs: int
    patience: int
    anneal: bool
    dropout: float = 0.1


def _config(training: UNetTraining) -> dict[str, Any]:
    return {
        "bundle_root": ".",
        "network": {
            "_target_": "BasicUNet",
            "spatial_dims": 2,
            "in_channels": 3,
            "out_channels": 2,
            "features": [training.width * times for times in (1, 2, 4, 8, 16, 1)],
            "act": "relu",
            "norm": "batch",
            "dropout": training.dropout,
        },
        "preprocessing": {
            "_target_": "Compose",
            "transforms": [
                {"_target_": "LoadImaged", "keys": "image", "ensure_channel_first": True},
                {"_target_": "Resized", "keys": "image", "spatial_size": [training.side] * 2, "mode": "area"},
                {"_target_": "NormalizeIntensityd", "keys": "image", "subtrahend": 0, "divisor": 255},
            ],
        },
        "inferer": {"_target_": "SimpleInferer"},
        "postprocessing": {
            "_target_": "Compose",
            "transforms": [
                {"_target_": "Activationsd", "keys": "pred", "softmax": True},
                {"_target_": "AsDiscreted", "keys": "pred", "argmax": True},
                {"_target_": "Invertd", "keys": "pred", "transform": "@preprocessing", "orig_keys": "image"},
            ],
        },
        "handlers": [
            {
                "_target_": "CheckpointLoader",
                "load_path": "$@bundle_root + '/models/model.pt'",
                "load_dict": {"model": "@network"},
            }
        ],
    }


def _tensors(pairs: Sequence[tuple[Path, Path]], side: int) -> tuple[Tensor, Tensor]:
    """Images and labels as the bundle's preprocessing gives them: width first."""

    def load(path: Path, mode: str) -> Tensor:
        with Image.open(path) as picture:
            pixels = torch.tensor(np.atleast_3d(np.asarray(picture.convert(mode))).T / 255, dtype=torch.float32)
        return nn.functional.interpolate(pixels[None], (side, side), mode="area")[0]

    images = torch.stack([load(image, "RGB") for image, _ in pairs])
    return images, torch.cat([load(label, "L") > 0.5 for _, label in pairs]).long()


def _validation_loss(network: nn.Module, images: Tensor, labels: Tensor) -> float:
    network.eval()
    with torch.no_grad():
        logits = torch.cat([network(batch.to(choose_device())).cpu() for batch in images.split(BATCH)])
    return nn.functional.cross_entropy(logits, labels).item()


def _epoch(network: nn.Module, optimizer: torch.optim.Optimizer, images: Tensor, labels: Tensor) -> None:
    network.train()
    for batch in torch.randperm(len(images)).split(BATCH):
        mirrored = [axis for axis in (-1, -2) if torch.rand(()) < 0.5]
        shown = images[batch].flip(mirrored).to(choose_device(), memory_format=torch.channels_last)
        optimizer.zero_grad()
        nn.functional.cross_entropy(network(shown), labels[batch].flip(mirrored).to(choose_device())).backward()
        optimizer.step()


def train_unet(
    train: Sequence[tuple[Path, Path]], validation: Sequence[tuple[Path, Path]], training: UNetTraining, bundle: Path
) -> Path:
    """Cross-entropy, Adam and early stopping, as in the paper. Resumes after the last finished epoch."""
    config, checkpoint = bundle / "configs" / "inference.json", bundle / "models" / "training.pt"
    if config.exists():
        return bundle
    for path in (config, checkpoint):
        path.parent.mkdir(parents=True, exist_ok=True)
    torch.manual_seed(0)
    network = ConfigParser(_config(training)).get_parsed_content("network")
    network.to(choose_device(), memory_format=torch.channels_last)
    optimizer = torch.optim.Adam(network.parameters(), training.learning_rate)
    losses: list[float] = []
    if checkpoint.exists():
        state = torch.load(checkpoint, map_location=choose_device(), weights_only=True)
        network.load_state_dict(state["network"])
        optimizer.load_state_dict(state["optimizer"])
        losses = state["losses"]
    fitted, held_out = _tensors(train, training.side), _tensors(validation, training.side)
    for epoch in range(len(losses), training.epochs):
        if losses and epoch - np.argmin(losses) > training.patience:
            break
        torch.manual_seed(epoch)
        if training.anneal:
            optimizer.param_groups[0]["lr"] = (
                training.learning_rate * np.cos(np.pi / 2 * epoch / training.epochs).item()
            )
        _epoch(network, optimizer, *fitted)
        losses.append(_validation_loss(network, *held_out))
        print(f"Epoch {epoch + 1}: validation loss {losses[-1]:.4f}", flush=True)
        if losses[-1] == min(losses):
            with whole_file(bundle / "models" / "model.pt") as partial:
                torch.save(network.state_dict(), partial)
        with whole_file(checkpoint) as partial:
            torch.save(
                {"network": network.state_dict(), "optimizer": optimizer.state_dict(), "losses": losses}, partial
            )
    config.write_text(json.dumps(_config(training), indent=2))
    return bundle
