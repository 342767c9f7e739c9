"""What a forecast goes by. All of it comes with the mask's own pass, and is measured against the class's usual value,
so that one set of trees serves every class."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from monai_unc.policy import outliers
from monai_unc.policy.checks import Check


def _change(values: np.ndarray) -> float:
    """Of the new case from the median of the others; 0 where either is unknown."""
    others = values[:-1][np.isfinite(values[:-1])]
    return float(np.nan_to_num(values[-1] - np.median(others))) if len(others) else 0.0


def forecast_inputs(checks: Sequence[Check], usual: dict[str, float]) -> dict[str, np.ndarray]:
    """A row for each of these classes that the new case's mask has."""
    by_class: dict[str | None, dict[tuple[str, str | None], Check]] = defaultdict(dict)
    for check in checks:
        by_class[check.class_name][check.kind, check.measure] = check
    own = {}
    for name in (each for each in usual if each in by_class):
        found = by_class[name]
        if np.isfinite((size := found["size", None].values)[-1]):
            confidence, shape = found["unstable", "soft_dice"].values, found["shape", None].values
            own[name] = [
                _change(outliers.log_badness("soft_dice", confidence)),
                _change(shape),
                _change(np.log(size)),
                float(np.arcsinh(found["pieces", None].deviations[-1])),
                float(np.arcsinh(found["cut_off", None].deviations[-1])),
                float(np.arcsinh(max(each.deviations[-1] for (kind, _), each in found.items() if kind == "displaced"))),
            ]
    of_the_case = np.mean([row[:3] for row in own.values()], axis=0).tolist() if own else []
    return {name: np.array([*row, *of_the_case, usual[name]]) for name, row in own.items()}
