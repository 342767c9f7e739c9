"""What ``monai-unc run`` does."""

from pathlib import Path
from typing import Any

from monai_unc.batch.loop import Batch
from monai_unc.batch.progress import SamplingProgress
from monai_unc.batch.savers import CaseSaver, ReportSaver, ScoreTableSaver
from monai_unc.cases.find import find_cases
from monai_unc.core.loading import load_with_bundle
from monai_unc.models.families import AnyModel


def run_batch(
    model: AnyModel,
    scans: Path,
    output: Path,
    *,
    resume: bool = False,
    overwrite: bool = False,
    retry: bool = False,
    **settings: Any,
) -> None:
    """The settings are those of `load`. A copy of one of our bundles decides by its ``handlers`` what is written."""
    cases = find_cases(scans, output)
    loaded, opened = load_with_bundle(model, resuming=output if resume else None, **settings)
    observers = opened.observers or [CaseSaver(), ScoreTableSaver(), ReportSaver(), SamplingProgress()]
    Batch(loaded, cases, output, observers, resume=resume, overwrite=overwrite, retry=retry).run()
