"""What sampling needs of a model: its networks, its sliding windows and its activation."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from monai_unc.errors import UncertaintyError
from monai_unc.metrics.statistics import Activation, activated
from monai_unc.transforms.views import Grid


class Member(NamedTuple):
    """One fold's network, with each window mirrored along these of its axes."""

    fold: int
    mirror: tuple[int, ...] = ()


def _whole_image(inputs: Tensor, network: Callable[[Tensor], Tensor]) -> Tensor:
    return network(inputs)


@dataclass(frozen=True)
class Predictor:
    """A model's networks, and how they are run over an image to give probabilities.

    Attributes:
        networks: one for each fold.
        activation: what turns the networks' logits into probabilities.
        windows: a MONAI inferer that cuts an image into windows and blends the outputs. If it has a method ``slabs``
            that yields its result piece by piece along the first spatial axis, a large output is never held whole.
        channels: the number of output channels, if that is known before a pass.
        blend: whether windows, mirrors and folds are averaged as logits or as probabilities.
        mirror_axes: the image's spatial axes that may be mirrored; None if unknown.
        averages_mirrors: the model's own prediction is the average over all those mirrors.
        slice_axis: the axis along which ``windows`` feeds a volume to a 2D network.
        image_channels: how many leading input channels are intensities, if the rest are prompts.
        autocast: run the networks in half precision on CUDA.
        cpu_kernels: allow OpenVINO on a CPU, which changes the output, and so the mask, by rounding.
        converts_at_once: convert the networks to OpenVINO even if that does not pay.
        is_compiled: the networks come from `compiled_and_proved`.
    """

    networks: tuple[nn.Module, ...]
    activation: Activation
    windows: Callable[..., Any] = _whole_image
    channels: int | None = None
    blend: Literal["logits", "probabilities"] = "logits"
    mirror_axes: tuple[int, ...] | None = None
    averages_mirrors: bool = False
    slice_axis: int | None = None
    image_channels: int | None = None
    autocast: bool = False
    cpu_kernels: bool = True
    converts_at_once: bool = False
    is_compiled: bool = False

    @property
    def uses_cpu_kernels(self) -> bool:
        """Whether the networks are on a CPU, and may be converted to OpenVINO."""
        return self.cpu_kernels and self.device.type == "cpu"

    @property
    def device(self) -> torch.device:
        """The device that the networks are on."""
        weight = next(self.networks[0].parameters(), None)
        return torch.device("cpu") if weight is None else weight.device

    def grid(self, image: Tensor, affine: np.ndarray | None = None) -> Grid:
        """Return the grid of an image ``(C, *spatial)``, with the axes that this model slices and mirrors."""
        if self.mirror_axes and max(self.mirror_axes) >= image.ndim - 1:
            raise UncertaintyError(f"mirror_axes is {list(self.mirror_axes)}, but the image is {image.ndim - 1}D.")
        return Grid.of(
            image, affine, slice_axis=self.slice_axis, mirror_axes=self.mirror_axes, image_channels=self.image_channels
        )

    def window_axes(self, axes: Sequence[int]) -> tuple[int, ...]:
        """Renumber the image's spatial axes as the network sees them, without the slice axis."""
        if self.slice_axis is None:
            return tuple(axes)
        return tuple(axis - (axis > self.slice_axis) for axis in axes if axis != self.slice_axis)

    def mirrors(self) -> list[tuple[int, ...]]:
        """List every combination of the mirror axes, the empty one first."""
        axes = self.window_axes(self.mirror_axes or ())
        return [mirror for count in range(len(axes) + 1) for mirror in itertools.combinations(axes, count)]

    def members(self, *, mirrored: bool = False) -> list[Member]:
        """List the members whose mean is the model's output; if ``mirrored``, each fold under each allowed mirror."""
        mirrors = self.mirrors() if mirrored or self.averages_mirrors else [()]
        return [Member(fold, mirror) for fold in range(len(self.networks)) for mirror in mirrors]

    def probabilities(self, output: Tensor) -> Tensor:
        """Turn a blended output ``(C, *spatial)`` into float32 probabilities."""
        return output.float() if self.blend == "probabilities" else activated(output.float(), self.activation)


def not_finite() -> UncertaintyError:
    """Return the error for an output that holds NaN or infinity."""
    return UncertaintyError("The network's output is not finite (NaN or infinity).")
