"""What a policy of format 2 holds about how good a mask is: a few dozen regression trees and their errors."""

from functools import cached_property
from typing import Literal, Self

import numpy as np
from pydantic import BaseModel, model_validator


class Tree(BaseModel):
    """Node 0 is the root. A node leads ``left`` if its ``input`` is at most its ``value``. A leaf has -1 there, and
    its ``value`` is the answer."""

    input: list[int]
    value: list[float]
    left: list[int]
    right: list[int]

    @model_validator(mode="after")
    def _leads_downwards(self) -> Self:
        rows = enumerate(zip(self.input, self.value, self.left, self.right, strict=True))
        if not all(at < 0 or node < min(ends) <= max(ends) < len(self.input) for node, (at, _, *ends) in rows):
            raise ValueError("tree")
        return self

    @cached_property
    def _arrays(self) -> list[np.ndarray]:
        return [np.array(each) for each in (self.input, self.value, self.left, self.right)]

    def predict(self, rows: np.ndarray) -> np.ndarray:
        inputs, values, left, right = self._arrays
        nodes = np.zeros(len(rows), int)
        while (inner := inputs[nodes] >= 0).any():
            goes_left = rows[np.arange(len(rows)), inputs[nodes]] <= values[nodes]
            nodes = np.where(inner, np.where(goes_left, left[nodes], right[nodes]), nodes)
        return values[nodes]


def error_scale(estimate: np.ndarray | float) -> np.ndarray | float:
    """The worse a mask is expected to be, the less is known of it."""
    return 1.05 - estimate


class Forecast(BaseModel):
    """
    Attributes:
        target: ``dice`` against labels; or without labels the ``agreement`` with the undamaged scan's mask.
        trees: their mean is a class's Dice as a share of its ``usual`` one.
        tolerated: for each class, the lowest estimate that passes.
        lowest, highest: of each of the trees' inputs in the rehearsal. Far beyond these, nothing is known.
        dice_errors, volume_errors: the ends of the 90% intervals, in units of `error_scale`.
        harmless, rehearsed: for each check of the image, the most deviations of a copy whose mask was still good,
            and of any copy.
        usual_losses: the largest estimated loss of each calibration case, made without knowing that patient.
    """

    target: Literal["dice", "agreement"]
    copies: int
    usual: dict[str, float]
    tolerated: dict[str, float]
    lowest: list[float]
    highest: list[float]
    dice_errors: tuple[float, float]
    volume_errors: tuple[float, float]
    harmless: dict[str, float]
    rehearsed: dict[str, float]
    usual_losses: list[float]
    trees: list[Tree]

    def shares(self, rows: np.ndarray) -> np.ndarray:
        return np.mean([tree.predict(rows) for tree in self.trees], axis=0)

    def has_seen(self, rows: np.ndarray) -> np.ndarray:
        """For each row, whether all its inputs lie within, or near, what the rehearsal showed."""
        low, high = np.array(self.lowest), np.array(self.highest)
        margin = 0.25 * (high - low) + 0.05
        return ((rows >= low - margin) & (rows <= high + margin)).all(axis=1)
