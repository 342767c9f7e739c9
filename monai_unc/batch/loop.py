"""A batch: a plain loop over cases, which brings every one of them to a result or a named failure."""

import time
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from monai_unc.batch.busy import sparing_a_busy_machine
from monai_unc.batch.overlap import overlapped, two_at_once
from monai_unc.batch.ranks import Ranks, joined_ranks
from monai_unc.core.inputs import ScanSource
from monai_unc.core.model import Model, failure_sentence
from monai_unc.core.result import Result
from monai_unc.errors import CasesFailed, UncertaintyError
from monai_unc.export.cases import choose_exports, export_case
from monai_unc.policy.folders import add_missing_risks, check_room_for, flag_folder
from monai_unc.runs.columns import split_columns
from monai_unc.runs.folder import RunFolder
from monai_unc.runs.layout import RUN_FILE
from monai_unc.runs.names import Case
from monai_unc.runs.records import CaseRecord, RunRecord, examples, mask_origin
from monai_unc.runs.resume import Plan, attempt, begin, mask_in_the_way
from monai_unc.runs.signals import exiting_on_request
from monai_unc.runs.withdrawal import EXPORT_WITHDRAWN, Withdrawal
from monai_unc.sampling.allocator import keep_freed_memory
from monai_unc.scans.scan import Scan

_KILLED = (
    "the process was killed while it ran this scan, most likely for lack of memory; "
    "make room and pass --resume --retry."
)


class Observer:
    """Is told how a batch goes. Writing the results and showing progress are both done by observers."""

    def attach(self, engine: Any) -> None:
        """What makes it a handler of a MONAI workflow."""
        engine.observers.append(self)

    def batch_started(self, batch: "Batch") -> None:
        """``batch.todo`` holds this rank's cases."""

    def sample_done(self, done: int, total: int) -> None:
        pass

    def case_done(self, batch: "Batch", record: CaseRecord, result: Result | None) -> None:
        """A failed case has no result."""

    def export_failed(self, batch: "Batch", record: CaseRecord) -> None:
        """``record.export_notes`` says why."""

    def result_withdrawn(self, batch: "Batch", withdrawal: Withdrawal) -> None:
        """On the first rank, when an earlier result was set aside because its scan or boxes have changed."""

    def results_ready(self, batch: "Batch") -> None:
        """On the first rank, whenever every case has a record. This may happen more than once."""

    def batch_ended(self, batch: "Batch", *, finished: bool) -> None:
        pass


@dataclass
class _Job:
    """One case on its way through a batch. ``scans`` holds its scan from when it is read until the model takes it."""

    source: ScanSource
    origin: str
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
    """
    Args:
        cases: from `find_cases`.
        resume: keep the complete cases of an earlier run with the same model and recipe.
        overwrite: replace the results of an earlier run.
        retry: also try the cases again that have killed the process twice.
        export: ``dicom``, ``slicer`` or both.
        columns: the headings of the list's columns to carry into the table and the page.
    """

    #: The folder whose scans are taken as they arrive, if any.
    watched: Path | None = None

    def __init__(
        self,
        model: Model,
        cases: Sequence[Case],
        output: Path,
        observers: Sequence[Observer],
        *,
        resume: bool = False,
        overwrite: bool = False,
        retry: bool = False,
        export: str | Sequence[str] | None = None,
        columns: str | Sequence[str] | None = None,
    ) -> None:
        if resume and overwrite:
            raise UncertaintyError("Pass either --resume or --overwrite, not both.")
        self.model, self.folder, self.observers = model, RunFolder(output), observers
        self.left_out = [*getattr(cases, "left_out", ()), *model.segmenter.unused_prompts(cases)]
        self.plan, self.ranks = Plan(list(cases)), Ranks()
        self.todo: list[Case] = []
        self._exports, self._exported = choose_exports(export), set[str]()
        flags: dict[str, Any] = {"resume": resume, "overwrite": overwrite, "retry": retry}
        self._begin: Callable[..., tuple[RunRecord, Plan]] = partial(
            begin, watching=bool(self.watched), columns=split_columns(columns), **flags
        )
        #: The cases whose DICOM export was withdrawn, which their new records must say.
        self._recalled: set[str] = set()
        #: For each case that is under way, what takes back its mark as attempted.
        self._attempts: dict[str, ExitStack] = {}

    @property
    def size(self) -> int:
        """About how many cases the page will hold."""
        return len(self.plan.cases)

    def may_go_on(self) -> None:
        """Is called between the steps of writing the page, and raises if that must wait."""

    def run(self) -> None:
        """A failed case does not stop the batch, but `CasesFailed` is raised at its end."""
        with self.running():
            for _ in self.run_todo():
                pass

    @contextmanager
    def running(self) -> Iterator[None]:
        """Claims the folder and shares the cases out. Use `run_todo` inside."""
        self._start = time.perf_counter()
        keep_freed_memory()
        with joined_ranks() as self.ranks, sparing_a_busy_machine(), ExitStack() as held:
            inputs = (self.plan.cases, self.model.provenance.model, self.model.provenance.recipe)
            if self.ranks.once(lambda: inputs) != inputs:
                raise UncertaintyError(f"Rank {self.ranks.rank} sees other scans, weights or settings than rank 0.")
            self.plan, self._exports = self.ranks.once(partial(self._claim_folder, held))
            self.todo = self.plan.todo[self.ranks.rank :: self.ranks.size]
            finished = False
            try:
                self._announce_start()
                yield
                failed = self.ranks.once(self._finish)
                finished = True
            finally:
                for observer in self.observers:
                    observer.batch_ended(self, finished=finished)
        if failed:
            raise CasesFailed(f"{len(failed)} of {len(self.plan.cases)} cases failed: {examples(failed)}.")

    def _claim_folder(self, held: ExitStack) -> tuple[Plan, list[str]]:
        """The plan, and the exports, which include those of a run that is resumed."""
        model, policy = self.model, self.model.policy
        if model.axis_order is None:
            model.segmenter.check_axis_orders(self.plan.cases, {})
        model.segmenter.check_batch(self.plan.cases)
        held.enter_context(self.folder.locked())
        if policy:
            check_room_for(policy, self.folder)
        run = RunRecord(
            **dict(model.provenance),
            maps=list(model.maps),
            policy_sha256=policy.sha256 if policy else None,
            model_source=model.source,
            left_out=self.left_out,
            exports=self._exports,
        )
        self._record, plan = self._begin(self.folder, run, self.plan.cases, model.segmenter.hash_prompts)
        if policy:
            flag_folder(policy, self.folder)
        else:
            add_missing_risks(self.folder)
        return plan, self._record.exports

    def run_todo(self) -> Generator[Case, None, None]:
        """Run this rank's cases, and yield each once its files are written. Close the iterator within `running`.

        Beside a GPU, the host reads the next case and stores the last. On a CPU that would only slow the network down,
        but a very small network uses the cores better on two cases at once.
        """
        with self._working():
            if self.model.device.type == "cuda":
                yield from overlapped(self.todo, self._read, self._predict, self._store)
            elif self.model.segmenter.is_tiny and min(torch.get_num_threads(), len(self.todo)) > 1:
                yield from two_at_once(self.todo, self._read_and_predict, self._store)
            else:
                for case in self.todo:
                    self.run_case(case)
                    yield case

    def run_case(self, case: Case) -> None:
        """Whatever goes wrong in the model stays with this case, as a record with status ``failed``."""
        with self._working():
            self._store(self._read_and_predict(case))

    @contextmanager
    def _working(self) -> Iterator[None]:
        """However the work ends, short of the process's death, no case stays marked as attempted."""
        with exiting_on_request():
            try:
                yield
            finally:
                while self._attempts:
                    self._attempts.popitem()[1].close()

    def _read(self, case: Case) -> _Job:
        source = ScanSource.of_case(case)
        job = _Job(source, mask_origin(source.sha256, self.model.segmenter.hash_prompts(case), self.model.provenance))
        self._attempts[case.name] = marked = ExitStack()
        marked.enter_context(attempt(self.folder, case.name, job.origin))
        with job.step():
            job.scans.append(self.model.read(source))
        return job

    def _predict(self, job: _Job) -> None:
        if job.scans:
            with job.step():
                job.result = self.model.predict(job.source, job.scans.pop, self._count_sample)

    def _read_and_predict(self, case: Case) -> _Job:
        job = self._read(case)
        self._predict(job)
        return job

    def _store(self, job: _Job) -> None:
        name = job.source.case.name
        if job.result:
            with job.step():
                job.result = self.model.judge(job.result)
        with self._holding_the_folder(), self._attempts.pop(name):
            result, job.result = job.result, None
            if result and not job.problem:
                job.problem = mask_in_the_way(self.folder, name, result.volumes["seg"], job.origin)
            if result and not job.problem:
                self._report(result.record, result)
            else:
                self._report(self.model.failure(job.source, str(job.problem), job.start))

    def _holding_the_folder(self) -> AbstractContextManager[None]:
        """Keep other commands out while a case is written. A batch holds the folder throughout anyway."""
        return nullcontext()

    def _announce_start(self) -> None:
        for observer in self.observers:
            observer.batch_started(self)
        for withdrawal in self.plan.withdrawals:
            self._announce(withdrawal)

    def _announce(self, withdrawal: Withdrawal) -> None:
        if withdrawal.was_exported:
            self._recalled.add(withdrawal.case)
        if self.ranks.rank == 0:
            for observer in self.observers:
                observer.result_withdrawn(self, withdrawal)

    def _count_sample(self, done: int, total: int) -> None:
        for observer in self.observers:
            observer.sample_done(done, total)

    def _report(self, record: CaseRecord, result: Result | None = None) -> None:
        if record.case in self._recalled:
            said = {"notes": [*record.notes, EXPORT_WITHDRAWN], "reasons": [*record.reasons, EXPORT_WITHDRAWN]}
            record = record.model_copy(update=said)
            result = replace(result, record=record) if result else None
        for observer in self.observers:
            observer.case_done(self, record, result)
        if self._exports and self.folder.record_file(record.case).is_file():
            self._export(record)

    def _export(self, record: CaseRecord) -> None:
        self._exported.add(record.case)
        record = export_case(self.folder, record, self._exports)
        for observer in self.observers if record.export_notes else ():
            observer.export_failed(self, record)

    def _export_the_rest(self) -> None:
        """Those of an earlier run, which may lack an export or have another policy's."""
        for record in self.folder.records() if self._exports else ():
            if record.case not in self._exported:
                self._export(record)

    def _killed(self, case: Case) -> CaseRecord:
        return self.model.failure(ScanSource.of_case(case), f"{case.files[0]}: {_KILLED}")

    def _finish(self) -> list[str]:
        """Suspects count as failed until they have run, so the folder is complete even if one kills the process."""
        for case in self.plan.killers:
            self._report(self._killed(case))
        for case in self.plan.suspects:
            self.folder.save(self.folder.record_file(case.name), self._killed(case))
        self._export_the_rest()
        statuses = self._summarise()
        for case in self.plan.suspects:
            self.run_case(case)
            statuses = self._summarise()
        return [case.name for case in self.plan.cases if statuses.get(case.name) == "failed"]

    def _summarise(self) -> dict[str, str]:
        statuses: dict[str, str] = {each.case: each.status for each in self.folder.records()}
        ended = {"seconds": round(time.perf_counter() - self._start, 2), "cases": statuses}
        self.folder.save(self.folder.path / RUN_FILE, self._record.model_copy(update=ended))
        for observer in self.observers:
            observer.results_ready(self)
        return statuses
