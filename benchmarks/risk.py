"""Does the flag catch masks that fail by themselves, and keep its promise? The models' runs resume where they stopped.

    python -m benchmarks.risk WORK --data DATA

Each split draws 20 labelled calibration patients, and tests on those of the rest on whom the method was not chosen. The
built-in weights are always fitted without the task that is tested.
"""

import csv
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import numpy as np

from benchmarks import tasks
from benchmarks.common import listing, run
from benchmarks.hippocampus_sets import NNUNET, other_anatomy
from benchmarks.papers.command import Bench, parse
from benchmarks.papers.tables import Row, write_rows
from benchmarks.tasks import Measured, Task, calibrated
from monai_unc.quality import risk, rule
from monai_unc.quality.built_in import Weights
from monai_unc.quality.evaluation.metrics import auroc, mean, spearman
from monai_unc.quality.judge import flagged
from monai_unc.quality.policy import Policy
from monai_unc.records.results import CaseRecord
from monai_unc.review.page.worklist import most_doubtful_first
from monai_unc.runs.folder import RunFolder
from monai_unc.runs.judging import flagged_from_disk
from scripts.fit_built_in import Rows, fit, rows_of

SPLITS, FEWER_SPLITS = 30, 5


def counts(unit: str, dice: np.ndarray, is_flagged: np.ndarray, good: float) -> dict[str, float]:
    """Count the bad, the not bad and the clearly good masks or structures, and those of each that are flagged."""
    kinds = {"bad": dice < tasks.BAD, "not_bad": dice >= tasks.BAD, "good": dice >= good}
    return {
        f"{kind}_{unit}{suffix}": np.sum(chosen & counted)
        for kind, chosen in kinds.items()
        for suffix, counted in (("", True), ("_flagged", is_flagged))
    }


def figures(cases: Sequence[Measured], records: Sequence[CaseRecord], good: float) -> dict[str, float]:
    """Measure one set of verdicts. A figure is NaN where no case counts towards it."""
    dice, is_flagged = np.array([case.worst_dice for case in cases]), np.array([bool(each.review) for each in records])
    bad = dice < tasks.BAD
    places = {record.case: place for place, record in enumerate(most_doubtful_first(records))}
    doubt = -np.array([places[record.case] for record in records], float)
    structures = [
        (case.reference.outcomes[name], found)
        for case, record in zip(cases, records, strict=True)
        for name, found in record.judged.items()
        if found.voxels or case.reference.outcomes[name].dice < 1
    ]
    by_structure = [(outcome.dice, bool(found.review), found.risk or 0) for outcome, found in structures]
    their_dice, their_flags, their_risks = np.transpose(by_structure)
    known = [
        (
            *(outcome.dice, found.expected.dice, *found.expected.dice_interval),
            *((found.voxels + 1) * np.exp(outcome.log_volume_ratio) - 1, *found.expected.voxels_interval),
        )
        for outcome, found in structures
        if found.expected
    ]
    true, expected, low, high, voxels, fewest, most = np.reshape(known, (-1, 7)).T
    return {
        "scans": len(cases),
        "bad": bad.mean(),
        **counts("masks", dice, is_flagged, good),
        **counts("structures", their_dice, their_flags > 0, good),
        "mean_risk": mean(np.array([record.scores["risk"] for record in records], float)),
        "pass_with_a_bad_mask": np.mean(bad & ~is_flagged),
        "bad_flagged": mean(1.0 * is_flagged[bad]),
        "good_flagged": mean(1.0 * is_flagged[~bad]),
        "to_read": is_flagged.mean(),
        "unfamiliar": np.mean([bool(record.unfamiliar) for record in records]),
        "auroc": _auroc(doubt, bad),
        "auroc_of_worst_quarter": _auroc(doubt, dice <= np.quantile(dice, 0.25)),
        "auroc_of_structures": _auroc(their_risks, their_dice < tasks.BAD),
        "order": spearman(-doubt, dice),
        "dice_known": len(known) / len(structures),
        "dice_error": mean(np.abs(expected - true)),
        "interval_width": mean(high - low),
        "interval_covers": mean(1.0 * ((low <= true) & (true <= high))),
        "volume_covers": mean(1.0 * ((fewest <= voxels + 1e-3) & (voxels - 1e-3 <= most))),
    }


def _auroc(doubt: np.ndarray, bad: np.ndarray) -> float:
    return auroc(doubt[~bad], doubt[bad]) if 0 < bad.sum() < len(bad) else np.nan


def _means(splits: Sequence[dict[str, float]]) -> Row:
    """Average each figure. The good masks are pooled, so that their figure follows from the other shares."""
    means = {key: mean(np.array([found[key] for found in splits], float)) for key in splits[0]}
    flagged_and_good = means["to_read"] - means["bad"] + means["pass_with_a_bad_mask"]
    return means | {"good_flagged": flagged_and_good / (1 - means["bad"]) if means["bad"] < 1 else np.nan}


def _ensemble_doubts(data: Path) -> dict[str, float]:
    """By case, how little five networks from five seeds agree about its worst class."""
    doubts: dict[str, float] = {}
    with (data / "trained" / "ensemble_pairwise_dice.csv").open() as stream:
        for row in csv.DictReader(stream):
            doubts[row["case"]] = max(doubts.get(row["case"], 0), 1 - float(row["pairwise_dice"]))
    return doubts


def over_splits(
    task: Task, weights: Weights, splits: int, ensemble: dict[str, float], *, labelled: bool = True
) -> dict[str, Row]:
    """Give the mean figures for the ordinary scans of unseen patients and of all, and for the changed ones."""
    unseen = task.part(for_choosing=False) if task.is_natural else task
    sets = {"ordinary": unseen.cases, "all patients": task.cases, "changed": unseen.changed}
    found: dict[str, list[dict[str, float]]] = {name: [] for name in sets}
    for seed in range(splits if task.is_natural else 1):
        calibration = task.split(seed)
        policy, plan = calibrated(calibration, weights, labelled=labelled)
        forecast = {
            "plan_to_read": plan.flagged.mean(),
            "plan_slips_through": np.mean(plan.bad & ~plan.flagged) if labelled else np.nan,
        }
        patients, judged = {case.patient for case in calibration}, {}
        for name, listed in sets.items():
            if not (cases := [case for case in listed if case.patient not in patients]):
                continue
            judged |= {id(case): case.judged(policy) for case in cases if id(case) not in judged}
            by_ensemble = np.array([ensemble.get(case.saved.record.case, np.nan) for case in cases])
            bad = np.array([case.worst_dice < tasks.BAD for case in cases])
            baseline = {"auroc_of_ensemble": _auroc(by_ensemble, bad) if np.isfinite(by_ensemble).all() else np.nan}
            found[name].append(figures(cases, [judged[id(case)] for case in cases], task.good) | baseline | forecast)
    return {name: _means(results) for name, results in found.items() if results}


def without_a_policy(task: Task, weights: Weights) -> Row:
    cases = task.part(for_choosing=False).cases if task.is_natural else task.changed
    with patch.object(rule, "BUILT_IN", weights):
        return figures(cases, [flagged(None, case.saved.record, {}) for case in cases], task.good)


@contextmanager
def _without(names: Sequence[str]) -> Iterator[None]:
    """Keep these inputs from the regression, and silence the alarms of these names."""
    gather, used = risk.Pool.of, [name not in names for name in risk.INPUTS]

    def blinded(*arguments: object) -> risk.Pool:
        pool = gather(*arguments)
        return replace(pool, inputs=pool.inputs * used)

    silenced = {name: np.inf for name in risk.ALARMS if name in names}
    with patch.object(risk.Pool, "of", blinded), patch.dict(risk.ALARMS, silenced):
        yield


def _ablations() -> Iterator[tuple[str, Sequence[str], AbstractContextManager[object]]]:
    """List what is left out: its name, its inputs, and the context in which the product goes without it."""
    parts = {"nothing": [], "the sampled scores": ["pairwise_dice", "ape"], "soft_dice": ["soft_dice"]}
    for name, inputs in (parts | {kind: [kind] for kind in risk.ALARMS} | {"all checks": list(risk.ALARMS)}).items():
        yield name, inputs, _without(inputs)
    yield (
        "the image's checks",
        [],
        patch.multiple(rule, _unfamiliar=lambda *_: (1.0, []), _ODD_IMAGE=np.inf, _FAR_OUT=np.inf),
    )


def _foreign_runs(bench: Bench) -> dict[str, dict[str, RunFolder]]:
    """By task, runs of its model on images of something else. The first 20 pictures of each kind were for choosing."""
    data, pictures = bench.data.root, {"nuclei": bench.data.nuclei(), "chest": bench.data.chest()}
    crops = other_anatomy(data, bench.work / "hippocampus" / "other", 30)
    outputs = {name: bench.work / "ood" / "runs" / "default" / name for name in pictures}
    return {
        "hippocampus": {"other anatomy": run(data / NNUNET, crops, bench.work / "hippocampus" / "runs" / "other")},
        "skin": {
            name: run(data / tasks.SKIN, listing(pictures[name][:80], out.with_suffix(".csv")), out, mirror_axes=[0, 1])
            for name, out in outputs.items()
        },
    }


def _share_flagged(policies: Sequence[Policy], folder: RunFolder, skipped: int) -> Row:
    records = list(folder.records())[skipped:]
    judged = [flagged_from_disk(policy, folder, record) for policy in policies for record in records]
    shares = {key: np.mean([bool(getattr(record, key)) for record in judged]) for key in ("review", "unfamiliar")}
    return {"scans": len(records), "to_read": shares["review"], "unfamiliar": shares["unfamiliar"]}


def main() -> None:
    bench, _ = parse(__doc__)
    data, ensemble, foreign = bench.data.root, _ensemble_doubts(bench.data.root), _foreign_runs(bench)
    for_fitting = tasks.all_tasks(data, bench.work)
    known: dict[str, Rows] = {task.name: rows_of(task) for task in for_fitting}
    rows: list[Row] = []
    ablated: list[Row] = []
    for task in [*for_fitting[:-1], tasks.hippocampus(data, bench.work, for_choosing=False)]:
        others = [found for name, found in known.items() if name != task.name]
        weights, about = fit(others), {"task": task.name}
        for policy, labelled, splits in (("with labels", True, SPLITS), ("without labels", False, FEWER_SPLITS)):
            results = over_splits(task, weights, splits, ensemble, labelled=labelled)
            rows += [about | {"set": name, "policy": policy} | found for name, found in results.items()]
        rows.append(about | {"set": "ordinary" if task.is_natural else "changed", "policy": "none"})
        rows[-1] |= without_a_policy(task, weights)
        for name, folder in foreign.get(task.name, {}).items():
            policies = [calibrated(task.split(seed), weights)[0] for seed in range(FEWER_SPLITS)]
            rows.append(about | {"set": name, "policy": "with labels"})
            rows[-1] |= _share_flagged(policies, folder, 20 if task.name == "skin" else 0)
        for name, inputs, context in _ablations():
            with context:
                results = over_splits(task, fit(others, inputs), FEWER_SPLITS, ensemble)
            results.pop("all patients", None)
            ablated += [about | {"set": part, "without": name} | found for part, found in results.items()]
        write_rows(bench.results / "risk.csv", rows)
        write_rows(bench.results / "risk_ablations.csv", ablated)
    print((bench.results / "risk.csv").read_text())


if __name__ == "__main__":
    main()
