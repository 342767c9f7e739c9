"""What the page's script shows of one case, beside its pictures."""

from typing import Any

from monai_unc.policy.wording import region_text
from monai_unc.report import colours, worklist
from monai_unc.runs.decisions import Entry
from monai_unc.runs.records import CaseRecord


def case_facts(record: CaseRecord) -> dict[str, Any]:
    """``classes`` is in the order of the outlines, and ``listed`` has their numbers with the worst first."""
    numbers = {name: number for number, name in enumerate(record.classes)}
    return {
        "case": record.case,
        "flag": worklist.flag(record),
        "verdict": worklist.verdict(record),
        "reasons": worklist.reasons(record),
        "regions": [region_text(each) for each in record.regions],
        "regionClasses": [numbers[each.class_name] for each in record.regions],
        "scores": record.scores,
        "classes": [_class_facts(record, name, number) for name, number in numbers.items()],
        "listed": [numbers[name] for name in worklist.worst_first(record)],
    }


def entry_facts(entry: Entry) -> dict[str, Any]:
    """Give an entry of the review in the form that the page's script uses, with its times in milliseconds."""
    return {
        "mask": entry.mask_id,
        "reader": entry.reader_name,
        "kind": "decision" if entry.decision else "note",
        "value": entry.decision or entry.note,
        "time": round(1000 * entry.earliest),
        "until": round(1000 * entry.latest),
        "when": entry.stated_time,
        "replaces": bool(entry.reader),
    }


def _class_facts(record: CaseRecord, name: str, number: int) -> dict[str, Any]:
    found = record.classes[name]
    facts = [worklist.volume(found)[1], *worklist.class_estimates(record, name)]
    band = {key: [round(value, 3) for value in values] for key, values in found.membership}
    return {"name": name, "colour": colours.outline_colour(number), "facts": ", ".join(facts), **band}
