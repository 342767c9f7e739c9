"""Describing a recipe's transforms in JSON, as a MONAI config would, and building them again.

A description comes from a file that anyone may have written. So it never causes an import or an evaluation: its
``_target_`` is only looked up among our five and those of MONAI's transforms that do nothing but change an image.
MONAI is imported only if a transform is not one of ours.
"""

from collections.abc import Mapping
from dataclasses import asdict, fields
from typing import Any

from monai_unc.errors import UncertaintyError
from monai_unc.transforms.views import AUGMENTATIONS, Augmentation, Flip, Rotate, Scale, TTALight, target_of

PRESETS: dict[str, tuple[type[Augmentation], ...]] = {
    "light": (Rotate, Scale),  # on the schedule of `TTALight`
    "full": (Flip, Rotate, Scale),
    "flip": (Flip,),
    "none": (),
}


class Description(dict[str, Any]):
    """A transform's JSON description, which also holds the transform, since not all can be built from theirs.

    Attributes:
        built: an `Augmentation`, a `Foreign` transform, or a `TTALight` of those.
    """

    built: Any

    @classmethod
    def of(cls, built: Any, content: Mapping[str, Any]) -> "Description":
        """Join a transform and its description."""
        description = cls(content)
        description.built = built
        return description


def describe_tta(tta: Any) -> str | list[Description]:
    """Return the stored form of the setting ``tta``: a preset's name, or the description of each transform."""
    if isinstance(tta, str) and tta in PRESETS:
        return tta
    if not (callable(tta) or isinstance(tta, list | tuple | Mapping | TTALight)):
        raise UncertaintyError(f"tta is {tta!r}, but must be {', '.join(PRESETS)} or a list of transforms.")
    described = [_describe(transform) for transform in _listed(tta)]
    if len(described) > 1:
        _refuse_light_among(described)
    return "light" if described == [_describe(TTALight([Rotate(), Scale()]))] else described


def _listed(tta: Any) -> list[Any]:
    """List the transforms that run one after the other, which a plain `Compose` only wraps."""
    if isinstance(tta, list | tuple):
        return [transform for each in tta for transform in _listed(each)]
    if isinstance(tta, Mapping) and target_of(tta) == "Compose" and tta.keys() == {"_target_", "transforms"}:
        return _listed(tta["transforms"])
    is_compose = (type(tta).__module__, type(tta).__name__) == ("monai.transforms.compose", "Compose")
    return _listed(tta.transforms) if is_compose else [tta]


def _refuse_light_among(described: list[Description]) -> None:
    if any(isinstance(each.built, TTALight) for each in described):
        raise UncertaintyError("TTALight must be the whole of tta, so put the other transforms inside it.")


def _describe(transform: Any) -> Description:
    if isinstance(transform, Description):
        return transform
    name, settings = _name_and_settings(transform)
    if name == "TTALight" and settings.keys() == {"transforms"}:
        parts = [_describe(part) for part in _listed(settings["transforms"])]
        _refuse_light_among(parts)
        content = {"_target_": "monai_unc.TTALight", "transforms": [dict(part) for part in parts]}
        return Description.of(TTALight([part.built for part in parts]), content)
    if name in AUGMENTATIONS:
        valid = [field.name for field in fields(AUGMENTATIONS[name])]
        if unknown := settings.keys() - set(valid):
            raise UncertaintyError(f"{name} has no setting {min(unknown)!r}; it takes {', '.join(valid)}.")
        built = AUGMENTATIONS[name](**settings)
        as_json = {key: list(value) if isinstance(value, tuple) else value for key, value in asdict(built).items()}
        return Description.of(built, {"_target_": f"monai_unc.{name}", **as_json})
    from monai_unc.transforms.configs import foreign_with_config

    return Description.of(*foreign_with_config(transform))


def _name_and_settings(transform: Any) -> tuple[str, dict[str, Any]]:
    """Read a config, or one of our own classes in either form. Anything else, a subclass too, has no name."""
    if isinstance(transform, Mapping):
        settings = {key: value for key, value in transform.items() if key != "_target_"}
        if (name := target_of(transform)).removesuffix("d") in AUGMENTATIONS and name.endswith("d"):
            return name[:-1], {key: settings[key] for key in settings.keys() - {"keys", "mode", "allow_missing_keys"}}
        return name, settings
    if isinstance(transform, TTALight):
        return "TTALight", {"transforms": transform.transforms}
    array_form = getattr(transform, "transform", transform)
    is_ours = all(type(form).__module__.startswith("monai_unc.") for form in (transform, array_form))
    if is_ours and isinstance(array_form, Augmentation):
        return "TTA" + type(array_form).__name__.removeprefix("TTA"), asdict(array_form)
    return "", {}
