"""What makes a class's mask bad: a low Dice, or in the user's own units a wrong volume or a distant surface."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from pydantic import BaseModel, PositiveFloat

from monai_unc.errors import UncertaintyError, first_few

#: A mask is bad if a class has a lower Dice, unless a policy says otherwise.
MIN_DICE = 0.7
#: For each kind of limit, the number that it must stay under, and what its option takes.
_OPTIONS = {
    "min_dice": (1, "one Dice between 0 and 1 and any for single classes, such as 0.7,tumour=0.5"),
    "max_volume_error": (1, "one share between 0 and 1 and any for single classes, such as 0.15,tumour=0.3"),
    "max_distance": (math.inf, "one number of mm and any for single classes, such as 5,liver=10"),
}


class Outcome(BaseModel):
    """How one class of a mask compares with its labels, or with its correction.

    Attributes:
        distance: the 95th percentile of the distances between their surfaces, if that was measured.
    """

    dice: float
    log_volume_ratio: float
    distance: float | None = None

    @classmethod
    def of(cls, dice: float, true_voxels: float, voxels: float, distance: float | None = None) -> "Outcome":
        """Each volume has one voxel added, so that either may be empty."""
        return cls(dice=dice, log_volume_ratio=math.log1p(true_voxels) - math.log1p(voxels), distance=distance)


class Limits(BaseModel):
    """By class, the limits within which its mask is good. A class without an entry has only `MIN_DICE`.

    Attributes:
        max_volume_error: as a share of the true volume.
        max_distance: for `Outcome.distance`, in mm, or in pixels for a picture.
    """

    min_dice: dict[str, float] = {}
    max_volume_error: dict[str, PositiveFloat] = {}
    max_distance: dict[str, PositiveFloat] = {}

    @property
    def has_units(self) -> bool:
        return bool(self.max_volume_error or self.max_distance)

    def min_dice_of(self, name: str) -> float:
        return self.min_dice.get(name, MIN_DICE)

    def is_bad(self, name: str, outcome: Outcome) -> bool:
        """Whether a class's mask breaks a limit. A distance that nobody measured is too far, if the masks differ."""
        distance = outcome.distance
        if distance is None:
            distance = math.inf if outcome.dice < 1 else 0
        return (
            outcome.dice < self.min_dice_of(name)
            or abs(math.expm1(-outcome.log_volume_ratio)) > self.max_volume_error.get(name, math.inf)
            or distance > self.max_distance.get(name, math.inf)
        )

    def in_units(self, name: str, *, flat: bool) -> list[str]:
        """Word what makes a class's mask bad beside its Dice. ``flat`` says that the scans are pictures."""
        volume, distance = self.max_volume_error.get(name), self.max_distance.get(name)
        return [
            *([f"a volume error over {100 * volume:g}%"] if volume else []),
            *([f"a surface distance over {distance:g} {'pixels' if flat else 'mm'}"] if distance else []),
        ]


@dataclass(frozen=True)
class AskedLimits:
    """The limits as the user gave them to ``--min-dice``, ``--max-volume-error`` and ``--max-distance``."""

    min_dice: str | float | None = None
    max_volume_error: str | float | None = None
    max_distance: str | float | None = None

    def read(self, classes: Sequence[str], usual: Limits | None = None) -> Limits:
        """Read the limits for these classes. Those that the user gave none have the ``usual`` ones."""
        usual = usual or Limits()
        return Limits(**{kind: getattr(usual, kind) | _read(kind, getattr(self, kind), classes) for kind in _OPTIONS})


def _read(kind: str, given: str | float | None, classes: Sequence[str]) -> dict[str, float]:
    """Read one option, such as ``0.7,tumour=0.5``, as a limit for each class that it covers."""
    option, (most, takes) = f"--{kind.replace('_', '-')}", _OPTIONS[kind]
    by_name = {name.casefold(): name for name in classes}
    general: list[float] = []
    named: dict[str, float] = {}
    for part in filter(str.strip, str("" if given is None else given).split(",")):
        name, equals, number = (text.strip() for text in part.rpartition("="))
        if equals and name.casefold() not in by_name:
            raise UncertaintyError(f"{option} names {name!r}, but the classes are {first_few(classes)}.")
        try:
            limit = float(number)
        except ValueError:
            limit = math.nan
        if not 0 < limit < most or (general and not equals):
            raise UncertaintyError(f"{option} is {given!r}, but takes {takes}.")
        if equals:
            named[name if name in classes else by_name[name.casefold()]] = limit
        else:
            general.append(limit)
    return {name: limit for limit in general for name in classes} | named
