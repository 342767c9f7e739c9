"""Making a `Result` of an image that a user's own MONAI workflow has already sampled and postprocessed."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from copy import copy
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from monai.data import MetaTensor
from monai.transforms import MapTransform, Orientationd
from scipy import ndimage

from monai_unc.errors import UncertaintyError, dimensions
from monai_unc.handlers.way_back import WayBack, find_way_back
from monai_unc.inferers.inferer import SampledImage
from monai_unc.inferers.prediction import Prediction
from monai_unc.io.case import Case
from monai_unc.io.scan import Geometry, InputRequirements, Scan
from monai_unc.metrics.statistics import hard_masks
from monai_unc.model import Model, failure_sentence
from monai_unc.models.bundle.identity import identity
from monai_unc.models.bundle.loader import Metadata, stated_classes
from monai_unc.models.bundle.transforms import steps_of
from monai_unc.models.inputs import ScanSource
from monai_unc.models.on_scan import Measured, measure
from monai_unc.models.scan_work import HowItRan
from monai_unc.models.segmenter import Prepared, Segmenter
from monai_unc.result import Result
from monai_unc.runs.search import find_cases


@dataclass(frozen=True, eq=False, kw_only=True)
class _Predicted(Prepared):
    """A prepared scan with its prediction, whose ``output`` is the user's mask on the scan's grid."""

    prediction: Prediction


@dataclass(eq=False, kw_only=True)
class _Workflow(Segmenter):
    """The workflow's network, with the image that it has just sampled and the mask that the user made of that.

    Attributes:
        are_stated: the user has given the ``classes``, and so their labels in the mask.
        steps: the dataset's transforms.
    """

    are_stated: bool
    steps: list[Any]
    sampled: SampledImage | None = None
    mask: Any = None

    @property
    def reorients(self) -> bool:
        return any(isinstance(step, Orientationd) for step in self.steps)

    @property
    def follows_stored_order(self) -> bool:
        return False  # the user's reader has chosen the order

    def settings(self) -> dict[str, Any]:
        """The postprocessing does not count, as an evaluator does not show it."""
        return {
            **identity(self.predictor.networks[0], [[*_on_the_image(self.steps)], [self.predictor.windows]], False, ()),
            "activation": self.predictor.activation,
            "mirror_axes": list(self.predictor.mirror_axes or ()),
            "classes": {kind.name: list(kind.labels) for kind in self.classes},
        }

    def prepare(self, scan: Scan, case: Case) -> _Predicted:
        assert self.sampled and isinstance(self.sampled.image, MetaTensor)
        image, prediction = self.sampled.image, self.sampled.prediction
        way = find_way_back(image, scan, was_loaded=bool(case.files))
        mask = self._on_scan(self._as_labels(prediction), prediction, way, scan.geometry)
        parts = image.as_tensor().float(), np.asarray(image.affine.cpu()), way.to_image, self.predictor, self.classes
        return _Predicted(*parts, lambda _: mask, prediction=replace(prediction, output=mask))

    def _as_labels(self, prediction: Prediction) -> np.ndarray:
        """Bring the user's mask to ``(1, *spatial)`` of labels, or for a sigmoid ``(C, *spatial)`` of 0 and 1."""
        values = torch.as_tensor(self.mask).as_subclass(torch.Tensor).detach().cpu()
        values = values[None] if values.ndim == len(prediction.spacing) else values
        channels, is_whole = len(prediction.classes), torch.equal(values.float(), values.float().round())
        is_merged = prediction.activation == "sigmoid" and len(values) < channels
        if len(values) not in (1, channels) or (len(values) < channels and not (is_whole and values.min() >= 0)):
            raise UncertaintyError("the postprocessing gives neither whole labels nor a value for each class.")
        if is_merged and not self.are_stated:
            raise UncertaintyError("the postprocessing merges the output channels; give CaseSaver their `classes`.")
        if prediction.activation == "softmax" and len(values) > 1:
            values = values.float().argmax(dim=0, keepdim=True)
        elif not is_whole or values.min() < 0:
            are_logits = values.min() < 0 or values.max() > 1
            values = values > 0 if are_logits else hard_masks(values, prediction.activation)
        return values.to(torch.int32).numpy()

    def _on_scan(self, mask: np.ndarray, prediction: Prediction, way: WayBack, geometry: Geometry) -> np.ndarray:
        """Lay the mask on the scan's grid. It lies on the network's, or after ``Invertd`` on that of the loaded image.

        Where both have its shape, as after a mere flip, it is where it agrees better with the network's own mask.
        """

        def moved(voxels: np.ndarray, from_scan: np.ndarray) -> np.ndarray:
            volumes = (np.atleast_3d(channel).astype(np.min_scalar_type(int(voxels.max()))) for channel in voxels)
            resample = partial(ndimage.affine_transform, matrix=from_scan, output_shape=geometry.shape)
            # A resampled grid may end almost a voxel short of the scan's last slice, which still belongs to it.
            seen = resample(np.ones_like(np.atleast_3d(voxels[0]), np.float32), order=1, mode="grid-constant") > 1e-3
            return np.stack([resample(volume, order=0, mode="nearest") * seen for volume in volumes])

        network_shape = prediction.classes[0].voxels.shape
        loaded_shape = tuple(np.abs(way.to_loaded[:3, :3] @ geometry.shape).round().astype(int)[: mask.ndim - 1])
        grids = [(loaded_shape, way.to_loaded), (network_shape, way.to_image)]
        found = [moved(mask, from_scan) for shape, from_scan in grids if shape == mask.shape[1:]]
        if not found:
            raise UncertaintyError(
                f"the postprocessed mask is {dimensions(mask.shape[1:])}, which is the grid of neither the network nor "
                "the scan; invert all of the preprocessing, or none of it."
            )
        if len(found) > 1 and not np.array_equal(found[0], found[1]):
            own = moved(prediction.mask.cpu().numpy().reshape(-1, *network_shape), way.to_image).any(axis=0)
            found.sort(key=lambda candidate: np.count_nonzero(candidate.any(axis=0) != own))
        return found[0][0] if len(found[0]) == 1 else found[0]


def _on_the_image(steps: list[Any]) -> Iterator[Any]:
    """Yield the steps as they would be written for the image alone, since only some workflows also load labels."""
    has_usual_key = any(isinstance(step, MapTransform) and "image" in step.keys for step in steps)
    for step in steps:
        if not (has_usual_key and isinstance(step, MapTransform)):
            yield step
        elif "image" in step.keys:
            alone, count = copy(step), len(step.keys)
            for name, value in vars(step).items():
                if isinstance(value, tuple) and len(value) == count:  # MONAI keeps one setting for each key
                    setattr(alone, name, (value[step.keys.index("image")],))
            yield alone


class WorkflowModel(Model):
    """A `Model` that samples nothing itself, but measures and judges what the workflow's inferer has sampled.

    Args:
        first: any sampled image, which tells the network and the recipe.
        dataset: the workflow's. Its list of files names the cases, and its transforms are part of the model.
        classes, metadata, settings: as for `CaseSaver`.
    """

    def __init__(
        self,
        first: SampledImage,
        dataset: Any,
        classes: Mapping[str, int | Sequence[int]] | None,
        metadata: Mapping[str, Any] | None,
        **settings: Any,
    ) -> None:
        self._workflow = _Workflow(
            family="workflow",
            needs=InputRequirements(),
            predictor=first.predictor,
            classes=Metadata(metadata).classes(first.predictor.activation)
            if classes is None
            else stated_classes(classes),
            are_stated=classes is not None,
            steps=steps_of(getattr(dataset, "transform", None)),
        )
        super().__init__(self._workflow, **dict(first.recipe), **settings)
        self._listed: dict[Path, Case] = {}
        with suppress(UncertaintyError):  # a dataset need not list files
            if isinstance(listed := getattr(dataset, "data", None), list):
                self._listed = {case.files[0]: case for case in find_cases(listed)}
        #: For each scan so far, the affine of its image.
        self._affines: dict[tuple[Path, ...], bytes] = {}

    def result_of(self, sampled: SampledImage, mask: Any) -> Result:
        """Return the result for a sampled image and the postprocessed mask, or refuse them in one sentence."""
        source = self._source_of(sampled.image)
        try:
            return self.run(source, segmenter=replace(self._workflow, sampled=sampled, mask=mask))
        except Exception as error:
            raise UncertaintyError(failure_sentence(source.case, error)) from error

    def _source_of(self, image: Any) -> ScanSource:
        """Find the image's file. An image without one stands for itself, unless a transform has changed its grid."""
        file = image.meta.get("filename_or_obj") if isinstance(image, MetaTensor) else None
        if not file:
            if not isinstance(image, MetaTensor) or any("orig_size" in step for step in image.applied_operations):
                raise UncertaintyError(
                    "The way from the network's input back to its scan is not known; load the scans with LoadImaged."
                )
            return ScanSource.of(image)
        source, affine = ScanSource.of(file), np.asarray(image.affine.cpu()).tobytes()
        if self._affines.setdefault(source.case.files, affine) != affine:
            raise UncertaintyError(f"{file} reaches the network in several parts; give the inferer whole scans.")
        listed = self._listed.get(source.case.files[0])
        return ScanSource.of_case(listed) if listed else source

    def measure(self, prepared: Prepared, geometry: Geometry, *_: Any) -> tuple[Measured, HowItRan]:
        assert isinstance(prepared, _Predicted)
        return measure(prepared.prediction, prepared, geometry, self.maps), HowItRan()
