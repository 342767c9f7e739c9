"""A policy: the calibration cases' evidence, as plain data."""

import hashlib
from functools import cached_property
from typing import Any, Self

from pydantic import BaseModel, Field, PrivateAttr, field_validator
from pydantic_core import to_json

from monai_unc.measures.summary import SCORES
from monai_unc.runs.records import SEAL, ModelRecord, Record

FEATURES = "feature_distance"


class Outcome(BaseModel):
    """One class of a labelled calibration case."""

    predictors: list[float | None]
    dice: float
    log_volume_ratio: float


class Reference(BaseModel):
    """One calibration case. It is known by its file's hash only, so a policy holds no name or path."""

    input_sha256: str | None
    empty: bool
    scores: dict[str, float | None]
    features: dict[str, list[float]]
    outcomes: dict[str, Outcome] = {}


class Policy(Record):
    """
    Attributes:
        false_alarm: the share of ordinary cases that may be flagged.
        scores: what is compared; they share that one rate.
        pipeline_sha256: as in `Provenance`.
        orientations: the calibration scans' axis orders.
    """

    false_alarm: float = Field(gt=0, lt=1)
    scores: list[str] = Field(min_length=1)
    model: ModelRecord
    recipe: dict[str, Any]
    pipeline_sha256: str | None = None
    orientations: list[str]
    cases: list[Reference] = Field(min_length=1)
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

    def _content(self) -> dict[str, Any]:
        """What was stored, so that neither a migration nor a new field changes the policy's hash."""
        return self._stored or self.model_dump(mode="json")

    def as_text(self) -> str:
        return to_json(self._content(), indent=2).decode()

    @cached_property
    def sha256(self) -> str:
        return hashlib.sha256(to_json(self._content())).hexdigest()
