"""The handlers that make a run folder of a MONAI evaluator's work.

All of them write through one `RunWriter`. Each states at Ignite's first event what it wants written, so their order in
the list of handlers does not matter.
"""

import os
from collections.abc import Mapping, Sequence, Sized
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, ClassVar

from ignite.engine import Engine, Events
from monai.data import decollate_batch
from monai.engines.utils import IterationEvents

from monai_unc.errors import UncertaintyError
from monai_unc.handlers.workflow import WorkflowModel
from monai_unc.inferers.inferer import InfererResult, SampledImage
from monai_unc.quality.policy import Policy
from monai_unc.result import Result
from monai_unc.review.export.cases import choose_exports
from monai_unc.review.migration import migrate_review
from monai_unc.review.terminal import Terminal
from monai_unc.review.writer import PATIENCE_SECONDS, RunWriter, run_of
from monai_unc.runs.concurrency import joined_ranks
from monai_unc.runs.resume import begin, earlier_run


def requested_outputs(engine: Engine) -> dict[str, "OutputHandler"]:
    """Return the engine's handlers of ours by the output that each asks for. It is complete once the engine started."""
    return vars(engine.state).setdefault("uncertainty_outputs", {})


class OutputHandler:
    """A handler that asks for one of a run's outputs."""

    output: ClassVar[str]

    def attach(self, engine: Engine) -> None:
        """Join an evaluator, as MONAI does for each of its ``val_handlers``."""
        engine.add_event_handler(Events.STARTED, self._request)
        engine.add_event_handler(Events.EPOCH_STARTED, self._begin)

    def _request(self, engine: Engine) -> None:
        requested_outputs(engine)[self.output] = self

    def _begin(self, engine: Engine) -> None:
        if hasattr(engine, "inferer") and CaseSaver.output not in requested_outputs(engine):
            raise UncertaintyError(f"{type(self).__name__} needs a CaseSaver(output_dir=...) among the handlers.")


class ScoreTableSaver(OutputHandler):
    """Adds ``scores.csv``, with a row for each case in the folder of the `CaseSaver`. It takes no arguments."""

    output = "table"


class ReportSaver(OutputHandler):
    """Adds each case's pictures and the review page, ``report.html``, to that folder. It takes no arguments."""

    output = "page"


class SamplingProgress(OutputHandler):
    """Prints each finished case's verdict, risk and FIU-OD on standard error. It takes no arguments."""

    output = "progress"


class CaseSaver(OutputHandler):
    """Writes each case's mask, its uncertainty maps on the scan's grid, and its JSON with FIU-OD and the risk.

    In a ``SupervisedEvaluator`` whose inferer is an `UncertaintyInferer`, the mask is the one that your postprocessing
    leaves, with or without ``Invertd``. The scans must come from ``LoadImaged``. The folder is that of an ordinary run,
    and may already hold other cases of the same network and recipe. In an `UncertaintyEvaluator` it needs no arguments.

    Args:
        output_dir: the run folder. All ranks of ``torchrun`` may share it.
        key: of the postprocessed mask in ``engine.state.output``.
        classes: for each output channel in order, its name and its label or labels in the mask.
        metadata: a bundle's ``metadata.json``, which names the classes if ``classes`` does not.
        policy: a file from ``monai-unc calibrate``, made from a folder that this workflow wrote.
        structures: the classes that alone are judged, as ``--structures``.
        maps: more maps than ``uncertainty`` and ``error_probability``.
        export: ``dicom``, ``slicer`` or both, as ``--export``.
        overwrite: first remove the folder's earlier results, even those of other weights.
    """

    output = "cases"

    def __init__(
        self,
        output_dir: str | os.PathLike[str] | None = None,
        *,
        key: str = "pred",
        classes: Mapping[str, int | Sequence[int]] | None = None,
        metadata: Mapping[str, Any] | None = None,
        policy: str | Path | Policy | None = None,
        structures: str | Sequence[str] | None = None,
        maps: str | Sequence[str] | None = None,
        export: str | Sequence[str] | None = None,
        overwrite: bool = False,
    ) -> None:
        self.output_dir, self.key, self.classes, self.metadata = output_dir, key, classes, metadata
        self.settings: dict[str, Any] = {"policy": policy, "structures": structures, "maps": maps}
        self.export, self.overwrite = choose_exports(export), overwrite
        self._epoch: _Epoch | None = None

    def attach(self, engine: Engine) -> None:
        super().attach(engine)
        for event, step in (
            (IterationEvents.FORWARD_COMPLETED, _Epoch.take_samples),
            (Events.ITERATION_COMPLETED, _Epoch.save),
            (Events.EPOCH_COMPLETED, _Epoch.summarise),
        ):
            engine.add_event_handler(event, lambda engine, step: self._epoch and step(self._epoch, engine), step)

    def _begin(self, engine: Engine) -> None:
        """Follow an evaluator that has an inferer. An `UncertaintyEvaluator` has none, and does the writing itself."""
        if hasattr(engine, "inferer"):
            if self.output_dir is None:
                raise UncertaintyError("CaseSaver does not know where to write; give it an output_dir.")
            self._epoch = _Epoch(self, Path(self.output_dir), engine)


class _Epoch:
    """One pass of an evaluator over its data, whose cases are saved. Each has the network's weights of its own time."""

    def __init__(self, saver: CaseSaver, output: Path, engine: Any) -> None:
        self._saver, outputs = saver, requested_outputs(engine)
        self._terminal = Terminal(quiet=SamplingProgress.output not in outputs)
        self._writer = RunWriter(output, outputs, self._terminal.say)
        self._dataset = getattr(engine.data_loader, "dataset", None)
        self._writer.page_size = len(self._dataset) if isinstance(self._dataset, Sized) else 1
        self._model: WorkflowModel | None = None
        self._sampled: list[SampledImage] = []
        self._done = 0
        #: Under ``overwrite``, a run that began before this time is replaced. The ranks agree on it.
        self._start: datetime | None = None
        if saver.overwrite:
            with joined_ranks() as ranks:
                self._start = ranks.once(lambda: datetime.now(UTC))

    def take_samples(self, engine: Any) -> None:
        """Take the samples' statistics from the inferer's result, since the postprocessing drops them."""
        prediction = engine.state.output.get("pred")
        if not isinstance(prediction, InfererResult):
            raise UncertaintyError("CaseSaver has no samples to save; give the evaluator an UncertaintyInferer.")
        self._sampled = prediction.cases

    def save(self, engine: Any) -> None:
        saver, output = self._saver, engine.state.output
        if not isinstance(output, list):  # the evaluator does not decollate
            output = decollate_batch({saver.key: output[saver.key]}) if saver.key in output else [{}]
        if not all(saver.key in case for case in output):
            raise UncertaintyError(f"The evaluator's output has no `{saver.key}`; give CaseSaver the mask's `key`.")
        for case in output:
            sampled = self._sampled.pop(0)
            self._model = self._model or WorkflowModel(
                sampled, self._dataset, saver.classes, saver.metadata, **saver.settings
            )
            result = self._model.result_of(sampled, case[saver.key])
            if self._start and not self._done:
                self._remove_earlier_run(result, self._start)
            self._done += 1
            self._terminal.tell_case(str(self._done), self._writer.add_by_itself(result, saver.export, may_rename=True))

    def _remove_earlier_run(self, result: Result, start: datetime) -> None:
        """Begin the folder anew, unless another rank has just done so."""
        folder = self._writer.folder
        with folder.locked(PATIENCE_SECONDS):
            earlier = earlier_run(folder)
            if not (earlier and earlier.time and earlier.time >= start):
                migrate_review(folder)
                begin(folder, run_of(result, self._saver.export), [], lambda _: None, overwrite=True)

    def summarise(self, _engine: Any) -> None:
        """Write the table and the page. Every rank does, so the last covers all cases and none has to wait."""
        if self._done:
            with self._writer.folder.locked(PATIENCE_SECONDS):
                self._writer.run = self._writer.folder.run_record()
                self._writer.summarise()
