"""``review_decisions.json``: what reviewers decided about the masks."""

from collections.abc import Iterable
from typing import Literal

from pydantic import BaseModel

from monai_unc.runs.records import CaseRecord, Record

Choice = Literal["accept", "reject", "edit"]


class Decision(BaseModel):
    """A note may stand without a decision."""

    case: str
    decision: Choice | None
    note: str


class Decisions(Record):
    """Keyed by `CaseRecord.mask_id`. A decision about a mask that was since replaced stays here, but does not apply."""

    masks: dict[str, Decision]

    def by_case(self, records: Iterable[CaseRecord]) -> dict[str, Decision]:
        return {each.case: self.masks[each.mask_id] for each in records if each.mask_id in self.masks}
