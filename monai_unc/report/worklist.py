"""The cases in the order in which to review them, in a reader's words."""

from collections.abc import Iterable
from typing import NamedTuple

from monai_unc.measures import summary
from monai_unc.policy.wording import sentences
from monai_unc.runs.records import CaseRecord, ClassRecord
from monai_unc.runs.table import NOT_KNOWN

_MEASURED = [
    (name, (score.title, f"{score.meaning} {'Lower' if score.higher_is_better else 'Higher'} is less certain."))
    for name, score in summary.SCORES.items()
]
#: Each score's title, and what it tells.
SCORES = {
    **dict(_MEASURED[:1]),
    "feature_distance": ("Feature distance", "How unlike the calibration scans the image is. Higher is more unusual."),
    "p_value": ("p-value", "The share of ordinary scans that are at least this unusual. Lower is more unusual."),
    "extremity": ("Extremity", "How bad the mask looks beside the calibration masks. It orders this list."),
    **dict(_MEASURED[1:]),
}
#: In the worklist's order. No case is ever called good.
FLAGS = {
    "failed": "Failed",
    "empty": "Empty mask",
    "review": "Review",
    "uncalibrated": "Not calibrated",
    "unflagged": "Not flagged",
}
DECISIONS = {"accept": "Accepted", "reject": "Rejected", "edit": "To edit", "disputed": "Disputed"}


class Estimate(NamedTuple):
    """A class's expected Dice, or its expected agreement, with the 90% interval."""

    title: str
    value: float
    interval: tuple[float, float]

    def __str__(self) -> str:
        return "{} {:.2f} ({:.2f} to {:.2f})".format(self.title, self.value, *self.interval)


def flag(record: CaseRecord) -> str:
    if record.status != "ok":
        return record.status
    return {True: "review", False: "unflagged", None: "uncalibrated"}[record.review]


def estimate(record: CaseRecord, name: str | None) -> Estimate | None:
    found = record.classes.get(name) if name is not None and record.is_judged_by(record.policy_sha256) else None
    if found and found.expected:
        return Estimate("expected Dice", found.expected.dice, found.expected.dice_interval)
    if found and (agreement := found.expected_agreement):
        return Estimate("expected agreement", agreement.value, agreement.interval)
    return None


def worst_first(record: CaseRecord) -> list[str]:
    """The classes: flagged ones first, then by their estimate, then by FIU-OD. Rightly absent ones come last."""

    def order(name: str) -> tuple[bool, bool, float, float]:
        found, known = record.classes[name], estimate(record, name)
        unknown = -1 if found.review else 2
        absent = not found.voxels and not found.review
        return not found.review, absent, known.value if known else unknown, -(found.score("fiu_od") or 0)

    return sorted(record.classes, key=order)


def worst_class(record: CaseRecord) -> str | None:
    return next(iter(worst_first(record)), None) if record.status == "ok" else None


def verdict(record: CaseRecord) -> str:
    """In plain words, with the worst structure."""
    kinds, worst = {each.kind for each in record.findings}, worst_class(record)
    if record.status != "ok":
        return {"failed": "The case failed, so there is no mask.", "empty": "The model found nothing."}[record.status]
    if record.review is None:
        return f"There is no verdict without a policy. The least certain structure is {worst}."
    if not record.review:
        lead = "Nothing points to a bad mask" + (", though the image is unfamiliar." if record.unfamiliar else ".")
    elif kinds & {"low_quality", "missing"}:
        lead = "The mask is probably bad."
    elif "unstable" in kinds or any(each.class_name and each.kind != "unknown_quality" for each in record.findings):
        lead = "The mask is unusual, and may be bad."
    else:
        lead = "The mask cannot be judged."
    return f"{lead} Worst structure: {worst}, {estimate(record, worst) or f'expected Dice {NOT_KNOWN}'}."


def reasons(record: CaseRecord) -> list[str]:
    """With the scores under their titles. A record of 0.2.0 has no findings, only their sentences."""
    titles = {name: title for name, (title, _) in SCORES.items()}
    found = [*sentences(record.findings, titles, flat=record.voxel_ml is None), *record.notes]
    return found if record.findings else record.reasons


def most_doubtful_first(records: Iterable[CaseRecord]) -> list[CaseRecord]:
    """By flag, then by the policy's statistic or else FIU-OD. An undefined score counts as the worst."""

    def order(record: CaseRecord) -> tuple[int, float]:
        doubt = record.scores.get("extremity", record.scores["fiu_od"])
        return list(FLAGS).index(flag(record)), -float("inf") if doubt is None else -doubt

    return sorted(records, key=order)


def volume(found: ClassRecord) -> tuple[float, str]:
    """The number to sort by, and its text."""
    if found.volume_ml is None:
        return found.voxels, f"{found.voxels} px"
    return found.volume_ml, f"{found.volume_ml:.{2 if found.volume_ml < 10 else 1}f} mL"
