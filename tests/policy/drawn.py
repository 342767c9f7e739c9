"""Masks and records that are drawn here, so that a rule can be tested without a model."""

import numpy as np

from monai_unc.metrics.shapes import measure_mask
from monai_unc.records.results import CaseRecord, ClassRecord, Membership, ModelRecord, Provenance

SHAPE, SCORES = (40, 40, 30), ["soft_dice", "pairwise_dice", "feature_distance"]
MODEL = ModelRecord(family="drawn", weights_sha256="", reorients=True, settings={})
PLACES = np.indices(SHAPE).T


def ball(centre, radii):
    return (np.linalg.norm((PLACES - centre) / radii, axis=-1) < 1).T


def organs(seed):
    """Label 1 in front of label 2."""
    rng = np.random.default_rng(seed)
    front, back = (ball(rng.normal((20, y, 15), 0.5), rng.normal(7, 0.3, 3)) for y in (11, 28))
    return np.uint8(front + 2 * (back & ~front))


def lesions(seed):
    """Label 1 as always, and none to three lesions of any size anywhere."""
    rng, mask = np.random.default_rng(seed), organs(seed) % 2
    for _ in range(rng.integers(4)):
        mask[ball(rng.uniform((0, 22, 0), SHAPE), np.exp(rng.uniform(0.3, 1.8, 3)))] = 2
    return mask


def case(mask, seed, spacing=1.0, features=4, labels=None):
    rng, labels = np.random.default_rng(seed), labels or {"front": [1], "back": [2]}
    classes = {
        name: ClassRecord(
            labels=each,
            volume_ml=0,
            voxels=int(np.isin(mask, each).sum()),
            membership=Membership(depth=[], lower=[], upper=[]),
            **{score: rng.normal(0.9, 0.005) for score in SCORES[:2]},
        )
        for name, each in labels.items()
    }
    provenance = Provenance(recipe={}, model=MODEL, versions={}, device="cpu")
    blank = {"case": "", "source": "", "review": None, "reasons": [], "notes": [], "scores": {}, "seconds": 0}
    record = CaseRecord(
        **blank,
        status="ok",
        classes=classes,
        voxel_ml=0.001,
        files=["x"],
        input_sha256=str(seed),
        provenance=provenance,
    )
    masks = measure_mask(mask, labels, np.diag([spacing] * 3 + [1]), 0.001 * spacing**3, 16)
    return record, {"spectrum": rng.standard_normal(features)}, masks


def with_back(back):
    return np.uint8(np.where(back, 2, organs(99) % 2))


def hundred_organs(seed, failed=None):
    rng, mask = np.random.default_rng(seed), np.zeros((100, 100, 12), np.uint8)
    for number in range(100):
        x, y, (a, b, c) = 10 * (number // 10) + 1, 10 * (number % 10) + 1, rng.integers(7, 9, 3)
        mask[x : x + (2 if number == failed else a), y : y + b, 1 : 1 + c] = number + 1
    return case(mask, seed, labels={f"organ{label}": [label] for label in range(1, 101)})
