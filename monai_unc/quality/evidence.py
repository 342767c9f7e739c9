"""The parts of a policy, as plain data: what it keeps of each calibration case, and the risk and error models."""

from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from typing import Annotated, Self

import numpy as np
from pydantic import BaseModel, Field, model_validator
from scipy.special import expit

from monai_unc.metrics.shapes import MaskMeasures
from monai_unc.quality.built_in import Weights
from monai_unc.quality.limits import Limits, Outcome
from monai_unc.records.results import CaseRecord

#: What is known of a voxel for one class. `error_map.class_inputs` says what each is.
VOXEL_INPUTS = (
    *("inside", "doubt", "doubt_logit", "doubt_close", "doubt_around", "edge_close", "edge_around"),
    *("against_prior", "against_place", "has_prior", "misfit", "size", "class_doubt", "usual_doubt"),
)

#: The name under which the image's features count among a policy's scores.
FEATURES = "feature_distance"
#: A shape is as ordinary as its mean overlap with this many of the most alike.
BEST_MATCHES = 3


class ErrorScale(BaseModel):
    """The line that turns `doubt_logits` into the logits of the chance that a voxel is wrong.

    ``inside`` is added within the mask. It is negative for a model whose masks tend to be too small.
    """

    slope: float = Field(gt=0)
    inside: float
    offset: float


class ErrorModel(BaseModel):
    """A network with one hidden layer, which gives the chance that a voxel of a mask is wrong.

    Only stored policies have one, in the place of an `ErrorScale`.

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


#: One weight for each of `Pieces.inputs`.
LesionWeights = Annotated[list[float], Field(min_length=4, max_length=4)]


class Evidence(BaseModel):
    """What the checks see of one case.

    Attributes:
        matches: for each class, its shape's highest overlaps with those of the other calibration patients.
        broken: for each class with a gap or an island, which of the two it has.
        patient: a number that the scans of one calibration patient share. None for a scan that stands alone.
    """

    features: dict[str, list[float]]
    class_scores: dict[str, dict[str, float | None]]
    masks: MaskMeasures
    matches: dict[str, list[float]] = {}
    broken: dict[str, str] = {}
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
            name: {score: class_record.score(score) for score in names} for name, class_record in record.judged.items()
        }
        broken = {
            str(found.class_name): found.kind for found in record.mask_findings if found.class_name in class_scores
        }
        return cls(features=as_lists(features), class_scores=class_scores, masks=masks, broken=broken)


def as_lists(features: Mapping[str, np.ndarray]) -> dict[str, list[float]]:
    """Convert features to lists of floats, each with the shortest text that gives the same float32 again."""
    return {name: [float(str(value)) for value in values.astype(np.float32)] for name, values in features.items()}


class Reference(BaseModel):
    """One calibration case. It is known by its file's hash only, so a policy holds no name or path.

    Attributes:
        present: by class, whether its mask has it. The plain rule keeps this in the place of ``evidence``.
        outcomes: by class, how its mask compares with its labels.
        was_bad: what its readers found, if it has no labels and is part of a fair sample that was read; or what its
            labels say, if too few cases have any to keep their ``outcomes``.
    """

    input_sha256: str | None
    empty: bool
    scores: dict[str, float | None]
    features: dict[str, list[float]]
    present: dict[str, bool] = {}
    outcomes: dict[str, Outcome] = {}
    was_bad: bool | None = None
    evidence: Evidence | None = None

    @property
    def patient(self) -> int | None:
        return self.evidence.patient if self.evidence else None

    @property
    def is_labelled(self) -> bool:
        return bool(self.outcomes) or self.was_bad is not None

    def is_bad(self, limits: Limits) -> bool | None:
        """Tell whether the mask was bad by its labels or its readers. None if it has neither."""
        if not self.outcomes:
            return self.was_bad
        return any(limits.is_bad(name, outcome) for name, outcome in self.outcomes.items())

    def without_outcomes(self, limits: Limits) -> Self:
        """Keep of the labels only whether the mask was bad, as for a policy with too few to fit a Dice to."""
        return self.model_copy(update={"outcomes": {}, "was_bad": self.is_bad(limits)})

    def is_the_scan_of(self, record: CaseRecord) -> bool:
        """Whether this calibration case is the record's scan.

        An image in memory has no file to know it by, but it has the very scores that its file had.
        """
        if record.files or self.empty:
            return bool(self.input_sha256) and self.input_sha256 == record.input_sha256
        pairs = np.array([(value, record.scores.get(name)) for name, value in self.scores.items()], dtype=float)
        return bool(np.allclose(pairs[:, 0], pairs[:, 1], rtol=1e-6, atol=0, equal_nan=True))


def patients_of(cases: Sequence[Reference]) -> list[Hashable]:
    """Name each case's patient. A case that has none is a patient of its own."""
    return [object() if case.patient is None else case.patient for case in cases]


def count_patients(cases: Sequence[Reference]) -> int:
    return len(set(patients_of(cases)))


def patient_shares(patients: Sequence[Hashable]) -> np.ndarray:
    """Weigh scans so that each patient counts once."""
    counts = Counter(patients)
    return np.array([1 / counts[patient] for patient in patients])


def mostly(part: float, whole: float) -> bool:
    return bool(2 * part > whole + 1e-9)


def fails_mostly(cases: Sequence[Reference], limits: Limits) -> bool:
    """Tell whether most labelled masks were bad. A patient's scans together count as one."""
    labelled = [case for case in cases if case.is_labelled]
    shares = patient_shares(patients_of(labelled))
    return mostly(float(shares @ [case.is_bad(limits) for case in labelled]), shares.sum())


class RiskModel(Limits):
    """What a policy needs beside its cases and its limits to give a risk.

    Attributes:
        weights: the built-in ones of the release that made the policy, so that a later release gives the same flags.
        scores_are_on_scale: whether those were fitted under the policy's recipe.
        miss_rate: the share of scans that may pass with a bad mask. None if too few patients had labels to promise it,
            or if the model fails.
        spread: the scale of the logistic distribution of the estimates' errors.
        volume_errors: for each class with enough labels, the ends of the 90% interval for the error of its log volume,
            in units of `volume_scale`.
        review_shift: what the readers' decisions add to each estimate of the log odds, for the risk alone.
        unit_shift: likewise, what the labels add where an estimate is held against a limit in the user's units.
    """

    weights: Weights
    scores_are_on_scale: bool
    miss_rate: float | None = Field(default=None, gt=0, lt=1)
    spread: float = Field(gt=0)
    volume_errors: dict[str, tuple[float, float]] = Field(default_factory=dict)
    review_shift: float = 0.0
    unit_shift: float = 0.0
