"""What ``monai-unc run`` and ``monai-unc demo`` do."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from monai_unc.apps.batch.loop import Batch
from monai_unc.apps.batch.watch import Inbox, Watch
from monai_unc.errors import UncertaintyError
from monai_unc.files import BUNDLES, DEMO_SCANS
from monai_unc.model import load_with_bundle
from monai_unc.models.families import AnyModel
from monai_unc.records.results import CaseRecord
from monai_unc.review.export.cases import choose_exports
from monai_unc.runs.folder import RunFolder
from monai_unc.runs.resume import recipe_of_run
from monai_unc.runs.search import find_cases


def run_batch(
    model: AnyModel,
    scans: Path,
    output: Path,
    *,
    resume: bool = False,
    overwrite: bool = False,
    retry: bool = False,
    series: Sequence[str] = (),
    export: str | Sequence[str] | None = None,
    columns: str | Sequence[str] | None = None,
    watch: float | None = None,
    **settings: Any,
) -> None:
    """Load a model and run it on the scans, as ``monai-unc run`` does.

    The settings are those of `load`. A copy of one of our bundles decides by its ``handlers`` what is written.

    Args:
        watch: go on until a signal, and take each scan once it has not changed for so many seconds. That resumes.
    """
    flags: dict[str, Any] = {
        "overwrite": overwrite,
        "retry": retry,
        "export": choose_exports(export),
        "columns": columns,
        "resume": resume or (watch is not None and not overwrite),
    }
    if watch is not None and int(os.environ.get("WORLD_SIZE", "1")) > 1:
        raise UncertaintyError("--watch runs as one process; start it without torchrun.")
    if watch is not None and settings.get("masks") is not None:
        raise UncertaintyError("--watch cannot know when a scan's mask has arrived; use --masks with --resume instead.")
    cases = find_cases(scans, output, series) if watch is None else Inbox(scans, output, series, watch)
    loaded, opened = load_with_bundle(
        model, resumed_recipe=recipe_of_run(output) if flags["resume"] else None, **settings
    )
    if isinstance(cases, Inbox):
        Watch(loaded, cases, output, opened.outputs, **flags).run()
    else:
        Batch(loaded, cases, output, opened.outputs, **flags).run()


def run_demo(output: Path) -> list[CaseRecord]:
    """Run the demo's scans and return their records. It replaces an earlier demo's results, and nobody else's."""
    folder = RunFolder(output)
    names = {case.name for case in find_cases(DEMO_SCANS)}
    earlier = filter(None, map(folder.stored_record, folder.case_names()))
    if any(record.case not in names or Path(record.source).parent.name != DEMO_SCANS.name for record in earlier):
        raise UncertaintyError(f"{output} holds results that are not the demo's; choose another folder.")
    policy = BUNDLES / "hippocampus" / "policy.json"
    run_batch(BUNDLES / "hippocampus", DEMO_SCANS, output, policy=policy, overwrite=True)
    return list(folder.records())
