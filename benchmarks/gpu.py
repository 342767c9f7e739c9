"""Whole processes on a GPU, with the page, beside nnUNetv2_predict. It builds its own models, in a minute each.

python -m benchmarks.gpu DATA WORK [ROW ...]
"""

import sys
from collections.abc import Callable
from pathlib import Path

from benchmarks import full_width
from benchmarks.full_width import Task
from benchmarks.timing import alternate, print_rows, versus
from benchmarks.whole_runs import Rows as WholeRuns
from benchmarks.whole_runs import differing

ROWS = ("liver", "liver_five_folds", "body", "prostates", "hippocampus", "unsure", "small_card")
TRAINING_SECONDS = 60
#: Runs the command with no more than 11 GB of the card.
_LIMITED = (
    "import torch; from monai_unc.cli import app; "
    "torch.cuda.set_per_process_memory_fraction(min(11e9 / torch.cuda.mem_get_info()[1], 1.0)); app()"
)


class Rows(WholeRuns):
    def built(self, make: Callable[[Path, Path], Task]) -> tuple[Path, Path]:
        """Return the task's model and scans."""
        task = make(self.data, self.work)
        return full_width.trained_model(task, self.work / f"{make.__name__}_model", TRAINING_SECONDS), task.scans

    def race(self, name: str, model: Path, scans: Path, folds: int) -> str:
        """Our first run fills the compiler's cache, and is given by itself."""
        ours = self.run(name, model, scans, "--folds", ",".join(map(str, range(folds))))
        first = ours()
        theirs, warm = alternate([self.upstream(model, scans, *range(folds)), ours], self.repeats)
        mask = min(self.work.glob(f"{name}/*/*_seg.nii.gz"))
        gap = differing(mask, self.work / "upstream" / f"{mask.parent.name}.nii.gz")
        return f"{versus('nnU-Net', theirs, 'ours', warm)}; the first time {first.seconds:.0f} s; {gap}"

    def liver(self) -> str:
        return self.race("liver", *self.built(full_width.liver), folds=1)

    def liver_five_folds(self) -> str:
        return self.race("liver_five_folds", *self.built(full_width.liver), folds=5)

    def body(self) -> str:
        return self.race("body", *self.built(full_width.body), folds=1)

    def prostates(self) -> str:
        return self.race("prostates", *self.built(full_width.prostates), folds=5)

    def unsure(self) -> str:
        found = []
        for make in (full_width.liver, full_width.body):
            sure, scans = self.built(make)
            models = sure, full_width.unsure_copy(sure, self.work / f"{make.__name__}_unsure_model")
            costs = alternate([self.run("unsure", model, scans, "--folds", 0) for model in models], self.repeats)
            found.append(f"{make.__name__}: {versus('sure', costs[0], 'unsure', costs[1])}")
        return ". ".join(found)

    def small_card(self) -> str:
        found = []
        for make in (full_width.liver, full_width.body):
            whole = self.run("whole_card", *self.built(make), "--folds", 0)
            limited = self.run("small_card", *self.built(make), "--folds", 0, program=(sys.executable, "-c", _LIMITED))
            costs = alternate([whole, limited], 1)
            gap = differing(*(self.work / name / "ct" / "ct_seg.nii.gz" for name in ("small_card", "whole_card")))
            found.append(f"{make.__name__}: {versus('whole card', costs[0], '11 GB', costs[1])}; {gap}")
        return ". ".join(found)


if __name__ == "__main__":
    print_rows(Rows, ROWS, __doc__)
