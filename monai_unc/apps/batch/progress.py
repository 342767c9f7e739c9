"""Telling the user how far a batch has come."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn

from monai_unc.errors import first_few
from monai_unc.files import printable
from monai_unc.inferers.recipe import sample_count
from monai_unc.model import Model
from monai_unc.quality.structures import about_structures, by_structure, flags_by_structure
from monai_unc.records.names import REPORT_FILE
from monai_unc.records.results import CaseRecord, LeftOut, describe_left_out
from monai_unc.review.terminal import Terminal
from monai_unc.runs.folder import RunFolder
from monai_unc.runs.judging import drift_warning
from monai_unc.runs.resume import ResumePlan


class BatchProgress(Terminal):
    """Prints a line for each finished case, and on a terminal a bar with the cases, the samples and the time left."""

    def __init__(self, model: Model, watched: Path | None, *, quiet: bool) -> None:
        super().__init__(quiet=quiet)
        self._model, self._watched = model, watched
        self._done = self._total = 0
        self._printed_left_out: set[LeftOut] = set()
        columns = TextColumn("{task.description}", markup=False), BarColumn(), TimeRemainingColumn(), TextColumn("left")
        self._bar = Progress(*columns, console=self.console, transient=True, speed_estimate_period=3600, disable=True)
        self._task = self._bar.add_task("")

    def start(self, total: int, *, with_a_bar: bool) -> None:
        self._total = total
        self._bar.disable = not (with_a_bar and self.console.is_terminal) or self.console.quiet or bool(self._watched)
        self._bar.update(self._task, description=f"case 1/{total}", total=total)
        self._bar.start()

    def introduce(self, plan: ResumePlan, left_out: Sequence[LeftOut]) -> None:
        """Print the run's settings, and what was left out, kept or postponed."""
        model, recipe = self._model, self._model.recipe
        injected = f" ({recipe.placement}, rate {recipe.rate})" if recipe.dropout in ("frequency", "signal") else ""
        tta = recipe.tta if isinstance(recipe.tta, str) else "as listed"
        scans = f"Watching {printable(self._watched)}" if self._watched else f"{len(plan.cases)} case(s)"
        self.say(
            f"{scans} on {model.device}: {sample_count(model.segmenter.predictor, recipe)} samples, "
            f"dropout {recipe.dropout}{injected}, tta {tta}, seed {recipe.seed}"
        )
        self.tell_left_out(left_out)
        if plan.corrected:
            self.say(f"Kept masks that someone has changed: {first_few(list(map(printable, plan.corrected)))}")
        if plan.crashed_once:
            names = first_few([case.name for case in plan.crashed_once])
            self.say(f"The last run died during {names}, which will be tried last and fails if it dies again.")

    def tell_left_out(self, left_out: Sequence[LeftOut]) -> None:
        """Print the files that were left out since the last call."""
        for line in describe_left_out(entry for entry in left_out if entry not in self._printed_left_out):
            self.say(f"Left out {line}")
        self._printed_left_out = set(left_out)

    def sample_done(self, done: int, total: int) -> None:
        description = f"case {self._done + 1}/{self._total}, sample {done}/{total}"
        self._bar.update(self._task, completed=self._done + done / total, description=description)

    def case_done(self, record: CaseRecord) -> None:
        self._done += 1
        self._bar.update(self._task, completed=self._done)
        self.tell_case(str(self._done) if self._watched else f"{self._done}/{self._total}", record)

    def stop(self, folder: RunFolder, *, with_the_outcome: bool) -> None:
        if not self._bar.disable:
            self._bar.stop()
        for line in folder.describe_files_in_the_way():
            self.say(line)
        if with_the_outcome and not self.console.quiet:
            records = list(folder.records())
            if self._model.policy and (drift := drift_warning(self._model.policy, records)):
                self.say(drift)
            if records:
                lines = [*about_structures(self._model.provenance.structures), _count_of_flags(records)]
                self.say("\n".join([*lines, *by_structure("Flagged", flags_by_structure(records), len(records))]))
            hint = f"; start with {REPORT_FILE}" if (folder.path / REPORT_FILE).is_file() else ""
            self.say(f"Results are in {printable(folder.path)}{hint}")


def _count_of_flags(records: Sequence[CaseRecord]) -> str:
    """Say in a sentence how many cases need review."""
    statuses = Counter(record.status for record in records if record.review)
    parts = {"flagged": statuses["ok"], "empty": statuses["empty"], "failed": statuses["failed"]}
    sentence = f"{statuses.total()} of {len(records)} cases need review"
    if statuses.total() > statuses["ok"]:
        sentence += f" ({', '.join(f'{count} {name}' for name, count in parts.items() if count)})"
    if any(record.review is None for record in records):
        return f"{sentence}. Without a policy, nothing says that the rest are fine."
    return f"{sentence}."
