"""The MONAI evaluator that runs a batch of cases."""

import os
import platform
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from importlib import metadata
from pathlib import Path
from typing import Any

import torch
from ignite.engine import Engine, EventEnum, Events
from monai.engines import Evaluator

from monai_unc.decision.policy import Policy
from monai_unc.engine.case import CaseRunner
from monai_unc.engine.ranks import Ranks, joined_ranks
from monai_unc.engine.settings import choose_maps, choose_recipe, switch
from monai_unc.errors import CasesFailed, UncertaintyError
from monai_unc.io.names import Case
from monai_unc.io.records import RUN_FILE, Provenance, RunRecord
from monai_unc.io.run_folder import RunFolder
from monai_unc.models.segmenter import Segmenter
from monai_unc.sampling.sampler import check_recipe, sample_count

_PACKAGES = ("monai-unc", "monai", "torch", "numpy", "scipy", "nibabel", "nnunetv2", "transformers")


class RunEvents(EventEnum):
    CASES_CHOSEN = "cases_chosen"  #: ``engine.todo`` holds this rank's cases
    SAMPLE_COMPLETED = "sample_completed"  #: ``engine.samples`` is (done, all) for the case in ``state.batch``
    CASE_COMPLETED = "case_completed"  #: ``engine.result`` is the `CaseResult`
    BATCH_COMPLETED = "batch_completed"  #: on the first rank, once every rank has finished
    RUN_ABORTED = "run_aborted"  #: an exception is about to end the run


class UncertaintyEvaluator(Evaluator):
    """Runs each case through a `Segmenter` and fires `RunEvents`; the handlers write the files.

    A failed case does not stop the batch, but `run` raises `CasesFailed` at its end.

    Args:
        device: where the networks are.
        cases: from `find_cases`.
        recipe: recipe settings by name, and under ``recipe`` a file with more. None counts as not set.
        policy: a file from ``calibrate``. On resuming, it also flags the complete cases anew.
        maps: maps to write beside ``uncertainty`` and ``error_probability``.
        resume: keep the complete cases of an earlier run with the same model and recipe.
        overwrite: replace the results of an earlier run.
    """

    def __init__(
        self,
        *,
        device: torch.device | str,
        cases: Sequence[Case],
        segmenter: Segmenter,
        output_dir: str | os.PathLike[str] | None,
        recipe: Mapping[str, Any] | None = None,
        policy: str | os.PathLike[str] | None = None,
        maps: str | Sequence[str] | None = None,
        resume: bool = False,
        overwrite: bool = False,
        val_handlers: Sequence[Any] = (),
    ) -> None:
        self.cases = list(cases)
        self.segmenter = segmenter
        self.policy = None if policy is None else Policy.load(Path(policy))
        self.recipe = choose_recipe(recipe or {}, self.policy.recipe if self.policy else segmenter.recipe_defaults)
        self.maps = choose_maps(maps)
        self.resume, self.overwrite = switch("resume", resume), switch("overwrite", overwrite)
        if self.resume and self.overwrite:
            raise UncertaintyError("Pass either --resume or --overwrite, not both.")
        check_recipe(segmenter.predictor, self.recipe)
        self.sample_count = sample_count(segmenter.predictor, self.recipe)
        self.output_dir = output_dir
        self.ranks = Ranks()
        self.todo: set[Case] = set()
        super().__init__(device, self.cases, event_names=[RunEvents], decollate=False)
        self.add_event_handler(Events.EXCEPTION_RAISED, _abort)
        # A bundle may load its weights in a handler at STARTED, which comes before this.
        self.add_event_handler(Events.EPOCH_STARTED, self._begin)
        for handler in val_handlers:
            handler.attach(self)

    def run(self, global_epoch: int = 1) -> None:  # type: ignore[override]
        # Checked here, so that MONAI can build and inspect a bundle that has not been given any data.
        if not self.cases or self.output_dir is None:
            missing = "output_dir" if self.cases else "dataset_dir"
            raise UncertaintyError(f"{missing} is not set; pass --{missing}.")
        self.folder = RunFolder(Path(self.output_dir))
        self._start = time.perf_counter()
        with joined_ranks() as self.ranks, ExitStack() as self._held:
            super().run(global_epoch)
            self.ranks.once(self._finish)

    def load_weights(self) -> None:
        """For using the segmenter without `run`: let a bundle's handlers do what they do at the start."""
        self.fire_event(Events.STARTED)

    def _begin(self) -> None:
        device = self.state.device
        provenance = Provenance(
            recipe=self.recipe.model_dump(),
            model=self.segmenter.record(),
            versions=_versions(),
            device=torch.cuda.get_device_name(device) if device.type == "cuda" else device.type,
        )
        if self.policy:
            self.policy.check(provenance)
        self._runner = CaseRunner(self.segmenter, self.recipe, self.maps, device, provenance, self.policy)
        self._record = RunRecord(
            **dict(provenance), maps=self.maps, policy_sha256=self.policy.sha256 if self.policy else None
        )
        todo, first = self.ranks.once(lambda: (self._claim_folder(), (self.cases, provenance.model, provenance.recipe)))
        if first != (self.cases, provenance.model, provenance.recipe):
            raise UncertaintyError(f"Rank {self.ranks.rank} sees other scans, weights or settings than rank 0.")
        self.todo = set(todo[self.ranks.rank :: self.ranks.size])
        self.fire_event(RunEvents.CASES_CHOSEN)

    def _claim_folder(self) -> list[Case]:
        self.segmenter.check_batch(self.cases)
        self._held.enter_context(self.folder.locked())
        prompts = {case: self.segmenter.hash_prompts(case) for case in self.cases}
        todo = self.folder.begin(self._record, prompts, resume=self.resume, overwrite=self.overwrite)
        if self.policy:
            self.policy.apply(self.folder)
        return todo

    def _iteration(self, engine: Engine, case: Case) -> list[dict[str, Any]]:  # type: ignore[override]
        """Every rank steps through every case, so that events fire on a rank that has none."""
        if case in self.todo:
            self.result = self._runner(case, self._count_sample)
            self.fire_event(RunEvents.CASE_COMPLETED)
            del self.result
        return [{}]  # what a bundle's own handlers expect: a decollated batch

    def _count_sample(self, done: int, total: int) -> None:
        self.samples = (done, total)
        self.fire_event(RunEvents.SAMPLE_COMPLETED)

    def _finish(self) -> None:
        seconds = round(time.perf_counter() - self._start, 2)
        self._record.model_copy(update={"seconds": seconds}).save(self.folder.path / RUN_FILE)
        self.fire_event(RunEvents.BATCH_COMPLETED)
        ours = {case.name for case in self.cases}
        failed = [each.notes[0] for each in self.folder.records() if each.status == "failed" and each.case in ours]
        if failed:
            raise CasesFailed(f"{len(failed)} of {len(ours)} cases failed, such as {failed[0]}")


def _abort(engine: Engine, error: BaseException) -> None:
    """Comes before a bundle's ``StatsHandler``, which would log a traceback."""
    engine.fire_event(RunEvents.RUN_ABORTED)
    raise error


def _versions() -> dict[str, str]:
    installed = {name: each.version for name in _PACKAGES for each in metadata.distributions(name=name)}
    return {"python": platform.python_version(), **installed}
