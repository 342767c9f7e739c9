"""Timing calls and commands side by side. Needs Linux."""

import re
import subprocess
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch


class Cost(NamedTuple):
    seconds: float
    gigabytes: float


Measure = Callable[[], Cost]


def _peak(process: int | str) -> float:
    return int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process}/status").read_text())[1]) * 1024 / 1e9


def call(function: Callable[[], Any]) -> Measure:
    """Memory is this process's peak during the call."""

    def measure() -> Cost:
        Path("/proc/self/clear_refs").write_text("5")
        start = time.perf_counter()
        function()
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        return Cost(time.perf_counter() - start, _peak("self"))

    return measure


def command(*words: Any, code: int = 0) -> Measure:
    """Memory is the peak of the command's main process."""

    def measure() -> Cost:
        start, peak = time.perf_counter(), 0.0
        process = subprocess.Popen([str(word) for word in words], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        while process.poll() is None:
            with suppress(TypeError):  # it has just ended
                peak = _peak(process.pid)
            time.sleep(0.01)
        if process.returncode != code:
            raise subprocess.CalledProcessError(process.returncode, process.args)
        return Cost(time.perf_counter() - start, peak)

    return measure


def alternate(sides: Sequence[Measure], repeats: int) -> list[Cost]:
    """Each side's median."""
    rounds = [[side() for side in sides] for _ in range(repeats)]
    return [Cost(*side) for side in np.median(rounds, axis=0).tolist()]
