"""The lesions of a class that comes in pieces: those of the mask, and candidates that only some samples found."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import nibabel as nib
import numpy as np
from scipy import ndimage
from scipy.special import expit, logit

from monai_unc.io.scan import Geometry
from monai_unc.metrics.boxes import ClassMasks, box_around, box_shape
from monai_unc.records.results import LesionRecord
from monai_unc.records.saved import SavedClass, SavedMaps

#: The words by which a class's name shows that it comes in pieces.
_LESION_WORDS = re.compile(
    r"lesion|tumou?r|metasta|nodule|cancer|carcinom|cyst|polyp|infarct|lymph.?node"
    r"|[a-z]{2}(?<!str)omas?(?![a-z])|edema|necro|ha?emorrh|plaque|hyperintens|calcifi|embol|(?<![a-z])(wmh|gtv|mass)(?![a-z])",
    re.IGNORECASE,
)
#: The weights of `Pieces.inputs` without labels. The confidence is then the samples' mean probability of the piece.
UNCALIBRATED = (0.0, 1.0, 0.0, 0.0)
#: Of one class, no more are listed. The least confident ones are left out, candidates first.
_MOST_LESIONS = 1000


def is_named_as_lesions(name: str) -> bool:
    return bool(_LESION_WORDS.search(name))


def number_pieces(voxels: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Number the connected pieces of these flat positions from 0. Voxels that share a corner are connected."""
    if not len(voxels):
        return np.zeros(0, int)
    indices = np.unravel_index(voxels, shape)
    box = box_around(indices)
    in_box = tuple(along - side.start for along, side in zip(indices, box, strict=True))
    volume = np.zeros(box_shape(box), bool)
    volume[in_box] = True
    return ndimage.label(volume, np.ones((3, 3, 3)))[0][in_box] - 1


@dataclass(frozen=True, eq=False)
class Pieces:
    """One class's pieces in a scan: first those of the mask, and then the candidates.

    Attributes:
        voxels, piece: the flat positions of all their voxels, and the number of the piece that each belongs to.
        sizes, in_mask, support: for each piece, its voxels, whether the mask has it, and the samples' mean
            probability that it belongs to the class.
    """

    voxels: np.ndarray
    piece: np.ndarray
    sizes: np.ndarray
    in_mask: np.ndarray
    support: np.ndarray

    @classmethod
    def of(cls, name: str, masks: ClassMasks[str], saved: SavedMaps) -> "Pieces":
        """Find a class's pieces. A candidate is what the samples found that is not connected with the mask."""
        inside = masks.voxels(name)
        outside = _found_outside(name, masks, saved, saved.classes[masks.names.index(name)])
        of_the_mask = number_pieces(inside, masks.shape)
        joined = number_pieces(np.concatenate([inside, outside]), masks.shape) if len(outside) else of_the_mask
        is_apart = ~np.isin(joined[len(inside) :], joined[: len(inside)])
        first_candidate = of_the_mask.max(initial=-1) + 1
        candidates = first_candidate + np.unique_inverse(joined[len(inside) :][is_apart]).inverse_indices
        voxels, piece = np.concatenate([inside, outside[is_apart]]), np.concatenate([of_the_mask, candidates])
        sizes = np.bincount(piece)
        in_mask = np.arange(len(sizes)) < first_candidate
        indices = np.unravel_index(voxels, masks.shape)
        in_box = tuple(along - side.start for along, side in zip(indices, saved.box, strict=True))
        wrong = np.bincount(piece, saved.maps["error_probability"][in_box]) / sizes
        return cls(voxels, piece, sizes, in_mask, np.where(in_mask, 1 - wrong, wrong))

    def inputs(self, voxel_ml: float | None) -> np.ndarray:
        """Return ``(pieces, 4)``: a constant, the log odds of the support, the log volume, and 1 for a candidate."""
        columns = np.ones(len(self.sizes)), logit(self.support.clip(0.01, 0.99)), np.log(self.sizes * (voxel_ml or 1))
        return np.column_stack([*columns, ~self.in_mask])

    def overlapping(self, true: ClassMasks[str], name: str) -> np.ndarray:
        """Tell for each piece whether it shares a voxel with the class in the labels, and so is a real lesion."""
        return np.bincount(self.piece, true.at(name, self.voxels)) > 0

    def centres(self, shape: tuple[int, ...]) -> np.ndarray:
        """Return ``(pieces, 3)``: the index of each piece's voxel that is nearest to its centre of mass."""
        indices = np.column_stack(np.unravel_index(self.voxels, shape))
        means = np.column_stack([np.bincount(self.piece, along) / self.sizes for along in indices.T])
        nearest_first = np.lexsort((np.square(indices - means[self.piece]).sum(axis=1), self.piece))
        return indices[nearest_first[self.sizes.cumsum() - self.sizes]]

    def boxes(self, shape: tuple[int, ...]) -> np.ndarray:
        """Return ``(pieces, 3, 2)``: each piece's start and stop on each axis."""
        indices = np.column_stack(np.unravel_index(self.voxels[np.argsort(self.piece)], shape))
        firsts = self.sizes.cumsum() - self.sizes
        return np.stack([np.minimum.reduceat(indices, firsts), np.maximum.reduceat(indices, firsts) + 1], axis=-1)


def _found_outside(name: str, masks: ClassMasks[str], saved: SavedMaps, statistics: SavedClass) -> np.ndarray:
    """Return the flat positions that the mask lacks, and in which some sample or the model's own pass has the class."""
    found = statistics.one_pass_mask | (statistics.sampled_mask if statistics.found is None else statistics.found)
    voxels = saved.in_scan(statistics.voxels[found], masks.shape)
    return voxels[~masks.at(name, voxels)]


def lesion_weights(names: Sequence[str], learnt: Mapping[str, Sequence[float]]) -> dict[str, Sequence[float]]:
    """Give weights to each class that comes in pieces, by its name or because a policy has ``learnt`` some for it."""
    return {name: learnt.get(name, UNCALIBRATED) for name in names if name in learnt or is_named_as_lesions(name)}


def list_lesions(
    name: str, pieces: Pieces, weights: Sequence[float], geometry: Geometry, voxel_ml: float | None
) -> list[LesionRecord]:
    """List a class's lesions: those of the mask and then the candidates, each with the most confident first."""
    if not len(pieces.sizes):
        return []
    confidence, centres = expit(pieces.inputs(voxel_ml) @ weights), pieces.centres(geometry.shape)
    in_mm, boxes = nib.affines.apply_affine(geometry.affine, centres).round(2), pieces.boxes(geometry.shape)
    return [
        LesionRecord(
            class_name=name,
            voxels=int(pieces.sizes[number]),
            volume_ml=None if voxel_ml is None else round(float(pieces.sizes[number] * voxel_ml), 6),
            centre_voxel=centres[number].tolist(),
            centre_mm=None if voxel_ml is None else in_mm[number].tolist(),
            confidence=round(float(confidence[number]), 4),
            in_mask=bool(pieces.in_mask[number]),
            box=boxes[number].tolist(),
        )
        for number in np.lexsort((-confidence, ~pieces.in_mask))[:_MOST_LESIONS]
    ]
