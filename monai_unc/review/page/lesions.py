"""Which of a case's lesions the page lists, and how it counts them."""

from collections.abc import Mapping
from typing import Any

from monai_unc.quality.wording import percent, volume
from monai_unc.records.results import CaseRecord, LesionRecord

_MOST_LESIONS, _MOST_CANDIDATES = 30, 10


def listed_lesions(record: CaseRecord) -> list[LesionRecord]:
    """Select the lesions that the page lists: the largest of the mask, and then the most confident candidates."""
    in_mask = [lesion for lesion in record.lesions if lesion.in_mask]
    candidates = [lesion for lesion in record.lesions if not lesion.in_mask]
    in_mask.sort(key=lambda lesion: -lesion.voxels)
    candidates.sort(key=lambda lesion: -lesion.confidence)
    return [*in_mask[:_MOST_LESIONS], *candidates[:_MOST_CANDIDATES]]


def lesion_facts(record: CaseRecord, numbers: Mapping[str, int]) -> dict[str, Any]:
    """Give a case's lesions in the form that the page's script uses. ``numbers`` has each class's number."""
    listed = listed_lesions(record)
    counts = [_count(record, name) for name in dict.fromkeys(lesion.class_name for lesion in record.lesions)]
    if len(listed) < len(record.lesions):
        counts.append(f"This list has {len(listed)} of the {len(record.lesions):,} in lesions.csv.")
    return {
        "lesions": [_place(lesion, numbers[lesion.class_name]) for lesion in listed],
        "lesionCounts": " ".join(counts),
    }


def _count(record: CaseRecord, name: str) -> str:
    """Say how many pieces the mask has of a class. If the record has no count, it has at least those listed."""
    count, lead = record.classes[name].lesion_count, ""
    if count is None:
        count, lead = sum(lesion.in_mask and lesion.class_name == name for lesion in record.lesions), "at least "
    return f"The mask has {lead}{count:,} piece{'' if count == 1 else 's'} of {name}."


def _place(lesion: LesionRecord, structure: int) -> dict[str, Any]:
    name = lesion.class_name if lesion.in_mask else f"Not in the mask: {lesion.class_name}"
    return {
        "text": f"{name}, {volume(lesion)[1]}, confidence {percent(lesion.confidence)}",
        "structure": structure,
        "voxel": lesion.centre_voxel,
        "box": lesion.box,
        "isCandidate": not lesion.in_mask,
    }
