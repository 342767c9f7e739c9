"""Recipes on labelled scans, by the code behind ``monai-unc tune``. Each result is kept, so a command resumes."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from benchmarks.papers.command import Bench
from benchmarks.papers.tasks import Task
from monai_unc import find_cases, load
from monai_unc.apps.evaluation.tune import Figures, Trials
from monai_unc.inferers.recipe import Recipe
from monai_unc.io.labels import Labels

#: Each figure, with a value for each scan.
Measured = dict[str, np.ndarray]


def _on_scan(task: Task, scan: Path, recipes: Sequence[Recipe | None], journals: Path) -> list[Figures | None]:
    model, (case,) = load(task.model, **task.settings), find_cases(scan)
    trials = Trials(model, Labels(task.labels), journals / scan.parent.name / f"{case.name}.json")
    chosen = [each or model.recipe for each in recipes]
    if tried := len(list(trials.run(case, chosen))):
        print(f"{task.name}, {case.name}: {tried} recipes", flush=True)
    return [trials.result(case, recipe) for recipe in chosen]


def measure(bench: Bench, task: Task, scans: Sequence[Path], recipes: Sequence[Recipe | None]) -> list[Measured]:
    """One entry for each recipe. None is the model's default."""
    by_scan = bench.each(_on_scan, [(task, scan, recipes, bench.work / task.name / "trials") for scan in scans])
    return [
        {key: np.array([each.get(key) for each in results], dtype=float) for key in results[0]}
        for results in zip(*by_scan, strict=True)
    ]
