"""A policy's calibration cases and thresholds in each score's own units, for showing."""

from typing import NamedTuple

import numpy as np

from monai_unc.measures.summary import SCORES
from monai_unc.policy import outliers
from monai_unc.policy.checks import run_checks
from monai_unc.policy.earlier import unfamiliarity
from monai_unc.policy.stored import FEATURES, Policy


class Scale(NamedTuple):
    """``threshold`` is None for a score that the policy does not use."""

    values: list[float]
    threshold: float | None


def scales_of(policy: Policy) -> dict[str, Scale]:
    """`judge` fits with the new case in the pool, which moves a threshold a little."""
    scored = [each for each in policy.cases if not each.empty]
    values = {name: [each.scores.get(name) for each in scored] for name in SCORES}
    if policy.shape_side:  # it checks each class, so no score of the whole case has a threshold
        *others, last = (each.evidence for each in scored if each.evidence)
        checks = run_checks(others, last, [FEATURES], is_member=True)
        distances = np.max([each.deviations for each in checks if each.kind == "unfamiliar"], axis=0).tolist()
        listed = {name: [value for value in each if value is not None] for name, each in values.items()}
        return {name: Scale(each, None) for name, each in {FEATURES: distances, **listed}.items()}
    sampled = [outliers.score_extremity(name, values[name]) for name in policy.scores if name != FEATURES]
    blocks = list(unfamiliarity(scored[:-1], scored[-1].features).values()) if FEATURES in policy.scores else []
    extremity = np.sort(np.max([np.full(len(scored), -outliers.UNDEFINED), *sampled, *blocks], axis=0))
    empty = len(policy.cases) - len(scored)
    beyond = [
        float(each) for each in extremity if outliers.p_value(each + 1e-9, extremity, empty) <= policy.false_alarm
    ]
    limit = next((each for each in beyond if abs(each) < outliers.UNDEFINED), None)
    scales = {FEATURES: Scale(np.max(blocks, axis=0).tolist(), limit) if blocks else Scale([], None)}
    for name, all_cases in values.items():
        defined = [each for each in all_cases if each is not None]
        threshold = None
        if name in policy.scores and defined and limit is not None:
            threshold = outliers.score_at(name, defined, limit)
        scales[name] = Scale(defined, threshold)
    return scales
