"""The settings that decide how samples are drawn, and which view, fold and mirror each sample gets."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, fields
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
import torch
from pydantic import TypeAdapter, ValidationError, field_validator, model_validator
from torch import nn

from monai_unc.errors import UncertaintyError, explain
from monai_unc.inferers.prediction import Prediction
from monai_unc.inferers.predictor import Member, Predictor
from monai_unc.inferers.settings import RecipeSettings
from monai_unc.networks.dropout import DropoutWrapper
from monai_unc.networks.sites import RandomInput, Site, as_sites, known_blocks
from monai_unc.transforms.views import AUGMENTATIONS, Augmentation, Flip, Grid, Rotate, Scale, TTALight, View

_PRESETS: dict[str, tuple[type[Augmentation], ...]] = {
    "light": (Rotate, Scale),  # for two thirds of the samples; see `schedule`
    "full": (Flip, Rotate, Scale),
    "flip": (Flip,),
    "none": (),
}
#: Values of about 1 that differ by less than this are the same but for rounding.
_ALIKE = 1e-6
_FAINT_RATE = 1e-3


class Recipe(RecipeSettings):
    """The validated settings that decide how samples are drawn; see ``docs/settings.md``.

    ``tta`` holds a preset's name, or each transform as MONAI's configs write it.
    """

    sites: list[str | Site] | None = None  # type: ignore[assignment]

    def __init__(self, **settings: Any) -> None:
        try:
            super().__init__(**settings)
        except ValidationError as error:
            raise UncertaintyError(explain(error, type(self).model_fields)) from None

    @field_validator("tta", mode="before")
    @classmethod
    def _describe_transforms(cls, tta: Any) -> Any:
        if isinstance(tta, Mapping) and str(tta.get("_target_")).endswith("TTALight"):
            tta = TTALight(tta.get("transforms", ()))
        if isinstance(tta, TTALight) and cls._describe_transforms(tta.transforms) == [
            _describe(Rotate()),
            _describe(Scale()),
        ]:
            return "light"
        if isinstance(tta, list | tuple):
            return [_describe(_build(transform)) for transform in tta]
        if not isinstance(tta, str) or tta not in _PRESETS:
            raise UncertaintyError(f"tta is {tta!r}, but must be {', '.join(_PRESETS)} or a list of TTA transforms.")
        return tta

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

    def transforms(self) -> list[Augmentation]:
        """Build the augmentations that ``tta`` names."""
        if isinstance(self.tta, str):
            return [kind() for kind in _PRESETS[self.tta]]
        return [_build(description) for description in self.tta]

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


def _build(transform: Any) -> Augmentation:
    """Build an augmentation from one of our MONAI transforms in either form, or from its description in a config."""
    array_form = getattr(transform, "transform", transform)
    if isinstance(array_form, Augmentation):
        name, settings = type(array_form).__name__, asdict(array_form)
    else:
        settings = dict(transform) if isinstance(transform, Mapping) else {}
        name = str(settings.pop("_target_", "")).removeprefix("monai_unc.").removeprefix("transforms.")
    if name not in AUGMENTATIONS:
        raise UncertaintyError(f"tta holds {transform!r}, but takes only {', '.join(AUGMENTATIONS)}.")
    valid = [field.name for field in fields(AUGMENTATIONS[name])]
    if unknown := settings.keys() - set(valid):
        raise UncertaintyError(f"{name} has no setting {min(unknown)!r}; it takes {', '.join(valid)}.")
    return AUGMENTATIONS[name](**settings)


def _describe(augmentation: Augmentation) -> dict[str, Any]:
    """Describe an augmentation as a MONAI config would."""
    as_json = {name: list(value) if isinstance(value, tuple) else value for name, value in asdict(augmentation).items()}
    return {"_target_": f"monai_unc.TTA{type(augmentation).__name__}", **as_json}


class Draw(NamedTuple):
    """One sample: its number, which decides its dropout, and the member that runs it."""

    number: int
    member: Member


def schedule(predictor: Predictor, recipe: Recipe, grid: Grid) -> Iterator[tuple[View, list[Draw]]]:
    """Yield each view of the whole image, with the samples that share it."""
    folds = len(predictor.networks)
    upright = View(np.eye(len(grid.spacing)))

    def drawn(number: int) -> View:
        rng = np.random.default_rng(np.random.SeedSequence(recipe.seed, spawn_key=(number,)))
        return reduce(View.then, [transform.draw(rng, grid) for transform in recipe.transforms()], upright)

    if recipe.reuses_members:
        yield upright, [Draw(number, member) for number, member in enumerate(predictor.members(mirrored=True))]
    elif recipe.tta == "light":
        # Few samples scatter less if their views cancel out. So the mirrors take turns, each followed by its opposite,
        # and every other view is the inverse of the last.
        allowed = predictor.mirrors()
        mirrors = [mirror for pair in zip(allowed, reversed(allowed), strict=True) for mirror in pair]
        draws = [Draw(n, Member(n % folds, mirrors[n % len(allowed)])) for n in range(recipe.samples)]
        unmoved = max(recipe.samples // 3, 1)
        views = [(upright, draws[:unmoved])]
        for number, share in enumerate(_shares(draws[unmoved:], recipe.views)):
            view = drawn(number // 2)
            views.append((view.inverse() if number % 2 else view, share))
        yield from reversed(views) if recipe.probe else views  # moved views find more doubt, so they do the probing
    else:
        draws = [Draw(n, Member(n % folds)) for n in range(recipe.samples)]
        for number, share in enumerate(_shares(draws, recipe.views if recipe.transforms() else 1)):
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


def check_variation(predictor: Predictor, recipe: Recipe) -> None:
    """Refuse a recipe whose samples would leave out a fold, or be all alike and so make every mask look certain."""
    folds = len(predictor.networks)
    if sample_count(predictor, recipe) < folds:
        raise UncertaintyError(
            f"samples is {recipe.samples}, so some of the {folds} folds would never be sampled; use {folds} or more."
        )
    drops = recipe.dropout == "native" or (recipe.dropout != "none" and recipe.rate > 0)
    draws_inputs = any(isinstance(module, RandomInput) for module in predictor.networks[0].modules())
    if not (drops or draws_inputs or _samples_differ(predictor, recipe, (6, 6, 6))):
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
    sides = [1 if axis == predictor.slice_axis else min(side, 6) for axis, side in enumerate(shape)]
    image = torch.rand(1, *sides, generator=torch.Generator().manual_seed(0), device="cpu")
    grid = predictor.grid(image)
    folds, windows = set(), []
    for view, draws in schedule(predictor, recipe, grid):
        shown = view.apply(image, grid.spacing)[0]
        shown = shown if predictor.slice_axis is None else shown.squeeze(predictor.slice_axis)
        folds |= {draw.member.fold for draw in draws}
        windows += [shown.flip(draw.member.mirror) for draw in draws]
        if len(folds) > 1 or any(
            not torch.allclose(window, windows[0], atol=_ALIKE) for window in windows[-len(draws) :]
        ):
            return True
    return False
