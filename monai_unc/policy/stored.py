"""A policy: the calibration cases' evidence, as plain data."""

import hashlib
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np
from pydantic import BaseModel, Field, PrivateAttr, field_validator
from pydantic_core import to_json

from monai_unc.measures.mask_measures import MaskMeasures
from monai_unc.measures.summary import SCORES
from monai_unc.policy.error_model import ErrorModel
from monai_unc.policy.forecast import Forecast
from monai_unc.runs.records import SEAL, CaseRecord, ModelRecord, Record

FEATURES = "feature_distance"
#: A shape is as ordinary as its mean overlap with this many of the most alike.
BEST_MATCHES = 3


class Outcome(BaseModel):
    """One class of a labelled calibration case."""

    predictors: list[float | None]
    dice: float
    log_volume_ratio: float


class Evidence(BaseModel):
    """What the checks see of one case.

    Attributes:
        matches: for each class, its shape's highest overlaps with those of the other calibration cases.
    """

    features: dict[str, list[float]]
    class_scores: dict[str, dict[str, float | None]]
    masks: MaskMeasures
    matches: dict[str, list[float]] = {}

    @classmethod
    def of(
        cls,
        features: Mapping[str, np.ndarray],
        class_scores: dict[str, dict[str, float | None]],
        masks: MaskMeasures,
    ) -> Self:
        return cls(features=as_lists(features), class_scores=class_scores, masks=masks)

    @classmethod
    def of_record(
        cls, record: CaseRecord, scores: Sequence[str], features: Mapping[str, np.ndarray], masks: MaskMeasures
    ) -> Self:
        names = [name for name in scores if name != FEATURES]
        return cls.of(
            features, {n: {name: each.score(name) for name in names} for n, each in record.classes.items()}, masks
        )


def as_lists(features: Mapping[str, np.ndarray]) -> dict[str, list[float]]:
    """With the shortest text that gives the same float32 again."""
    return {name: [float(str(each)) for each in values.astype(np.float32)] for name, values in features.items()}


class Reference(BaseModel):
    """One calibration case. It is known by its file's hash only, so a policy holds no name or path."""

    input_sha256: str | None
    empty: bool
    scores: dict[str, float | None]
    features: dict[str, list[float]]
    outcomes: dict[str, Outcome] = {}
    evidence: Evidence | None = None


class Policy(Record):
    """
    Attributes:
        false_alarm: the share of ordinary cases that may be flagged.
        scores: what is compared; they share that one rate.
        pipeline_sha256: as in `Provenance`.
        orientations: the calibration scans' axis orders.
        shape_side: how finely shapes are kept. Only a policy that checks each class has one; that is format 2.
        min_dice: the user's goal, which then decides in the place of the rate.
    """

    false_alarm: float = Field(gt=0, lt=1)
    scores: list[str] = Field(min_length=1)
    model: ModelRecord
    recipe: dict[str, Any]
    pipeline_sha256: str | None = None
    orientations: list[str]
    shape_side: int | None = Field(default=None, ge=1, le=64)
    min_dice: float | None = Field(default=None, gt=0, lt=1)
    cases: list[Reference] = Field(min_length=1)
    forecast: Forecast | None = None
    error_model: ErrorModel | None = None
    newest_format: ClassVar[int] = 2
    _stored: dict[str, Any] | None = PrivateAttr(default=None)

    @field_validator("scores")
    @classmethod
    def _known_scores(cls, names: list[str]) -> list[str]:
        if unknown := set(names) - {*SCORES, FEATURES}:
            raise ValueError(min(unknown))
        return names

    @classmethod
    def from_stored(cls, stored: dict[str, Any]) -> Self:
        policy = super().from_stored(stored)
        policy._stored = {key: value for key, value in stored.items() if key != SEAL}
        return policy

    @property
    def axis_order(self) -> str | None:
        """The one that new scans are brought to, if the model would take them as they are stored."""
        shared = self.shape_side and len(self.orientations) == 1 and not self.model.reorients
        return self.orientations[0] if shared else None

    def _content(self) -> dict[str, Any]:
        """What was stored, so that neither a migration nor a new field changes the policy's hash."""
        return self._stored or self.model_dump(mode="json")

    def as_text(self) -> str:
        return to_json(self._content(), indent=2).decode()

    @cached_property
    def sha256(self) -> str:
        return hashlib.sha256(to_json(self._content())).hexdigest()
