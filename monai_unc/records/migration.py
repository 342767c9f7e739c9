"""Bringing a stored file of any release into today's form as it is read, so that nothing else knows its version.

A field that is merely new needs only a default in its model. What changes shape or meaning is converted here. What can
be brought up to date only by writing to a run's folder is in `review.migration`.
"""

import hashlib
import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from pydantic import BaseModel

from monai_unc.inferers.settings import with_implied_settings
from monai_unc.metrics.boxes import ClassMasks

if TYPE_CHECKING:  # these open their files through this module
    from monai_unc.records.decisions import Entry
    from monai_unc.records.results import CaseRecord
    from monai_unc.records.saved import SavedMaps

Stored = dict[str, Any]

#: The hashes of a bundle's code. A record of a release before 0.4.0 has none that today's could be compared with.
_CODE_HASHES = ("network_sha256", "transforms_sha256")
#: They only saved time, at a slight cost in accuracy.
_RETIRED_SETTINGS = ("probe", "precision")
#: The findings of the rule that policies of format 2 once followed.
_RETIRED_FINDINGS = ("low_quality", "unknown_quality", "beyond_rehearsal")
#: Releases up to 0.4.0 stored sentences that name a folder of masks as it was typed, which may be a patient's name.
_TYPED_FOLDER = r"(There is no (?:mask for it|label image for case .+?)) in .+(?=; name each)"


def migrate(stored: Stored) -> Stored:
    """Return the JSON of a run, a case or a recipe in today's form. ``stored`` stays as it is."""
    content = dict(stored)
    if isinstance(content.get("recipe"), dict):
        content["recipe"] = with_implied_settings(migrate_settings(content["recipe"]))
    if release := _part(content, "versions").get("monai-unc"):
        content = _with_todays_hashes(content, are_by_source=not re.match(r"0\.[123]\.", str(release)))
    if isinstance(content.get("provenance"), dict):
        content = _with_todays_verdict(content) | {"provenance": migrate(content["provenance"])}
        for key in ("reasons", "notes"):
            if isinstance(content.get(key), list) and all(isinstance(text, str) for text in content[key]):
                content[key] = [re.sub(_TYPED_FOLDER, r"\1 in its folder", text) for text in content[key]]
    return content


def migrate_settings(stored: Stored) -> Stored:
    """Return a recipe's settings without those that no longer exist."""
    return _without(stored, *_RETIRED_SETTINGS)


def _part(content: Any, key: str) -> Stored:
    """Return a nested object, or an empty one where a damaged file has none. The record's model then refuses it."""
    part = content.get(key) if isinstance(content, dict) else None
    return part if isinstance(part, dict) else {}


def _items(content: Stored, key: str) -> list[Stored]:
    """Return a nested list of objects, or likewise an empty one."""
    items = content.get(key)
    return items if isinstance(items, list) and all(isinstance(item, dict) for item in items) else []


def _without(content: Any, *keys: str) -> Any:
    return {key: value for key, value in content.items() if key not in keys} if isinstance(content, dict) else content


def _with_todays_hashes(content: Stored, *, are_by_source: bool) -> Stored:
    """Keep only those hashes of a bundle's code that follow its source. 0.4.0 stored these beside earlier ones."""
    model = _part(content, "model")
    settings = _without(_part(model, "settings"), "pipeline_sha256", *(() if are_by_source else _CODE_HASHES))
    for key in _CODE_HASHES:
        if by_source := settings.pop(key.replace("_", "_source_"), None):
            settings[key] = by_source
    return content | {"model": model | {"settings": settings}} if _part(model, "settings") else content


def _with_todays_verdict(case: Stored) -> Stored:
    """Mark a case's verdict as outdated if today's rules would not give it, and drop what only earlier rules said.

    Those gave an ``extremity``, or no risk. Before ``unfamiliar`` existed, a Dice was expected even without evidence.
    """
    scores, findings = _part(case, "scores"), _items(case, "findings")
    lacks_risk = scores.get("risk") is None and not any(finding.get("kind") == "not_checked" for finding in findings)
    changes: Stored = {"is_outdated": case.get("is_outdated", "extremity" in scores) or lacks_risk}
    if any(finding.get("kind") in _RETIRED_FINDINGS for finding in findings):  # ``reasons`` still has their sentences
        changes["findings"] = [found for found in findings if found.get("kind") in ("not_checked", "random_network")]
    if isinstance(share := case.get("probed_only"), float) and share:
        skipped = f"Only the first samples were drawn for {share:.0%} of the scan, where they found no doubt."
        changes |= {"notes": [*case.get("notes", []), skipped], "probed_only": 0.0}
    retired = ["expected_agreement", *(["expected"] if case.get("unfamiliar") is None else [])]
    if classes := _part(case, "classes"):
        changes["classes"] = {name: _without(found, *retired) for name, found in classes.items()}
    return case | changes


def migrate_policy(stored: Stored, fit: Callable[[Stored], Stored]) -> Stored:
    """Return the JSON of a policy in the form of format 4.

    Format 1 is the plain rule. Format 2 kept the cases' evidence as today, but had a rule of its own, so it is fitted.

    Args:
        fit: gives a policy that has evidence its fields for today's rule.
    """
    version = stored.get("format_version", 1)
    if version == 4:
        return stored
    content = _with_todays_hashes(migrate(stored), are_by_source=version == 3 or "time" in stored)
    if error_model := _part(stored, "error_model"):
        from_labels = stored.get("rehearsed_with_labels", _part(stored, "forecast").get("target") == "dice")
        content["error_model"] = error_model | {"from_labels": from_labels}
    if risk := _part(stored, "risk"):  # a limit was lowered to 0 where the model missed a class in most scans
        content["risk"] = risk | {"min_dice": {name: dice for name, dice in _part(risk, "min_dice").items() if dice}}
    elif stored.get("shape_side"):
        content |= fit(content)
    else:
        content["cases"] = [case | {"present": _classes_present(case)} for case in _items(stored, "cases")]
    return content | {"format_version": 4}


def _classes_present(case: Stored) -> dict[str, bool]:
    """Tell which classes a calibration mask had. Only a labelled one shows that, by its last predictor: its size."""
    predictors = {
        name: found.get("predictors") for name, found in _part(case, "outcomes").items() if isinstance(found, dict)
    }
    return {name: bool(values[-1]) for name, values in predictors.items() if values and isinstance(values, list)}


def migrate_arrays(arrays: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Return the arrays of a case's ``.npz`` in today's form. Format 1 held dense volumes for each class."""
    arrays = dict(arrays)
    if arrays.pop("format_version") == 1:
        volumes = {name: arrays.pop(name) for name in ("std", "one_pass_mask", "sampled_mask")}
        for number, kept in enumerate((volumes["std"] > 0) | volumes["one_pass_mask"] | volumes["sampled_mask"]):
            arrays[f"steps_{number}"] = np.diff(np.flatnonzero(kept), prepend=0)
            arrays |= {f"{name}_{number}": values[number][kept] for name, values in volumes.items()}
    return arrays


def mask_of_the_plain_pass(record: "CaseRecord", saved: "SavedMaps", shape: tuple[int, ...]) -> np.ndarray:
    """Stand in for the mask that an ``.npz`` of a release up to 0.3.0 lacks. It has no postprocessing."""
    labels = list(record.class_labels.values())
    voxels = [saved.in_scan(saved_class.voxels[saved_class.one_pass_mask], shape) for saved_class in saved.classes]
    has_joint_labels = any(len(class_labels) > 1 for class_labels in labels)
    overlap = has_joint_labels or len(np.unique(np.concatenate(voxels))) < sum(map(len, voxels))
    volumes = np.zeros((len(labels) if overlap else 1, *shape), np.uint16)
    for number, class_voxels in enumerate(voxels):
        volumes[number if overlap else 0].ravel()[class_voxels] = 1 if overlap else labels[number][0]
    return volumes if overlap else volumes[0]


def fits_unhashed_record(mask: np.ndarray, record: "CaseRecord", read_saved: Callable[[], "SavedMaps"]) -> bool:
    """Tell whether nothing speaks against this being the mask of a release up to 0.4.0, which stored no hash of it.

    The record counts each class's voxels, and the ``.npz`` has the mask wherever the model was sure.
    """
    masks = ClassMasks(mask, record.class_labels)
    if [masks.count(name) for name in masks.names] != [class_record.voxels for class_record in record.classes.values()]:
        return False
    saved, foreground = read_saved(), masks.any()
    if np.count_nonzero(foreground[saved.box]) != np.count_nonzero(foreground):
        return False
    if saved.mask is not None:
        return np.array_equal(mask.reshape(-1, *masks.shape)[:, *saved.box].ravel(), saved.mask.ravel())
    is_sure = saved.maps["one_pass"] < 0.49
    for name, saved_class in zip(masks.names, saved.classes, strict=True):
        stored = saved_class.voxels[saved_class.one_pass_mask]
        if not np.array_equal(np.flatnonzero(masks.within(name, saved.box) & is_sure), stored[is_sure.ravel()[stored]]):
            return False
    return True


def former_mask_id(record: "CaseRecord") -> str:
    """Return the id that releases up to 0.4.0 gave a case's mask. It keeps that id until its voxels are hashed."""
    sizes = [class_record.voxels for class_record in record.classes.values()]
    return "m" + hashlib.sha256(f"{record.case} {record.mask_origin} {record.status} {sizes}".encode()).hexdigest()[:15]


def migrate_entries(entries: Iterable["Entry"], record_of: Callable[[str], "CaseRecord | None"]) -> Iterator["Entry"]:
    """Give the entries about a model's mask the id that its record has today."""
    for entry in entries:
        record = record_of(entry.case) if entry.mask_id.startswith("m") else None
        is_former = record and entry.mask_id == former_mask_id(record)
        yield entry.model_copy(update={"mask_id": record.mask_id}) if record and is_former else entry


class _DecisionOfFormat1(BaseModel):
    case: str
    decision: Literal["accept", "reject", "edit"] | None
    note: str


class _DecisionsOfFormat1(BaseModel):
    masks: dict[str, _DecisionOfFormat1]


def migrate_decisions(stored: Stored) -> list[Stored] | None:
    """Convert 0.3.0's one decision and note for each mask to entries, which have no reader and no time.

    A log that already has entries gives None.
    """
    if stored.get("format_version", 1) != 1:
        return None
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

    An example is ``rate was 0.08 and is 0.16``. The text is empty if all agree. A bundle's code counts only if both
    have its hashes.
    """
    sides = [record.model_dump(mode="json", include={"model", "recipe", *more}) for record in (before, now)]
    models = [side["model"] for side in sides]
    unknown = [key for key in _CODE_HASHES if not all(key in model["settings"] for model in models)]
    for model in models:
        model["settings"] = _without(model["settings"], *unknown)
    return "; ".join(_changes(*sides))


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
