"""The flag on models that the built-in estimate was not fitted to: for the abdomen, the liver and the prostate.

    python -m benchmarks.other_models WORK --data DATA

The failures are natural, and the method is that of `benchmarks.risk`. The models' runs resume where they stopped.
"""

from collections.abc import Iterator

from benchmarks import risk, tasks
from benchmarks.papers.command import parse
from benchmarks.papers.tables import Row, write_rows
from benchmarks.tasks import Task
from monai_unc.quality.built_in import BUILT_IN

_SPLITS = 10
#: By task, the ``--structures`` under which it is measured too.
_CHOICES = {"abdomen": [("liver", "spleen", "left_kidney")], "liver": [("liver",), ("tumour",)], "prostate": []}


def rows_of(whole: Task) -> Iterator[Row]:
    for task in [whole, *(whole.about(*structures) for structures in _CHOICES[whole.name])]:
        yield {"task": task.name, "set": "ordinary", "policy": "none"} | risk.without_a_policy(task, BUILT_IN)
        for name, found in risk.over_splits(task, BUILT_IN, _SPLITS, {}).items():
            yield {"task": task.name, "set": name, "policy": "with labels"} | found


def main() -> None:
    bench, names = parse(__doc__, _CHOICES)
    rows = []
    for task in (getattr(tasks, name)(bench.data.root, bench.work) for name in names):
        rows += rows_of(task)
        write_rows(bench.results / "other_models.csv", rows)


if __name__ == "__main__":
    main()
