"""Telling the user how far a run has come."""

from collections import Counter
from collections.abc import Sequence

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn

from monai_unc.apps.batch.loop import Batch
from monai_unc.errors import first_few
from monai_unc.files import printable
from monai_unc.handlers.writer import Observer, RunWriter
from monai_unc.inferers.recipe import sample_count
from monai_unc.quality.wording import percent
from monai_unc.records.names import REPORT_FILE
from monai_unc.records.results import CaseRecord, LeftOut, describe_left_out
from monai_unc.result import Result
from monai_unc.runs.judging import drift_warning
from monai_unc.runs.withdrawal import Withdrawal


class SamplingProgress(Observer):
    """Prints a line for each finished case on standard error.

    On a terminal it also shows a bar with the cases, the samples and the time left.
    """

    def batch_started(self, batch: Batch) -> None:
        self.batch = batch
        self.console = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)
        self.done, self.total = 0, len(batch.todo)
        self._printed_left_out: set[LeftOut] = set()
        self._printed_notes: set[str] = set()
        if batch.ranks.rank == 0:
            self.total += len(batch.plan.crashed_once) + len(batch.plan.crashed_twice)
            self._introduce(batch)
        self.bar = Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(),
            TimeRemainingColumn(),
            TextColumn("left"),
            console=self.console,
            transient=True,
            speed_estimate_period=3600,
            disable=batch.ranks.rank > 0 or bool(batch.watched) or not self.console.is_terminal,
        )
        self.task = self.bar.add_task(f"case 1/{self.total}", total=self.total)
        self.bar.start()

    def _introduce(self, batch: Batch) -> None:
        """Print the run's settings, and what was left out, kept or postponed."""
        recipe, plan = batch.model.recipe, batch.plan
        injected = f" ({recipe.placement}, rate {recipe.rate})" if recipe.dropout in ("frequency", "signal") else ""
        tta = recipe.tta if isinstance(recipe.tta, str) else "as listed"
        samples = sample_count(batch.model.segmenter.predictor, recipe)
        scans = f"Watching {printable(batch.watched)}" if batch.watched else f"{len(plan.cases)} case(s)"
        self.console.print(
            f"{scans} on {batch.model.device}: {samples} samples, "
            f"dropout {recipe.dropout}{injected}, tta {tta}, seed {recipe.seed}"
        )
        self._print_left_out(batch)
        if plan.corrected:
            self.console.print(
                f"Kept masks that someone has changed: {first_few(list(map(printable, plan.corrected)))}"
            )
        if plan.crashed_once:
            names = first_few([case.name for case in plan.crashed_once])
            self.console.print(
                f"The last run died during {names}, which will be tried last and fails if it dies again."
            )

    def _print_left_out(self, batch: Batch) -> None:
        """Print the files that were left out since the last call."""
        for line in describe_left_out(entry for entry in batch.left_out if entry not in self._printed_left_out):
            self.console.print(f"Left out {line}")
        self._printed_left_out = set(batch.left_out)

    def results_ready(self, writer: RunWriter) -> None:
        self._print_left_out(self.batch)

    def export_failed(self, record: CaseRecord) -> None:
        self.console.print(f"{record.case}: {' '.join(record.export_notes.values())}")

    def result_withdrawn(self, withdrawal: Withdrawal) -> None:
        self.console.print(str(withdrawal))

    def sample_done(self, done: int, total: int) -> None:
        description = f"case {self.done + 1}/{self.total}, sample {done}/{total}"
        self.bar.update(self.task, completed=self.done + done / total, description=description)

    def case_done(self, writer: RunWriter, record: CaseRecord, result: Result | None) -> None:
        self.done += 1
        self.bar.update(self.task, completed=self.done)
        count = self.done if self.batch.watched else f"{self.done}/{self.total}"
        line = [f"[{count}] {record.case}: {', '.join(_outcome(record))}, {record.seconds:.1f} s."]
        if record.review and record.reasons:
            line.append(record.reasons[0])
        self.console.print(" ".join(line))
        for note in record.notes:  # most hold for every scan of a run, so each is said once
            if note not in self._printed_notes and note not in line:
                self.console.print(f"  {note}")
            self._printed_notes.add(note)

    def batch_ended(self, *, finished: bool) -> None:
        batch = self.batch
        if not self.bar.disable:
            self.bar.stop()
        for line in batch.folder.describe_files_in_the_way():
            self.console.print(line)
        if finished and batch.ranks.rank == 0:
            records = list(batch.folder.records())
            if batch.model.policy and (drift := drift_warning(batch.model.policy, records)):
                self.console.print(drift)
            if records:
                self.console.print(_count_of_flags(records))
            hint = f"; start with {REPORT_FILE}" if (batch.folder.path / REPORT_FILE).is_file() else ""
            self.console.print(f"Results are in {printable(batch.folder.path)}{hint}")


def _outcome(record: CaseRecord) -> list[str]:
    """Word a case's verdict, and then its risk and FIU-OD where it has them."""
    if record.status != "ok":
        return ["failed" if record.status == "failed" else "REVIEW, empty mask"]
    words = [{True: "REVIEW", False: "not flagged", None: "not calibrated"}[record.review]]
    if any(finding.kind == "not_checked" for finding in record.findings):
        words.append("nothing was checked")
    if record.unfamiliar:
        words.append("unfamiliar")
    if (risk := record.scores["risk"]) is not None:
        words.append(f"risk {percent(risk)}")
    if (score := record.scores["fiu_od"]) is not None:
        words.append(f"FIU-OD {score:.3f}")
    return words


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
