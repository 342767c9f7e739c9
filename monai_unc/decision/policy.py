"""A policy: the calibration cases' evidence, and the rule that compares a new case with it."""

import hashlib
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, Self

import numpy as np
from pydantic import BaseModel, Field, model_validator

from monai_unc.decision import outliers, quality
from monai_unc.errors import UncertaintyError
from monai_unc.measures.summary import SCORES
from monai_unc.runs.folder import RunFolder
from monai_unc.runs.layout import POLICY_FILE, REPORT_FILE, RUN_FILE, TABLE_FILE
from monai_unc.runs.ledger import Owner, in_the_way
from monai_unc.runs.records import (
    CaseRecord,
    ClassRecord,
    ModelRecord,
    Provenance,
    Record,
    differences,
)
from monai_unc.runs.saved import read_features

FEATURES = "feature_distance"

_UNFAMILIAR = {
    "encoder": "the way the network responds to it",
    "spectrum": "its sharpness, noise or ghosting",
    "picture": "its grain at full size",
}


def check_scores(names: Sequence[str]) -> None:
    for name in names or [""]:
        if name not in (*SCORES, FEATURES):
            raise UncertaintyError(f"There is no score {name!r}; choose from {', '.join(SCORES)}, {FEATURES}.")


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
        orientations: the calibration scans' axis orders.
    """

    false_alarm: float = Field(gt=0, lt=1)
    scores: list[str] = Field(min_length=1)
    model: ModelRecord
    recipe: dict[str, Any]
    orientations: list[str]
    cases: list[Reference] = Field(min_length=1)

    @model_validator(mode="after")
    def _check_scores(self) -> Self:
        check_scores(self.scores)
        return self

    @cached_property
    def sha256(self) -> str:
        return hashlib.sha256(self.model_dump_json().encode()).hexdigest()

    def check(self, run: Provenance) -> None:
        """Scores of another model or recipe are on another scale."""
        if changes := differences(self, run):
            raise UncertaintyError(
                f"The policy was calibrated with another model or recipe ({changes}); use the same, or calibrate again."
            )

    def judge(self, record: CaseRecord, features: Mapping[str, np.ndarray]) -> CaseRecord:
        """The record with this policy's flag in the place of any earlier one. Failed and empty cases stay flagged."""
        # A calibration case is compared with the others, not with itself.
        others = [each for each in self.cases if each.input_sha256 != record.input_sha256 or not each.input_sha256]
        scores = {name: record.scores.get(name) for name in SCORES} | dict.fromkeys([FEATURES, "extremity", "p_value"])
        reasons: list[str] = []
        if record.status == "ok":
            verdict, reasons = self._compare(record, features, others)
            scores |= verdict
        if record.orientation and not self.model.reorients and record.orientation not in self.orientations:
            reasons.append(
                f"The scan is stored as {record.orientation} and the calibration scans as "
                f"{' or '.join(self.orientations)}, and the model does not reorient its input."
            )
        classes = {name: _with_expectation(name, each, record, others) for name, each in record.classes.items()}
        changes = {"scores": scores, "classes": classes, "policy_sha256": self.sha256}
        review = record.status != "ok" or bool(reasons)
        return record.model_copy(update=changes | {"review": review, "reasons": [*reasons, *record.notes]})

    def judge_saved(self, folder: RunFolder, record: CaseRecord) -> CaseRecord:
        return self.judge(record, read_features(folder.saved_file(record.case)) if record.status == "ok" else {})

    def check_room(self, folder: RunFolder) -> None:
        """Refuse a folder in which another file of the user's stands where the policy's copy goes."""
        if folder.owner(folder.path / POLICY_FILE) is Owner.USER and not self._has_copy(folder):
            raise in_the_way(folder.path / POLICY_FILE)

    def _has_copy(self, folder: RunFolder) -> bool:
        copy = Policy.load_if_whole(folder.path / POLICY_FILE)
        return copy is not None and copy.sha256 == self.sha256

    def apply(self, folder: RunFolder) -> None:
        """Flag a locked folder's saved cases anew, and keep a copy of the policy there."""
        run = folder.run_record()
        self.check(run)
        self.check_room(folder)
        judged = [self.judge_saved(folder, each) for each in folder.records() if each.policy_sha256 != self.sha256]
        # In this order, an interruption leaves no outdated flags on show, and the next report finishes the job.
        folder.remove(TABLE_FILE, REPORT_FILE)
        if not self._has_copy(folder):
            folder.save(folder.path / POLICY_FILE, self)
        folder.save(folder.path / RUN_FILE, run.model_copy(update={"policy_sha256": self.sha256}))
        for record in judged:
            folder.save(folder.record_file(record.case), record)

    def _compare(
        self, record: CaseRecord, features: Mapping[str, np.ndarray], others: list[Reference]
    ) -> tuple[dict[str, float | None], list[str]]:
        scored = [each for each in others if not each.empty]
        sampled = {
            name: outliers.score_extremity(name, [*(each.scores.get(name) for each in scored), record.scores.get(name)])
            for name in self.scores
            if name != FEATURES
        }
        unfamiliar = unfamiliarity(scored, features) if FEATURES in self.scores else {}
        extremity = np.max(
            [np.full(len(scored) + 1, -outliers.UNDEFINED), *sampled.values(), *unfamiliar.values()], axis=0
        )

        def p_value(values: np.ndarray) -> float:
            return outliers.p_value(values[-1], extremity[:-1], len(others) - len(scored))

        reasons = [
            _unstable(name, record.scores.get(name), [each.scores.get(name) for each in scored])
            for name, values in sampled.items()
            if p_value(values) <= self.false_alarm
        ]
        if odd := [_UNFAMILIAR[name] for name, values in unfamiliar.items() if p_value(values) <= self.false_alarm]:
            reasons.append(
                f"The image is unfamiliar: it differs from the calibration scans in {', and in '.join(odd)}."
            )
        distance = max((float(values[-1]) for values in unfamiliar.values()), default=None)
        return {FEATURES: distance, "extremity": float(extremity[-1]), "p_value": p_value(extremity)}, reasons


def unfamiliarity(scored: list[Reference], features: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """Blocks of unequal length, as of grey and colour pictures in one cohort, cannot be compared."""
    blocks = {
        name: np.array([*(each.features[name] for each in scored), values], dtype=np.float32).astype(float)
        for name, values in features.items()
        if all(len(each.features.get(name, ())) == len(values) for each in scored)
    }
    return outliers.feature_extremities(blocks)


def _unstable(name: str, value: float | None, calibration: list[float | None]) -> str:
    defined = [each for each in calibration if each is not None]
    if value is None or not defined:
        return f"The mask is unstable: {name} could not be computed."
    return (
        f"The mask is unstable: {name} is {value:.3f}, where calibration cases had {min(defined):.3f} to "
        f"{max(defined):.3f}, and typically {np.median(defined):.3f}."
    )


def _with_expectation(name: str, found: ClassRecord, record: CaseRecord, others: list[Reference]) -> ClassRecord:
    known = [each.outcomes[name] for each in others if name in each.outcomes]
    expected = None
    if len(known) >= quality.FEWEST_LABELLED:
        outcomes = np.array([(each.dice, each.log_volume_ratio) for each in known])
        expected = quality.expect(found, record.voxel_ml, [each.predictors for each in known], outcomes)
    return found.model_copy(update={"expected": expected})
