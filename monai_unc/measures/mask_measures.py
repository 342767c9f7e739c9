"""What can be measured on a mask by itself. Axes run to the patient's right, front and top, whatever the file's do."""

from collections.abc import Mapping, Sequence

import nibabel as nib
import numpy as np
from pydantic import BaseModel
from scipy import ndimage

from monai_unc.measures.shapes import Shape

#: A part with less than this share of its class is a speck, not a piece.
_PIECE = 0.02


class ClassMeasures(BaseModel):
    """
    Attributes:
        size: in mL, or in pixels where the scan has no volume.
        stray: the share of the class that lies outside its largest piece.
        cut_off: its area on the image's edge, over the area of a cross-section of a cube of its size.
        centre: of mass, in mm from the image's corner.
    """

    size: float
    pieces: int
    stray: float
    cut_off: float
    centre: tuple[float, float, float]
    shape: Shape


class MaskMeasures(BaseModel):
    """The voxel size and field of view are in mm. A class that the mask lacks is None."""

    voxel_size: tuple[float, float, float]
    field_of_view: tuple[float, float, float]
    classes: dict[str, ClassMeasures | None]


def measure_mask(
    mask: np.ndarray, classes: Mapping[str, Sequence[int]], affine: np.ndarray, voxel_ml: float | None, shape_side: int
) -> MaskMeasures:
    """
    Args:
        mask: labels ``(i, j, k)``, or a channel for each class ``(C, i, j, k)``.
        classes: each class's labels.
        shape_side: see `Shape.of`.
    """
    turn = nib.io_orientation(affine)
    spacing = nib.affines.voxel_sizes(affine)[np.argsort(turn[:, 0])]
    channels = [nib.apply_orientation(each, turn) for each in mask.reshape(-1, *mask.shape[-3:])]
    boxes = [ndimage.find_objects(each.astype(np.uint16, copy=False)) for each in channels]
    measured: dict[str, ClassMeasures | None] = {}
    for number, (name, labels) in enumerate(classes.items()):
        channel, labels = (number, [1]) if mask.ndim == 4 else (0, labels)
        own = [box for label, box in enumerate(boxes[channel], 1) if box and label in labels]
        measured[name] = _measure_class(channels[channel], labels, own, spacing, voxel_ml, shape_side) if own else None
    return MaskMeasures(
        voxel_size=spacing.round(5).tolist(),
        field_of_view=(spacing * channels[0].shape).round(3).tolist(),
        classes=measured,
    )


def _measure_class(
    volume: np.ndarray,
    labels: Sequence[int],
    boxes: Sequence[tuple[slice, ...]],
    spacing: np.ndarray,
    voxel_ml: float | None,
    shape_side: int,
) -> ClassMeasures:
    box = tuple(slice(min(s.start for s in sides), max(s.stop for s in sides)) for sides in zip(*boxes, strict=True))
    inside = np.isin(volume[box], labels)
    profiles = [inside.sum(axis=tuple({0, 1, 2} - {axis})) for axis in range(3)]
    voxels = int(profiles[0].sum())
    centre = np.array([profile @ np.arange(len(profile)) / voxels for profile in profiles])
    shares = np.bincount(ndimage.label(inside, np.ones((3, 3, 3)))[0][inside]) / voxels
    axes = [axis for axis in range(3) if volume.shape[axis] > 1]
    cell = np.prod(spacing[axes])
    on_edge = sum(
        (profiles[axis][0] * (box[axis].start == 0) + profiles[axis][-1] * (box[axis].stop == volume.shape[axis]))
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
