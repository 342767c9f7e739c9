"""A `Batch` as a MONAI evaluator, for ``monai.bundle run`` and workflows of your own."""

import logging
import os
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import torch
from ignite.engine import Engine, Events
from monai.engines import Evaluator

from monai_unc.apps.batch.loop import Batch
from monai_unc.errors import UncertaintyError
from monai_unc.handlers.writer import Observer
from monai_unc.io.case import Case
from monai_unc.model import Model
from monai_unc.models.segmenter import Segmenter, as_bool
from monai_unc.runs.resume import recipe_of_run

#: The switches of `Batch`.
BATCH_FLAGS = ("resume", "overwrite", "retry")
#: The settings of `Batch` that hold names.
BATCH_LISTS = ("export", "columns")


class UncertaintyEvaluator(Evaluator):
    """A MONAI evaluator that runs a batch, with one iteration for each case.

    Our handlers write the files, and any others get Ignite's usual events. A failed case does not stop the batch, but
    `run` raises `CasesFailed` at its end.

    Args:
        device: where the networks are.
        cases: from `find_cases`.
        recipe: recipe settings by name, and under ``recipe`` a file with more. None counts as not set.
        settings: ``policy``, ``maps``, ``masks``, ``cpu_kernels`` and ``compile`` as for `load`; ``resume``,
            ``overwrite``, ``retry``, ``export`` and ``columns`` as for ``monai-unc run``.
    """

    def __init__(
        self,
        *,
        device: torch.device | str,
        cases: Sequence[Case],
        segmenter: Segmenter,
        output_dir: str | os.PathLike[str] | None,
        recipe: Mapping[str, Any] | None = None,
        val_handlers: Sequence[Any] = (),
        **settings: Any,
    ) -> None:
        self.cases, self.segmenter, self.output_dir = cases, segmenter, output_dir
        self._flags: dict[str, Any] = {name: as_bool(name, settings.pop(name, False)) for name in BATCH_FLAGS}
        self._flags |= {name: settings.pop(name, None) for name in BATCH_LISTS}
        self.settings = {name: value for name, value in {**(recipe or {}), **settings}.items() if value is not None}
        self.observers: list[Observer] = []
        super().__init__(device, list(cases), decollate=False)
        self.logger = logging.getLogger(__name__)
        self.logger.disabled = True  # Ignite would log each refusal twice before it is printed
        self.add_event_handler(Events.EXCEPTION_RAISED, _raise)
        # A bundle may load its weights in a handler at STARTED, which comes before this.
        self.add_event_handler(Events.EPOCH_STARTED, self._begin)
        for handler in val_handlers:
            handler.attach(self)

    def run(self, global_epoch: int = 1) -> None:  # type: ignore[override]
        # Checked here, so that MONAI can build and inspect a bundle that has not been given any data.
        if not self.cases or self.output_dir is None:
            missing = "output_dir" if self.cases else "dataset_dir"
            raise UncertaintyError(f"{missing} is not set; pass --{missing}.")
        self._output = Path(self.output_dir)
        with ExitStack() as self._exit_stack:
            super().run(global_epoch)

    def load_weights(self) -> None:
        """Fire the event at which a bundle's handlers load the weights, to use the segmenter without `run`."""
        self.fire_event(Events.STARTED)

    def _begin(self) -> None:
        """Build the model and start the batch, which stays open until `run` ends."""
        model = Model(
            self.segmenter,
            resumed_recipe=recipe_of_run(self._output) if self._flags["resume"] else None,
            **self.settings,
        )
        self._batch = Batch(model, self.cases, self._output, self.observers, **self._flags)
        self._exit_stack.enter_context(self._batch.running())
        self._todo = self._exit_stack.enter_context(closing(self._batch.run_todo()))

    def _iteration(self, engine: Engine, _case: Case) -> list[dict[str, Any]]:  # type: ignore[override]
        """Run the next case that is left to do, if any.

        There is an iteration for every case of the batch, so that events fire on a rank that has none to do.
        """
        if case := next(self._todo, None):
            engine.state.batch = case  # type: ignore[assignment]
        return [{}]  # what a bundle's own handlers expect: a decollated batch


def _raise(engine: Engine, error: BaseException) -> None:
    """Raise an error again before a bundle's ``StatsHandler`` sees it, which would log a traceback."""
    raise error
