"""What the report says of the cohort as a whole."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from monai_unc.report import charts
from monai_unc.report.worklist import SCORES
from monai_unc.runs.evaluation import Curve, Evaluation
from monai_unc.runs.records import CaseRecord

WORST_SHOWN = 10

_SCORE_LINES = {"fiu_od": "FIU-OD", "soft_dice": "One pass", "volume": "Volume alone"}
_MAP_LINES = {"uncertainty": "Uncertainty", "error_probability": "Error probability", "one_pass": "One pass"}


class Chart(NamedTuple):
    title: str
    caption: str
    image: str


def score_values(records: Sequence[CaseRecord]) -> dict[str, list[float]]:
    """Each score that some case has, without the two that only restate the policy's others."""
    names = [name for name in SCORES if name not in ("p_value", "extremity")]
    values = {name: [value for each in records if (value := each.scores.get(name)) is not None] for name in names}
    return {name: found for name, found in values.items() if found}


def evaluation_charts(evaluation: Evaluation, policy_sha256: str | None) -> list[Chart]:
    """A policy's curve is shown only if it is the one that flagged the cases."""
    scores = _SCORE_LINES | ({"extremity": "Policy"} if evaluation.policy_sha256 == policy_sha256 else {})

    def named(lines: Mapping[str, Curve], titles: Mapping[str, str]) -> dict[str, Curve]:
        return {title: lines[key] for key, title in titles.items() if key in lines}

    found = []
    for name, lines in evaluation.curves.items():
        if name == "reliability":
            caption = "Voxels near the structure. On the diagonal, a map's value is the true chance of an error."
            image = charts.curves(named(lines, _MAP_LINES), "value of the map", "share of wrong voxels", diagonal=True)
            found.append(Chart("Reliability", caption, image))
        elif name == "risk_coverage":
            caption = "The error that remains if only the least doubtful cases are accepted. Lower is better."
            labels = "share of cases accepted", "their mean error, 1 \N{MINUS SIGN} Dice"
            found.append(
                Chart("Risk and coverage", caption, charts.curves(named(lines, scores), *labels, diagonal=False))
            )
        else:
            caption = f"Against the scans of {name.removeprefix('unfamiliar ')}. Nearer the top left is better."
            labels = "share of unfamiliar scans that pass", "share of these scans that pass"
            found.append(Chart("ROC", caption, charts.curves(named(lines, scores), *labels, diagonal=True)))
    return found


def dice_of(evaluation: Evaluation | None) -> dict[str, float]:
    cases = evaluation.cases if evaluation else {}
    return {case: dice for case, figures in cases.items() if (dice := figures.get("dice")) is not None}


def worst_unflagged(records: Sequence[CaseRecord], dice: Mapping[str, float]) -> list[CaseRecord]:
    passed = [each for each in records if not each.review and each.case in dice]
    return sorted(passed, key=lambda each: dice[each.case])[:WORST_SHOWN]
