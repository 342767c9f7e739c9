"""Running the product and reading its results."""

from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np

from monai_unc.apps.batch.run import run_batch
from monai_unc.runs.folder import RunFolder


def listing(files: list[Path], path: Path) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("\n".join(["image", *(str(each.resolve()) for each in files)]) + "\n")
    return path


def run(model: str | Path, scans: Path, output: Path, **settings: Any) -> RunFolder:
    """As ``monai-unc run --resume``."""
    run_batch(model, scans, output, **{"resume": True, **settings})
    return RunFolder(output)


def written(folder: RunFolder, case: str, kind: str = "seg") -> np.ndarray:
    return np.asanyarray(nib.load(folder.volume_file(case, kind)).dataobj)


def dice(first: np.ndarray, second: np.ndarray) -> float:
    return 2 * np.sum(first & second) / (first.sum() + second.sum())
