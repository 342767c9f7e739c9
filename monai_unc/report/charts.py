"""The cohort's charts, as SVG images."""

import base64
import io
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib import style
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from monai_unc.decision.scales import Scale
from monai_unc.report.worklist import SCORES
from monai_unc.runs.evaluation import Curve

_INK, _FAINT, _LIMIT = "#e8ecf1", "#8993a1", "#ffb340"
_LINES = ("#56b4e9", "#e69f00", "#d98cc0", "#2ec79a", "#f0e442")
_DASHES = ("-", "--", "-.", ":", (0, (6, 2)))
_STYLE: dict[Any, Any] = {
    **dict.fromkeys(("text.color", "axes.labelcolor", "xtick.labelcolor", "ytick.labelcolor"), _INK),
    **dict.fromkeys(("axes.edgecolor", "xtick.color", "ytick.color"), _FAINT),
    "axes.spines.top": False,
    "axes.spines.right": False,
    "font.size": 9,
    "legend.frameon": False,
    "svg.hashsalt": "monai_unc",  # the same run gives the same page
    "text.parse_math": False,
    "text.usetex": False,
}


def _svg(figure: Figure) -> str:
    stream = io.BytesIO()
    figure.savefig(stream, format="svg", transparent=True, metadata=dict.fromkeys(("Date", "Creator", "Type")))
    return "data:image/svg+xml;base64," + base64.b64encode(stream.getvalue()).decode()


@style.context(_STYLE, after_reset=True)
def distributions(scores: Mapping[str, Sequence[float]], scales: Mapping[str, Scale]) -> str:
    """A histogram of each score, over that of the calibration cases and with the policy's threshold."""
    columns = min(len(scores), 4)
    rows = math.ceil(len(scores) / columns)
    figure = Figure(figsize=(13, 2.4 * rows + 0.3))
    edge = 1 / figure.get_figheight()
    figure.subplots_adjust(0.05, 0.5 * edge, 0.99, 1 - 0.4 * edge, wspace=0.22, hspace=0.42)
    for number, (name, values) in enumerate(scores.items(), 1):
        axes, scale = figure.add_subplot(rows, 4, number), scales.get(name)
        ordinary = scale.values if scale else []
        bins = np.histogram_bin_edges([*values, *ordinary], 24)
        if ordinary:
            shares = np.histogram(ordinary, bins)[0] / len(ordinary)
            axes.stairs(100 * shares, bins, fill=True, color="#566070", label="calibration cases")
        shares = np.histogram(values, bins)[0] / len(values)
        axes.stairs(100 * shares, bins, color=_LINES[0], fill=not scales, linewidth=1.6, label="this run")
        if scale and scale.threshold is not None:
            axes.axvline(scale.threshold, color=_LIMIT, linestyle="--", label="threshold for review")
        axes.set(xlabel=SCORES[name][0], ylabel="% of cases" if number % 4 == 1 else "")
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
