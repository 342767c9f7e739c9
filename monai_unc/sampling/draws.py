"""The network passes of one recipe's samples: which dropout each gets, and which layers it may replay."""

import time
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial

from torch import Tensor, nn

from monai_unc.sampling.blocks import Blocks
from monai_unc.sampling.grid import Grid
from monai_unc.sampling.predictor import Member, logits_of
from monai_unc.sampling.recipe import Recipe
from monai_unc.sampling.replay import Replays, Room
from monai_unc.sampling.replay_proof import ReplayProof
from monai_unc.sampling.schedule import Draw, dropout_wrapper, fft_axes
from monai_unc.sampling.sites import Site
from monai_unc.sampling.window_runner import NetworkPass, WindowRunner, plain_pass


@dataclass
class UprightReplays:
    """The replays of the untransformed image up to the first of ``sites``, such as SAM's embedding.

    Attributes:
        lasting: they are to serve later recipes too.
    """

    lasting: bool
    sites: tuple[Site, ...] = ()
    by_member: dict[Member, Replays] = field(default_factory=dict)
    room: Room = field(default_factory=Room)


class Draws:
    """
    Attributes:
        first: the dropout of the first fold, which stands for all.
        seconds: spent in the samples' passes so far.
    """

    def __init__(self, runner: WindowRunner, recipe: Recipe, grid: Grid, upright: UprightReplays) -> None:
        self._runner, self._recipe, self._upright = runner, recipe, upright
        predictor = runner.predictor
        axes = predictor.window_axes(fft_axes(predictor, recipe, grid))
        self._wrappers = [dropout_wrapper(network, recipe, axes) for network in predictor.networks]
        self._proofs: dict[tuple[type, ...], ReplayProof] = {}
        self.first, self.seconds = self._wrappers[0], 0.0

    @property
    def can_replay(self) -> bool:
        return not (self._recipe.reuses_members or self.first.needs_watching)

    def use_blocks(self, blocks: Blocks) -> None:
        for wrapper in self._wrappers:
            wrapper.use(blocks)

    def use_rate(self, rate: float) -> None:
        for wrapper in self._wrappers:
            wrapper.rate = rate

    def passes(self, draws: Sequence[Draw]) -> list[NetworkPass]:
        return [plain_pass if self._recipe.reuses_members else partial(self._run, draw) for draw in draws]

    def _run(self, draw: Draw, number: int, network: nn.Module, window: Tensor) -> Tensor:
        """The window is copied, because a network may change its input."""
        start, wrapper = time.perf_counter(), self._wrappers[draw.member.fold]
        with self._runner.in_bfloat16() if self._recipe.precision == "bfloat16" else nullcontext():
            output = wrapper.draw(network, (draw.number, number), partial(network, window.clone()))
        self.seconds += time.perf_counter() - start
        return logits_of(output)

    def upright_replays(self, member: Member, *, again: bool) -> Replays | None:
        """Return a member's replays for the untransformed image.

        Args:
            again: more of its samples will follow. Beside TTA's whole passes, keeping recordings would save too little.
        """
        if not self.can_replay:
            return None
        upright = self._upright
        if upright.sites != self.first.sites:
            upright.sites, upright.by_member, upright.room = self.first.sites, {}, Room()
        if member not in upright.by_member:
            keeps = upright.lasting or (again and not self._recipe.transforms())
            upright.by_member[member] = self.new_replays(member, upright.room if keeps else None)
        return upright.by_member[member]

    def new_replays(self, member: Member, room: Room | None) -> Replays:
        """Folds of one architecture share a proof."""
        network, original = self._runner.predictor.networks[member.fold], self._runner.originals[member.fold]
        sites = [site.module for site in self._wrappers[member.fold].sites]
        kinds = tuple(map(type, original.modules()))
        if kinds not in self._proofs:
            self._proofs[kinds] = ReplayProof(original, sites)
        return Replays(network, sites, self._proofs[kinds].for_copy_of(original), room)
