"""Noticing that a run as a whole no longer looks like the calibration scans."""

from collections.abc import Sequence

from monai_unc.policy.stored import Policy
from monai_unc.runs.records import CaseRecord

_CHANCE, _FEWEST = 0.01, 5


def drift_warning(policy: Policy, records: Sequence[CaseRecord]) -> str | None:
    """A sentence, if more cases are unfamiliar than all but one in a hundred policies would find by chance.

    A policy's own rate varies with its calibration cases, so the count is beta-binomial.
    """
    judged = [each.unfamiliar for each in records if each.unfamiliar is not None]
    ranks = max(int(policy.false_alarm * (len(policy.cases) + 1)), 1)
    from scipy import stats  # this takes long to import, and a run without a policy never needs it

    chance = stats.betabinom.sf(sum(judged) - 1, len(judged), ranks, len(policy.cases) + 1 - ranks)
    if sum(judged) < _FEWEST or not chance < _CHANCE:
        return None
    return (
        f"{sum(judged)} of {len(judged)} scans are unfamiliar, far more than chance allows, so the scanner, protocol "
        "or patients have probably changed. Check some of their masks. If they are good, calibrate again with this "
        "run added: monai-unc calibrate EARLIER_RUN THIS_RUN."
    )
