"""What a bad mask is: for each class, the Dice under which it counts as one."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from monai_unc.errors import UncertaintyError
from monai_unc.policy.stored import MIN_DICE
from monai_unc.runs.records import examples

#: A model seldom brings a class to `MIN_DICE` if it does so for a smaller share of the masks.
_SELDOM = 1 / 3
#: With more classes than this, one or another of those near `MIN_DICE` would be under it in nearly every scan.
_MANY_CLASSES = 10


def read_min_dice(given: str | float | None, classes: Sequence[str]) -> dict[str, float]:
    """Read ``--min-dice``, such as ``0.7,tumour=0.5``, as a Dice for each class that it covers."""
    by_name = {name.casefold(): name for name in classes}
    general: list[float] = []
    named: dict[str, float] = {}
    for part in filter(str.strip, str("" if given is None else given).split(",")):
        name, equals, number = (text.strip() for text in part.rpartition("="))
        if equals and name.casefold() not in by_name:
            raise UncertaintyError(f"--min-dice names {name!r}, but the model's classes are {examples(classes)}.")
        try:
            dice = float(number)
        except ValueError:
            dice = math.nan
        if not 0 < dice < 1 or (general and not equals):
            raise UncertaintyError(
                f"--min-dice is {given!r}, but takes one Dice between 0 and 1 and any for single classes, "
                "such as 0.7,tumour=0.5."
            )
        if equals:
            named[name if name in classes else by_name[name.casefold()]] = dice
        else:
            general.append(dice)
    return {name: dice for dice in general for name in classes} | named


def lowered_min_dice(dice: Mapping[str, Sequence[float]]) -> dict[str, float]:
    """Choose a lower Dice than `MIN_DICE` for the classes that would otherwise make nearly every mask a bad one.

    It lies clearly under what the model usually achieves for the class, so that it still marks a failure.

    Args:
        dice: by class, that of each labelled mask that has the class or should have it.
    """
    has_many, lowered = len(dice) > _MANY_CLASSES, {}
    for name, values in dice.items():
        if len(values) and (has_many or np.mean(np.greater_equal(values, MIN_DICE)) < _SELDOM):
            usual = np.median(values)
            spread = 1.4826 * np.median(np.abs(np.subtract(values, usual)))
            lowest = min(0.8 * usual, usual - (4 if has_many else 1) * spread)
            if lowest < MIN_DICE:
                lowered[name] = max(math.floor(20 * lowest), 0) / 20
    return lowered
