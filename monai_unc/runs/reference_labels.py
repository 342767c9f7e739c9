"""Reference labels, among which the masks of a run or a release must not be."""

import os
from pathlib import Path

from monai_unc.errors import UncertaintyError
from monai_unc.io.labels import Labels
from monai_unc.records.names import RELEASE_LEDGER_FILE, SET_ASIDE
from monai_unc.runs.folder import RunFolder, is_a_runs_mask
from monai_unc.runs.ledger import Owner


class ReferenceLabels(Labels):
    """The true labels that masks are measured against. No mask that a run or a release wrote is taken for one."""

    def __init__(self, source: str | os.PathLike[str]) -> None:
        super().__init__(source)
        if _is_a_release(self._folder):
            raise _no_release(self._folder)
        self._skipped_model_masks = False
        self._skipped_release: Path | None = None

    def _usable(self, candidates: list[Path]) -> list[Path]:
        releases = {path: release for path in candidates if (release := _release_of(path))}
        self._skipped_release = next(iter(releases.values()), self._skipped_release)
        usable = [path for path in candidates if path not in releases and not _is_model_output(path)]
        self._skipped_model_masks |= usable != candidates
        return usable

    def _missing(self, which: str) -> UncertaintyError:
        if self._skipped_release:
            return _no_release(self._skipped_release)
        if self._skipped_model_masks:
            return UncertaintyError(
                f"{self.source} holds a model's own masks, which are no labels; give a folder of reference labels."
            )
        return UncertaintyError(f"There is no label image for {which} in {self.source}; name each as its case.")


def _is_a_release(folder: Path) -> bool:
    """Whether a release wrote to the folder. A copy of one may lack its hidden ledger, but has its table."""
    return (folder / RELEASE_LEDGER_FILE).exists() or (folder / "released.csv").exists()


def _release_of(path: Path) -> Path | None:
    """Find the release that a file, or the file that it links to, lies in or was set aside by."""
    real = path.resolve()
    above_set_aside = [folder.parent for folder in real.parents if folder.name == SET_ASIDE]
    return next(filter(_is_a_release, [path.parent, real.parent, *above_set_aside]), None)


def _no_release(folder: Path) -> UncertaintyError:
    return UncertaintyError(
        f"{folder} is a release, whose masks are mostly the model's own; give reference labels, or leave out --labels "
        "to go by the run's review."
    )


def _is_model_output(path: Path) -> bool:
    """Whether the file is a run's mask, or a run's export for Slicer that nobody has saved again."""
    real = path.resolve()
    return is_a_runs_mask(real) or (
        real.name.endswith(".seg.nrrd") and RunFolder(real.parent.parent).owner(real) is Owner.US
    )
