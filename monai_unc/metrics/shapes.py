"""What can be measured on a mask by itself, and its shape as a coarse grid that is small enough to keep in a policy.

Axes run to the patient's right, front and top, whatever the file's order.
"""

import base64
import zlib
from collections.abc import Mapping, Sequence
from functools import cached_property

import nibabel as nib
import numpy as np
from pydantic import BaseModel
from scipy import ndimage

from monai_unc.metrics.boxes import ClassMasks, reoriented

#: How many points of one shape are looked up in another.
_POINTS = 600
#: A part with less than this share of its class is a speck, not a piece.
_PIECE = 0.02


class Shape(BaseModel):
    """The shape of one class's mask, as a coarse grid of cells around its centre of mass.

    Attributes:
        corner: the first cell's centre in mm, measured from the centre of mass.
        step, cells: the size in mm and the number of the cells along each axis.
        bits: which cells are inside; packed, compressed and in base 64.
    """

    corner: tuple[float, float, float]
    step: tuple[float, float, float]
    cells: tuple[int, int, int]
    bits: str

    @classmethod
    def of(cls, mask: np.ndarray, spacing: np.ndarray, centre: np.ndarray, side: int) -> "Shape":
        """Coarsen a boolean ``(i, j, k)`` crop to at most ``side`` cells a side.

        ``spacing`` is its voxel size in mm, and ``centre`` its centre of mass in voxels.
        """
        cells = np.minimum(mask.shape, side)
        step = np.divide(mask.shape, cells)
        middles = [((np.arange(count) + 0.5) * size).astype(int) for count, size in zip(cells, step, strict=True)]
        coarse = mask[np.ix_(*middles)]
        return cls(
            corner=((step / 2 - 0.5 - centre) * spacing).round(4).tolist(),
            step=(step * spacing).round(6).tolist(),
            cells=cells.tolist(),
            bits=base64.b64encode(zlib.compress(np.packbits(coarse).tobytes())).decode(),
        )

    @cached_property
    def _inside(self) -> np.ndarray:
        count = int(np.prod(self.cells))
        packed = zlib.decompressobj().decompress(base64.b64decode(self.bits), count // 8 + 1)
        return np.unpackbits(np.frombuffer(packed, np.uint8), count=count).reshape(self.cells).astype(bool)

    @cached_property
    def _points(self) -> np.ndarray:
        """Evenly chosen centres of the cells inside, ``(N, 3)`` in mm from the centre of mass."""
        cells = np.argwhere(self._inside)
        return cells[np.linspace(0, len(cells) - 1, min(len(cells), _POINTS)).astype(int)] * self.step + self.corner

    @cached_property
    def _volume(self) -> float:
        return float(np.count_nonzero(self._inside) * np.prod(self.step))

    def _volume_within(self, other: "Shape") -> float:
        """Estimate the volume in cubic mm of this shape that lies inside the other."""
        cells = np.rint((self._points - other.corner) / other.step).astype(int)
        cells = cells[((cells >= 0) & (cells < other.cells)).all(axis=1)]
        return self._volume * int(np.count_nonzero(other._inside[*cells.T])) / max(len(self._points), 1)

    @property
    def reach(self) -> np.ndarray:
        """How far in mm the shape extends from its centre of mass along each axis."""
        low = np.subtract(self.corner, np.divide(self.step, 2))
        return np.maximum(-low, low + np.multiply(self.step, self.cells))

    def on_grid(self, coordinates: Sequence[np.ndarray]) -> np.ndarray:
        """Return which points of a grid are inside, given each axis's coordinates in mm from the centre of mass."""
        sides = zip(coordinates, self.corner, self.step, self.cells, strict=True)
        cells = [np.rint((along - first) / step).astype(int).clip(-1, count) for along, first, step, count in sides]
        return np.pad(self._inside, (0, 1))[np.ix_(*cells)]

    def overlap(self, other: "Shape") -> float:
        """Estimate the Dice of the two masks once their centres of mass coincide: 0 to 1, and the same either way."""
        total = self._volume + other._volume
        return min((self._volume_within(other) + other._volume_within(self)) / total, 1.0) if total else 0.0


class ClassMeasures(BaseModel):
    """The size, pieces, position and shape of one class in a mask.

    Attributes:
        size: in mL, or in pixels where the scan has no volume.
        pieces: the number of its connected parts, without specks.
        stray: the share of the class that lies outside its largest piece.
        cut_off: its area on the image's edge, over the area of a cross-section of a cube of its size.
        centre: its centre of mass, in mm from the image's corner.
    """

    size: float
    pieces: int
    stray: float
    cut_off: float
    centre: tuple[float, float, float]
    shape: Shape


class MaskMeasures(BaseModel):
    """The measures of a mask's classes, with its voxel size and field of view in mm. A class that it lacks is None."""

    voxel_size: tuple[float, float, float]
    field_of_view: tuple[float, float, float]
    classes: dict[str, ClassMeasures | None]

    def radius(self, name: str) -> float | None:
        """Return how far a class reaches from its centre in mm, as a geometric mean over the image's axes."""
        measures, extended = self.classes.get(name), np.greater(self.field_of_view, np.multiply(1.5, self.voxel_size))
        return float(measures.shape.reach[extended].prod() ** (1 / max(extended.sum(), 1))) if measures else None


def measure_mask(
    mask: np.ndarray,
    classes: Mapping[str, Sequence[int]],
    affine: np.ndarray,
    voxel_ml: float | None,
    shape_side: int,
    structures: Sequence[str] | None = None,
) -> MaskMeasures:
    """Measure each class of a mask, along the patient's axes.

    Args:
        mask: labels ``(i, j, k)``, or a channel for each class ``(C, i, j, k)``.
        classes: each class's labels.
        voxel_ml: a voxel's volume in mL; None if the scan has no volume.
        shape_side: see `Shape.of`.
        structures: measure only these classes.
    """
    orientation = nib.io_orientation(affine)
    spacing = nib.affines.voxel_sizes(affine)[np.argsort(orientation[:, 0])]
    masks = ClassMasks(reoriented(mask, orientation), classes)
    return MaskMeasures(
        voxel_size=spacing.round(5).tolist(),
        field_of_view=(spacing * masks.shape).round(3).tolist(),
        classes={
            name: _measure_class(masks, name, spacing, voxel_ml, shape_side)
            for name in classes
            if name in (structures or classes)
        },
    )


def _measure_class(
    masks: ClassMasks[str], name: str, spacing: np.ndarray, voxel_ml: float | None, shape_side: int
) -> ClassMeasures | None:
    if (box := masks.box(name)) is None:
        return None
    inside = masks.within(name, box)
    profiles = [inside.sum(axis=tuple({0, 1, 2} - {axis})) for axis in range(3)]
    voxels = int(profiles[0].sum())
    centre = np.array([profile @ np.arange(len(profile)) / voxels for profile in profiles])
    shares = np.bincount(ndimage.label(inside, np.ones((3, 3, 3)))[0][inside]) / voxels
    axes = [axis for axis in range(3) if masks.shape[axis] > 1]
    cell = np.prod(spacing[axes])
    on_edge = sum(
        (profiles[axis][0] * (box[axis].start == 0) + profiles[axis][-1] * (box[axis].stop == masks.shape[axis]))
        * (cell / spacing[axis])
        for axis in axes
    )
    return ClassMeasures(
        size=float(f"{voxels * (voxel_ml or 1):.5g}"),
        pieces=max(int(np.count_nonzero(shares >= _PIECE)), 1),
        stray=round(1 - shares.max(), 4),
        cut_off=round(on_edge / (voxels * cell) ** (1 - 1 / max(len(axes), 1)), 4),
        centre=((centre + [side.start + 0.5 for side in box]) * spacing).round(3).tolist(),
        shape=Shape.of(inside, spacing, centre, shape_side),
    )
