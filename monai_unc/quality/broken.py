"""Masks that are plainly broken, whatever the samples say: an organ with a gap between its slices, or a far island.

Lesions are left alone. So is any class that lies in many pieces, as ribs and vessels do, and each half of a pair.
"""

import itertools
from dataclasses import dataclass
from functools import cached_property

import nibabel as nib
import numpy as np
from scipy import ndimage
from scipy.spatial import KDTree

from monai_unc.io.scan import Geometry
from monai_unc.metrics.boxes import Box, ClassMasks
from monai_unc.quality.lesions import is_named_as_lesions
from monai_unc.quality.slices import slice_axis
from monai_unc.records.results import Finding
from monai_unc.records.saved import SavedMaps

#: A piece with fewer voxels, or with a smaller share of the largest piece's, is a speck and shows nothing.
_SPECK_VOXELS, _SPECK_SHARE = 5, 0.002
#: A class with more pieces or more gaps than this comes that way.
_MOST_PIECES, _MOST_GAPS = 6, 2
#: An organ that ends by itself tapers. At a gap, both faces keep the first share of its largest cross-section, and one
#: of them the second share of the slice before it.
_ABRUPT, _STEADY = 0.2, 0.85
#: An island lies this share of the side of a cube of the organ's size away, and at least so many mm.
_FAR_SHARE, _FAR_MM = 0.25, 10
#: A piece with the first share of the largest is its partner, and with the second if it lies on the body's other side.
_PARTNER, _PARTNER_OPPOSITE = 1 / 3, 0.05
#: Networks often add a piece of under the first share of the largest, whose voxels have about even chances. From the
#: second mean chance of error on, such a piece is left to the maps, which show it.
_SMALL, _DOUBTED = 0.05, 0.2
#: Distances are measured between so many voxels of each piece.
_POINTS = 5000


@dataclass(frozen=True, eq=False)
class _Piece:
    """One connected part of a class, as a boolean mask on a box of the scan."""

    inside: np.ndarray
    box: Box
    size: int

    @cached_property
    def points(self) -> np.ndarray:
        """The indices in the scan of some of its voxels, ``(N, 3)``."""
        positions = np.flatnonzero(self.inside)
        chosen = np.random.default_rng(0).choice(positions, min(self.size, _POINTS), replace=False)
        return np.transpose(np.unravel_index(chosen, self.inside.shape)) + [side.start for side in self.box]

    def areas(self, axis: int) -> np.ndarray:
        return np.moveaxis(self.inside, axis, 0).sum(axis=(1, 2))

    def face(self, axis: int, end: int) -> np.ndarray:
        """Return the start and the stop of its first or last slice along the other two axes, ``(2, 2)``."""
        voxels = np.argwhere(self.inside.take(end, axis)) + np.delete([side.start for side in self.box], axis)
        return np.array([voxels.min(axis=0), voxels.max(axis=0) + 1])


def broken_classes(masks: ClassMasks[str], geometry: Geometry, saved: SavedMaps | None = None) -> list[Finding]:
    """Find the classes of a mask that have a gap or an island. ``saved`` are the maps, if it is the model's own."""
    findings = []
    for name in masks.names:
        if not is_named_as_lesions(name) and 1 < len(pieces := _pieces(masks, name)) <= _MOST_PIECES:
            findings += _gap(name, pieces, geometry) or _island(name, _undoubted(pieces, saved), geometry)
    return findings


def _pieces(masks: ClassMasks[str], name: str) -> list[_Piece]:
    """List a class's pieces without the specks, the largest first. More than one too many are not listed."""
    if (box := masks.box(name)) is None:
        return []
    inside = masks.within(name, box)
    numbers, count = ndimage.label(inside, np.ones((3, 3, 3)))
    if count == 1:
        return [_Piece(inside, box, int(np.count_nonzero(inside)))]
    sizes, parts, pieces = np.bincount(numbers[inside]), ndimage.find_objects(numbers), []
    for number in np.argsort(-sizes)[: _MOST_PIECES + 1]:
        if sizes[number] >= max(_SPECK_VOXELS, _SPECK_SHARE * sizes.max()):
            part = parts[number - 1]
            moved = tuple(slice(at.start + own.start, at.start + own.stop) for at, own in zip(box, part, strict=True))
            pieces.append(_Piece(numbers[part] == number, moved, int(sizes[number])))
    return pieces


def _undoubted(pieces: list[_Piece], saved: SavedMaps | None) -> list[_Piece]:
    """Leave out the small pieces that the samples doubt."""
    if saved is None:
        return pieces

    def doubt(piece: _Piece) -> float:
        in_box = piece.points - [side.start for side in saved.box]
        return float(saved.maps["error_probability"][*in_box.T].mean(dtype=float))

    return [piece for piece in pieces if piece.size >= _SMALL * pieces[0].size or doubt(piece) < _DOUBTED]


def _left_right_axis(geometry: Geometry) -> int:
    return int(np.abs(geometry.upright_affine[0, :3] / nib.affines.voxel_sizes(geometry.upright_affine)).argmax())


def _gap(name: str, pieces: list[_Piece], geometry: Geometry) -> list[Finding]:
    """Find empty slices between two pieces. The halves of a brain face each other so too, but from left to right."""
    if (across := slice_axis(geometry)) is None:
        return []
    for axis in dict.fromkeys([across, *({0, 1, 2} - {_left_right_axis(geometry)})]):
        gaps = {
            (below.box[axis].stop, above.box[axis].start)
            for below, above in itertools.permutations(pieces, 2)
            if _face_each_other(below, above, axis)
        }
        if 0 < len({start for start, _ in gaps}) <= _MOST_GAPS:
            start, stop = min(gaps)
            return [Finding(kind="gap", class_name=name, value=stop - start)]
    return []


def _face_each_other(below: _Piece, above: _Piece, axis: int) -> bool:
    """Whether one piece stops abruptly, and the other goes on as abruptly in the same place a little further."""
    lower, upper = below.areas(axis), above.areas(axis)
    if not 0 < above.box[axis].start - below.box[axis].stop <= len(lower) + len(upper):
        return False
    if all(areas[0] < _STEADY * areas[:2][-1] for areas in (lower[::-1], upper)):
        return False
    first, second = below.face(axis, -1), above.face(axis, 0)
    shared = (np.minimum(first[1], second[1]) - np.maximum(first[0], second[0])).clip(0).prod()
    smaller = min(np.ptp(face, axis=0).prod() for face in (first, second))
    return bool(min(lower[-1], upper[0]) >= _ABRUPT * max(lower.max(), upper.max()) and 2 * shared >= smaller)


def _island(name: str, pieces: list[_Piece], geometry: Geometry) -> list[Finding]:
    """Find the small piece that lies furthest from the organ, which is the largest piece with its partners."""
    largest, spacing, sideways = pieces[0], np.array(geometry.spacing[:3]), _left_right_axis(geometry)

    def is_partner(piece: _Piece) -> bool:
        mirrored = piece.points.mean(axis=0)
        mirrored[sideways] = geometry.shape[sideways] - 1 - mirrored[sideways]
        is_opposite = all(side.start <= along < side.stop for along, side in zip(mirrored, largest.box, strict=True))
        return piece.size >= (_PARTNER_OPPOSITE if is_opposite else _PARTNER) * largest.size

    organ = list(filter(is_partner, pieces))
    nearest = KDTree(np.concatenate([piece.points for piece in organ]) * spacing)
    distance = max(
        (nearest.query(piece.points * spacing)[0].min() for piece in pieces if piece not in organ), default=0
    )
    extended = np.greater(geometry.shape, 1)
    side = (largest.size * spacing[extended].prod()) ** (1 / extended.sum())
    is_far = distance >= max(_FAR_SHARE * side, _FAR_MM)
    return [Finding(kind="island", class_name=name, value=round(float(distance), 1))] if is_far else []
