"""Catching a bundle's own code that flips or swaps axes behind the affine's back."""

import itertools

import numpy as np

from monai_unc.errors import UncertaintyError


def check_unmoved(name: str, before: np.ndarray, after: np.ndarray, dims: int) -> None:
    """Refuse a result that resembles a flipped or transposed input more than the input as it was."""
    shape = after.shape[-dims:]
    old, channels = before.reshape(-1, *shape)[0], after.reshape(-1, *shape)
    if any(np.array_equal(old, each) for each in channels):
        return
    new = channels[0]
    voxels = tuple(np.random.default_rng(0).integers(shape, size=(4096, dims)).T)
    likeness = []
    for order in itertools.permutations(range(dims)):
        for steps in itertools.product((1, -1), repeat=dims):
            moved = old.transpose(order)[tuple(slice(None, None, each) for each in steps)]
            if moved.shape == new.shape:
                with np.errstate(invalid="ignore", divide="ignore"):
                    likeness.append(abs(np.corrcoef(moved[voxels], new[voxels])[0, 1]))
    if max(likeness) > likeness[0] + 0.01:
        raise UncertaintyError(
            f"The bundle's {name} flips or swaps axes without recording it, so maps could not be "
            "laid over the scan; use Flipd, Orientationd or Transposed there."
        )
