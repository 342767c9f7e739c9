"""The cases in the order in which to review them, and what the page says of each in a reader's words."""

import itertools
from collections.abc import Iterable, Mapping
from typing import Any

from monai_unc.errors import first_few
from monai_unc.metrics import scores
from monai_unc.quality.locate import region_text
from monai_unc.quality.wording import millilitres, percent, sentence_per_finding, volume
from monai_unc.records.decisions import Correction, Entry
from monai_unc.records.results import CaseRecord, Expected, Finding, RunRecord
from monai_unc.review.outcomes import ReviewedCase
from monai_unc.review.page import images
from monai_unc.review.page.lesions import lesion_facts
from monai_unc.runs.table import NOT_KNOWN

_MEASURED = [
    (name, (score.title, f"{score.meaning} {'Lower' if score.higher_is_better else 'Higher'} is less certain."))
    for name, score in scores.SCORES.items()
]
#: Each score's title, and what it tells.
SCORES = {
    "risk": ("Risk", "The chance that the mask is bad. It orders this list."),
    **dict(_MEASURED[:1]),
    "feature_distance": ("Feature distance", "How unlike the calibration scans the image is. Higher is more unusual."),
    "p_value": ("p-value", "The share of ordinary scans that are at least this unusual. Lower is more unusual."),
    "extremity": ("Extremity", "How bad the mask looks beside the calibration masks."),
    **dict(_MEASURED[1:]),
}
#: What a clinician would call a score, and what it tells them. A score that is not here keeps the words of `SCORES`.
_PLAIN_WORDS = {
    "risk": ("Risk", "The chance that the mask is bad."),
    "fiu_od": ("Doubt", "How much the mask wavers when the model is run again with small changes."),
    "feature_distance": ("Unusual image", "How unlike the calibration scans the image is."),
    "cv": ("Unsteady volume", "How much the volume changes when the model is run again with small changes."),
    "ape": ("Indecision", "How undecided the model is inside its mask, on average."),
    "fiu_sq": ("Close calls", "How much of the mask is nearly a toss-up for the model."),
    "pairwise_dice": ("Repeatability", "How well the masks of repeated runs overlap, from 0 to 1."),
    "soft_dice": ("Confidence", "How sure the model itself is of its mask, from 0 to 1."),
}
#: So many reasons stand above a case's pictures. The others are a click away.
_MAIN_REASONS = 3
#: Findings that the verdict's figures already tell.
_IN_THE_VERDICT = ("at_risk",)
#: The finding whose sentence is itself the verdict.
_NOT_CHECKED = "not_checked"
#: Each flag's label, in the worklist's order. No case is ever called good.
FLAGS = {
    "failed": "Failed",
    "empty": "Empty mask",
    "review": "Review",
    "uncalibrated": "Not calibrated",
    "unflagged": "Not flagged",
}
DECISIONS = {"accept": "Accepted", "reject": "Rejected", "edit": "To edit", "disputed": "Disputed"}


def score_text(score: str, value: float | None) -> str:
    """Word a score's value as the whole page gives it: a risk as a percentage, and any other with three decimals."""
    if value is None:
        return "\N{EN DASH}"
    return percent(value) if score == "risk" else f"{value:.3f}"


def plain_words(score: str) -> tuple[str, str]:
    """Return a score's title and meaning for a clinician. The title ends with the table's name for the score."""
    name = SCORES[score][0]
    title, meaning = _PLAIN_WORDS.get(score, SCORES[score])
    return (title if title == name else f"{title} ({name})"), meaning


def flag(record: CaseRecord) -> str:
    """Return the key of `FLAGS` that applies to a case."""
    if record.status != "ok":
        return record.status
    return {True: "review", False: "unflagged", None: "uncalibrated"}[record.review]


def estimate(record: CaseRecord, name: str | None) -> Expected | None:
    """Return what is expected of a class, if there is a class and anything is known of it."""
    return None if name is None else record.classes[name].expected


def _worst_first(record: CaseRecord) -> list[str]:
    """Sort a case's classes: flagged ones first, then by risk, estimate and FIU-OD. Rightly absent ones follow, and
    last those that are not judged."""
    judged = record.judged

    def order(name: str) -> tuple[bool, bool, bool, float, float, float]:
        class_record = record.classes[name]
        expected = estimate(record, name)
        without_estimate = -1 if class_record.review else 2
        quality = expected.dice if expected else without_estimate
        absent = not class_record.voxels and not class_record.review
        risk = float(bool(class_record.review)) if class_record.risk is None else class_record.risk
        return name not in judged, not class_record.review, absent, -risk, quality, -(class_record.score("fiu_od") or 0)

    return sorted(record.classes, key=order)


def worst_class(record: CaseRecord) -> str | None:
    """Return the name of a case's most doubtful class, or None if the case failed or its mask is empty."""
    return next(iter(_worst_first(record)), None) if record.status == "ok" else None


def verdict(record: CaseRecord) -> str:
    """Word the verdict on a case in plain sentences, naming its worst structure."""
    unchecked = [finding for finding in record.findings if finding.kind == _NOT_CHECKED]
    if unchecked and record.status == "ok":
        return sentence_per_finding(unchecked, None, flat=False)[0]
    kinds = {finding.kind for finding in record.findings}
    class_kinds = {finding.kind for finding in record.findings if finding.class_name}
    worst = worst_class(record)
    if record.status != "ok":
        empty = "The given mask is empty." if record.given_mask else "The model found nothing."
        return "The case failed, so there is no mask." if record.status == "failed" else empty
    risk = record.scores.get("risk")
    if record.review is None:
        guess = "" if risk is None else f" The built-in estimate puts its risk at {percent(risk)}."
        lacking = "a policy for such masks" if record.policy_sha256 else "a policy"
        return f"Without {lacking}, no mask is called fine. The least certain structure is {worst}.{guess}"
    if not record.review:
        lead = "Nothing points to a bad mask" + (", though the image is unfamiliar." if record.unfamiliar else ".")
    elif kinds & {"missing", "gap"} or (kinds & {"at_risk", "disagreement"} and (risk or 0) > 0.5):
        lead = "The mask is probably bad."
    elif kinds & {"at_risk", "disagreement", "maybe_missed"} and "far_out" not in kinds:
        lead = "The mask may be bad."
    elif "unstable" in kinds or class_kinds:
        lead = "The mask is unusual, and may be bad."
    else:
        lead = "The mask cannot be judged."
    others = [name for name in _worst_first(record)[1:] if record.classes[name].review]
    also = f" Also flagged: {first_few(others)}." if others else ""
    return f"{lead} Worst structure: {', '.join([str(worst), *_class_estimates(record, str(worst))])}.{also}"


def _class_estimates(record: CaseRecord, name: str) -> list[str]:
    """Word a class's risk, where it has one, and under a policy its expected Dice."""
    if name not in record.judged:
        return ["not judged"]
    risk = record.classes[name].risk
    texts = [] if risk is None else [f"risk {percent(risk)}"]
    if expected := record.classes[name].expected:
        texts.append("expected Dice {:.2f} ({:.2f} to {:.2f})".format(expected.dice, *expected.dice_interval))
    elif record.policy_sha256:
        texts.append(f"expected Dice {NOT_KNOWN}")
    return texts


def _main_findings(record: CaseRecord) -> list[Finding]:
    """Select one finding of each kind, that of the worst class. Those on the image and on the mask take turns."""
    ranks = {name: rank for rank, name in enumerate(_worst_first(record))}
    by_kind: dict[str, Finding] = {}
    for finding in sorted(record.findings, key=lambda finding: ranks.get(finding.class_name or "", -1)):
        by_kind.setdefault(finding.kind, finding)
    news = [finding for kind, finding in by_kind.items() if kind not in (*_IN_THE_VERDICT, _NOT_CHECKED)]
    on_image = [finding for finding in news if not finding.class_name]
    on_mask = [finding for finding in news if finding.class_name]
    in_turns = [finding for pair in itertools.zip_longest(on_image, on_mask) for finding in pair if finding]
    return in_turns + [by_kind[kind] for kind in _IN_THE_VERDICT if kind in by_kind]


def reasons(record: CaseRecord) -> tuple[list[str], list[str]]:
    """Word a case's findings and notes, as its few main reasons and the further ones.

    A record without findings may still have sentences, as a failed case does.
    """
    if not record.findings:
        return record.reasons[:_MAIN_REASONS], record.reasons[_MAIN_REASONS:]
    titles = {name: plain_words(name)[0] for name in SCORES}
    texts = sentence_per_finding(record.findings, titles, flat=record.voxel_ml is None)
    main = [texts[record.findings.index(finding)] for finding in _main_findings(record)]
    main = [text for text in dict.fromkeys([*main, *record.notes]) if text != verdict(record)][:_MAIN_REASONS]
    return main, [text for text in dict.fromkeys([*texts, *record.notes]) if text not in (*main, verdict(record))]


def most_doubtful_first(records: Iterable[CaseRecord], run: RunRecord | None = None) -> list[CaseRecord]:
    """Sort by flag, then by risk. Where there is none, the plain rule's statistic or else FIU-OD decides.

    The cases in the ``run``'s audit follow the flagged ones, in the random order of their draw.
    """

    def order(record: CaseRecord) -> tuple[float, ...]:
        if run and run.is_audited(record):
            return list(FLAGS).index("review") + 0.5, run.lot(record)
        doubts = record.scores.get("risk"), record.scores.get("extremity", record.scores["fiu_od"])
        return list(FLAGS).index(flag(record)), *(-float("inf") if doubt is None else -doubt for doubt in doubts)

    return sorted(records, key=order)


def true_dice(figures: Mapping[str, float | None], name: str | None) -> float | None:
    """Return a class's Dice from a case's figures in the evaluation, or without a class their mean."""
    return figures.get("dice" if name is None else f"dice/{name}")


def _reference_volume(record: CaseRecord, figures: Mapping[str, float | None], name: str) -> str | None:
    """Word a class's volume in the reference labels, if the evaluation has measured it."""
    if (voxels := figures.get(f"true_voxels/{name}")) is None:
        return None
    return f"{round(voxels)} px" if record.voxel_ml is None else f"{millilitres(voxels * record.voxel_ml)} mL"


def case_facts(case: ReviewedCase, figures: Mapping[str, float | None]) -> dict[str, Any]:
    """Give a case in the form that the page's script uses.

    ``classes`` is in the order of the outlines, and ``listed`` has their numbers with the worst first.

    Args:
        figures: the case's figures in the evaluation, or none.
    """
    record = case.record
    numbers = {name: number for number, name in enumerate(record.classes)}
    main_reasons, further_reasons = reasons(record)
    return {
        "case": record.case,
        "flag": flag(record),
        "verdict": verdict(record),
        "pending": case.why_pending if case.correction or case.review.entries or case.review.doubts else "",
        "reasons": main_reasons,
        "furtherReasons": further_reasons,
        "places": _places(record, numbers),
        "slicesToFix": {"axis": record.slice_axis, "numbers": [found.index + 1 for found in record.slices]},
        **lesion_facts(record, numbers),
        "scores": record.scores,
        "classes": [_class_facts(record, name, number, figures, case.correction) for name, number in numbers.items()],
        "listed": [numbers[name] for name in _worst_first(record)],
    }


def _places(record: CaseRecord, numbers: Mapping[str, int]) -> list[dict[str, Any]]:
    """List where to look: the regions, led by the first one of the structure that the verdict names.

    A flagged structure that has no region is itself the first place.
    """
    places: list[dict[str, Any]] = [
        {"text": region_text(region), "structure": numbers[region.class_name], "region": number}
        for number, region in enumerate(record.regions)
    ]
    worst = worst_class(record)
    names = [region.class_name for region in record.regions]
    if worst is not None and worst in names:
        places.insert(0, places.pop(names.index(worst)))
    elif worst is not None and record.classes[worst].review and record.classes[worst].voxels:
        places.insert(0, {"text": f"{worst}: the whole structure", "structure": numbers[worst]})
    return places


def entry_facts(entry: Entry) -> dict[str, Any]:
    """Give an entry of the review in the form that the page's script uses, with its times in milliseconds."""
    return {
        "mask": entry.mask_id,
        "reader": entry.reader_name,
        "kind": "decision" if entry.decision else "note",
        "value": entry.decision or entry.note,
        "time": round(1000 * entry.earliest),
        "until": round(1000 * entry.latest),
        "when": entry.stated_time,
        "replaces": bool(entry.reader) and not entry.is_unclear,
        "isUnclear": entry.is_unclear,
    }


def _class_facts(
    record: CaseRecord, name: str, number: int, figures: Mapping[str, float | None], correction: Correction | None
) -> dict[str, Any]:
    class_record = record.classes[name]
    facts, expected = [volume(class_record)[1]], class_record.expected
    if correction and name in correction.dice:
        corrected = volume(correction.applied_to(record).classes[name])[1]
        facts.append(f"corrected to {corrected} (Dice {correction.dice[name]:.2f} between the two)")
    elif expected and expected.volume_ml is not None and expected.volume_ml_interval:
        volumes = map(millilitres, (expected.volume_ml, *expected.volume_ml_interval))
        facts.append("expected volume {} mL ({} to {})".format(*volumes))
    if reference := _reference_volume(record, figures, name):
        facts.append(f"reference volume {reference}")
    facts += _class_estimates(record, name)
    if (dice := true_dice(figures, name)) is not None:
        facts.append(f"true Dice {dice:.2f}")
    band = {key: [round(value, 3) for value in values] for key, values in class_record.membership}
    colour = images.outline_colour(number)
    return {"name": name, "colour": colour, "isFlagged": bool(class_record.review), "facts": ", ".join(facts), **band}
