"""Running the networks over all windows of an image, and blending one or more outputs. One such run is a sweep."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from monai_unc.errors import UncertaintyError, dimensions
from monai_unc.inferers.predictor import Member, Predictor, logits_of
from monai_unc.metrics.interpolation import MANY_CHANNELS
from monai_unc.metrics.statistics import activated
from monai_unc.networks.fast.cpu_kernels import CpuKernels
from monai_unc.networks.fast.replay import Replays
from monai_unc.networks.private_copy import evaluation_copy, private_copy

#: Gives the outputs ``(B, C, *spatial)`` for one window or a batch of them, which comes with the number of the first.
WindowPasses = Callable[[Tensor, int], list[Tensor]]
#: Gives a network's logits for a window and its number, and leaves the window as it is.
NetworkPass = Callable[[int, nn.Module, Tensor], Tensor]
#: Installs hooks on the network for one pass.
Listener = Callable[[], AbstractContextManager[object]]

#: An output of up to so many bytes may be held whole.
WHOLE_OUTPUT_BYTES = 2**31


def join_slabs(slabs: Iterable[Tensor], rows: int, dim: int = 1) -> Tensor:
    """Concatenate slabs along ``dim``, where they have ``rows`` rows in all. A single slab is not copied."""
    result, start = torch.empty(0), 0
    for slab in slabs:
        if slab.shape[dim] == rows:
            result = slab
            continue
        if not start:
            result = slab.new_empty(*slab.shape[:dim], rows, *slab.shape[dim + 1 :])
        result.narrow(dim, start, slab.shape[dim]).copy_(slab)
        start += slab.shape[dim]
    return result


def zeros_like(output: Tensor, shape: Sequence[int]) -> Tensor:
    """Return zeros ``(C, *shape)`` with the channels, type and device of ``output``; channels-last if that is."""
    if output.stride(0) == 1:
        return output.new_zeros(*shape, len(output)).movedim(-1, 0)
    return output.new_zeros(len(output), *shape)


@contextmanager
def without_gradients() -> Iterator[None]:
    """Switch gradients off. Inference mode would do too, but it drops the version counters that replay needs."""
    with torch.inference_mode(False), torch.no_grad():
        yield


def unpinned(inferer: Callable[..., Any]) -> Callable[..., Any]:
    """Copy an inferer so that it works where the image is, whatever GPU it names. It may still blend on the host."""
    copy: Any = private_copy(inferer)
    if hasattr(copy, "sw_device") and hasattr(copy, "device"):  # MONAI's sliding windows
        copy.sw_device, copy.device = None, "cpu" if str(copy.device) == "cpu" else None
    return copy


def plain_pass(_number: int, network: nn.Module, window: Tensor, listeners: Sequence[Listener] = ()) -> Tensor:
    """Return the network's logits without dropout. The window is copied, because a network may change its input."""
    with ExitStack() as stack:
        for listener in listeners:
            stack.enter_context(listener())
        return logits_of(network(window.clone()))


class WindowRunner:
    """Runs a predictor's networks over the windows of one case. Use it within `without_gradients`.

    Attributes:
        predictor: has private copies of the networks in eval mode, so that the ``originals`` are never touched.
    """

    @without_gradients()
    def __init__(self, predictor: Predictor) -> None:
        self.originals = predictor.networks
        networks = tuple(evaluation_copy(network) for network in predictor.networks)
        self.predictor = replace(predictor, networks=networks, windows=unpinned(predictor.windows))
        self._kernels = CpuKernels(networks) if self.predictor.uses_cpu_kernels else None

    def passes(self, member: Member, runs: Sequence[NetworkPass], replays: Replays | None = None) -> WindowPasses:
        """Return a function that does each of ``runs`` on a window, with this member's fold and mirror.

        Its outputs are logits or probabilities, whichever the predictor blends. Windows are mirrored one by one, as in
        nnU-Net.
        """
        network, dims = self.predictor.networks[member.fold], [axis + 2 for axis in member.mirror]
        weight = next(network.parameters(), None)

        def outputs(window: Tensor, number: int) -> list[Tensor]:
            shown = window.flip(dims) if dims else window
            shown = shown if weight is None else shown.to(weight.device)
            calls = [partial(run, number) for run in runs]
            calls[:-1] = [partial(_copied, call) for call in calls[:-1]]  # a network may reuse its output's buffer
            with self._computing(shown, share_skips=len(calls) > 1):
                if replays and len(shown) == 1:
                    results = replays.run(calls, shown, number)
                else:
                    results = [call(network, shown) for call in calls]
            blends_logits = self.predictor.blend == "logits"
            for index, logits in enumerate(results):
                logits = (logits.flip(dims) if dims else logits).float()
                results[index] = logits if blends_logits else activated(logits[0], self.predictor.activation)[None]
            return results

        return outputs

    def mean_of(self, members: Mapping[Member, NetworkPass]) -> WindowPasses:
        """Return a function that averages these members' outputs on a window."""
        first, *others = (self.passes(member, [run]) for member, run in members.items())

        def mean(window: Tensor, number: int) -> list[Tensor]:
            (total,) = first(window, number)
            total = total.clone() if others else total
            for passes in others:
                total += passes(window, number)[0]
            return [total.div_(len(members)) if others else total]

        return mean

    def halved(self, passes: WindowPasses) -> WindowPasses:
        """Convert the outputs to half precision, which halves the memory that blends them. Not for the mask.

        A softmax's logits are measured from each voxel's largest, which changes no probability and keeps those that
        matter small enough to be precise.
        """
        shifts = self.predictor.activation == "softmax" and self.predictor.blend == "logits"

        def outputs(window: Tensor, number: int) -> list[Tensor]:
            results = passes(window, number)
            shifted = (output.sub_(output.amax(dim=1, keepdim=True)) if shifts else output for output in results)
            return [output.clamp_(-3e4, 3e4).half() for output in shifted]

        return outputs

    def in_bfloat16(self) -> AbstractContextManager[None]:
        """Return a context in which one pass convolves in bfloat16, where the CPU kernels apply."""
        return self._kernels.in_bfloat16() if self._kernels else nullcontext()

    def _computing(self, window: Tensor, *, share_skips: bool) -> AbstractContextManager[object]:
        """Return the context for a window's passes: the CPU kernels, CUDA's autocast, or neither."""
        if self._kernels:
            return self._kernels.window(share_skips=share_skips)
        return torch.autocast("cuda") if self.predictor.autocast and window.is_cuda else nullcontext()

    def slabs(
        self, image: Tensor, passes: WindowPasses, count: int, needed: Tensor | None = None, *, batched: bool = False
    ) -> Iterator[Tensor]:
        """Blend ``count`` outputs, and yield them as ``(count, C, rows, *rest)``. The next slab may overwrite the last.

        The outputs pass through the inferer as extra channels, so any inferer will do. Windows run one at a time,
        so that no draw depends on the inferer's batch size.

        Args:
            needed: boolean ``(*spatial)``. Windows without such a voxel are skipped, and the result holds only there.
            batched: the passes draw nothing, so they get the inferer's batches whole, as in the model's own run.
        """
        done = 0
        channels, dtype = 0, image.dtype  # known once the first window has run

        def predict_whole(window: Tensor) -> Tensor:
            nonlocal channels, dtype, done
            number, done = done, done + len(window)
            if needed is not None and channels and not window[:, -1].any():
                return window.new_zeros(len(window), channels, *window.shape[2:], dtype=dtype)
            result = _side_by_side(passes(window[:, : len(image)], number)).to(window.device)
            channels, dtype = result.shape[1], result.dtype
            return result

        def predict(batch: Tensor) -> Tensor:
            if len(batch) == 1 or (batched and self.predictor.blend == "logits"):
                return predict_whole(batch)
            return torch.cat([predict_whole(window).clone() for window in batch.split(1)])

        inputs = (image if needed is None else torch.cat([image, needed[None].to(image.device)]))[None]
        windows = self.predictor.windows
        if not hasattr(windows, "slabs"):
            yield self._checked(windows(inputs, predict), image.shape[1:], count).to(image.device)
        else:
            for slab in windows.slabs(inputs, predict):
                yield self._checked(slab, (slab.shape[2], *image.shape[2:]), count)

    def is_large(self, image: Tensor) -> bool:
        """Whether the image's output is too large to be held whole, and the inferer can yield it in slabs."""
        output_bytes = 4 * (self.predictor.channels or 0) * math.prod(image.shape[1:])
        return output_bytes > WHOLE_OUTPUT_BYTES and hasattr(self.predictor.windows, "slabs")

    def _checked(self, result: Tensor, shape: Sequence[int], count: int) -> Tensor:
        """Check a blended result's shape, and split its channels into ``(count, C, *shape)``."""
        if result.shape[2:] != tuple(shape):
            raise UncertaintyError(
                f"The network turns {dimensions(shape)} voxels into {dimensions(result.shape[2:])}, "
                "but must give one output per voxel."
            )
        if self.predictor.activation == "softmax" and result.shape[1] == count:
            raise UncertaintyError("The network has one output channel, so its activation must be sigmoid.")
        return result[0].unflatten(0, (count, -1))


def _copied(call: Callable[[nn.Module, Tensor], Tensor], network: nn.Module, window: Tensor) -> Tensor:
    return call(network, window).clone()


def _side_by_side(outputs: Sequence[Tensor]) -> Tensor:
    """Concatenate outputs ``(B, C, *spatial)`` along their channels."""
    if outputs[0].shape[1] < MANY_CHANNELS:
        outputs = [output.contiguous() for output in outputs]
    return outputs[0] if len(outputs) == 1 else torch.cat(tuple(outputs), dim=1)
