"""nnU-Net's sliding window. MONAI's has a fixed stride and other weights, so its masks differ."""

import itertools
import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from monai.inferers import Inferer
from torch import Tensor
from torch.nn.functional import pad

_ALL = (slice(None), slice(None))  # batch and channel


class EvenWindowInferer(Inferer):
    """Windows spread evenly, overlapping by at least half, and blended with Gaussian weights.

    Args:
        patch: the window's size. With two entries, a volume goes in slice by slice along its first axis.
        rounded: round the weights as v2 does: to half precision at a peak of 10, and never to 0.
    """

    def __init__(self, patch: Sequence[int], rounded: bool = False) -> None:
        self.patch = tuple(int(size) for size in patch)
        curves = [torch.exp(-0.5 * ((torch.arange(size) - size // 2) / (size / 8)) ** 2) for size in self.patch]
        self.weights = math.prod(torch.meshgrid(*curves, indexing="ij"), start=torch.ones(()))
        if rounded:
            self.weights = (self.weights * 10).half().float()
            self.weights.clamp_(min=self.weights[self.weights > 0].min().item())

    def __call__(self, inputs: Tensor, network: Callable[[Tensor], Tensor]) -> Tensor:
        if inputs.ndim - 2 > len(self.patch):
            return torch.stack([self(plane, network) for plane in inputs.unbind(2)], dim=2)
        shape = inputs.shape[2:]
        lacking = [max(patch - size, 0) for patch, size in zip(self.patch, shape, strict=True)]
        if any(lacking):
            inputs = pad(inputs, [side for each in reversed(lacking) for side in (each // 2, each - each // 2)])
        unpadded = (*_ALL, *(slice(each // 2, each // 2 + size) for each, size in zip(lacking, shape, strict=True)))
        if inputs.shape[2:] == self.patch:
            return network(inputs)[unpadded]
        weights = self.weights.to(inputs.device)
        total, weight = inputs.new_empty(0), inputs.new_zeros(inputs.shape[2:])
        for box in itertools.product(*map(_windows, inputs.shape[2:], self.patch)):
            output = network(inputs[*_ALL, *box])
            if not total.numel():
                total = output.new_zeros(*output.shape[:2], *weight.shape)
            total[*_ALL, *box].addcmul_(output, weights)
            weight[box] += weights
        return total.div_(weight)[unpadded]


def _windows(size: int, patch: int) -> list[slice]:
    count = math.ceil((size - patch) / (patch / 2)) + 1
    step = (size - patch) / max(count - 1, 1)
    return [slice(start, start + patch) for start in np.round(step * np.arange(count)).astype(int).tolist()]
