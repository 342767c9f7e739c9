"""The shape prior: where the calibration masks would have a class in this scan.

Samples agree with each other about a part that the model missed, so they cannot show it. The mean of the calibration
masks can. All positions are in mm from the image's corner, on the axes of `MaskMeasures`.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import nibabel as nib
import numpy as np

from monai_unc.metrics.shapes import ClassMeasures, MaskMeasures

#: A class has a regular shape if its masks overlap their own mean by this much. Lesions and vessels do not.
_REGULAR = 0.7
#: Nor has it one if the logarithm of its size deviates by more than this. Round lesions can pass the overlap alone.
_SIZE_DEVIATION = 0.6
#: More masks than this hardly change their mean.
_MOST_MASKS, _FEWEST_MASKS = 40, 5
#: The mean shape has this many cells on each side of its centre.
_CELLS = 11
#: Overlapping the mask by 0.1 more makes a place e^(this / 10) times as likely.
_SHARPNESS = 30.0


@dataclass(frozen=True, eq=False)
class Prior:
    """The chance of one class on a coarse grid around its place in a scan.

    Attributes:
        on_mask: the chance of the class, with the mean shape laid where it best fits the mask.
        in_place: the same with the shape where the image and the other classes would have it, whatever the mask says.
        to_mm: the 4 x 4 matrix from an index of these grids to a position.
        size: the class's usual volume in mm³, or in a 2D image its area.
        misfit: by how much the mask overlaps the mean shape less than the calibration masks do.
    """

    on_mask: np.ndarray
    in_place: np.ndarray
    to_mm: np.ndarray
    size: float
    misfit: float


def shape_prior(name: str, masks: MaskMeasures, others: Sequence[MaskMeasures]) -> Prior | None:
    """Lay the mean shape that a class has in the other masks onto this scan.

    Return None for a class that is irregular, often absent, or absent here with nothing to say where it would be.
    """
    from scipy import signal  # this takes long to import, and a run without a policy never needs it

    members = [(other, measures) for other in others if (measures := other.classes.get(name))]
    if len(members) < max(_FEWEST_MASKS, 0.9 * sum(name in other.classes for other in others)):
        return None
    if np.std(np.log([measures.size for _, measures in members])) > _SIZE_DEVIATION:
        return None
    members = members[:: math.ceil(len(members) / _MOST_MASKS)]
    reach = 1.05 * np.quantile([measures.shape.reach for _, measures in members], 0.9, axis=0)
    cells = np.where(np.greater(masks.field_of_view, 1.5 * np.array(masks.voxel_size)), _CELLS, 0)
    step = reach / np.maximum(cells, 1)

    def grid(centre: np.ndarray | float, half: np.ndarray) -> list[np.ndarray]:
        return [c + s * np.arange(-n, n + 1) for c, s, n in zip(centre + np.zeros(3), step, half, strict=True)]

    shapes = np.array([measures.shape.on_grid(grid(0, cells)) for _, measures in members], np.float32)
    mean, sizes = shapes.mean(axis=0), shapes.sum(axis=(1, 2, 3))
    core = (mean >= 0.5).astype(np.float32)
    usual_fit = np.median(2 * (shapes * core).sum(axis=(1, 2, 3)) / np.maximum(sizes + core.sum(), 1))
    if usual_fit < _REGULAR:
        return None
    here = masks.classes.get(name)
    expected, spread = _expected_place(name, masks, members, reach)
    is_placed = bool((spread < reach / 2)[cells > 0].all())
    if here is None and not is_placed:
        return None
    centre = expected if here is None or (is_placed and (abs(expected - here.centre) > reach).any()) else here.centre
    places = np.meshgrid(*grid(np.array(centre), cells), indexing="ij", sparse=True)
    distance = sum(((along - mid) / width) ** 2 for along, mid, width in zip(places, expected, spread, strict=True))
    fit = np.zeros(mean.shape)
    if here is not None:
        mask = here.shape.on_grid(grid(np.subtract(centre, here.centre), 2 * cells)).astype(np.float32)
        fit = 2 * signal.correlate(mask, core, "valid", "fft") / (mask.sum() + core.sum())

    def spread_by(log_weights: np.ndarray) -> np.ndarray:
        """Average the mean shape over all places, each with its weight."""
        weights = np.exp(log_weights - log_weights.max()).astype(np.float32)
        return signal.fftconvolve(weights / weights.sum(), mean).clip(0, 1)

    on_mask = spread_by(_SHARPNESS * fit - 3 * np.log1p(distance / 3))  # long tails, as a scan may lie anywhere
    in_place = spread_by(-np.asarray(distance) / 2) if is_placed else on_mask
    to_mm = nib.affines.from_matvec(np.diag(step), centre - 2 * cells * step)
    size = float(np.median(sizes) * step[cells > 0].prod())
    return Prior(on_mask, in_place, to_mm, size, float(usual_fit - fit.max()))


def _expected_place(
    name: str, masks: MaskMeasures, members: Sequence[tuple[MaskMeasures, ClassMeasures]], reach: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Estimate the class's centre and that centre's deviation along each axis, in mm.

    It goes by the class's usual place in the image, and beside the three classes that tell most. A neighbour of unusual
    size tells less.
    """
    fractions = np.array([np.divide(measures.centre, member.field_of_view) for member, measures in members])
    in_image = np.median(fractions, axis=0) * masks.field_of_view, fractions.std(axis=0) * masks.field_of_view
    beside = []
    for other, here in masks.classes.items():
        pairs = [(measures, there) for member, measures in members if (there := member.classes.get(other))]
        if here and other != name and len(pairs) >= _FEWEST_MASKS:
            offsets = np.array([measures.centre for measures, _ in pairs]) - [there.centre for _, there in pairs]
            oddness = abs(np.log(here.size) - np.log([there.size for _, there in pairs]).mean())
            beside.append((here.centre + offsets.mean(axis=0), offsets.std(axis=0) + 0.4 * oddness * here.shape.reach))
    votes = np.array([in_image, *sorted(beside, key=lambda vote: vote[1].sum())[:3]])
    weights = 1 / (votes[:, 1] ** 2 + (0.05 * reach) ** 2)
    return np.average(votes[:, 0], axis=0, weights=weights), weights.sum(axis=0) ** -0.5
