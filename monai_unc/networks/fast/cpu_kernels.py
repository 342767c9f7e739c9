"""Faster ways to run convolutional networks on a CPU, for one window at a time. Results change by rounding only.

Torch leaves oneDNN out for the small 3D maps of a single window, and its normalisations undo the channels-last
layout in which oneDNN is fastest. `CpuKernels` reroutes those calls while it is active, and touches no module.
It intercepts torch's functions because replacing modules would not reach the ``torch.cat`` in a network's ``forward``.

Each kernel takes the arguments of the torch function that it stands in for, and returns None to leave a call to torch.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

_LAYOUTS = {4: torch.channels_last, 5: torch.channels_last_3d}
_KNOWN_PACKAGES = ("torch", "monai", "dynamic_network_architectures", "monai_unc")
#: In these, only a normalisation reads a convolution's output, and only a convolution reads a concatenation.
_NNUNETS = ("PlainConvUNet", "ResidualEncoderUNet", "UNetV1")


def _is_plain(features: Tensor) -> bool:
    """Whether this is a single 2D or 3D feature map in float32 on a CPU."""
    return features.ndim in (4, 5) and len(features) == 1 and features.dtype == torch.float32 and features.is_cpu


def _instance_norm(
    input: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
    *,
    in_place: bool,
) -> Tensor | None:
    if not use_input_stats or running_mean is not None:
        return None
    return _group_norm(input, input.shape[1], weight, bias, eps, in_place=in_place)


def _group_norm(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    in_place: bool,
) -> Tensor | None:
    """Normalise a channels-last map in two passes. Torch's own kernel sums raw squares, and can be off by 0.05."""
    if not _is_plain(input) or input.is_contiguous():
        return None
    rows = _Rows(input, in_place)

    def group_means(parts: Tensor) -> Tensor:
        sums = parts.sum(dim=1).sum(dim=0).view(rows.width, num_groups, -1).sum(dim=(0, 2))
        return (sums * (num_groups / input.numel()))[:, None].expand(-1, input.shape[1] // num_groups).flatten()

    centred = rows.less(group_means(rows.values))
    return rows.scaled(centred, group_means(_folded_squares(centred)) + eps, weight, bias)


def _batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
    *,
    in_place: bool,
) -> Tensor | None:
    if training or running_mean is None or running_var is None or not _is_plain(input) or input.is_contiguous():
        return None
    rows = _Rows(input, in_place)
    return rows.scaled(rows.less(running_mean), running_var + eps, weight, bias)


def _folded_squares(rows: Tensor) -> Tensor:
    """Sum the squares into fewer rows. Writing all the squares out would take several times as long."""
    first, *others = rows.split(max(rows.shape[1] // 8, 2**16 // rows[:, 0].numel(), 1), dim=1)
    total = first * first
    for part in others:
        total[:, : part.shape[1]].addcmul_(part, part)
    return total


class _Rows:
    """A channels-last map as rows of whole lines of voxels, which keep the vector units busy if channels are few.

    ``values`` is ``(blocks, rows, line)``. Torch gives each thread whole blocks, so a thread keeps working on the part
    of the map that is in its own core's cache.
    """

    def __init__(self, features: Tensor, in_place: bool) -> None:
        self._in_place = in_place
        last = features.movedim(1, -1)
        self._shape, self.width = last.shape, last.shape[-2]
        self.values = last.reshape(math.gcd(math.prod(last.shape[:-2]), 32), -1, self.width * last.shape[-1])

    def along(self, per_channel: Tensor) -> Tensor:
        """Repeat the channels' values for each voxel of a line."""
        return per_channel.expand(self.width, -1).flatten()

    def less(self, per_channel: Tensor) -> Tensor:
        """Subtract a value from each channel."""
        return torch.sub(self.values, self.along(per_channel), out=self.values if self._in_place else None)

    def scaled(self, centred: Tensor, variance: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
        """Finish a normalisation in place, and give the map its shape back."""
        scale = variance.rsqrt() if weight is None else variance.rsqrt() * weight
        shift = torch.zeros_like(scale) if bias is None else bias
        torch.addcmul(self.along(shift), centred, self.along(scale), out=centred)
        return centred.view(self._shape).movedim(-1, 1)


_NORMS: dict[Any, Callable[..., Tensor | None]] = {
    functional.instance_norm: _instance_norm,
    functional.batch_norm: _batch_norm,
    functional.group_norm: _group_norm,
}


def kernels_apply_to(network: nn.Module) -> bool:
    """Whether this is a convolutional network from known packages, in float32 on a CPU with oneDNN.

    Other code may ``view`` a map, and need it contiguous.
    """
    if torch.is_autocast_enabled("cpu"):
        return False
    return torch.backends.mkldnn.is_available() and all(
        type(module).__module__.partition(".")[0] in _KNOWN_PACKAGES
        and not isinstance(module, nn.Linear | torch.jit.ScriptModule)
        and all(weight.is_cpu and weight.dtype == torch.float32 for weight in module.parameters(recurse=False))
        for module in network.modules()
    )


def _reads_each_map_once(network: nn.Module) -> bool:
    """Whether the network's feature maps can be overwritten instead of copied. A hook might keep one."""
    hooked = any(module._forward_hooks or module._forward_pre_hooks for module in network.modules())
    return type(network).__name__ in _NNUNETS and not hooked


def _for_each_axis(setting: int | Sequence[int], dims: int) -> tuple[int, ...]:
    return (setting,) * dims if isinstance(setting, int) else tuple(setting)


def _channels_last(tensor: Tensor) -> Tensor:
    return tensor.to(memory_format=_LAYOUTS[tensor.ndim])


@dataclass
class _ConvolvedPart:
    """A part of a concatenation, and its share of the convolution that follows."""

    part: Tensor
    version: int
    convolved: Tensor


class CpuKernels(TorchFunctionMode):
    """Reroutes torch's convolutions, normalisations and concatenations to the kernels of this module.

    Use one for networks to which the kernels apply, and whose weights do not change meanwhile.
    """

    def __init__(self, networks: Sequence[nn.Module]) -> None:
        super().__init__()
        self._in_place = all(map(_reads_each_map_once, networks))
        self._share_skips = self._bfloat16 = False
        #: Only these weights are worth caching. A parametrization such as weight norm makes a new one in each pass.
        self._parameters = {id(weight): weight for network in networks for weight in network.parameters()}
        self._weights: dict[tuple[int, int, int, torch.dtype], Tensor] = {}
        self._shares: dict[tuple[int, int], _ConvolvedPart] = {}
        #: The last concatenation, the version counters of it and its parts, and those parts.
        self._joined: tuple[Tensor, list[int], Sequence[Tensor]] | None = None

    @contextmanager
    def window(self, *, share_skips: bool) -> Iterator[None]:
        """Activate the kernels for the passes on one window.

        With ``share_skips``, a skip connection that is the very tensor of the last pass is convolved only once.
        """
        self._share_skips = share_skips
        try:
            with self:
                yield
        finally:
            self._shares, self._joined = {}, None

    @contextmanager
    def in_bfloat16(self) -> Iterator[None]:
        """Convolve in bfloat16 if the CPU has instructions for it. Pointwise convolutions, such as the head, do not."""
        self._bfloat16 = torch.cpu._is_avx512_bf16_supported() and torch.ops.mkldnn._is_mkldnn_bf16_supported()
        try:
            yield
        finally:
            self._bfloat16 = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        route = self._route(func)
        result = route(*args, **(kwargs or {})) if route else None
        return func(*args, **(kwargs or {})) if result is None else result

    def _route(self, func: Any) -> Callable[..., Tensor | None] | None:
        """Return the kernel that stands in for a torch function, if there is one.

        A table of bound methods would be a cycle, which keeps the copies of the weights long after their case.
        """
        if func in (torch.conv2d, torch.conv3d):
            return self._convolve
        if func in _NORMS:
            return partial(_NORMS[func], in_place=self._in_place)
        if func is torch.cat:
            return self._cat
        return _upsample if func is torch.conv_transpose3d else None

    def _cat(self, tensors: Sequence[Tensor], dim: int = 0, **others: Any) -> Tensor | None:
        """Concatenate two maps, and remember them so that the next convolution can take them one by one."""
        if dim != 1 or len(tensors) != 2 or others or not all(_is_plain(part) for part in tensors):
            return None
        first, second = tensors
        if self._in_place:  # the convolution takes the two parts, so a stand-in of the right shape will do
            joined = first.new_full((), torch.nan).expand(1, first.shape[1] + second.shape[1], *first.shape[2:])
        else:
            joined = torch.cat((first, second), 1)
        self._joined = joined, _versions(joined, *tensors), tuple(tensors)
        return joined

    def _convolve(
        self,
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
    ) -> Tensor | None:
        """Convolve with oneDNN in the channels-last layout, and a concatenation part by part."""
        if not _is_plain(input) or isinstance(padding, str) or groups != 1 or input.shape[1] != weight.shape[1]:
            return None
        padding, stride, dilation = (_for_each_axis(value, input.ndim - 2) for value in (padding, stride, dilation))
        is_lasting = id(weight) in self._parameters

        def convolve(part: Tensor, first: int, bias: Tensor | None) -> Tensor:
            in_bfloat16 = self._bfloat16 and weight[0, 0].numel() > 1 and weight.shape[1] > 1
            dtype = torch.bfloat16 if in_bfloat16 else torch.float32
            key = id(weight), first, part.shape[1], dtype
            if (kernels := self._weights.get(key)) is None:
                kernels = _channels_last(_fill_lanes(weight[:, first : first + part.shape[1]]).to(dtype))
                if is_lasting:
                    self._weights[key] = kernels
            offsets = None if bias is None else _fill_lanes(bias).to(dtype)
            result = torch.mkldnn_convolution(
                _channels_last(part.to(dtype)), kernels, offsets, padding, stride, dilation, 1
            ).float()
            return result[:, : len(weight)]

        joined, self._joined = self._joined, None
        if joined is None or joined[0] is not input or joined[1] != _versions(input, *joined[2]):
            return convolve(input, 0, bias)
        # Always in two halves, so that a pass gives the same bits whether or not it finds one of them done.
        first, second = joined[2]
        shares = []
        for part, start, offset in ((first, 0, bias), (second, first.shape[1], None)):
            share = self._shares.get((id(weight), start))
            if share is None or share.part is not part or share.version != part._version:
                share = _ConvolvedPart(part, part._version, convolve(part, start, offset))
                if self._share_skips and is_lasting and (start or not self._in_place):
                    self._shares[id(weight), start] = share
            shares.append(share.convolved)
        return shares[0].add_(shares[1]) if self._in_place else shares[0] + shares[1]


def _fill_lanes(weights: Tensor) -> Tensor:
    """Pad the output channels with zeros to a multiple of 8, where that is faster.

    Without AVX-512, channels that half fill the last of the 8 vector lanes take longer than full ones.
    """
    spare = 0 if torch.backends.cpu.get_cpu_capability() == "AVX512" else -len(weights) % 8
    return torch.cat([weights, weights.new_zeros(spare, *weights.shape[1:])]) if spare and len(weights) > 8 else weights


def _versions(*tensors: Tensor) -> list[int]:
    return [tensor._version for tensor in tensors]


def _upsample(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: int = 1,
    dilation: Any = 1,
) -> Tensor | None:
    """Run a transposed convolution whose kernel is its stride as a pointwise one, whose channels become voxels."""
    kernel = tuple(weight.shape[2:])
    settings = [_for_each_axis(setting, 3) for setting in (stride, padding, output_padding, dilation)]
    if not _is_plain(input) or groups != 1 or settings != [kernel, (0, 0, 0), (0, 0, 0), (1, 1, 1)]:
        return None
    sizes = input.shape[2:]
    pointwise = _channels_last(weight.movedim(1, -1).flatten(1).T[..., None, None, None])
    offsets = None if bias is None else bias.repeat(weight[0, 0].numel())
    blocks = torch.mkldnn_convolution(_channels_last(input), pointwise, offsets, [0] * 3, [1] * 3, [1] * 3, 1)
    interleaved = blocks.movedim(1, -1).reshape(*sizes, *kernel[:2], -1).permute(0, 3, 1, 4, 2, 5)
    return interleaved.reshape(1, *(size * step for size, step in zip(sizes, kernel, strict=True)), -1).movedim(-1, 1)
