"""Signal and frequency dropout (Zeevi et al. 2025), and injecting them into a trained network for one call.

Neither kind rescales by ``1 / (1 - rate)``.

Masks are drawn where the features are, by hashing each element's number with a key. Unlike torch's generators, that
gives the same mask on a CPU and on every GPU. With a seed, the program's own random state is left alone.
"""

import math
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any, get_args

import numpy as np
import torch
from torch import Tensor, nn

from monai_unc.errors import UncertaintyError
from monai_unc.networks.discovery import BlockFinder
from monai_unc.networks.kinds import Dropout, Placement
from monai_unc.networks.private_copy import evaluation_copy
from monai_unc.networks.sites import (
    Blocks,
    Change,
    RandomInput,
    Site,
    as_sites,
    candidate_modules,
    intercepting,
    known_blocks,
)

#: One generator, or one for each equal part of the features' first axis if they are no larger than a chunk.
Generators = np.random.Generator | list[np.random.Generator]

#: Elements that are transformed at once. On a CPU, a chunk and its spectrum then stay in the cache.
CPU_CHUNK, GPU_CHUNK = 2**19, 2**25
#: The two rounds of Chris Wellons's hash ``lowbias32``: a shift, and a multiplier as a signed number.
_ROUNDS = (16, 0x7FEB352D), (15, 0x846CA68B - 2**32)
_CHANNEL_DROPOUT = (nn.Dropout1d, nn.Dropout2d, nn.Dropout3d)
#: Guards the wrappers' counts of their calls.
_counting = threading.Lock()


def _check_rate(rate: float) -> float:
    if not 0 <= rate < 1:
        raise UncertaintyError(f"rate is {rate!r}, but must be at least 0 and less than 1.")
    return rate


class _RandomStream:
    """A stream of independent numbers that are uniform over all of int32. It is the same however it is cut up."""

    def __init__(self, rng: Generators, device: torch.device) -> None:
        rngs = rng if isinstance(rng, list) else [rng]
        keys = np.array([each.integers(-(2**31), 2**31, len(_ROUNDS)) for each in rngs], np.int32)
        self._keys = keys[0].tolist() if len(rngs) == 1 else torch.tensor(keys.T[..., None], device=device)
        self._rows, self._device, self._taken = len(rngs), device, 0

    def take(self, shape: Sequence[int]) -> Tensor:
        bits = torch.arange(math.prod(shape) // self._rows, dtype=torch.int32, device=self._device)
        bits = bits.add_(self._taken % 2**31).expand(self._rows, -1).contiguous()
        self._taken += bits.shape[1]
        for key, (shift, multiplier) in zip(self._keys, _ROUNDS, strict=True):
            bits.add_(key).bitwise_xor_((bits >> shift).bitwise_and_(2 ** (32 - shift) - 1)).mul_(multiplier)
        return bits.view(*shape)


def _quantile(share: float) -> int:
    """Return the value that this share of the draws lies below."""
    return min(round(share * 2**32), 2**32 - 1) - 2**31


def signal_dropout(features: Tensor, rate: float, rng: Generators) -> Tensor:
    """Zero each element with probability ``rate``."""
    draws = _RandomStream(rng, features.device)
    limit = _quantile(_check_rate(rate))
    dropped = torch.empty(features.shape, dtype=torch.bool, device=features.device)
    for part in dropped.view(-1).split(_chunk_size(features)):
        torch.lt(draws.take(part.shape), limit, out=part)
    return features.masked_fill(dropped, 0)


def _chunk_size(features: Tensor) -> int:
    return CPU_CHUNK if features.is_cpu else GPU_CHUNK


def frequency_dropout(
    features: Tensor,
    rate: float,
    rng: Generators,
    *,
    axes: Sequence[int],
    preserve_dc: bool = True,
    preserve_energy: bool = False,
) -> Tensor:
    """Drop each frequency of the full spectrum over ``axes`` with probability ``rate``, and keep the real part.

    Taking the real part averages a frequency's mask with its mirror's. So a real FFT is enough, with a gain of 0, 1/2
    or 1 for each frequency of its half spectrum.

    Args:
        features: any shape and floating type; transformed in float32.
        axes: the axes to transform. Every index along the others gets its own mask.
        preserve_dc: never drop the zero frequency.
        preserve_energy: rescale each transformed map to its original sum of squares.
    """
    if _check_rate(rate) == 0:
        return features
    last = tuple(range(-len(axes), 0))
    moved = features.as_subclass(Tensor).movedim(tuple(axes), last)
    shape = tuple(moved.shape[-len(axes) :])
    maps = moved.reshape(-1, *shape)
    draws = _RandomStream(rng, features.device)
    result = maps.new_empty(maps.shape)
    step = max(_chunk_size(maps) // math.prod(shape), 1)
    for start in range(0, len(maps), step):
        chunk = maps[start : start + step].to(torch.float, memory_format=torch.contiguous_format)
        spectrum = torch.fft.rfftn(chunk, dim=last)
        gains = _gains(draws.take(spectrum.shape), rate, shape[-1])
        if preserve_dc:
            gains.flatten(1)[:, 0] = 1
        filtered = torch.fft.irfftn(spectrum * gains, s=shape, dim=last)
        if preserve_energy:
            before, after = (torch.linalg.vector_norm(side, dim=last, keepdim=True) for side in (chunk, filtered))
            filtered = filtered * (before / after.clamp_min(1e-12))
        result[start : start + step] = filtered
    result = result.view(moved.shape).movedim(last, tuple(axes))
    return result if type(features) is Tensor else features.clone().copy_(result)  # a MetaTensor keeps its affine


def _gains(draws: Tensor, rate: float, width: int) -> Tensor:
    """Turn draws on half spectra ``(maps, ..., width // 2 + 1)`` into gains: a mask averaged with its mirror's.

    Most mirrors lie in the other half, so one draw decides whether both, one or none of the two are dropped. The first
    plane, and for an even width the last, hold their own mirrors.
    """
    not_both, neither = (draws >= _quantile(share) for share in (rate**2, 1 - (1 - rate) ** 2))
    halves = not_both.view(torch.uint8) + neither.view(torch.uint8)
    planes = slice(None, None, max(width // 2, 1)) if width % 2 == 0 else slice(1)
    kept = mirrored = (draws[..., planes] >= _quantile(rate)).view(torch.uint8)
    if others := tuple(range(1, draws.ndim - 1)):
        mirrored = kept.flip(others).roll((1,) * len(others), others)
    halves[..., planes] = kept + mirrored
    return halves.float().mul_(0.5)


def _seed_from_torch() -> int:
    """Draw a seed from torch's generator, so that ``torch.manual_seed`` and ``set_determinism`` decide what follows."""
    return int(torch.randint(2**62, (), device="cpu"))


class SignalDropout(nn.Module):
    """A layer that sets random elements to 0, in eval mode too.

    Args:
        rate: the probability of dropping.
        seed: starts a random generator of the layer's own. Without it, the draws follow torch's seed.
    """

    def __init__(self, rate: float, *, seed: int | None = None) -> None:
        super().__init__()
        self.rate = _check_rate(rate)
        self.rng = None if seed is None else np.random.default_rng(seed)

    def forward(self, features: Tensor) -> Tensor:
        return signal_dropout(features, self.rate, self.rng or np.random.default_rng(_seed_from_torch()))


class FrequencyDropout(nn.Module):
    """A layer that removes random frequencies from each feature map, in eval mode too.

    Args:
        rate: the probability of dropping.
        axes: the tensor's axes to transform; by default all but the first two, batch and channel.
        preserve_dc: never drop the zero frequency.
        preserve_energy: rescale each map to its original sum of squares.
        seed: starts a random generator of the layer's own. Without it, the draws follow torch's seed.
    """

    def __init__(
        self,
        rate: float,
        *,
        axes: Sequence[int] | None = None,
        preserve_dc: bool = True,
        preserve_energy: bool = False,
        seed: int | None = None,
    ) -> None:
        super().__init__()
        self.rate = _check_rate(rate)
        self.axes = axes
        self.preserve_dc = preserve_dc
        self.preserve_energy = preserve_energy
        self.rng = None if seed is None else np.random.default_rng(seed)

    def forward(self, features: Tensor) -> Tensor:
        return frequency_dropout(
            features,
            self.rate,
            self.rng or np.random.default_rng(_seed_from_torch()),
            axes=range(2, features.ndim) if self.axes is None else self.axes,
            preserve_dc=self.preserve_dc,
            preserve_energy=self.preserve_energy,
        )


class DropoutWrapper(nn.Module):
    """Calls a network in eval mode with dropout after its blocks. Each call is a new draw.

    Each call runs a private copy that shares the weights, so the network is never touched, and threads may share it.

    Args:
        network: a trained network.
        dropout: ``frequency`` or ``signal`` is injected. ``native`` switches on the network's own dropout layers,
            where they are and at their own rates.
        placement: after the ``encoder`` blocks, the ``decoder`` blocks, or both (``global``).
        rate: the probability of dropping.
        sites: module names to use instead of ``placement``. Those of an unknown architecture are found by watching
            one plain pass in the first call.
        axes: the spatial axes that frequency dropout transforms, counted from 0; by default all.
        preserve_dc: never drop the zero frequency.
        preserve_energy: rescale each feature map to its sum of squares before frequency dropout.
        seed: decides each mask, together with the number of the call and the site. Without it, the draws follow
            torch's seed, as those of ``nn.Dropout`` do.
    """

    def __init__(
        self,
        network: nn.Module,
        *,
        dropout: Dropout = "frequency",
        placement: Placement = "decoder",
        rate: float = 0.08,
        sites: Sequence[str | Site] | None = None,
        axes: Sequence[int] | None = None,
        preserve_dc: bool = True,
        preserve_energy: bool = False,
        seed: int | None = None,
    ) -> None:
        super().__init__()
        for name, value, valid in (("dropout", dropout, Dropout), ("placement", placement, Placement)):
            if value not in get_args(valid):
                raise UncertaintyError(f"{name} is {value!r}, but must be one of {', '.join(get_args(valid))}.")
        self.network = network
        self.dropout = dropout
        self.rate = _check_rate(rate)
        self.axes = axes
        self.preserve_dc = preserve_dc
        self.preserve_energy = preserve_energy
        self.seed = seed
        self.placement = placement
        self.chosen_sites = sites
        self.sites: tuple[Site, ...] = ()
        blocks = known_blocks(network) if sites is None else None
        #: The sites are not known before `use` gets the blocks that a `BlockFinder` has found.
        self.needs_watching = dropout in ("frequency", "signal") and sites is None and blocks is None
        if self.needs_watching:
            self._check_module("")
        else:
            self._set_sites(self._choose_sites(blocks, sites))
        #: The ``(B, C, *spatial)`` shape at each site that fired in the last call.
        self.fired: dict[str, tuple[int, ...]] = {}
        self._calls = 0

    def use(self, blocks: Blocks) -> None:
        """Take the sites from the blocks that a `BlockFinder` has found."""
        self._set_sites(self._choose_sites(blocks, None))
        self.needs_watching = False

    def _set_sites(self, sites: tuple[Site, ...]) -> None:
        random_inputs = [name for name, module in self.network.named_modules() if isinstance(module, RandomInput)]
        self.sites = sites + as_sites(random_inputs)
        for site in self.sites:
            self._check_module(site.module)

    def _choose_sites(self, blocks: Blocks | None, sites: Sequence[str | Site] | None) -> tuple[Site, ...]:
        if self.dropout == "none":
            return ()
        if self.dropout == "native":
            kinds = (nn.Dropout, *_CHANNEL_DROPOUT)
            layers = [
                name for name, module in self.network.named_modules() if isinstance(module, kinds) and 0 < module.p < 1
            ]
            if not layers:
                raise UncertaintyError("The network has no dropout layers of its own; use dropout frequency or signal.")
            return as_sites(layers)
        chosen = blocks.at(self.placement) if blocks else as_sites(sites or ())
        if not chosen:
            raise UncertaintyError(
                f"The network has no site for placement {self.placement}; choose another or set `sites`."
            )
        return chosen

    def _check_module(self, name: str) -> None:
        """Refuse a module that is missing or takes no hooks. The empty name stands for the whole network."""
        module = self.network
        parts = name.split(".") if name else []
        for part in parts:  # TorchScript has no `get_submodule`
            if not isinstance(inner := getattr(module, part, None), nn.Module):
                raise UncertaintyError(
                    f"The network has no module {name!r}; candidates are {candidate_modules(self.network)}."
                )
            module = inner
        if isinstance(module, torch.jit.ScriptModule):
            subject = f"Module {name!r}" if name else "The network"
            raise UncertaintyError(
                f"{subject} is TorchScript, which takes no dropout; use the Python network, or dropout none."
            )

    def forward(self, *inputs: Any, key: tuple[int, int] | None = None, **keywords: Any) -> Any:
        """Return the network's output under one draw. The same ``key`` (sample, window) repeats a draw."""
        if key is None and self.seed is None:
            key = (_seed_from_torch(), 0)
        elif key is None:
            with _counting:
                key = (self._calls, 0)
                self._calls += 1
        private = evaluation_copy(self.network)
        if self.needs_watching:
            watcher = BlockFinder(private)
            with torch.no_grad(), watcher.listening():
                private(*(value.clone() if isinstance(value, Tensor) else value for value in inputs), **keywords)
            self.use(watcher.blocks())
        with self.intercepting(private, self.drawing(*key)):
            return private(*inputs, **keywords)

    @contextmanager
    def intercepting(self, private: nn.Module, change: Change) -> Iterator[None]:
        """Pass the features at the sites of ``private``, an `evaluation_copy`, through ``change`` during one pass."""
        with intercepting(private, self.sites, change, whole=self.dropout == "native") as fired:
            yield
        silent = [site.module for index, site in enumerate(self.sites) if index not in fired]
        # Networks often hold dropout layers that only training uses, such as those of extra heads.
        if silent and not (self.dropout == "native" and fired):
            raise UncertaintyError(f"The network never calls {', '.join(silent)}, so dropout there would do nothing.")

    def drawing(self, sample: int, window: int, count: int = 1) -> Change:
        """Return one sample's dropout for one pass on ``count`` windows, which are numbered from ``window``."""
        seed = torch.initial_seed() if self.seed is None else self.seed
        fired = self.fired = {}

        @cache
        def generators(index: int) -> list[np.random.Generator]:
            keys = ((sample, number, index) for number in range(window, window + count))
            return [np.random.default_rng(np.random.SeedSequence(seed, spawn_key=key)) for key in keys]

        def drop(index: int, features: Tensor) -> Tensor:
            site, rngs = self.sites[index], generators(index)
            module = self.network.get_submodule(site.module)
            if isinstance(module, RandomInput):
                fired[site.module] = (1, *features.shape)
                return module.draw(features, rngs[0])
            rngs = rngs[:1] if len(features) % count else rngs  # the first axis is not that of the windows
            rows = len(features) // len(rngs)
            fired[site.module] = (rows, *features.shape[1:])
            step = max(_chunk_size(features) * len(rngs) // features.numel(), 1)
            groups = zip(features.split(rows * step), range(0, len(rngs), step), strict=True)
            parts = [self._dropped(site, module, part, rngs[first : first + step]) for part, first in groups]
            return parts[0] if len(parts) == 1 else torch.cat(parts)

        return drop

    def _dropped(self, site: Site, module: nn.Module, features: Tensor, rngs: Generators) -> Tensor:
        if self.dropout == "native":
            return _native_dropout(features, module, rngs)
        if self.dropout == "signal":
            return signal_dropout(features, self.rate, rngs)
        axes = self._tensor_axes(site, features)
        return frequency_dropout(
            features, self.rate, rngs, axes=axes, preserve_dc=self.preserve_dc, preserve_energy=self.preserve_energy
        )

    def _tensor_axes(self, site: Site, features: Tensor) -> list[int]:
        """Return the axes of ``(B, C, *spatial)`` that frequency dropout transforms."""
        spatial = range(features.ndim - 2)
        if self.axes is not None and not set(self.axes) <= set(spatial):
            raise UncertaintyError(f"Site {site.module} has spatial axes {list(spatial)}, not {list(self.axes)}.")
        return [axis + 2 for axis in (spatial if self.axes is None else self.axes)]


def _native_dropout(features: Tensor, layer: Any, rng: Generators) -> Tensor:
    """Do what the layer does in training, but draw from ``rng`` and not from torch's global generator."""
    shape = features.shape
    if isinstance(layer, _CHANNEL_DROPOUT):
        shape = torch.Size([*shape[:2], *[1] * (features.ndim - 2)])
    return features * signal_dropout(features.new_full(shape, 1 / (1 - layer.p)), layer.p, rng)
