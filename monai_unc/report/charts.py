"""What the report says of the cohort as a whole, in sentences and in SVG charts."""

import base64
import io
import math
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib import style
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator

from monai_unc.measures.scores import higher_is_better
from monai_unc.policy.plain_rule import Scale
from monai_unc.records.results import CaseRecord, Curve, Evaluation
from monai_unc.report import worklist
from monai_unc.report.worklist import SCORES
from monai_unc.runs.table import without_folders

MOST_GROUPS = 12
NOT_GIVEN, OTHERS = "not given", "others"

_YEAR = r"(?P<year>(?:19|20)\d\d)"
_DATES = (
    re.compile(rf"{_YEAR}[-/.]?(?P<month>0[1-9]|1[0-2])[-/.]?(?:0[1-9]|[12]\d|3[01])(?:[ T].*)?"),
    re.compile(rf"\d\d?\.(?P<month>\d\d?)\.{_YEAR}(?: .*)?"),
    re.compile(rf"\d\d?[-/]\d\d?[-/]{_YEAR}(?: .*)?"),  # the month may come first or second
)


def groupings(cases: Sequence[str], columns: Mapping[str, Mapping[str, str]]) -> dict[str, list[str]]:
    """For each such column, each case's group. A column with a value of its own for each case, such as a patient's
    name, makes no groups, and so stays out of the page."""
    headings = dict.fromkeys(heading for case in cases for heading in columns.get(case, {}))
    cells = {
        heading: [without_folders(columns.get(case, {}).get(heading, "")) for case in cases] for heading in headings
    }
    return {heading: groups for heading, values in cells.items() if (groups := _groups(values))}


def _groups(values: list[str]) -> list[str] | None:
    """Dates go by day, month or year, whichever first gives few enough groups."""
    coarser: list[Callable[[str], str]] = [str, _month, _year]
    for coarsen in coarser:
        groups = [coarsen(each) or NOT_GIVEN for each in values]
        given = [each for each in groups if each != NOT_GIVEN]
        if 1 < len(set(groups)) <= MOST_GROUPS and len(set(given)) < len(given):
            return groups
    counts = Counter(filter(None, values))
    if not MOST_GROUPS < len(counts) <= len(values) / 5:
        return None
    common = dict(counts.most_common(MOST_GROUPS - 1))
    return [each if each in common else OTHERS if each else NOT_GIVEN for each in values]


def _date(value: str) -> dict[str, str]:
    return next((match.groupdict() for each in _DATES if (match := each.fullmatch(value))), {})


def _month(value: str) -> str:
    date = _date(value)
    return f"{date['year']}-{int(date['month']):02}" if "month" in date else _year(value)


def _year(value: str) -> str:
    return _date(value).get("year", value)


#: A point of the reliability diagram with fewer voxels than this is mostly chance.
FEW = 100

_INK, _FAINT, _LIMIT = "#14181f", "#6b7584", "#b96a00"
_LINES = ("#0072b2", "#c77700", "#b04a94", "#00875f", "#7a7000")
_DASHES = ("-", "--", "-.", ":", (0, (6, 2)))
_STYLE: dict[Any, Any] = {
    **dict.fromkeys(("text.color", "axes.labelcolor", "xtick.labelcolor", "ytick.labelcolor"), _INK),
    **dict.fromkeys(("axes.edgecolor", "xtick.color", "ytick.color"), _FAINT),
    "axes.spines.top": False,
    "axes.spines.right": False,
    "font.size": 10,
    "axes.titlesize": 11,
    "axes.titleweight": "bold",
    "legend.frameon": False,
    "svg.hashsalt": "monai_unc",  # the same run gives the same page
    "text.parse_math": False,
    "text.usetex": False,
}


def bad_end(higher_is_better: bool) -> str:
    return "lower is worse" if higher_is_better else "higher is worse"


def _svg(figure: Figure) -> str:
    stream = io.BytesIO()
    figure.savefig(stream, format="svg", transparent=True, metadata=dict.fromkeys(("Date", "Creator", "Type")))
    return "data:image/svg+xml;base64," + base64.b64encode(stream.getvalue()).decode()


@style.context(_STYLE, after_reset=True)
def distributions(scores: Mapping[str, Sequence[float]], scales: Mapping[str, Scale]) -> str:
    """A histogram of each score, over that of the calibration cases and with the policy's threshold."""
    columns = min(len(scores), 4)
    rows = math.ceil(len(scores) / columns)
    figure = Figure(figsize=(13, 2.5 * rows + 0.3))
    edge = 1 / figure.get_figheight()
    figure.subplots_adjust(0.05, 0.5 * edge, 0.99, 1 - 0.6 * edge, wspace=0.22, hspace=0.6)
    for number, (name, values) in enumerate(scores.items(), 1):
        axes, scale = figure.add_subplot(rows, 4, number), scales.get(name)
        ordinary = scale.values if scale else []
        bins = np.histogram_bin_edges([*values, *ordinary], 24)
        if ordinary:
            shares = np.histogram(ordinary, bins)[0] / len(ordinary)
            axes.stairs(100 * shares, bins, fill=True, color="#b9c1cc", label="calibration cases")
        shares = np.histogram(values, bins)[0] / len(values)
        axes.stairs(100 * shares, bins, color=_LINES[0], fill=not scales, linewidth=1.6, label="this run")
        if scale and scale.threshold is not None:
            axes.axvline(scale.threshold, color=_LIMIT, linestyle="--", label="threshold for review")
        axes.set(
            title=SCORES[name][0],
            xlabel=bad_end(higher_is_better(name)),
            ylabel="% of cases" if number % 4 == 1 else "",
        )
        axes.xaxis.set_major_locator(MaxNLocator(4))
        axes.yaxis.set_major_locator(MaxNLocator(3))
    if scales:
        figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="upper left", ncols=3)
    return _svg(figure)


@style.context(_STYLE, after_reset=True)
def curves(lines: Mapping[str, Curve], xlabel: str, ylabel: str, *, diagonal: bool) -> str:
    figure = Figure(figsize=(4.2, 3.8))
    axes = figure.add_axes((0.16, 0.13, 0.81, 0.84), xlabel=xlabel, ylabel=ylabel, xlim=(-0.02, 1.02))
    if diagonal:
        axes.plot([0, 1], [0, 1], color=_FAINT, linewidth=0.7)
    for (name, line), colour, dashes in zip(lines.items(), _LINES, _DASHES, strict=False):
        axes.plot(line.x, line.y, color=colour, linestyle=dashes, label=name)
    axes.legend(loc="best")
    return _svg(figure)


@style.context(_STYLE, after_reset=True)
def reliability(lines: Mapping[str, Curve]) -> str:
    """With the number of voxels in each bin below. A line joins only the bins that have enough."""
    figure = Figure(figsize=(4.2, 4.9))
    limits = (-0.02, 1.02)
    axes = figure.add_axes((0.16, 0.34, 0.81, 0.64), ylabel="share of wrong voxels", xlim=limits, xticklabels=[])
    below = figure.add_axes(
        (0.16, 0.1, 0.81, 0.2), xlabel="value of the map", ylabel="voxels", xlim=limits, yscale="log"
    )
    axes.plot([0, 1], [0, 1], color=_FAINT, linewidth=0.7)
    for (name, line), colour, dashes in zip(lines.items(), _LINES, _DASHES, strict=False):
        x, y = np.array(line.x), np.array(line.y)
        counts = np.array(line.counts) if line.counts else np.full(len(x), np.nan)
        few = counts < FEW
        axes.plot(x[~few], y[~few], color=colour, linestyle=dashes, marker=".", label=name)
        axes.plot(x[few], y[few], "o", color=colour, fillstyle="none", markersize=4)
        for at, height, count in zip(x[few], y[few], counts[few], strict=True):
            axes.annotate(f"{count:.0f}", (at, height), (3, 3), textcoords="offset points", color=colour, fontsize=7)
        below.plot(x, counts, color=colour, linestyle=dashes, marker=".")
    below.yaxis.set_major_formatter(EngFormatter(sep=""))
    below.minorticks_off()
    axes.legend(loc="best")
    return _svg(figure)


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
        {"title": title, "bad": bad_end(higher), "values": values}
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
                f"the bad side: the map hides errors. A hollow point has under {FEW} voxels, "
                "and shows their number."
            )
            found.append(Chart("Reliability", caption, reliability(named(lines, maps))))
        elif name == "risk_coverage":
            caption = "The error that remains if only the least doubtful cases are accepted. Higher is worse."
            labels = "share of cases accepted", "their mean error, 1 \N{MINUS SIGN} Dice"
            found.append(Chart("Risk and coverage", caption, curves(named(lines, scores), *labels, diagonal=False)))
        else:
            which = f" of run {unfamiliar.index(name) + 1} after --ood" if len(unfamiliar) > 1 else ""
            caption = f"Against the unfamiliar scans{which}. Further from the top left is worse."
            labels = "share of unfamiliar scans that pass", "share of these scans that pass"
            found.append(Chart("ROC", caption, curves(named(lines, scores), *labels, diagonal=True)))
    return found


def dice_of(evaluation: Evaluation | None) -> dict[str, float]:
    cases = evaluation.cases if evaluation else {}
    return {case: dice for case, figures in cases.items() if (dice := figures.get("dice")) is not None}


def worst_unflagged(records: Sequence[CaseRecord], dice: Mapping[str, float]) -> list[CaseRecord]:
    passed = [each for each in records if not each.review and each.case in dice]
    return sorted(passed, key=lambda each: dice[each.case])[:WORST_SHOWN]
