"""Ways to damage a scan for a rehearsal.

Lengths follow the structure's size and intensities the image's, so that each way runs from harmless to ruinous for any
task. A rehearsal's journal knows each way by the name of its function, so those names must stay.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import nibabel as nib
import numpy as np
from scipy import ndimage
from scipy.spatial.transform import Rotation

from monai_unc.io.scan import Geometry


@dataclass(frozen=True, eq=False)
class Subject:
    """A scan ``(C, i, j, k)`` with its true mask, as ``(1, i, j, k)`` labels or as a channel for each class.

    ``ignored`` ``(i, j, k)`` marks the voxels that nobody annotated, and moves with the truth.
    """

    image: np.ndarray
    truth: np.ndarray
    geometry: Geometry
    ignored: np.ndarray | None = None

    @cached_property
    def axes(self) -> np.ndarray:
        """A vector with 1 for each axis that has more than one voxel, and 0 for the others."""
        return (np.array(self.geometry.shape) > 1).astype(float)

    @cached_property
    def voxels(self) -> np.ndarray:
        """The indices ``(n, 3)`` of up to 5000 voxels of the structure, or of the image's corners if there is none."""
        inside = np.argwhere(self.truth.any(axis=0))
        if not len(inside):
            return np.array([[0, 0, 0], self.geometry.shape]) * self.axes
        return inside[:: len(inside) // 5000 + 1]

    @cached_property
    def radius(self) -> np.ndarray:
        """The structure's radius, in voxels along each axis."""
        spacing = np.array(self.geometry.spacing)
        return max(np.linalg.norm(self.voxels.std(axis=0) * spacing), 4 * spacing.min()) / spacing * self.axes

    @cached_property
    def limits(self) -> np.ndarray:
        """Each channel's low and high intensity, ``(2, C, 1, 1, 1)``."""
        flat = self.image.reshape(len(self.image), -1)
        return np.percentile(flat[:, :: flat.shape[1] // 10**5 + 1], [0.5, 99.5], axis=1)[..., None, None, None]

    def with_image(self, image: np.ndarray) -> "Subject":
        """Return the subject with another image. A picture's values stay whole numbers within its range."""
        if self.geometry.is_picture:
            image = image.clip(0, max(self.image.max(), 255)).round()
        return replace(self, image=image.astype(np.float32))

    def resampled(self, resample: Callable[[np.ndarray, int], np.ndarray]) -> "Subject":
        """Resample the image and its truth alike. ``resample`` takes one channel and the order of interpolation."""
        image = np.stack([resample(channel, 1) for channel in self.image])
        truth = np.stack([resample(channel, 0) for channel in self.truth])
        ignored = None if self.ignored is None else resample(self.ignored.astype(np.uint8), 0) > 0
        return replace(self.with_image(image), truth=truth, ignored=ignored)

    def transformed(self, matrix: np.ndarray, shift: np.ndarray | float = 0.0) -> "Subject":
        """Move the subject about the structure's centre by a matrix in mm, and by a shift in voxels."""
        spacing, centre = np.array(self.geometry.spacing), self.voxels.mean(axis=0)
        linear = matrix * spacing / spacing[:, None]
        offset = centre - linear @ centre + shift
        return self.resampled(
            lambda channel, order: ndimage.affine_transform(channel, linear, offset, order=order, mode="nearest")
        )

    def on_grid(self, step: np.ndarray, start: np.ndarray, shape: np.ndarray) -> "Subject":
        """Resample onto a grid whose voxels are ``step`` of the old ones wide, and whose corner lies at ``start``."""
        size = tuple(np.maximum(shape, 1).astype(int).tolist())
        first = start + (step - 1) / 2
        old = self.geometry
        moved = self.resampled(
            lambda channel, order: ndimage.affine_transform(
                channel, np.diag(step), first, size, order=order, mode="nearest" if order else "grid-constant"
            )
        )
        if not old.has_spacing:
            return replace(moved, geometry=replace(old, shape=size))
        affine = old.affine @ nib.affines.from_matvec(np.diag(step), first)
        return replace(moved, geometry=replace(old, shape=size, affine=affine, spacing=tuple(step * old.spacing)))


#: Takes the subject, a strength from 0 to 1, and a source of random numbers.
Damage = Callable[[Subject, float, np.random.Generator], Subject]


def _random_direction(subject: Subject, rng: np.random.Generator) -> np.ndarray:
    direction = rng.standard_normal(3) * subject.axes
    return direction / np.linalg.norm(direction)


def _random_axis(subject: Subject, rng: np.random.Generator) -> int:
    return int(rng.choice(np.flatnonzero(subject.axes)))


def _smooth_field(subject: Subject, rng: np.random.Generator) -> np.ndarray:
    """Draw a random field that varies by about 1 over the structure's diameter."""
    indices = np.ogrid[tuple(map(slice, subject.geometry.shape))]
    field = np.zeros(subject.geometry.shape, np.float32)
    for _ in range(3):
        wave = 1.5 * _random_direction(subject, rng) / np.maximum(subject.radius, 1)
        field += np.cos(
            sum(np.float32(k * index) for k, index in zip(wave, indices, strict=True)) + rng.uniform(0, 6.3)
        )
    return field / 1.5


def _patch(subject: Subject, size: float, rng: np.random.Generator) -> np.ndarray:
    """Draw weights that are 1 inside a ball around some voxel of the structure, and fall to 0 at its rim."""
    centre = rng.choice(subject.voxels)
    indices = np.ogrid[tuple(map(slice, subject.geometry.shape))]
    reach = np.maximum(size * subject.radius, 0.5)
    distance = np.sqrt(sum(np.float32((i - c) / r) ** 2 for i, c, r in zip(indices, centre, reach, strict=True)))
    return np.clip(4 * (1.1 - distance), 0, 1)


def noise(subject: Subject, strength: float, rng: np.random.Generator) -> Subject:
    low, high = subject.limits
    return subject.with_image(
        subject.image + 0.4 * strength * (high - low) * rng.standard_normal(subject.image.shape, np.float32)
    )


def blur(subject: Subject, strength: float, rng: np.random.Generator) -> Subject:
    return subject.with_image(ndimage.gaussian_filter(subject.image, [0, *(0.25 * strength * subject.radius)]))


def thick_slices(subject: Subject, strength: float, rng: np.random.Generator) -> Subject:
    """Average neighbouring slices along one axis, and repeat each mean so that the grid stays."""
    axis = _random_axis(subject, rng)
    thickness = 2 + int(0.7 * strength * subject.radius[axis])
    size = subject.geometry.shape[axis]
    middles = np.minimum(np.arange(size) // thickness * thickness + thickness // 2, size - 1)
    return subject.with_image(ndimage.uniform_filter1d(subject.image, thickness, axis + 1).take(middles, axis + 1))


def contrast(subject: Subject, strength: float, rng: np.random.Generator) -> Subject:
    """Apply a gamma curve that brightens or darkens the image."""
    low, high = subject.limits
    levels = ((subject.image - low) / np.maximum(high - low, 1e-9)).clip(0, 1.2)
    return subject.with_image(low + (high - low) * levels ** np.exp(rng.choice([-2, 1.8]) * strength))


def other_sequence(subject: Subject, strength: float, rng: np.random.Generator) -> Subject:
    """Let the brightest or the darkest tissues trade places with the middle ones, as in another MR sequence."""
    low, high = subject.limits
    reach = 0.6 * strength * (high - low)
    if rng.random() < 0.5:
        return subject.with_image(high - reach - np.abs(subject.image - high + reach))
    return subject.with_image(low + reach + np.abs(subject.image - low - reach))


def shading(subject: Subject, strength: float, rng: np.random.Generator) -> Subject:
    """Multiply the intensities by a smooth bias field."""
    low = subject.limits[0]
    return subject.with_image(low + (subject.image - low) * np.exp(0.8 * strength * _smooth_field(subject, rng)))


def ghosts(subject: Subject, strength: float, rng: np.random.Generator) -> Subject:
    """Blend in a copy of the image that is shifted along one axis, as motion does in MRI."""
    axis = _random_axis(subject, rng)
    ghost = np.roll(subject.image, subject.geometry.shape[axis] // int(rng.integers(2, 5)), axis + 1)
    return subject.with_image(subject.image + 0.65 * strength * (ghost - subject.image))


def blotch(subject: Subject, strength: float, rng: np.random.Generator) -> Subject:
    """Paint a part of the structure over with one random intensity."""
    low, high = subject.limits
    level = low + rng.random() * (high - low)
    return subject.with_image(subject.image + _patch(subject, strength, rng) * (level - subject.image))


def other_tissue(subject: Subject, strength: float, rng: np.random.Generator) -> Subject:
    """Cover a part of the structure with what lies beside it, so that the model misses it without a trace."""
    beside = np.roll(subject.image, (1.2 * subject.radius * _random_direction(subject, rng)).astype(int), (1, 2, 3))
    return subject.with_image(subject.image + _patch(subject, strength, rng) * (beside - subject.image))


def rotation(subject: Subject, strength: float, rng: np.random.Generator) -> Subject:
    axis = _random_direction(subject, rng) if subject.axes.all() else (1 - subject.axes) * rng.choice([-1, 1])
    return subject.transformed(Rotation.from_rotvec(axis * strength * 60, degrees=True).as_matrix())


def stretch(subject: Subject, strength: float, rng: np.random.Generator) -> Subject:
    return subject.transformed(
        np.diag(np.exp(0.55 * strength * rng.choice([-1, 1]) * rng.uniform(0.3, 1, 3) * subject.axes))
    )


def shift(subject: Subject, strength: float, rng: np.random.Generator) -> Subject:
    return subject.transformed(np.eye(3), 1.4 * strength * subject.radius * _random_direction(subject, rng))


def warp(subject: Subject, strength: float, rng: np.random.Generator) -> Subject:
    """Deform the scan by a smooth random field."""
    places = np.indices(subject.geometry.shape, np.float32)
    for axis in np.flatnonzero(subject.axes):
        places[axis] += 0.4 * strength * subject.radius[axis] * _smooth_field(subject, rng)
    return subject.resampled(
        lambda channel, order: ndimage.map_coordinates(channel, places, order=order, mode="nearest")
    )


def voxel_size(subject: Subject, strength: float, rng: np.random.Generator) -> Subject:
    """Resample to voxels that are finer, coarser, or much coarser along one axis."""
    axis = np.eye(3)[_random_axis(subject, rng)]
    growth = [-0.7 * subject.axes, subject.axes, 1.8 * axis][rng.integers(3)]
    if growth.sum() < 0 and subject.image.size > 2**24:  # a finer copy of a large scan would not fit in memory
        growth = -0.7 * axis
    shape = np.maximum((subject.geometry.shape / np.exp(strength * growth)).round(), 1 + subject.axes)
    return subject.on_grid(subject.geometry.shape / shape, np.zeros(3), shape)


def field_of_view(subject: Subject, strength: float, rng: np.random.Generator) -> Subject:
    """Crop or widen the scan, by another amount on each side."""
    margins = (
        rng.choice([-0.25, 0.35]) * strength * rng.random((2, 3)) * subject.geometry.shape * subject.axes
    ).round()
    return subject.on_grid(np.ones(3), margins[0], subject.geometry.shape - margins.sum(axis=0))


#: These leave the anatomy where it is, so a model's prompts stay right.
IN_PLACE: list[Damage] = [noise, blur, thick_slices, contrast, other_sequence, shading, ghosts, blotch, other_tissue]
MOVING: list[Damage] = [rotation, stretch, shift, warp, voxel_size, field_of_view]
