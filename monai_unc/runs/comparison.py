"""Whether two runs, or a run and a policy, have the same model and recipe."""

import json
from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel

_OLD_KEY, _NEW_KEYS = "pipeline_sha256", ("network_sha256", "transforms_sha256")


def differences(before: BaseModel, now: BaseModel, *more: str) -> str:
    """Such as ``rate was 0.08 and is 0.16``, for the model, the recipe and any ``more`` fields. Empty if all agree.

    Version 0.2.0 knew a bundle by one hash, from which the two of today cannot be worked out. So every record also
    has that hash, and it decides wherever one side has nothing else.
    """
    sides = [each.model_dump(mode="json", include={"model", "recipe", _OLD_KEY, *more}) for each in (before, now)]
    by_old_key = any(_OLD_KEY in side["model"]["settings"] for side in sides)
    for side in sides:
        old_hash, settings = side.pop(_OLD_KEY), side["model"]["settings"]
        if by_old_key:
            settings.setdefault(_OLD_KEY, old_hash)
            side["model"]["settings"] = {key: value for key, value in settings.items() if key not in _NEW_KEYS}
    return "; ".join(_changes(*sides))


def _changes(before: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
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
