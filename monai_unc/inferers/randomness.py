"""Noticing a network that is random in eval mode, as one is that calls ``F.dropout`` without ``training``."""

import random
import threading
from contextlib import suppress
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor

from monai_unc.inferers.predictor import Member, Predictor
from monai_unc.inferers.window_runner import WindowRunner, plain_pass, without_gradients

#: Rounding may change an output by this share, as a root mean square: on a CPU, and on a GPU in half precision.
_ON_CPU, _ON_GPU = 1e-4, 1e-2
#: A network that draws may by chance draw the same twice, so it gets up to this many further passes.
_MOST_REPEATS = 24
#: A window may be the whole scan, so it is cut to this many voxels along each axis.
_TRIAL_SIDE = 64


class RandomnessCheck:
    """Finds out once whether one model's plain passes differ, and keeps the answer. Several threads may share it."""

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
    """Compare plain passes on one window, to which noise is added because dropout may not show on a blank one."""
    runner = WindowRunner(predictor)
    window = _first_window(runner, image.float())
    noise = torch.randn(window.shape, generator=torch.Generator().manual_seed(0), device="cpu").to(window)
    window = window + noise * (float(image.max() - image.min()) / 4 or 1)
    passes = runner.passes(Member(0), [plain_pass])
    tolerance = _ON_CPU if predictor.device.type == "cpu" else _ON_GPU
    try:
        corner = window[:, :, *[slice(_TRIAL_SIDE)] * (window.ndim - 2)]
        window, first = corner, passes(corner, 0)[0].clone()
    except Exception:  # the network takes only its own size
        first = passes(window, 0)[0].clone()
    for _ in range(_MOST_REPEATS):
        before = _generator_states(predictor.device)
        if (passes(window, 0)[0] - first).square_().mean().sqrt() > tolerance * first.square().mean().sqrt():
            return True
        if _generator_states(predictor.device) == before:  # another thread's draws only cost further passes
            break
    return False


class _WindowFound(Exception):
    """Ends a sweep at its first window, which it holds."""


def _first_window(runner: WindowRunner, image: Tensor) -> Tensor:
    """Return the first window that the model's inferer cuts from the image, without running the network."""

    def stop(window: Tensor, _number: int) -> NoReturn:
        raise _WindowFound(window)

    try:
        next(runner.slabs(image, stop, 1))
    except _WindowFound as found:
        return found.args[0]
    return image[None]


def _generator_states(device: torch.device) -> list[Any]:
    """Read the global random generators of torch, NumPy and Python, without changing them."""
    states = [torch.get_rng_state()]
    if device.type == "cuda":
        with suppress(Exception):
            states.append(torch.cuda.get_rng_state(device))
    of_numpy: Any = np.random.get_state()
    return [*(state.numpy().tobytes() for state in states), of_numpy[1].tobytes(), of_numpy[2], random.getstate()]
