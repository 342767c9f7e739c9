"""Whether a mask that nobody has read may be released: only under a bound on how many such masks are bad."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from monai_unc.records.results import CaseRecord, RunRecord
from monai_unc.review.audit import Audit

Bound = Literal["policy", "audit", "unchecked"]

#: Where no policy promises a miss rate, an audit is held against this one.
_USUAL_MISS_RATE = 0.05


@dataclass(frozen=True)
class Bounds:
    """What bounds the bad masks among a run's unread ones.

    Attributes:
        cases: how many the run has.
        miss_rate: what the run's policy promises, if it promises anything for these masks.
        include_unchecked: release the masks that merely lack a bound.
    """

    run: RunRecord
    cases: int
    miss_rate: float | None
    audit: Audit | None
    include_unchecked: bool = False

    @cached_property
    def _is_contradicted(self) -> bool:
        return bool(self.audit and self.audit.contradicts(self.miss_rate or _USUAL_MISS_RATE, self.cases))

    @cached_property
    def _audit_gives_a_bound(self) -> bool:
        """An audit does once it is read, unless it found a bad mask and cannot rule out that all others are bad."""
        audit = self.audit
        if audit is None or not audit.drawn or audit.most_bad is None:
            return False
        return not audit.bad or audit.most_bad < audit.unread

    def of(self, record: CaseRecord) -> Bound | None:
        """Return what an unflagged and unread mask goes out under, or None if it is held back."""
        if self.run.is_audited(record) or self._is_contradicted:
            return None
        if self.miss_rate and record.review is False:
            return "policy"
        if self._audit_gives_a_bound:
            return "audit"
        return "unchecked" if self.include_unchecked else None

    def why_held(self, record: CaseRecord) -> str:
        """Say in one sentence why such a mask is held back, and what would free it."""
        audit = self.audit
        if self.run.is_audited(record):
            return "The audit has drawn this case; read it, and add the decision with `report --decisions`."
        if audit and self._is_contradicted:
            promise = "the policy allows" if self.miss_rate else "may go out unread"
            return (
                f"The audit found {audit.bad} of {audit.read} masks bad, which is more than {promise}; "
                "read every mask, or calibrate from this review and apply that policy."
            )
        if audit and audit.read < audit.drawn:
            step = f"read the audit's {audit.drawn - audit.read} open case(s)"
        else:
            step = f"read {'a larger' if audit and audit.drawn else 'an'} audit from `report --audit N`"
        return (
            f"Nothing bounds how many unread masks are bad; {step}, apply a policy that bounds the misses, "
            "or pass --include-unchecked."
        )

    def sentences(self, bounds: Sequence[Bound]) -> list[str]:
        """Say what the unread masks went out under, given the bound of each. An audit speaks for itself."""
        lines = []
        if self.miss_rate and "policy" in bounds:
            lines.append(
                f"{bounds.count('policy')} unread masks go out under the policy: on average, at most "
                f"{100 * self.miss_rate:g}% of scans like its calibration scans pass unflagged with a bad mask."
            )
        if "audit" in bounds:
            lines.append(f"{bounds.count('audit')} unread masks go out under the audit's bound.")
        if "unchecked" in bounds:
            lines.append(f"{bounds.count('unchecked')} unread masks go out unchecked: nothing bounds how many are bad.")
        return lines
