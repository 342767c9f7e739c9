"""A batch: a plain loop over cases, which brings every one of them to a result or a named failure."""

import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from monai_unc.batch.ranks import Ranks, joined_ranks
from monai_unc.core.model import CaseResult, CaseRunner
from monai_unc.errors import CasesFailed, UncertaintyError
from monai_unc.flagging.apply import check_room_for, flag_folder
from monai_unc.runs.folder import RunFolder, hash_input
from monai_unc.runs.layout import RUN_FILE
from monai_unc.runs.names import Case
from monai_unc.runs.records import RunRecord, examples, mask_origin
from monai_unc.runs.resume import Plan, attempt, begin
from monai_unc.sampling.sampler import check_variation
from monai_unc.scans.read import read_image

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

    def case_done(self, batch: "Batch", case: Case, result: CaseResult) -> None:
        pass

    def results_ready(self, batch: "Batch") -> None:
        """On the first rank, whenever every case has a record. This may happen more than once."""

    def batch_ended(self, batch: "Batch", *, finished: bool) -> None:
        pass


class Batch:
    """
    Args:
        cases: from `find_cases`.
        resume: keep the complete cases of an earlier run with the same model and recipe.
        overwrite: replace the results of an earlier run.
        retry: also try the cases again that have killed the process twice.
    """

    def __init__(
        self,
        runner: CaseRunner,
        cases: Sequence[Case],
        output: Path,
        observers: Sequence[Observer],
        *,
        resume: bool = False,
        overwrite: bool = False,
        retry: bool = False,
    ) -> None:
        if resume and overwrite:
            raise UncertaintyError("Pass either --resume or --overwrite, not both.")
        check_variation(runner.segmenter.predictor, runner.recipe)
        self.runner, self.folder, self.observers = runner, RunFolder(output), observers
        self.left_out = [*getattr(cases, "left_out", ()), *runner.segmenter.unused_prompts(cases)]
        self.plan, self.ranks = Plan(list(cases)), Ranks()
        self.todo: list[Case] = []
        self._begin = partial(begin, resume=resume, overwrite=overwrite, retry=retry)

    def run(self) -> None:
        """A failed case does not stop the batch, but `CasesFailed` is raised at its end."""
        with self.running():
            for case in self.todo:
                self.run_case(case)

    @contextmanager
    def running(self) -> Iterator[None]:
        """Claims the folder and shares the cases out. Call `run_case` for each of ``todo`` inside."""
        self._start = time.perf_counter()
        with joined_ranks() as self.ranks, ExitStack() as held:
            inputs = (self.plan.cases, self.runner.provenance.model, self.runner.provenance.recipe)
            if self.ranks.once(lambda: inputs) != inputs:
                raise UncertaintyError(f"Rank {self.ranks.rank} sees other scans, weights or settings than rank 0.")
            self.plan = self.ranks.once(partial(self._claim_folder, held))
            self.todo = self.plan.todo[self.ranks.rank :: self.ranks.size]
            finished = False
            try:
                for observer in self.observers:
                    observer.batch_started(self)
                yield
                failed = self.ranks.once(self._finish)
                finished = True
            finally:
                for observer in self.observers:
                    observer.batch_ended(self, finished=finished)
        if failed:
            raise CasesFailed(f"{len(failed)} of {len(self.plan.cases)} cases failed: {examples(failed)}.")

    def _claim_folder(self, held: ExitStack) -> Plan:
        runner, policy = self.runner, self.runner.policy
        runner.segmenter.check_batch(self.plan.cases)
        held.enter_context(self.folder.locked())
        if policy:
            check_room_for(policy, self.folder)
        run = RunRecord(
            **dict(runner.provenance),
            maps=list(runner.maps),
            policy_sha256=policy.sha256 if policy else None,
            left_out=self.left_out,
        )
        self._record, plan = self._begin(self.folder, run, self.plan.cases, runner.segmenter.hash_prompts)
        if policy:
            flag_folder(policy, self.folder)
        return plan

    def run_case(self, case: Case) -> None:
        origin = mask_origin(hash_input(case), self.runner.segmenter.hash_prompts(case), self.runner.provenance)
        with attempt(self.folder, case.name, origin):
            result = self.runner(case, self._count_sample)
            if result.arrays and (mask := self._mask_in_the_way(case, result.arrays.volumes["seg"], origin)):
                cause = "holds someone's changes to the mask of another scan or model; move it away and pass --resume."
                result = self.runner.failure(case, f"{mask} {cause}")
            self._report(case, result)

    def _count_sample(self, done: int, total: int) -> None:
        for observer in self.observers:
            observer.sample_done(done, total)

    def _report(self, case: Case, result: CaseResult) -> None:
        for observer in self.observers:
            observer.case_done(self, case, result)

    def _mask_in_the_way(self, case: Case, voxels: np.ndarray, origin: str) -> Path | None:
        """A corrected mask stays beside new maps only if it was made from the same scan and weights."""
        for path in self.folder.corrected_masks(case.name):
            ledger = self.folder.ledger(case.name)
            if not ledger.entries.files[path.name] and _holds(path, voxels):
                ledger.set_aside(path)  # it only had no hash on record
            elif ledger.entries.mask_of != origin:
                return path
        return None

    def _finish(self) -> list[str]:
        """Suspects count as failed until they have run, so the folder is complete even if one kills the process."""
        for case in self.plan.killers:
            self._report(case, self.runner.failure(case, f"{case.files[0]}: {_KILLED}"))
        for case in self.plan.suspects:
            failure = self.runner.failure(case, f"{case.files[0]}: {_KILLED}")
            self.folder.save(self.folder.record_file(case.name), failure.record)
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


def _holds(path: Path, mask: np.ndarray) -> bool:
    try:
        voxels = read_image(path).data
    except UncertaintyError:
        return False
    return np.array_equal(voxels, mask if mask.ndim == 4 else mask[None])
