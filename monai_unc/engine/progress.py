"""Telling the user how far a run has come."""

from ignite.engine import Events
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn

from monai_unc.engine.evaluator import RunEvents, UncertaintyEvaluator
from monai_unc.io.run_folder import REPORT_FILE


class SamplingProgress:
    """A line for each finished case on standard error and, on a terminal, a bar with cases, samples and time left."""

    def attach(self, engine: UncertaintyEvaluator) -> None:
        engine.add_event_handler(RunEvents.CASES_CHOSEN, self._start)
        engine.add_event_handler(RunEvents.SAMPLE_COMPLETED, self._sample)
        engine.add_event_handler(RunEvents.CASE_COMPLETED, self._case)
        engine.add_event_handler(Events.COMPLETED | RunEvents.RUN_ABORTED, self._stop)
        engine.add_event_handler(RunEvents.BATCH_COMPLETED, self._close)

    def _start(self, engine: UncertaintyEvaluator) -> None:
        self.console = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)
        self.done, self.total = 0, len(engine.todo)
        if engine.ranks.rank == 0:
            recipe = engine.recipe
            injected = f" ({recipe.placement}, rate {recipe.rate})" if recipe.dropout in ("frequency", "signal") else ""
            tta = recipe.tta if isinstance(recipe.tta, str) else "as listed"
            self.console.print(
                f"{len(engine.cases)} case(s) on {engine.state.device}: {engine.sample_count} samples, "
                f"dropout {recipe.dropout}{injected}, tta {tta}, seed {recipe.seed}"
            )
        self.bar = Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(),
            TimeRemainingColumn(),
            TextColumn("left"),
            console=self.console,
            transient=True,
            speed_estimate_period=3600,
            disable=engine.ranks.rank > 0 or not self.console.is_terminal,
        )
        self.task = self.bar.add_task(f"case 1/{self.total}", total=self.total)
        self.bar.start()

    def _sample(self, engine: UncertaintyEvaluator) -> None:
        done, total = engine.samples
        description = f"case {self.done + 1}/{self.total}, sample {done}/{total}"
        self.bar.update(self.task, completed=self.done + done / total, description=description)

    def _case(self, engine: UncertaintyEvaluator) -> None:
        self.done += 1
        self.bar.update(self.task, completed=self.done)
        record = engine.result.record
        score = record.scores["fiu_od"]
        outcome = record.status if score is None else f"{record.status}, FIU-OD {score:.3f}"
        outcome += ", REVIEW" if record.review and record.status == "ok" else ""
        line = f"[{self.done}/{self.total}] {record.case}: {outcome}, {record.seconds:.1f} s."
        self.console.print(" ".join([line, *record.reasons]))

    def _stop(self) -> None:
        if hasattr(self, "bar") and not self.bar.disable:
            self.bar.stop()

    def _close(self, engine: UncertaintyEvaluator) -> None:
        hint = f"; start with {REPORT_FILE}" if (engine.folder.path / REPORT_FILE).is_file() else ""
        self.console.print(f"Results are in {engine.folder.path}{hint}")
