"""The cases in the order in which to review them, in a reader's words."""

from collections.abc import Iterable

from monai_unc.flagging.wording import sentences
from monai_unc.measures import summary
from monai_unc.runs.records import CaseRecord, ClassRecord

_MEASURED = [
    (name, (score.title, f"{score.meaning} {'Lower' if score.higher_is_better else 'Higher'} is less certain."))
    for name, score in summary.SCORES.items()
]
#: Each score's title, and what it tells.
SCORES = {
    **dict(_MEASURED[:1]),
    "feature_distance": ("Unfamiliarity", "How unlike the calibration scans the image is. Higher is more unusual."),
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


def flag(record: CaseRecord) -> str:
    if record.status != "ok":
        return record.status
    return {True: "review", False: "unflagged", None: "uncalibrated"}[record.review]


def reasons(record: CaseRecord) -> list[str]:
    """With the scores under their titles. A record of 0.2.0 has no findings, only their sentences."""
    titles = {name: title for name, (title, _) in SCORES.items()}
    return (
        [*sentences(record.findings, titles, flat=record.voxel_ml is None), *record.notes]
        if record.findings
        else record.reasons
    )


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
