"""Where each case stands after the review: whether its mask may be used, and whether the model's mask was bad."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from monai_unc.quality.limits import Limits, Outcome
from monai_unc.records.decisions import Correction, Entry, Review
from monai_unc.records.results import CaseRecord
from monai_unc.review.corrections import correction_of
from monai_unc.runs.folder import RunFolder

CaseOutcome = Literal["accepted", "corrected", "unread", "rejected", "pending", "failed"]


@dataclass(frozen=True)
class ReviewedCase:
    """A case with what its readers have said and done.

    Attributes:
        review: about its final mask, which is the corrected one if there is one.
    """

    record: CaseRecord
    review: Review
    correction: Correction | None

    @property
    def decision(self) -> str | None:
        """The decision about the final mask. A correction supersedes the decisions that were made before it."""
        return None if self.review.is_before_correction else self.review.decision

    @property
    def first_decision(self) -> str | None:
        """The decision about the model's own mask. An unclear objection counts only if there is no other."""
        clear = [entry for entry in self.review.entries if not entry.is_unclear]
        objections = [entry for entry in self.review.entries if entry.objects]
        return Review(self.record.mask_id, clear).decision or Review(self.record.mask_id, objections).decision

    @property
    def readers(self) -> list[Entry]:
        """The decisions that are known to be about the final mask."""
        return [entry for entry in self._deciding if not entry.is_unclear]

    @property
    def _deciding(self) -> list[Entry]:
        return [] if self.review.is_before_correction else self.review.deciding

    @property
    def _unclear(self) -> list[Entry]:
        """The decisions that may be about the final mask, and on which it depends whether that may be used."""
        if any(entry.decision == "reject" for entry in self.readers):
            return []
        unclear = [entry for entry in self._deciding if entry.is_unclear]
        objections = [entry for entry in unclear if entry.objects]
        return objections if self.readers else [*self.review.doubts, *(objections if self.correction else unclear)]

    @property
    def has_unusable_correction(self) -> bool:
        return bool(self.correction and self.correction.problem) and self.decision != "reject"

    @property
    def outcome(self) -> CaseOutcome:
        if self.record.status == "failed":
            return "failed"
        if self.why_pending:
            return "pending"
        if self.decision == "reject":
            return "rejected"
        if self.correction:
            return "corrected"
        return "accepted" if self.decision == "accept" else "unread"

    @property
    def why_pending(self) -> str:
        """A sentence that says what the case waits for. It is empty if the case waits for nothing."""
        if self.record.status == "failed":
            return ""
        if self.correction and self.has_unusable_correction:
            return f"The changed mask cannot be used. {self.correction.problem}"
        if unclear := self._unclear:
            return (
                f"It is unclear which mask the decision of {unclear[0].reader_name} is about; "
                "that reader should decide again in the page."
            )
        if self.decision == "reject":
            return ""
        if self.decision == "disputed":
            return "The readers disagree."
        if self.decision == "edit":
            return "The mask is marked for editing, and has not been edited since."
        if self.record.review and not (self.decision or self.correction):
            return "The case is flagged, and has no decision."
        return ""

    def model_was_bad(self, limits: Limits) -> bool | None:
        """Tell whether the readers found the model's own mask bad. Return None if nobody has read it.

        It is bad if a reader rejected it or marked it for editing, or if its correction shows that a judged class
        broke one of the limits. If nobody decided on it, an objection to its correction counts too.
        """
        is_objected = any(entry.objects for entry in self._deciding)
        if self.first_decision != "accept" and (self.first_decision or is_objected):
            return True
        if (after := self.correction) and not after.problem:
            return any(
                limits.is_bad(
                    name, Outcome.of(after.dice[name], after.voxels[name], part.voxels, after.distance.get(name))
                )
                for name, part in self.record.judged.items()
            )
        return False if self.first_decision else None


def reviewed_cases(folder: RunFolder, records: Iterable[CaseRecord]) -> list[ReviewedCase]:
    """Read the review of these cases of a run."""
    log, cases = folder.decisions(), []
    for record in records:
        correction = correction_of(folder, record)
        cases.append(ReviewedCase(record, log.review(record, correction.mask_id if correction else None), correction))
    return cases
