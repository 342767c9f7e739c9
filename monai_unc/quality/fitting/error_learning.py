"""Learning from the labelled calibration masks how often a voxel with a given doubt is really wrong."""

from collections.abc import Collection, Iterable

import numpy as np
from scipy.special import expit
from sklearn.linear_model import LogisticRegression

from monai_unc.quality.error_map import MaskOnScan, by_samples, doubt_logits
from monai_unc.quality.evidence import ErrorScale
from monai_unc.quality.truth import Truth
from monai_unc.records.saved import SavedMaps

#: More masks than this cost time, and teach little more.
MOST_MASKS = 60
#: One mask contributes this many voxels, from up to this many classes.
_VOXELS, _CLASSES = 8000, 4
#: With fewer wrong or right voxels than this, nothing can be learnt.
_FEWEST_VOXELS = 50
#: More doubt must always mean a higher chance, whatever a few masks suggest.
_SLOPES = 0.3, 3.0


def fit_error_scale(
    cases: Iterable[tuple[MaskOnScan, SavedMaps, Truth]], structures: Collection[str] | None = None
) -> ErrorScale | None:
    """Fit the scale by logistic regression (Platt scaling). Return None if there is too little to learn from.

    Each mask has the same say, however large it is, and ignored voxels have none. The offset is the median of those
    that the masks call for, because a few that failed badly would otherwise raise the chances in all the others.
    """
    rng = np.random.default_rng(0)
    rows, wrong = [], []
    for mask, saved, truth in cases:
        present = [name for name in mask.classes.names if mask.classes.count(name) and name in (structures or [name])]
        chosen = set(rng.permutation(present)[:_CLASSES])
        for sampled in (errors for errors in by_samples(mask, saved) if errors.name in chosen):
            voxels, values = doubt_logits(sampled, mask)
            known = np.arange(len(voxels)) if truth.ignored is None else np.flatnonzero(~truth.ignored.ravel()[voxels])
            if not len(known):
                continue
            drawn = rng.choice(known, _VOXELS // len(chosen))
            inside = mask.classes.at(sampled.name, voxels[drawn])
            rows.append(np.c_[values[drawn], inside])
            wrong.append(truth.true.at(sampled.name, voxels[drawn]) != inside)
    is_wrong = np.concatenate([np.empty(0, bool), *wrong])
    if min(is_wrong.sum(), (~is_wrong).sum()) < _FEWEST_VOXELS:
        return None
    slope, bias = LogisticRegression().fit(np.concatenate(rows), is_wrong).coef_[0].tolist()
    weights = [round(float(np.clip(slope, *_SLOPES)), 3), round(bias, 3)]
    offsets = [_matching_offset(part @ weights, errors.mean()) for part, errors in zip(rows, wrong, strict=True)]
    return ErrorScale(slope=weights[0], inside=weights[1], offset=round(float(np.median(offsets)), 3))


def _matching_offset(logits: np.ndarray, share: float) -> float:
    """Find what to add to the logits so that their mean chance is this share."""
    candidates = np.linspace(-10, 10, 81)
    return float(np.interp(share, [expit(logits + offset).mean() for offset in candidates], candidates))
