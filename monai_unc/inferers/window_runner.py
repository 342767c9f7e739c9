"""Running the networks over all windows of an image, and blending one or more outputs. One such run is a sweep."""

import math
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from monai_unc.errors import UncertaintyError, dimensions
from monai_unc.inferers.predictor import Member, Predictor
from monai_unc.machine import release_freed_memory
from monai_unc.metrics.interpolation import MANY_CHANNELS
from monai_unc.metrics.statistics import activated
from monai_unc.networks.dropout import DropoutWrapper
from monai_unc.networks.fast.pieces import CutNetwork
from monai_unc.networks.fast.replay import Replays
from monai_unc.networks.private_copy import evaluation_copy, private_copy
from monai_unc.networks.sites import Change, Site, intercepting, logits_of

#: Gives the outputs ``(B, C, *spatial)`` for one window or a batch of them, which comes with the number of the first.
WindowPasses = Callable[[Tensor, int], list[Tensor]]

#: An output of up to so many bytes may be held whole.
WHOLE_OUTPUT_BYTES = 2**31


class Pass(NamedTuple):
    """One run of a network on every window: the model's own, or with the dropout of a ``wrapper`` that of a sample.

    Attributes:
        listen: sees the features at ``taps``.
    """

    wrapper: DropoutWrapper | None = None
    sample: int = 0
    taps: Sequence[Site] = ()
    listen: Change | None = None

    def in_torch(self, number: int, network: nn.Module, windows: Tensor) -> Tensor:
        """Return the logits of windows numbered from ``number``. They are copied, as a network may change them."""
        hooks: Any = intercepting(network, self.taps, self.listen) if self.listen else nullcontext()
        if self.wrapper:
            hooks = self.wrapper.intercepting(network, self.wrapper.drawing(self.sample, number, len(windows)))
        with hooks:
            return logits_of(network(windows.clone()))


PLAIN = Pass()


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


class WindowRunner:
    """Runs a predictor's networks over the windows of one case. Use it within `without_gradients`.

    Attributes:
        predictor: has private copies of the networks in eval mode, so that the ``originals`` are never touched.
        converted: the networks in OpenVINO, one for each fold; or none.
        sample_seconds: spent in passes with dropout so far.
    """

    @without_gradients()
    def __init__(self, predictor: Predictor) -> None:
        self.originals = predictor.networks
        networks = tuple(evaluation_copy(network) for network in predictor.networks)
        self.predictor = replace(predictor, networks=networks, windows=unpinned(predictor.windows))
        self.converted: Sequence[CutNetwork] = ()
        self.sample_seconds = 0.0
        self._working: CutNetwork | None = None

    def passes(self, member: Member, runs: Sequence[Pass], replays: Replays | None = None) -> WindowPasses:
        """Return a function that does each of ``runs`` on a window, with this member's fold and mirror.

        Its outputs are logits or probabilities, whichever the predictor blends. Windows are mirrored one by one, as in
        nnU-Net.
        """
        dims, device = [axis + 2 for axis in member.mirror], self.predictor.device

        def outputs(window: Tensor, number: int) -> list[Tensor]:
            shown, results = (window.flip(dims) if dims else window).to(device), []
            with self.in_its_precision(shown):
                start = time.perf_counter()
                for run, logits in zip(runs, self._logits(member.fold, runs, replays, shown, number), strict=True):
                    logits = (logits.flip(dims) if dims else logits).float()
                    if self.predictor.blend == "probabilities":
                        logits = activated(logits.transpose(0, 1), self.predictor.activation).transpose(0, 1)
                    results.append(logits)
                    start, before = time.perf_counter(), start
                    self.sample_seconds += start - before if run.wrapper else 0
            return results

        return outputs

    def in_its_precision(self, window: Tensor) -> AbstractContextManager[object]:
        """Return the context of a pass on this window: autocast on a GPU, if the model asks for it."""
        return torch.autocast("cuda") if self.predictor.autocast and window.is_cuda else nullcontext()

    def _logits(
        self, fold: int, runs: Sequence[Pass], replays: Replays | None, windows: Tensor, number: int
    ) -> Iterator[Tensor]:
        """Yield each pass's logits: from the converted network if it was made for such windows, or else from torch."""
        if self.converted and windows.shape[1:] == self.converted[fold].shape[1:]:
            if self._working not in (None, self.converted[fold]):
                self.rest()
                release_freed_memory(above=0)
            self._working = self.converted[fold]
            changes = [run.wrapper and run.wrapper.drawing(run.sample, number, len(windows)) for run in runs]
            yield from self.converted[fold].run(windows, changes, runs[0].listen)
            return
        network = self.predictor.networks[fold]

        def in_torch(run: Pass, copy: nn.Module, shown: Tensor) -> Tensor:
            """A replay's proof runs another copy on made-up windows, which nobody must listen to."""
            return (run if copy is network else run._replace(listen=None)).in_torch(number, copy, shown)

        calls = [partial(in_torch, run) for run in runs]
        results = replays.run(calls, windows, number) if replays else (call(network, windows) for call in calls)
        for index, logits in enumerate(results, 1):
            yield logits.clone() if index < len(calls) else logits  # a network may reuse its output's buffer

    def rest(self) -> None:
        """Free the working memory of the converted network that ran last, so that only one fold ever holds any."""
        if self._working:
            self._working.release()
        self._working = None

    def mean_of(self, members: Mapping[Member, Pass]) -> WindowPasses:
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

    def slabs(self, image: Tensor, passes: WindowPasses, count: int) -> Iterator[Tensor]:
        """Blend ``count`` outputs, and yield them as ``(count, C, rows, *rest)``. The next slab may overwrite the last.

        The outputs pass through the inferer as extra channels, so any inferer will do. Each window has a number of its
        own, so that no draw depends on the inferer's batch size.
        """
        done = 0

        def outputs(batch: Tensor) -> Tensor:
            nonlocal done
            number, done = done, done + len(batch)
            return _side_by_side(passes(batch, number)).to(batch.device)

        def predict(batch: Tensor) -> Tensor:
            if self.predictor.is_compiled and len(batch) > 1:  # each other size of batch would be compiled anew
                return torch.cat([outputs(window).clone() for window in batch.split(1)])
            return outputs(batch)

        inputs = image[None]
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


def _side_by_side(outputs: Sequence[Tensor]) -> Tensor:
    """Concatenate outputs ``(B, C, *spatial)`` along their channels."""
    if outputs[0].shape[1] < MANY_CHANNELS:
        outputs = [output.contiguous() for output in outputs]
    return outputs[0] if len(outputs) == 1 else torch.cat(tuple(outputs), dim=1)
