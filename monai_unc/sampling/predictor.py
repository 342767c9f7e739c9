"""A model as sampling sees it: networks, windows, and how their outputs become probabilities."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal

import torch
from monai.inferers import SimpleInferer
from torch import Tensor, nn

from monai_unc.errors import UncertaintyError, dimensions
from monai_unc.measures.statistics import Activation
from monai_unc.sampling.grid import Grid

#: Calls a network on one window ``(1, C, *spatial)``, given with its number, and returns one or more outputs.
WindowPasses = Callable[[Tensor, int], Sequence[Any]]


@dataclass(frozen=True)
class Predictor:
    """
    Attributes:
        networks: one for each fold.
        activation: what turns the networks' logits into probabilities.
        windows: a MONAI inferer that cuts an image into windows and blends the outputs.
        blend: whether windows, mirrors and folds are averaged as logits or as probabilities.
        mirror_axes: the image's spatial axes that may be mirrored; None if unknown.
        averages_mirrors: the model's own prediction is the average over all those mirrors.
        slice_axis: the axis along which ``windows`` feeds a volume to a 2D network.
        image_channels: how many leading input channels are intensities, if the rest are prompts.
        autocast: run the networks in half precision on CUDA.
    """

    networks: tuple[nn.Module, ...]
    activation: Activation
    windows: Callable[..., Any] = field(default_factory=SimpleInferer)
    blend: Literal["logits", "probabilities"] = "logits"
    mirror_axes: tuple[int, ...] | None = None
    averages_mirrors: bool = False
    slice_axis: int | None = None
    image_channels: int | None = None
    autocast: bool = False

    def grid(self, image: Tensor) -> Grid:
        if self.mirror_axes and max(self.mirror_axes) >= image.ndim - 1:
            raise UncertaintyError(f"mirror_axes is {list(self.mirror_axes)}, but the image is {image.ndim - 1}D.")
        return Grid.of(
            image, slice_axis=self.slice_axis, mirror_axes=self.mirror_axes, image_channels=self.image_channels
        )

    def window_axes(self, axes: Sequence[int]) -> tuple[int, ...]:
        """The image's spatial axes as the network numbers them."""
        if self.slice_axis is None:
            return tuple(axes)
        return tuple(axis - (axis > self.slice_axis) for axis in axes if axis != self.slice_axis)

    def mirrors(self) -> list[tuple[int, ...]]:
        """Every combination of the mirror axes, the empty one first."""
        axes = self.window_axes(self.mirror_axes or ())
        return [each for count in range(len(axes) + 1) for each in itertools.combinations(axes, count)]

    def members(self, image: Tensor, mirrors: Sequence[tuple[int, ...]]) -> Iterator[tuple[tuple[int, ...], Tensor]]:
        """The unperturbed output of each fold under each mirror. Windows are mirrored one by one, as in nnU-Net."""
        for network, axes in itertools.product(self.networks, mirrors):
            yield axes, self.run(image, network, partial(_mirrored_pass, network, [axis + 2 for axis in axes]))[0]

    def baseline(self, image: Tensor, each: Callable[[Tensor], None] | None = None) -> Tensor:
        """The model's own output ``(C, *spatial)``.

        Args:
            each: if given, every fold runs under every allowed mirror, and this receives each pass's probabilities.
        """
        total, count = torch.zeros(()), 0
        for axes, output in self.members(image, self.mirrors() if each or self.averages_mirrors else [()]):
            if each:
                each(self.probabilities(output))
            if self.averages_mirrors or not axes:
                total = total.add_(output) if count else output
                count += 1
        return total.div_(count)

    def probabilities(self, output: Tensor) -> Tensor:
        """From a blended output ``(C, *spatial)``."""
        return output if self.blend == "probabilities" else self._activate(output, dim=0)

    def run(self, image: Tensor, network: nn.Module, passes: WindowPasses) -> Tensor:
        """Blend the outputs of ``passes`` over all windows of ``(C, *spatial)``, into ``(passes, C, *spatial)``.

        The passes ride through the inferer as extra channels, so any inferer will do. Windows run one at a time,
        so that no result depends on the inferer's batch size.
        """
        device = next(network.parameters(), image).device
        numbers = itertools.count()
        count = 1

        def predict(batch: Tensor) -> Tensor:
            nonlocal count
            blended = []
            for window in batch.split(1):
                with torch.autocast("cuda", enabled=self.autocast and device.type == "cuda"):
                    outputs = [logits_of(output).float() for output in passes(window.to(device), next(numbers))]
                if self.blend == "probabilities":
                    outputs = [self._activate(output, dim=1) for output in outputs]
                count = len(outputs)
                blended.append(torch.cat(outputs, dim=1).to(batch.device))
            return torch.cat(blended)

        result = self.windows(image[None], predict)[0].to(image.device)
        self._check(image, result, count)
        return result.unflatten(0, (count, -1))

    def _activate(self, logits: Tensor, dim: int) -> Tensor:
        return logits.softmax(dim) if self.activation == "softmax" else logits.sigmoid()

    def _check(self, image: Tensor, result: Tensor, passes: int) -> None:
        if result.shape[1:] != image.shape[1:]:
            raise UncertaintyError(
                f"The network turns {dimensions(image.shape[1:])} voxels into {dimensions(result.shape[1:])}, "
                "but must give one output per voxel."
            )
        if self.activation == "softmax" and len(result) == passes:
            raise UncertaintyError("The network has one output channel, so its activation must be sigmoid.")
        if not all(extreme.isfinite() for extreme in result.aminmax()):
            raise UncertaintyError("The network's output is not finite (NaN or infinity).")


def logits_of(output: Any) -> Tensor:
    """A network's prediction. With deep supervision it returns several, the finest first."""
    if isinstance(output, list | tuple) and output:
        output = output[0]
    if not isinstance(output, Tensor):
        raise UncertaintyError(f"The network returns a {type(output).__name__}, not a tensor of class logits.")
    return output


def _mirrored_pass(network: nn.Module, axes: list[int], window: Tensor, _number: int) -> list[Tensor]:
    return [logits_of(network(window.flip(axes))).flip(axes)]
