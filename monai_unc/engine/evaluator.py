"""The MONAI evaluator that runs a batch of cases."""

import logging
import os
import platform
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from importlib import metadata
from pathlib import Path
from typing import Any

import torch
from ignite.engine import Engine, Events
from monai.engines import Evaluator

from monai_unc.batch.loop import Batch, Observer
from monai_unc.core.model import CaseRunner
from monai_unc.core.settings import choose_maps, choose_recipe, switch
from monai_unc.decision.policy import Policy
from monai_unc.errors import UncertaintyError
from monai_unc.flagging.apply import check_policy_fits
from monai_unc.models.segmenter import Segmenter
from monai_unc.runs.names import Case
from monai_unc.runs.records import Provenance
from monai_unc.sampling.sampler import check_recipe

_PACKAGES = ("monai-unc", "monai", "torch", "numpy", "scipy", "nibabel", "nnunetv2", "transformers")


class UncertaintyEvaluator(Evaluator):
    """Runs each case through a `Segmenter` as a `Batch`; the handlers write the files.

    A failed case does not stop the batch, but `run` raises `CasesFailed` at its end.

    Args:
        device: where the networks are.
        cases: from `find_cases`.
        recipe: recipe settings by name, and under ``recipe`` a file with more. None counts as not set.
        policy: a file from ``calibrate``. On resuming, it also flags the complete cases anew.
        maps: maps to write beside ``uncertainty`` and ``error_probability``.
        resume: keep the complete cases of an earlier run with the same model and recipe.
        overwrite: replace the results of an earlier run.
        retry: also try the cases again that have killed the process twice.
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
        retry: bool = False,
        val_handlers: Sequence[Any] = (),
    ) -> None:
        self.cases = cases
        self.segmenter = segmenter
        self.policy = None if policy is None else Policy.load(Path(policy))
        self.recipe = choose_recipe(recipe or {}, self.policy.recipe if self.policy else segmenter.recipe_defaults)
        self.maps = choose_maps(maps)
        flags = {"resume": resume, "overwrite": overwrite, "retry": retry}
        self._flags = {name: switch(name, value) for name, value in flags.items()}
        check_recipe(segmenter.predictor, self.recipe)
        self.output_dir = output_dir
        self.observers: list[Observer] = []
        super().__init__(device, list(cases), decollate=False)
        self.add_event_handler(Events.EXCEPTION_RAISED, _abort)
        self.logger = logging.getLogger(f"{__name__}.quiet")
        self.logger.disabled = True  # Ignite would log each refusal twice before it is printed
        # A bundle may load its weights in a handler at STARTED, which comes before this.
        self.add_event_handler(Events.EPOCH_STARTED, self._begin)
        for handler in val_handlers:
            handler.attach(self)

    def run(self, global_epoch: int = 1) -> None:  # type: ignore[override]
        # Checked here, so that MONAI can build and inspect a bundle that has not been given any data.
        if not self.cases or self.output_dir is None:
            missing = "output_dir" if self.cases else "dataset_dir"
            raise UncertaintyError(f"{missing} is not set; pass --{missing}.")
        with ExitStack() as self._held:
            super().run(global_epoch)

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
            check_policy_fits(self.policy, provenance)
        runner = CaseRunner(self.segmenter, self.recipe, self.maps, device, provenance, self.policy)
        self.batch = Batch(runner, self.cases, Path(self.output_dir or ""), self.observers, **self._flags)
        self._held.enter_context(self.batch.running())
        self._todo = iter(self.batch.todo)

    def _iteration(self, engine: Engine, _case: Case) -> list[dict[str, Any]]:  # type: ignore[override]
        """There is an iteration for every case of the batch, so that events fire on a rank that has none to do."""
        if case := next(self._todo, None):
            engine.state.batch = case  # type: ignore[assignment]
            self.batch.run_case(case)
        return [{}]  # what a bundle's own handlers expect: a decollated batch


def _abort(engine: Engine, error: BaseException) -> None:
    """Comes before a bundle's ``StatsHandler``, which would log a traceback."""
    raise error


def _versions() -> dict[str, str]:
    installed = {name: each.version for name in _PACKAGES for each in metadata.distributions(name=name)}
    return {"python": platform.python_version(), **installed}
