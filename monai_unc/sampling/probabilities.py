"""One output's probabilities, kept only where a class is possible."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from monai_unc.measures.boxes import Box, box_shape
from monai_unc.sampling.allocator import release_freed_memory
from monai_unc.sampling.memory import available_bytes, lacks_memory
from monai_unc.sampling.predictor import Predictor

#: An image is small if it has no more voxels than the first, and no more voxels times classes than the second.
SMALL_VOXELS, SMALL_VALUES = 2**20, 2**24
#: On a large image no probability in any map is off by more than this.
TOLERANCE = 1e-3
#: There a class is absent up to this probability. It is applied twice: before and after a view is undone.
ABSENT = 0.4 * TOLERANCE
#: What the statistics and their temporaries take for each class that is possible in a voxel.
_BYTES_PER_ENTRY = 64
_STEPS_PER_RELEASE = 8


def values_at_once(device: torch.device) -> int:
    """How many probabilities to work on in one step. A CPU wants them in its cache, and a GPU wants few steps."""
    return 2**22 if device.type == "cpu" else 2**25


class Probabilities:
    """The probabilities ``(C, *shape)`` of an output that arrives in slabs along its first spatial axis.

    A small image's are kept whole. Of a large image's, only those are kept that differ from certain background.

    Args:
        probing: treat even a small image as large, because probing must know where the background is certain.
        within: boolean ``(*shape)``. The output counts only there, and all else is taken for background.

    Attributes:
        rest: ``(C,)``, each channel's probability in certain background.
        mass: ``(C,)``, each channel's sum over the image.
    """

    rest: Tensor
    mass: Tensor

    def __init__(
        self, predictor: Predictor, shape: Sequence[int], *, probing: bool = False, within: Tensor | None = None
    ) -> None:
        self.shape, self.activation = tuple(shape), predictor.activation
        self.is_sparse = probing
        self._predictor, self._within = predictor, within
        self._rows = self._entries = 0
        self._room = math.inf
        #: Slabs of a small image. For a large one, the kept values with their keys, ``voxel * C + channel``, in order.
        self._values: list[Tensor] = []
        self._keys: list[Tensor] = []

    def append(self, slab: Tensor) -> None:
        """Add the next ``(C, rows, ...)`` of the blended output, which is neither changed nor kept."""
        if not self._rows:
            self._begin(len(slab), slab.device)
        for chunk in slab.split(max(values_at_once(slab.device) // slab[:, 0].numel(), 1), dim=1):
            probabilities = self._predictor.probabilities(chunk)
            self.mass += probabilities.sum(dim=tuple(range(1, chunk.ndim)))
            if self.is_sparse:
                self._keep_possible(probabilities)
            else:
                self._values.append(probabilities.clone(memory_format=torch.contiguous_format))
            self._rows += chunk.shape[1]
        if self._rows == self.shape[0]:
            self._values = [torch.cat(self._values, dim=0 if self.is_sparse else 1)]
            self._keys = [torch.cat(self._keys)] if self.is_sparse else []

    def _begin(self, channels: int, device: torch.device) -> None:
        self.is_sparse |= math.prod(self.shape) > min(SMALL_VOXELS, SMALL_VALUES // channels)
        self.rest = ((torch.arange(channels, device=device) == 0) & (self.activation == "softmax")).float()
        self.mass = torch.zeros(channels, dtype=torch.double, device=device)
        if self.is_sparse and device.type == "cpu":  # a GPU raises an error of its own, and the host takes over
            self._room = available_bytes()

    def possible(self, probabilities: Tensor) -> Tensor:
        """Return where ``(C, ...)`` differs from certain background."""
        result = probabilities > ABSENT
        if self.activation == "softmax":
            result[0] = probabilities[0] < 1 - ABSENT
        return result

    def _keep_possible(self, probabilities: Tensor) -> None:
        possible = self.possible(probabilities).movedim(0, -1).contiguous()
        if self._within is not None:
            possible &= self._within[self._rows : self._rows + len(possible), ..., None]
        kept = possible.flatten().nonzero()[:, 0]
        self._values.append(probabilities.movedim(0, -1).take(kept))
        self._keys.append(kept.add_(self._rows * possible[0].numel()))
        self._entries += len(kept)
        if len(self._keys) % _STEPS_PER_RELEASE == 0 and kept.is_cpu:
            release_freed_memory()  # the kept pieces stop the heap from reusing the temporaries between them
        if (needed := self._entries * _BYTES_PER_ENTRY) > self._room:
            expected = needed * self.shape[0] / (self._rows + len(possible))
            raise lacks_memory("the model leaves so many classes in doubt that it needs about", expected, self._room)

    def crop(self, box: Box) -> Tensor | None:
        """Return the probabilities ``(C, *box)``, which must not be changed; None if all are certain background."""
        if not self.is_sparse:
            return self._values[0][:, *box]
        (keys,), (values,), channels = self._keys, self._values, len(self.rest)
        # Each line of the box along the last axis is one run of keys.
        firsts = keys.new_zeros(())
        for side, size in zip(box[:-1], self.shape[:-1], strict=True):
            firsts = firsts[..., None] * size + torch.arange(side.start, side.stop, device=keys.device)
        firsts = (firsts.flatten() * self.shape[-1] + box[-1].start) * channels
        width = (box[-1].stop - box[-1].start) * channels
        starts = torch.searchsorted(keys, firsts)
        counts = torch.searchsorted(keys, firsts + width) - starts
        if not (total := int(counts.sum())):
            return None
        line = torch.repeat_interleave(counts, output_size=total)
        entries = torch.arange(total, device=keys.device).add_((starts + counts - counts.cumsum(0))[line])
        places = keys[entries].add_((torch.arange(len(firsts), device=keys.device) * width - firsts)[line])
        result = self.background(box)
        result.movedim(0, -1).view(-1)[places] = values[entries]
        return result

    def dense(self, box: Box) -> Tensor:
        """As `crop`, but certain background is written out too."""
        return self.background(box) if (cropped := self.crop(box)) is None else cropped

    def background(self, box: Box) -> Tensor:
        """Return the probabilities ``(C, *box)`` of certain background, with each voxel's side by side in memory."""
        result = self.rest.new_zeros(*box_shape(box), len(self.rest))
        result[..., 0] = self.rest[0]
        return result.movedim(-1, 0)
