"""A model as sampling sees it: networks, windows, and how their outputs become probabilities."""

import itertools
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal

import torch
from monai.inferers import SimpleInferer
from torch import Tensor, nn

from monai_unc.errors import UncertaintyError, dimensions
from monai_unc.measures.statistics import Activation
from monai_unc.sampling.cpu_kernels import CpuKernels, kernels_apply_to
from monai_unc.sampling.grid import Grid
from monai_unc.sampling.pooling import EncoderPool
from monai_unc.sampling.replay import Replays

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
        cpu_kernels: allow `CpuKernels`, which change the output, and so the mask, by rounding.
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
    cpu_kernels: bool = True

    @property
    def uses_cpu_kernels(self) -> bool:
        """Whether they are allowed and really apply to these networks, where those are now."""
        return self.cpu_kernels and any(kernels_apply_to(network) for network in self.networks)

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

    def baseline(
        self,
        image: Tensor,
        each: Callable[[Tensor], None] | None = None,
        pool: EncoderPool | None = None,
        replays: Sequence[Replays] = (),
    ) -> Tensor:
        """The model's own output ``(C, *spatial)``.

        Args:
            each: if given, every fold runs under every allowed mirror, and this receives each pass's probabilities.
            pool: listens to the first fold's unmirrored pass.
            replays: one for each fold, to record its unmirrored pass.
        """
        total, count = torch.zeros(()), 0
        mirrors = self.mirrors() if each or self.averages_mirrors else [()]
        for (fold, network), axes in itertools.product(enumerate(self.networks), mirrors):
            passes = partial(_mirrored_pass, network, axes, replays[fold] if replays and not axes else None)
            with pool.listening() if pool and not count else nullcontext():
                output = self.run(image, network, passes)[0]
            if each:
                each(self.probabilities(output))
            if self.averages_mirrors or not axes:
                total = total.add_(output) if count else output
                count += 1
            del output  # before the next is allocated
        return total.div_(count)

    def probabilities(self, output: Tensor) -> Tensor:
        """From a blended output ``(C, *spatial)``."""
        return output if self.blend == "probabilities" else self._activate(output, dim=0)

    def into_probabilities(self, output: Tensor) -> Tensor:
        """`probabilities` in place, a slab at a time."""
        if self.blend == "logits":
            for slab in output.split(max(2**22 // output[:, 0].numel(), 1), dim=1):
                slab.copy_(self.probabilities(slab))
        return output

    def run(
        self, image: Tensor, network: nn.Module, passes: WindowPasses, count: int = 1, needed: Tensor | None = None
    ) -> Tensor:
        """Blend the ``count`` outputs of ``passes`` over the windows of an image, into ``(count, C, *spatial)``.

        The passes ride through the inferer as extra channels, so any inferer will do. Windows run one at a time,
        so that no result depends on the inferer's batch size.

        Args:
            needed: boolean ``(*spatial)``. Windows without such a voxel are skipped, and the result holds only there.
        """
        device = next(network.parameters(), image).device
        kernels = CpuKernels(share_skips=count > 1) if self.cpu_kernels and kernels_apply_to(network) else None
        numbers = itertools.count()
        channels = 0  # known once the first window has run

        def predict_one(window: Tensor) -> Tensor:
            nonlocal channels
            number = next(numbers)
            if needed is not None and channels and not window[:, -1].any():
                return window.new_zeros(1, channels, *window.shape[2:])
            on_cuda = torch.autocast("cuda") if self.autocast and device.type == "cuda" else nullcontext()
            with kernels.window() if kernels else on_cuda:
                outputs = [logits_of(each) for each in passes(window[:, : len(image)].to(device), number)]
            result = window.new_empty(count, *outputs[0].shape[1:])
            for place, output in zip(result, outputs, strict=True):
                place.copy_(output[0] if self.blend == "logits" else self._activate(output[0].float(), dim=0))
            channels = count * result.shape[1]
            return result.flatten(0, 1)[None]

        def predict(batch: Tensor) -> Tensor:
            return predict_one(batch) if len(batch) == 1 else torch.cat([predict_one(each) for each in batch.split(1)])

        inputs = image if needed is None else torch.cat([image, needed[None]])
        result = self.windows(inputs[None], predict)[0].to(image.device)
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


def _plain_pass(network: nn.Module, window: Tensor) -> Tensor:
    return logits_of(network(window.clone()))


def _mirrored_pass(
    network: nn.Module, axes: tuple[int, ...], replays: Replays | None, window: Tensor, number: int
) -> list[Any]:
    """Windows are mirrored one by one, as in nnU-Net."""
    if replays is not None:
        return replays.run([_plain_pass], window, number)
    dims = [axis + 2 for axis in axes]
    return [logits_of(network(window.flip(dims))).flip(dims)]
