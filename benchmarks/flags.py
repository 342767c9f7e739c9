"""Does the default policy catch bad masks and pass good ones? Every step resumes where it stopped.

    python -m benchmarks.flags WORK --data DATA [--tasks hippocampus liver skin prostate]

``hippocampus`` tests on kinds of damage that the rehearsal does not use. The others test on undamaged scans, whose
failures are real.
"""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import nibabel as nib
import numpy as np

from benchmarks import unseen_damage
from benchmarks.common import listing, run
from benchmarks.hippocampus_sets import NNUNET, held_out, other_anatomy
from benchmarks.papers import tasks
from benchmarks.papers.command import Bench, parse
from benchmarks.papers.tables import Row, write_rows
from monai_unc.calibration.calibrate import calibrate
from monai_unc.calibration.learning import Rehearsal
from monai_unc.cases.labels import Labels
from monai_unc.cases.truth import Truth
from monai_unc.evaluation.metrics import spearman
from monai_unc.measures.summary import SCORES, higher_is_better
from monai_unc.policy.folders import flagged_from_disk
from monai_unc.policy.stored import Policy
from monai_unc.report.worklist import most_doubtful_first
from monai_unc.runs.folder import RunFolder
from monai_unc.runs.records import CaseRecord

BAD, GOOD = 0.70, 0.78
KINDS_PER_SCAN = 7


@dataclass(frozen=True)
class Trial:
    """``tested`` has runs with the folders of their labels, and ``foreign`` runs on images of something else."""

    policies: dict[str, Policy]
    tested: list[tuple[RunFolder, Path]]
    foreign: dict[str, RunFolder]


@dataclass(frozen=True)
class Judged:
    """A run's cases under one policy, with each class's true Dice."""

    records: list[CaseRecord]
    dice: list[dict[str, float]]

    @classmethod
    def of(cls, policy: Policy, *runs: tuple[RunFolder, Path]) -> "Judged":
        """Each run comes with the folder of its labels."""
        records, dice = [], []
        for folder, source in runs:
            labels = Labels(source)
            for record in folder.records():
                truth = Truth.read(folder, record, labels)
                records.append(flagged_from_disk(policy, folder, record))
                dice.append({name: truth.dice(name) for name in record.classes})
        return cls(records, dice)

    @property
    def worst(self) -> np.ndarray:
        return np.array([min(each.values()) for each in self.dice])

    @property
    def flagged(self) -> np.ndarray:
        return np.array([each.review for each in self.records])

    def order(self) -> float:
        """Spearman's correlation of the report's worklist with the worst class's Dice."""
        places = {id(each): place for place, each in enumerate(most_doubtful_first(self.records))}
        return spearman(np.array([places[id(each)] for each in self.records]), self.worst)

    def confidence(self, score: str) -> np.ndarray:
        """The worst class's score, turned so that higher is better. An undefined one is the worst."""
        sign = 1 if higher_is_better(score) else -1
        values = [[found.score(score) for found in each.classes.values()] for each in self.records]
        return np.array([min(-np.inf if value is None else sign * value for value in each) for each in values])

    def classes(self) -> np.ndarray:
        """Rows of true Dice, ``soft_dice``, and the expected Dice with its interval, which are NaN where not known."""
        rows = []
        for record, dice in zip(self.records, self.dice, strict=True):
            for name, found in record.classes.items():
                expected = (found.expected.dice, *found.expected.dice_interval) if found.expected else (np.nan,) * 3
                rows.append((dice[name], found.score("soft_dice") or 0, *expected))
        return np.array(rows)


def _mean(values: np.ndarray) -> float:
    return float(np.mean(values)) if len(values) else float("nan")


def _estimates(classes: np.ndarray, guess: float, what: str) -> list[Row]:
    """Of expected Dice, beside ``soft_dice`` taken as a Dice and the calibration cases' mean, on the same classes."""
    known = classes[np.isfinite(classes[:, 2])]
    true, soft, estimate, low, high = known.T
    errors = {"policy": estimate - true, "soft_dice": soft - true, "constant": guess - true}
    return [
        {"figure": f"expected Dice is known, {what}", "n": len(classes), "policy": _mean(np.isfinite(classes[:, 2]))},
        {
            "figure": f"mean error, {what}",
            "n": len(known),
            **{key: _mean(np.abs(each)) for key, each in errors.items()},
        },
        {"figure": f"interval covers, {what}", "n": len(known), "policy": _mean((low <= true) & (true <= high))},
        {"figure": f"interval width, {what}", "n": len(known), "policy": _mean(high - low)},
    ]


def _policies(bench: Bench, name: str, calibration: RunFolder, labels: Path, rate: float) -> dict[str, Policy]:
    """The default with labels; and on the hippocampus also without them, without a rehearsal, and the plain rule."""

    def made(journal: str | None, **settings: object) -> Policy:
        start = time.perf_counter()
        rehearsal = Rehearsal(journal=bench.work / name / f"{journal}.json", minutes=120 if journal else 0)
        policy, notes = calibrate(calibration.path, false_alarm=rate, rehearsal=rehearsal, **settings)
        print(*notes, f"{name}: {time.perf_counter() - start:.0f} s, {len(policy.as_text()) / 1e6:.1f} MB", sep="\n")
        return policy

    policies = {"policy": made("rehearsal", labels=labels)}
    if name == "hippocampus":
        policies["without_labels"] = made("rehearsal_without_labels")
        policies["without_rehearsal"] = made(None, labels=labels)
        policies["plain_rule"] = made(None, labels=labels, scores=["fiu_od", "feature_distance"])
    return policies


def _lowest_confidence(policy: Policy) -> float:
    """The baseline flags a case whose worst ``soft_dice`` is lower than any calibration case's."""
    scores = [each.evidence.class_scores.values() for each in policy.cases if each.evidence]
    return min(found["soft_dice"] or 1 for each in scores for found in each)


def _usual_dice(policy: Policy) -> float:
    return float(np.mean([found.dice for each in policy.cases for found in each.outcomes.values()]))


def _changed(scans: Sequence[Path], labels: Path, folder: Path) -> None:
    for number, path in enumerate(scans):
        rng, image = np.random.default_rng(number), nib.load(path)
        truth = np.asanyarray(nib.load(labels / path.name).dataobj).astype(np.uint8)
        for place in range(number * KINDS_PER_SCAN, (number + 1) * KINDS_PER_SCAN):
            kind = unseen_damage.KINDS[place % len(unseen_damage.KINDS)]
            voxels, moved = kind(image.get_fdata(), truth, rng.uniform(0.05, 1), rng)
            for part, values in (("images", voxels.astype(np.float32)), ("labels", moved)):
                (folder / part).mkdir(parents=True, exist_ok=True)
                nib.save(nib.Nifti1Image(values, image.affine), folder / part / f"{kind.__name__}_{path.name}")


def hippocampus_trial(bench: Bench) -> Trial:
    """The first 20 held-out scans calibrate and the last 30 test. The method was chosen on the ten between."""
    data, work = bench.data.root, bench.work / "hippocampus"
    scans, labels = held_out(data), data / "msd_hippocampus" / "labelsTr"
    _changed(scans[30:], labels, work / "changed")
    sources = {
        "calibration": listing(scans[:20], work / "calibration.csv"),
        "unchanged": listing(scans[30:], work / "unchanged.csv"),
        "changed": listing(sorted((work / "changed" / "images").iterdir()), work / "changed.csv"),
        "other": other_anatomy(data, work / "other", 30),
    }
    runs = {name: run(data / NNUNET, each, work / "runs" / name) for name, each in sources.items()}
    policies = _policies(bench, "hippocampus", runs["calibration"], labels, 0.05)
    tested = [(runs["unchanged"], labels), (runs["changed"], work / "changed" / "labels")]
    return Trial(policies, tested, {"other anatomy": runs["other"]})


def damaged_scans(trial: Trial) -> list[Row]:
    policies, tested = trial.policies, trial.tested
    judged = {name: Judged.of(policy, *tested) for name, policy in policies.items()}
    ours, policy = judged["policy"], policies["policy"]
    unchanged = np.arange(len(ours.records)) < len(tested[0][0].case_names())
    flags = {name: each.flagged for name, each in judged.items()}
    flags["soft_dice"] = ours.confidence("soft_dice") < _lowest_confidence(policy)
    parts = {
        "bad masks flagged": ours.worst < BAD,
        "good masks on changed images flagged": (ours.worst >= GOOD) & ~unchanged,
        "unchanged scans flagged": unchanged,
    }
    rows: list[Row] = [
        {"figure": figure, "n": int(part.sum()), **{name: _mean(each[part]) for name, each in flags.items()}}
        for figure, part in parts.items()
    ]
    orders = {name: each.order() for name, each in judged.items()}
    rows += [
        {
            "figure": "order",
            "n": len(unchanged),
            **orders,
            "soft_dice": spearman(ours.confidence("soft_dice"), ours.worst),
        }
    ]
    classes, guess = ours.classes(), _usual_dice(policy)
    rows += _estimates(classes, guess, "all classes") + _estimates(classes[classes[:, 0] < BAD], guess, "bad classes")
    rows += _estimates(Judged.of(policy, tested[0]).classes(), guess, "unchanged scans")
    return rows


def _foreign(what: str, policies: dict[str, Policy], folder: RunFolder) -> Row:
    records = list(folder.records())
    reviewed = {
        name: _mean([flagged_from_disk(policy, folder, each).review for each in records])
        for name, policy in policies.items()
    }
    return {"figure": f"{what} flagged", "n": len(records), **reviewed}


def real_trial(bench: Bench, name: str) -> Trial:
    """The choosing patients calibrate. Where they are too few, some of the others join them. For the skin, all
    validation pictures calibrate."""
    task, work = getattr(tasks, name)(bench), bench.work / name
    scans = [*task.choose, *task.report]
    count, rate = {"liver": (19, 0.1), "skin": (len(task.choose), 0.05), "prostate": (9, 0.1)}[name]
    sources = {"calibration": scans[:count], "test": scans[count:]}
    if name == "skin":
        sources["calibration"] = [image for image, _ in bench.data.skin("val")]
        sources |= {"X-rays": bench.data.chest()[40:], "nuclei": bench.data.nuclei()[40:]}
    runs = {
        part: run(task.model, listing(each, work / f"{part}.csv"), work / "flags" / part, **task.settings)
        for part, each in sources.items()
    }
    policies = _policies(bench, name, runs.pop("calibration"), task.labels, rate)
    return Trial(policies, [(runs.pop("test"), task.labels)], runs)


def real_failures(trial: Trial) -> list[Row]:
    policies = trial.policies
    judged = Judged.of(policies["policy"], *trial.tested)
    singles = {score: spearman(judged.confidence(score), judged.worst) for score in SCORES}
    baseline = judged.confidence("soft_dice") < _lowest_confidence(policies["policy"])
    rows: list[Row] = [{"figure": "order", "n": len(judged.records), "policy": judged.order(), **singles}]
    for figure, part in (("bad masks flagged", judged.worst < BAD), ("good masks flagged", judged.worst >= GOOD)):
        rows += [
            {
                "figure": figure,
                "n": int(part.sum()),
                "policy": _mean(judged.flagged[part]),
                "soft_dice": _mean(baseline[part]),
            }
        ]
    return rows + _estimates(judged.classes(), _usual_dice(policies["policy"]), "all classes")


def main() -> None:
    bench, names = parse(__doc__, ("hippocampus", "liver", "skin", "prostate"))
    for name in names:
        trial = hippocampus_trial(bench) if name == "hippocampus" else real_trial(bench, name)
        rows = damaged_scans(trial) if name == "hippocampus" else real_failures(trial)
        rows += [_foreign(part, trial.policies, folder) for part, folder in trial.foreign.items()]
        write_rows(bench.results / f"flags_{name}.csv", rows)
        print((bench.results / f"flags_{name}.csv").read_text())


if __name__ == "__main__":
    main()
