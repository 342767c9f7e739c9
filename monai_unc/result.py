"""What a model gives for one scan."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from monai_unc.quality.case_data import CaseData


class Result(CaseData):
    """One scan's mask, uncertainty maps, scores and review flag.

    Arrays are NumPy, on the scan's grid and in nibabel's axis order. The rest is as in ``<case>.json``.
    A `Model` makes it, so you need not.

    Args:
        case, geometry: the scan's name and files, and its grid.
        record, volumes, saved, features: the contents of the case's JSON, its images and its ``.npz``.
        policy, model_source: what judged the case, and how the model was loaded.
        scan: the voxels of an image that came from memory.
    """

    def __repr__(self) -> str:
        return f"Result(case={self.case.name!r}, status={self.status!r}, review={self.review}, reasons={self.reasons})"

    def _repr_html_(self) -> str:
        """Show the verdict and the preview in a notebook."""
        from monai_unc.review.page.notebook import as_html  # drawing is no part of a result, and is seldom asked for

        return as_html(self.record, self.scan or self.case, self.geometry, self.volumes)

    @property
    def mask(self) -> np.ndarray:
        """The model's own mask. The arrays are read-only, so that `save` writes what the model gave."""
        return self._as_in_its_file("seg")

    @property
    def maps(self) -> dict[str, np.ndarray]:
        """Each map by its name, as a read-only array. One with a volume for each class has the classes last."""
        return {name: self._as_in_its_file(name) for name in self.volumes if name != "seg"}

    @property
    def affine(self) -> np.ndarray:
        """The 4 x 4 matrix from the arrays' indices to RAS coordinates in mm."""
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
    def slices(self) -> list[dict[str, Any]]:
        """The slices to fix, the worst first."""
        return self._field("slices")

    @property
    def lesions(self) -> list[dict[str, Any]]:
        """The pieces of each class that comes in pieces, and the candidates that the mask lacks."""
        return self._field("lesions")

    @property
    def scores(self) -> dict[str, float | None]:
        return self._field("scores")

    @property
    def classes(self) -> dict[str, dict[str, Any]]:
        return self._field("classes")

    def _field(self, name: str) -> Any:
        """Return a copy of a field of the record, as plain JSON data."""
        return self.record.model_dump(mode="json", include={name})[name]

    def _as_in_its_file(self, name: str) -> np.ndarray:
        """Return a read-only view of a volume with the axes that its file has, and so with any channels last."""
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
        from monai_unc.review.writer import RunWriter  # with all that draws and exports, which takes time to import

        RunWriter(Path(output)).add_by_itself(self, export)
        return Path(output) / self.case.name
