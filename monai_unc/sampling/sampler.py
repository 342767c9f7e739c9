"""The Monte-Carlo loop. A sample is one view, one dropout draw and one fold, blended over all windows."""

import itertools
import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
from monai.data import MetaTensor
from torch import Tensor, nn

from monai_unc.measures.statistics import ClassStatistics
from monai_unc.sampling import sweep
from monai_unc.sampling.accumulator import Accumulator, Reading, accumulator_for
from monai_unc.sampling.allocator import keeping_the_peak_low
from monai_unc.sampling.blocks import known_blocks
from monai_unc.sampling.discovery import Watcher
from monai_unc.sampling.pooling import EncoderPool
from monai_unc.sampling.prediction import Prediction
from monai_unc.sampling.predictor import Member, Predictor, logits_of
from monai_unc.sampling.recipe import Recipe
from monai_unc.sampling.replay import Replays, Room
from monai_unc.sampling.replay_proof import ReplayProof
from monai_unc.sampling.schedule import Draw, check_recipe, dropout_wrapper, fft_axes, sample_count, schedule
from monai_unc.sampling.settings import MAX_SAMPLES
from monai_unc.sampling.sites import Site
from monai_unc.sampling.strength import suitable_rate
from monai_unc.sampling.sweep import Listener, NetworkPass, Sweeper, finite, plain_pass, predicting, whole
from monai_unc.sampling.view import View

#: Bytes of output that the draws of one sweep may hold at once.
DRAW_BUDGET = 2**28
_TRIAL = Draw(MAX_SAMPLES, Member(0))

#: Makes something of the unperturbed output, which it gets as slabs ``(C, rows, *rest)``. It may change them.
Deliver = Callable[[Iterator[Tensor]], Any]


@dataclass(frozen=True)
class _Unperturbed:
    output: Any
    channels: int
    probabilities: Reading
    features: dict[str, np.ndarray]
    watcher: Watcher


@dataclass
class ImageCache:
    """What several calls of `sample` on one image and model need only once. It serves one thread.

    Attributes:
        sweeper: has the private copy that made the rest.
        unperturbed: by whether the recipe probes, which decides the form of the probabilities.
        replays: of the untransformed image up to the first of ``sites``, such as SAM's embedding.
    """

    sweeper: Sweeper | None = None
    unperturbed: dict[bool, _Unperturbed] = field(default_factory=dict)
    sites: tuple[Site, ...] = ()
    replays: dict[Member, Replays] = field(default_factory=dict)
    room: Room = field(default_factory=Room)


@keeping_the_peak_low()
def sample(
    image: Tensor,
    predictor: Predictor,
    recipe: Recipe,
    progress: Callable[[int, int], None] | None = None,
    *,
    shared: ImageCache | None = None,
    deliver: Deliver | None = None,
) -> Prediction:
    """Predict and sample one ``(C, *spatial)`` image.

    Outputs are blended on the image's device, and windows go to the network's.

    Args:
        progress: called after each sample with the number done and the number in all.
        shared: pass the same one to each call on this image.
        deliver: gives the result's ``output``.
    """
    check_recipe(predictor, recipe)
    with predicting(predictor) as own:
        cache = shared or ImageCache()
        cache.sweeper = cache.sweeper or Sweeper(own)
        sampling = _Sampling(image, predictor.networks, cache, recipe, progress, comes_back=shared is not None)
        return sampling.run(deliver or (lambda slabs: whole(slabs, image.shape[1]).clone()))


class _Sampling:
    """One call of `sample`. ``originals`` are the user's networks, of which the cache's sweeper has copies."""

    def __init__(
        self,
        image: Tensor,
        originals: Sequence[nn.Module],
        cache: ImageCache,
        recipe: Recipe,
        progress: Callable[[int, int], None] | None,
        *,
        comes_back: bool,
    ) -> None:
        assert cache.sweeper is not None
        self._sweeper, self._predictor = cache.sweeper, cache.sweeper.predictor
        self._originals, self._cache, self._comes_back = originals, cache, comes_back
        self._recipe, self._progress = recipe, progress
        self._grid = self._predictor.grid(image)
        self._image = (image.as_tensor() if isinstance(image, MetaTensor) else image).float()
        self._channels = self._predictor.channels or 0
        axes = self._predictor.window_axes(fft_axes(self._predictor, recipe, self._grid))
        self._wrappers = [dropout_wrapper(network, recipe, axes) for network in self._predictor.networks]
        self._views = list(schedule(self._predictor, recipe, self._grid))
        self._proofs: dict[tuple[type, ...], ReplayProof] = {}
        self._accumulator: Accumulator | None = None
        self._seconds_in_draws = 0.0

    def run(self, deliver: Deliver) -> Prediction:
        cache, recipe, probing = self._cache, self._recipe, self._recipe.probe > 0
        if probing not in cache.unperturbed:
            cache.unperturbed[probing] = self._unperturbed(deliver)
        unperturbed = cache.unperturbed[probing]
        self._channels = unperturbed.channels
        self._statistics.set_baseline(unperturbed.probabilities)
        for wrapper in (each for each in self._wrappers if each.needs_watching):
            wrapper.use(unperturbed.watcher.blocks())
        if recipe.adapt_rate and recipe.dropout in ("frequency", "signal"):
            self._use_rate(suitable_rate(recipe.rate, partial(self._trial_draw, unperturbed.probabilities)))
        start = time.perf_counter() - self._seconds_in_draws  # some were drawn beside the mask
        for view, draws in self._views:
            self._sample_view(view, draws)
        statistics = self._statistics
        classes = statistics.classes()
        return Prediction(
            output=unperturbed.output,
            classes=classes,
            activation=self._predictor.activation,
            spacing=self._grid.spacing,
            probed_only=1 - statistics.share_in_doubt if 0 < recipe.probe < statistics.count else 0.0,
            sites=self._wrappers[0].fired,
            rate=self._wrappers[0].rate,
            seconds_per_sample=(time.perf_counter() - start) / statistics.count,
            features=unperturbed.features,
        )

    @property
    def _statistics(self) -> Accumulator:
        """Exists once the number of channels is known."""
        self._accumulator = self._accumulator or self._new_accumulator()
        return self._accumulator

    def _new_accumulator(self) -> Accumulator:
        shape, probing = tuple(self._image.shape[1:]), self._recipe.probe > 0
        return accumulator_for(self._channels, shape, self._grid.spacing, self._predictor, probing=probing)

    @property
    def _at_once(self) -> int:
        return max(DRAW_BUDGET // (4 * self._channels * math.prod(self._image.shape[1:])), 1)

    def _read(self, reading: Reading, slab: Tensor, *, with_mass: bool = False) -> None:
        self._channels = len(slab)
        self._statistics.read(reading, slab, with_mass=with_mass)

    def _add(self, reading: Reading, view: View | None = None, *, probed: bool = False) -> None:
        self._statistics.add(reading, view, probed=probed)
        if self._progress:
            self._progress(self._statistics.count, sample_count(self._predictor, self._recipe))

    def _unperturbed(self, deliver: Deliver) -> _Unperturbed:
        self._cache.replays = {}  # the mask takes nothing from a sample's pass
        pool, reading = EncoderPool(self._predictor.networks[0]), Reading([])
        watcher = Watcher(self._predictor.networks[0])
        watches = self._wrappers[0].needs_watching or (self._comes_back and not known_blocks(self._originals[0]))
        listeners: list[Listener] = [pool.listening, *[watcher.listening] * watches]
        large = self._sweeper.is_large(self._image)

        def slabs() -> Iterator[Tensor]:
            for slab in self._sweeper.own_output(self._image, listeners) if large else [self._mean(listeners)]:
                self._read(reading, slab, with_mass=True)
                yield slab

        output = deliver(slabs())
        return _Unperturbed(output, self._channels, reading, pool.features(), watcher)

    def _mean(self, listeners: Sequence[Listener]) -> Tensor:
        """The model's own output, a member at a time. The samples of the untransformed image ride along with their
        member, so that they share its passes up to the first site, and are then taken off the schedule."""
        members, total = self._predictor.members(), None
        draws = self._views[0][1] if self._views[0][0].is_identity else []
        for member in members:
            own = [draw for draw in draws if draw.member == member]
            riders = own if self._recipe.reuses_members else self._riders(own)
            runs: list[NetworkPass] = [partial(plain_pass, listeners=listeners if total is None else ())]
            runs += [] if self._recipe.reuses_members else [self._dropout_pass(draw) for draw in riders]
            replays = self._replays(member, again=len(riders) < len(own)) if own and self._can_replay else None
            readings, start = [Reading([]) for _ in riders], 0
            for slab in self._sweeper.slabs(self._image, self._sweeper.passes(member, runs, replays), len(runs)):
                for reading, output in zip(readings, slab[len(slab) - len(riders) :], strict=True):
                    self._read(reading, output)
                total, start = self._summed(total, slab, start, alone=len(members) == 1), start + slab.shape[2]
            for draw, reading in zip(riders, readings, strict=True):
                self._add(reading)
                draws.remove(draw)
        assert total is not None
        return finite(total.div_(len(members)) if len(members) > 1 else total)

    def _summed(self, total: Tensor | None, slab: Tensor, start: int, *, alone: bool) -> Tensor:
        output, shape = slab[0], self._image.shape[1:]
        if alone and output.shape[1:] == shape:
            return output
        total = sweep.zeros_like(output, shape) if total is None else total
        total[:, start : start + output.shape[1]] += output
        return total

    def _riders(self, draws: Sequence[Draw]) -> list[Draw]:
        """As many as fit, if the output's size is known. Probing keeps its later samples for later."""
        early = [draw for draw in draws if not 0 < self._recipe.probe <= draw.number]
        return early[: self._at_once] if self._channels and self._can_replay and not self._recipe.adapt_rate else []

    @property
    def _can_replay(self) -> bool:
        return not (self._recipe.reuses_members or self._wrappers[0].needs_watching)

    def _use_rate(self, rate: float) -> None:
        for wrapper in self._wrappers:
            wrapper.rate = rate

    def _trial_draw(self, baseline: Reading, rate: float) -> list[ClassStatistics]:
        """The foreground classes under dropout alone."""
        self._use_rate(rate)
        trial, reading = self._new_accumulator(), Reading([])
        trial.set_baseline(baseline)
        for slab in self._sweeper.slabs(self._image, self._sweeper.passes(Member(0), [self._dropout_pass(_TRIAL)]), 1):
            trial.read(reading, slab[0])
        del slab
        trial.add(reading)
        return [each for each in trial.classes() if not each.rest]

    def _sample_view(self, view: View, draws: Sequence[Draw]) -> None:
        if not draws:
            return
        shown = view.apply(self._image, self._grid.spacing)
        transformed = not view.is_identity
        batches = list(self._batches(draws))
        replays: dict[Member, Replays] = {}
        room = Room()
        for place, (member, batch) in enumerate(batches):
            again = any(member == other for other, _ in batches[place + 1 :])
            if transformed and member not in replays and (again or len(batch) > 1):
                replays[member] = self._new_replays(member, room if again else None)
            elif not transformed and self._can_replay:
                replays[member] = self._replays(member, again=again)
            probed = 0 < self._recipe.probe <= self._statistics.count
            passes = self._sweeper.passes(member, [self._dropout_pass(draw) for draw in batch], replays.get(member))
            passes = self._sweeper.halved(passes) if self._sweeper.is_large(shown) else passes
            readings = [Reading([]) for _ in batch]
            needed = self._statistics.needed(view) if probed else None
            for slab in self._sweeper.slabs(shown, passes, len(batch), needed):
                for index, reading in enumerate(readings):
                    self._read(reading, slab[index])
            del slab  # before the statistics grow
            while readings:
                self._add(readings.pop(0), view if transformed else None, probed=probed)

    def _batches(self, draws: Sequence[Draw]) -> Iterator[tuple[Member, list[Draw]]]:
        """A batch has one member, and the probing samples come first."""
        members = dict.fromkeys(sorted(draw.member for draw in draws))
        for probing, member in itertools.product((True, False), members):
            own = [draw for draw in draws if draw.member == member and (draw.number < self._recipe.probe) == probing]
            yield from ((member, own[start : start + self._at_once]) for start in range(0, len(own), self._at_once))

    def _dropout_pass(self, draw: Draw) -> NetworkPass:
        if self._recipe.reuses_members:
            return plain_pass
        wrapper = self._wrappers[draw.member.fold]
        precision = self._sweeper.in_bfloat16 if self._recipe.precision == "bfloat16" else nullcontext

        def run(number: int, network: nn.Module, window: Tensor) -> Tensor:
            start = time.perf_counter()
            with precision():  # the window is copied, because a network may change its input
                output = wrapper.draw(network, (draw.number, number), partial(network, window.clone()))
            self._seconds_in_draws += time.perf_counter() - start
            return logits_of(output)

        return run

    def _replays(self, member: Member, *, again: bool) -> Replays:
        """For the untransformed image. Beside TTA's whole passes, keeping recordings would save too little."""
        cache, keep = self._cache, again and not self._recipe.transforms()
        if cache.sites != self._wrappers[0].sites:
            cache.sites, cache.replays, cache.room = self._wrappers[0].sites, {}, Room()
        if member not in cache.replays:
            cache.replays[member] = self._new_replays(member, cache.room if keep or self._comes_back else None)
        return cache.replays[member]

    def _new_replays(self, member: Member, room: Room | None) -> Replays:
        """Folds of one architecture share a proof."""
        network, original = self._predictor.networks[member.fold], self._originals[member.fold]
        sites = [site.module for site in self._wrappers[member.fold].sites]
        kinds = tuple(map(type, original.modules()))
        if kinds not in self._proofs:
            self._proofs[kinds] = ReplayProof(original, sites)
        return Replays(network, sites, self._proofs[kinds].for_copy_of(original), room)
