"""Trial passes on one window, which show where a network's steps are and whether it is random in eval mode.

What they find is remembered for as long as the model lives and is unchanged.
"""

import random
import threading
from collections.abc import Callable, Hashable
from contextlib import suppress
from functools import cached_property
from typing import Any, NoReturn, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from monai_unc.inferers.predictor import Member, Predictor
from monai_unc.inferers.window_runner import PLAIN, WindowRunner, without_gradients
from monai_unc.networks.discovery import BlockFinder
from monai_unc.networks.fast.replay import fingerprint
from monai_unc.networks.private_copy import evaluation_copy
from monai_unc.networks.sites import Blocks

_Finding = TypeVar("_Finding")

#: Rounding may change an output by this share, as a root mean square: on a CPU, and on a GPU in half precision.
_ON_CPU, _ON_GPU = 1e-4, 1e-2
#: A network that draws may by chance draw the same twice, so it gets up to this many further passes.
_MOST_REPEATS = 24
#: A window may be the whole scan, so it is cut to this many voxels along each axis: to look for chance, and for steps.
_SIDE_FOR_CHANCE, _SIDE_FOR_STEPS = 64, 96

#: By a model's first network: the state of all its networks, and what was found in that state.
_findings = WeakIdKeyDictionary()
_lock = threading.Lock()


class _WindowFound(Exception):
    """Ends a sweep at its first window, which it holds."""


class Trials:
    """Tries a runner's first network on the first window of one image ``(C, *spatial)``."""

    def __init__(self, runner: WindowRunner, image: Tensor) -> None:
        self.runner, self.image = runner, image

    @property
    def window(self) -> Tensor:
        """The first two windows of the `batch`, or its only one."""
        return self.batch[:2]

    @cached_property
    def batch(self) -> Tensor:
        """The first batch of windows that the model's inferer cuts from the image."""

        def stop(windows: Tensor, _number: int) -> NoReturn:
            raise _WindowFound(windows)

        try:
            next(self.runner.slabs(self.image, stop, 1))
        except _WindowFound as found:
            return found.args[0].to(self.runner.predictor.device)
        return self.image[None]

    def noisy_window(self) -> Tensor:
        """Return the window with noise added, because a blank one hides much of what a network does."""
        noise = torch.randn(self.window.shape, generator=torch.Generator().manual_seed(0), device="cpu")
        return self.window + noise.to(self.window) * (float(self.image.max() - self.image.min()) / 4 or 1)

    def remembered(self, key: Hashable, find: Callable[[], _Finding]) -> _Finding:
        """Return what was found under this key for this model, or find it now."""
        if key not in self._found:
            self._found.setdefault(key, find())
        return self._found[key]

    @cached_property
    def _found(self) -> dict[Hashable, Any]:
        """The findings for the networks as they are now. A write to a weight's ``data`` shows only in its values."""
        networks = self.runner.originals
        weights = (weight for network in networks for weight in (*network.parameters(), *network.buffers()))
        state = [*map(fingerprint, networks), *(weight.sum().item() for weight in weights if weight.is_cpu)]
        with _lock:
            if _findings.get(networks[0], [None])[0] != state:
                _findings[networks[0]] = state, {}
            return _findings[networks[0]][1]

    def blocks(self) -> Blocks:
        """Find the steps of an unknown network by watching a pass."""

        def watched(window: Tensor) -> Blocks:
            network = evaluation_copy(self.runner.originals[0])
            watcher = BlockFinder(network)
            with watcher.listening(), self.runner.in_its_precision(window):
                network(window.clone())
            return watcher.blocks()

        def find() -> Blocks:
            if self.window.ndim == 5 and max(self.window.shape[2:]) > _SIDE_FOR_STEPS:
                with suppress(Exception):  # the network may take only its own size
                    blocks = watched(_corner(self.window, _SIDE_FOR_STEPS))
                    if not any(site.tokens for site in blocks.at("global")):
                        return blocks
            return watched(self.window[:1])

        return self.remembered(("blocks", self.window.shape[1:]), find)


def _corner(windows: Tensor, side: int) -> Tensor:
    return windows[:1, :, *[slice(side)] * (windows.ndim - 2)]


class RandomnessCheck:
    """Finds out once whether one model's plain passes differ, and keeps the answer. Several threads may share it.

    They do if the network calls ``F.dropout`` without ``training``, for example.
    """

    def __init__(self) -> None:
        self._is_random: bool | None = None
        self._lock = threading.Lock()

    def is_random(self, predictor: Predictor, image: Tensor) -> bool:
        """Answer for the model. The first ``(C, *spatial)`` image only gives the trial its size and its scale."""
        with self._lock:
            if self._is_random is None:
                with suppress(Exception):  # a network that cannot take the trial's window may still take the scan
                    self._is_random = _passes_differ(predictor, image)
            return bool(self._is_random)


@without_gradients()
def _passes_differ(predictor: Predictor, image: Tensor) -> bool:
    runner = WindowRunner(predictor)
    window, passes = Trials(runner, image.float()).noisy_window()[:1], runner.passes(Member(0), [PLAIN])
    tolerance = _ON_CPU if predictor.device.type == "cpu" else _ON_GPU
    try:
        corner = _corner(window, _SIDE_FOR_CHANCE)
        window, first = corner, passes(corner, 0)[0].clone()
    except Exception:  # the network takes only its own size
        first = passes(window, 0)[0].clone()
    for _ in range(_MOST_REPEATS):
        before = generator_states(predictor.device)
        if (passes(window, 0)[0] - first).square_().mean().sqrt() > tolerance * first.square().mean().sqrt():
            return True
        if generator_states(predictor.device) == before:  # another thread's draws only cost further passes
            break
    return False


def generator_states(device: torch.device) -> list[Any]:
    """Read the global random generators of torch, NumPy and Python, without changing them."""
    states = [torch.get_rng_state()]
    if device.type == "cuda":
        with suppress(Exception):
            states.append(torch.cuda.get_rng_state(device))
    of_numpy: Any = np.random.get_state()
    return [*(state.numpy().tobytes() for state in states), of_numpy[1].tobytes(), of_numpy[2], random.getstate()]
