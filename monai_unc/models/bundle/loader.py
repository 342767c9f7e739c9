"""A `Segmenter` from the ids that a MONAI bundle already has."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from monai.inferers import SliceInferer
from monai.networks.nets import UNETR, BasicUNet, SwinUNETR
from monai.transforms import Orientationd
from torch import Tensor, nn

from monai_unc.errors import UncertaintyError
from monai_unc.measures.statistics import Activation
from monai_unc.models.bundle.postprocessing import Postprocessing
from monai_unc.models.bundle.preprocessing import Preprocessing, describe
from monai_unc.models.segmenter import OutputClass, Prepared, Segmenter, hash_json, numbered_classes
from monai_unc.runs.names import Case
from monai_unc.sampling.inferer import monai_predictor
from monai_unc.scans.scan import InputRequirements, Scan


@dataclass(eq=False, kw_only=True)
class Bundle(Segmenter):
    preprocessing: Preprocessing
    postprocessing: Postprocessing
    classes: tuple[OutputClass, ...]
    labels_stated: bool
    pipeline_sha256: str

    @property
    def reorients(self) -> bool:
        return any(isinstance(step, Orientationd) for step in self.preprocessing.steps)

    def settings(self) -> dict[str, Any]:
        return {
            "pipeline_sha256": self.pipeline_sha256,
            "activation": self.predictor.activation,
            "mirror_axes": list(self.predictor.mirror_axes or ()),
            "classes": {each.name: list(each.labels) for each in self.classes},
        }

    def prepare(self, scan: Scan, case: Case) -> Prepared:
        dims = 3 if self.needs.dims == 3 or self.predictor.slice_axis is not None else 2
        if dims == 2 and scan.geometry.shape[2] > 1:
            raise UncertaintyError("the scan is a volume, but the bundle takes 2D images.")
        source = self.preprocessing(scan, dims)

        def deliver(logits: Tensor) -> np.ndarray:
            mask = self.postprocessing(logits, source)
            merged = self.predictor.activation == "sigmoid" and len(logits) > 1 and mask.ndim == dims
            if (merged or self.postprocessing.renumbers) and not self.labels_stated:
                raise UncertaintyError(
                    "the bundle's postprocessing renumbers or merges the output channels; set `classes` to the labels "
                    "of each channel."
                )
            return mask if dims == 3 else mask[..., None]

        return Prepared(source.image, source.from_scan, self.predictor, self.classes, deliver)


def load_bundle(
    network: nn.Module,
    preprocessing: Any,
    inferer: Callable[..., Any],
    postprocessing: Any,
    *,
    metadata: Mapping[str, Any] | None = None,
    activation: Activation | None = None,
    mirror_axes: Sequence[int] | None = None,
    classes: Mapping[str, int | Sequence[int]] | None = None,
    upright: bool = False,
) -> Segmenter:
    """
    Args:
        network, preprocessing, inferer, postprocessing: the bundle's own. The weights may be loaded later.
        metadata: its ``metadata.json``, for the names of the classes and the number of input channels.
        activation: by default, what the postprocessing shows.
        mirror_axes: the spatial axes, after preprocessing, that the network was trained to see mirrored.
        classes: for each output channel in order, its name and its label or labels in the final mask.
        upright: see `Preprocessing`.
    """
    before, after = Preprocessing(preprocessing, upright=upright), Postprocessing(postprocessing, activation)
    predictor = monai_predictor(network, inferer, after.activation, mirror_axes)
    formats = (metadata or {}).get("network_data_format", {})
    convolution = next((each for each in network.modules() if isinstance(each, nn.Conv2d | nn.Conv3d)), None)
    flat = isinstance(convolution, nn.Conv2d) or isinstance(inferer, SliceInferer)
    channels = _first(formats.get("inputs")).get("num_channels") or getattr(network, "in_channels", None)
    if not channels and convolution and isinstance(network, BasicUNet | UNETR | SwinUNETR):
        channels = convolution.in_channels  # these do not keep the number, but begin with that convolution
    return Bundle(
        family="bundle",
        needs=InputRequirements(None if before.changes_channels else channels, 2 if flat else 3),
        predictor=predictor,
        preprocessing=before,
        postprocessing=after,
        classes=_named_classes(_first(formats.get("outputs")), after.activation)
        if classes is None
        else _stated(classes),
        labels_stated=classes is not None,
        pipeline_sha256=hash_json([before.description, upright, describe(inferer), after.description]),
    )


def _first(tensors: Mapping[str, Any] | None) -> Mapping[str, Any]:
    return next(iter((tensors or {}).values()), {})


def _named_classes(output: Mapping[str, Any], activation: Activation) -> tuple[OutputClass, ...]:
    names = output.get("channel_def") or {}
    if set(names) != {str(channel) for channel in range(len(names))}:
        return ()
    listed = [str(names[str(channel)]) for channel in range(len(names))]
    if activation == "softmax":
        return numbered_classes(listed)
    return numbered_classes(listed[1:] if output.get("num_channels") == len(listed) - 1 else listed, first=1)


def _stated(classes: Mapping[str, int | Sequence[int]]) -> tuple[OutputClass, ...]:
    try:
        return tuple(
            OutputClass(str(name), tuple(int(label) for label in np.atleast_1d(labels)))
            for name, labels in classes.items()
        )
    except (AttributeError, TypeError, ValueError):
        raise UncertaintyError(
            f'classes is {classes!r}, but must give each channel its labels, as in {{"core": [1, 4], "rim": 2}}.'
        ) from None
