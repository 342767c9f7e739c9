"""Learning where masks go wrong, from a few voxels of each labelled calibration mask."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from sklearn.neural_network import MLPClassifier

from monai_unc.io.scan import Geometry
from monai_unc.metrics.boxes import ClassMasks
from monai_unc.metrics.shapes import MaskMeasures, measure_mask
from monai_unc.per_thread import ignoring_warnings
from monai_unc.quality.error_map import ClassInputs, MaskOnScan, class_inputs
from monai_unc.quality.evidence import VOXEL_INPUTS, ErrorModel, Evidence
from monai_unc.quality.truth import Truth
from monai_unc.records.saved import SavedMaps

#: More masks than this cost time, and teach little more.
MOST_MASKS = 60
#: One mask contributes this many voxels, from up to this many classes.
_VOXELS, _CLASSES = 2400, 4
#: A mask with a part cut off contributes this many.
_CUT_VOXELS = 800
_NETWORKS, _HIDDEN = 3, 12
#: The second phase is calm, so that the level of the chances does not depend on the last few voxels.
_PHASES = (
    {"learning_rate_init": 0.01, "batch_size": 512, "max_iter": 10},
    {"learning_rate_init": 0.001, "batch_size": 2048, "max_iter": 2},
)
#: With fewer wrong or right voxels than this, nothing can be learnt.
_FEWEST_VOXELS = 50
_NO_ROWS = np.empty((0, len(VOXEL_INPUTS) + 2))


@dataclass(frozen=True, eq=False)
class LabelledMask:
    """A calibration mask with its labels. ``others`` is the evidence of the other patients' masks."""

    mask: np.ndarray
    classes: dict[str, list[int]]
    geometry: Geometry
    saved: SavedMaps
    truth: Truth
    measures: MaskMeasures
    others: Sequence[Evidence]


def _examples(case: LabelledMask, shape_side: int, rng: np.random.Generator) -> Iterator[np.ndarray]:
    """Draw training voxels from the mask as it is, and for classes with a prior also from it with a part cut off."""
    upright, box, doubt = case.geometry.upright_affine, case.saved.box, case.saved.maps["one_pass"]
    whole = MaskOnScan(ClassMasks(case.mask, case.classes), upright, box, doubt)
    names = [whole.classes.names[n] for n in rng.permutation(len(whole.classes.names))]
    classes = ((name, inputs) for name in names if (inputs := class_inputs(name, whole, case.measures, case.others)))
    with_prior = []
    for name, inputs in itertools.islice(classes, _CLASSES):
        yield _draw(name, inputs, whole, case.truth, _VOXELS // min(len(names), _CLASSES), rng)
        if inputs.fields["has_prior"]:
            with_prior.append(name)
    if with_prior:
        kept = _beyond_a_cut(whole.classes.any(), rng)
        cut = MaskOnScan(ClassMasks(case.mask * kept, case.classes), upright, box, doubt * kept[box])
        measures = measure_mask(case.mask * kept, case.classes, upright, case.geometry.voxel_ml, shape_side)
        for name in with_prior:
            if cut_inputs := class_inputs(name, cut, measures, case.others):
                yield _draw(name, cut_inputs, cut, case.truth, _CUT_VOXELS // len(with_prior), rng)


def _draw(
    name: str, inputs: ClassInputs, mask: MaskOnScan, truth: Truth, count: int, rng: np.random.Generator
) -> np.ndarray:
    """Draw voxels of one class. A row holds a voxel's `VOXEL_INPUTS`, whether it is wrong, and its weight.

    Voxels in any doubt are drawn more often, and weigh less to make up for it. Ignored voxels are never drawn.
    """
    doubts = [inputs.fields[field] for field in ("doubt", "edge_close", "against_prior")]
    interest = np.asarray(0.1 + np.sum(np.array(doubts), axis=0, dtype=np.float64) / 2)
    if truth.ignored is not None:
        interest[truth.ignored[inputs.box].ravel()[inputs.voxels]] = 0
    if not interest.any():
        return _NO_ROWS
    chosen = rng.choice(len(interest), count, p=interest / interest.sum())
    wrong = truth.true.within(name, inputs.box) != mask.classes.within(name, inputs.box)
    weights = 1 / interest[chosen]
    return np.c_[inputs.rows(chosen), wrong.ravel()[inputs.voxels[chosen]], weights / weights.mean()]


def _beyond_a_cut(structure: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Select the voxels on one side of a random plane, which leaves a tenth to a half of the structure on the other.

    Few calibration masks miss a part without any doubt, as a new one may. Masks that are cut so teach that.
    """
    indices = np.ogrid[tuple(map(slice, structure.shape))]
    height = np.asarray(sum(np.float32(rng.standard_normal() * along) for along in indices))
    return height > np.quantile(height[structure], rng.uniform(0.1, 0.5))


def fit_error_model(cases: Iterable[LabelledMask], shape_side: int) -> ErrorModel | None:
    """Fit the error model, as the mean logit of a few networks, or return None if there is too little to learn from."""
    rng = np.random.default_rng(0)
    rows = np.concatenate([_NO_ROWS, *(part for case in cases for part in _examples(case, shape_side, rng))])
    inputs, wrong, weights = rows[:, :-2], rows[:, -2] > 0, rows[:, -1]
    if min(wrong.sum(), (~wrong).sum()) < _FEWEST_VOXELS:
        return None
    hidden, output, offset = [], [], 0.0
    for seed in range(_NETWORKS):
        network = MLPClassifier((_HIDDEN,), tol=0, random_state=seed, warm_start=True)
        with ignoring_warnings(UserWarning):  # that the epochs ran out
            for phase in _PHASES:
                network.set_params(**phase).fit(inputs, wrong, sample_weight=weights)
        hidden.append(np.vstack([network.coefs_[0], network.intercepts_[0]]))
        output.append(network.coefs_[1].ravel() / _NETWORKS)
        offset += network.intercepts_[1].item() / _NETWORKS
    first, second = np.hstack(hidden).astype(float), np.append(output, offset).astype(float)
    return ErrorModel(hidden=first.round(4).tolist(), output=second.round(5).tolist())
