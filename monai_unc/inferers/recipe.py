"""The settings that decide how samples are drawn, and which view, fold and mirror each sample gets."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, fields
from functools import reduce
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from pydantic import TypeAdapter, ValidationError, field_validator, model_validator
from torch import nn

from monai_unc.errors import UncertaintyError, explain
from monai_unc.inferers.prediction import Prediction
from monai_unc.inferers.predictor import Member, Predictor
from monai_unc.inferers.settings import MAX_SAMPLES, RecipeSettings
from monai_unc.networks.dropout import DropoutWrapper
from monai_unc.networks.sites import RandomInput, Site, as_sites, known_blocks
from monai_unc.transforms.descriptions import PRESETS, describe_tta
from monai_unc.transforms.views import Augmentation, Flip, Grid, View

if TYPE_CHECKING:
    from monai_unc.transforms.foreign import Chain

#: Values of about 1 that differ by less than this are the same but for rounding.
_ALIKE = 1e-6
_FAINT_RATE = 1e-3


class Recipe(RecipeSettings):
    """The validated settings that decide how samples are drawn; see ``docs/settings.md``.

    Args:
        settings: by name: ``samples``, ``views``, ``dropout``, ``placement``, ``rate``, ``tta``, ``seed``, ``sites``
            and the other fields of `RecipeSettings`. ``tta`` takes a preset's name, or any transforms or their configs.
            It then holds the name, or each transform's description as MONAI's configs write it.
    """

    sites: list[str | Site] | None = None  # type: ignore[assignment]

    def __init__(self, **settings: Any) -> None:
        try:
            super().__init__(**settings)
        except ValidationError as error:
            raise UncertaintyError(explain(error, type(self).model_fields)) from None

    @field_validator("tta", mode="wrap")
    @classmethod
    def _describe_transforms(cls, tta: Any, _validate: Any) -> Any:
        return describe_tta(tta)  # pydantic's own validation would copy each description, and so lose its transform

    @field_validator("sites", mode="before")
    @classmethod
    def _list_sites(cls, sites: Any) -> Any:
        if isinstance(sites, str):
            sites = as_sites(sites)
        if not isinstance(sites, list | tuple | None):
            raise UncertaintyError(f"sites is {sites!r}, but must be a list of module names or sites.")
        return None if sites is None else [_name_or_site(site) for site in sites]

    @model_validator(mode="after")
    def _check_views(self) -> "Recipe":
        if self.views is not None and self.views > self.samples:
            raise UncertaintyError(f"views is {self.views}, but cannot exceed samples, which is {self.samples}.")
        return self

    def transforms(self) -> list[Any]:
        """Return what draws the views: an `Augmentation` for each of our five, and a `Foreign` for any other."""
        if isinstance(self.tta, str):
            return [kind() for kind in PRESETS[self.tta]]
        built = [description.built for description in describe_tta(self.tta)]  # type: ignore[union-attr]
        return list(built[0].transforms) if self.is_light else built

    @property
    def is_light(self) -> bool:
        """Whether the samples follow the schedule of `TTALight`."""
        if isinstance(self.tta, str):
            return self.tta == "light"
        return any(description["_target_"] == "monai_unc.TTALight" for description in self.tta)

    @property
    def foreign_transforms(self) -> list[Any]:
        """The transforms that are not our own five."""
        return [transform for transform in self.transforms() if not isinstance(transform, Augmentation)]

    def with_samples(self, most: int) -> "Recipe":
        """Return a copy with at most so many samples, for a trial."""
        samples = min(self.samples, most)
        views = min(self.views, samples) if self.views else self.views
        return self.model_copy(update={"samples": samples, "views": views})

    @property
    def reuses_members(self) -> bool:
        """Whether the samples are the fold and mirror passes that the mask needs, however many those are."""
        return self.dropout == "none" and self.tta == "flip"


def _name_or_site(site: Any) -> str | Site:
    """Validate a site. One without a layout becomes its module's name, so that one recipe has one stored form."""
    if not isinstance(site, Site | Mapping):
        return as_sites([site])[0].module
    settings = asdict(site) if isinstance(site, Site) else dict(site)
    valid = [field.name for field in fields(Site)]
    if unknown := settings.keys() - set(valid):
        raise UncertaintyError(f"A site has no setting {min(unknown)!r}; it takes {', '.join(valid)}.")
    try:
        built = TypeAdapter(Site).validate_python(settings)
    except ValidationError as error:
        wrong = error.errors()[0]["loc"][0]
        raise UncertaintyError(f"sites holds {settings!r}, whose {wrong} is missing or of the wrong type.") from None
    return built.module if built == Site(built.module) else built


class Draw(NamedTuple):
    """One sample: its number, which decides its dropout, and the member that runs it."""

    number: int
    member: Member


def schedule(predictor: Predictor, recipe: Recipe, grid: Grid) -> Iterator[tuple["View | Chain", list[Draw]]]:
    """Yield each view of the whole image, with the samples that share it."""
    folds = len(predictor.networks)
    upright = View(np.eye(len(grid.spacing)))

    transforms = recipe.transforms()

    def drawn(number: int) -> "View | Chain":
        rng = np.random.default_rng(np.random.SeedSequence(recipe.seed, spawn_key=(number,)))
        steps = [transform.draw(rng, grid) for transform in transforms]
        if all(isinstance(step, View) for step in steps):
            return reduce(View.then, steps, upright)
        from monai_unc.transforms.foreign import Chain  # it imports MONAI, which our own five do not need

        return reduce(Chain.then, steps, Chain(()))

    if recipe.reuses_members:
        yield upright, [Draw(number, member) for number, member in enumerate(predictor.members(mirrored=True))]
    elif recipe.is_light:
        # Few samples scatter less if their views cancel out. So the mirrors take turns, each followed by its opposite,
        # and every other view is the inverse of the last.
        allowed = predictor.mirrors()
        mirrors = [mirror for pair in zip(allowed, reversed(allowed), strict=True) for mirror in pair]
        draws = [Draw(n, Member(n % folds, mirrors[n % len(allowed)])) for n in range(recipe.samples)]
        unmoved = max(recipe.samples // 3, 1)
        views: list[tuple[View | Chain, list[Draw]]] = [(upright, draws[:unmoved])]
        for number, share in enumerate(_shares(draws[unmoved:], recipe.views)):
            view = drawn(number // 2)
            if number % 2:  # a change of values, or a foreign transform, has no opposite and is drawn anew
                view = view.inverse() if isinstance(view, View) and not view.edits else drawn(MAX_SAMPLES + number)
            views.append((view, share))
        yield from views
    else:
        draws = [Draw(n, Member(n % folds)) for n in range(recipe.samples)]
        for number, share in enumerate(_shares(draws, recipe.views if transforms else 1)):
            yield drawn(number), share


def _shares(draws: list[Draw], views: int | None) -> list[list[Draw]]:
    """Split the draws evenly among the views. By default each draw gets a view to itself."""
    count = min(views or len(draws), len(draws))
    return [draws[number * len(draws) // count : (number + 1) * len(draws) // count] for number in range(count)]


def rate_is_untried(network: nn.Module, settings: Mapping[str, Any]) -> bool:
    """Whether dropout would go to sites that are found by watching, at a rate that nobody chose for them."""
    injected = settings.get("dropout", "frequency") in ("frequency", "signal")
    chosen = any(settings.get(name) is not None for name in ("rate", "sites", "adapt_rate"))
    return injected and not chosen and known_blocks(network) is None


def sample_count(predictor: Predictor, recipe: Recipe) -> int:
    """Return how many samples the recipe draws from this model."""
    return len(predictor.members(mirrored=True)) if recipe.reuses_members else recipe.samples


def fft_axes(predictor: Predictor, recipe: Recipe, grid: Grid) -> tuple[int, ...]:
    """Return the image's spatial axes that frequency dropout transforms."""
    if recipe.fft_axes == "all" and predictor.slice_axis is None:
        return tuple(range(len(grid.spacing)))
    return grid.plane if recipe.fft_axes == "in_plane" else grid.free_axes


def dropout_wrapper(network: nn.Module, recipe: Recipe, axes: Sequence[int] | None) -> DropoutWrapper:
    """Wrap a network in the recipe's dropout. ``axes`` are as for `DropoutWrapper`."""
    settings = {"dropout", "placement", "rate", "preserve_dc", "preserve_energy", "seed"}
    return DropoutWrapper(network, sites=recipe.sites, axes=axes, **recipe.model_dump(include=settings))


def check_recipe(predictor: Predictor, recipe: Recipe) -> None:
    """Refuse a recipe that this model cannot follow, before any scan is read."""
    if recipe.tta == "flip" and len(predictor.mirrors()) == 1:
        cause = "mirror_axes is not set" if predictor.mirror_axes is None else "the model allows no mirroring"
        raise UncertaintyError(f"tta is flip, but {cause}; use tta light, full or none.")
    dropout_wrapper(predictor.networks[0], recipe, None)
    for transform in recipe.foreign_transforms:
        transform.check(predictor.mirror_axes)


def check_variation(predictor: Predictor, recipe: Recipe) -> None:
    """Refuse a recipe whose samples would leave out a fold, or be all alike and so make every mask look certain."""
    folds = len(predictor.networks)
    if sample_count(predictor, recipe) < folds:
        raise UncertaintyError(
            f"samples is {recipe.samples}, so some of the {folds} folds would never be sampled; use {folds} or more."
        )
    drops = recipe.dropout == "native" or (recipe.dropout != "none" and recipe.rate > 0)
    draws_inputs = any(isinstance(module, RandomInput) for module in predictor.networks[0].modules())
    if not (drops or draws_inputs or recipe.foreign_transforms or _samples_differ(predictor, recipe, (6, 6, 6))):
        raise _nothing_varies(predictor, recipe)


def check_varied(predictor: Predictor, recipe: Recipe, prediction: Prediction) -> None:
    """Refuse samples that all came out alike for a cause that `check_variation` cannot see before a pass.

    Dropout may lie on a branch that never reaches the output, and a mirror on an axis that is one voxel long. Samples
    may rightly agree if the network is indifferent to their views, finds nothing, or is sure of every voxel, and
    if a faint dropout happened to drop nothing.
    """
    if recipe.dropout in ("frequency", "signal") and 0 < recipe.rate < _FAINT_RATE:
        return
    classes = [prediction.classes[channel] for channel in prediction.foreground]
    if any((found.maximum - found.minimum > _ALIKE).any() for found in classes):
        return
    has_doubt = any(found.predicted.any() and ((found.mean - 0.5).abs() < 0.49).any() for found in classes)
    if has_doubt and not _samples_differ(predictor, recipe, classes[0].voxels.shape):
        raise _nothing_varies(predictor, recipe)


def _nothing_varies(predictor: Predictor, recipe: Recipe) -> UncertaintyError:
    advice = "use dropout at a rate over 0, or tta full"
    if recipe.dropout != "none" and recipe.rate:
        advice = "the dropout does not change the network's output, so use other sites, or tta full"
    elif predictor.mirror_axes is None and any(isinstance(transform, Flip) for transform in recipe.transforms()):
        advice = f"set mirror_axes for TTAFlip, or {advice}"
    return UncertaintyError(
        f"With these settings nothing varies between samples, so every mask would look certain; {advice}."
    )


def _samples_differ(predictor: Predictor, recipe: Recipe, shape: Sequence[int]) -> bool:
    """Whether the samples differ without dropout: by fold, or by how the network gets a random image of this shape.

    A 2D network takes a volume's slices one by one, so their order changes nothing.
    """
    most = max(shape) if recipe.foreign_transforms else 6  # those may take only the image's own size
    sides = [1 if axis == predictor.slice_axis else min(side, most) for axis, side in enumerate(shape)]
    image = torch.rand(1, *sides, generator=torch.Generator().manual_seed(0), device="cpu")
    grid = predictor.grid(image)
    folds, windows = set(), []
    for view, draws in schedule(predictor, recipe, grid):
        shown = view.show(image, grid)[0][0]
        shown = shown if predictor.slice_axis is None else shown.squeeze(predictor.slice_axis)
        folds |= {draw.member.fold for draw in draws}
        windows += [shown.flip(draw.member.mirror) for draw in draws]
        if len(folds) > 1 or any(
            window.shape != windows[0].shape or not torch.allclose(window, windows[0], atol=_ALIKE)
            for window in windows[-len(draws) :]
        ):
            return True
    return False
