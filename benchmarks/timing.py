"""Timing calls and commands side by side. Needs Linux."""

import argparse
import re
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

BIN = Path(sys.executable).parent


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
        with ThreadPoolExecutor() as pool:  # looking more often would disturb a process that uses every core
            ended = pool.submit(process.wait)
            while wait([ended], timeout=0.25).not_done:
                with suppress(TypeError, OSError):  # it has just ended
                    peak = _peak(process.pid)
        if process.returncode != code:
            raise subprocess.CalledProcessError(process.returncode, process.args)
        return Cost(time.perf_counter() - start, peak)

    return measure


def alternate(sides: Sequence[Measure], repeats: int) -> list[Cost]:
    """Each side's median."""
    rounds = [[side() for side in sides] for _ in range(repeats)]
    return [Cost(*side) for side in np.median(rounds, axis=0).tolist()]


def versus(name: str, ours: Cost, other_name: str, other: Cost) -> str:
    costs = [
        f"{label} {cost.seconds:.3g} s, {cost.gigabytes:.2f} GB" for label, cost in ((name, ours), (other_name, other))
    ]
    return f"{costs[0]}; {costs[1]}; time ratio {other.seconds / ours.seconds:.2f}"


def print_rows(kind: Callable[[Path, Path, int], Any], names: Sequence[str], description: str) -> None:
    """A benchmark's command. Each row is a method of ``kind``, and is kept in WORK once it is finished."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("rows", nargs="*", default=names, help=f"some of {', '.join(names)}")
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    args.work.mkdir(parents=True, exist_ok=True)
    rows = kind(args.data.resolve(), args.work.resolve(), args.repeats)
    print(f"{rows.device}, {torch.get_num_threads()} threads")
    for name in args.rows:
        kept = args.work / f"{name}.txt"
        if not kept.exists():
            kept.write_text(getattr(rows, name)())
        print(f"{name}: {kept.read_text()}", flush=True)
