"""Faster ways to run convolutional networks on a CPU, for one window at a time. Results change by rounding only.

Torch leaves oneDNN out for the small 3D maps of a single window, and its normalisations undo the channels-last
layout in which oneDNN is fastest. `CpuKernels` reroutes those calls while it is active, and touches no module.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from monai.utils import ensure_tuple_rep
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

_LAYOUTS = {4: torch.channels_last, 5: torch.channels_last_3d}
_KNOWN_PACKAGES = ("torch", "monai", "dynamic_network_architectures", "monai_unc")


def kernels_apply_to(network: nn.Module) -> bool:
    """Only for convolutional networks from known packages: other code may ``view`` a map, and need it contiguous."""
    if torch.is_autocast_enabled("cpu"):
        return False
    return torch.backends.mkldnn.is_available() and all(
        type(module).__module__.partition(".")[0] in _KNOWN_PACKAGES
        and not isinstance(module, nn.Linear | torch.jit.ScriptModule)
        and all(weight.is_cpu and weight.dtype == torch.float32 for weight in module.parameters(recurse=False))
        for module in network.modules()
    )


def _channels_last(tensor: Tensor) -> Tensor:
    return tensor.to(memory_format=_LAYOUTS[tensor.ndim])


@dataclass
class _ConvolvedPart:
    """A part of a concatenation, and its share of the convolution that follows."""

    part: Tensor
    version: int
    convolved: Tensor


class CpuKernels(TorchFunctionMode):
    """Use one for networks whose weights do not change meanwhile."""

    def __init__(self) -> None:
        super().__init__()
        self._share_skips = False
        self._weights: dict[tuple[int, int, int], tuple[Tensor, Tensor]] = {}
        self._shares: dict[tuple[int, int], _ConvolvedPart] = {}
        self._joined: tuple[Tensor, list[int], Sequence[Tensor]] | None = None

    @contextmanager
    def window(self, *, share_skips: bool) -> Iterator[None]:
        """With ``share_skips``, a skip connection that is the very tensor of the last pass is convolved only once."""
        self._share_skips = share_skips
        try:
            with self:
                yield
        finally:
            self._shares, self._joined = {}, None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        route: Callable[..., Tensor | None] | None = _ROUTES.get(func)
        if func is torch.cat:
            route = self._cat
        elif func is torch.conv3d or func is torch.conv2d:
            route = self._convolve
        result = route(*args, **(kwargs or {})) if route else None
        return func(*args, **(kwargs or {})) if result is None else result

    def _cat(self, tensors: Sequence[Tensor], dim: int = 0, **others: Any) -> Tensor | None:
        if dim != 1 or len(tensors) != 2 or others or not all(_is_plain(part) for part in tensors):
            return None
        joined = torch.cat(tuple(tensors), 1)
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
        if not _is_plain(input) or isinstance(padding, str) or groups != 1 or input.shape[1] != weight.shape[1]:
            return None
        padding, stride, dilation = (ensure_tuple_rep(each, input.ndim - 2) for each in (padding, stride, dilation))

        def convolve(part: Tensor, first: int, bias: Tensor | None) -> Tensor:
            key = id(weight), first, part.shape[1]
            if key not in self._weights:
                kernels = _fill_lanes(weight[:, first : first + part.shape[1]])
                self._weights[key] = weight, _channels_last(kernels)
            kernels, offsets = self._weights[key][1], None if bias is None else _fill_lanes(bias)
            result = torch.mkldnn_convolution(_channels_last(part), kernels, offsets, padding, stride, dilation, 1)
            return result[:, : len(weight)]

        joined, self._joined = self._joined, None
        if joined is None or joined[0] is not input or joined[1] != _versions(input, *joined[2]):
            return convolve(input, 0, bias)
        # Always in two halves, so that a pass gives the same bits whether or not it finds one of them done.
        first, second = joined[2]
        shares = []
        for part, start, offset in ((first, 0, bias), (second, first.shape[1], None)):
            known = self._shares.get((id(weight), start))
            if known is None or known.part is not part or known.version != part._version:
                known = _ConvolvedPart(part, part._version, convolve(part, start, offset))
                if self._share_skips:
                    self._shares[id(weight), start] = known
            shares.append(known.convolved)
        return shares[0] + shares[1]


def _fill_lanes(weights: Tensor) -> Tensor:
    """Output channels that only half fill the last of the 8 vector lanes take longer than full ones."""
    spare = -len(weights) % 8
    return torch.cat([weights, weights.new_zeros(spare, *weights.shape[1:])]) if spare and len(weights) > 8 else weights


def _versions(*tensors: Tensor) -> list[int]:
    return [tensor._version for tensor in tensors]


def _is_plain(features: Tensor) -> bool:
    return features.ndim in _LAYOUTS and len(features) == 1 and features.dtype == torch.float32 and features.is_cpu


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
    """A transposed convolution whose kernel is its stride is one matrix product."""
    kernel = tuple(weight.shape[2:])
    settings = [ensure_tuple_rep(each, 3) for each in (stride, padding, output_padding, dilation)]
    if not _is_plain(input) or groups != 1 or settings != [kernel, (0, 0, 0), (0, 0, 0), (1, 1, 1)]:
        return None
    sizes = input.shape[2:]
    blocks = input[0].flatten(1).T @ weight.movedim(1, -1).flatten(1)
    if bias is not None:
        blocks += bias.repeat(weight[0, 0].numel())
    woven = blocks.view(*sizes, *kernel[:2], -1).permute(0, 3, 1, 4, 2, 5)
    return woven.reshape(1, *(size * step for size, step in zip(sizes, kernel, strict=True)), -1).movedim(-1, 1)


def _instance_norm(
    input: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor | None:
    return _normalise(input, input.shape[1], weight, bias, eps) if use_input_stats and running_mean is None else None


def _normalise(
    input: Tensor, num_groups: int, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5
) -> Tensor | None:
    """Group norm in two passes. Torch's own channels-last kernel sums raw squares, and can be off by 0.05."""
    if not _is_plain(input) or input.is_contiguous():
        return None
    rows = _Rows(input)

    def group_means(values: Tensor) -> Tensor:
        sums = values.sum(dim=0).view(rows.width, num_groups, -1).sum(dim=(0, 2))
        return (sums * (num_groups / values.numel()))[:, None].expand(-1, input.shape[1] // num_groups).flatten()

    centred = rows.values - rows.along(group_means(rows.values))
    return rows.scaled(centred, group_means(centred * centred) + eps, weight, bias)


def _batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor | None:
    if training or running_mean is None or running_var is None or not _is_plain(input) or input.is_contiguous():
        return None
    rows = _Rows(input)
    return rows.scaled(rows.values - rows.along(running_mean), running_var + eps, weight, bias)


class _Rows:
    """A channels-last map as rows of whole lines of voxels, which keep the vector units busy if channels are few."""

    def __init__(self, features: Tensor) -> None:
        last = features.movedim(1, -1)
        self._shape, self.width = last.shape, last.shape[-2]
        self.values = last.reshape(-1, self.width * last.shape[-1])

    def along(self, per_channel: Tensor) -> Tensor:
        return per_channel.expand(self.width, -1).flatten()

    def scaled(self, centred: Tensor, variance: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
        """Finish a normalisation in place, and give the map its shape back."""
        scale = variance.rsqrt() if weight is None else variance.rsqrt() * weight
        shift = torch.zeros_like(scale) if bias is None else bias
        torch.addcmul(self.along(shift), centred, self.along(scale), out=centred)
        return centred.view(self._shape).movedim(-1, 1)


_ROUTES: dict[Any, Callable[..., Tensor | None]] = {
    torch.conv_transpose3d: _upsample,
    functional.instance_norm: _instance_norm,
    functional.batch_norm: _batch_norm,
    functional.group_norm: _normalise,
}
