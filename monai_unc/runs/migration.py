"""The one step that every stored record passes through on loading."""

from typing import Any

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
