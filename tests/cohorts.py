"""Small labelled cohorts for the thresholding model."""

import numpy as np

from tests.models.hosts import QUICK
from tests.support import save, smooth_noise

RECIPE = [*QUICK[2:], "--samples", 4, "--tta", "none"]


def write_cohort(folder, seeds, change=lambda voxels: voxels, affine=None):
    """Balls in smooth noise under ``images``, and under ``labels`` the balls themselves."""
    for seed in seeds:
        rng = np.random.default_rng(seed)
        distance = np.linalg.norm(np.indices((20, 20, 16)).T - (10, 10, 8), axis=-1).T
        ball = distance < rng.uniform(4, 6)
        voxels = ball + 0.15 * smooth_noise(ball.shape, seed) + rng.normal(0, 0.05, ball.shape)
        save(folder / "images" / f"case{seed:03}.nii.gz", change(voxels).astype(np.float32), affine)
        save(
            folder / "labels" / f"case{seed:03}.nii.gz",
            (ball & (rng.random(ball.shape) > 0.05)).astype(np.uint8),
            affine,
        )
    return folder / "images"


def noisy(voxels):
    return voxels + np.random.default_rng(0).normal(0, 0.25, voxels.shape)
