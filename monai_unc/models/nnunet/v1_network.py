"""The network of nnU-Net v1's standard trainer, under the module names that its checkpoints use.

v2's ``PlainConvUNet`` cannot stand in: v1's decoder takes its kernel sizes from one level deeper.
"""

from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from monai_unc.sampling.blocks import Blocks
from monai_unc.sampling.sites import as_sites


def _stack(inputs: int, outputs: int, count: int, kernel: Sequence[int], stride: Any = 1) -> nn.Module:
    conv: Any = nn.Conv3d if len(kernel) == 3 else nn.Conv2d
    norm = nn.InstanceNorm3d if len(kernel) == 3 else nn.InstanceNorm2d
    units = []
    for _ in range(max(count, 1)):
        layers: OrderedDict[str, nn.Module] = OrderedDict(
            conv=conv(inputs, outputs, kernel, stride, padding=[int(size == 3) for size in kernel]),
            instnorm=norm(outputs, affine=True),
            lrelu=nn.LeakyReLU(0.01, inplace=True),
        )
        units.append(nn.Sequential(layers))
        inputs, stride = outputs, 1
    return nn.Sequential(OrderedDict(blocks=nn.Sequential(*units)))


def _split_stack(inputs: int, outputs: int, count: int, kernel: Sequence[int], stride: Any = 1) -> nn.Module:
    """The bottleneck and the decoder keep their last convolution in a stack of its own."""
    return nn.Sequential(_stack(inputs, outputs, count - 1, kernel, stride), _stack(outputs, outputs, 1, kernel))


class UNetV1(nn.Module):
    """``kernels`` has an entry for each level, and ``strides`` one for each step between levels."""

    def __init__(
        self,
        inputs: int,
        classes: int,
        *,
        base_width: int,
        kernels: Sequence[Sequence[int]],
        strides: Sequence[Sequence[int]],
        convolutions: int,
    ) -> None:
        super().__init__()
        depth, volumetric = len(strides), len(kernels[0]) == 3
        conv: Any = nn.Conv3d if volumetric else nn.Conv2d
        up: Any = nn.ConvTranspose3d if volumetric else nn.ConvTranspose2d
        widths = [min(base_width * 2**level, 320 if volumetric else 480) for level in range(depth + 1)]
        self.conv_blocks_context = nn.ModuleList(
            (_split_stack if level == depth else _stack)(
                [inputs, *widths][level], widths[level], convolutions, kernels[level], [1, *strides][level]
            )
            for level in range(depth + 1)
        )
        rising = range(depth - 1, -1, -1)
        self.tu = nn.ModuleList(up(widths[n + 1], widths[n], strides[n], strides[n], bias=False) for n in rising)
        self.conv_blocks_localization = nn.ModuleList(
            _split_stack(2 * widths[n], widths[n], convolutions, kernels[n + 1]) for n in rising
        )
        self.seg_outputs = nn.ModuleList(conv(widths[n], classes, 1, bias=False) for n in rising)
        self.dropout_blocks = Blocks(
            encoder=as_sites([f"conv_blocks_context.{step}" for step in range(depth + 1)]),
            decoder=as_sites([f"conv_blocks_localization.{step}" for step in range(depth - 1)]),
        )

    def forward(self, features: Tensor) -> Tensor:
        skips = []
        for step in self.conv_blocks_context:
            features = step(features)
            skips.append(features)
        for up, step, skip in zip(self.tu, self.conv_blocks_localization, reversed(skips[:-1]), strict=True):
            features = step(torch.cat([up(features), skip], dim=1))
        return self.seg_outputs[-1](features)
