"""A `Batch` as a MONAI evaluator, for ``monai.bundle run`` and workflows of your own."""

import logging
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import numpy as np
import torch
from ignite.engine import Engine, Events
from monai.data import MetaTensor
from monai.engines import Evaluator
from monai.engines.utils import IterationEvents

from monai_unc.apps.batch.loop import Batch
from monai_unc.errors import UncertaintyError
from monai_unc.handlers.savers import CaseSaver, requested_outputs
from monai_unc.io.case import Case, read_case
from monai_unc.io.label_matching import LabelScheme
from monai_unc.io.labels import Labels
from monai_unc.io.read import read_image
from monai_unc.model import Model
from monai_unc.models.segmenter import Segmenter, as_bool
from monai_unc.records.results import CaseRecord
from monai_unc.runs.masks import models_mask
from monai_unc.runs.reference_labels import ReferenceLabels
from monai_unc.runs.resume import recipe_of_run
from monai_unc.runs.search import find_cases

#: The switches of `Batch`.
BATCH_FLAGS = ("resume", "overwrite", "retry")
#: The settings of `Batch` that hold names.
BATCH_LISTS = ("export", "columns")


class UncertaintyEvaluator(Evaluator):
    """A MONAI evaluator that runs a model of any family, with one iteration for each case that gets a mask.

    ``engine.state.output`` is a list of one dictionary. Its ``image``, ``pred``, ``label`` and each map are
    channel-first ``MetaTensor`` on the scan's grid, and ``case``, ``scores`` and ``review`` are as in the case's JSON.
    A failed case does not stop the batch, but `run` raises `CasesFailed` at its end.

    Args:
        device: where the networks are.
        cases: from `find_cases`, or a MONAI datalist, whose ``label`` files are read too.
        segmenter: the model, from a loader such as `load_nnunet`.
        output_dir: the run folder, unless the `CaseSaver` names it.
        recipe: recipe settings by name, and under ``recipe`` a file with more. None counts as not set.
        labels: a folder of label images that are named as their cases, for metrics.
        val_handlers: ours, which choose the files to write, and any of MONAI's.
        postprocessing, key_val_metric, additional_metrics: as for MONAI's ``Evaluator``. They change no file.
        settings: ``policy``, ``maps``, ``masks``, ``cpu_kernels`` and ``compile`` as for `load`; ``resume``,
            ``overwrite``, ``retry``, ``export`` and ``columns`` as for ``monai-unc run``.
    """

    def __init__(
        self,
        *,
        device: torch.device | str,
        cases: Sequence[Any],
        segmenter: Segmenter,
        output_dir: str | os.PathLike[str] | None = None,
        recipe: Mapping[str, Any] | None = None,
        labels: str | os.PathLike[str] | None = None,
        val_handlers: Sequence[Any] = (),
        postprocessing: Callable[..., Any] | None = None,
        key_val_metric: dict[str, Any] | None = None,
        additional_metrics: dict[str, Any] | None = None,
        **settings: Any,
    ) -> None:
        self.cases = cases if all(isinstance(case, Case) for case in cases) else find_cases(list(cases))
        self.segmenter, self.output_dir = segmenter, output_dir
        self._labels = None if labels is None else ReferenceLabels(labels)
        self._flags: dict[str, Any] = {name: as_bool(name, settings.pop(name, False)) for name in BATCH_FLAGS}
        self._flags |= {name: settings.pop(name, None) for name in BATCH_LISTS}
        self.settings = {name: value for name, value in {**(recipe or {}), **settings}.items() if value is not None}
        parts: dict[str, Any] = {"postprocessing": postprocessing, "key_val_metric": key_val_metric}
        super().__init__(device, iter(()), additional_metrics=additional_metrics, decollate=False, **parts)
        self.logger = logging.getLogger(__name__)
        self.logger.disabled = True  # Ignite would log each refusal twice before it is printed
        self.add_event_handler(Events.EXCEPTION_RAISED, _raise)
        for handler in val_handlers:
            handler.attach(self)

    @property
    def outputs(self) -> list[str] | None:
        """The outputs that our handlers ask for once the evaluator has started, or None if it has no such handler."""
        return list(requested_outputs(self)) or None

    def run(self, global_epoch: int = 1) -> None:  # type: ignore[override]
        with ExitStack() as stack:
            self.data_loader, self.state.epoch_length = self._batches(stack), None
            super().run(global_epoch)

    def load_weights(self) -> None:
        """Fire the event at which a bundle's handlers load the weights, to use the segmenter without `run`."""
        self.fire_event(Events.STARTED)

    def _batches(self, stack: ExitStack) -> Iterator[list[dict[str, Any]]]:
        """Run the cases, once the handlers have loaded the weights. The batch stays open as long as the ``stack``."""
        batch = self._new_batch()
        stack.enter_context(batch.running())
        if self._event_handlers[Events.ITERATION_COMPLETED]:  # a metric must cover the cases that are done already
            todo = {*batch.plan.todo, *batch.plan.crashed_once, *batch.plan.crashed_twice}
            for case in [case for case in batch.plan.cases if case not in todo][batch.ranks.rank :: batch.ranks.size]:
                record = CaseRecord.load(batch.folder.record_file(case.name))
                maps = {name: read_image(batch.folder.volume_file(case.name, name)).data for name in batch.model.maps}
                yield [self._as_output(case, record, maps | {"seg": models_mask(batch.folder, record)[0]})]
        results = stack.enter_context(closing(batch.run_todo()))
        for _ in batch.todo:
            self.state.output = result = None  # the next case needs the memory
            if result := next(results):
                yield [self._as_output(result.case, result.record, result.volumes)]

    def _new_batch(self) -> Batch:
        """The settings of a `CaseSaver` apply where the evaluator has none of its own."""
        saver = requested_outputs(self).get(CaseSaver.output)
        saver = saver if isinstance(saver, CaseSaver) else CaseSaver()
        output = self.output_dir or saver.output_dir
        # Checked only now, so that MONAI can build and inspect a bundle that has not been given any data.
        if not self.cases or output is None:
            missing = "output_dir" if self.cases else "dataset_dir"
            raise UncertaintyError(f"{missing} is not set; pass --{missing}.")
        flags = self._flags | {name: self._flags[name] or getattr(saver, name) for name in ("export", "overwrite")}
        resumed = recipe_of_run(Path(output)) if flags["resume"] else None
        settings: dict[str, Any] = {**saver.settings, "resumed_recipe": resumed}
        model = Model(self.segmenter, **settings | self.settings)
        return Batch(model, self.cases, Path(output), self.outputs or (), **flags)

    def _as_output(self, case: Case, record: CaseRecord, volumes: Mapping[str, np.ndarray]) -> dict[str, Any]:
        """Give a case as MONAI's handlers expect it. Its scan is read again, as the model keeps none."""
        scan = read_case(case, self.segmenter.needs)
        geometry, arrays = scan.geometry, {"image": scan.data, **volumes}
        arrays["pred"] = arrays.pop("seg")
        if (labels := Labels(case.label) if case.label else self._labels) and labels.find(case):
            scheme = LabelScheme(record.class_labels, self.segmenter.ignore_label, arrays["pred"].ndim == 4)
            arrays["label"] = labels.true_mask(case, geometry, scheme).voxels
        shape, meta = geometry.shape[: geometry.dims], {"filename_or_obj": record.source}
        output: dict[str, Any] = {}
        for name, values in arrays.items():
            tensor = torch.from_numpy(values.astype(np.int32) if values.dtype == np.uint16 else values)
            output[name] = MetaTensor(tensor.reshape(-1, *shape), affine=torch.tensor(geometry.affine), meta=dict(meta))
        facts = {"case": record.case, "scores": record.scores, "review": record.review}
        return output | facts | {"image_meta_dict": output["image"].meta}

    def _iteration(self, engine: Engine, batch: Any) -> list[dict[str, Any]]:  # type: ignore[override]
        engine.state.output = [dict(case) for case in batch]  # type: ignore[assignment]
        engine.fire_event(IterationEvents.MODEL_COMPLETED)
        return engine.state.output  # type: ignore[return-value]


def _raise(engine: Engine, error: BaseException) -> None:
    """Raise an error again before a bundle's ``StatsHandler`` sees it, which would log a traceback."""
    raise error
