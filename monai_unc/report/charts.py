"""The cohort's charts, as SVG images. They are dark on white for paper, and the page inverts them on a screen."""

import base64
import io
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib import style
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator

from monai_unc.measures.summary import higher_is_better
from monai_unc.policy.scales import Scale
from monai_unc.report.worklist import SCORES
from monai_unc.runs.evaluation import Curve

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
