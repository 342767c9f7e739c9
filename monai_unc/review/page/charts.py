"""What the report shows of the cohort as a whole: SVG charts, and the values for its script to plot."""

import base64
import io
import math
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib import style
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator, PercentFormatter

from monai_unc.metrics.scores import higher_is_better
from monai_unc.quality.plain_rule import Scale
from monai_unc.records.results import CaseRecord, Curve, Evaluation
from monai_unc.review.page import worklist
from monai_unc.review.page.worklist import SCORES

#: A point of the reliability diagram with fewer voxels than this is mostly chance.
_FEW_VOXELS = 100

_INK, _FAINT, _LIMIT = "#14181f", "#6b7584", "#b96a00"
_LINE_COLOURS = ("#0072b2", "#c77700", "#b04a94", "#00875f", "#7a7000")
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

_WORST_SHOWN = 10

_SCORE_TITLES = {"fiu_od": "Doubt (FIU-OD)", "soft_dice": "Model's confidence", "volume": "Volume alone"}
_MAP_TITLES = {
    "uncertainty": "Uncertainty",
    "error_probability": "Error probability",
    "one_pass": "Model's confidence",
    "calibrated_error": "Calibrated error",
}


def _bad_end(higher_is_better: bool) -> str:
    return "lower is worse" if higher_is_better else "higher is worse"


def _svg(figure: Figure) -> str:
    """Encode a figure as an SVG data URI."""
    stream = io.BytesIO()
    figure.savefig(stream, format="svg", transparent=True, metadata=dict.fromkeys(("Date", "Creator", "Type")))
    return "data:image/svg+xml;base64," + base64.b64encode(stream.getvalue()).decode()


@style.context(_STYLE, after_reset=True)
def distributions(scores: Mapping[str, Sequence[float]], scales: Mapping[str, Scale]) -> str:
    """Draw a histogram of each score, over that of the calibration cases and with the policy's threshold."""
    columns = min(len(scores), 4)
    rows = math.ceil(len(scores) / columns)
    figure = Figure(figsize=(13, 3 * rows + 0.3))
    edge = 1 / figure.get_figheight()
    figure.subplots_adjust(0.05, 0.95 * edge, 0.99, 1 - 0.6 * edge, wspace=0.22, hspace=0.85)
    for number, (name, values) in enumerate(scores.items(), 1):
        axes = figure.add_subplot(rows, 4, number)
        scale = scales.get(name)
        calibration = scale.values if scale else []
        bins = np.histogram_bin_edges([*values, *calibration], 24)
        if calibration:
            shares = np.histogram(calibration, bins)[0] / len(calibration)
            axes.stairs(100 * shares, bins, fill=True, color="#b9c1cc", label="calibration cases")
        shares = np.histogram(values, bins)[0] / len(values)
        axes.stairs(100 * shares, bins, color=_LINE_COLOURS[0], fill=not scales, linewidth=1.6, label="this run")
        if scale and scale.threshold is not None:
            axes.axvline(scale.threshold, color=_LIMIT, linestyle="--", label="threshold for review")
        title, meaning = worklist.plain_words(name)
        axes.set(
            title=title,
            xlabel=f"{_bad_end(higher_is_better(name))}\n{textwrap.fill(meaning, 40)}",
            ylabel="% of cases" if number % 4 == 1 else "",
        )
        axes.xaxis.set_major_locator(MaxNLocator(4))
        if name == "risk":
            axes.xaxis.set_major_formatter(PercentFormatter(1))
        axes.yaxis.set_major_locator(MaxNLocator(3))
    if scales:
        keys: dict[str, Any] = {}
        for axes in figure.axes:
            handles, labels = axes.get_legend_handles_labels()
            keys.update(zip(labels, handles, strict=True))
        figure.legend(keys.values(), keys.keys(), loc="upper left", ncols=3)
    return _svg(figure)


@style.context(_STYLE, after_reset=True)
def curves(lines: Mapping[str, Curve], xlabel: str, ylabel: str, *, diagonal: bool) -> str:
    """Draw named curves in one chart, as an SVG data URI."""
    figure = Figure(figsize=(4.2, 3.8))
    axes = figure.add_axes((0.16, 0.13, 0.81, 0.84), xlabel=xlabel, ylabel=ylabel, xlim=(-0.02, 1.02))
    if diagonal:
        axes.plot([0, 1], [0, 1], color=_FAINT, linewidth=0.7)
    for (name, line), colour, dashes in zip(lines.items(), _LINE_COLOURS, _DASHES, strict=False):
        axes.plot(line.x, line.y, color=colour, linestyle=dashes, label=name)
    axes.legend(loc="best")
    return _svg(figure)


@style.context(_STYLE, after_reset=True)
def reliability(lines: Mapping[str, Curve]) -> str:
    """Draw a reliability diagram, with each bin's number of voxels below. A line joins only bins with enough."""
    figure = Figure(figsize=(4.2, 4.9))
    limits = (-0.02, 1.02)
    axes = figure.add_axes((0.16, 0.34, 0.81, 0.64), ylabel="share of wrong voxels", xlim=limits, xticklabels=[])
    below = figure.add_axes(
        (0.16, 0.1, 0.81, 0.2), xlabel="value of the map", ylabel="voxels", xlim=limits, yscale="log"
    )
    axes.plot([0, 1], [0, 1], color=_FAINT, linewidth=0.7)
    for (name, line), colour, dashes in zip(lines.items(), _LINE_COLOURS, _DASHES, strict=False):
        x, y = np.array(line.x), np.array(line.y)
        counts = np.array(line.counts) if line.counts else np.full(len(x), np.nan)
        few = counts < _FEW_VOXELS
        axes.plot(x[~few], y[~few], color=colour, linestyle=dashes, marker=".", label=name)
        axes.plot(x[few], y[few], "o", color=colour, fillstyle="none", markersize=4)
        for at, height, count in zip(x[few], y[few], counts[few], strict=True):
            axes.annotate(f"{count:.0f}", (at, height), (3, 3), textcoords="offset points", color=colour, fontsize=7)
        below.plot(x, counts, color=colour, linestyle=dashes, marker=".")
    below.yaxis.set_major_formatter(EngFormatter(sep=""))
    below.minorticks_off()
    axes.legend(loc="best")
    return _svg(figure)


class Chart(NamedTuple):
    """A chart of the evaluation. ``image`` is an SVG data URI."""

    title: str
    caption: str
    image: str


def score_values(records: Sequence[CaseRecord]) -> dict[str, list[float]]:
    """Collect each score's values over the cases with a mask, except the two scores that only restate others."""
    names = [name for name in SCORES if name not in ("p_value", "extremity")]
    with_a_mask = [record for record in records if record.status == "ok"]
    by_score = {}
    for name in names:
        scores = [record.scores.get(name) for record in with_a_mask]
        if values := [score for score in scores if score is not None]:
            by_score[name] = values
    return by_score


def series(records: Sequence[CaseRecord], evaluation: Evaluation | None) -> list[dict[str, Any]]:
    """List what the grouped charts show: each quantity's title, the end that is bad, and each case's value."""
    estimates = [worklist.estimate(record, worklist.worst_class(record)) for record in records]
    expected = [estimate.dice if estimate else None for estimate in estimates]
    figures = evaluation.cases if evaluation else {}
    true = [worklist.true_dice(figures.get(record.case, {}), worklist.worst_class(record)) for record in records]
    quantities = [
        ("The worst structure's true Dice", True, true),
        ("The worst structure's expected Dice", True, expected),
    ]
    for name in score_values(records):
        values = [record.scores.get(name) for record in records]
        quantities.append((worklist.plain_words(name)[0], higher_is_better(name), values))
    return [
        {"title": title, "bad": _bad_end(higher), "values": values, "isRisk": title == SCORES["risk"][0]}
        for title, higher, values in quantities
        if any(value is not None for value in values)
    ]


def evaluation_charts(evaluation: Evaluation, policy_sha256: str | None) -> list[Chart]:
    """Draw the curves of an evaluation. A policy's curve is shown only if that policy flagged the cases."""
    same_policy = evaluation.policy_sha256 == policy_sha256
    scores = _SCORE_TITLES | ({"risk": "Risk", "extremity": "Policy"} if same_policy else {})
    maps = {name: title for name, title in _MAP_TITLES.items() if same_policy or name != "calibrated_error"}

    def named(lines: Mapping[str, Curve], titles: Mapping[str, str]) -> dict[str, Curve]:
        return {title: lines[key] for key, title in titles.items() if key in lines}

    charts = []
    unfamiliar = [name for name in evaluation.curves if name.startswith("unfamiliar ")]
    for name, lines in evaluation.curves.items():
        if name == "reliability":
            caption = (
                "The reliability of each map near the structure. On the diagonal, a map's value is the true chance of "
                "an error. Above it is the bad side: the map hides errors. "
                f"A hollow point has under {_FEW_VOXELS} voxels, and shows their number."
            )
            charts.append(Chart("Can the colours be trusted?", caption, reliability(named(lines, maps))))
        elif name == "risk_coverage":
            caption = "The error that remains if only the least doubtful cases are accepted. Higher is worse."
            labels = "share of cases accepted", "their mean error, 1 \N{MINUS SIGN} Dice"
            image = curves(named(lines, scores), *labels, diagonal=False)
            charts.append(Chart("How much error is left after review?", caption, image))
        else:
            which = f" of run {unfamiliar.index(name) + 1} after --ood" if len(unfamiliar) > 1 else ""
            caption = f"Against the unfamiliar scans{which}. In this ROC curve, further from the top left is worse."
            labels = "share of unfamiliar scans not flagged", "share of this run's scans not flagged"
            image = curves(named(lines, scores), *labels, diagonal=True)
            charts.append(Chart("Are unfamiliar scans noticed?", caption, image))
    return charts


def dice_of(evaluation: Evaluation | None) -> dict[str, float]:
    """Return each labelled case's Dice, by its name."""
    cases = evaluation.cases if evaluation else {}
    return {case: dice for case, figures in cases.items() if (dice := figures.get("dice")) is not None}


def worst_unflagged(records: Sequence[CaseRecord], dice: Mapping[str, float]) -> list[CaseRecord]:
    """Select the labelled cases with the lowest Dice among those that were not flagged."""
    unflagged = [record for record in records if not record.review and record.case in dice]
    return sorted(unflagged, key=lambda record: dice[record.case])[:_WORST_SHOWN]
