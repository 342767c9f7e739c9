"""What the experiments' commands share: their options, and a pool of single-threaded workers."""

import argparse
import multiprocessing
import os
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from benchmarks.papers.data import Data


@dataclass(frozen=True)
class Bench:
    """
    Attributes:
        size: ``full`` is the paper's setting, ``reduced`` fits two cores, and ``toy`` only exercises the code.
    """

    data: Data
    work: Path
    results: Path
    size: str = "reduced"
    workers: int = 1
    sam: str | None = None

    def each(self, job: Callable[..., Any], arguments: Iterable[tuple[Any, ...]]) -> list[Any]:
        """Small networks gain little from a second thread, so each worker gets one."""
        if self.workers == 1:
            return [job(*each) for each in arguments]
        context = multiprocessing.get_context("spawn")
        with ProcessPoolExecutor(self.workers, context, torch.set_num_threads, (1,)) as pool:
            return [future.result() for future in [pool.submit(job, *each) for each in arguments]]


def parse(description: str | None, tasks: Iterable[str] = ()) -> tuple[Bench, list[str]]:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("work", type=Path, help="Models and finished steps; the command resumes from here.")
    parser.add_argument("--data", type=Path, help="Data sets by name. Those that it lacks are downloaded.")
    parser.add_argument("--results", type=Path, help="For tables and figures. Default: WORK/results.")
    parser.add_argument("--size", choices=("toy", "reduced", "full"), default="reduced")
    parser.add_argument("--workers", type=int, default=1 if torch.cuda.is_available() else min(os.cpu_count() or 1, 8))
    parser.set_defaults(sam=None, tasks=[])
    if tasks := list(tasks):
        parser.add_argument("--tasks", nargs="+", choices=tasks, default=tasks)
        parser.add_argument("--sam", help="A SAM checkpoint for the lungs. Default: MedSAM's official weights.")
    args = parser.parse_args()
    results = args.results or args.work / "results"
    results.mkdir(parents=True, exist_ok=True)
    return Bench(Data(args.data), args.work, results, args.size, args.workers, args.sam), args.tasks
