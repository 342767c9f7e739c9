"""The Monte-Carlo loop. A sample is one view, one dropout draw and one fold, blended over all windows."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np
from torch import Tensor

from monai_unc.inferers.baseline import Baseline, Deliver, EarlySamples, pooled_stages, predict
from monai_unc.inferers.conversion import convert
from monai_unc.inferers.prediction import Prediction
from monai_unc.inferers.predictor import Member, Predictor
from monai_unc.inferers.rate import suitable_rate
from monai_unc.inferers.recipe import Draw, Recipe, check_recipe, dropout_wrapper, fft_axes, sample_count, schedule
from monai_unc.inferers.settings import MAX_SAMPLES
from monai_unc.inferers.statistics import Probabilities, Statistics
from monai_unc.inferers.trials import Trials
from monai_unc.inferers.window_runner import PLAIN, Pass, WindowRunner, join_slabs, without_gradients
from monai_unc.machine import release_freed_memory
from monai_unc.networks.dropout import DropoutWrapper
from monai_unc.networks.fast.replay import ReplayBudget, ReplayProof, Replays
from monai_unc.networks.sites import Site
from monai_unc.transforms.traces import Trace
from monai_unc.transforms.views import Grid, View

if TYPE_CHECKING:
    from monai_unc.transforms.foreign import Chain

#: Bytes of output that the samples of one sweep may hold at once.
DRAW_BUDGET = 2**28
#: The draw that tries out a rate. No real sample has its number.
_TRIAL = Draw(MAX_SAMPLES, Member(0))

#: Is called after each sample with the number done and the number in all.
Progress = Callable[[int, int], None]


@dataclass
class _UprightReplays:
    """Recorded layer outputs of the untransformed image, up to the first of ``sites``, such as SAM's embedding.

    Attributes:
        lasting: keep them for later recipes on the same image, as ``tune`` needs.
    """

    lasting: bool
    sites: tuple[Site, ...] = ()
    by_member: dict[Member, Replays] = field(default_factory=dict)
    budget: ReplayBudget = field(default_factory=ReplayBudget)


class Draws:
    """Draws the samples of one recipe on one image, and reuses what their passes have in common.

    Attributes:
        first: the first fold's dropout wrapper. All folds have the same sites and rate.
        early: the samples that were drawn beside the baseline, until `run` hands them out.
    """

    def __init__(self, trials: Trials, grid: Grid, recipe: Recipe, upright: _UprightReplays) -> None:
        self._runner, self._image = trials.runner, trials.image
        self._grid, self._recipe, self._upright = grid, recipe, upright
        predictor = self._runner.predictor
        axes = predictor.window_axes(fft_axes(predictor, recipe, grid))
        self._wrappers = [dropout_wrapper(network, recipe, axes) for network in predictor.networks]
        for wrapper in self._wrappers:
            if wrapper.needs_watching:
                wrapper.use(trials.blocks())
        self._proofs: dict[tuple[type, ...], ReplayProof] = {}
        self.first = self._wrappers[0]
        self.early: dict[Draw, Probabilities] = {}

    def plan_early(self, upright: Sequence[Draw]) -> Iterator[tuple[Member, list[Draw], EarlySamples]]:
        """Choose for each member the ``upright`` samples that can reuse its unperturbed pass and fit into memory."""
        predictor, recipe = self._runner.predictor, self._recipe
        for member in () if self._runner.is_large(self._image) else predictor.members():
            if not (planned := [draw for draw in upright if draw.member == member]):
                continue
            chosen = planned if recipe.reuses_members else []
            if predictor.channels and not (recipe.reuses_members or recipe.adapt_rate):
                most = max(self._at_once(predictor.channels) // len(predictor.members()), 1)
                chosen = planned[:most]
            replays = self._upright_replays(member, again=len(chosen) < len(planned))
            yield member, chosen, EarlySamples(None if recipe.reuses_members else self._passes(chosen), replays)

    def adapt_rate(self, baseline: Probabilities) -> None:
        """Choose the rate for a network whose architecture is not known."""
        if self._recipe.adapt_rate and self._recipe.dropout in ("frequency", "signal"):
            self._use_rate(suitable_rate(self._recipe.rate, baseline, self._trial))

    def _use_rate(self, rate: float) -> None:
        for wrapper in self._wrappers:
            wrapper.rate = rate

    def _trial(self, rate: float) -> Probabilities:
        """Draw one sample at this rate, without TTA."""
        self._use_rate(rate)
        return self._sweep(self._image, [_TRIAL])[0]

    def run(
        self, view: "View | Chain", planned: Sequence[Draw], channels: int
    ) -> Iterator[tuple[Probabilities, View | Trace]]:
        """Yield the samples that share one view, as it shows them, each with its way back to the image."""
        shown, way_back = view.show(self._image, self._grid)
        remaining, size = [draw for draw in planned if draw not in self.early], self._at_once(channels)
        yield from ((self.early.pop(draw), way_back) for draw in planned if draw in self.early)
        budget = ReplayBudget()
        for member in sorted({draw.member for draw in remaining}):
            draws = [draw for draw in remaining if draw.member == member]
            if view.is_identity:
                replays = self._upright_replays(member, again=len(draws) > size)
            else:
                replays = self._new_replays(member, budget if len(draws) > size else None) if draws[1:] else None
            for start in range(0, len(draws), size):
                samples = self._sweep(shown, draws[start : start + size], replays)
                while samples:
                    yield samples.pop(0), way_back

    def _at_once(self, channels: int) -> int:
        """Return how many samples with so many channels fit into one sweep; at least 1."""
        return max(DRAW_BUDGET // (4 * channels * math.prod(self._image.shape[1:])), 1)

    def _sweep(self, image: Tensor, batch: Sequence[Draw], replays: Replays | None = None) -> list[Probabilities]:
        """Draw samples of one member in one sweep over the windows."""
        passes = self._runner.passes(batch[0].member, self._passes(batch), replays)
        if self._runner.is_large(image):
            passes = self._runner.halved(passes)
        samples = [Probabilities(self._runner.predictor, image.shape[1:]) for _ in batch]
        for slab in self._runner.slabs(image, passes, len(batch)):
            for sample, output in zip(samples, slab, strict=True):
                sample.append(output)
        return samples

    def _passes(self, draws: Sequence[Draw]) -> list[Pass]:
        """Return the network pass of each draw."""
        return [
            PLAIN if self._recipe.reuses_members else Pass(self._wrappers[draw.member.fold], draw.number)
            for draw in draws
        ]

    def _upright_replays(self, member: Member, *, again: bool) -> Replays | None:
        """Return a member's replays for the untransformed image.

        Args:
            again: more of its samples will follow. Beside TTA's whole passes, keeping recordings would save too little.
        """
        if self._recipe.reuses_members or self._runner.converted:
            return None
        upright = self._upright
        if upright.sites != self.first.sites:
            upright.sites = self.first.sites
            upright.by_member = {}
            upright.budget = ReplayBudget()
        if member not in upright.by_member:
            keeps = upright.lasting or (again and not self._recipe.transforms())
            upright.by_member[member] = self._new_replays(member, upright.budget if keeps else None)
        return upright.by_member[member]

    def _new_replays(self, member: Member, budget: ReplayBudget | None) -> Replays:
        """Create a member's replays for one view. Folds of one architecture share a proof."""
        network, original = self._runner.predictor.networks[member.fold], self._runner.originals[member.fold]
        sites = [site.module for site in self._wrappers[member.fold].sites]
        architecture = tuple(map(type, original.modules()))
        if architecture not in self._proofs:
            self._proofs[architecture] = ReplayProof(original, sites)
        return Replays(network, sites, self._proofs[architecture].for_copy_of(original), budget)


class Sampler:
    """Predicts and samples one ``(C, *spatial)`` image. It serves one thread.

    Windows go to the network's device, and everything else happens on the image's.

    Args:
        affine: gives the image's spacing in mm, which is otherwise 1.
        deliver: makes each prediction's ``output``. By default that is the unperturbed output itself.
        many_recipes: keep the baseline, and whatever else a later recipe can reuse.
    """

    def __init__(
        self,
        image: Tensor,
        predictor: Predictor,
        affine: np.ndarray | None = None,
        *,
        deliver: Deliver | None = None,
        many_recipes: bool = False,
    ) -> None:
        self._image = image.float()
        self._grid = predictor.grid(image, affine)
        self._runner = WindowRunner(predictor)
        self._predictor = self._runner.predictor
        self._deliver = deliver or (lambda slabs: join_slabs(slabs, image.shape[1]).clone())
        self._trials = Trials(self._runner, self._image)
        self._upright = _UprightReplays(lasting=many_recipes)
        self._kept: Baseline | None = None

    @without_gradients()
    def sample(self, recipe: Recipe, progress: Progress | None = None) -> Prediction:
        """Return the model's own output together with the statistics of this recipe's samples."""
        check_recipe(self._predictor, recipe)
        views, count = list(schedule(self._predictor, recipe, self._grid)), sample_count(self._predictor, recipe)
        draws = Draws(self._trials, self._grid, recipe, self._upright)
        with self._fast_passes(count, draws.first) as notes:
            first_view, first_draws = views[0]
            self._runner.sample_seconds = 0.0
            baseline = self._kept or self._baseline(draws, first_draws if first_view.is_identity else [])
            draws.adapt_rate(baseline.probabilities)
            start = time.perf_counter() - self._runner.sample_seconds  # the samples drawn so far count too
            statistics = Statistics(baseline.probabilities, self._grid.spacing)
            for view, planned in views:
                for sample, way_back in draws.run(view, planned, statistics.channels):
                    statistics.update(sample, way_back)
                    del sample, way_back  # before the next is drawn
                    if baseline.probabilities.is_sparse:
                        release_freed_memory()  # growing statistics leave gaps in the heap
                    if progress:
                        progress(statistics.count, count)
        seconds = (time.perf_counter() - start) / count
        return self._prediction(
            baseline, statistics, notes, sites=draws.first.fired, rate=draws.first.rate, seconds_per_sample=seconds
        )

    @without_gradients()
    def baseline(self) -> Baseline:
        """Predict the image without any sample."""
        with self._fast_passes(0, None):
            return predict(self._runner, self._image, self._deliver)

    def unperturbed(self) -> Prediction:
        """Return the model's own output, which also stands as its only sample."""
        baseline = self.baseline()
        statistics = Statistics(baseline.probabilities, self._grid.spacing)
        statistics.update(baseline.probabilities, View(np.eye(self._image.ndim - 1)))
        return self._prediction(baseline, statistics, [])

    @contextmanager
    def _fast_passes(self, samples: int, wrapper: DropoutWrapper | None) -> Iterator[list[str]]:
        """Let the passes in this context run in OpenVINO where that pays, and give any note on why they cannot."""
        passes = len(self._predictor.members()) + samples
        note = convert(self._trials, passes, wrapper, pooled_stages(self._predictor.networks[0]))
        try:
            yield [note] if note else []
        finally:
            self._runner.rest()

    def _prediction(
        self, baseline: Baseline, statistics: Statistics, notes: list[str], **of_the_samples: Any
    ) -> Prediction:
        return Prediction(
            output=baseline.output,
            classes=statistics.classes(),
            activation=self._predictor.activation,
            spacing=self._grid.spacing,
            is_sparse=baseline.probabilities.is_sparse,
            features=baseline.features,
            is_converted=bool(self._runner.converted),
            notes=notes,
            **of_the_samples,
        )

    def _baseline(self, draws: Draws, upright: Sequence[Draw]) -> Baseline:
        """Predict the image, and draw some ``upright`` samples beside it."""
        self._upright.by_member = {}  # the mask takes nothing from a sample's pass
        plan = list(draws.plan_early(upright))
        baseline = predict(self._runner, self._image, self._deliver, {member: samples for member, _, samples in plan})
        for member, chosen, _ in plan:
            draws.early.update(zip(chosen, baseline.early_samples.pop(member), strict=True))
        self._kept = baseline if self._upright.lasting else None
        return baseline
