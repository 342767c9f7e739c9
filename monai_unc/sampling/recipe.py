"""The settings that decide how samples are drawn."""

from collections.abc import Mapping
from dataclasses import asdict, fields
from typing import Any

from pydantic import TypeAdapter, ValidationError, field_validator, model_validator

from monai_unc.errors import UncertaintyError, explain
from monai_unc.sampling.augmentations import AUGMENTATIONS, Augmentation, Flip, Rotate, Scale
from monai_unc.sampling.settings import RecipeSettings
from monai_unc.sampling.sites import Site, as_sites

_PRESETS: dict[str, tuple[type[Augmentation], ...]] = {
    "light": (Rotate, Scale),  # for two thirds of the samples; see `schedule`
    "full": (Flip, Rotate, Scale),
    "flip": (Flip,),
    "none": (),
}


class Recipe(RecipeSettings):
    """See ``docs/settings.md``. ``tta`` holds a preset's name, or each transform as MONAI's configs write it."""

    sites: list[str | Site] | None = None  # type: ignore[assignment]

    def __init__(self, **settings: Any) -> None:
        try:
            super().__init__(**settings)
        except ValidationError as error:
            raise UncertaintyError(explain(error, type(self).model_fields)) from None

    @field_validator("tta", mode="before")
    @classmethod
    def _describe_transforms(cls, tta: Any) -> Any:
        if isinstance(tta, list | tuple):
            return [_describe(_build(each)) for each in tta]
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
        return None if sites is None else [_name_or_site(each) for each in sites]

    @model_validator(mode="after")
    def _check_views(self) -> "Recipe":
        if self.views is not None and self.views > self.samples:
            raise UncertaintyError(f"views is {self.views}, but cannot exceed samples, which is {self.samples}.")
        return self

    def transforms(self) -> list[Augmentation]:
        if isinstance(self.tta, str):
            return [kind() for kind in _PRESETS[self.tta]]
        return [_build(each) for each in self.tta]

    def with_samples(self, most: int) -> "Recipe":
        """A shorter version, for a trial."""
        samples = min(self.samples, most)
        return self.model_copy(update={"samples": samples, "views": self.views and min(self.views, samples)})

    @property
    def reuses_members(self) -> bool:
        """The samples are the fold and mirror passes that the mask needs, however many those are."""
        return self.dropout == "none" and self.tta == "flip"


def _name_or_site(site: Any) -> str | Site:
    """A site without a layout is stored as its module's name, so that one recipe has one form."""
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
    """From one of our MONAI transforms in either form, or from its description in a config."""
    array_form = getattr(transform, "transform", transform)
    if isinstance(array_form, Augmentation):
        name, settings = type(array_form).__name__, asdict(array_form)
    else:
        settings = dict(transform) if isinstance(transform, Mapping) else {}
        name = str(settings.pop("_target_", "")).removeprefix("monai_unc.")
    if name not in AUGMENTATIONS:
        raise UncertaintyError(f"tta holds {transform!r}, but takes only {', '.join(AUGMENTATIONS)}.")
    valid = [field.name for field in fields(AUGMENTATIONS[name])]
    if unknown := settings.keys() - set(valid):
        raise UncertaintyError(f"{name} has no setting {min(unknown)!r}; it takes {', '.join(valid)}.")
    return AUGMENTATIONS[name](**settings)


def _describe(augmentation: Augmentation) -> dict[str, Any]:
    as_json = {name: list(value) if isinstance(value, tuple) else value for name, value in asdict(augmentation).items()}
    return {"_target_": f"monai_unc.TTA{type(augmentation).__name__}", **as_json}
