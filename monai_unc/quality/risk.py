"""The estimate of each class's Dice from its scores, and the threshold that bounds the misses.

The *pool* is the calibration cases and the new case. A linear regression estimates each member's `log_odds`. It starts
from the built-in weights, and the labelled members move it towards the task at hand. A class's *margin* says how far
its estimate lies on the bad side of the lowest acceptable Dice, and its risk rises with that.

A limit on the volume or the distance is turned into the Dice that typically goes with it. That is rough, but it only
orders the masks: the threshold follows from which calibration masks really broke a limit.
"""

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import NamedTuple

import numpy as np
from scipy.special import logit

from monai_unc.quality.built_in import Weights, log_odds, log_score
from monai_unc.quality.checks import Check, usually_present
from monai_unc.quality.evidence import Evidence, patient_shares
from monai_unc.quality.limits import MIN_DICE, Limits

#: A model seldom brings a class to `MIN_DICE` if it does so for a smaller share of the masks.
_SELDOM = 1 / 3
#: With more classes than this, one or another of those near `MIN_DICE` would be under it in nearly every scan.
_MANY_CLASSES = 10
#: A class with a lower median Dice has failed, and keeps its limit. Among many classes, some are tiny and reach less.
_FAILED, _FAILED_AMONG_MANY = 0.5, 0.4
#: No limit is lowered further than this, because such a mask is bad for any purpose.
_LOWEST_LIMIT = 0.3

#: The regression's inputs. Each is the change of a `log_score` from the class's median in the pool.
INPUTS = ("pairwise_dice", "soft_dice", "ape")

#: A model can be sure of a mask that is plainly wrong. Beyond these deviations it counts as bad, whatever its scores.
ALARMS = {"size": 5.0, "shape": 5.0, "displaced": 5.0, "cut_off": 6.0, "pieces": 9.0}
#: The margin of a class that is missing, and that of a class which the calibration masks do not have.
_MISSING, _UNEXPECTED = 3.0, 0.5

#: A volume error is typically this multiple of a mask's odds, and a distance that of its odds times its radius.
_VOLUME_PER_ODDS, _DISTANCE_PER_ODDS = 0.7, 2.0
#: Both scatter more widely than the Dice, so their margins count only by this factor.
_UNIT_MARGIN = 0.4

#: How firmly the built-in weights hold against the labels, each as the number of typical masks that it is worth.
_FIRM_SCORE, _FIRM_OFFSET, _FIRM_CLASS = 1.0, 0.25, 1.5
#: A Dice outside this range teaches no more than one at its end, so no single mask can pull the regression far.
TAUGHT = log_odds(0.99), log_odds(0.1)


def lowered_min_dice(dice: Mapping[str, Sequence[float]]) -> dict[str, float]:
    """Choose a lower Dice than `MIN_DICE` for the classes that would otherwise make nearly every mask a bad one.

    It lies clearly under what the model usually achieves for the class, so that it still marks a failure. A class on
    which the model usually fails gets none.

    Args:
        dice: by class, that of each labelled mask that has the class or should have it.
    """
    has_many = len(dice) > _MANY_CLASSES
    lowered = {}
    for name, values in dice.items():
        if len(values) and (has_many or np.mean(np.greater_equal(values, MIN_DICE)) < _SELDOM):
            usual = np.median(values)
            spread = 1.4826 * np.median(np.abs(np.subtract(values, usual)))
            lowest = min(0.8 * usual, usual - (4 if has_many else 1) * spread)
            if lowest < MIN_DICE and usual >= (_FAILED_AMONG_MANY if has_many else _FAILED):
                lowered[name] = max(math.floor(20 * lowest) / 20, _LOWEST_LIMIT)
    return lowered


@dataclass(frozen=True, eq=False)
class Pool:
    """What is known of each class of each member without any label. Arrays are ``(members, classes)``.

    Attributes:
        present: whether the member's mask has the class.
        inputs: with `INPUTS` along a third axis.
        usual: by score, each class's median `log_score`, ``(classes,)``.
        alarms: a margin that holds whatever the regression says. It is minus infinity where there is none.
        radii: how far the mask reaches from its centre in mm, or 1 if it lacks the class.
    """

    names: list[str]
    present: np.ndarray
    inputs: np.ndarray
    usual: dict[str, np.ndarray]
    alarms: np.ndarray
    radii: np.ndarray

    @classmethod
    def of(cls, members: Sequence[Evidence], checks: Sequence[Check]) -> "Pool":
        """Gather the checks that `run_checks` made of these members."""
        names = list(dict.fromkeys(name for member in members for name in member.masks.classes))
        present = np.array([[bool(member.masks.classes.get(name)) for name in names] for member in members])
        measured = {key: np.full(present.shape, np.nan) for key in (*INPUTS, *ALARMS)}
        columns: dict[str | None, int] = {name: column for column, name in enumerate(names)}
        for check in checks:
            if check.kind == "unstable" and check.measure in INPUTS:
                measured[check.measure][:, columns[check.class_name]] = log_score(check.measure, check.values)
            elif check.kind in ALARMS:  # a class's place is checked in two ways, of which the worse counts
                largest = measured[check.kind][:, columns[check.class_name]]
                np.fmax(largest, check.deviations, out=largest)
        usual = {name: np.ma.median(np.ma.masked_invalid(measured[name]), axis=0).filled(np.nan) for name in INPUTS}
        inputs = [measured[name] - usual[name] for name in INPUTS]
        alarms = np.max([_alarm(measured[kind], limit) for kind, limit in ALARMS.items()], axis=0)
        alarms = np.maximum(np.where(present, alarms, -np.inf), _by_presence(members, names, present))
        radii = np.array([[member.masks.radius(name) or 1 for name in names] for member in members])
        return cls(names, present, np.nan_to_num(np.stack(inputs, axis=-1)), usual, alarms, radii)

    def built_in_estimates(self, weights: Weights, *, scores_are_on_scale: bool) -> np.ndarray:
        """Estimate the `log_odds` without labels: that of the class's typical mask, plus this mask's change."""
        typical = weights.estimate(self.usual) if scores_are_on_scale else weights.typical
        changes = [weights.changes[name] for name in INPUTS]
        return np.nan_to_num(typical, nan=weights.typical) + self.inputs @ changes


def _alarm(deviations: np.ndarray, limit: float) -> np.ndarray:
    """Give a margin of 0 at the limit. Among many classes some always stand out, so the limit rises with the pool's."""
    deviations = np.nan_to_num(deviations)
    limit = max(limit, 1.5 * float(np.quantile(deviations.max(axis=1), 0.85)))
    return np.where(deviations >= limit, np.log(np.maximum(deviations, limit) / limit), -np.inf)


def _by_presence(members: Sequence[Evidence], names: Sequence[str], present: np.ndarray) -> np.ndarray:
    """Give margins to the classes that a mask lacks, which have no scores, and to those that it should not have.

    A class that comes and goes, such as a lesion, was more likely missed if it is common, or if some sample found it.
    """
    asked = np.array([[name in member.masks.classes for name in names] for member in members])  # MedSAM's boxes vary
    agreement = [[member.class_scores.get(name, {}).get("pairwise_dice") for name in names] for member in members]
    absent = asked & ~present
    not_empty = present.sum(axis=1) > 0
    having, lacking = present.sum(axis=0), absent[not_empty].sum(axis=0)
    chance = 0.01 + 0.15 * (having / np.maximum(having + lacking, 1)) ** 2 + 0.2 * (np.array(agreement, float) < 1)
    is_missing = usually_present(having, lacking) | ~not_empty[:, None]  # an empty mask is always flagged
    margins = np.where(is_missing, _MISSING, 0.3 * logit(chance))
    is_unexpected = present & (having == 1) & (lacking >= 8)
    return np.select([absent, is_unexpected], [margins, _UNEXPECTED], -np.inf)


class DiceEstimate(NamedTuple):
    """For each class of one member, its `log_odds`, and by what factor the error of that exceeds the usual one."""

    odds: np.ndarray
    widening: np.ndarray

    def shifted(self, step: float) -> "DiceEstimate":
        return DiceEstimate(self.odds + step, self.widening)


class Regression:
    """Ridge regression of the labelled members' `log_odds` towards the built-in estimates, with an offset by class.

    Args:
        built_in: from `Pool.built_in_estimates`.
        dice: ``(members, classes)``, NaN without labels.
        was_bad: for each member, whether its labels or its readers found its mask bad; None if it has neither.
        patients: of each member.
    """

    def __init__(
        self,
        pool: Pool,
        built_in: np.ndarray,
        dice: np.ndarray,
        was_bad: Sequence[bool | None],
        patients: Sequence[Hashable],
        limits: Limits,
    ) -> None:
        count, classes = pool.present.shape
        offsets = np.broadcast_to(np.c_[np.ones(classes), np.eye(classes)], (count, classes, classes + 1))
        self._pool, self.built_in, self._patients = pool, built_in, list(patients)
        self._design = np.concatenate([pool.inputs, offsets], axis=-1) * pool.present[..., None]
        self._teaches = np.isfinite(dice) & pool.present
        self._errors = np.where(self._teaches, np.clip(log_odds(dice), *TAUGHT) - built_in, 0)
        self._limits = log_odds(np.array([limits.min_dice_of(name) for name in pool.names]))
        volume, distance = (
            np.array([limit.get(name, np.inf) for name in pool.names])
            for limit in (limits.max_volume_error, limits.max_distance)
        )
        self._unit_limits = np.log(np.minimum(volume / _VOLUME_PER_ODDS, distance / _DISTANCE_PER_ODDS / pool.radii))
        #: The best that a bad class can be. One that breaks a limit in the user's units may have any Dice.
        self._best_if_bad = np.where(np.isfinite(np.minimum(volume, distance)), -np.inf, self._limits).clip(*TAUGHT)
        self.has_dice = bool(np.isfinite(dice).any())
        #: Which members have labels or were read, and which of those have a bad mask.
        self.labelled = np.array([answer is not None for answer in was_bad])
        self.bad = np.array(was_bad, bool)
        #: Each labelled member's share of its patient, and 0 for the others.
        self.shares = np.zeros(count)
        self.shares[self.labelled] = patient_shares(list(compress(patients, self.labelled)))
        firmness = [_FIRM_SCORE] * len(INPUTS) + [_FIRM_OFFSET] + [_FIRM_CLASS] * classes
        gram, self._moment = self._sums(np.arange(count))
        self._gram = gram + np.diag(firmness)

    def _sums(self, members: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return what these members add to the two sides of the normal equations."""
        taught = self._teaches[members]
        rows = self._design[members][taught]
        return rows.T @ rows, rows.T @ self._errors[members][taught]

    def estimate(self, member: int, *, beside: int | None = None) -> DiceEstimate:
        """Estimate a member's classes without the labels of its own patient.

        Args:
            beside: a member without labels, which is supposed to have a bad mask and joins the regression. Its Dice
                is not known, so each estimate is the lowest that any such Dice would lead to.
        """
        if not self.has_dice:
            return DiceEstimate(self.built_in[member], np.ones(len(self._limits)))
        same_patient = np.flatnonzero([patient == self._patients[member] for patient in self._patients])
        patient_gram, patient_moment = self._sums(same_patient)
        rows = self._design[member]
        joining = self._design[:0, 0] if beside is None else self._design[beside]
        influence = np.linalg.solve(self._gram - patient_gram + joining.T @ joining, rows.T).T
        odds = self.built_in[member] + influence @ (self._moment - patient_moment)
        if beside is not None:
            odds += self._least_pull(influence @ joining.T, beside)
        return DiceEstimate(odds, np.sqrt(1 + np.sum(influence * rows, axis=1)))

    def _least_pull(self, pull: np.ndarray, member: int) -> np.ndarray:
        """Return the least that a bad mask of this member can add to each estimate, given each class's ``pull``."""
        best, worst = (end - self.built_in[member] for end in TAUGHT)
        being_bad = np.maximum(pull, 0) * (self._best_if_bad - TAUGHT[0])
        return np.minimum(pull * best, pull * worst).sum(axis=1) + being_bad.min(axis=1)

    def errors(self, member: int, estimate: DiceEstimate) -> np.ndarray:
        """Return how far the estimates of a member's labelled classes were off, in units of their widening."""
        errors = (self.built_in[member] + self._errors[member] - estimate.odds) / estimate.widening
        return errors[self._teaches[member]]

    def margins(self, member: int, estimate: DiceEstimate, unit_shift: float = 0.0) -> np.ndarray:
        """Return each class's margin: at least its alarm, and minus infinity if the model was not asked for it."""
        by_units = _UNIT_MARGIN * (estimate.odds + unit_shift - self._unit_limits[member])
        beyond = np.maximum(estimate.odds - self._limits, by_units)
        estimated = np.where(self._pool.present[member], beyond / estimate.widening, -np.inf)
        return np.maximum(estimated, self._pool.alarms[member])

    def threshold(self, new: int, miss_rate: float) -> float:
        """Find the lowest margin at which the new member must be flagged to keep the miss rate.

        This is full conformal risk control. Had the new member a bad mask, its margin would be exchangeable with those
        of the bad calibration masks, each estimated beside it. `estimate` gives a lower bound of those.
        """
        bad = np.flatnonzero(self.bad).tolist()
        margins = [self.margins(member, self.estimate(member, beside=new)).max() for member in bad]
        return miss_threshold(margins, self.shares[self.bad], allowed_misses(miss_rate, self.shares.sum()))


def allowed_misses(miss_rate: float, patients: float) -> float:
    """Return how many calibration patients may pass with a bad mask; negative if they are too few for the rate."""
    return miss_rate * (patients + 1) - 1 + 1e-9


def miss_threshold(margins: Sequence[float] | np.ndarray, shares: np.ndarray, allowed: float) -> float:
    """Find the lowest margin of a bad mask that must not pass, if no more than ``allowed`` patients' worth may."""
    order = np.argsort(margins)
    must_not_pass = np.asarray(margins)[order][np.cumsum(shares[order]) > allowed]
    return float(must_not_pass[0]) if len(must_not_pass) else np.inf
