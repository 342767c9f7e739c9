"""What do the upright and the moved samples add to the flag and to the map? Resumes where it stopped.

    python -m benchmarks.recipes DATA WORK [TASK ...] [--tested]

Each scan gets four upright and eight moved samples once. A smaller recipe draws the first of each kind, so it is
measured on those. Every third patient is a tuning patient; ``--tested`` gives the others.
"""

import argparse
import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import numpy as np

from benchmarks import liver_model, tasks
from benchmarks.papers.data import Data
from monai_unc import find_cases, load
from monai_unc.inferers.statistics import Statistics
from monai_unc.io.case import read_case
from monai_unc.io.label_matching import LabelScheme
from monai_unc.io.labels import Labels
from monai_unc.metrics.scores import SCORES
from monai_unc.model import Model
from monai_unc.models.on_scan import measure
from monai_unc.quality.built_in import BUILT_IN, log_odds, log_score
from monai_unc.quality.evaluation.metrics import auroc, case_figures, mean, spearman
from monai_unc.runs.masks import compare_with_labels

#: The numbers of upright and of moved samples: all that are tried on the tuning patients, and the two that are tested.
MIXES, TESTED = ((4, 8), (4, 4), (4, 2), (2, 4), (2, 2), (4, 0)), ((4, 8), (2, 4))
TASKS = ("heart", "glioma", "skin", "abdomen", "liver", "heart_unmirrored", "skin_unmirrored")


class Scan(NamedTuple):
    file: Path
    patient: str
    model: Path
    settings: dict[str, Any]


def _scans(task: str, data: Path, work: Path) -> list[Scan]:
    def listed(folder: str, model: str, patient: str = ".+", **settings: Any) -> list[Scan]:
        files = sorted((data / folder / "images").iterdir())
        return [Scan(file, re.search(patient, file.name)[0], data / model, settings) for file in files]

    mirrors = not task.endswith("_unmirrored")
    match task.removesuffix("_unmirrored"):
        case "heart":
            return [
                scan
                for name in ("acdc", "heart_lge")
                for scan in listed(name, tasks.HEART, r".+p\d+", mirroring=mirrors)
            ]
        case "glioma":
            return listed("glioma", tasks.GLIOMA)
        case "abdomen":
            return listed("abdomen", "trained/abdomen")
        case "skin":
            settings = {"mirror_axes": [0, 1] if mirrors else None}
            return [Scan(file, file.name, data / tasks.SKIN, settings) for file, _ in Data(data).skin("test")[:210]]
    model = liver_model.trained_liver(data, work)
    folds = [(file, fold) for fold in range(liver_model.FOLDS) for file in liver_model.held_out(data, fold)]
    return [Scan(file, liver_model.patient_of(file.name), model, {"folds": fold}) for file, fold in folds]


def _figures(model: Model, file: Path, mixes: Sequence[tuple[int, int]]) -> Iterator[dict[str, Any]]:
    """Yield for each mix the map's figures, and each class's Dice with the built-in estimate of it."""
    (case,) = find_cases(file)
    scan = read_case(case, model.segmenter.needs)
    prepared, labels, truth = model.prepare(scan, case), Labels(file.parents[1] / "labels"), None
    with mock.patch.object(Statistics, "update", autospec=True, side_effect=Statistics.update) as update:
        whole = model.work_on(prepared, model.recipe).run(lambda sampler: sampler.sample(model.recipe))
    drawn = [call.args for call in update.call_args_list[-12:]]
    update.reset_mock()
    for upright, moved in mixes:
        statistics = Statistics(drawn[0][0]._baseline, whole.spacing)
        for _, sample, view in drawn[:upright] + drawn[4 : 4 + moved]:
            statistics.update(sample, view)
        measured = measure(replace(whole, classes=statistics.classes()), prepared, scan.geometry, maps=())
        scheme = LabelScheme({name: found.labels for name, found in measured.classes.items()}, None, channelled=False)
        truth = truth or compare_with_labels(case, measured.volumes["seg"], scan.geometry, labels, scheme)
        classes = {
            name: {key: found.score(key) for key in SCORES} | {"dice": truth.dice(name)}
            for name, found in measured.classes.items()
        }
        yield case_figures(truth, measured.saved)[0] | {"classes": classes, "rate": whole.rate}


def _summary(rows: list[dict[str, Any]], *, by_class: bool) -> str:
    """A case counts by its worst class, unless each class counts. A class that has no scores ranks as the worst."""

    def estimate(found: dict[str, Any]) -> float:
        return float(BUILT_IN.estimate({name: log_score(name, found[name]) for name in BUILT_IN.scores}))

    cases = [[(found["dice"], estimate(found)) for found in row["classes"].values()] for row in rows]
    classes = np.array([pair for case in cases for pair in case], float)
    worst = [(np.nanmin(dice), np.max(odds)) for dice, odds in (np.array(case, float).T for case in cases)]
    dice, odds = (classes[~np.isnan(classes[:, 0])] if by_class else np.array(worst)).T
    odds, bad = np.nan_to_num(odds, nan=9), dice < tasks.BAD
    precision, uce = (
        mean(np.array([row[f"{name}_near/error_probability"] for row in rows], float))
        for name in ("average_precision", "uce")
    )
    return (
        f"AUROC {auroc(odds[~bad], odds[bad]):.3f} ({bad.sum()} bad of {len(bad)}), "
        f"Spearman {-spearman(odds, dice):.3f}, the estimate's bias {np.median(odds - log_odds(dice)):+.2f}, "
        f"average precision {precision:.3f}, UCE {uce:.4f}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("tasks", nargs="*", default=TASKS)
    parser.add_argument("--tested", action="store_true")
    args = parser.parse_args()
    mixes = TESTED if args.tested else MIXES
    for task in args.tasks:
        scans, models, rows = _scans(task, args.data, args.work), {}, []
        tuning = sorted({scan.patient for scan in scans})[::3]
        for scan in (each for each in scans if (each.patient in tuning) != args.tested):
            kept = args.work / "recipes" / task / f"{scan.file.name}.json"
            if not kept.exists():
                if (key := str(scan.settings)) not in models:
                    models[key] = load(scan.model, samples=12, **scan.settings)
                kept.parent.mkdir(parents=True, exist_ok=True)
                kept.write_text(json.dumps(list(_figures(models[key], scan.file, mixes))))
            rows.append(json.loads(kept.read_text()))
        for (upright, moved), of_mix in zip(mixes, zip(*rows, strict=True), strict=True):
            print(
                f"{task}, {upright} + {moved}: {_summary(list(of_mix), by_class=task in ('abdomen', 'liver'))}",
                flush=True,
            )


if __name__ == "__main__":
    main()
