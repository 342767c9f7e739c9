"""The table of the recipe's settings. The command line, the bundles and stored records all take theirs from here.

It imports no torch, so that ``monai-unc --help`` can read it.
"""

from collections.abc import Mapping
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from monai_unc.networks.kinds import Dropout, Placement

MAX_SAMPLES = 1000
#: What ``--recipe papers`` stands for.
PAPERS = {"samples": 30, "tta": "full"}


class RecipeSettings(BaseModel):
    """The settings that decide how samples are drawn, with their defaults and limits.

    A field's description is its help on the command line; one without is set in a recipe file only.

    A record that was stored before a setting existed is taken to have its default. If those versions behaved
    otherwise, say so with ``json_schema_extra={"implied": value}``.
    """

    model_config = ConfigDict(frozen=True, strict=True, extra="forbid")

    samples: int = Field(
        default=6,
        ge=2,
        le=MAX_SAMPLES,
        description="How often the model runs under a random disturbance. Default: 6; for MedSAM 30.",
    )
    views: int | None = Field(
        default=None, ge=1, description="How many augmented views of the scan the samples share. Default: one each."
    )
    dropout: Dropout = Field(
        default="frequency", description="The kind of dropout: frequency (default), signal, native or none."
    )
    placement: Placement = Field(
        default="decoder", description="Where dropout acts: encoder, decoder (default) or global."
    )
    rate: float = Field(
        default=0.08,
        ge=0,
        lt=1,
        description="The share that dropout drops. Default: 0.08; for MedSAM 0.01.",
    )
    tta: str | list[dict[str, Any]] = Field(
        default="light",
        description="Test-time augmentation: light, full, flip or none. Default: light; for MedSAM none.",
    )
    seed: int = Field(default=0, ge=0, description="Decides every random draw. Default: 0.")
    sites: list[str | dict[str, Any]] | None = Field(
        default=None, description="The names of the modules after which dropout acts, in the place of --placement."
    )
    fft_axes: Literal["auto", "all", "in_plane"] = Field(
        default="auto", description="The axes of frequency dropout: auto (default), all or in_plane."
    )
    preserve_dc: bool = True
    preserve_energy: bool = False
    adapt_rate: bool = False


def with_implied_settings(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Complete a recipe that some version wrote out in full with the settings that were added since."""
    implied = {}
    for name, field in RecipeSettings.model_fields.items():
        stated = field.json_schema_extra if isinstance(field.json_schema_extra, dict) else {}
        implied[name] = stated.get("implied", field.default)
    return implied | dict(stored)
