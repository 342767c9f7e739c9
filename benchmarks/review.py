"""Do an audit's bound and a policy from decisions hold? The runs are those of `benchmarks.risk`.

    python -m benchmarks.review WORK --data DATA

The readers are simulated: they reject a mask if a class has a true Dice under 0.70, and accept it otherwise.
"""

from collections.abc import Sequence

import numpy as np

from benchmarks import tasks
from benchmarks.papers.command import parse
from benchmarks.papers.tables import Row, write_rows
from benchmarks.risk import SPLITS
from benchmarks.tasks import Measured, Task, calibrated
from monai_unc.quality.built_in import BUILT_IN
from monai_unc.records.results import RunRecord
from monai_unc.review.audit import Audit, fair_sample, with_audit

_DRAWS = 1000


def _is_bad(case: Measured) -> bool:
    return case.worst_dice < tasks.BAD


def _audited(run: RunRecord, cases: Sequence[Measured], size: int, seed: int) -> RunRecord:
    reseeded = run.model_copy(update={"recipe": run.recipe | {"seed": seed}})
    return with_audit(reseeded, [case.saved.record for case in cases], size)


def audit_figures(task: Task, run: RunRecord) -> Row:
    """Audit a third of the cases that the built-in estimate leaves unflagged, with many seeds."""
    unflagged = [case for case in task.cases if not case.saved.record.review]
    bad, size, rows = np.array([_is_bad(case) for case in unflagged]), len(unflagged) // 3, []
    for seed in range(_DRAWS):
        audited = _audited(run, task.cases, size, seed)
        drawn = np.array([audited.is_audited(case.saved.record) for case in unflagged])
        audit = Audit(len(unflagged), size, size, int(bad[drawn].sum()))
        rows.append((bad[~drawn].sum() <= audit.most_bad, audit.most_bad / audit.unread))
    holds, bound = np.mean(rows, axis=0)
    return {"unflagged": len(unflagged), "bad_unflagged": bad.mean(), "audited": size, "holds": holds, "bound": bound}


def policy_figures(task: Task, run: RunRecord, *, audit_size: int | None) -> Row:
    """Calibrate on decisions alone, and test on all other patients. Each patient who is reviewed has one scan.

    Args:
        audit_size: a run of two thirds of the patients has its flagged cases read, and this audit. If None, a run of
            20 patients is read whole.
    """
    rows = []
    for seed in range(SPLITS):
        in_order = [task.cases[number] for number in np.random.default_rng(seed).permutation(len(task.cases))]
        one_each = list({case.patient: case for case in in_order}.values())
        reviewed = one_each[: tasks.CALIBRATION_PATIENTS if audit_size is None else min(2 * len(one_each) // 3, 80)]
        records = [case.saved.record for case in reviewed]
        sample = records if audit_size is None else fair_sample(_audited(run, reviewed, audit_size, seed), records)
        names = {record.case for record in sample}
        answers = [_is_bad(case) if case.saved.record.case in names else None for case in reviewed]
        cases = [
            case._replace(reference=case.reference.model_copy(update={"was_bad": answer}))
            for case, answer in zip(reviewed, answers, strict=True)
        ]
        policy = calibrated(cases, BUILT_IN, labelled=False)[0]
        tested = [case for case in in_order if case.patient not in {case.patient for case in reviewed}][:60]
        bad, good = np.array([(_is_bad(case), case.worst_dice >= task.good) for case in tested]).T
        flagged = np.array([bool(case.judged(policy).review) for case in tested])
        counts = np.sum([bad & ~flagged, bad & flagged, bad, good & flagged, good], axis=1)
        rows.append([len(sample), policy.risk.miss_rate is not None, len(tested), *counts])
    labels, promised, scans, missed, caught, bad, false_alarms, good = np.mean(rows, axis=0)
    return {
        "count_as_labelled": labels,
        "promises_a_rate": promised,
        "pass_with_a_bad_mask": missed / scans,
        "bad_flagged": caught / bad,
        "good_flagged": false_alarms / good,
    }


def main() -> None:
    bench, _ = parse(__doc__)
    rows = []
    for make in (tasks.heart, tasks.glioma, tasks.skin):
        task = make(bench.data.root, bench.work)
        run = task.cases[0].saved.folder.run_record()
        rows.append({"task": task.name, "review": "audit"} | audit_figures(task, run))
        for name, size in {"policy from a whole run": None, "policy from an audit": 20}.items():
            rows.append({"task": task.name, "review": name} | policy_figures(task, run, audit_size=size))
    write_rows(bench.results / "review.csv", rows)
    print((bench.results / "review.csv").read_text())


if __name__ == "__main__":
    main()
