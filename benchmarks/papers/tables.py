"""Result tables: intervals over patients, and CSV files."""

import csv
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from monai_unc.quality.evaluation import metrics

Row = dict[str, Any]


def interval(name: str, values: np.ndarray) -> Row:
    """The mean of one value a patient, with its 95% bootstrap interval."""
    resampled = metrics.bootstrap(lambda cases: metrics.mean(values[cases]), np.arange(len(values)))
    low, high = np.nanpercentile(resampled, [2.5, 97.5]) if np.isfinite(resampled).any() else (np.nan, np.nan)
    return {name: metrics.mean(values), f"{name}_low": low, f"{name}_high": high}


def paired(first: np.ndarray, second: np.ndarray) -> float:
    """Wilcoxon's p-value."""
    return metrics.paired_p(first, second, np.arange(len(first)))


def write_rows(path: Path, rows: Sequence[Mapping[str, Any]]) -> None:
    with path.open("w", newline="") as stream:
        writer = csv.DictWriter(stream, dict.fromkeys(key for row in rows for key in row), lineterminator="\n")
        writer.writeheader()
        for row in rows:
            writer.writerow({key: f"{value:.4g}" if isinstance(value, float) else value for key, value in row.items()})
    print(f"Wrote {path}")
