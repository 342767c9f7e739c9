"""Building a `Segmenter` from a MONAI bundle's network, transforms and inferer, and from its ``metadata.json``."""

import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from monai.bundle import ConfigParser
from monai.inferers import SimpleInferer, SliceInferer
from monai.networks.nets import UNETR, VISTA3D, BasicUNet, HoVerNet, SwinUNETR
from monai.networks.nets.cell_sam_wrapper import CellSamWrapper
from monai.transforms import LoadImaged, MapTransform, Orientationd
from monai.utils import ensure_tuple
from torch import Tensor, nn

from monai_unc.errors import UncertaintyError
from monai_unc.inferers.inferer import monai_predictor
from monai_unc.inferers.window_runner import unpinned
from monai_unc.io.case import Case
from monai_unc.io.scan import InputRequirements, Scan
from monai_unc.metrics.statistics import Activation
from monai_unc.models.bundle.identity import identity
from monai_unc.models.bundle.loading import Loading, expressions_of
from monai_unc.models.bundle.transforms import Postprocessing, Preprocessing, steps_of
from monai_unc.models.hounsfield import check_hounsfield
from monai_unc.models.segmenter import OutputClass, Prepared, Segmenter, as_bool, numbered_classes
from monai_unc.records.results import ModelRecord

_CT = re.compile(r"(?<![a-z])(ct|cta|cect|computed tomography)(?![a-z])", re.IGNORECASE)
_UNSTATED = ("", "n/a", "none", "unknown")


class Metadata:
    """What a bundle's ``metadata.json`` says about the network's first input and first output."""

    def __init__(self, content: Mapping[str, Any] | None) -> None:
        formats = (content or {}).get("network_data_format", {})
        self._input = _first(formats.get("inputs"))
        self._output = _first(formats.get("outputs"))
        self.input_channels: int | None = self._input.get("num_channels")

    def classes(self, activation: Activation) -> tuple[OutputClass, ...]:
        """Return the class of each output channel. A sigmoid model may list a background that has no channel."""
        listed = _channel_names(self._output)
        if activation == "softmax":
            return numbered_classes(listed)
        return numbered_classes(listed[1:] if self._output.get("num_channels") == len(listed) - 1 else listed, first=1)

    def check_units(self, scan: Scan, *, one_key_each: bool) -> None:
        """Refuse a scan that is not in Hounsfield units where the bundle takes a CT.

        The modality outranks the format: the zoo's whole-brain MRI bundle says ``hounsfield``.
        """
        modality = str(self._input.get("modality") or "")
        hounsfield = str(self._input.get("format")).lower() == "hounsfield"
        if not (_CT.search(modality) or (hounsfield and modality.lower() in _UNSTATED)):
            return
        if scan.geometry.is_picture and not hounsfield:
            return  # a model for slices that were windowed and saved as pictures
        names = _channel_names(self._input)
        if len(names) != len(scan.data):
            names = re.split(r"\s*[/,+&]\s*", modality)
        ct_channels = [channel for name, channel in zip(names, scan.data, strict=False) if _CT.search(name)]
        if len(names) == len(scan.data) and ct_channels:
            channels = ct_channels
        else:  # further channels may be prompts or priors
            channels = list(scan.data if one_key_each and len(names) == 1 else scan.data[:1])
        for channel in channels:
            check_hounsfield(channel)


def _first(tensors: Mapping[str, Any] | None) -> Mapping[str, Any]:
    return next(iter((tensors or {}).values()), {})


def _channel_names(tensor: Mapping[str, Any]) -> list[str]:
    """Return the names in a ``channel_def`` in order. Empty unless they are numbered from 0 without gaps."""
    names = tensor.get("channel_def") or {}
    if set(names) != {str(channel) for channel in range(len(names))}:
        return []
    return [str(names[str(channel)]) for channel in range(len(names))]


@dataclass(eq=False, kw_only=True)
class Bundle(Segmenter):
    """A MONAI bundle's model, which runs with the bundle's own transforms and inferer.

    Attributes:
        labels_stated: each channel's labels in the final mask are known, even if postprocessing renumbers or merges.
        hashes: of the network and the transforms, from `identity`.
        reader_options: those that change what the network sees, from `Reader.differences`.
        loading: under which the weights are being loaded. None once they are known to be loaded.
        trial_shapes: inputs ``(C, *spatial)`` to try, to see whether a weight that was not loaded reaches the output.
        surroundings: see `run_within`.
    """

    preprocessing: Preprocessing
    postprocessing: Postprocessing
    labels_stated: bool
    hashes: dict[str, str]
    metadata: Metadata
    reader_options: dict[str, Any]
    loading: Loading | None
    trial_shapes: list[tuple[int, ...]]
    surroundings: Callable[[], AbstractContextManager[None]] = nullcontext

    @property
    def reorients(self) -> bool:
        if "reverses_volumes" in self.reader_options:
            return False
        turns = any(isinstance(step, Orientationd) for step in self.preprocessing.steps)
        return turns or "canonical" in self.reader_options

    def settings(self) -> dict[str, Any]:
        return {
            **self.hashes,
            "activation": self.predictor.activation,
            "mirror_axes": list(self.predictor.mirror_axes or ()),
            "classes": {kind.name: list(kind.labels) for kind in self.classes},
            **({"reader": self.reader_options} if self.reader_options else {}),
        }

    def check_weights(self) -> None:
        """End the loading, and refuse a network with untrained weights. Every use of the model begins with this."""
        if self.loading:
            self.loading.close()
            self.loading.weights.check(self.predictor.networks[0], self.trial_shapes)
            self.loading = None

    def record(self) -> ModelRecord:
        self.check_weights()
        return super().record()

    def check_batch(self, cases: Sequence[Case]) -> None:
        self.check_weights()

    def run_within(self, surroundings: Callable[[], AbstractContextManager[None]]) -> None:
        """Enter this context around all of the bundle's own code, which may import more of its modules as it runs."""
        self.surroundings = surroundings
        inferer = unpinned(self.predictor.windows)

        def windows(*args: Any) -> Any:
            with surroundings():
                return inferer(*args)

        self.predictor = replace(self.predictor, windows=windows)

    def prepare(self, scan: Scan, case: Case) -> Prepared:
        self.check_weights()
        dims = 3 if self.needs.dims == 3 or self.predictor.slice_axis is not None else 2
        if dims == 2 and scan.geometry.shape[2] > 1:
            raise UncertaintyError("the scan is a volume, but the bundle takes 2D images.")
        self.metadata.check_units(scan, one_key_each=len(self.preprocessing.keys) > 1)
        with self.surroundings():
            source = self.preprocessing(scan, () if case.series else case.files, dims)

        def deliver(logits: Tensor) -> np.ndarray:
            with self.surroundings():
                mask = self.postprocessing(logits, source)
            merged = self.predictor.activation == "sigmoid" and len(logits) > 1 and mask.ndim == dims
            if (merged or self.postprocessing.renumbers) and not self.labels_stated:
                raise UncertaintyError(
                    "the bundle's postprocessing renumbers or merges the output channels; set `classes` to the labels "
                    "of each channel."
                )
            return mask if dims == 3 else mask[..., None]

        image = source.network_input
        return Prepared(
            image.as_tensor(), np.asarray(image.affine), source.from_scan, self.predictor, self.classes, deliver
        )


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
    amp: bool | None = None,
    amp_kwargs: Mapping[str, Any] | None = None,
    upright: bool = False,
    loading: Loading | None = None,
    parser: ConfigParser | None = None,
) -> Bundle:
    """Make a `Segmenter` from the parts that a bundle's config has built.

    Args:
        network: gives class logits. Its weights may be loaded later.
        preprocessing: dictionary transforms that begin with ``LoadImaged``.
        inferer: runs the network over an image, such as a ``SlidingWindowInferer``.
        postprocessing: dictionary transforms that make the mask from ``pred``. Their savers are left out.
        metadata: its ``metadata.json``, for the names of the classes, and the input's channels and units.
        activation: ``softmax`` or ``sigmoid``. By default, what the postprocessing shows.
        mirror_axes: the spatial axes, after preprocessing, that the network was trained to see mirrored.
        classes: for each output channel in order, its name and its label or labels in the final mask.
        amp: run the network in float16 on CUDA, as MONAI's evaluators do with this argument.
        amp_kwargs: the evaluator's. If they ask for another type than float16, the network runs in float32.
        upright: give the transforms an oblique scan's affine without its tilt, so that ``Spacing`` does not shift it.
        loading: under which the bundle loads its weights. The model then refuses to be used unless it did.
        parser: that built the parts, whose lambdas are known by their text in it. By default the one that calls this.
    """
    _check_task(network, preprocessing)
    before = Preprocessing(preprocessing, upright=upright)
    after = Postprocessing(postprocessing, activation)
    predictor = monai_predictor(network, inferer, after.activation, mirror_axes)
    half = {"enabled": True, "dtype": torch.half}
    autocast = as_bool("amp", amp or False) and all((amp_kwargs or {}).get(name, on) == on for name, on in half.items())
    stated = Metadata(metadata)
    convolution = next((layer for layer in network.modules() if _convolution_kind(layer) in ("Conv2d", "Conv3d")), None)
    is_2d = _convolution_kind(convolution) == "Conv2d" or isinstance(inferer, SliceInferer)
    dims = 2 if is_2d and predictor.slice_axis is None else 3
    before.reader.check(dims)
    channels = stated.input_channels or getattr(network, "in_channels", None)
    first_channels = getattr(convolution, "in_channels", None)
    if not channels and isinstance(network, BasicUNet | UNETR | SwinUNETR):
        channels = first_channels  # these do not keep the number, but begin with that convolution
    file_channels = None if before.changes_channels or (is_2d and before.reader.converter) else channels
    if len(before.keys) > 1:
        file_channels = len(before.keys)
    named = stated.classes(after.activation)
    labelled = _tumour_regions(named, after, dims) if classes is None else stated_classes(classes)
    return Bundle(
        family="bundle",
        needs=InputRequirements(file_channels, 2 if is_2d else 3),
        predictor=replace(predictor, autocast=autocast),
        preprocessing=before,
        postprocessing=after,
        classes=named if labelled is None else labelled,
        labels_stated=labelled is not None,
        hashes=identity(network, (before.steps, [inferer], after.steps), upright, expressions_of(parser)),
        metadata=stated,
        reader_options=before.reader.differences(before.steps, pictures=dims == 2),
        loading=loading,
        trial_shapes=_trial_shapes([channels, first_channels, 1], inferer, 2 if is_2d else 3),
    )


def load_network(
    network: nn.Module,
    *,
    preprocessing: Any = None,
    inferer: Callable[..., Any] | None = None,
    postprocessing: Any = None,
    activation: Activation | None = None,
    mirror_axes: Sequence[int] | None = None,
    classes: Mapping[str, int | Sequence[int]] | None = None,
) -> Bundle:
    """Make a `Segmenter` from a script's own network and transforms, through `load_bundle`.

    Without a ``LoadImaged``, the transforms get the scan channel-first.
    """
    steps = steps_of(preprocessing)
    for step in (*steps, *steps_of(postprocessing)):
        if type(step).__module__.startswith("monai.") and not isinstance(step, MapTransform):
            name = type(step).__name__
            raise UncertaintyError(f"{name} is an array transform; use {name}d, with the key `image` or `pred`.")
    if not steps or not isinstance(steps[0], LoadImaged):
        steps = [LoadImaged("image", ensure_channel_first=True), *steps]
    parts = (steps, inferer or SimpleInferer(), postprocessing)
    return load_bundle(network, *parts, activation=activation, mirror_axes=mirror_axes, classes=classes)


def _check_task(network: nn.Module, preprocessing: Any) -> None:
    """Refuse a bundle that needs prompts, or that finds instances instead of classes."""
    clicks = any(type(step).__name__ == "AddClickSignalsd" for step in steps_of(preprocessing))
    if clicks or isinstance(network, VISTA3D):
        raise UncertaintyError("The bundle needs prompts beside each scan; use a bundle that takes scans alone.")
    if isinstance(network, HoVerNet | CellSamWrapper):
        raise UncertaintyError("The bundle's network finds instances, not classes; use one that gives class logits.")


def _convolution_kind(module: nn.Module | None) -> str | None:
    """Return ``Conv2d`` or ``Conv3d`` for a convolution, and for any TorchScript module the name of its class.

    TorchScript keeps only that name. Other modules give None.
    """
    kinds = (kind.__name__ for kind in (nn.Conv2d, nn.Conv3d) if isinstance(module, kind))
    return next(kinds, getattr(module, "original_name", None))


def _trial_shapes(channels: Sequence[int | None], inferer: Any, dims: int) -> list[tuple[int, ...]]:
    """Return input shapes ``(C, *spatial)`` that the network may take, starting with small ones.

    The inferer's window is among them, because a transformer may take nothing else.
    """
    window = ensure_tuple(getattr(inferer, "roi_size", 96))
    sizes = [(32,) * dims, (64,) * dims, window * dims if len(window) == 1 else window, (96,) * dims, (224,) * 2]
    return [(count, *size) for count in dict.fromkeys(channels) if count for size in sizes]


def _tumour_regions(named: Sequence[OutputClass], after: Postprocessing, dims: int) -> tuple[OutputClass, ...] | None:
    """Return the three regions of BraTS with their labels, if the postprocessing merges them into one label map.

    The regions lie within each other by definition, so each also has the labels of those inside it. Any other model
    gives None.
    """
    outside_in = ("wt|whole tumou?r", "tc|tumou?r core", "et|enhancing tumou?r")
    depths = [
        depth
        for region in named
        for depth, pattern in enumerate(outside_in)
        if re.fullmatch(pattern, region.name, re.IGNORECASE)
    ]
    if after.activation != "sigmoid" or len(named) != 3 or sorted(depths) != [0, 1, 2]:
        return None
    merged = [after.label_of([depth <= innermost for depth in depths], dims) for innermost in range(3)]
    labels = [label for label in merged if label]
    if len(set(labels)) < 3:
        return None
    return tuple(
        OutputClass(region.name, tuple(sorted(labels[depth:]))) for region, depth in zip(named, depths, strict=True)
    )


def stated_classes(classes: Mapping[str, int | Sequence[int]]) -> tuple[OutputClass, ...]:
    """Read the ``classes`` setting, which gives each output channel its name and its label or labels."""
    try:
        return tuple(
            OutputClass(str(name), tuple(int(label) for label in np.atleast_1d(labels)))
            for name, labels in classes.items()
        )
    except (AttributeError, TypeError, ValueError):
        raise UncertaintyError(
            f'classes is {classes!r}, but must give each channel its labels, as in {{"core": [1, 4], "rim": 2}}.'
        ) from None
