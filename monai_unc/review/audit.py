"""The audit: a random sample of the unflagged cases, whose reading shows how many bad masks go out unread.

Every case has a seeded random number, its `RunRecord.lot`. An audit is a limit on that number, and takes in the
unflagged cases up to the limit. So it stays a random sample when it is enlarged, when cases are added, and when another
policy flags others. And all cases under the limit, flagged or not, are a fair sample of the whole run.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from monai_unc.errors import UncertaintyError
from monai_unc.quality.limits import Limits
from monai_unc.records.results import CaseRecord, RunRecord
from monai_unc.review.outcomes import ReviewedCase

#: The chance that a bound is too low.
_ALPHA = 0.05
#: The shares of bad masks that the user is told how to show.
_RATES = (0.1, 0.05, 0.02, 0.01)


def with_audit(run: RunRecord, records: Sequence[CaseRecord], size: int) -> RunRecord:
    """Enlarge a run's audit to so many cases, or to all unflagged ones. It never shrinks, as that could bias it."""
    if size < 1:
        raise UncertaintyError(f"--audit is {size}, but takes the number of unflagged cases to read, such as 60.")
    lots = sorted(run.lot(record) for record in records if not record.review)
    limit = lots[size - 1] if size < len(lots) else 1.0
    return run.model_copy(update={"audit_limit": max(limit, run.audit_limit or 0)})


def fair_sample(run: RunRecord, records: Sequence[CaseRecord]) -> list[CaseRecord]:
    """Select the cases under the audit's limit, flagged or not. Without an audit there are none.

    The case at the limit is left out, because it was chosen for being unflagged.
    """
    return [record for record in records if run.lot(record) < (run.audit_limit or 0)]


def _size_of(case: ReviewedCase) -> tuple[float, float] | None:
    """Measure a case's correction as `Audit.corrections` does. A class that the model lacked has changed by 100%."""
    if case.correction is None or case.correction.problem:
        return None
    sizes = ((part.voxels, case.correction.voxels[name]) for name, part in case.record.judged.items())
    change = max(abs(after - before) / (before or after or 1) for before, after in sizes)
    return change, min(case.correction.dice[name] for name in case.record.judged)


@dataclass(frozen=True)
class Audit:
    """The counts of an audit. All are of unflagged cases.

    Attributes:
        drawn, read, bad: the cases in the audit, those of them that were read, and those whose mask was bad.
        read_otherwise, bad_otherwise: the same for cases that someone read although they were not drawn.
        corrections: for each corrected case of the audit, its classes' largest relative change in volume and their
            lowest Dice with the model's mask.
    """

    unflagged: int
    drawn: int
    read: int
    bad: int
    read_otherwise: int = 0
    bad_otherwise: int = 0
    corrections: tuple[tuple[float, float], ...] = ()

    @classmethod
    def of(cls, run: RunRecord, cases: Sequence[ReviewedCase], limits: Limits) -> "Audit | None":
        """Count a run's audit. Return None if it has none."""
        if run.audit_limit is None:
            return None
        drawn: list[bool | None] = []
        others: list[bool | None] = []
        for case in cases:
            if not case.record.review:
                (drawn if run.is_audited(case.record) else others).append(case.model_was_bad(limits))
        return cls(
            unflagged=len(drawn) + len(others),
            drawn=len(drawn),
            read=len(drawn) - drawn.count(None),
            bad=drawn.count(True),
            read_otherwise=len(others) - others.count(None),
            bad_otherwise=others.count(True),
            corrections=tuple(size for case in cases if run.is_audited(case.record) and (size := _size_of(case))),
        )

    @property
    def unread(self) -> int:
        return self.unflagged - self.read - self.read_otherwise

    @property
    def most_bad(self) -> int | None:
        """The exact 95% upper bound on the number of bad masks among the unread cases.

        It is None until the whole audit is read, since readers may put off the very cases that are hard.
        """
        if self.read < self.drawn:
            return None
        return max(int(self._is_plausible(np.arange(self.unread + 1), self.drawn).sum()) - 1, 0)

    def contradicts(self, miss_rate: float, cases: int) -> bool:
        """Tell whether the audit has found more bad masks than chance allows, if at most this share of all ``cases``
        were unflagged and bad."""
        from scipy import stats

        share = min(miss_rate * cases / max(self.unflagged, 1), 1)
        return bool(self.bad and stats.binom.sf(self.bad - 1, self.read, share) < _ALPHA)

    def cases_to_show(self, rate: float) -> int:
        """Return the size of the audit that would bound the unread cases' share of bad masks by this rate.

        That supposes that no further bad mask turns up.
        """
        more = np.arange(self.unflagged - self.drawn - self.read_otherwise + 1)
        too_many = np.floor(rate * more[::-1] + 1e-9).astype(int) + 1
        is_shown = (too_many > more[::-1]) | ~self._is_plausible(too_many, self.drawn + more)
        return self.drawn + int(is_shown.argmax())

    def _is_plausible(self, bad_unread: np.ndarray, drawn: int | np.ndarray) -> np.ndarray:
        """Tell whether, with so many more bad masks, a draw of this size may find as few as the audit did."""
        from scipy import stats  # slow to import, and needed only by a run with an audit

        return stats.hypergeom.cdf(self.bad, self.unflagged, self.bad + self.bad_otherwise + bad_unread, drawn) > _ALPHA

    def sentences(self) -> list[str]:
        """Say what the audit has found, and what it would take to show lower rates."""
        if not self.drawn:
            return ["The audit is empty, because none of its cases is unflagged."]
        lead = f"The audit holds {self.drawn} of the {self.unflagged} unflagged cases"
        if (most_bad := self.most_bad) is None:
            so_far = f" Of the {self.read} read so far, {self.bad} had a bad mask." if self.read else ""
            return [f"{lead}, and gives a bound once the {self.drawn - self.read} still open are read.{so_far}"]
        lines = [f"{lead}, and {self.bad} of them ({self.bad / self.drawn:.1%}) had a bad mask."]
        if self.corrections:
            changes, dice = zip(*self.corrections, strict=True)
            lines.append(
                f"Readers corrected {len(changes)} of them, which changed a structure's volume by up to "
                f"{max(changes):.0%}, and left it a Dice of at least {min(dice):.2f} with the model's mask."
            )
        if not self.unread:
            return [*lines, "No unflagged case is left unread."]
        bound = most_bad / self.unread
        lines.append(
            f"With 95% confidence, at most {most_bad} of the {self.unread} unread ones ({bound:.1%}) have a bad mask."
        )
        lowest_rates = {self.cases_to_show(rate): rate for rate in _RATES if rate < bound}
        steps = [f"{size - self.drawn} more for {rate:.0%} (--audit {size})" for size, rate in lowest_rates.items()]
        if steps:
            lines.append(f"To show a lower share, and if no other mask is bad, read {', '.join(steps)}.")
        return lines
