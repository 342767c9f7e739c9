"""Where a case's mask stands: what the policy, reviewers and editors have made of it since the model ran."""

from enum import StrEnum

from monai_unc.runs.folder import RunFolder
from monai_unc.runs.records import CaseRecord


class Standing(StrEnum):
    """The values are short, because a viewer's list of series shows only a description's first words."""

    NOT_FLAGGED = "Not flagged"
    NOT_CALIBRATED = "Not calibrated"
    REVIEW = "REVIEW"
    TO_EDIT = "TO EDIT"
    DISPUTED = "DISPUTED"
    REJECTED = "REJECTED"
    CORRECTED = "CORRECTED"

    @property
    def is_warning(self) -> bool:
        return self not in (Standing.NOT_FLAGGED, Standing.NOT_CALIBRATED)

    @property
    def is_doubted(self) -> bool:
        """Whether a reviewer found fault with the mask, which is still exported."""
        return self in (Standing.TO_EDIT, Standing.DISPUTED)

    @property
    def is_withdrawn(self) -> bool:
        return self in (Standing.REJECTED, Standing.CORRECTED)

    @property
    def meaning(self) -> str:
        """A clause in lower case."""
        return _MEANINGS[self]

    @property
    def headline(self) -> str:
        return f"{self}: {self.meaning}."


_MEANINGS = {
    Standing.NOT_FLAGGED: "the checks found no reason to doubt the mask",
    Standing.NOT_CALIBRATED: "no policy has judged the mask",
    Standing.REVIEW: "a person should look at the mask",
    Standing.TO_EDIT: "a reviewer has marked the mask to edit",
    Standing.DISPUTED: "the reviewers disagree about the mask",
    Standing.REJECTED: "the mask was rejected",
    Standing.CORRECTED: "the mask was corrected after the run",
}
_BY_DECISION = {"reject": Standing.REJECTED, "edit": Standing.TO_EDIT, "disputed": Standing.DISPUTED}
_BY_FLAG = {True: Standing.REVIEW, False: Standing.NOT_FLAGGED, None: Standing.NOT_CALIBRATED}


def standing_of(folder: RunFolder, record: CaseRecord) -> Standing:
    """Find the standing of a case that has not failed. Accepting a mask does not change it."""
    if folder.corrected_masks(record.case):
        return Standing.CORRECTED
    review = folder.decisions().by_case([record]).get(record.case)
    if review and review.decision in _BY_DECISION:
        return _BY_DECISION[review.decision]
    return _BY_FLAG[record.review]
