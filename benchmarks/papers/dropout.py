"""Frequency against signal dropout (Zeevi et al. 2025), without TTA.

Every kind, placement and rate runs on the choosing patients. The rate with the lowest UCE for each kind and
placement then runs on the other patients.
"""

import itertools
from typing import NamedTuple

import numpy as np

from benchmarks.papers import dropout_figures
from benchmarks.papers.command import Bench, parse
from benchmarks.papers.measure import Measured, measure
from benchmarks.papers.tables import Row, interval, paired, write_rows
from benchmarks.papers.tasks import Task, build
from monai_unc.apps.evaluation.tune import RATES
from monai_unc.inferers.recipe import Recipe
from monai_unc.quality.evaluation.metrics import mean

KINDS = ("frequency", "signal")
PLACEMENTS = ("decoder", "encoder", "global")
#: Our names for the figures of `case_figures`. The paper's UCE is that of each class's standard deviation.
FIGURES = {
    "uce": "uce_class_std",
    "dice": "dice",
    "drift": "drift",
    "volume_drift": "volume_drift",
    "fiu_od": "fiu_od",
    "uce_near_std": "uce_near/uncertainty",
    "uce_near": "uce_near/error_probability",
    "uce_near_one_pass": "uce_near/one_pass",
    "uce_near_all_zero": "uce_near/all_zero",
    "ap_near_std": "average_precision_near/uncertainty",
    "ap_near": "average_precision_near/error_probability",
    "ap_near_one_pass": "average_precision_near/one_pass",
}


class Setting(NamedTuple):
    dropout: str
    placement: str
    rate: float
    samples: int


class _Study:
    def __init__(self, bench: Bench, task: Task) -> None:
        self.bench, self.task = bench, task
        toy = bench.size == "toy"
        self.few, self.many = (2, 3) if toy else (5, 30)
        self.counts = (2, 3) if toy else (2, 5, 10, 30)
        self.rates = RATES[3:4] if toy else RATES
        self.placements = PLACEMENTS[:1] if task.costly_encoder else PLACEMENTS

    def measure(self, scans: list, settings: list[Setting]) -> dict[Setting, Measured]:
        """Drift is taken from the same pass at rate 0, because an nnU-Net's mask also averages mirrors."""
        settings = sorted(set(settings), key=lambda each: (each.placement, each))  # neighbours share upstream work
        recipes = [Recipe(tta="none", **each._asdict()) for each in [Setting("signal", "decoder", 0.0, 2), *settings]]
        control, *measured = measure(self.bench, self.task, scans, recipes)
        for figures in measured:
            figures |= {key: figures[key] - control[key] for key in figures if key.startswith("drift")}
            figures["volume_drift"] = (1 + figures["volume_drift"]) / (1 + control["volume_drift"]) - 1
        return dict(zip(settings, measured, strict=True))

    def rows(self, patients: str, measured: dict[Setting, Measured]) -> list[Row]:
        return [
            {"task": self.task.name, "patients": patients, "n": len(figures["dice"]), **setting._asdict()}
            | {name: mean(figures[key]) for name, key in FIGURES.items()}
            | {"drift_p": paired(figures["drift"], 0 * figures["drift"])}
            for setting, figures in measured.items()
        ]

    def run(self) -> tuple[list[Row], list[Row]]:
        """Every setting's mean figures, and the two kinds' best settings with intervals and paired tests."""
        everything = itertools.product(KINDS, self.placements, self.rates, (self.few, self.many))
        grid = self.measure(self.task.choose, [Setting(*each) for each in everything])

        def best(**fixed: object) -> Setting:
            matching = [each for each in grid if fixed.items() <= each._asdict().items()]
            return min(matching, key=lambda each: mean(grid[each]["uce_class_std"]))

        winners = {count: [best(dropout=kind, samples=count) for kind in KINDS] for count in (self.few, self.many)}
        placed = [best(dropout=kind, placement=at, samples=self.many) for kind in KINDS for at in self.placements]
        growing = [each._replace(samples=count) for each in winners[self.many] for count in self.counts]
        held_out = self.measure(self.task.report, [*placed, *growing, *winners[self.few]])
        rows = self.rows("choose", grid) + self.rows("report", held_out)
        if self.task.costly_encoder:
            glance = [Setting(kind, at, self.rates[0], self.few) for kind in KINDS for at in PLACEMENTS]
            rows += self.rows("few", self.measure(self.task.report[:2], glance))
        return rows, [row for pair in winners.values() for row in self.contest(pair, held_out)]

    def contest(self, pair: list[Setting], held_out: dict[Setting, Measured]) -> list[Row]:
        """``unsettled`` is how far the UCE of few samples lies from that of many, as a share of the latter."""
        figures = [dict(held_out[each]) for each in pair]
        suffixes = [key.removeprefix("dice") for key in figures[0] if key.partition("/")[0] == "dice"]
        rows = []
        for suffix in suffixes if len(suffixes) > 2 else suffixes[:1]:
            uce = [each["uce_class_std" + suffix] for each in figures]
            unsettled = [
                np.abs(held_out[setting._replace(samples=self.few)]["uce_class_std" + suffix] / final - 1)
                for setting, final in zip(pair, uce, strict=True)
            ]
            for setting, own, own_uce, own_unsettled in zip(pair, figures, uce, unsettled, strict=True):
                dice, drift = own["dice" + suffix], own["drift" + suffix]
                row = {"task": self.task.name, "class": suffix[1:] or "all", "n": len(dice), **setting._asdict()}
                row |= interval("dice", dice) | interval("uce", own_uce) | {"uce_p_kinds": paired(*uce)}
                row |= interval("drift_percent", 100 * drift / mean(dice)) | {"drift_p": paired(drift, 0 * drift)}
                if setting.samples == self.many:
                    row |= interval("unsettled", own_unsettled) | {"unsettled_p_kinds": paired(*unsettled)}
                rows.append(row if suffix else row | _near_structure(own, figures))
        return rows


def _near_structure(own: Measured, both: list[Measured]) -> Row:
    row: Row = {}
    for name, key in FIGURES.items():
        if "_near" in name:
            row |= interval(name, own[key])
    for name in ("ap_near", "uce_near"):
        row[f"{name}_p_kinds"] = paired(*(each[FIGURES[name]] for each in both))
        row[f"{name}_p_one_pass"] = paired(own[FIGURES[name]], own[FIGURES[f"{name}_one_pass"]])
    return row


def run(bench: Bench, names: list[str]) -> None:
    settings, contests = [], []
    for task in build(bench, names):
        rows, best = _Study(bench, task).run()
        settings += rows
        contests += best
    write_rows(bench.results / "dropout_settings.csv", settings)
    write_rows(bench.results / "dropout_best.csv", contests)
    dropout_figures.rates(settings, bench.results / "dropout_rates.png")
    dropout_figures.convergence(settings, contests, bench.results / "dropout_convergence.png")


if __name__ == "__main__":
    run(*parse(__doc__, ["liver", "prostate", "hippocampus", "lungs"]))
