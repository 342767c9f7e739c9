"""The Monte-Carlo loop. A sample is one view, one dropout draw and one fold, blended over all windows."""

import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial, reduce
from typing import Any

import numpy as np
import torch
from monai.data import MetaTensor
from torch import Tensor, nn

from monai_unc.errors import UncertaintyError
from monai_unc.sampling.accumulator import Accumulator
from monai_unc.sampling.grid import Grid
from monai_unc.sampling.pooling import EncoderPool
from monai_unc.sampling.prediction import Prediction
from monai_unc.sampling.predictor import Predictor, logits_of
from monai_unc.sampling.private_copy import evaluation_copy, private_copy
from monai_unc.sampling.recipe import Recipe
from monai_unc.sampling.replay import Replays
from monai_unc.sampling.replay_proof import ReplayProof
from monai_unc.sampling.sites import RandomInput, Site
from monai_unc.sampling.view import View
from monai_unc.sampling.wrapper import DropoutWrapper

#: Bytes of output that the draws of one view may hold at once.
DRAW_BUDGET = 2**28


@dataclass
class ImageCache:
    """What several calls of `sample` on one image and model need only once. It serves one thread.

    Attributes:
        predictor: the private copy that made the rest.
        output: the unperturbed prediction.
        replays: of the untransformed image up to the first of ``sites``, such as SAM's embedding; one for each fold.
    """

    predictor: Predictor | None = None
    output: Tensor | None = None
    sites: tuple[Site, ...] = ()
    replays: list[Replays] = field(default_factory=list)


@contextmanager
def predicting(predictor: Predictor) -> Iterator[Predictor]:
    """Yields the predictor to use: a private copy in eval mode, without gradients. The given one is not touched."""
    with torch.inference_mode(False), torch.no_grad():  # replay needs the version counters that inference mode drops
        networks = tuple(evaluation_copy(network) for network in predictor.networks)
        yield replace(predictor, networks=networks, windows=private_copy(predictor.windows))


def sample_count(predictor: Predictor, recipe: Recipe) -> int:
    return len(predictor.networks) * len(predictor.mirrors()) if recipe.reuses_members else recipe.samples


def check_recipe(predictor: Predictor, recipe: Recipe) -> None:
    """Refuse a recipe that this model cannot follow, before any scan is read."""
    if recipe.tta == "flip" and len(predictor.mirrors()) == 1:
        cause = "mirror_axes is not set" if predictor.mirror_axes is None else "the model allows no mirroring"
        raise UncertaintyError(f"tta is flip, but {cause}; use tta full or none.")
    dropout_wrapper(predictor.networks[0], recipe, None)


def check_variation(predictor: Predictor, recipe: Recipe) -> None:
    """Refuse a recipe whose samples would leave out a fold, or be all alike and so make every mask look certain."""
    folds = len(predictor.networks)
    if sample_count(predictor, recipe) < folds:
        raise UncertaintyError(
            f"samples is {recipe.samples}, so some of the {folds} folds would never be sampled; use {folds} or more."
        )
    drops = recipe.dropout == "native" or (recipe.dropout != "none" and recipe.rate > 0)
    draws_inputs = any(isinstance(each, RandomInput) for each in predictor.networks[0].modules())
    if not (folds > 1 or drops or draws_inputs or recipe.reuses_members or _views_differ(predictor, recipe)):
        raise UncertaintyError(
            "With these settings nothing varies between samples, so every mask would look certain; "
            "use dropout at a rate over 0, or tta full."
        )


def _views_differ(predictor: Predictor, recipe: Recipe) -> bool:
    image = torch.rand(1, 6, 6, 6, generator=torch.Generator().manual_seed(0))
    grid = predictor.grid(image)
    shown = (view.apply(image, grid.spacing) for view, _ in draw_views(recipe, grid))
    first = next(shown)
    return any(not torch.allclose(each, first, atol=1e-6) for each in shown)


def fft_axes(predictor: Predictor, recipe: Recipe, grid: Grid) -> tuple[int, ...]:
    """The image's axes that frequency dropout transforms."""
    if recipe.fft_axes == "all" and predictor.slice_axis is None:
        return tuple(range(len(grid.spacing)))
    return grid.plane if recipe.fft_axes == "in_plane" else grid.free_axes


def dropout_wrapper(network: nn.Module, recipe: Recipe, axes: Sequence[int] | None) -> DropoutWrapper:
    settings = {"dropout", "placement", "rate", "preserve_dc", "preserve_energy", "seed"}
    return DropoutWrapper(network, sites=recipe.sites, axes=axes, **recipe.model_dump(include=settings))


def sample(
    image: Tensor,
    predictor: Predictor,
    recipe: Recipe,
    progress: Callable[[int, int], None] | None = None,
    *,
    shared: ImageCache | None = None,
) -> Prediction:
    """Predict and sample one ``(C, *spatial)`` image.

    Statistics stay on the image's device, and windows go to the network's.

    Args:
        progress: called after each sample with the number done and the number in all.
        shared: pass the same one to each call on this image.
    """
    check_recipe(predictor, recipe)
    grid = predictor.grid(image)
    axes = predictor.window_axes(fft_axes(predictor, recipe, grid))
    shared, originals = shared or ImageCache(), predictor.networks
    with predicting(predictor) as own:
        predictor = shared.predictor = shared.predictor or own
        wrappers = [dropout_wrapper(network, recipe, axes) for network in predictor.networks]
        pool = EncoderPool(predictor.networks[0])
        voxels = (image.as_tensor() if isinstance(image, MetaTensor) else image).float()
        accumulator = Accumulator(voxels, grid.spacing, predictor, sparse=recipe.probe > 0)

        def add(probabilities: Tensor, view: View | None = None, everywhere: bool = True) -> None:
            accumulator.add(probabilities, view, everywhere=everywhere)
            if progress:
                progress(accumulator.statistics.count, sample_count(predictor, recipe))

        def new_replays() -> list[Replays]:
            sites = [[site.module for site in wrapper.sites] for wrapper in wrappers]
            return [
                Replays(network, names, ReplayProof(original, names))
                for network, names, original in zip(predictor.networks, sites, originals, strict=True)
            ]

        # Without TTA, the draws share their upstream part with the mask's own pass too.
        if not recipe.transforms() and (not shared.replays or shared.sites != wrappers[0].sites):
            shared.sites, shared.replays = wrappers[0].sites, new_replays()
        untransformed = [] if recipe.transforms() else shared.replays
        if shared.output is None or recipe.reuses_members:
            shared.output = predictor.baseline(voxels, add if recipe.reuses_members else None, pool, untransformed)
        output = shared.output
        accumulator.set_baseline(output)
        start, probed = time.perf_counter(), False
        at_once = max(DRAW_BUDGET // output.nbytes, 1)
        for view, batches in [] if recipe.reuses_members else _plan(recipe, grid, len(wrappers), at_once):
            shown = view.apply(voxels, grid.spacing)
            replays = untransformed or (new_replays() if sum(len(each) for _, each in batches) > 1 else [])
            for fold, numbers in batches:
                probed = 0 < recipe.probe <= accumulator.statistics.count
                passes = partial(_dropout_passes, wrappers[fold], replays[fold] if replays else None, numbers)
                needed = view.needed_for(voxels, grid.spacing, accumulator.region.index) if probed else None
                outputs = predictor.run(shown, wrappers[fold].network, passes, len(numbers), needed)
                for index in range(len(outputs)):
                    add(predictor.into_probabilities(outputs[index]), view, not probed)
                del outputs  # before the next are allocated
        return Prediction(
            output=output,
            region=accumulator.region,
            statistics=accumulator.statistics,
            baseline=accumulator.baseline,
            baseline_mass=accumulator.baseline_mass,
            spacing=grid.spacing,
            probed_only=1 - len(accumulator.region) / voxels[0].numel() if probed else 0.0,
            sites=wrappers[0].fired,
            seconds_per_sample=(time.perf_counter() - start) / accumulator.statistics.count,
            features=pool.features(),
        )


def _plan(recipe: Recipe, grid: Grid, folds: int, at_once: int) -> Iterator[tuple[View, list[tuple[int, list[int]]]]]:
    """Each view with its batches of samples. A batch has one fold, and the probing samples come first."""
    for view, samples in draw_views(recipe, grid):
        batches = []
        for probing, fold in itertools.product((True, False), range(folds)):
            draws = [number for number in samples if number % folds == fold and (number < recipe.probe) == probing]
            batches += [(fold, draws[start : start + at_once]) for start in range(0, len(draws), at_once)]
        yield view, batches


def draw_views(recipe: Recipe, grid: Grid) -> Iterator[tuple[View, range]]:
    """Each view, with the numbers of the samples that share it."""
    transforms = recipe.transforms()
    views = (recipe.views or recipe.samples) if transforms else 1
    for number in range(views):
        rng = np.random.default_rng(np.random.SeedSequence(recipe.seed, spawn_key=(number,)))
        view = reduce(View.then, [each.draw(rng, grid) for each in transforms], View(np.eye(len(grid.spacing))))
        yield view, range(number * recipe.samples // views, (number + 1) * recipe.samples // views)


def _dropout_passes(
    wrapper: DropoutWrapper, replays: Replays | None, samples: Sequence[int], window: Tensor, number: int
) -> list[Any]:
    passes = [partial(_dropout_pass, wrapper, (each, number)) for each in samples]
    return replays.run(passes, window, number) if replays else [each(wrapper.network, window) for each in passes]


def _dropout_pass(wrapper: DropoutWrapper, key: tuple[int, int], network: nn.Module, window: Tensor) -> Tensor:
    """The window and the output are copied, because a network may change its input, or reuse a buffer."""
    return logits_of(wrapper.draw(network, key, partial(network, window.clone()))).clone()
