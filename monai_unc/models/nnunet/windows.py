"""nnU-Net's sliding window. MONAI's has a fixed stride and other weights, so its masks differ."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from monai_unc.inferers.predictor import Predictor
from monai_unc.inferers.window_runner import join_slabs, zeros_like

#: nnU-Net's own default: each window overlaps the next by at least half.
DEFAULT_STEP = 0.5

_ALL = (slice(None), slice(None))  # batch and channel
#: Small windows and slices run in batches of up to so many voxels.
_BATCH_ON_CPU, _BATCH_ON_GPU = 2**18, 2**21


class EvenWindowInferer:
    """A sliding-window inferer that spreads its windows evenly, and blends them with Gaussian weights.

    Args:
        patch: the window's size. With two entries, a volume goes in slice by slice along its first axis.
        rounded: round the weights as v2 does: to half precision at a peak of 10, and never to 0.
        step: the largest distance between neighbouring windows, as a share of their size.
    """

    def __init__(self, patch: Sequence[int], rounded: bool = False, step: float = DEFAULT_STEP) -> None:
        self.patch, self.step = tuple(int(size) for size in patch), step
        curves = [torch.exp(-0.5 * ((torch.arange(size) - size // 2) / (size / 8)) ** 2) for size in self.patch]
        self.weights = math.prod(torch.meshgrid(*curves, indexing="ij"), start=torch.ones(()))
        if rounded:
            self.weights = (self.weights * 10).half().float()
            self.weights.clamp_(min=self.weights[self.weights > 0].min().item())
        self._weights_on: dict[torch.device, Tensor] = {}

    def __call__(self, inputs: Tensor, network: Callable[[Tensor], Tensor]) -> Tensor:
        return join_slabs(self.slabs(inputs, network), inputs.shape[2], dim=2)

    def slabs(self, inputs: Tensor, network: Callable[[Tensor], Tensor]) -> Iterator[Tensor]:
        """Yield the output along its first spatial axis, each slab as soon as no later window touches it.

        Only one row of windows is held, so a slab is overwritten when the next is taken.
        """
        planes = inputs.unbind(2) if inputs.ndim - 2 > len(self.patch) else [inputs]
        shape = planes[0].shape[2:]
        lacking = [max(patch - size, 0) for patch, size in zip(self.patch, shape, strict=True)]
        unpadded = (*_ALL, *(slice(gap // 2, gap // 2 + size) for gap, size in zip(lacking, shape, strict=True)))
        planes = [_fitted(plane, lacking) for plane in planes] if any(lacking) else planes
        boxes = list(itertools.product(*map(self._windows, planes[0].shape[2:], self.patch)))
        at_once = max((_BATCH_ON_CPU if inputs.is_cpu else _BATCH_ON_GPU) // math.prod(self.patch), 1)
        outputs = _in_batches(network, (plane[*_ALL, *box] for plane in planes for box in boxes), at_once)
        if inputs.ndim - 2 == len(self.patch):
            yield from (slab[unpadded] for slab in self._blended(planes[0], outputs))
            return
        slices = (join_slabs(self._blended(plane, outputs), plane.shape[2], dim=2)[unpadded] for plane in planes)
        while some := list(itertools.islice(slices, max(at_once // len(boxes), 1))):
            yield torch.stack(some, dim=2)

    def _blended(self, inputs: Tensor, outputs: Iterator[Tensor]) -> Iterator[Tensor]:
        """Take the outputs of one padded image's windows, and yield its slabs."""
        if inputs.shape[2:] == self.patch:
            yield next(outputs)
            return
        if inputs.device not in self._weights_on:
            self._weights_on[inputs.device] = self.weights.to(inputs.device)
        weights = self._weights_on[inputs.device]
        rows, *others = map(self._windows, inputs.shape[2:], self.patch)
        total = inputs.new_empty(0)
        weight = inputs.new_zeros(1, 1, self.patch[0], *inputs.shape[3:])
        for row, end in zip(rows, [*(later.start for later in rows[1:]), inputs.shape[2]], strict=True):
            for box in itertools.product(*others):
                output = next(outputs)
                if not total.numel():
                    total = zeros_like(output[0], weight.shape[2:])[None]
                weight[*_ALL, :, *box] += weights
                if output.dtype == torch.half:  # a running mean, as a sum under such small weights would vanish
                    total[*_ALL, :, *box].lerp_(output, (weights / weight[*_ALL, :, *box]).half())
                else:
                    total[*_ALL, :, *box].addcmul_(output, weights)
                del output  # before the next is allocated
            done = end - row.start
            if not done:  # under a step of less than a voxel, the next row lies in the same place
                continue
            finished = total[:, :, :done]
            yield finished if total.dtype == torch.half else finished.div_(weight[:, :, :done])
            if end < inputs.shape[2]:
                _move_up(total, done)
                _move_up(weight, done)

    def count(self, shape: Sequence[int]) -> int:
        """Count the windows of an image of this spatial shape."""
        slices = shape[: -len(self.patch)]
        sides = zip(shape[-len(self.patch) :], self.patch, strict=True)
        return math.prod(slices) * math.prod(len(self._windows(max(size, patch), patch)) for size, patch in sides)

    def middle(self, image: Tensor) -> Tensor:
        """Return the window ``(1, C, *patch)`` in the middle of ``(C, *spatial)``, padded with zeros if need be."""
        if image.ndim - 1 > len(self.patch):
            image = image[:, image.shape[1] // 2]
        return _fitted(image, [patch - size for patch, size in zip(self.patch, image.shape[1:], strict=True)])[None]

    def _windows(self, size: int, patch: int) -> list[slice]:
        """Spread windows of length ``patch`` evenly along an axis of length ``size``."""
        count = math.ceil((size - patch) / (patch * self.step)) + 1
        stride = (size - patch) / max(count - 1, 1)
        return [slice(start, start + patch) for start in np.round(stride * np.arange(count)).astype(int).tolist()]


class ForegroundNetwork(nn.Module):
    """Any nnU-Net's first fold, seen as a network from a volume of one channel to background and foreground.

    MONAI's ``verify_net_in_out`` compares a bundle's ``network_def`` with fixed numbers in its metadata, but the
    ``nnunet`` bundle takes models of any channels, classes and window. Runs do not use this.
    """

    def __init__(self, predictor: Predictor) -> None:
        super().__init__()
        self.network, self._predictor = predictor.networks[0], predictor

    def forward(self, image: Tensor) -> Tensor:
        first = next(layer for layer in self.network.modules() if isinstance(layer, nn.Conv2d | nn.Conv3d))
        logits = self._predictor.windows(image.repeat(1, first.in_channels, 1, 1, 1), self.network)
        if self._predictor.activation == "sigmoid":
            logits = torch.cat([torch.zeros_like(logits[:, :1]), logits], dim=1)
        return torch.stack([logits[:, 0], logits[:, 1:].amax(dim=1)], dim=1)


def _in_batches(network: Callable[[Tensor], Tensor], windows: Iterator[Tensor], size: int) -> Iterator[Tensor]:
    """Yield each window's output. Up to ``size`` windows go through the network at once."""
    while batch := list(itertools.islice(windows, size)):
        yield from network(torch.cat(batch)).chunk(len(batch))


def _fitted(image: Tensor, lacking: Sequence[int]) -> Tensor:
    """Pad the last axes by so many zeros, half on each side. A negative number crops."""
    return pad(image, [side for count in reversed(lacking) for side in (count // 2, count - count // 2)])


def _move_up(values: Tensor, rows: int) -> None:
    """Drop the first rows of ``(B, C, rows, ...)`` in place, and put zeros at the end."""
    kept = values.shape[2] - rows
    for start in range(0, kept, rows):
        length = min(rows, kept - start)
        values.narrow(2, start, length).copy_(values.narrow(2, start + rows, length))
    values[:, :, kept:] = 0
