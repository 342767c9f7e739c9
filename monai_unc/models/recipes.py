"""Choosing a model's recipe and maps from the user's settings and recipe files."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from monai_unc.errors import UncertaintyError
from monai_unc.files import read_json
from monai_unc.inferers.recipe import Recipe, rate_is_untried
from monai_unc.inferers.settings import MAX_SAMPLES, PAPERS
from monai_unc.models.segmenter import Segmenter
from monai_unc.records.migration import migrate, migrate_settings
from monai_unc.records.names import DEFAULT_MAPS, OPTIONAL_MAPS
from monai_unc.records.results import FORMAT_VERSION, POLICY_FORMAT, SEAL


def choose_recipe(settings: Mapping[str, Any], segmenter: Segmenter, earlier: Mapping[str, Any] | None) -> Recipe:
    """Build the recipe from its sources.

    Settings that are not None win over the recipe that ``settings["recipe"]`` names, and that over the defaults.

    Args:
        earlier: the recipe of a policy, or of a run that is resumed. It takes the defaults' place.
    """
    given = {name: value for name, value in settings.items() if value is not None}
    source = given.pop("recipe", None)
    named: dict[str, Any] = {}
    if str(source) == "papers":
        named = {name: segmenter.recipe_defaults.get(name, value) for name, value in PAPERS.items()}
    elif source is not None:
        named = read_recipe(source)
    chosen = {**(earlier or segmenter.recipe_defaults), **named, **given}
    chosen.setdefault("samples", max(Recipe().samples, len(segmenter.predictor.networks)))  # each fold gets one
    if rate_is_untried(segmenter.predictor.networks[0], chosen):
        chosen["adapt_rate"] = True
    return Recipe(**chosen)


def read_recipe(file: str | os.PathLike[str]) -> dict[str, Any]:
    """Read and check the settings in a ``recipe.json``, a run's ``run.json`` or a policy."""
    path = Path(file)
    content = read_json(path)
    if not isinstance(content, dict):
        raise UncertaintyError(f'{path} is not a recipe, which looks like {{"samples": 30, "rate": 0.08}}.')
    newest = POLICY_FORMAT if "false_alarm" in content else FORMAT_VERSION
    if (version := content.pop("format_version", FORMAT_VERSION)) not in range(1, newest + 1):
        advice = "upgrade monai-unc to open it" if isinstance(version, int) else "write it as a plain whole number"
        raise UncertaintyError(f"{path} has format_version {version!r}; {advice}.")
    content.pop(SEAL, None)
    # A tuned recipe is written out in full, like a run's. In the user's own, missing settings take the defaults.
    if content.pop("tuning", None) is not None:
        content = {"recipe": content}
    settings = migrate(content)["recipe"] if isinstance(content.get("recipe"), dict) else migrate_settings(content)
    try:
        Recipe(**{"samples": MAX_SAMPLES} | settings)  # whether there are enough for its views is checked later
    except UncertaintyError as error:
        raise UncertaintyError(f"{path}: {error}") from None
    return settings


def choose_maps(maps: str | Sequence[str] | None) -> list[str]:
    """List the two maps that every run writes, and then those that were asked for."""
    listed = maps if isinstance(maps, list | tuple) else str(maps or "").replace(",", " ").split()
    for name in listed:
        if name not in DEFAULT_MAPS + OPTIONAL_MAPS:
            raise UncertaintyError(f"maps holds {name!r}, but takes only {', '.join(OPTIONAL_MAPS)}.")
    return [*DEFAULT_MAPS, *(name for name in OPTIONAL_MAPS if name in listed)]
