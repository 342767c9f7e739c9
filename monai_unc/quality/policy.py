"""A policy: what `calibrate` has learnt of a model, as plain data."""

import hashlib
from collections.abc import Mapping
from functools import cached_property
from typing import Any, ClassVar, Self

from pydantic import AwareDatetime, Field, PrivateAttr, field_validator, model_validator
from pydantic_core import to_json

from monai_unc.errors import UncertaintyError
from monai_unc.files import hash_json
from monai_unc.metrics.scores import SCORES
from monai_unc.quality.evidence import (
    FEATURES,
    ErrorModel,
    ErrorScale,
    LesionWeights,
    Reference,
    RiskModel,
    fails_mostly,
)
from monai_unc.quality.fitting.reading_plan import fit_stored_cases
from monai_unc.quality.limits import Limits
from monai_unc.records.migration import differences, migrate_policy
from monai_unc.records.results import POLICY_FORMAT, SEAL, CaseRecord, ModelRecord, Provenance, Record


class Policy(Record):
    """What `calibrate` has learnt of a model on ordinary scans, by which new cases are judged.

    Attributes:
        false_alarm: the share of ordinary scans that may be called unfamiliar, or that the plain rule may flag.
        scores: what is compared.
        orientations: the calibration scans' axis orders.
        risk, shape_side: the risk model, and how finely shapes are kept. The plain rule has neither.
        error_model: what the labels taught about where a mask is wrong.
        lesion_weights: for each class that comes in pieces by the labels, the weights of `Pieces.inputs`.
        given_masks: whether the calibration masks came from elsewhere, and not from the model.
        structures: the classes that alone it judges, or None for all.
    """

    format_version: int = POLICY_FORMAT
    false_alarm: float = Field(gt=0, lt=1)
    scores: list[str] = Field(min_length=1)
    model: ModelRecord
    recipe: dict[str, Any]
    orientations: list[str]
    shape_side: int | None = Field(default=None, ge=1, le=64)
    cases: list[Reference] = Field(min_length=1)
    risk: RiskModel | None = None
    error_model: ErrorScale | ErrorModel | None = None
    lesion_weights: dict[str, LesionWeights] = Field(default_factory=dict)
    given_masks: bool = False
    structures: list[str] | None = Field(default=None, min_length=1)
    time: AwareDatetime | None = None
    newest_format: ClassVar[int] = POLICY_FORMAT
    #: The file's content, and the hash of the policy that it opened as.
    _stored: tuple[dict[str, Any], str] | None = PrivateAttr(default=None)

    @field_validator("scores")
    @classmethod
    def _known_scores(cls, names: list[str]) -> list[str]:
        if unknown := set(names) - {*SCORES, FEATURES}:
            raise ValueError(min(unknown))
        return names

    @model_validator(mode="after")
    def _is_of_one_kind(self) -> Self:
        if len({self.risk is None, self.shape_side is None, *(case.evidence is None for case in self.cases)}) > 1:
            raise ValueError("risk")
        return self

    @classmethod
    def from_stored(cls, stored: dict[str, Any]) -> Self:
        policy = super().from_stored(migrate_policy(stored, fit_stored_cases))
        content = {key: value for key, value in stored.items() if key != SEAL}
        policy._stored = content, hash_json(policy.model_dump(mode="json"))
        return policy

    @property
    def axis_order(self) -> str | None:
        """The axis order that new scans are brought to, if the model would take them as they are stored."""
        shared = self.shape_side and len(self.orientations) == 1 and not self.model.reorients
        return self.orientations[0] if shared else None

    @property
    def model_fails(self) -> bool:
        """Whether most labelled calibration masks were bad. Such a policy passes no mask."""
        return fails_mostly(self.cases, limits_under(self))

    def other_cases(self, record: CaseRecord) -> list[Reference]:
        """Select the calibration cases that a case is compared with.

        If it is a calibration case itself, those are the other patients' only.
        """
        same = [case for case in self.cases if case.is_the_scan_of(record)]
        patients = {case.patient for case in same} - {None}
        return [
            case for case in self.cases if case.patient not in patients and not any(case is match for match in same)
        ]

    def _content(self) -> dict[str, Any]:
        """Return an unchanged policy as it was stored, so that neither a migration nor a new field changes its hash."""
        content = self.model_dump(mode="json")
        return self._stored[0] if self._stored and self._stored[1] == hash_json(content) else content

    def model_copy(self, *, update: Mapping[str, Any] | None = None, deep: bool = False) -> Self:
        """Copy the policy without what was cached of it, such as its hash."""
        copy = super().model_copy(update=update, deep=deep)
        for cached in copy.__dict__.keys() - type(self).model_fields.keys():
            del copy.__dict__[cached]
        return copy

    def as_text(self) -> str:
        return to_json(self._content(), indent=2).decode()

    @cached_property
    def sha256(self) -> str:
        """The hash by which runs know the policy. Calibrating again with the same outcome gives the same one."""
        content = {key: value for key, value in self._content().items() if key != "time"}
        return hashlib.sha256(to_json(content)).hexdigest()


def limits_under(policy: Policy | None) -> Limits:
    """Give the limits by which a mask is bad, with or without a policy."""
    return policy.risk if policy and policy.risk else Limits()


def check_policy_fits(policy: Policy, run: Provenance) -> None:
    """Refuse a run of another model or recipe than the policy's, whose scores are on another scale."""
    if changes := differences(policy, run):
        raise UncertaintyError(
            f"The policy was calibrated with another model or recipe ({changes}); use the same, or calibrate again."
        )
