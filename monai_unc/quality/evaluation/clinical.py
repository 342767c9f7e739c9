"""One case's figures in a clinician's units: the errors of its volumes, its surface distances, and its lesions."""

import numpy as np

from monai_unc.quality.lesions import Pieces, number_pieces
from monai_unc.quality.truth import Truth
from monai_unc.records.results import CaseRecord, ClassRecord
from monai_unc.records.saved import SavedMaps

VOLUME_FIGURES = ("volume_error", "volume_bias", "expected_volume_error", "volume_covered", "volume_interval_width")
SURFACE_FIGURES = ("hausdorff_95", "surface_distance")
LESION_FIGURES = ("lesions", "lesions_in_mask", "lesions_in_candidates", "false_in_mask", "false_candidates")


def clinical_figures(record: CaseRecord, truth: Truth, saved: SavedMaps, lesion_classes: list[str]) -> dict[str, float]:
    """Measure each class, under keys such as ``volume_error/liver``. A figure that is undefined is NaN."""
    figures: dict[str, float] = {}
    for name, class_record in record.judged.items():
        found = _volume_figures(class_record, truth, name, record.voxel_ml)
        distances = np.array(truth.surface_distances(name, record.spacing), float).tolist()
        found |= zip(SURFACE_FIGURES, distances, strict=True)
        if name in lesion_classes:
            found |= _lesion_figures(truth, saved, name)
        figures |= {f"{key}/{name}": value for key, value in found.items()}
    return figures


def _volume_figures(class_record: ClassRecord, truth: Truth, name: str, voxel_ml: float | None) -> dict[str, float]:
    """Give the errors as shares of the true volume. Intervals are for whole structures, so ignored voxels void them."""
    figures = dict.fromkeys(VOLUME_FIGURES, np.nan)
    true, expected = truth.true.count(name), class_record.expected
    figures["true_voxels"] = float(true)
    if true:
        bias = truth.predicted.count(name) / true - 1
        figures |= {"volume_error": abs(bias), "volume_bias": bias}
    if expected and truth.ignored is None:
        low, high = expected.voxels_interval
        figures["volume_covered"] = float(low <= true <= high)
        if true:
            figures["volume_interval_width"] = (high - low) / true
        if true and voxel_ml and expected.volume_ml is not None:
            figures["expected_volume_error"] = abs(expected.volume_ml / voxel_ml / true - 1)
    return figures


def _lesion_figures(truth: Truth, saved: SavedMaps, name: str) -> dict[str, float]:
    """Count the true lesions, those that the mask or else a candidate touches, and the pieces that touch none."""
    pieces, true_voxels = Pieces.of(name, truth.predicted, saved), truth.true.voxels(name)
    lesion = number_pieces(true_voxels, truth.true.shape)
    in_mask = np.bincount(lesion, truth.predicted.at(name, true_voxels)) > 0
    in_any_piece = np.bincount(lesion, np.isin(true_voxels, pieces.voxels)) > 0
    is_false = ~pieces.overlapping(truth.true, name) & (np.bincount(pieces.piece, truth.annotated(pieces.voxels)) > 0)
    counted = (
        np.ones(len(in_mask)),
        in_mask,
        in_any_piece & ~in_mask,
        is_false & pieces.in_mask,
        is_false & ~pieces.in_mask,
    )
    return {key: float(flags.sum()) for key, flags in zip(LESION_FIGURES, counted, strict=True)}
