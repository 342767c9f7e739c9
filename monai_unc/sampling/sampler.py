"""The Monte-Carlo loop. A sample is one view, one dropout draw and one fold, blended over all windows."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial, reduce
from typing import Any

import numpy as np
import torch
from monai.data import MetaTensor
from torch import Tensor, nn

from monai_unc.errors import UncertaintyError
from monai_unc.measures.statistics import RunningStatistics
from monai_unc.sampling.grid import Grid
from monai_unc.sampling.prediction import Prediction
from monai_unc.sampling.predictor import Predictor
from monai_unc.sampling.recipe import Recipe
from monai_unc.sampling.replay import Replay
from monai_unc.sampling.view import View
from monai_unc.sampling.wrapper import DropoutWrapper, evaluating

#: Bytes of output that the draws of one view may hold at once.
DRAW_BUDGET = 2**28


@contextmanager
def predicting(predictor: Predictor) -> Iterator[None]:
    """Eval mode and no gradients, for every fold. `Replay` needs the version counters that inference mode drops."""
    with ExitStack() as stack, torch.inference_mode(False), torch.no_grad():
        for network in predictor.networks:
            stack.enter_context(evaluating(network))
        yield


def sample_count(predictor: Predictor, recipe: Recipe) -> int:
    return len(predictor.networks) * len(predictor.mirrors()) if recipe.reuses_members else recipe.samples


def check_recipe(predictor: Predictor, recipe: Recipe) -> None:
    """Refuse a recipe that this model cannot follow, before any scan is read."""
    if recipe.tta == "flip" and len(predictor.mirrors()) == 1:
        cause = "mirror_axes is not set" if predictor.mirror_axes is None else "the model allows no mirroring"
        raise UncertaintyError(f"tta is flip, but {cause}; use tta full or none.")
    wrap(predictor.networks[0], recipe, None)


def fft_axes(predictor: Predictor, recipe: Recipe, grid: Grid) -> tuple[int, ...]:
    """The image's axes that frequency dropout transforms."""
    if recipe.fft_axes == "all" and predictor.slice_axis is None:
        return tuple(range(len(grid.spacing)))
    return grid.plane if recipe.fft_axes == "in_plane" else grid.free_axes


def wrap(network: nn.Module, recipe: Recipe, axes: Sequence[int] | None) -> DropoutWrapper:
    shared = {"dropout", "placement", "rate", "sites", "preserve_dc", "preserve_energy", "seed"}
    return DropoutWrapper(network, axes=axes, **recipe.model_dump(include=shared))


def sample(
    image: Tensor, predictor: Predictor, recipe: Recipe, progress: Callable[[int, int], None] | None = None
) -> Prediction:
    """Predict and sample one ``(C, *spatial)`` image.

    Statistics stay on the image's device, and windows go to the network's.

    Args:
        progress: called after each sample with the number done and the number in all.
    """
    check_recipe(predictor, recipe)
    grid = predictor.grid(image)
    axes = predictor.window_axes(fft_axes(predictor, recipe, grid))
    wrappers = [wrap(network, recipe, axes) for network in predictor.networks]
    statistics = RunningStatistics(predictor.activation)

    def add(probabilities: Tensor) -> None:
        statistics.update(probabilities)
        if progress:
            progress(statistics.count, sample_count(predictor, recipe))

    with predicting(predictor):
        voxels = (image.as_tensor() if isinstance(image, MetaTensor) else image).float()
        output = predictor.baseline(voxels, add if recipe.reuses_members else None)
        baseline = predictor.probabilities(output)
        start = time.perf_counter()
        if not recipe.reuses_members:
            for probabilities in _draw_samples(voxels, baseline, grid, predictor, wrappers, recipe):
                add(probabilities)
    seconds = (time.perf_counter() - start) / statistics.count
    return Prediction(output, baseline, statistics, grid.spacing, wrappers[0].fired, seconds)


def _draw_samples(
    image: Tensor, baseline: Tensor, grid: Grid, predictor: Predictor, wrappers: list[DropoutWrapper], recipe: Recipe
) -> Iterator[Tensor]:
    at_once = max(DRAW_BUDGET // baseline.nbytes, 1)
    for view, samples in draw_views(recipe, grid):
        shown = view.apply(image, grid.spacing)
        for fold, wrapper in enumerate(wrappers):
            draws = [number for number in samples if number % len(wrappers) == fold]
            for start in range(0, len(draws), at_once):
                passes = partial(_dropout_passes, wrapper, draws[start : start + at_once])
                for output in predictor.run(shown, wrapper, passes):
                    yield view.undo(predictor.probabilities(output), grid.spacing, unseen=baseline)


def draw_views(recipe: Recipe, grid: Grid) -> Iterator[tuple[View, range]]:
    """Each view, with the numbers of the samples that share it."""
    transforms = recipe.transforms()
    views = (recipe.views or recipe.samples) if transforms else 1
    for number in range(views):
        rng = np.random.default_rng(np.random.SeedSequence(recipe.seed, spawn_key=(number,)))
        view = reduce(View.then, [each.draw(rng, grid) for each in transforms], View(np.eye(len(grid.spacing))))
        yield view, range(number * recipe.samples // views, (number + 1) * recipe.samples // views)


def _dropout_passes(wrapper: DropoutWrapper, samples: Sequence[int], window: Tensor, number: int) -> list[Any]:
    replay = Replay(wrapper.network, wrapper.hooked)
    outputs = []
    for each in samples:
        with replay.shared() if len(samples) > 1 else nullcontext():
            outputs.append(wrapper(window.clone(), key=(each, number)))  # a network may change its input
    return outputs
