"""A policy as plain data: the calibration cases' evidence, the risk and error models, and the trees of format 2."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Annotated, Any, ClassVar, Literal, Self

import numpy as np
from pydantic import AwareDatetime, BaseModel, Field, PrivateAttr, field_validator, model_validator
from pydantic_core import to_json
from scipy.special import expit

from monai_unc.errors import UncertaintyError
from monai_unc.metrics.scores import SCORES
from monai_unc.metrics.shapes import MaskMeasures
from monai_unc.quality.built_in import Weights
from monai_unc.records.migration import differences
from monai_unc.records.results import POLICY_FORMAT, SEAL, CaseRecord, ModelRecord, Provenance, Record

#: What is known of a voxel for one class. `error_map.class_inputs` says what each is.
VOXEL_INPUTS = (
    *("inside", "doubt", "doubt_logit", "doubt_close", "doubt_around", "edge_close", "edge_around"),
    *("against_prior", "against_place", "has_prior", "misfit", "size", "class_doubt", "usual_doubt"),
)

#: The name under which the image's features count among a policy's scores.
FEATURES = "feature_distance"
#: A mask is bad if a class has a lower Dice, unless a policy says otherwise.
MIN_DICE = 0.7
#: A shape is as ordinary as its mean overlap with this many of the most alike.
BEST_MATCHES = 3


class ErrorModel(BaseModel):
    """A network with one hidden layer, which gives the chance that a voxel of a mask is wrong.

    ``hidden`` has a row for each of `VOXEL_INPUTS` and a last one of offsets. ``output`` ends in its offset too.
    A model that is not ``from_labels`` may only raise the samples' chances.
    """

    hidden: list[list[float]]
    output: list[float]
    from_labels: bool = True

    @model_validator(mode="after")
    def _fits_together(self) -> Self:
        if [len(row) + 1 for row in self.hidden] != [len(self.output)] * (len(VOXEL_INPUTS) + 1):
            raise ValueError("error_model")
        return self

    def chance(self, rows: np.ndarray) -> np.ndarray:
        """Return the chance that the mask is wrong about the class, for each row of `VOXEL_INPUTS`."""
        hidden, output = np.array(self.hidden, np.float32), np.array(self.output, np.float32)
        return expit(np.maximum(rows @ hidden[:-1] + hidden[-1], 0) @ output[:-1] + output[-1])


class Tree(BaseModel):
    """A regression tree, as lists with an entry for each node. Node 0 is the root.

    A node leads ``left`` if its ``input`` is at most its ``value``. A leaf's ``input`` is -1, and its ``value`` is the
    answer.
    """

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
        return [np.array(column) for column in (self.input, self.value, self.left, self.right)]

    def predict(self, rows: np.ndarray) -> np.ndarray:
        inputs, values, left, right = self._arrays
        nodes = np.zeros(len(rows), int)
        while (inner := inputs[nodes] >= 0).any():
            goes_left = rows[np.arange(len(rows)), inputs[nodes]] <= values[nodes]
            nodes = np.where(inner, np.where(goes_left, left[nodes], right[nodes]), nodes)
        return values[nodes]


def error_scale(estimate: np.ndarray | float) -> np.ndarray | float:
    """Return the unit of a `DiceRegressor`'s errors. The worse a mask is expected to be, the less is known of it."""
    return 1.05 - estimate


class DiceRegressor(BaseModel):
    """The trees by which a policy of format 2 estimates a class's Dice, as its rehearsal fitted them.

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
        """Estimate for each row a class's Dice as a share of its usual one."""
        return np.mean([tree.predict(rows) for tree in self.trees], axis=0)

    def has_seen(self, rows: np.ndarray) -> np.ndarray:
        """For each row, whether all its inputs lie within, or near, what the rehearsal showed."""
        low, high = np.array(self.lowest), np.array(self.highest)
        margin = 0.25 * (high - low) + 0.05
        return ((rows >= low - margin) & (rows <= high + margin)).all(axis=1)


#: One weight for each of `Pieces.inputs`.
LesionWeights = Annotated[list[float], Field(min_length=4, max_length=4)]


class Outcome(BaseModel):
    """How one class of a labelled calibration case compares with its labels."""

    predictors: list[float | None]
    dice: float
    log_volume_ratio: float


class Evidence(BaseModel):
    """What the checks see of one case.

    Attributes:
        matches: for each class, its shape's highest overlaps with those of the other calibration patients.
        patient: a number that the scans of one calibration patient share. None for a scan that stands alone.
    """

    features: dict[str, list[float]]
    class_scores: dict[str, dict[str, float | None]]
    masks: MaskMeasures
    matches: dict[str, list[float]] = {}
    patient: int | None = None

    def has_same_patient_as(self, other: "Evidence") -> bool:
        return self.patient is not None and self.patient == other.patient

    @classmethod
    def of_record(
        cls, record: CaseRecord, scores: Sequence[str], features: Mapping[str, np.ndarray], masks: MaskMeasures
    ) -> Self:
        """Gather a case's evidence, with the named scores of each class."""
        names = [name for name in scores if name != FEATURES]
        class_scores = {
            name: {score: class_record.score(score) for score in names} for name, class_record in record.classes.items()
        }
        return cls(features=as_lists(features), class_scores=class_scores, masks=masks)


def as_lists(features: Mapping[str, np.ndarray]) -> dict[str, list[float]]:
    """Convert features to lists of floats, each with the shortest text that gives the same float32 again."""
    return {name: [float(str(value)) for value in values.astype(np.float32)] for name, values in features.items()}


class Reference(BaseModel):
    """One calibration case. It is known by its file's hash only, so a policy holds no name or path.

    Attributes:
        outcomes: by class, how its mask compares with its labels.
        was_bad: what its readers found, if it has no labels and is part of a fair sample that was read; or what its
            labels say, if too few cases have any to keep their ``outcomes``.
    """

    input_sha256: str | None
    empty: bool
    scores: dict[str, float | None]
    features: dict[str, list[float]]
    outcomes: dict[str, Outcome] = {}
    was_bad: bool | None = None
    evidence: Evidence | None = None

    @property
    def patient(self) -> int | None:
        return self.evidence.patient if self.evidence else None

    @property
    def is_labelled(self) -> bool:
        return bool(self.outcomes) or self.was_bad is not None

    def is_bad(self, min_dice_of: Callable[[str], float]) -> bool | None:
        """Tell whether the mask was bad by its labels or its readers. None if it has neither."""
        if not self.outcomes:
            return self.was_bad
        # Version 0.4.0 lowered a limit to 0 where the model missed a class in most scans.
        return any(outcome.dice < (min_dice_of(name) or MIN_DICE) for name, outcome in self.outcomes.items())

    def is_the_scan_of(self, record: CaseRecord) -> bool:
        """Whether this calibration case is the record's scan.

        An image in memory has no file to know it by, but it has the very scores that its file had.
        """
        if record.files or self.empty:
            return bool(self.input_sha256) and self.input_sha256 == record.input_sha256
        pairs = np.array([(value, record.scores.get(name)) for name, value in self.scores.items()], dtype=float)
        return bool(np.allclose(pairs[:, 0], pairs[:, 1], rtol=1e-6, atol=0, equal_nan=True))


def count_patients(cases: Sequence[Reference]) -> int:
    numbers = [case.patient for case in cases]
    return numbers.count(None) + len(set(numbers) - {None})


def mostly(part: float, whole: float) -> bool:
    return bool(2 * part > whole + 1e-9)


def fails_mostly(cases: Sequence[Reference], min_dice_of: Callable[[str], float]) -> bool:
    """Tell whether most labelled masks were bad. A patient's scans together count as one."""
    answers: dict[object, list[bool]] = {}
    for case in cases:
        if (is_bad := case.is_bad(min_dice_of)) is not None:
            answers.setdefault(object() if case.patient is None else case.patient, []).append(is_bad)
    return mostly(sum(sum(of_patient) / len(of_patient) for of_patient in answers.values()), len(answers))


class RiskModel(BaseModel):
    """What a policy needs beside its cases to give a risk.

    Attributes:
        weights: the built-in ones of the release that made the policy, so that a later release gives the same flags.
        scores_are_on_scale: whether those were fitted under the policy's recipe.
        min_dice: by class, the Dice under which its mask is bad.
        miss_rate: the share of scans that may pass with a bad mask. None if too few patients had labels to promise it,
            or if the model fails.
        spread: the scale of the logistic distribution of the estimates' errors.
        volume_errors: for each class with enough labels, the ends of the 90% interval for the error of its log volume.
        volume_unit: what those are multiples of: `volume_scale`, or in earlier policies `error_scale`.
        review_shift: what the readers' decisions add to each estimate of the log odds, for the risk alone.
    """

    weights: Weights
    scores_are_on_scale: bool
    min_dice: dict[str, float]
    miss_rate: float | None = Field(default=None, gt=0, lt=1)
    spread: float = Field(gt=0)
    volume_errors: dict[str, tuple[float, float]] = {}
    volume_unit: Literal["scores", "expected_dice"] = "expected_dice"
    review_shift: float = 0.0

    def min_dice_of(self, name: str) -> float:
        return self.min_dice.get(name, MIN_DICE)


class Policy(Record):
    """What `calibrate` has learnt of a model on ordinary scans, by which new cases are judged.

    Attributes:
        false_alarm: the share of ordinary scans that may be called unfamiliar; before format 3, that may be flagged.
        scores: what is compared.
        pipeline_sha256: as in `Provenance`.
        orientations: the calibration scans' axis orders.
        shape_side: how finely shapes are kept. Only a policy that checks each class has one, from format 2 on.
        risk: only format 3 has it.
        error_model: what the labels taught about where a mask is wrong.
        lesion_weights: for each class that comes in pieces by the labels, the weights of `Pieces.inputs`.
        given_masks: whether the calibration masks came from elsewhere, and not from the model.
        min_dice, forecast: only format 2 has these; see `class_rule`.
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
    forecast: DiceRegressor | None = None
    risk: RiskModel | None = None
    error_model: ErrorModel | None = None
    lesion_weights: dict[str, LesionWeights] = Field(default_factory=dict)
    given_masks: bool = False
    time: AwareDatetime | None = None
    newest_format: ClassVar[int] = POLICY_FORMAT
    _stored: dict[str, Any] | None = PrivateAttr(default=None)

    @field_validator("scores")
    @classmethod
    def _known_scores(cls, names: list[str]) -> list[str]:
        if unknown := set(names) - {*SCORES, FEATURES}:
            raise ValueError(min(unknown))
        return names

    @classmethod
    def from_stored(cls, stored: dict[str, Any]) -> Self:
        forecast = stored.get("forecast")
        with_labels = isinstance(forecast, dict) and forecast.get("target") == "dice"
        policy = super().from_stored(stored)
        if policy.error_model and "from_labels" not in stored["error_model"]:
            policy.error_model.from_labels = stored.get("rehearsed_with_labels", with_labels)
        policy._stored = {key: value for key, value in stored.items() if key != SEAL}
        return policy

    @property
    def axis_order(self) -> str | None:
        """The axis order that new scans are brought to, if the model would take them as they are stored."""
        shared = self.shape_side and len(self.orientations) == 1 and not self.model.reorients
        return self.orientations[0] if shared else None

    @property
    def model_fails(self) -> bool:
        """Whether most labelled calibration masks were bad. Such a policy passes no mask."""
        return self.risk is not None and fails_mostly(self.cases, self.min_dice_of)

    def other_cases(self, record: CaseRecord) -> list[Reference]:
        """Select the calibration cases that a case is compared with.

        If it is a calibration case itself, those are the other patients' only.
        """
        same = [case for case in self.cases if case.is_the_scan_of(record)]
        patients = {case.patient for case in same} - {None}
        return [
            case for case in self.cases if case.patient not in patients and not any(case is match for match in same)
        ]

    def min_dice_of(self, name: str) -> float:
        """Return the Dice under which this policy calls a class's mask bad."""
        return self.risk.min_dice_of(name) if self.risk else self.min_dice or MIN_DICE

    def _content(self) -> dict[str, Any]:
        """Return an unchanged policy as it was stored, so that neither a migration nor a new field changes its hash."""
        content = self.model_dump(mode="json")
        is_unchanged = self._stored and self.from_stored(self._stored).model_dump(mode="json") == content
        return self._stored if self._stored and is_unchanged else content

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


def min_dice_under(policy: Policy | None) -> Callable[[str], float]:
    """Give the function from a class's name to the Dice under which its mask is bad, with or without a policy."""
    return policy.min_dice_of if policy else lambda _name: MIN_DICE


def check_policy_fits(policy: Policy, run: Provenance) -> None:
    """Refuse a run of another model or recipe than the policy's, whose scores are on another scale."""
    if changes := differences(policy, run):
        raise UncertaintyError(
            f"The policy was calibrated with another model or recipe ({changes}); use the same, or calibrate again."
        )
