"""FIU-OD's table (Lin et al.): does a skin-lesion U-Net's score tell its test pictures from unfamiliar ones?

The paper's recipe is TTA with the network's own dropout. Our default recipe runs beside it, with the plain rule
calibrated on the validation pictures. The reduced size takes 80 pictures of each set, and the U-Net of
``trained/skin``.
"""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from PIL import Image

from benchmarks import common
from benchmarks.papers.command import Bench, parse
from benchmarks.papers.tables import Row, write_rows
from benchmarks.papers.tasks import skin
from monai_unc.apps.calibration.calibrate import Goals, calibrate
from monai_unc.apps.evaluation.cohort import Cohort
from monai_unc.apps.evaluation.evaluate import evaluate
from monai_unc.quality.evaluation.metrics import roc

#: Each row's recipe and score.
METHODS = {
    "FIU-OD": ("paper", "fiu_od"),
    "CV": ("paper", "cv"),
    "APE": ("paper", "ape"),
    "FIU-SQ": ("paper", "fiu_sq"),
    "FIU-OD with frequency dropout": ("default", "fiu_od"),
    "One pass": ("default", "soft_dice"),
    "Plain rule": ("default", "extremity"),
}
#: On the scale of 0 to 255. The paper says "variance 30", which may mean either.
NOISE = {"variance_30": 30**0.5, "deviation_30": 30.0}
UNFAMILIAR = ("nuclei", "chest", *NOISE)


def noisy(images: list[Path], deviation: float, folder: Path) -> list[Path]:
    folder.mkdir(parents=True, exist_ok=True)
    copies = [folder / f"{path.stem}.png" for path in images]
    for number, (path, copy) in enumerate(zip(images, copies, strict=True)):
        pixels = np.asarray(Image.open(path).convert("RGB"))
        noise = np.random.default_rng(number).normal(0, deviation, pixels.shape)
        Image.fromarray(np.uint8(np.clip(pixels + noise, 0, 255).round())).save(copy)
    return copies


def _pictures(bench: Bench) -> dict[str, list[Path]]:
    familiar, unfamiliar = {"toy": (19, 3), "reduced": (80, 80), "full": (None, None)}[bench.size]
    sets = {part: [image for image, _ in bench.data.skin(part)[:familiar]] for part in ("test", "val")}
    sets |= {"nuclei": bench.data.nuclei()[:unfamiliar], "chest": bench.data.chest()[:unfamiliar]}
    for name, deviation in NOISE.items():
        sets[name] = noisy(sets["test"][:unfamiliar], deviation, bench.work / "ood" / name)
    return sets


def _run(model: str, images: list[Path], output: Path, settings: dict) -> None:
    common.run(model, common.listing(images, output.with_suffix(".csv")), output, **settings)


def _curves(doubts: dict[str, dict[str, np.ndarray]], path: Path) -> None:
    figure = Figure(figsize=(12.8, 3.9), layout="constrained")
    for name, axes in zip(UNFAMILIAR, figure.subplots(1, len(UNFAMILIAR), sharey=True), strict=True):
        for method, sets in doubts.items():
            axes.plot(*roc(sets["test"], sets[name]), label=method, linewidth=2.5 if "rule" in method else 1.2)
        axes.axhline(0.8, color="grey", linewidth=0.5)
        axes.set(title=name.replace("_", " "), xlabel="unfamiliar pictures that pass")
    figure.axes[0].set_ylabel("test pictures that pass")
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=len(doubts))
    figure.savefig(path, dpi=80)


def _distributions(doubts: dict[str, dict[str, np.ndarray]], path: Path) -> None:
    """An empty mask has no score, and is always flagged."""
    figure = Figure(figsize=(12.8, 5.4), layout="constrained")
    panels = figure.subplots(2, 4).ravel()
    for (method, sets), axes in zip(doubts.items(), panels, strict=False):
        scores = {name: values[np.isfinite(values)] for name, values in sets.items()}
        scores = {name: -values if method == "One pass" else values for name, values in scores.items()}
        bins = np.histogram_bin_edges(np.concatenate(list(scores.values())), 30)
        for name, values in scores.items():
            style = {"color": "0.75"} if name == "test" else {"histtype": "step"}
            axes.hist(values, bins, weights=np.full(len(values), 1 / len(sets[name])), label=name, **style)
        axes.set(title=method, xlabel=METHODS[method][1])
    panels[0].set_ylabel("share of the set")
    panels[-1].set_axis_off()
    panels[-1].legend(*panels[0].get_legend_handles_labels(), loc="center")
    figure.savefig(path, dpi=80)


def run(bench: Bench) -> None:
    sets, runs = _pictures(bench), bench.work / "ood" / "runs"
    model = (bench.size == "reduced" and bench.data.own("trained/skin")) or skin(bench).model
    recipes = {"paper": {"dropout": "native", "tta": "full", "samples": 24}, "default": {}}
    if bench.size == "toy":
        recipes = {name: settings | {"samples": 2} for name, settings in recipes.items()}
    jobs = [
        (model, images, runs / recipe / name, {"mirror_axes": [0, 1]} | settings)
        for name, images in sets.items()
        for recipe, settings in recipes.items()
        if (recipe, name) != ("paper", "val")
    ]
    bench.each(_run, jobs)
    policies = {
        "paper": None,
        "default": calibrate(
            runs / "default" / "val", goals=Goals(false_alarm=0.2), scores=("fiu_od", "feature_distance")
        )[0],
    }
    labels = bench.data.skin("test")[0][1].parent
    evaluations, cohorts = {}, {}
    for recipe, policy in policies.items():
        others = [runs / recipe / name for name in UNFAMILIAR]
        evaluations[recipe] = evaluate(runs / recipe / "test", labels=labels, ood=others, policy=policy)
        cohorts[recipe] = {
            name: Cohort.open(runs / recipe / name, policy, None, guess=True) for name in ("test", *UNFAMILIAR)
        }
    rows: list[Row] = []
    for name in ("test", *UNFAMILIAR):
        for method, (recipe, score) in METHODS.items():
            tables, counts = evaluations[recipe].tables, cohorts[recipe][name].counts()
            row: Row = {"set": name, "method": method, "n": counts["cases"], "empty": counts["empty"]}
            if name == "test":
                estimates = tables["ranking"][score] | {"dice": tables["masks"]["all classes"]["dice"]}
            else:
                estimates = tables[f"unfamiliar {runs / recipe / name}"][score]
            for key, each in estimates.items():
                row |= {key: each.value, f"{key}_low": each.low, f"{key}_high": each.high}
            row["p_one_pass"] = next(iter(estimates.values())).p_against["soft_dice"]
            rows.append(row | {"flagged": counts["flagged"]} if score == "extremity" else row)
    write_rows(bench.results / "ood.csv", [row for row in rows if row["set"] != "test"])
    write_rows(bench.results / "ood_test_set.csv", [row for row in rows if row["set"] == "test"])
    doubts = {
        method: {name: cohort.badness(score) for name, cohort in cohorts[recipe].items()}
        for method, (recipe, score) in METHODS.items()
    }
    _curves(doubts, bench.results / "ood_roc.png")
    _distributions(doubts, bench.results / "ood_scores.png")


if __name__ == "__main__":
    run(parse(__doc__)[0])
