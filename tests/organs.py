"""A model of a liver that it finds well and a pancreas that it mostly gets wrong, with labelled scans."""

import json

import numpy as np
import torch

from tests.models.hosts import random_host
from tests.support import save, smooth_noise

SHAPE = (32, 20, 12)
CLASSES = {"background": 0, "liver": 1, "Pancreas head": 2}
OPTIONS = ["--samples", 4, "--sites", "conv", "--tta", "none", "--classes", json.dumps(CLASSES)]


class Signs(torch.nn.Module):
    """The liver is where the image exceeds 0.5, and the pancreas where it is under -0.5."""

    def __init__(self):
        super().__init__()
        self.conv = torch.nn.Conv3d(1, 3, 1)
        self.conv.weight.data.view(-1).copy_(torch.tensor([0.0, 12, -12]))
        self.conv.bias.data.copy_(torch.tensor([0.0, -6, -6]))

    def forward(self, image):
        return self.conv(image)


def model(root):
    return random_host(root, {"_target_": "tests.organs.Signs"})


def write_scan(folder, seed, *, liver=1.2, pancreas=0.47):
    """Each organ has this contrast, and at 0.5 the model finds half of it."""
    rng, places = np.random.default_rng(seed), np.indices(SHAPE).T
    first, second = (rng.uniform(4, 5) > np.linalg.norm(places - (x, 10, 6), axis=-1).T for x in (8, 24))
    voxels = liver * first - pancreas * second + 0.02 * smooth_noise(SHAPE, seed) + rng.normal(0, 0.05, SHAPE)
    save(folder / "images" / f"case{seed:03}.nii.gz", voxels.astype(np.float32))
    save(folder / "labels" / f"case{seed:03}.nii.gz", np.uint8(first * (rng.random(SHAPE) > 0.05) + 2 * second))
