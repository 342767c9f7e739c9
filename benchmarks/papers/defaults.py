"""Variations of the papers' recipe on every task's choosing patients.

Each scan also runs as a degraded copy, so that there are bad masks to catch.
"""

from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np
from PIL import Image
from scipy import ndimage

from benchmarks.papers.command import Bench, parse
from benchmarks.papers.dropout import FIGURES
from benchmarks.papers.measure import measure
from benchmarks.papers.tables import Row, write_rows
from benchmarks.papers.tasks import Task, build
from monai_unc.inferers.recipe import Recipe
from monai_unc.inferers.settings import PAPERS
from monai_unc.quality.evaluation.metrics import mean, spearman
from monai_unc.transforms.tta import TTAFlip, TTAGamma, TTANoise, TTARotate, TTAScale

VARIATIONS: dict[str, dict[str, Any]] = {
    "base": {},
    "no dropout": {"dropout": "none"},
    "no TTA": {"tta": "none"},
    "flips only": {"tta": "flip"},
    "5 degrees, 5%": {"tta": [TTAFlip(), TTARotate(5), TTAScale(0.05)]},
    "20 degrees, 20%": {"tta": [TTAFlip(), TTARotate(20), TTAScale(0.2)]},
    "with noise and gamma": {"tta": [TTAFlip(), TTARotate(), TTAScale(), TTANoise(), TTAGamma()]},
    "decoder 0.02": {"rate": 0.02},
    "decoder 0.04": {"rate": 0.04},
    "decoder 0.16": {"rate": 0.16},
    "encoder 0.08": {"placement": "encoder", "rate": 0.08},
    "global 0.04": {"placement": "global", "rate": 0.04},
    "energy preserved": {"preserve_energy": True},
    "FFT in plane": {"fft_axes": "in_plane"},
    "10 views": {"views": 10},
    "10 samples": {"samples": 10},
}


def degraded(scans: list[Path], folder: Path) -> list[Path]:
    """In turn with noise of 0.7 of each channel's deviation, and blurred in-plane by 3% of the width."""
    folder.mkdir(parents=True, exist_ok=True)
    copies = []
    for number, path in enumerate(scans):
        picture = path.suffix in (".png", ".jpg")
        values = np.asarray(Image.open(path), dtype=float) if picture else nib.load(path).get_fdata()
        if number % 2:
            values = ndimage.gaussian_filter(values, 0.03 * len(values), axes=(0, 1))
        else:
            deviation = values.std(axis=(0, 1) if picture else (0, 1, 2))
            values = values + 0.7 * deviation * np.random.default_rng(number).standard_normal(values.shape)
        copies.append(folder / (f"{path.stem}.png" if picture else path.name))
        if picture:
            Image.fromarray(np.uint8(values.clip(0, 255).round())).save(copies[-1])
        else:
            nib.save(nib.Nifti1Image(np.float32(values), nib.load(path).affine), copies[-1])
    return copies


def compare(bench: Bench, task: Task, recipes: dict[str, Recipe]) -> list[Row]:
    """``ranking`` is Spearman's correlation of FIU-OD with 1 - Dice, over clean and degraded scans."""
    scans = [*task.choose, *degraded(task.choose, bench.work / task.name / "degraded")]
    clean = slice(len(task.choose))
    rows = []
    for name, figures in zip(recipes, measure(bench, task, scans, list(recipes.values())), strict=True):
        row: Row = {"task": task.name, "n": len(task.choose), "recipe": name}
        row |= {ours: mean(figures[key][clean]) for ours, key in FIGURES.items()}
        for column, doubt in (("ranking", figures["fiu_od"]), ("ranking_one_pass", -figures["soft_dice"])):
            row[column] = spearman(np.nan_to_num(doubt, nan=np.inf), -figures["dice"])
        rows.append(row | {"seconds": mean(figures["seconds_per_sample"]) * recipes[name].samples})
    return rows


def run(bench: Bench, names: list[str]) -> None:
    recipes = {name: Recipe(**PAPERS | settings) for name, settings in VARIATIONS.items()}
    if bench.size == "toy":
        recipes = {name: recipe.with_samples(2) for name, recipe in recipes.items()}
    tasks = build(bench, names)
    write_rows(bench.results / "defaults.csv", [row for task in tasks for row in compare(bench, task, recipes)])


if __name__ == "__main__":
    run(*parse(__doc__, ["liver", "prostate", "hippocampus", "skin"]))
