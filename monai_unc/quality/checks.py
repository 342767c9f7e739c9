"""The checks: how unusual a case is in each respect and for each class, against a pool of other cases.

The pool is the calibration cases and the new case together, and every function here treats its members alike. So if the
new case is exchangeable with the others, its rank is uniform whatever is fitted (full conformal prediction), and no
calibration case has to be set aside for fitting.

Each check of `run_checks` gives a number of deviations: about 0 for a typical case, and rarely over 3 for an ordinary
one. The pool also decides how much a check can say: where a tenth of the masks are in pieces, being in pieces is hardly
a deviation. The plain rule uses the simpler extremities of whole cases, which come first in this module.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from monai_unc.metrics.scores import higher_is_better
from monai_unc.metrics.shapes import ClassMeasures
from monai_unc.quality.evidence import BEST_MATCHES, FEATURES, Evidence
from monai_unc.records.results import CaseRecord, Finding

#: The extremity of a score that could not be computed.
UNDEFINED = 1e6

#: Added to the diagonal of the standardised features' covariance, which has more features than cases.
_RIDGE = 0.1

#: The deviations of what has no scale: a class that is missing or new, or features that nothing can be compared with.
_CATEGORICAL = 12.0
#: Masks that overlap their best matches by less than this, as vessels do, have no shape to check.
_REGULAR_SHAPE = 0.5
#: Fewer members of the pool than this show no spread to measure a deviation by.
_FEWEST_MEMBERS = 3
#: A case that is flagged anyway also names its checks with more deviations than this.
WORTH_NAMING = 4.0
MOST_FINDINGS = 8

#: The checks that are about the image, not the mask.
IMAGE_KINDS = ("unfamiliar", "voxel_size", "field_of_view", "not_comparable")


def log_badness(name: str, values: Sequence[float | None] | np.ndarray) -> np.ndarray:
    """Bring a score to a log scale on which higher is worse. It is NaN where the score is undefined."""
    scores = np.array(values, dtype=float)
    return np.log(np.maximum(1 - scores if higher_is_better(name) else scores, 0) + 1e-6)


def _centre_and_spread(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    centre = np.median(values, axis=0)
    centred = values - centre
    spread = np.maximum(1.4826 * np.median(np.abs(centred), axis=0), 0.05 * centred.std(axis=0))
    return centre, np.maximum(spread, 1e-9)


def standardise(values: np.ndarray) -> np.ndarray:
    """Standardise along the first axis by the median and median deviation, which one wild case cannot inflate."""
    centre, spread = _centre_and_spread(values)
    return (values - centre) / spread


def score_at(name: str, values: Sequence[float], extremity: float) -> float:
    """Return the score that lies ``extremity`` robust deviations out. This is the inverse of `score_extremity`."""
    centre, spread = _centre_and_spread(log_badness(name, values))
    score = float(np.exp(min(centre + extremity * spread, 50))) - 1e-6
    return 1 - score if higher_is_better(name) else score


def score_extremity(name: str, values: Sequence[float | None]) -> np.ndarray:
    """Return each value's badness in robust deviations. An undefined score counts as worse than any other."""
    scaled = log_badness(name, values)
    defined = np.isfinite(scaled)
    result = np.full(len(scaled), UNDEFINED)
    if defined.any():
        result[defined] = standardise(scaled[defined])
    return result


def left_out_distances(features: np.ndarray, patients: Sequence[int | None] = ()) -> np.ndarray:
    """Return the squared Mahalanobis distance of each row of ``(n, d)`` under the scatter of other patients' rows.

    Rows are standardised first. Leaving one out is a rank-one change, so a leverage h gives h / (1 - h). For the rows
    of one patient, h is their block of the hat matrix.
    """
    rows = standardise(features)
    vectors, lengths, _ = np.linalg.svd(rows, full_matrices=False)
    shrinking = lengths**2 / (lengths**2 + _RIDGE * len(rows))
    leverage = vectors**2 @ shrinking
    distances = leverage / np.maximum(1 - leverage, 1e-12)
    for patient in set(patients) - {None}:
        of_patient = np.array([number == patient for number in patients])
        block = (vectors[of_patient] * shrinking) @ vectors[of_patient].T
        distances[of_patient] = np.linalg.solve((1 + 1e-12) * np.eye(len(block)) - block, block).diagonal()
    return len(rows) * np.maximum(distances, 0)


def feature_extremities(blocks: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Return, for each block of features ``(n, d)``, the log of its `left_out_distances` in robust deviations."""
    return {name: standardise(np.log(left_out_distances(block) + 1e-9)) for name, block in blocks.items()}


def p_value(extremity: float, calibration: np.ndarray, always_flagged: int = 0) -> float:
    """Return the conformal p-value of an extremity among those of the calibration cases.

    ``always_flagged`` further calibration cases count as more extreme than any.
    """
    return (1 + always_flagged + int(np.sum(calibration >= extremity))) / (1 + always_flagged + len(calibration))


@dataclass(frozen=True, eq=False)
class Check:
    """One comparison of all members of the pool. Its arrays have an entry for each member, the new case last.

    Attributes:
        values: what was measured, in its own unit; NaN where there is nothing to measure.
    """

    kind: str
    class_name: str | None
    measure: str | None
    deviations: np.ndarray
    values: np.ndarray


def deviations(values: np.ndarray, least_spread: float) -> np.ndarray:
    """Return how far each member lies from the median along the first axis, in units of the members' spread.

    The spread grows with that of the outer tenth, and is at least ``least_spread``. A member that is NaN gets 0.
    """
    defined = values[np.isfinite(values).reshape(len(values), -1).all(axis=1)]
    if len(defined) < _FEWEST_MEMBERS:
        return np.zeros_like(values)
    centre = np.median(defined, axis=0)
    half, most = np.quantile(np.abs(defined - centre), [0.5, 0.9], axis=0)
    return np.nan_to_num((values - centre) / np.maximum(np.maximum(half / 0.6745, most / 1.645), least_spread))


def overlaps(case: Evidence, others: Sequence[Evidence], name: str) -> np.ndarray:
    """Return the overlap of the case's shape of this class with that of each other case.

    It is NaN where either lacks the class, and for a scan of the same patient.
    """
    measures = case.masks.classes.get(name)
    theirs = (None if case.has_same_patient_as(other) else other.masks.classes.get(name) for other in others)
    return np.array([measures.shape.overlap(other.shape) if measures and other else np.nan for other in theirs])


def best_matches(values: Sequence[float] | np.ndarray) -> list[float]:
    """Select the `BEST_MATCHES` highest of these overlaps, the highest first."""
    return sorted((round(float(overlap), 4) for overlap in values if np.isfinite(overlap)), reverse=True)[:BEST_MATCHES]


def run_checks(others: Sequence[Evidence], case: Evidence, scores: Sequence[str], *, is_member: bool) -> list[Check]:
    """Check the case's image, and each class of its mask, against the other cases.

    ``is_member`` says that the others' best matches count this case already.
    """
    pool = [*others, case]
    class_scores = [score for score in scores if score != FEATURES]
    checks = list(_image_checks(pool)) if FEATURES in scores else []
    for name in dict.fromkeys(name for member in pool for name in member.masks.classes):
        measures = [member.masks.classes.get(name) for member in pool]
        checks.append(_presence_check(pool, name, measures))
        for score in class_scores:
            values = np.array([member.class_scores.get(name, {}).get(score) for member in pool], dtype=float)
            values[[measured is None for measured in measures]] = np.nan
            checks.append(Check("unstable", name, score, deviations(log_badness(score, values), 0.05), values))
        checks += _mask_checks(pool, name, measures)
        checks.append(_shape_check(others, case, name, is_member))
    return checks


def _image_checks(pool: Sequence[Evidence]) -> Iterator[Check]:
    """Check each block of the image's features, its voxel size and its field of view.

    Features are compared among the members whose blocks are equally long. A block that is not finite stands alone.
    """
    for block in dict.fromkeys(name for member in pool for name in member.features):
        by_length = defaultdict(list)
        for number, member in enumerate(pool):
            values = member.features.get(block, [])
            by_length[len(values) if np.isfinite(values).all() else -1 - number].append(number)
        distances, alone = np.zeros(len(pool)), np.zeros(len(pool))
        for length, numbers in by_length.items():
            if len(numbers) == 1 < len(pool):
                alone[numbers] = _CATEGORICAL
            elif length and len(numbers) >= _FEWEST_MEMBERS:
                rows = np.array([pool[number].features[block] for number in numbers], dtype=float)
                apart = left_out_distances(rows, [pool[number].patient for number in numbers])
                distances[numbers] = deviations(np.log(apart + 1e-9), 0.1)
        yield Check("unfamiliar", None, block, distances, distances)
        yield Check("not_comparable", None, block, alone, np.full(len(pool), np.nan))
    for kind, least_spread in (("voxel_size", 0.05), ("field_of_view", 0.1)):
        sizes = np.array([getattr(member.masks, kind) for member in pool])
        apart = np.abs(deviations(np.log(sizes), least_spread))
        axis = int(apart[-1].argmax())
        yield Check(kind, None, "xyz"[axis], apart.max(axis=1), sizes[:, axis])


def _presence_check(pool: Sequence[Evidence], name: str, measures: Sequence[ClassMeasures | None]) -> Check:
    """Check whether a class is missing or unexpected.

    That is so where at most a twentieth of the pool agree with a member, or no other member does.
    """
    present = np.array([measured is not None for measured in measures])
    asked = np.array([name in member.masks.classes for member in pool])  # MedSAM is not asked for every class
    absent = asked & ~present
    rare = max(len(pool) // 20, 1)
    is_seldom_absent = absent.sum() <= rare < present.sum()
    is_seldom_present = present.sum() <= rare < len(pool) - 1
    odd = absent if is_seldom_absent else present & is_seldom_present
    return Check("unexpected" if present[-1] else "missing", name, None, _CATEGORICAL * odd, present.astype(float))


def usually_present(having: Any, lacking: Any) -> Any:
    """Whether a mask that lacks a class is missing it, from how many masks of the pool have it and lack it.

    The mask itself is among those that lack it. One other, or a tenth of them, may be odd without hiding that.
    """
    return (lacking <= 1 + np.maximum((having + lacking) // 10, 1)) & (having > 3 * (lacking - 1)) & (having > 1)


def _mask_checks(pool: Sequence[Evidence], name: str, measures: Sequence[ClassMeasures | None]) -> Iterator[Check]:
    """Check a class's size, its pieces, how much of it the image's edge cuts off, and its place."""

    def column(field: str, missing: Any = np.nan) -> np.ndarray:
        values = [missing if measured is None else getattr(measured, field) for measured in measures]
        return np.array(values, dtype=float)

    size, stray, cut_off = column("size"), column("stray"), column("cut_off")
    centres = column("centre", [np.nan] * 3)
    yield Check("size", name, None, np.abs(deviations(np.log(size), 0.05)), size)
    yield Check("pieces", name, None, deviations(np.log(stray + 0.02), 0.3), column("pieces"))
    yield Check("cut_off", name, None, deviations(np.log(cut_off + 0.05), 0.4), cut_off)
    fields = np.array([member.masks.field_of_view for member in pool])
    yield _displacement_check(name, "image", centres / fields, 0.02, fields)
    if any(len(member.masks.classes) > 1 for member in pool):
        neighbours = np.array([_centre_of_the_others(member, name) for member in pool])
        yield _displacement_check(name, "other_classes", centres - neighbours, 0.01 * float(np.median(fields)), 1.0)


def _centre_of_the_others(member: Evidence, name: str) -> np.ndarray:
    centres = [measures.centre for other, measures in member.masks.classes.items() if measures and other != name]
    return np.mean(centres, axis=0) if centres else np.full(3, np.nan)


def _displacement_check(name: str, against: str, places: np.ndarray, least_spread: float, to_mm: Any) -> Check:
    """Check a class's place. The check's value is the distance in mm from the usual place.

    An ordinary case is off along all three axes at once, so 1.5 deviations are taken off.
    """
    defined = np.isfinite(places).all(axis=1)
    usual = np.median(places[defined], axis=0) if defined.any() else np.nan
    apart = np.linalg.norm(deviations(places, least_spread), axis=1) - 1.5 * defined
    return Check("displaced", name, against, apart, np.linalg.norm((places - usual) * to_mm, axis=1))


def _shape_check(others: Sequence[Evidence], case: Evidence, name: str, is_member: bool) -> Check:
    """Check how well a class's shape overlaps its best matches among the other members."""
    with_case = overlaps(case, others, name)
    matches = []
    for other, overlap in zip(others, with_case, strict=True):
        stored = other.matches.get(name, [])
        matches.append(best_matches(stored if is_member else [*stored, overlap]))
    values = np.array([np.mean(best) if best else np.nan for best in (*matches, best_matches(with_case))])
    regular = np.isfinite(values).any() and np.nanmedian(values) >= _REGULAR_SHAPE
    return Check("shape", name, None, deviations(np.log(1.02 - values), 0.05) * regular, values)


def feature_distance(checks: Sequence[Check]) -> float | None:
    """Return the new case's score ``feature_distance``: the largest deviation of any block of its image's features."""
    return max((float(check.deviations[-1]) for check in checks if check.kind == "unfamiliar"), default=None)


def worth_naming(checks: Sequence[Check]) -> list[Check]:
    """Select the checks of the mask that stand out most. All scores say that a class is unstable, so one is enough."""
    named: dict[tuple[str, str], Check] = {}
    for check in sorted(checks, key=lambda check: -check.deviations[-1]):
        if check.class_name and check.deviations[-1] > WORTH_NAMING:
            named.setdefault((check.class_name, check.kind), check)
    return sorted(list(named.values())[:MOST_FINDINGS], key=lambda check: check.kind == "unstable")


def as_finding(check: Check, record: CaseRecord) -> Finding:
    """State what a check found in the new case, beside the range of the others."""
    usual = check.values[:-1][np.isfinite(check.values[:-1])]
    measure = check.measure
    if check.kind == "size":
        measure = "pixels" if record.voxel_ml is None else "mL"
    if check.kind in ("missing", "unexpected") or not len(usual) or not np.isfinite(check.values[-1]):
        return Finding(kind=check.kind, class_name=check.class_name, measure=measure)
    return Finding(
        kind=check.kind,
        class_name=check.class_name,
        measure=measure,
        value=float(check.values[-1]),
        usual=np.quantile(usual, [0.025, 0.975], method="nearest").tolist(),
        typical=float(np.median(usual)),
    )
