"""The Monte-Carlo loop. A sample is one view, one dropout draw and one fold, blended over all windows."""

import itertools
import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
from torch import Tensor, nn

from monai_unc.inferers.baseline import Baseline, Deliver, EarlySamples, predict
from monai_unc.inferers.prediction import Prediction
from monai_unc.inferers.predictor import Member, Predictor, logits_of
from monai_unc.inferers.rate import suitable_rate
from monai_unc.inferers.recipe import Draw, Recipe, check_recipe, dropout_wrapper, fft_axes, sample_count, schedule
from monai_unc.inferers.settings import MAX_SAMPLES
from monai_unc.inferers.statistics import Probabilities, Statistics
from monai_unc.inferers.window_runner import NetworkPass, WindowRunner, join_slabs, plain_pass, without_gradients
from monai_unc.machine import release_freed_memory
from monai_unc.metrics.statistics import ClassStatistics
from monai_unc.networks.discovery import BlockFinder
from monai_unc.networks.fast.replay import ReplayBudget, ReplayProof, Replays
from monai_unc.networks.sites import Site, known_blocks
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
        seconds: spent in the samples' passes so far.
        early: the samples that were drawn beside the baseline, until `run` hands them out.
    """

    def __init__(
        self, runner: WindowRunner, image: Tensor, grid: Grid, recipe: Recipe, upright: _UprightReplays
    ) -> None:
        self._runner, self._image, self._grid, self._recipe, self._upright = runner, image, grid, recipe, upright
        predictor = runner.predictor
        axes = predictor.window_axes(fft_axes(predictor, recipe, grid))
        self._wrappers = [dropout_wrapper(network, recipe, axes) for network in predictor.networks]
        self._proofs: dict[tuple[type, ...], ReplayProof] = {}
        self.first = self._wrappers[0]
        self.seconds = 0.0
        self.early: dict[Draw, Probabilities] = {}

    @property
    def can_replay(self) -> bool:
        return not (self._recipe.reuses_members or self.first.needs_watching)

    def plan_early(self, upright: Sequence[Draw]) -> Iterator[tuple[Member, list[Draw], EarlySamples]]:
        """Choose for each member the ``upright`` samples that can reuse its unperturbed pass and fit into memory."""
        predictor, recipe = self._runner.predictor, self._recipe
        for member in () if self._runner.is_large(self._image) else predictor.members():
            if not (planned := [draw for draw in upright if draw.member == member]):
                continue
            chosen = planned if recipe.reuses_members else []
            if predictor.channels and self.can_replay and not recipe.adapt_rate:
                most = max(self._at_once(predictor.channels) // len(predictor.members()), 1)
                chosen = [draw for draw in planned if not 0 < recipe.probe <= draw.number][:most]
            replays = self._upright_replays(member, again=len(chosen) < len(planned))
            yield member, chosen, EarlySamples(None if recipe.reuses_members else self._passes(chosen), replays)

    def settle_dropout(self, watcher: BlockFinder, baseline: Probabilities) -> None:
        """Choose the sites and the rate for a network whose architecture is not known."""
        if self.first.needs_watching:
            blocks = watcher.blocks()
            for wrapper in self._wrappers:
                wrapper.use(blocks)
        if self._recipe.adapt_rate and self._recipe.dropout in ("frequency", "signal"):
            self._use_rate(suitable_rate(self._recipe.rate, partial(self._trial, baseline)))

    def _use_rate(self, rate: float) -> None:
        for wrapper in self._wrappers:
            wrapper.rate = rate

    def _trial(self, baseline: Probabilities, rate: float) -> list[ClassStatistics]:
        """Return the foreground classes' statistics of one draw at this rate, without TTA."""
        self._use_rate(rate)
        statistics = Statistics(baseline, self._grid.spacing)
        (sample,) = self._sweep(self._image, [_TRIAL], probing=baseline.is_sparse)
        statistics.update(sample, View(np.eye(self._image.ndim - 1)))
        return [channel for channel in statistics.classes() if not channel.rest]

    def run(
        self, view: "View | Chain", planned: Sequence[Draw], statistics: Statistics
    ) -> Iterator[tuple[Probabilities, View | Trace]]:
        """Yield the samples that share one view, as it shows them, each with its way back to the image.

        Args:
            statistics: those of the earlier samples, which tell a recipe that probes where to look.
        """
        shown, way_back = view.show(self._image, self._grid)
        probe, remaining = self._recipe.probe, [draw for draw in planned if draw not in self.early]
        yield from ((self.early.pop(draw), way_back) for draw in planned if draw in self.early)
        batches = list(_batches(remaining, probe, self._at_once(statistics.channels)))
        replays: dict[Member, Replays | None] = {}
        budget = ReplayBudget()
        for index, batch in enumerate(batches):
            member = batch[0].member
            again = any(later[0].member == member for later in batches[index + 1 :])
            if view.is_identity:
                replays[member] = self._upright_replays(member, again=again)
            elif member not in replays and (again or len(batch) > 1):
                replays[member] = self._new_replays(member, budget if again else None)
            probed = 0 < probe <= statistics.count
            needed = way_back.needed_for(statistics.in_doubt(), self._grid.spacing) if probed else None
            samples = self._sweep(shown, batch, replays.get(member), needed, probing=probe > 0)
            while samples:
                yield samples.pop(0), way_back

    def _at_once(self, channels: int) -> int:
        """Return how many samples with so many channels fit into one sweep; at least 1."""
        return max(DRAW_BUDGET // (4 * channels * math.prod(self._image.shape[1:])), 1)

    def _sweep(
        self,
        image: Tensor,
        batch: Sequence[Draw],
        replays: Replays | None = None,
        needed: Tensor | None = None,
        *,
        probing: bool,
    ) -> list[Probabilities]:
        """Draw samples of one member in one sweep over the windows, or over those that hold a ``needed`` voxel."""
        passes = self._runner.passes(batch[0].member, self._passes(batch), replays)
        if self._runner.is_large(image):
            passes = self._runner.halved(passes)
        samples = [
            Probabilities(self._runner.predictor, image.shape[1:], probing=probing, within=needed) for _ in batch
        ]
        for slab in self._runner.slabs(image, passes, len(batch), needed):
            for sample, output in zip(samples, slab, strict=True):
                sample.append(output)
        return samples

    def _passes(self, draws: Sequence[Draw]) -> list[NetworkPass]:
        """Return the network pass of each draw."""
        return [plain_pass if self._recipe.reuses_members else partial(self._pass, draw) for draw in draws]

    def _pass(self, draw: Draw, number: int, network: nn.Module, window: Tensor) -> Tensor:
        """Return a window's logits under one draw. The window is copied, because a network may change its input."""
        start = time.perf_counter()
        wrapper = self._wrappers[draw.member.fold]
        with self._runner.in_bfloat16() if self._recipe.precision == "bfloat16" else nullcontext():
            output = wrapper.draw(network, (draw.number, number), partial(network, window.clone()))
        self.seconds += time.perf_counter() - start
        return logits_of(output)

    def _upright_replays(self, member: Member, *, again: bool) -> Replays | None:
        """Return a member's replays for the untransformed image.

        Args:
            again: more of its samples will follow. Beside TTA's whole passes, keeping recordings would save too little.
        """
        if not self.can_replay:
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
        self._watcher = BlockFinder(self._predictor.networks[0])
        self._upright = _UprightReplays(lasting=many_recipes)
        #: The baselines that are kept, by whether the recipe probes, which decides the form of the probabilities.
        self._baselines: dict[bool, Baseline] = {}

    @without_gradients()
    def sample(self, recipe: Recipe, progress: Progress | None = None) -> Prediction:
        """Return the model's own output together with the statistics of this recipe's samples."""
        check_recipe(self._predictor, recipe)
        views = list(schedule(self._predictor, recipe, self._grid))
        draws = Draws(self._runner, self._image, self._grid, recipe, self._upright)
        first_view, first_draws = views[0]
        baseline = self._baseline(recipe, draws, first_draws if first_view.is_identity else [])
        draws.settle_dropout(self._watcher, baseline.probabilities)
        start = time.perf_counter() - draws.seconds  # the samples drawn so far count too
        statistics = Statistics(baseline.probabilities, self._grid.spacing)
        for view, planned in views:
            for sample, way_back in draws.run(view, planned, statistics):
                statistics.update(sample, way_back)
                del sample, way_back  # before the next is drawn
                if baseline.probabilities.is_sparse:
                    release_freed_memory()  # growing statistics leave gaps in the heap
                if progress:
                    progress(statistics.count, sample_count(self._predictor, recipe))
        skipped = 1 - float(statistics.in_doubt().float().mean()) if 0 < recipe.probe < statistics.count else 0.0
        return self._prediction(
            baseline,
            statistics,
            probed_only=skipped,
            sites=draws.first.fired,
            rate=draws.first.rate,
            seconds_per_sample=(time.perf_counter() - start) / statistics.count,
        )

    @without_gradients()
    def unperturbed(self) -> Prediction:
        """Return the model's own output, which also stands as its only sample."""
        baseline = predict(self._runner, self._image, self._deliver)
        statistics = Statistics(baseline.probabilities, self._grid.spacing)
        statistics.update(baseline.probabilities, View(np.eye(self._image.ndim - 1)))
        return self._prediction(baseline, statistics)

    def _prediction(self, baseline: Baseline, statistics: Statistics, **of_the_samples: Any) -> Prediction:
        return Prediction(
            output=baseline.output,
            classes=statistics.classes(),
            activation=self._predictor.activation,
            spacing=self._grid.spacing,
            is_sparse=baseline.probabilities.is_sparse,
            features=baseline.features,
            **of_the_samples,
        )

    def _baseline(self, recipe: Recipe, draws: Draws, upright: Sequence[Draw]) -> Baseline:
        """Predict the image if that has not been done. Some ``upright`` samples are drawn beside it."""
        probing = recipe.probe > 0
        if probing in self._baselines:
            return self._baselines[probing]
        self._upright.by_member = {}  # the mask takes nothing from a sample's pass
        plan = list(draws.plan_early(upright))
        early = {member: samples for member, _, samples in plan}
        unknown = self._upright.lasting and not known_blocks(self._runner.originals[0])
        watcher = self._watcher if draws.first.needs_watching or unknown else None
        baseline = predict(self._runner, self._image, self._deliver, early=early, watcher=watcher, probing=probing)
        for member, chosen, _ in plan:
            draws.early.update(zip(chosen, baseline.early_samples.pop(member), strict=True))
        if self._upright.lasting:
            self._baselines[probing] = baseline
        return baseline


def _batches(planned: Sequence[Draw], probe: int, size: int) -> Iterator[list[Draw]]:
    """Split samples into batches of one member each. The first ``probe`` samples come first."""
    members = sorted({draw.member for draw in planned})
    for probing, member in itertools.product((True, False), members):
        batch = [draw for draw in planned if draw.member == member and (draw.number < probe) == probing]
        yield from (batch[start : start + size] for start in range(0, len(batch), size))
