"""Records of any release: bringing them up to date on loading, and telling whether two describe the same model."""

import json
from collections.abc import Mapping
from typing import Any, Literal

from pydantic import BaseModel

from monai_unc.inferers.settings import with_implied_settings

_PIPELINE = "pipeline_sha256"
_PARTS = ("network", "transforms")


def migrated(stored: dict[str, Any]) -> dict[str, Any]:
    """Return a record of any released version in today's form. ``stored`` stays as it is.

    A field that is merely new needs only a default in its model. What changes shape or meaning is converted here.
    """
    content = dict(stored)
    if isinstance(content.get("recipe"), dict):
        content["recipe"] = with_implied_settings(content["recipe"])
    if isinstance(content.get("provenance"), dict):
        content["provenance"] = migrated(content["provenance"])
    return content


class _DecisionOfFormat1(BaseModel):
    case: str
    decision: Literal["accept", "reject", "edit"] | None
    note: str


class _DecisionsOfFormat1(BaseModel):
    masks: dict[str, _DecisionOfFormat1]


def decisions_as_entries(stored: dict[str, Any]) -> list[dict[str, Any]]:
    """Convert version 0.3.0's one decision and note for each mask to entries, which have no reader and no time."""
    entries = []
    for mask_id, review in _DecisionsOfFormat1.model_validate(stored).masks.items():
        common = {"case": review.case, "mask_id": mask_id, "reader": "", "time": None}
        if review.decision:
            entries.append(common | {"decision": review.decision})
        if review.note:
            entries.append(common | {"note": review.note})
    return entries


def differences(before: BaseModel, now: BaseModel, *more: str) -> str:
    """Describe how two records differ in their model, their recipe and any ``more`` fields.

    An example is ``rate was 0.08 and is 0.16``. The text is empty if all agree.
    """
    sides = [record.model_dump(mode="json", include={"model", "recipe", _PIPELINE, *more}) for record in (before, now)]
    _keep_shared_hashes([side["model"]["settings"] for side in sides], [side.pop(_PIPELINE) for side in sides])
    return "; ".join(_changes(*sides))


def _keep_shared_hashes(sides: list[dict[str, Any]], pipelines: list[str | None]) -> None:
    """Leave in two bundles' settings only the best hashes that both have.

    Version 0.2.0 had one hash for the whole pipeline. Version 0.3.0 had one for each part, which missed some changes
    to the bundle's own code. Neither can be converted, so a record of today holds them beside those of the source.
    """
    for part in _PARTS:
        by_source = [settings.pop(f"{part}_source_sha256", None) for settings in sides]
        if all(by_source):
            for settings, digest in zip(sides, by_source, strict=True):
                settings[f"{part}_sha256"] = digest
    if any(_PIPELINE in settings for settings in sides):
        for settings, digest in zip(sides, pipelines, strict=True):
            settings.setdefault(_PIPELINE, digest)
            for part in _PARTS:
                settings.pop(f"{part}_sha256", None)


def _changes(before: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    """Describe each value that differs between two nested mappings."""
    changes = []
    for key in dict.fromkeys([*before, *now]):
        old, new = before.get(key), now.get(key)
        if isinstance(old, dict) and isinstance(new, dict):
            changes += _changes(old, new)
        elif old != new and key.endswith("_sha256"):
            changes.append(f"the {key.removesuffix('_sha256')} changed")
        elif old != new:
            changes.append(f"{key} was {json.dumps(old)} and is {json.dumps(new)}")
    return changes
