"""The paths of each case's files in a run folder."""

from collections.abc import Iterable
from pathlib import Path

from monai_unc.records.names import CORRECTIONS_FOLDER
from monai_unc.records.results import CaseRecord


class RunLayout:
    """The paths of each case's files in a run folder. It writes nothing."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def volume_file(self, case: str, kind: str, ending: str = ".nii.gz") -> Path:
        return self.path / case / f"{case}_{kind}{ending}"

    def mask_file(self, case: str) -> Path:
        return self.volume_file(case, "seg")

    def mask_files(self, case: str) -> list[Path]:
        """List the paths of the mask and of its NRRD copy, whether or not they exist."""
        return [self.mask_file(case), *self.nrrd_copies(case, ())]

    def nrrd_copies(self, case: str, maps: Iterable[str]) -> list[Path]:
        """List the NRRD copies of the mask and maps. A case has them only where NIfTI cannot hold its scan's grid."""
        return [self.volume_file(case, kind, ".nrrd") for kind in ("seg", *maps)]

    def slicer_file(self, case: str) -> Path:
        return self.path / case / f"{case}.seg.nrrd"

    def correction_file(self, case: str) -> Path:
        return self.path / case / f"{case}_correction.json"

    def corrected_copy(self, case: str, ending: str = ".nii.gz") -> Path:
        """Return where a corrected mask is kept in the model's form. It is hidden, so that nobody edits this copy."""
        return self.path / case / f".corrected{ending}"

    def kept_correction(self, case: str, mask_id: str) -> Path:
        return self.path / case / CORRECTIONS_FOLDER / f"{mask_id}.nii.gz"

    def models_mask_copy(self, case: str, ending: str = ".nii.gz") -> Path:
        """Return where the model's own mask is put once its file was corrected in place."""
        return self.volume_file(case, "model_seg", ending)

    def record_file(self, case: str) -> Path:
        return self.path / case / f"{case}.json"

    def stored_record(self, case: str) -> CaseRecord | None:
        """Read a case's record. Return None if it is missing or damaged."""
        return CaseRecord.load_if_whole(self.record_file(case))

    def saved_file(self, case: str) -> Path:
        return self.path / case / f"{case}.npz"

    def slices_file(self, case: str) -> Path:
        return self.path / case / f"{case}_views.json"

    def preview_file(self, case: str) -> Path:
        return self.path / case / f"{case}_preview.png"

    def result_files(self, case: str, maps: Iterable[str]) -> list[Path]:
        """List the files that a case needs to be complete, unless it has failed. Its record comes first."""
        volumes = [self.volume_file(case, kind) for kind in ("seg", *maps)]
        return [self.record_file(case), self.saved_file(case), *volumes]

    def case_files(self, case: str, maps: Iterable[str]) -> list[Path]:
        """List a case's `result_files` and its pictures."""
        return [*self.result_files(case, maps), self.slices_file(case), self.preview_file(case)]
