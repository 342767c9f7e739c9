"""The cases in the order in which to review them, in a reader's words."""

import re
from collections.abc import Iterable

from monai_unc.runs.records import CaseRecord, ClassRecord

#: Each score's title, and what it tells.
SCORES = {
    "fiu_od": ("FIU-OD", "How much the mask's probabilities vary between samples. Higher is less certain."),
    "feature_distance": ("Unfamiliarity", "How unlike the calibration scans the image is. Higher is more unusual."),
    "p_value": ("p-value", "The share of ordinary scans that are at least this unusual. Lower is more unusual."),
    "extremity": ("Extremity", "The most unusual of the policy's scores, in robust deviations."),
    "cv": ("Volume variation", "The deviation of the samples' volumes, over their mean. Higher is less certain."),
    "ape": ("Mean entropy", "Of the probabilities inside the mask. Higher is less certain."),
    "fiu_sq": ("FIU-SQ", "How near to one half the probabilities inside the mask are. Higher is less certain."),
    "pairwise_dice": ("Sample agreement", "The mean Dice between two samples. Lower is less certain."),
    "soft_dice": ("One-pass confidence", "The model's own confidence, without sampling. Lower is less certain."),
}
#: In the worklist's order. No case is ever called good.
FLAGS = {
    "failed": "Failed",
    "empty": "Empty mask",
    "review": "Review",
    "uncalibrated": "Not calibrated",
    "unflagged": "Not flagged",
}


def flag(record: CaseRecord) -> str:
    if record.status != "ok":
        return record.status
    return {True: "review", False: "unflagged", None: "uncalibrated"}[record.review]


def reasons(record: CaseRecord) -> list[str]:
    """With the scores under their titles."""
    pattern = rf"^(The mask is unstable: )({'|'.join(SCORES)})\b"
    return [re.sub(pattern, lambda found: found[1] + SCORES[found[2]][0], each) for each in record.reasons]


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
