"""What a model gives for one scan."""

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from monai_unc.errors import UncertaintyError
from monai_unc.export.cases import choose_exports, export_case
from monai_unc.policy.folders import check_room_for, keep_copy
from monai_unc.policy.stored import Policy
from monai_unc.report.case import NoPictures, drawing, save_pictures
from monai_unc.runs.folder import RunFolder
from monai_unc.runs.layout import CALIBRATED_MAP
from monai_unc.runs.names import Case
from monai_unc.runs.records import CaseRecord, ModelSource, RunRecord
from monai_unc.runs.resume import admit, mask_in_the_way
from monai_unc.runs.saved import SavedMaps, write_saved
from monai_unc.scans.scan import Geometry, Scan

#: How long `Result.save` waits for another writer of the same folder.
_PATIENCE_SECONDS = 120


@dataclass(frozen=True, eq=False, repr=False)
class Result:
    """Arrays are NumPy, on the scan's grid and in nibabel's axis order. The rest is as in ``<case>.json``.

    Attributes:
        volumes: each map and last the mask (``seg``), as ``(i, j, k)`` or ``(C, i, j, k)``.
        saved, features: what goes into the ``.npz``.
        scan: only of an image that came from memory, whose pictures could not be drawn otherwise.
    """

    case: Case
    record: CaseRecord
    geometry: Geometry
    volumes: dict[str, np.ndarray]
    saved: SavedMaps
    features: dict[str, np.ndarray]
    policy: Policy | None = None
    model_source: ModelSource | None = None
    scan: Scan | None = None

    def __repr__(self) -> str:
        return f"Result(case={self.case.name!r}, status={self.status!r}, review={self.review}, reasons={self.reasons})"

    @property
    def mask(self) -> np.ndarray:
        """The model's own mask. The arrays are read-only, so that `save` writes what the model gave."""
        return self._as_in_its_file("seg")

    @property
    def maps(self) -> dict[str, np.ndarray]:
        return {name: self._as_in_its_file(name) for name in self.volumes if name != "seg"}

    @property
    def affine(self) -> np.ndarray:
        """From the arrays' indices to RAS coordinates in mm."""
        return self.geometry.affine.copy()

    @property
    def status(self) -> str:
        return self.record.status

    @property
    def review(self) -> bool | None:
        """Whether a person should look. Only a policy can say no, so without one it is true or None."""
        return self.record.review

    @property
    def unfamiliar(self) -> bool | None:
        """Whether the image differs from the calibration scans. None without a policy."""
        return self.record.unfamiliar

    @property
    def reasons(self) -> list[str]:
        return self._field("reasons")

    @property
    def findings(self) -> list[dict[str, Any]]:
        return self._field("findings")

    @property
    def regions(self) -> list[dict[str, Any]]:
        """The places to look at, the most important first."""
        return self._field("regions")

    @property
    def scores(self) -> dict[str, float | None]:
        return self._field("scores")

    @property
    def classes(self) -> dict[str, dict[str, Any]]:
        return self._field("classes")

    def _field(self, name: str) -> Any:
        return self.record.model_dump(mode="json", include={name})[name]

    def _as_in_its_file(self, name: str) -> np.ndarray:
        voxels, geometry = self.volumes[name], self.geometry
        view = np.moveaxis(voxels, 0, -1) if voxels.ndim == 4 else voxels.reshape(geometry.shape[: geometry.dims])
        view.flags.writeable = False
        return view

    def save(self, output: str | os.PathLike[str], export: str | Sequence[str] | None = None) -> Path:
        """Write the case's usual files into a run folder, which may hold other cases of the same model and settings.

        Args:
            export: as ``--export``.

        Returns:
            The case's own folder. ``monai-unc report`` adds the table and the page for all cases.
        """
        folder, record = RunFolder(Path(output)), self.record
        maps = [name for name in self.volumes if name not in ("seg", CALIBRATED_MAP)]
        run = RunRecord(
            **dict(record.provenance),
            maps=maps,
            model_source=self.model_source,
            policy_sha256=record.policy_sha256,
            exports=choose_exports(export),
        )
        with folder.locked(_PATIENCE_SECONDS):
            if self.policy:
                check_room_for(self.policy, folder)
            if refusal := mask_in_the_way(folder, self.case.name, self.volumes["seg"], record.mask_origin):
                raise UncertaintyError(refusal)
            admit(folder, run, self.case, record)
            if self.policy:
                keep_copy(self.policy, folder)
            self.write_files(folder)
            self.draw_pictures(folder)
            export_case(folder, record, folder.run_record().exports)
        return folder.path / self.case.name

    def write_files(self, folder: RunFolder) -> None:
        """Into a folder that is locked and has room for them: the maps, mask and statistics, and last the JSON."""
        name = self.case.name
        try:
            statistics = {folder.saved_file(name): partial(write_saved, saved=self.saved, features=self.features)}
            folder.save_volumes(name, self.volumes, self.geometry, self.record.mask_origin, statistics)
            folder.save(folder.record_file(name), self.record)
        except BaseException:
            folder.clear(name)
            raise

    def draw_pictures(self, folder: RunFolder, cases: int = 1) -> None:
        """The more ``cases`` share the page, the fewer slices are worth drawing."""
        with suppress(NoPictures), drawing():  # the report tries again, and says what is missing
            save_pictures(folder, self.record, self.scan or self.case, self.geometry, self.volumes, cases=cases)
