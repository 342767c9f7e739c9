"""The one step that every stored record passes through on loading."""

from typing import Any, Literal

from pydantic import BaseModel

from monai_unc.sampling.settings import with_implied_settings


def migrated(stored: dict[str, Any]) -> dict[str, Any]:
    """A record of any released version in today's form. ``stored`` stays as it is.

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
    for mask_id, kept in _DecisionsOfFormat1.model_validate(stored).masks.items():
        about = {"case": kept.case, "mask_id": mask_id, "reader": "", "time": None}
        entries += [
            about | {name: value} for name, value in (("decision", kept.decision), ("note", kept.note)) if value
        ]
    return entries
