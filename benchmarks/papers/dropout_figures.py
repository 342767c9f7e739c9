"""The figures of the dropout experiment, drawn from its tables."""

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from benchmarks.papers.tables import Row

_COLOURS = {"frequency": "#0072b2", "signal": "#d55e00"}
_LINES = {"decoder": "-", "encoder": "--", "global": ":"}
_PANELS = {
    "uce": "UCE of the deviation,\nwhole image",
    "ap_near": "Average precision\nnear the structure",
    "drift": "Change in Dice",
}


def _where(rows: list[Row], **wanted: Any) -> list[Row]:
    return [row for row in rows if wanted.items() <= row.items()]


def rates(rows: list[Row], path: Path) -> None:
    rows = _where(rows, patients="choose", samples=max(row["samples"] for row in rows))
    tasks = list(dict.fromkeys(row["task"] for row in rows))
    figure = Figure(figsize=(3.2 * len(tasks), 8.4), layout="constrained")
    for task, column in zip(tasks, figure.subplots(len(_PANELS), len(tasks), squeeze=False).T, strict=True):
        own = _where(rows, task=task)
        ticks = sorted({row["rate"] for row in own})
        for (name, title), axes in zip(_PANELS.items(), column, strict=True):
            for kind, colour in _COLOURS.items():
                for placement, style in _LINES.items():
                    if line := _where(own, dropout=kind, placement=placement):
                        points = [row["rate"] for row in line], [row[name] for row in line]
                        axes.plot(*points, style, color=colour, marker=".", label=f"{kind}, {placement}")
            axes.set(xscale="log", ylabel=title if task == tasks[0] else "")
            axes.set_xticks(ticks, [f"{rate:g}" for rate in ticks])
            axes.tick_params(axis="x", which="minor", bottom=False, labelbottom=False)
        column[0].set(title=f"{task}, {own[0]['n']} patients", yscale="log")
        column[1].axhline(own[0]["ap_near_one_pass"], color="grey", linewidth=1, label="one pass")
        column[2].set_yscale("symlog", linthresh=0.01)
        column[2].set(xlabel="rate")
    figure.legend(*figure.axes[len(tasks)].get_legend_handles_labels(), loc="outside lower center", ncols=4)
    figure.savefig(path, dpi=80)


def convergence(rows: list[Row], best: list[Row], path: Path) -> None:
    winners = _where(best, samples=max(row["samples"] for row in best), **{"class": "all"})
    tasks = list(dict.fromkeys(row["task"] for row in winners))
    figure = Figure(figsize=(3.2 * len(tasks), 3), layout="constrained")
    for task, axes in zip(tasks, figure.subplots(1, len(tasks), squeeze=False)[0], strict=True):
        for winner in _where(winners, task=task):
            setting = {key: winner[key] for key in ("task", "dropout", "placement", "rate")}
            line = _where(rows, patients="report", **setting)
            label = "{dropout}, {placement}, {rate:g}".format(**setting)
            points = [row["samples"] for row in line], [row["uce"] for row in line]
            axes.plot(*points, marker=".", color=_COLOURS[winner["dropout"]], label=label)
            axes.set(title=f"{task}, {winner['n']} patients", xlabel="samples")
        axes.legend(fontsize=8)
    figure.axes[0].set_ylabel("UCE of the deviation")
    figure.savefig(path, dpi=80)
