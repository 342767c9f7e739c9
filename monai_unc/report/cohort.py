"""What the report says of the cohort as a whole."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from monai_unc.measures.summary import higher_is_better
from monai_unc.report import charts, worklist
from monai_unc.report.worklist import SCORES
from monai_unc.runs.evaluation import Curve, Evaluation
from monai_unc.runs.records import CaseRecord

WORST_SHOWN = 10

_SCORE_LINES = {"fiu_od": "FIU-OD", "soft_dice": "One pass", "volume": "Volume alone"}
_MAP_LINES = {
    "uncertainty": "Uncertainty",
    "error_probability": "Error probability",
    "one_pass": "One pass",
    "calibrated_error": "Calibrated error",
}


class Chart(NamedTuple):
    title: str
    caption: str
    image: str


def score_values(records: Sequence[CaseRecord]) -> dict[str, list[float]]:
    """Each score that some case has, without the two that only restate the policy's others."""
    names = [name for name in SCORES if name not in ("p_value", "extremity")]
    with_a_mask = [record for record in records if record.status == "ok"]
    values = {name: [value for each in with_a_mask if (value := each.scores.get(name)) is not None] for name in names}
    return {name: found for name, found in values.items() if found}


def estimated(records: Sequence[CaseRecord]) -> str:
    """What the policy estimates of a structure."""
    found = (worklist.estimate(each, worklist.worst_class(each)) for each in records)
    return next((each.title for each in found if each), "expected Dice")


def series(records: Sequence[CaseRecord], dice: Mapping[str, float]) -> list[dict[str, Any]]:
    """What the grouped charts show: for each its title, the end that is bad, and each case's value."""
    estimates = [worklist.estimate(each, worklist.worst_class(each)) for each in records]
    found = [
        ("Dice against the labels", True, [dice.get(each.case) for each in records]),
        (f"The worst structure's {estimated(records)}", True, [each and each.value for each in estimates]),
        *((SCORES[n][0], higher_is_better(n), [each.scores.get(n) for each in records]) for n in score_values(records)),
    ]
    return [
        {"title": title, "bad": charts.bad_end(higher), "values": values}
        for title, higher, values in found
        if any(each is not None for each in values)
    ]


def evaluation_charts(evaluation: Evaluation, policy_sha256: str | None) -> list[Chart]:
    """A policy's curve is shown only if it is the one that flagged the cases."""
    same = evaluation.policy_sha256 == policy_sha256
    scores = _SCORE_LINES | ({"risk": "Risk", "extremity": "Policy"} if same else {})
    maps = {name: title for name, title in _MAP_LINES.items() if same or name != "calibrated_error"}

    def named(lines: Mapping[str, Curve], titles: Mapping[str, str]) -> dict[str, Curve]:
        return {title: lines[key] for key, title in titles.items() if key in lines}

    found, unfamiliar = [], [name for name in evaluation.curves if name.startswith("unfamiliar ")]
    for name, lines in evaluation.curves.items():
        if name == "reliability":
            caption = (
                "Voxels near the structure. On the diagonal, a map's value is the true chance of an error. Above it is "
                f"the bad side: the map hides errors. A hollow point has under {charts.FEW} voxels, "
                "and shows their number."
            )
            found.append(Chart("Reliability", caption, charts.reliability(named(lines, maps))))
        elif name == "risk_coverage":
            caption = "The error that remains if only the least doubtful cases are accepted. Higher is worse."
            labels = "share of cases accepted", "their mean error, 1 \N{MINUS SIGN} Dice"
            found.append(
                Chart("Risk and coverage", caption, charts.curves(named(lines, scores), *labels, diagonal=False))
            )
        else:
            which = f" of run {unfamiliar.index(name) + 1} after --ood" if len(unfamiliar) > 1 else ""
            caption = f"Against the unfamiliar scans{which}. Further from the top left is worse."
            labels = "share of unfamiliar scans that pass", "share of these scans that pass"
            found.append(Chart("ROC", caption, charts.curves(named(lines, scores), *labels, diagonal=True)))
    return found


def dice_of(evaluation: Evaluation | None) -> dict[str, float]:
    cases = evaluation.cases if evaluation else {}
    return {case: dice for case, figures in cases.items() if (dice := figures.get("dice")) is not None}


def worst_unflagged(records: Sequence[CaseRecord], dice: Mapping[str, float]) -> list[CaseRecord]:
    passed = [each for each in records if not each.review and each.case in dice]
    return sorted(passed, key=lambda each: dice[each.case])[:WORST_SHOWN]
