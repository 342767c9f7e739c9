"""The plans that nnU-Net v1 stores beside each checkpoint, and the network of its standard trainer.

v2's ``PlainConvUNet`` cannot stand in: v1's decoder takes its kernel sizes from one level deeper.
"""

from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from monai_unc.errors import UncertaintyError, first_line
from monai_unc.networks.sites import Blocks, as_sites


def _stack(inputs: int, outputs: int, count: int, kernel: Sequence[int], stride: Any = 1) -> nn.Module:
    """Build ``count`` units, at least one, of convolution, norm and activation. Only the first has the stride."""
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
    """Build a stack whose last convolution is in a stack of its own, as in the bottleneck and the decoder."""
    return nn.Sequential(_stack(inputs, outputs, count - 1, kernel, stride), _stack(outputs, outputs, 1, kernel))


class UNetV1(nn.Module):
    """The U-Net of v1's standard trainer, with its modules named as in the checkpoints.

    ``kernels`` has an entry for each level, and ``strides`` one for each step between levels.
    """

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
        input_widths, input_strides = [inputs, *widths], [1, *strides]
        self.conv_blocks_context = nn.ModuleList()
        for level in range(depth + 1):
            build = _split_stack if level == depth else _stack
            self.conv_blocks_context.append(
                build(input_widths[level], widths[level], convolutions, kernels[level], input_strides[level])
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


@dataclass(frozen=True)
class Normalisation:
    """One channel's normalisation scheme, with the training set's foreground intensities for CT."""

    scheme: str
    masked: bool
    clip: tuple[float, float] = (0.0, 0.0)
    mean: float = 0.0
    std: float = 1.0

    def apply(self, channel: Tensor, inside: Tensor | None) -> Tensor:
        """Normalise a channel. ``inside`` says where the image is, and is needed if the scheme is ``masked``."""
        inside = inside if self.masked else None
        if self.scheme == "noNorm":
            return channel
        if self.scheme == "CT":
            result = (channel.clip(*self.clip) - self.mean) / self.std
        elif self.scheme == "CT2":
            between = channel[(channel > self.clip[0]) & (channel < self.clip[1])]
            result = (channel.clip(*self.clip) - between.mean()) / between.std(correction=0)
        else:
            values = channel if inside is None else channel[inside]
            result = (channel - values.mean()) / (values.std(correction=0) + 1e-8)
        return result if inside is None else result * inside


@dataclass(frozen=True)
class PlansV1:
    """The plans of one stage. ``spacing`` has as many entries as ``patch``; both are in transposed order."""

    patch: list[int]
    spacing: list[float]
    transpose: list[int]
    channels: list[Normalisation]
    classes: int
    architecture: dict[str, Any]
    cascade: bool
    mirrors: bool

    @classmethod
    def parse(cls, sidecar: Path, content: Any) -> "PlansV1":
        """Parse the content of the ``.pkl`` beside a checkpoint, as ``plans.pkl`` does not name a folder's stage."""
        try:
            return cls._parse(sidecar, content["name"], content["init"], content["plans"])
        except (KeyError, IndexError, TypeError, AttributeError) as error:
            raise UncertaintyError(f"{sidecar} is incomplete or not nnU-Net v1's ({first_line(error)}).") from None

    @classmethod
    def _parse(cls, sidecar: Path, trainer: str, arguments: tuple[Any, ...], plans: dict[str, Any]) -> "PlansV1":
        preprocessor = plans.get("preprocessor_name")
        if preprocessor not in (None, "GenericPreprocessor", "PreprocessorFor2D"):
            raise UncertaintyError(
                f"{sidecar} is refused: its preprocessor {preprocessor!r} is not one that monai-unc allows."
            )
        stage = plans["plans_per_stage"][arguments[6 if "_DDP" in trainer else 5] or 0]
        patch = np.asarray(stage["patch_size"]).tolist()
        pools = stage["num_pool_per_axis"]
        late_strides = [[1 + (max(pools) - count <= step) for count in pools] for step in range(max(pools))]
        strides = np.asarray(stage.get("pool_op_kernel_sizes", late_strides)).tolist()
        kernels = np.asarray(stage.get("conv_kernel_sizes", [[3] * len(patch)] * (len(strides) + 1))).tolist()
        return cls(
            patch=patch,
            spacing=np.asarray(stage["current_spacing"], float).tolist()[-len(patch) :],
            transpose=np.asarray(
                [0, 1, 2] if plans.get("transpose_forward") is None else plans["transpose_forward"]
            ).tolist(),
            channels=[_normalisation(plans, channel) for channel in range(plans["num_modalities"])],
            classes=int(plans["num_classes"]) + 1,
            architecture={
                "base_width": int(plans["base_num_features"]),
                "kernels": kernels,
                "strides": strides,
                "convolutions": int(plans.get("conv_per_stage", 2)),
            },
            cascade="Cascade" in trainer,
            mirrors="nomirror" not in trainer.lower(),
        )

    def build_network(self) -> UNetV1:
        """Build the untrained network. A cascade has one more input for each foreground class of its first stage."""
        mask_channels = self.classes - 1 if self.cascade else 0
        return UNetV1(len(self.channels) + mask_channels, self.classes, **self.architecture)


def _normalisation(plans: dict[str, Any], channel: int) -> Normalisation:
    scheme = str(plans["normalization_schemes"][channel])
    masked = bool(plans["use_mask_for_norm"][channel])
    if scheme not in ("CT", "CT2"):
        return Normalisation(scheme, masked)
    foreground = plans["dataset_properties"]["intensityproperties"][channel]
    clip = (float(foreground["percentile_00_5"]), float(foreground["percentile_99_5"]))
    return Normalisation(scheme, masked, clip, float(foreground["mean"]), float(foreground["sd"]))
