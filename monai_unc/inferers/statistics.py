"""One output's probabilities, and the running statistics of all samples, both kept only where a class is possible.

The image is cut into tiles. A sample is written out one tile at a time, where its view is undone. Each tile keeps
statistics only for its entries: the pairs of a class and a voxel that some pass has found possible.
"""

import math
from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor

from monai_unc.inferers.predictor import Predictor, not_finite
from monai_unc.machine import STEPS_PER_RELEASE, available_bytes, lacks_memory, release_freed_memory, releasing_memory
from monai_unc.metrics.boxes import Box, VoxelSet, box_shape, moved_index, tiles, whole_grid
from monai_unc.metrics.statistics import ClassStatistics, RunningStatistics, background_probability, hard_masks
from monai_unc.transforms.traces import Trace
from monai_unc.transforms.views import View

#: An image is small if it has no more voxels than the first, and no more voxels times classes than the second.
SMALL_VOXELS, SMALL_VALUES = 2**20, 2**24
#: On a large image no probability in any map is off by more than this.
TOLERANCE = 1e-3
#: There a class is absent up to this probability. It is applied twice: before and after a view is undone.
ABSENT = 0.4 * TOLERANCE
#: What the statistics and their temporaries take for each class that is possible in a voxel.
_BYTES_PER_ENTRY = 64


def values_at_once(device: torch.device) -> int:
    """How many probabilities to work on in one step. A CPU wants them in its cache, and a GPU wants few steps."""
    return 2**22 if device.type == "cpu" else 2**25


class Probabilities:
    """The probabilities ``(C, *shape)`` of an output that arrives in slabs along its first spatial axis.

    A small image's are kept whole. Of a large image's, only those are kept that differ from certain background.

    Attributes:
        rest: ``(C,)``, each channel's probability in certain background.
        mass: ``(C,)``, each channel's sum over the image.
    """

    rest: Tensor
    mass: Tensor
    is_sparse: bool

    def __init__(self, predictor: Predictor, shape: Sequence[int]) -> None:
        self.shape, self.activation = tuple(shape), predictor.activation
        self._predictor = predictor
        self._rows = self._entries = 0
        self._free_bytes = math.inf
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
            self._join_pieces()

    def _join_pieces(self) -> None:
        if not self.is_sparse:
            self._values = [torch.cat(self._values, dim=1)]
            return
        for pieces in (self._values, self._keys):
            pieces[:] = [torch.cat(pieces)]
            release_freed_memory()

    def _begin(self, channels: int, device: torch.device) -> None:
        self.is_sparse = math.prod(self.shape) > min(SMALL_VOXELS, SMALL_VALUES // channels)
        self.rest = ((torch.arange(channels, device=device) == 0) & (self.activation == "softmax")).float()
        self.mass = torch.zeros(channels, dtype=torch.double, device=device)
        self._key_type = torch.int32 if channels * math.prod(self.shape) < 2**31 else torch.int64
        if self.is_sparse and device.type == "cpu":  # a GPU raises an error of its own, and the host takes over
            self._free_bytes = available_bytes()

    def possible(self, probabilities: Tensor) -> Tensor:
        """Return where ``(C, ...)`` differs from certain background."""
        result = probabilities > ABSENT
        if self.activation == "softmax":
            result[0] = probabilities[0] < 1 - ABSENT
        return result

    def _keep_possible(self, probabilities: Tensor) -> None:
        possible = self.possible(probabilities).movedim(0, -1).contiguous()
        kept = possible.flatten().nonzero()[:, 0]
        self._values.append(probabilities.movedim(0, -1).take(kept))
        self._keys.append(kept.add_(self._rows * possible[0].numel()).to(self._key_type))
        self._entries += len(kept)
        if len(self._keys) % STEPS_PER_RELEASE == 0 and kept.is_cpu:
            release_freed_memory()
        if (needed := self._entries * _BYTES_PER_ENTRY) > self._free_bytes:
            expected = needed * self.shape[0] / (self._rows + len(possible))
            raise lacks_memory(
                "the model leaves so many classes in doubt that it needs about", expected, self._free_bytes
            )

    def tiles(self) -> Iterable[Box]:
        """Cut the image into boxes whose probabilities can be worked on in one step."""
        return tiles(self.shape, values_at_once(self.rest.device) // len(self.rest))

    def crop(self, box: Box) -> Tensor | None:
        """Return the probabilities ``(C, *box)``, which must not be changed; None if all are certain background."""
        if not self.is_sparse:
            return self._values[0][:, *box]
        (keys,), (values,), channels = self._keys, self._values, len(self.rest)
        # Each line of the box along the last axis is one run of keys.
        firsts = torch.zeros((), dtype=torch.long, device=keys.device)
        for side, size in zip(box[:-1], self.shape[:-1], strict=True):
            firsts = firsts[..., None] * size + torch.arange(side.start, side.stop, device=keys.device)
        firsts = (firsts.flatten() * self.shape[-1] + box[-1].start) * channels
        width = (box[-1].stop - box[-1].start) * channels
        starts = torch.searchsorted(keys, firsts.to(keys.dtype))
        counts = torch.searchsorted(keys, (firsts + width).to(keys.dtype)) - starts
        if not (total := int(counts.sum())):
            return None
        line = torch.repeat_interleave(counts, output_size=total)
        entries = torch.arange(total, device=keys.device).add_((starts + counts - counts.cumsum(0))[line])
        places = keys[entries].long().add_((torch.arange(len(firsts), device=keys.device) * width - firsts)[line])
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


class Statistics:
    """The running statistics of one image's samples, on their device.

    Args:
        baseline: the unperturbed probabilities. They stand in where a view has moved voxels out of sight.
        spacing: the voxel size in mm.
    """

    def __init__(self, baseline: Probabilities, spacing: Sequence[float]) -> None:
        self.count, self.channels = 0, len(baseline.rest)
        self._baseline, self._spacing, self._shape = baseline, spacing, baseline.shape
        self._mass = baseline.mass.clone()  # of all passes; it is finite only if each of them was
        self._tiles = [_Tile(box, baseline) for box in baseline.tiles()]

    def update(self, sample: Probabilities, view: View | Trace) -> None:
        """Add a sample, given as this view shows it."""
        for tile in releasing_memory(self._tiles, self._mass.device):
            tile.update(self._undone(sample, view, tile.box))
        self._mass += sample.mass
        self.count += 1

    def _undone(self, sample: Probabilities, view: View | Trace, box: Box) -> Tensor | None:
        """Return the sample on a box of the untransformed image, or None if it is certain background there."""
        placed = view.place(box, self._shape, self._spacing)
        shown = sample.crop(placed.source)
        found = None if shown is None else placed.undo(shown)
        if not placed.leaves_the_image or (found is None and self._baseline.crop(box) is None):
            return found
        found = sample.background(box) if found is None else found
        return torch.where(placed.in_view(found.device), found, self._baseline.dense(box))

    def classes(self) -> list[ClassStatistics]:
        """Return the statistics of each output channel. This uses the tiles up, so no update may follow."""
        if not self._mass.isfinite().all():
            raise not_finite()
        results = [tile.result() for tile in releasing_memory(self._tiles, self._mass.device)]
        by_tile, sizes = zip(*results, strict=True)
        classes: list[dict[str, Tensor]] = [{} for _ in self._mass]
        for name in list(by_tile[0]):  # one field at a time, so that only one is ever held twice
            parts = [fields.pop(name).split(counts, dim=-1) for fields, counts in zip(by_tile, sizes, strict=True)]
            for fields, pieces in zip(classes, zip(*parts, strict=True), strict=True):
                fields[name] = torch.cat(pieces, dim=-1)
            if self._baseline.is_sparse:
                release_freed_memory()
        return [
            ClassStatistics(
                voxels=VoxelSet(self._shape, fields.pop("voxels")),
                rest=background_probability(channel, self._baseline.activation),
                overlaps=_overlaps(fields.pop("masks"), self.count),
                entropy=fields.pop("entropy", fields["entropy_term"]),
                mass=mass,
                **fields,
            )
            for channel, (fields, mass) in enumerate(zip(classes, self._baseline.mass.tolist(), strict=True))
        ]


class _Tile:
    """The statistics of one box. An entry's key is its flat position in ``(C, *box)``."""

    def __init__(self, box: Box, baseline: Probabilities) -> None:
        self.box, self._baseline = box, baseline
        self._size, device = math.prod(box_shape(box)), baseline.rest.device
        self._keys = torch.zeros(0, dtype=torch.int32, device=device)
        self._running = RunningStatistics(baseline.activation, device, compact=baseline.is_sparse)
        #: ``(bytes, entries)``, with a bit for each sample: whether its mask has that class in that voxel.
        self._masks = torch.zeros(0, 0, dtype=torch.uint8, device=device)
        if not baseline.is_sparse:
            self._extend(torch.arange(len(baseline.rest) * self._size, device=device))
        elif (probabilities := baseline.crop(box)) is not None:
            self._cover(probabilities)

    def _cover(self, probabilities: Tensor) -> None:
        """Add an entry wherever ``(C, *box)`` differs from certain background."""
        possible = self._baseline.possible(probabilities).flatten()
        possible[self._keys] = False
        self._extend(possible.nonzero()[:, 0])

    def _extend(self, keys: Tensor) -> None:
        if len(keys):
            self._keys = torch.cat([self._keys, keys.int()])
            self._running.extend(self._baseline.rest[0] * (keys < self._size))
            self._masks = torch.cat([self._masks, self._masks.new_zeros(len(self._masks), len(keys))], dim=1)

    def update(self, probabilities: Tensor | None) -> None:
        """Add a sample ``(C, *box)``. None stands for certain background."""
        byte, bit = divmod(self._running.count, 8)
        if not bit:
            self._masks = torch.cat([self._masks, self._masks.new_zeros(1, len(self._keys))])
        if probabilities is not None and len(self._keys) < probabilities.numel():
            self._cover(probabilities)
        values, mask = self._at_entries(probabilities)
        self._masks[byte] |= mask.to(torch.uint8) << bit
        self._running.update(values)

    def _at_entries(self, probabilities: Tensor | None) -> tuple[Tensor, Tensor]:
        """Return each entry's probability, and whether the mask of these probabilities has it."""
        if probabilities is None:
            values = self._baseline.rest[0] * (self._keys < self._size)
            return values, values > 0
        if not self._baseline.is_sparse:  # the entries are all values, in their own order
            return probabilities.flatten(), hard_masks(probabilities, self._baseline.activation).flatten()
        channels, voxels = self._channels_and_voxels()
        table = probabilities.flatten(1)
        values = table[channels, voxels]
        if self._baseline.activation == "sigmoid":
            return values, values > 0.5
        return values, table.max(dim=0).indices.index_select(0, voxels) == channels

    def _channels_and_voxels(self) -> tuple[Tensor, Tensor]:
        channels = self._keys.div(self._size, rounding_mode="trunc")
        return channels, self._keys - channels * self._size

    def voxels(self) -> Tensor:
        """Return each entry's flat position in the image."""
        return moved_index(self._channels_and_voxels()[1], self.box, whole_grid(self._baseline.shape))

    def result(self) -> tuple[dict[str, Tensor], list[int]]:
        """Return the fields of the entries, sorted by channel, and how many entries each channel has."""
        baseline, predicted = self._at_entries(self._baseline.crop(self.box))
        fields = self._running.result() | {"baseline": baseline, "predicted": predicted}
        fields |= {"voxels": self.voxels(), "masks": self._masks, "found": self._masks.any(dim=0).bool()}
        channels, _ = self._channels_and_voxels()
        if self._baseline.is_sparse:
            order = channels.short().argsort(stable=True)
            fields = {name: values[..., order] for name, values in fields.items()}
        del self._keys, self._masks
        return fields, channels.bincount(minlength=len(self._baseline.rest)).tolist()


def _overlaps(masks: Tensor, samples: int) -> np.ndarray:
    """Count the voxels that each two samples' masks share, from their bits ``(bytes, V)``."""
    shifts = torch.arange(8, dtype=torch.uint8, device=masks.device)[:, None]
    total = torch.zeros(samples, samples, dtype=torch.double, device=masks.device)
    voxels = min(values_at_once(masks.device) // samples, 2**24)  # so many ones add up exactly in float32
    for part in masks[:, masks.any(dim=0).bool()].split(voxels, dim=1):
        bits = ((part[:, None] >> shifts) & 1).flatten(0, 1)[:samples].float()
        with torch.autocast(bits.device.type, enabled=False):
            total += bits @ bits.T
    return total.long().cpu().numpy()
