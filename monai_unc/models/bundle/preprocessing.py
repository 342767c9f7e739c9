"""Running a bundle's preprocessing on a scan from our reader, and undoing its spatial steps."""

import itertools
from collections.abc import Callable, Hashable, Sequence
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

import nibabel as nib
import numpy as np
import torch
from monai import transforms
from monai.data import MetaTensor, to_affine_nd
from monai.utils import MetaKeys, SpaceKeys

from monai_unc.errors import UncertaintyError, dimensions
from monai_unc.scans.limits import check_voxels
from monai_unc.scans.scan import Scan

_CHANNEL_STEPS = (
    transforms.RepeatChanneld,
    transforms.RemoveRepeatedChanneld,
    transforms.ConcatItemsd,
    transforms.Lambdad,
)


def steps_of(pipeline: Any) -> list[Any]:
    """A ``Compose``, a list, one transform or None, as a flat list."""
    if isinstance(pipeline, transforms.Compose):
        pipeline = pipeline.transforms
    if isinstance(pipeline, Sequence):
        return [step for each in pipeline for step in steps_of(each)]
    return [] if pipeline is None else [pipeline]


def _is_spatial(step: Any) -> bool:
    homes = ("monai.transforms.spatial", "monai.transforms.croppad")
    return isinstance(step, transforms.Transposed) or any(
        kind.__module__.startswith(homes) for kind in type(step).mro()
    )


@dataclass(frozen=True, eq=False)
class Preprocessed:
    """
    Attributes:
        data: the dictionary as the last step left it.
        moves: each spatial step, with what it recorded for its inverse and the affine that it left.
    """

    data: dict[Hashable, Any]
    key: Hashable
    scan_affine: np.ndarray
    moves: list[tuple[Any, list[Any], torch.Tensor]]

    @property
    def image(self) -> MetaTensor:
        return self.data[self.key]

    @property
    def from_scan(self) -> np.ndarray:
        """From the scan's voxel indices to the image's."""
        dims = self.image.ndim - 1
        image, scan = (to_affine_nd(dims, np.asarray(each)) for each in (self.image.affine, self.scan_affine))
        return np.asarray(to_affine_nd(3, np.linalg.inv(image) @ scan))

    def invert(self, prediction: torch.Tensor, *, nearest: bool) -> MetaTensor:
        """Undo the spatial steps alone. ``Invertd`` would also undo the normalisation of intensities."""
        result = MetaTensor(torch.as_tensor(prediction).as_subclass(torch.Tensor), meta=deepcopy(self.image.meta))
        for step, operations, affine in reversed(self.moves):
            operations = deepcopy(operations)
            if nearest:
                operations = transforms.convert_applied_interp_mode(operations, mode="nearest", align_corners=None)
            result.applied_operations, result.affine = operations, affine.clone()
            with transforms.allow_missing_keys_mode(step):
                result = step.inverse({self.key: result})[self.key]
        return result


class Preprocessing:
    """The bundle's own transforms, with our reader in the place of its ``LoadImaged``.

    Args:
        upright: give the transforms `Geometry.upright_affine`. ``Spacing`` shifts an oblique grid by a fraction of
            a voxel; a bundle that leaves this off gets exactly the input that it would have read itself.
    """

    def __init__(self, pipeline: Any, *, upright: bool) -> None:
        steps = steps_of(pipeline)
        if not steps or not isinstance(steps[0], transforms.LoadImaged):
            raise UncertaintyError("The bundle's preprocessing must begin with LoadImaged.")
        loader, *self.steps = steps
        self.key = "image" if "image" in loader.keys else loader.keys[0]
        self.channel_first = loader._loader.ensure_channel_first
        self.upright = upright
        self.description = [describe(step) for step in self.steps]
        #: If so, the network's channels say nothing about the file's.
        self.changes_channels = any(isinstance(step, _CHANNEL_STEPS) for step in self.steps)

    def __call__(self, scan: Scan, dims: int) -> Preprocessed:
        """``dims`` is 2 or 3: the spatial axes that the transforms expect."""
        geometry = scan.geometry
        affine = geometry.upright_affine if self.upright else geometry.affine
        if geometry.is_picture:
            affine = np.eye(4)  # as MONAI reads pictures
        voxels = torch.from_numpy(np.ascontiguousarray(scan.data)).reshape(-1, *geometry.shape[:dims])
        spatial_shape = voxels.shape[1:]
        channel_axis: float = 0
        if not self.channel_first:
            voxels, channel_axis = (voxels[0], float("nan")) if len(voxels) == 1 else (voxels.movedim(0, -1), -1)
        meta = {
            MetaKeys.ORIGINAL_CHANNEL_DIM: channel_axis,
            MetaKeys.ORIGINAL_AFFINE: affine.copy(),
            MetaKeys.SPATIAL_SHAPE: np.array(spatial_shape),
            MetaKeys.SPACE: SpaceKeys.RAS,
        }
        data: dict[Hashable, Any] = {self.key: MetaTensor(voxels, affine=torch.from_numpy(affine.copy()), meta=meta)}
        moves = []
        for step in self.steps:
            before = data[self.key]
            recorded, old_affine = len(before.applied_operations), before.affine.clone()
            _check_size(step, before)
            data = step(data)
            image = data[self.key] if isinstance(data, dict) else None
            if not isinstance(image, MetaTensor):
                raise UncertaintyError(f"The bundle's {type(step).__name__} drops the scan's geometry.")
            if _is_spatial(step):
                if isinstance(step, transforms.Transposed):
                    image.affine = _transposed(old_affine, step.transform.indices, dims)
                moves.append((step, image.applied_operations[recorded:], image.affine.clone()))
                spatial_shape = image.shape[1:]
            elif isinstance(step, transforms.Lambdad) or not type(step).__module__.startswith("monai."):
                _check_unmoved(step, before, image, dims)
        image = data[self.key]
        if image.shape[1:] != spatial_shape:
            raise UncertaintyError(
                f"The bundle's preprocessing gives shape {dimensions(image.shape)} where its spatial steps account for "
                f"channels x {dimensions(spatial_shape)}, so maps could not be laid over the scan."
            )
        return Preprocessed(data, self.key, affine, moves)


def _check_size(step: Callable[..., Any], image: MetaTensor) -> None:
    if isinstance(step, transforms.Spacingd):
        extent = nib.affines.voxel_sizes(np.asarray(image.affine))[: image.ndim - 1] * image.shape[1:]
        wanted = [*step.spacing_transform.pixdim, 0, 0]
        sizes = [
            length / to if to > 0 else size for length, to, size in zip(extent, wanted, image.shape[1:], strict=False)
        ]
        check_voxels(sizes, "at the model's spacing the scan has")


def _check_unmoved(step: Any, before: MetaTensor, after: MetaTensor, dims: int) -> None:
    """Refuse code of the bundle's own that flips or swaps axes behind the affine's back.

    Its result then resembles a flipped or transposed input more than the input as it was.
    """
    shape = after.shape[-dims:]
    if before.shape[-dims:] != shape or not torch.equal(before.affine, after.affine):
        return  # a change of shape is refused later, and a true affine is all that maps need
    old, new = (each.numpy().reshape(-1, *shape)[0] for each in (before, after))
    voxels = tuple(np.random.default_rng(0).integers(shape, size=(4096, dims)).T)
    likeness = []
    for order in itertools.permutations(range(dims)):
        for steps in itertools.product((1, -1), repeat=dims):
            moved = old.transpose(order)[tuple(slice(None, None, each) for each in steps)]
            if moved.shape == new.shape:
                with np.errstate(invalid="ignore", divide="ignore"):
                    likeness.append(abs(np.corrcoef(moved[voxels], new[voxels])[0, 1]))
    if max(likeness) > likeness[0] + 0.01:
        raise UncertaintyError(
            f"The bundle's {type(step).__name__} flips or swaps axes without recording it, so maps could not be "
            "laid over the scan; use Flipd, Orientationd or Transposed there."
        )


def _transposed(affine: torch.Tensor, indices: Sequence[int] | None, dims: int) -> torch.Tensor:
    """MONAI's ``Transpose`` leaves the affine as it was."""
    if indices is None or indices[0] != 0:
        raise UncertaintyError(
            "The bundle's Transposed moves the channel axis, so maps could not be laid over the scan."
        )
    result = affine.clone()
    result[:, :dims] = affine[:, [index - 1 for index in indices[1:]]]
    return result


def describe(value: Any, depth: int = 4) -> Any:
    """An object's class and settings as JSON values, to tell whether two runs had the same pipeline."""
    if isinstance(value, np.ndarray | np.generic | torch.Tensor):
        return value.tolist()
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, list | tuple):
        return [describe(each, depth) for each in value]
    settings = getattr(value, "__dict__", {}) if depth and not isinstance(value, type) else {}
    public = {name: describe(each, depth - 1) for name, each in settings.items() if not name.startswith("_")}
    return [getattr(value, "__name__", type(value).__name__), public]
