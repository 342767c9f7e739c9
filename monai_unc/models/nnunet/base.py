"""What nnU-Net v1 and v2 share: the `Segmenter`, cropping, and the conversion between a scan's axes and theirs."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import nibabel as nib
import numpy as np
import torch
from scipy import ndimage

from monai_unc.errors import UncertaintyError
from monai_unc.inferers.sampler import Sampler
from monai_unc.io.case import Case, case_geometry
from monai_unc.io.scan import Geometry, Scan, check_voxels
from monai_unc.metrics.boxes import Box, bounding_box, whole_grid
from monai_unc.models.nnunet.folds import V1_CHECKPOINTS, V2_CHECKPOINTS
from monai_unc.models.nnunet.inputs import TrainedRange, TrainedSpacing, refuse_other_order
from monai_unc.models.nnunet.windows import DEFAULT_STEP
from monai_unc.models.segmenter import ChannelError, Prepared, Segmenter

#: The ``orientation`` that leaves every scan in the axis order of its file.
_STORED = "stored"


def check_orientation(orientation: str | None) -> str | None:
    """Read the ``orientation`` setting: ``stored``, None, or three axis letters, which come back in upper case."""
    if orientation is None or orientation == _STORED:
        return orientation
    code = str(orientation).upper()
    if len(code) != 3 or any(len(set(code) & set(pair)) != 1 for pair in ("LR", "PA", "IS")):
        raise UncertaintyError(
            f"orientation is {orientation!r}, but must be `stored` or one letter each of L/R, P/A and I/S, such as RAS."
        )
    return code


def _refuse_mixed_orders(cases: Sequence[Case], earlier: Mapping[str, str]) -> None:
    """Refuse cases that are stored in different axis orders, as the model was trained on at most one of them."""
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
    """The permutation and flips between a scan's axes and those of nnU-Net's array.

    Axis ``n`` of nnU-Net's array is axis ``order[n]`` of the scan, reversed if that is in ``flipped``.
    """

    geometry: Geometry
    order: tuple[int, ...]
    flipped: tuple[int, ...]

    @classmethod
    def of(cls, geometry: Geometry, orientation: str | None, transpose: Sequence[int] = (0, 1, 2)) -> "Axes":
        """Turn a volume to ``orientation``, reverse its axes as nnU-Net's readers do, and apply ``transpose``."""
        change = np.array([[0, 1], [1, 1], [2, 1]])
        if orientation not in (None, _STORED) and geometry.dims == 3:
            target = nib.orientations.axcodes2ornt(tuple(str(orientation)))
            change = nib.orientations.ornt_transform(nib.io_orientation(geometry.affine), target)
        order = np.argsort(change[:, 0])[::-1][list(transpose)]
        return cls(geometry, tuple(order.tolist()), tuple(np.flatnonzero(change[:, 1] < 0).tolist()))

    @property
    def spacing(self) -> list[float]:
        """The voxel size along nnU-Net's axes. Its readers make a 2D image the one slice of a volume, 999 thick."""
        spacing = [*self.geometry.spacing[:2], self.geometry.spacing[2] if self.geometry.dims == 3 else 999.0]
        return [spacing[axis] for axis in self.order]

    def forward(self, data: np.ndarray) -> np.ndarray:
        """Bring a scan's ``(C, i, j, k)`` into nnU-Net's axis order."""
        flipped = np.flip(data, tuple(axis + 1 for axis in self.flipped))
        return np.ascontiguousarray(flipped.transpose(0, *(axis + 1 for axis in self.order)))

    def back(self, mask: np.ndarray) -> np.ndarray:
        """Bring a mask from nnU-Net's axis order back to the scan's ``(i, j, k)``."""
        return np.flip(mask.transpose(np.argsort(self.order)), self.flipped)

    def place(self, shape: Sequence[int], box: Box) -> tuple[np.ndarray, np.ndarray]:
        """Locate an array that was cropped to ``box`` and then resized to ``shape`` between its outer edges.

        Returns:
            The array's affine, and the matrix from the scan's indices to the array's.
        """
        to_scan = np.diag([0.0, 0.0, 0.0, 1.0])
        for array_axis, (scan_axis, side) in enumerate(zip(self.order, box, strict=True)):
            step = (side.stop - side.start) / shape[array_axis]
            first = side.start + (step - 1) / 2
            if scan_axis in self.flipped:
                step, first = -step, self.geometry.shape[scan_axis] - 1 - first
            to_scan[scan_axis, [array_axis, 3]] = step, first
        return self.geometry.upright_affine @ to_scan, np.linalg.inv(to_scan)


@dataclass(eq=False, kw_only=True)
class NnUNet(Segmenter):
    """An nnU-Net of either version, with the chosen folds as its networks.

    Attributes:
        channel_names: of a scan's channels, in the order that it must have them.
        channel_order: for each input of the network, the scan's channel. None where they are the same.
        checkpoint: the name of the file that was read in each fold.
        trusted_trainers: the unknown trainers that the user vouched for.
        trained_ranges: for each input of the network that is not normalised by the scan's own statistics.
        trust_intensities: a scan that does not fit those gets a note instead of failing.
        plans_sha256: of everything in the folder, beside the weights, that decides the output.
        previous: the first stage of a cascade. It runs unperturbed, and its mask is an input of this one.
        on_host: scans are preprocessed there, and not on the networks' device.
    """

    channel_names: tuple[str, ...]
    channel_order: tuple[int, ...] | None = None
    folds: list[str]
    checkpoint: str
    trusted_trainers: list[str]
    trained_ranges: dict[int, TrainedRange]
    trust_intensities: bool
    orientation: str | None
    window_step: float
    trained_spacing: TrainedSpacing
    plans_sha256: str
    previous: "NnUNet | None" = None
    on_host: bool = False
    runs_users_code = False

    @property
    def image_device(self) -> torch.device:
        return torch.device("cpu") if self.on_host else self.predictor.device

    @property
    def reorients(self) -> bool:
        return self.orientation not in (None, _STORED)

    @property
    def follows_stored_order(self) -> bool:
        return self.orientation is None

    def check_axis_orders(self, cases: Sequence[Case], earlier: Mapping[str, str]) -> None:
        if self.orientation is None:
            _refuse_mixed_orders(cases, earlier)

    def check_batch(self, cases: Sequence[Case]) -> None:
        refuse_other_order(cases, self.channel_names)

    def prepare(self, scan: Scan, case: Case) -> Prepared:
        """Fit the scan's channel order and unit of length to the model, check its intensities, and preprocess it."""
        if self.channel_order:
            scan = replace(scan, data=scan.data[list(self.channel_order)])
        for number, trained in self.trained_ranges.items():
            if misfit := trained.misfit(scan.data[number], scan.geometry.is_picture):
                channel = self.channel_order[number] if self.channel_order else number
                if len(scan.data) > 1:
                    misfit = f"in channel {channel} ({trained.name}), {misfit}"
                if not self.trust_intensities:
                    advice = "or pass --trust-intensities if the training scans were like it"
                    raise ChannelError(f"{misfit}, {advice}.", channel)
                scan.notes.append(f"The scan ran on trust, although {misfit.partition(';')[0]}.")
        return self.preprocess(self.trained_spacing.in_models_unit(scan), case)

    def prepare_on_host(self, scan: Scan, case: Case) -> Prepared:
        return replace(self, on_host=True).prepare(scan, case)  # a first stage's network still needs the GPU

    @abstractmethod
    def preprocess(self, scan: Scan, case: Case) -> Prepared:
        """Crop, normalise and resample as nnU-Net does. The scan's channels must be in the network's order."""

    def settings(self) -> dict[str, Any]:
        final = self.checkpoint in (V1_CHECKPOINTS["final"], V2_CHECKPOINTS["final"])
        unusual = {
            "checkpoint": None if final else self.checkpoint,
            "trusted_trainers": self.trusted_trainers,
            "channel_order": list(self.channel_order or ()),
            "window_step": None if self.window_step == DEFAULT_STEP else self.window_step,
        }
        return {
            "plans_sha256": self.plans_sha256,
            "folds": self.folds,
            "orientation": self.orientation,
            "mirror_axes": list(self.predictor.mirror_axes or ()),
            "classes": {kind.name: list(kind.labels) for kind in self.classes},
            "previous_stage": self.previous.record().model_dump() if self.previous else None,
            **{name: value for name, value in unusual.items() if value},
        }

    def converting(self, wanted: bool) -> Self:
        changed = super().converting(wanted)
        if self.previous:
            changed.previous = self.previous.converting(wanted)
        return changed

    def previous_mask(self, scan: Scan, case: Case) -> np.ndarray | None:
        """Run a cascade's first stage, and return its mask ``(1, i, j, k)``. None unless this is a cascade."""
        if self.previous is None:
            return None
        prepared = replace(self.previous, on_host=self.on_host).preprocess(replace(scan, notes=[]), case)
        return Sampler(prepared.image, prepared.predictor, deliver=prepared.mask_of).baseline().output[None]


def target_spacing(transposed: Axes, planned: Sequence[float]) -> list[float]:
    """Return the spacing to resample to: the plan's, where a 2D plan keeps the scan's own between slices.

    A scan whose grid would then have an impossible size is refused.
    """
    target = [transposed.spacing[0], *planned][-3:]
    extent = np.take(transposed.geometry.shape, transposed.order) * transposed.spacing
    check_voxels(extent / target, "the header's unit or voxel size may be wrong: at the model's spacing the scan has")
    if (extent / target).round().min() < 1:
        raise UncertaintyError(
            f"The scan is only {extent.min():.3g} mm across, less than one of the model's voxels; "
            "correct the unit or the voxel size in its header."
        )
    return target


def nonzero_box(data: np.ndarray) -> Box:
    """Return the box to which nnU-Net crops ``(C, z, y, x)``."""
    return bounding_box(torch.from_numpy((data != 0).any(axis=0))) or whole_grid(data.shape[1:])


def within_the_body(data: np.ndarray) -> np.ndarray:
    """Return nnU-Net's mask for normalisation, ``(1, z, y, x)``: 0 within the image, -1 in the zeros around it."""
    return ndimage.binary_fill_holes((data != 0).any(axis=0)).astype(np.int8)[None] - 1


def uncropped(labels: np.ndarray, axes: Axes, box: Box) -> np.ndarray:
    """Pad the labels of the cropped scan to the whole scan's size, both in nnU-Net's axis order."""
    sizes = np.take(axes.geometry.shape, axes.order)
    return np.pad(labels, [(side.start, size - side.stop) for side, size in zip(box, sizes, strict=True)])
