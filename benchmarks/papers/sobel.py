"""The first figure of Zeevi et al.: the Sobel gradients of a feature map under both kinds of dropout at rate 0.1.

The map is the liver network's, after its first encoder step.
"""

from functools import partial
from pathlib import Path

import numpy as np
import torch
from matplotlib.figure import Figure
from scipy import ndimage

from benchmarks.papers.command import Bench, parse
from benchmarks.papers.tables import interval, paired, write_rows
from benchmarks.papers.tasks import liver
from monai_unc import Segmenter, load
from monai_unc.inferers.sampler import Sampler
from monai_unc.io.case import Case
from monai_unc.io.read import read_scan
from monai_unc.networks.dropout import frequency_dropout, signal_dropout
from monai_unc.networks.sites import known_blocks

RATE = 0.1
KINDS = {"signal": signal_dropout, "frequency": partial(frequency_dropout, axes=(2, 3))}


def _features(segmenter: Segmenter, case: Case) -> torch.Tensor:
    """``(1, C, H, W)`` of the first window, and of its middle slice if the network is 3D."""
    prepared = segmenter.prepare(read_scan(case.files, segmenter.needs), case)
    network, seen = prepared.predictor.networks[0], []

    def keep(_module: object, _inputs: object, output: torch.Tensor) -> None:
        if not seen:
            seen.append(output.float().cpu().clone())

    first = network.get_submodule(known_blocks(network).encoder[0].module)
    with first.register_forward_hook(keep):
        Sampler(prepared.image, prepared.predictor).unperturbed()
    return seen[0] if seen[0].ndim == 4 else seen[0][:, :, seen[0].shape[2] // 2]


def gradients(maps: np.ndarray) -> np.ndarray:
    """The Sobel magnitude of each map of ``(C, H, W)``."""
    return np.stack([np.hypot(ndimage.sobel(each, 0), ndimage.sobel(each, 1)) for each in maps])


def _draw(maps: dict[str, np.ndarray], path: Path) -> None:
    channel = maps["unperturbed"].std(axis=(1, 2)).argmax()
    figure = Figure(figsize=(9, 6.3), layout="constrained")
    for row, panels in zip((lambda each: each, gradients), figure.subplots(2, len(maps)), strict=True):
        low, high = np.percentile(row(maps["unperturbed"])[channel], [0.5, 99.5])
        for (name, each), axes in zip(maps.items(), panels, strict=True):
            axes.imshow(row(each)[channel], cmap="gray", vmin=low, vmax=high)
            axes.set(xticks=[], yticks=[], title="" if row is gradients else name)
        panels[0].set_ylabel("Sobel magnitude" if row is gradients else "feature map")
    figure.savefig(path, dpi=70)


def run(bench: Bench) -> None:
    """Also writes how well each kind keeps the gradients: their correlation with the unperturbed ones."""
    task, rng = liver(bench), np.random.default_rng(0)
    kept: dict[str, list[float]] = {kind: [] for kind in KINDS}
    segmenter = load(task.model, **task.settings).segmenter
    for scan in task.report:
        features = _features(segmenter, Case(scan.stem, (scan,)))
        maps = {"unperturbed": features} | {kind: drop(features, RATE, rng) for kind, drop in KINDS.items()}
        maps = {name: each[0].numpy() for name, each in maps.items()}
        if scan == task.report[0]:
            _draw(maps, bench.results / "sobel.png")
        for kind in KINDS:
            pair = [gradients(maps[name]).ravel() for name in (kind, "unperturbed")]
            kept[kind].append(np.corrcoef(pair)[0, 1])
    p_value = paired(*map(np.array, kept.values()))
    rows = [
        {"dropout": kind, "n": len(values), **interval("correlation", np.array(values)), "p_kinds": p_value}
        for kind, values in kept.items()
    ]
    write_rows(bench.results / "sobel.csv", rows)


if __name__ == "__main__":
    run(parse(__doc__)[0])
