"""A batch: a plain loop over cases, which brings every one of them to a result or a named failure."""

import time
from collections import deque
from collections.abc import Collection, Generator, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import partial
from pathlib import Path

from monai_unc.apps.batch.progress import BatchProgress
from monai_unc.devices import tuning_convolutions
from monai_unc.errors import CasesFailed, UncertaintyError, first_few
from monai_unc.io.case import Case
from monai_unc.io.scan import Scan
from monai_unc.machine import is_worth_threads, keep_freed_memory, with_the_ranks_cores, without_spinning
from monai_unc.model import Model, failure_sentence
from monai_unc.models.inputs import ScanSource
from monai_unc.records.results import CaseRecord, RunRecord
from monai_unc.result import Result
from monai_unc.review.export.cases import choose_exports
from monai_unc.review.migration import migrate_review
from monai_unc.review.writer import OUTPUTS, RunWriter
from monai_unc.runs.concurrency import Ranks, joined_ranks, overlapped
from monai_unc.runs.judging import add_missing_risks, check_room_for, flag_folder
from monai_unc.runs.resume import ResumePlan, attempt, begin
from monai_unc.runs.table import split_columns
from monai_unc.runs.withdrawal import exiting_on_request

_KILLED = (
    "the process was killed while it ran this scan, most likely for lack of memory; "
    "make room and pass --resume --retry."
)


@dataclass
class _Job:
    """One case on its way through a batch. ``scans`` holds its scan from when it is read until the model takes it."""

    source: ScanSource
    start: float = field(default_factory=time.perf_counter)
    scans: list[Scan] = field(default_factory=list)
    result: Result | None = None
    problem: str | None = None

    @contextmanager
    def step(self) -> Iterator[None]:
        """Turn an error into the sentence that says why the case failed."""
        try:
            yield
        except Exception as error:
            self.problem = failure_sentence(self.source.case, error)


class Batch:
    """Runs a model on many cases, and writes their results into one run folder.

    Args:
        cases: from `find_cases`.
        outputs: some of the writer's `OUTPUTS`, and ``progress`` for the terminal. By default all of these.
        resume: keep the complete cases of an earlier run with the same model and recipe.
        overwrite: replace the results of an earlier run.
        retry: also try the cases again that have killed the process twice.
        export: ``dicom``, ``slicer`` or both.
        columns: the headings of the list's columns to carry into the table and the page.
        watched: the folder whose scans are taken as they arrive. Such a batch has no end of its own; see `Watch`.
    """

    def __init__(
        self,
        model: Model,
        cases: Sequence[Case],
        output: Path,
        outputs: Collection[str] | None = None,
        *,
        resume: bool = False,
        overwrite: bool = False,
        retry: bool = False,
        export: str | Sequence[str] | None = None,
        columns: str | Sequence[str] | None = None,
        watched: Path | None = None,
    ) -> None:
        if resume and overwrite:
            raise UncertaintyError("Pass either --resume or --overwrite, not both.")
        self.model, self.watched = model, watched
        self.progress = BatchProgress(model, watched, quiet=outputs is not None and "progress" not in outputs)
        self.writer = RunWriter(output, OUTPUTS if outputs is None else outputs, self.progress.say)
        self.folder = self.writer.folder
        self.left_out = [*getattr(cases, "left_out", ()), *model.segmenter.unused_prompts(cases)]
        self.plan = ResumePlan(list(cases))
        self.ranks = Ranks()
        self.todo: list[Case] = []
        self._exports = choose_exports(export)
        self._columns = split_columns(columns)
        self._flags = {"resume": resume, "overwrite": overwrite, "retry": retry, "watching": bool(watched)}
        #: For each case that is under way, what takes back its mark as attempted.
        self._attempts: dict[str, ExitStack] = {}

    def run(self) -> None:
        """Run all cases. A failed case does not stop the batch, but `CasesFailed` is raised at its end."""
        with self.running():
            deque(self.run_todo(), maxlen=0)  # unlike a loop's variable, this holds no result while the next is made

    @contextmanager
    def running(self) -> Iterator[None]:
        """Claim the folder and share the cases out among the ranks, and finish the run after the block.

        Use `run_todo` inside.
        """
        keep_freed_memory()
        with (
            joined_ranks() as self.ranks,
            with_the_ranks_cores(),
            without_spinning(),
            tuning_convolutions(self.model.is_tuned),
            ExitStack() as lock,
        ):
            inputs = (self.plan.cases, self.model.provenance.model, self.model.provenance.recipe)
            if self.ranks.once(lambda: inputs) != inputs:
                raise UncertaintyError(f"Rank {self.ranks.rank} sees other scans, weights or settings than rank 0.")
            self.writer.run, self.plan = self.ranks.once(partial(self._claim_folder, lock))
            self.todo = self.plan.todo[self.ranks.rank :: self.ranks.size]
            self.writer.page_size = len(self.plan.cases)
            is_first, finished = self.ranks.rank == 0, False
            try:
                if is_first:
                    self.progress.introduce(self.plan, self.left_out)
                crashed = [*self.plan.crashed_once, *self.plan.crashed_twice] if is_first else []
                self.progress.start(len(self.todo) + len(crashed), with_a_bar=is_first)
                for withdrawal in self.plan.withdrawals:
                    self.writer.note_withdrawal(withdrawal, announce=is_first)
                if self.watched:
                    self.writer.export_earlier_cases()
                    self.writer.share_folder()
                    lock.close()
                yield
                failed = [] if self.watched else self.ranks.once(self._finish)
                finished = True
            finally:
                self.progress.stop(self.folder, with_the_outcome=finished and is_first)
        if failed:
            raise CasesFailed(f"{len(failed)} of {len(self.plan.cases)} cases failed: {first_few(failed)}.")

    def _claim_folder(self, lock: ExitStack) -> tuple[RunRecord, ResumePlan]:
        """Lock the folder, and work out what is left to do in it. The record of a resumed run keeps its exports."""
        model, policy = self.model, self.model.policy
        if model.axis_order is None:
            model.segmenter.check_axis_orders(self.plan.cases, {})
        model.segmenter.check_batch(self.plan.cases)
        if model.masks:
            model.masks.check_apart_from(self.folder.path)
        lock.enter_context(self.folder.locked())
        migrate_review(self.folder)
        if policy:
            check_room_for(policy, self.folder)
        run = RunRecord(
            **dict(model.provenance),
            maps=list(model.maps),
            policy_sha256=policy.sha256 if policy else None,
            model_source=model.source,
            left_out=self.left_out,
            exports=self._exports,
            time=datetime.now(UTC),  # finer than a second, as a release knows its run by this
        )
        run, plan = begin(self.folder, run, self.plan.cases, model.hash_prompts, columns=self._columns, **self._flags)
        if policy:
            flag_folder(policy, self.folder)
        else:
            add_missing_risks(self.folder)
        return run, plan

    def run_todo(self) -> Generator[Result | None, None, None]:
        """Run this rank's cases, and yield each result once it is written, or None for a case that failed.

        Close the iterator within `running`.
        """
        with self._working():
            yield from overlapped(self.todo, self._read, self._predict, self._store, self._goes_alone)

    def _goes_alone(self, job: _Job) -> bool:
        """On a CPU, each step of a large scan uses all cores already, so overlapping them would only cost memory."""
        return self.model.device.type == "cpu" and any(is_worth_threads(scan.geometry.shape) for scan in job.scans)

    def run_case(self, case: Case) -> Result | None:
        """Run and store one case. Whatever goes wrong in the model becomes a record with status ``failed``."""
        with self._working():
            job = self._read(case)
            self._predict(job)
            return self._store(job)

    @contextmanager
    def _working(self) -> Iterator[None]:
        """Clear the cases' marks as attempted however the block ends, short of the process's death."""
        with exiting_on_request():
            try:
                yield
            finally:
                while self._attempts:
                    self._attempts.popitem()[1].close()

    def _read(self, case: Case) -> _Job:
        """Mark the case as attempted, and read its scan."""
        source = ScanSource.of_case(case)
        job = _Job(source)
        self._attempts[case.name] = mark = ExitStack()
        mark.enter_context(attempt(self.folder, case.name, self.model.mask_origin(source)))
        with job.step():
            job.scans.append(self.model.read(source))
        return job

    def _predict(self, job: _Job) -> None:
        if job.scans:
            self.folder.ledger(job.source.case.name).update(reached_network=True)
            with job.step():
                job.result = self.model.predict(job.source, job.scans.pop, self.sample_done)

    def _store(self, job: _Job) -> Result | None:
        """Judge and write the job's result, or else write the record of its failure."""
        if job.result:
            with job.step():
                job.result = self.model.judge(job.result)
        with self.writer.holding_the_folder(), self._attempts.pop(job.source.case.name):
            result, job.result = job.result, None
            if result and not job.problem:
                job.problem = self.writer.refusal(result)
            if result and not job.problem:
                self.add(result.record, result)
                return result
            self.add(self.model.failure(job.source, str(job.problem), job.start))
            return None

    def add(self, record: CaseRecord, result: Result | None = None) -> None:
        """Write and tell one finished case. A failed case has no result."""
        self.progress.case_done(self.writer.add(record, result))

    def sample_done(self, done: int, total: int) -> None:
        self.progress.sample_done(done, total)

    def record_of_a_crash(self, case: Case) -> CaseRecord:
        """Return the record of a case during which the process was killed."""
        return self.model.failure(ScanSource.of_case(case), f"{case.files[0]}: {_KILLED}")

    def _finish(self) -> list[str]:
        """Write the summaries, retry the cases that crashed once, and return the names of the failed cases.

        Those cases count as failed until they have run, so the folder is complete even if one kills the process again.
        """
        for case in self.plan.crashed_twice:
            self.add(self.record_of_a_crash(case))
        for case in self.plan.crashed_once:
            self.folder.save(self.folder.record_file(case.name), self.record_of_a_crash(case))
        self.writer.export_earlier_cases()
        statuses = self.writer.summarise()
        for case in self.plan.crashed_once:
            self.run_case(case)
            statuses = self.writer.summarise()
        return [case.name for case in self.plan.cases if statuses.get(case.name) == "failed"]
