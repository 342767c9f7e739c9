"""The default recipe beside the papers' on every task's choosing patients, and then by itself on the others."""

import numpy as np

from benchmarks.papers.command import Bench, parse
from benchmarks.papers.defaults import compare
from benchmarks.papers.dropout import FIGURES
from benchmarks.papers.measure import measure
from benchmarks.papers.tables import Row, interval, paired, write_rows
from benchmarks.papers.tasks import Task, build
from monai_unc.inferers.recipe import Recipe
from monai_unc.inferers.settings import PAPERS
from monai_unc.quality.evaluation.metrics import spearman

RECIPES = {"papers": PAPERS, "light": {}}


def _confirm(bench: Bench, task: Task) -> Row:
    (figures,) = measure(bench, task, task.report, [None])
    row: Row = {"task": task.name, "n": len(task.report)}
    for name, key in FIGURES.items():
        row |= interval(name, figures[key])
    for name in ("ap_near", "uce_near"):
        row[f"{name}_p_one_pass"] = paired(figures[FIGURES[name]], figures[FIGURES[f"{name}_one_pass"]])
    for column, doubt in (("ranking", figures["fiu_od"]), ("ranking_one_pass", -figures["soft_dice"])):
        row[column] = spearman(np.nan_to_num(doubt, nan=np.inf), -figures["dice"])
    return row


def run(bench: Bench, names: list[str]) -> None:
    tasks, rows = build(bench, names), []
    for task in tasks:
        recipes = {name: Recipe(**each, preserve_energy=task.name == "skin") for name, each in RECIPES.items()}
        most = 2 if bench.size == "toy" else 30
        rows += compare(bench, task, {name: recipe.with_samples(most) for name, recipe in recipes.items()})
    write_rows(bench.results / "light.csv", rows)
    write_rows(bench.results / "defaults_held_out.csv", [_confirm(bench, task) for task in tasks])


if __name__ == "__main__":
    run(*parse(__doc__, ["liver", "prostate", "hippocampus", "skin"]))
