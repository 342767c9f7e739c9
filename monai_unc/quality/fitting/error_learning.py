"""Learning where masks go wrong, from a few voxels of each damaged copy and of each labelled case."""

import base64
import itertools
import zlib
from collections.abc import Sequence

import numpy as np
from sklearn.neural_network import MLPClassifier

from monai_unc.metrics.shapes import MaskMeasures
from monai_unc.per_thread import ignoring_warnings
from monai_unc.quality.error_map import MaskOnScan, class_inputs
from monai_unc.quality.policy import VOXEL_INPUTS, ErrorModel, Evidence
from monai_unc.quality.truth import Truth

#: One mask contributes this many voxels, from up to this many classes.
_VOXELS, _CLASSES = 800, 4
#: The say of the undamaged scans, which most new scans are like.
_UNDAMAGED_SHARE = 0.25
_NETWORKS, _HIDDEN = 3, 12
#: The second phase is calm, so that the level of the chances does not depend on the last few voxels.
_PHASES = (
    {"learning_rate_init": 0.01, "batch_size": 512, "max_iter": 10},
    {"learning_rate_init": 0.001, "batch_size": 2048, "max_iter": 2},
)
#: With fewer wrong or right voxels than this, nothing can be learnt.
_FEWEST_VOXELS = 50


def draw_examples(
    mask: MaskOnScan,
    truth: Truth,
    measures: MaskMeasures,
    others: Sequence[Evidence],
    rng: np.random.Generator,
    *,
    only_with_prior: bool = False,
) -> str:
    """Draw training voxels for the error model from one mask, packed as text for the journal.

    A row holds a voxel's `VOXEL_INPUTS`, whether it is wrong, and its weight. Voxels in any doubt are drawn more often,
    and weigh less to make up for it. Ignored voxels are never drawn.
    """
    names = [mask.classes.names[n] for n in rng.permutation(len(mask.classes.names))]
    classes = ((name, inputs) for name in names if (inputs := class_inputs(name, mask, measures, others)))
    if only_with_prior:
        classes = ((name, inputs) for name, inputs in classes if inputs.fields["has_prior"])
    parts = []
    for name, inputs in itertools.islice(classes, _CLASSES):
        doubts = [inputs.fields[field] for field in ("doubt", "edge_close", "against_prior")]
        interest = np.asarray(0.1 + np.sum(np.array(doubts), axis=0, dtype=np.float64) / 2)
        if truth.ignored is not None:
            interest[truth.ignored[inputs.box].ravel()[inputs.voxels]] = 0
        if not interest.any():
            continue
        chosen = rng.choice(len(interest), _VOXELS // min(len(names), _CLASSES), p=interest / interest.sum())
        wrong = truth.true.within(name, inputs.box) != mask.classes.within(name, inputs.box)
        weights = 1 / interest[chosen]
        parts.append(np.c_[inputs.rows(chosen), wrong.ravel()[inputs.voxels[chosen]], weights / weights.mean()])
    return base64.b64encode(zlib.compress(np.array(parts, "<f2").tobytes())).decode()


def beyond_a_cut(structure: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Select the voxels on one side of a random plane, which leaves a tenth to a half of the structure on the other.

    A model seldom misses a part without any doubt, however its scan is damaged. Masks that are cut so teach that.
    """
    indices = np.ogrid[tuple(map(slice, structure.shape))]
    height = np.asarray(sum(np.float32(rng.standard_normal() * along) for along in indices))
    return height > np.quantile(height[structure], rng.uniform(0.1, 0.5))


def _unpacked(examples: Sequence[str]) -> np.ndarray:
    packed = b"".join(zlib.decompress(base64.b64decode(text)) for text in examples if text)
    return np.frombuffer(packed, "<f2").reshape(-1, len(VOXEL_INPUTS) + 2).astype(np.float32)


def fit_error_model(damaged: Sequence[str], undamaged: Sequence[str]) -> ErrorModel | None:
    """Fit the error model, as the mean logit of a few networks, or return None if there is too little to learn from.

    Each argument holds results of `draw_examples`.
    """
    rows, ordinary = _unpacked(damaged), _unpacked(undamaged)
    if len(ordinary):
        count = round(len(rows) * _UNDAMAGED_SHARE / (1 - _UNDAMAGED_SHARE))
        rows = np.concatenate([rows, ordinary[np.linspace(0, len(ordinary) - 1, count).astype(int)]])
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
