"""Learning from a rehearsal what the evidence says of a mask's Dice, and how far that can be trusted."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from sklearn.ensemble import ExtraTreesRegressor

from monai_unc.calibration.rehearsal import Copy
from monai_unc.policy.checks import IMAGE_KINDS, run_checks
from monai_unc.policy.forecast import Forecast, Tree, error_scale
from monai_unc.policy.forecast_inputs import forecast_inputs
from monai_unc.policy.stored import FEATURES, Reference

#: A class is still good while it keeps this share of its usual Dice; or, without labels, this much agreement.
GOOD_SHARE = {"dice": 0.91, "agreement": 0.84}
#: Under ``--min-dice``, the share of the rehearsal's bad masks to catch.
_CATCH = 0.95
_UNDAMAGED = "undamaged"


@dataclass(frozen=True)
class Rows:
    """One for each class that the mask of a copy, or of an undamaged case, has. ``copy`` numbers those."""

    inputs: np.ndarray
    dice: np.ndarray
    log_volume_ratio: np.ndarray
    usual: np.ndarray
    patient: np.ndarray
    kind: np.ndarray
    copy: np.ndarray

    def worst(self, values: np.ndarray) -> np.ndarray:
        """The lowest of each copy's rows."""
        return np.minimum.reduceat(values, np.flatnonzero(np.diff(self.copy, prepend=-1)))


@dataclass(frozen=True)
class Trial:
    """How the forecast did on the rehearsal, each time without knowing the patient or the kind of damage.

    The shares are of bad masks, of good masks on damaged scans, and of undamaged scans; NaN where there are none.
    """

    mean_error: float
    constant_error: float
    caught: float
    good_flagged: float
    undamaged_flagged: float


def fit_forecast(
    cases: Sequence[Reference],
    copies: Sequence[tuple[int, Copy]],
    target: Literal["dice", "agreement"],
    min_dice: float | None,
) -> tuple[Forecast, Trial]:
    """``copies`` come with the number of the case that each was made from."""
    usual = _usual_dice(cases, copies, target)
    good = {name: GOOD_SHARE[target] * each if min_dice is None else min_dice for name, each in usual.items()}
    rows, images = _rows(cases, [*copies, *_undamaged(cases, target)], usual)
    undamaged = rows.kind == _UNDAMAGED
    teaches = ~undamaged | (target == "dice")  # an undamaged mask agrees with itself, however bad it is
    estimate = (_held_out_shares(rows, teaches) * rows.usual).clip(0, 1)
    lowest_good = rows.usual * GOOD_SHARE[target] if min_dice is None else np.full(len(rows.usual), min_dice)
    bad, room = rows.worst(rows.dice - lowest_good) < 0, rows.worst(estimate - lowest_good)
    margin = float(np.clip(np.quantile(room[bad], _CATCH), 0, 0.1)) if min_dice is not None and bad.any() else 0.0
    was_undamaged = rows.worst(undamaged.astype(int)) > 0

    def limits(chosen: Sequence[bool]) -> dict[str, float]:
        return {
            kind: max((each[kind] for each in itertools.compress(images, chosen)), default=0) for kind in IMAGE_KINDS
        }

    def interval(errors: np.ndarray) -> tuple[float, float]:
        """Wide enough for the undamaged scans and for the damaged ones, each by themselves."""
        scaled = errors / error_scale(estimate)
        ends = np.array([_middle(scaled[part & teaches]) for part in (undamaged, ~undamaged) if (part & teaches).any()])
        return min(ends[:, 0].min(), 0), max(ends[:, 1].max(), 0)

    forecast = Forecast(
        target=target,
        copies=len(copies),
        usual=usual,
        tolerated={name: each + margin for name, each in good.items()},
        lowest=rows.inputs.min(axis=0).tolist(),
        highest=rows.inputs.max(axis=0).tolist(),
        dice_errors=interval(rows.dice - estimate),
        volume_errors=interval(rows.log_volume_ratio),
        harmless=limits(
            [all(copy.dice[name] >= good[name] for name in copy.dice if name in good) for _, copy in copies]
        ),
        rehearsed=limits([True] * len(copies)),
        usual_losses=(1 - rows.worst(estimate))[was_undamaged].round(4).tolist(),
        trees=[_as_data(each.tree_) for each in _fitted(rows, teaches).estimators_],
    )
    flagged = room < margin
    parts = (bad, ~bad & ~was_undamaged, was_undamaged)
    return forecast, Trial(
        float(np.abs(rows.dice - estimate)[teaches].mean()),
        float(np.abs(rows.dice - np.median(rows.dice[teaches]))[teaches].mean()),
        *(float(flagged[part].mean()) if part.any() else np.nan for part in parts),
    )


def _middle(values: np.ndarray) -> np.ndarray:
    """A range that holds a further value with a chance of at least 90%. It reaches further down than up, because
    expecting too much is the error that does harm."""
    low, high = np.maximum(np.array([0.03, 0.05]) - 1 / len(values), 0)
    return np.quantile(values, [low, 1 - high])


def _usual_dice(cases: Sequence[Reference], copies: Sequence[tuple[int, Copy]], target: str) -> dict[str, float]:
    """Of each class that the rehearsed masks show. A class that the model usually fails on gets a floor."""
    names = dict.fromkeys(name for _, copy in copies for name, found in copy.evidence.masks.classes.items() if found)
    usual = dict.fromkeys(names, 1.0)
    for name in names if target == "dice" else ():
        found = [
            each for each in cases if name in each.outcomes and each.evidence and each.evidence.masks.classes[name]
        ]
        usual[name] = max(float(np.median([each.outcomes[name].dice for each in found] or [0])), 0.2)
    return usual


def _undamaged(cases: Sequence[Reference], target: str) -> list[tuple[int, Copy]]:
    copies = []
    for number, case in enumerate(cases):
        if case.evidence and not case.empty and (case.outcomes or target == "agreement"):
            names, known = case.evidence.masks.classes, case.outcomes if target == "dice" else {}
            dice = {name: known[name].dice if known else 1.0 for name in names}
            ratios = {name: known[name].log_volume_ratio if known else 0.0 for name in names}
            copies.append((number, Copy(kind=_UNDAMAGED, evidence=case.evidence, dice=dice, log_volume_ratio=ratios)))
    return copies


def _rows(
    cases: Sequence[Reference], copies: Sequence[tuple[int, Copy]], usual: dict[str, float]
) -> tuple[Rows, list[dict[str, float]]]:
    """Also how unusual each copy's image is. A copy is compared with the other patients' cases, as a new scan is."""
    rows, images = [], []
    for number, (patient, copy) in enumerate(copies):
        others = [each.evidence for at, each in enumerate(cases) if at != patient and each.evidence and not each.empty]
        checks = run_checks(others, copy.evidence, ["soft_dice", FEATURES], is_member=True)
        images.append(
            {
                kind: max((each.deviations[-1] for each in checks if each.kind == kind), default=0)
                for kind in IMAGE_KINDS
            }
        )
        rows += [
            (row, copy.dice[name], copy.log_volume_ratio[name], usual[name], patient, copy.kind, number)
            for name, row in forecast_inputs(checks, usual).items()
        ]
    return Rows(*map(np.array, zip(*rows, strict=True))), images


def _fitted(rows: Rows, chosen: np.ndarray) -> ExtraTreesRegressor:
    trees = ExtraTreesRegressor(50, min_samples_leaf=3, max_features=0.6, max_leaf_nodes=80, random_state=0)
    return trees.fit(rows.inputs[chosen], (rows.dice / rows.usual)[chosen])


def _held_out_shares(rows: Rows, teaches: np.ndarray) -> np.ndarray:
    """Each row's estimate by trees that saw neither its patient nor its kind of damage."""
    patients, kinds = (np.unique(each, return_inverse=True)[1] % 4 for each in (rows.patient, rows.kind))
    shares = np.zeros(len(rows.dice))
    for patient, kind in itertools.product(range(4), repeat=2):
        if (held_out := (patients == patient) & (kinds == kind)).any():
            known = teaches & (patients != patient) & ((kinds != kind) | (rows.kind == _UNDAMAGED))
            shares[held_out] = _fitted(rows, known).predict(rows.inputs[held_out])
    return shares


def _as_data(tree: Any) -> Tree:
    leaf = tree.children_left < 0
    return Tree(
        input=np.where(leaf, -1, tree.feature).tolist(),
        value=np.where(leaf, tree.value.ravel(), tree.threshold).round(5).tolist(),
        left=tree.children_left.tolist(),
        right=tree.children_right.tolist(),
    )
