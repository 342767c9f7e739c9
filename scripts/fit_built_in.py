"""Fit the built-in estimate, and write it into the package. From the root of the repository:

    python -m scripts.fit_built_in DATA WORK

Each task counts alike, however many masks it has. The runs in WORK are those of ``benchmarks.risk``, and resume.
"""

import argparse
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy.optimize import nnls

from benchmarks.tasks import Task, all_tasks
from monai_unc.apps.calibration.cohort import as_a_cohort
from monai_unc.quality import built_in
from monai_unc.quality.built_in import Weights, log_odds, log_score
from monai_unc.quality.checks import run_checks
from monai_unc.quality.fitting.defaults import CLASS_SCORES
from monai_unc.quality.fitting.reading_plan import MEAN_LOGISTIC_ERROR
from monai_unc.quality.risk import INPUTS, TAUGHT, Pool

#: The scores whose level means the same on every task. That of ``soft_dice`` depends on how a network was trained.
PORTABLE_SCORES = ("pairwise_dice", "ape")
_POOLS = 3
_RIDGE = 0.1


class Rows(NamedTuple):
    """One task's masks, with a row for each class that a mask has."""

    classes: np.ndarray
    scores: np.ndarray
    inputs: np.ndarray
    odds: np.ndarray

    def centred(self, values: np.ndarray) -> np.ndarray:
        """Take each class's mean away, which a policy learns from its own cases."""
        means = {name: values[self.classes == name].mean(axis=0) for name in set(self.classes)}
        return values - np.array([means[name] for name in self.classes])


def rows_of(task: Task, chosen: Task | None = None) -> Rows:
    """Check each mask of the task, or of a part of it, against a few sets of calibration patients."""
    rows, chosen = [], chosen or task
    for seed in range(_POOLS):
        split = task.split(seed)
        patients = [case.patient for case in split]
        cohort = as_a_cohort([case.reference for case in split], list(map(patients.index, patients)))
        for case in [*chosen.cases, *chosen.changed]:
            evidence = case.reference.evidence
            others = [other.evidence for other, name in zip(cohort, patients, strict=True) if name != case.patient]
            pool = Pool.of(
                [*others, evidence], run_checks(others, evidence, CLASS_SCORES, is_member=case.patient in patients)
            )
            for column in np.flatnonzero(pool.present[-1]):
                name = pool.names[column]
                scores = [log_score(score, evidence.class_scores[name][score]) for score in PORTABLE_SCORES]
                odds = np.clip(log_odds(case.reference.outcomes[name].dice), *TAUGHT)
                rows += [(name, scores, pool.inputs[-1, column], odds)] if np.isfinite(scores).all() else []
    return Rows(*map(np.array, zip(*rows, strict=True)))


def _weighted(parts: Sequence[np.ndarray]) -> np.ndarray:
    return np.concatenate([part / np.sqrt(len(part)) for part in parts])


def fit(tasks: Sequence[Rows], without: Collection[str] = ()) -> Weights:
    """Fit by least squares. No change may speak for a mask, and those named in ``without`` get no weight."""
    levels = [np.c_[np.ones(len(rows.odds)), rows.scores] for rows in tasks]
    level = np.linalg.lstsq(_weighted(levels), _weighted([rows.odds for rows in tasks]))[0]
    errors = [np.abs(rows.odds - design @ level).mean() for rows, design in zip(tasks, levels, strict=True)]
    used = [name not in without for name in INPUTS]
    inputs = np.vstack([_weighted([rows.centred(rows.inputs * used) for rows in tasks]), _RIDGE * np.eye(len(INPUTS))])
    changes = nnls(inputs, np.r_[_weighted([rows.centred(rows.odds) for rows in tasks]), np.zeros(len(INPUTS))])[0]
    return Weights(
        offset=level[0].round(3),
        scores=dict(zip(PORTABLE_SCORES, level[1:].round(3), strict=True)),
        typical=np.mean([np.median(rows.odds) for rows in tasks]).round(3),
        changes=dict(zip(INPUTS, changes.round(3), strict=True)),
        spread=(np.mean(errors) / MEAN_LOGISTIC_ERROR).round(3),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    args = parser.parse_args()
    text = fit([rows_of(task) for task in all_tasks(args.data, args.work)]).model_dump_json(indent=2)
    Path(built_in.__file__).with_suffix(".json").write_text(text + "\n")
    print(text)


if __name__ == "__main__":
    main()
