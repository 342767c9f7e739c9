"""Running a bundle's preprocessing on a scan, and its postprocessing, which gives the delivered mask."""

import re
from collections.abc import Callable, Collection, Hashable, Sequence
from contextlib import nullcontext
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np
import torch
from monai import transforms
from monai.data import MetaTensor, to_affine_nd
from monai.utils import ImageMetaKey, MetaKeys, SpaceKeys

from monai_unc.errors import UncertaintyError, dimensions
from monai_unc.io.scan import Scan, check_voxels
from monai_unc.metrics.statistics import Activation, hard_masks
from monai_unc.models.bundle.reader import ArrayLayout, Reader, check_unmoved

#: The keys under which MONAI's evaluators take the network's input and put its output.
_IMAGE = "image"
_PRED = "pred"
#: The keys under which bundles load a reference mask.
_TRUTH_KEYS = ("label", "labels", "seg", "segmentation", "gt")
#: Steps that may change the number of channels.
_CHANNEL_STEPS = (
    transforms.RepeatChanneld,
    transforms.RemoveRepeatedChanneld,
    transforms.ConcatItemsd,
    transforms.Lambdad,
)


def steps_of(pipeline: Any) -> list[Any]:
    """Flatten a ``Compose``, a list, one transform or None into a list of transforms."""
    if isinstance(pipeline, transforms.Compose):
        pipeline = pipeline.transforms
    if isinstance(pipeline, Sequence):
        return [step for part in pipeline for step in steps_of(part)]
    return [] if pipeline is None else [pipeline]


def _is_spatial(step: Any) -> bool:
    """Whether the step is one of MONAI's that resample, reorient, crop or pad, or derives from one."""
    modules = ("monai.transforms.spatial", "monai.transforms.croppad")
    return isinstance(step, transforms.Transposed) or any(
        kind.__module__.startswith(modules) for kind in type(step).mro()
    )


def _is_foreign(step: Any) -> bool:
    """Whether the step runs code whose effect on axes is unknown."""
    return isinstance(step, transforms.Lambdad) or not type(step).__module__.startswith("monai.")


def _apply_step(step: Any, data: dict[Hashable, Any], absent: Collection[Hashable]) -> Any:
    """Run a step without the ``absent`` keys, under which the bundle would have loaded a label."""
    skips = isinstance(step, transforms.MapTransform) and any(key in absent for key in getattr(step, "keys", ()))
    try:
        with transforms.allow_missing_keys_mode(step) if skips else nullcontext():
            return step(data)
    except KeyError as error:
        wanted = re.sub(r"^Key `(.*?)`.*", r"\1", str(error.args[0])) if error.args else "more"
        raise UncertaintyError(
            f"The bundle's {type(step).__name__} needs `{wanted}` beside the scan; use a bundle that takes scans alone."
        ) from error


@dataclass(frozen=True, eq=False)
class Preprocessed:
    """A scan after a bundle's preprocessing, with what is needed to bring a prediction back to its grid.

    Attributes:
        data: the dictionary as the last step left it, but on the host, where the postprocessing gets the logits too.
        key: the image's, in ``data``.
        absent: the keys of labels that the bundle would have loaded.
        layout: how the reader arranged the scan.
        moves: each spatial step, with the image's key, what it recorded for its inverse and the affine that it left.
    """

    data: dict[Hashable, Any]
    key: Hashable
    absent: tuple[Hashable, ...]
    layout: ArrayLayout
    moves: list[tuple[Any, Hashable, list[Any], torch.Tensor]]

    @property
    def image(self) -> MetaTensor:
        return self.data[self.key]

    @property
    def from_scan(self) -> np.ndarray:
        """The 4 x 4 matrix from the scan's voxel indices to the image's."""
        dims = self.image.ndim - 1
        image, read = (to_affine_nd(dims, np.asarray(affine)) for affine in (self.image.affine, self.layout.affine))
        return np.asarray(to_affine_nd(3, np.linalg.inv(image) @ read)) @ self.layout.from_scan

    @property
    def network_input(self) -> MetaTensor:
        """The image in float32 on the CPU, with an affine that gives the true spacing."""
        image: Any = self.image.to("cpu", torch.float32)
        if self.layout.reversed:
            image = MetaTensor(image.as_tensor(), affine=self.layout.affine @ np.linalg.inv(self.from_scan))
        return image

    def invert(self, prediction: torch.Tensor, *, nearest: bool) -> MetaTensor:
        """Undo the spatial steps alone. ``Invertd`` would also undo the normalisation of intensities."""
        result = MetaTensor(torch.as_tensor(prediction).as_subclass(torch.Tensor), meta=deepcopy(self.image.meta))
        for step, key, operations, affine in reversed(self.moves):
            operations = deepcopy(operations)
            if nearest:
                operations = transforms.convert_applied_interp_mode(operations, mode="nearest", align_corners=None)
            result.applied_operations, result.affine = operations, affine.clone()
            with transforms.allow_missing_keys_mode(step):
                result = step.inverse({key: result})[key]
        return result


class Preprocessing:
    """The bundle's own transforms, with our reader in the place of its ``LoadImaged``.

    Args:
        upright: give the transforms `Geometry.upright_affine`. ``Spacing`` shifts an oblique grid by a fraction of
            a voxel; a bundle that leaves this off gets exactly the input that it would have read itself.

    Attributes:
        keys: under which the scan is loaded: whole, or with several keys one channel for each.
    """

    def __init__(self, pipeline: Any, *, upright: bool) -> None:
        steps = steps_of(pipeline)
        if not steps or not isinstance(steps[0], transforms.LoadImaged):
            raise UncertaintyError(
                "The bundle's preprocessing does not begin with LoadImaged, so its way of reading scans is unknown; "
                "make that its first step."
            )
        self._loader, *self.steps = steps
        self.reader = Reader(self._loader)
        self.upright = upright
        loaded = list(self._loader.keys)
        for step in self.steps:
            if isinstance(step, transforms.LoadImaged):
                if any(key not in _TRUTH_KEYS for key in step.keys):
                    raise UncertaintyError("The bundle has several LoadImaged; list all their keys in the first.")
                loaded += step.keys
        self.keys = [key for key in loaded if key not in _TRUTH_KEYS] or loaded[:1]
        merges = any(isinstance(step, transforms.ConcatItemsd) for step in self.steps)
        if not self._loader.allow_missing_keys:  # the bundle's own code may merge them too
            merges |= any(not type(step).__module__.startswith("monai.") for step in self.steps)
        if _IMAGE in self.keys and not merges:
            self.keys = [_IMAGE]
        self._absent = tuple(key for key in loaded if key not in self.keys)
        #: If so, the network's channels say nothing about the file's.
        self.changes_channels = any(
            isinstance(step, _CHANNEL_STEPS) or type(step).__module__.startswith("monai.apps.") for step in self.steps
        )

    def __call__(self, scan: Scan, files: Sequence[Path], dims: int) -> Preprocessed:
        """Run the transforms on a scan, and record its spatial steps. They expect ``dims`` spatial axes, 2 or 3."""
        geometry = scan.geometry
        voxels, layout = self.reader(scan, files, geometry.upright_affine if self.upright else geometry.affine, dims)
        data = self._load(voxels, layout, files)
        key = _IMAGE if _IMAGE in self.keys else self.keys[0]
        spatial_shape: Sequence[int] = voxels.shape[1:]
        moves = []
        for number, step in enumerate(self.steps):
            before = data[key]
            recorded = len(before.applied_operations)
            old_affine = before.affine.clone()
            _check_size(step, before)
            data = _apply_step(step, data, self._absent)
            image: Any = None
            if isinstance(data, dict):
                key = _IMAGE if _IMAGE in data else key
                image = data.get(key)
            bare = isinstance(image, np.ndarray | torch.Tensor) and not isinstance(image, MetaTensor)
            # Without the geometry, the bundle's own later spatial steps would act on another grid than ours.
            if bare and image.shape[1:] == spatial_shape and not any(map(_is_spatial, self.steps[number:])):
                image = data[key] = MetaTensor(image).copy_meta_from(before)
            if not isinstance(image, MetaTensor):
                raise UncertaintyError(
                    f"The bundle's {type(step).__name__} drops the scan's geometry; make it return a MetaTensor."
                )
            if _is_spatial(step) and key in getattr(step, "keys", [key]):
                if isinstance(step, transforms.Transposed):
                    image.affine = _transposed(old_affine, step.transform.indices, dims)
                moves.append((step, key, image.applied_operations[recorded:], image.affine.clone()))
                spatial_shape = image.shape[1:]
            elif _is_foreign(step):
                _check_unmoved(step, before, image, dims)
        image = data[key]
        if image.shape[1:] != spatial_shape:
            raise UncertaintyError(
                f"The bundle's preprocessing gives shape {dimensions(image.shape)} where its spatial steps account for "
                f"channels x {dimensions(spatial_shape)}, so maps could not be laid over the scan."
            )
        data = {name: value.cpu() if isinstance(value, torch.Tensor) else value for name, value in data.items()}
        return Preprocessed(data, key, self._absent, layout, moves)

    def _load(self, voxels: np.ndarray, layout: ArrayLayout, files: Sequence[Path]) -> dict[Hashable, Any]:
        """Build the dictionary that ``LoadImaged`` would give."""
        loader = self._loader
        data: dict[Hashable, Any] = {}
        stacked = len(files) > len(self.keys)
        for number, (key, channels) in enumerate(zip(self.keys, np.split(voxels, len(self.keys)), strict=True)):
            axis = self._channel_axis(key, len(channels), stacked=stacked)
            meta = {
                MetaKeys.ORIGINAL_CHANNEL_DIM: float("nan") if axis is None else axis,
                MetaKeys.ORIGINAL_AFFINE: layout.affine.copy(),
                MetaKeys.SPATIAL_SHAPE: np.array(voxels.shape[1:]),
                MetaKeys.SPACE: SpaceKeys.LPS if layout.lps else SpaceKeys.RAS,
                ImageMetaKey.FILENAME_OR_OBJ: str(files[number % len(files)]) if files else "",
            }
            tensor = torch.from_numpy(channels[0] if axis is None else np.moveaxis(channels, 0, axis))
            image = MetaTensor(tensor, affine=torch.from_numpy(layout.affine.copy()), meta=meta)
            data[key] = image
            if not loader._loader.image_only:
                place = loader.keys.index(key)
                data[loader.meta_keys[place] or f"{key}_{loader.meta_key_postfix[place]}"] = image.meta
        return data

    def _channel_axis(self, key: Hashable, channels: int, *, stacked: bool) -> int | None:
        """Return the axis on which the steps expect the channels, or None if they expect no such axis.

        MONAI puts the channels of several files first, and those of one file last.
        """
        if self._loader._loader.ensure_channel_first:
            return 0
        as_read = None if channels == 1 else (0 if stacked else -1)
        for step in self.steps:
            if isinstance(step, transforms.EnsureChannelFirstd) and key in step.keys:
                stated = step.adjuster.input_channel_dim
                return (-1 if stated else 0) if isinstance(stated, int) else as_read
        return as_read if any(map(_is_foreign, self.steps)) else 0


def _check_size(step: Callable[..., Any], image: MetaTensor) -> None:
    """Refuse, before it runs, a ``Spacingd`` that would give too many voxels."""
    if isinstance(step, transforms.Spacingd):
        extent = nib.affines.voxel_sizes(np.asarray(image.affine))[: image.ndim - 1] * image.shape[1:]
        wanted = [*step.spacing_transform.pixdim, 0, 0]
        sizes = [
            length / spacing if spacing > 0 else size
            for length, spacing, size in zip(extent, wanted, image.shape[1:], strict=False)
        ]
        check_voxels(sizes, "at the model's spacing the scan has")


def _check_unmoved(step: Any, before: MetaTensor, after: MetaTensor, dims: int) -> None:
    """Refuse a step that flips or swaps axes while it keeps the shape and the affine.

    A change of shape is refused later, and a true affine is all that maps need.
    """
    if before.shape[-dims:] == after.shape[-dims:] and torch.equal(before.affine, after.affine):
        check_unmoved(type(step).__name__, before.cpu().numpy(), after.cpu().numpy(), dims)


def _transposed(affine: torch.Tensor, indices: Sequence[int] | None, dims: int) -> torch.Tensor:
    """Return the affine after a ``Transpose``, which MONAI itself leaves as it was."""
    if indices is None or indices[0] != 0:
        raise UncertaintyError(
            "The bundle's Transposed moves the channel axis, so maps could not be laid over the scan."
        )
    result = affine.clone()
    result[:, :dims] = affine[:, [index - 1 for index in indices[1:]]]
    return result


class Postprocessing:
    """The bundle's own transforms, less its savers, and with an ``Invertd`` that undoes spatial steps only."""

    def __init__(self, pipeline: Any, activation: Activation | None) -> None:
        savers = (transforms.SaveImaged, transforms.SaveClassificationd)
        self.steps = [step for step in steps_of(pipeline) if not isinstance(step, savers)]
        self.activation = activation or self._find_activation()
        self.renumbers = any(isinstance(step, transforms.MapLabelValued) for step in self.steps)

    def _is_switched_on(self, kind: type, name: str) -> bool:
        """Whether a step of this kind has the named switch on for the prediction."""
        steps: list[Any] = [step for step in self.steps if isinstance(step, kind)]
        return any(getattr(step, name)[step.keys.index(_PRED)] for step in steps if _PRED in step.keys)

    def _find_activation(self) -> Activation:
        if self._is_switched_on(transforms.Activationsd, "sigmoid"):
            return "sigmoid"
        if self._is_switched_on(transforms.Activationsd, "softmax") or self._is_switched_on(
            transforms.AsDiscreted, "argmax"
        ):
            return "softmax"
        raise UncertaintyError(
            "The bundle's postprocessing does not show whether its outputs are softmax or sigmoid; set `activation`."
        )

    def __call__(self, logits: torch.Tensor, source: Preprocessed) -> np.ndarray:
        """Return labels ``(*spatial)`` on the scan's grid, or ``(C, *spatial)`` for several sigmoid channels.

        The steps may change the logits.
        """
        data = {**source.data, _PRED: MetaTensor(logits.cpu()).copy_meta_from(source.image)}
        inverted = False
        for step in self.steps:
            if not isinstance(step, transforms.Invertd):
                data = _apply_step(step, data, source.absent)
            elif _PRED in step.keys:
                nearest = step.nearest_interp[step.keys.index(_PRED)] or _are_whole_numbers(data[_PRED])
                data[_PRED] = source.invert(data[_PRED], nearest=nearest)
                inverted = True
        result = torch.as_tensor(data[_PRED])
        if result.ndim < logits.ndim:
            result = result[None]
        if not inverted:
            result = source.invert(result, nearest=_are_whole_numbers(result))
        result = result.as_subclass(torch.Tensor).float()
        if not _are_whole_numbers(result):
            result = self._discretise(result, len(logits))
        if self.activation == "softmax" and len(result) > 1:  # one-hot
            result = result.max(dim=0, keepdim=True).indices
        if result.min() < 0:
            raise UncertaintyError("The bundle's postprocessing gives negative labels.")
        return source.layout.restore(result.squeeze(0).cpu().numpy().astype(np.min_scalar_type(int(result.max()))))

    def label_of(self, channels: Sequence[bool], dims: int) -> int | None:
        """Return the label of voxels in which just these sigmoid channels are on, or None if they are not merged."""
        logits = torch.tensor([10.0 if on else -10.0 for on in channels]).view(-1, *[1] * dims).repeat(1, *[16] * dims)
        data = {_PRED: MetaTensor(logits)}
        for step in self.steps:
            if not isinstance(step, transforms.Invertd):
                try:
                    data = step(data)
                except Exception:  # the step needs a real case
                    return None
        result = torch.as_tensor(data[_PRED])
        return int(result.max()) if result.numel() == logits[0].numel() else None

    def _discretise(self, result: torch.Tensor, channels: int) -> torch.Tensor:
        """Turn logits or probabilities into a mask, for a bundle whose postprocessing stops at those."""
        if len(result) != channels:
            raise UncertaintyError("The bundle's postprocessing gives neither whole labels nor a value for each class.")
        if self.activation == "sigmoid" and not self._is_switched_on(transforms.Activationsd, "sigmoid"):
            return result > 0
        return hard_masks(result, self.activation).to(torch.uint8)


def _are_whole_numbers(values: Any) -> bool:
    tensor = torch.as_tensor(values).as_subclass(torch.Tensor)
    return not tensor.is_floating_point() or all(torch.equal(channel, channel.round()) for channel in tensor)
