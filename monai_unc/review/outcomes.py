"""Where each case stands after the review: whether its mask may be used, and whether the model's mask was bad."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Literal

from monai_unc.records.decisions import Correction, Review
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

    @classmethod
    def of(cls, folder: RunFolder, record: CaseRecord) -> "ReviewedCase":
        return reviewed_cases(folder, [record])[0]

    @property
    def decision(self) -> str | None:
        """The decision about the final mask. A correction supersedes the decisions that were made before it."""
        return None if self.review.is_before_correction else self.review.decision

    @property
    def first_decision(self) -> str | None:
        """The decision about the model's own mask."""
        return Review(self.record.mask_id, self.review.entries).decision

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
        if self.record.status == "failed" or self.decision == "reject":
            return ""
        if self.correction and self.has_unusable_correction:
            return f"The changed mask cannot be used. {self.correction.problem}"
        if self.decision == "disputed":
            return "The readers disagree."
        if self.decision == "edit":
            return "The mask is marked for editing, and has not been edited since."
        if self.record.review and not (self.decision or self.correction):
            return "The case is flagged, and has no decision."
        return ""

    def model_was_bad(self, min_dice_of: Callable[[str], float]) -> bool | None:
        """Tell whether the readers found the model's own mask bad. Return None if nobody has read it.

        It is bad if a reader rejected it or marked it for editing, or if its correction leaves some class with a
        lower Dice than ``min_dice_of`` gives for that class's name.
        """
        if self.first_decision not in (None, "accept"):
            return True
        if self.correction and not self.correction.problem:
            return any(dice < min_dice_of(name) for name, dice in self.correction.dice.items())
        return False if self.first_decision else None


def reviewed_cases(folder: RunFolder, records: Iterable[CaseRecord]) -> list[ReviewedCase]:
    """Read the review of these cases of a run."""
    log, cases = folder.decisions(), []
    for record in records:
        correction = correction_of(folder, record)
        mask_id = correction.mask_id if correction else record.mask_id
        cases.append(ReviewedCase(record, Review(mask_id, log.standing(mask_id)), correction))
    return cases
