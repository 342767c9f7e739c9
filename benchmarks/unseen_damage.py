"""Kinds of damage to a scan, for testing a policy. Each takes a volume, its labels, a strength
from 0 to 1 and a generator, and gives the new volume and labels."""

import numpy as np
from scipy import ndimage, stats

Pair = tuple[np.ndarray, np.ndarray]


def spike(voxels: np.ndarray, labels: np.ndarray, strength: float, rng: np.random.Generator) -> Pair:
    phase = np.tensordot(rng.uniform(-0.25, 0.25, 3), np.indices(voxels.shape), 1)
    return voxels + 2.5 * strength * voxels.std() * np.cos(2 * np.pi * phase), labels


def motion(voxels: np.ndarray, labels: np.ndarray, strength: float, rng: np.random.Generator) -> Pair:
    """The patient lies elsewhere while each of five bands of k-space is read. The centre is read at rest."""
    spectrum, axis = np.fft.fftn(voxels), int(rng.integers(3))
    for band in np.array_split(np.arange(2, voxels.shape[axis] - 1), 5):
        moved = ndimage.fourier_shift(spectrum, rng.normal(0, 5 * strength, 3))
        np.moveaxis(spectrum, axis, 0)[band] = np.moveaxis(moved, axis, 0)[band]
    return np.abs(np.fft.ifftn(spectrum)), labels


def ringing(voxels: np.ndarray, labels: np.ndarray, strength: float, rng: np.random.Generator) -> Pair:
    frequencies = np.meshgrid(*map(np.fft.fftfreq, voxels.shape), indexing="ij")
    kept = np.linalg.norm(frequencies, axis=0) < 0.35 * 0.2**strength
    return np.abs(np.fft.ifftn(np.fft.fftn(voxels) * kept)), labels


def salt_and_pepper(voxels: np.ndarray, labels: np.ndarray, strength: float, rng: np.random.Generator) -> Pair:
    extremes = rng.choice(np.percentile(voxels, [0, 99.9]), voxels.shape)
    return np.where(rng.random(voxels.shape) < 0.3 * strength**2, extremes, voxels), labels


def few_levels(voxels: np.ndarray, labels: np.ndarray, strength: float, rng: np.random.Generator) -> Pair:
    step = 3 * strength * voxels.std()
    return np.round(voxels / step + rng.random()) * step, labels


def misaligned_slices(voxels: np.ndarray, labels: np.ndarray, strength: float, rng: np.random.Generator) -> Pair:
    axis = int(rng.integers(3))
    slices = [
        ndimage.shift(each, rng.normal(0, 4 * strength, 2), mode="nearest") for each in np.moveaxis(voxels, axis, 0)
    ]
    return np.stack(slices, axis), labels


def lost_slab(voxels: np.ndarray, labels: np.ndarray, strength: float, rng: np.random.Generator) -> Pair:
    axis, result = int(rng.integers(3)), voxels.copy()
    start = int(rng.choice(np.nonzero(labels)[axis]))
    np.moveaxis(result, axis, 0)[start : start + 1 + int(7 * strength)] = 0
    return result, labels


def shear(voxels: np.ndarray, labels: np.ndarray, strength: float, rng: np.random.Generator) -> Pair:
    matrix, centre = np.eye(3), np.divide(voxels.shape, 2)
    matrix[tuple(rng.permutation(3)[:2])] = rng.choice([-1, 1]) * strength
    offset = centre - matrix @ centre
    image = ndimage.affine_transform(voxels, matrix, offset, mode="nearest")
    return image, ndimage.affine_transform(labels, matrix, offset, order=0)


def enhancement(voxels: np.ndarray, labels: np.ndarray, strength: float, rng: np.random.Generator) -> Pair:
    """A viewer's sharpening or histogram equalisation, saved by mistake."""
    if rng.random() < 0.5:
        return voxels + 4 * strength * (voxels - ndimage.gaussian_filter(voxels, 1.5)), labels
    equalised = stats.rankdata(voxels).reshape(voxels.shape) / voxels.size * voxels.std() * 3.5
    return voxels + strength * (equalised - voxels), labels


def swapped_axes(voxels: np.ndarray, labels: np.ndarray, strength: float, rng: np.random.Generator) -> Pair:
    first, second = rng.permutation(3)[:2]
    return voxels.swapaxes(first, second), labels.swapaxes(first, second)


KINDS = [spike, motion, ringing, salt_and_pepper, few_levels, misaligned_slices, lost_slab, shear, enhancement]
KINDS += [swapped_axes]
