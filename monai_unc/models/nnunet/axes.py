"""Between a scan's axes and nnU-Net's, which are reoriented on request, reversed, and transposed by the plan."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import nibabel as nib
import numpy as np

from monai_unc.cases.reading import case_geometry
from monai_unc.errors import UncertaintyError
from monai_unc.measures.boxes import Box
from monai_unc.runs.names import Case
from monai_unc.scans.scan import Geometry

STORED = "stored"


def check_orientation(orientation: str | None) -> str | None:
    """``stored``, None, or three letters in upper case."""
    if orientation is None or orientation == STORED:
        return orientation
    code = str(orientation).upper()
    if len(code) != 3 or any(len(set(code) & set(pair)) != 1 for pair in ("LR", "PA", "IS")):
        raise UncertaintyError(
            f"orientation is {orientation!r}, but must be `stored` or one letter each of L/R, P/A and I/S, such as RAS."
        )
    return code


def refuse_mixed_orders(cases: Sequence[Case], earlier: Mapping[str, str]) -> None:
    """At most one of several axis orders can be the one that the model was trained on."""
    examples = dict(earlier)
    for case in cases:
        try:
            orientation = case_geometry(case).orientation
        except UncertaintyError:
            continue  # the case fails by itself later
        if orientation:
            examples.setdefault(orientation, case.name)
    if len(examples) > 1:
        listed = ", ".join(f"{name} is {orientation}" for orientation, name in examples.items())
        raise UncertaintyError(
            f"The scans are stored in different axis orders ({listed}) and an nnU-Net folder does not record the one "
            "it was trained on; pass --orientation with that order, such as RAS, or `stored` to leave them as they are."
        )


@dataclass(frozen=True)
class Axes:
    """Axis ``n`` of nnU-Net's array is axis ``order[n]`` of the scan, reversed if that is in ``flipped``."""

    geometry: Geometry
    order: tuple[int, ...]
    flipped: tuple[int, ...]

    @classmethod
    def of(cls, geometry: Geometry, orientation: str | None, transpose: Sequence[int] = (0, 1, 2)) -> "Axes":
        change = np.array([[0, 1], [1, 1], [2, 1]])
        if orientation not in (None, STORED) and geometry.dims == 3:
            target = nib.orientations.axcodes2ornt(tuple(str(orientation)))
            change = nib.orientations.ornt_transform(nib.io_orientation(geometry.affine), target)
        order = np.argsort(change[:, 0])[::-1][list(transpose)]
        return cls(geometry, tuple(order.tolist()), tuple(np.flatnonzero(change[:, 1] < 0).tolist()))

    @property
    def spacing(self) -> list[float]:
        """As nnU-Net's readers give it: they make a 2D image the one slice of a volume, 999 thick."""
        spacing = [*self.geometry.spacing[:2], self.geometry.spacing[2] if self.geometry.dims == 3 else 999.0]
        return [spacing[axis] for axis in self.order]

    def forward(self, data: np.ndarray) -> np.ndarray:
        """``(C, i, j, k)`` in nnU-Net's order."""
        flipped = np.flip(data, tuple(axis + 1 for axis in self.flipped))
        return np.ascontiguousarray(flipped.transpose(0, *(axis + 1 for axis in self.order)))

    def back(self, mask: np.ndarray) -> np.ndarray:
        return np.flip(mask.transpose(np.argsort(self.order)), self.flipped)

    def place(self, shape: Sequence[int], box: Box) -> tuple[np.ndarray, np.ndarray]:
        """Locate an array that was cropped to ``box`` and then resized to ``shape`` between its outer edges.

        Returns:
            The array's affine, and the matrix from the scan's indices to the array's.
        """
        to_scan = np.diag([0.0, 0.0, 0.0, 1.0])
        for own, (axis, side) in enumerate(zip(self.order, box, strict=True)):
            step = (side.stop - side.start) / shape[own]
            first = side.start + (step - 1) / 2
            if axis in self.flipped:
                step, first = -step, self.geometry.shape[axis] - 1 - first
            to_scan[axis, [own, 3]] = step, first
        return self.geometry.upright_affine @ to_scan, np.linalg.inv(to_scan)
