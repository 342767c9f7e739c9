"""What a policy says of one case."""

from dataclasses import dataclass
from typing import NamedTuple

from monai_unc.runs.records import Agreement, Expected, Finding


class ClassVerdict(NamedTuple):
    """Each is named as its field in the class's record, and is None where the policy cannot say."""

    review: bool | None = None
    expected: Expected | None = None
    expected_agreement: Agreement | None = None


@dataclass(frozen=True)
class Verdict:
    """
    Attributes:
        review: the mask is probably bad, or cannot be judged.
        unfamiliar: the image differs from the calibration scans. None for a case that could not be read.
        scores: those that only a policy can give.
    """

    review: bool
    unfamiliar: bool | None
    findings: list[Finding]
    scores: dict[str, float | None]
    classes: dict[str, ClassVerdict]
