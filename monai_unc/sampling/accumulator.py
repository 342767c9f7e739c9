"""Bringing samples back from their views into the running statistics.

An output arrives in slabs along its first spatial axis. A `Reading` turns them into probabilities as they come, so
that a large output is never held whole.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from monai_unc.measures.region import Region
from monai_unc.measures.statistics import (
    Activation,
    ClassStatistics,
    RunningStatistics,
    background_probability,
    hard_masks,
)
from monai_unc.sampling.memory import available_bytes, lacks_memory
from monai_unc.sampling.predictor import Predictor, not_finite
from monai_unc.sampling.sparse import SparseProbabilities
from monai_unc.sampling.view import View

#: Up to so many voxels, and voxels times classes, the statistics cover the whole image.
DENSE_VOXELS, DENSE_VALUES = 2**20, 2**24
#: Values of a large output that are turned into probabilities at once.
_CHUNK = 2**20
#: What the statistics and their temporaries take for each class that is possible in a voxel.
_BYTES_PER_ENTRY = 64


@dataclass
class Reading:
    """One output's probabilities so far. ``mass`` is their sum for each channel."""

    parts: list[Any]
    mass: Any = 0
    voxels: int = 0
    entries: int = 0


class Accumulator(ABC):
    def __init__(self, shape: tuple[int, ...], spacing: Sequence[float], predictor: Predictor) -> None:
        self.count = 0
        self._shape, self._spacing, self._predictor = shape, spacing, predictor
        self._activation = predictor.activation
        self._baseline: Reading | None = None

    @abstractmethod
    def read(self, reading: Reading, slab: Tensor, *, with_mass: bool = False) -> None:
        """Add the next ``(C, rows, *rest)`` of a blended output, which is left as it is and not kept."""

    def set_baseline(self, reading: Reading) -> None:
        """The unperturbed output. A view that moves voxels out of sight needs it."""
        self._baseline = reading

    @abstractmethod
    def add(self, reading: Reading, view: View | None = None, *, probed: bool = False) -> None:
        """A sample, as the view shows it. If it was ``probed``, it holds only where `needed` said."""

    @abstractmethod
    def classes(self) -> list[ClassStatistics]:
        """For each output channel."""

    def needed(self, view: View) -> Tensor | None:
        """Boolean ``(*spatial)``: the voxels of this view that bear on any voxel in doubt."""
        return None

    @property
    def share_in_doubt(self) -> float:
        return 1.0


def accumulator_for(
    channels: int, shape: tuple[int, ...], spacing: Sequence[float], predictor: Predictor, *, probing: bool
) -> Accumulator:
    dense = not probing and math.prod(shape) <= min(DENSE_VOXELS, DENSE_VALUES // channels)
    return (DenseAccumulator if dense else SparseAccumulator)(shape, spacing, predictor)


class DenseAccumulator(Accumulator):
    """Works on the samples' device, and waits for it only in `classes`."""

    def __init__(self, shape: tuple[int, ...], spacing: Sequence[float], predictor: Predictor) -> None:
        super().__init__(shape, spacing, predictor)
        self._statistics = RunningStatistics(self._activation)
        self._masks: list[Tensor] = []

    def read(self, reading: Reading, slab: Tensor, *, with_mass: bool = False) -> None:
        reading.parts.append(self._predictor.probabilities(slab.clone(memory_format=torch.contiguous_format)))

    @staticmethod
    def _whole(reading: Reading | None) -> Tensor:
        assert reading is not None
        if len(reading.parts) > 1:
            reading.parts = [torch.cat(reading.parts, dim=1)]
        return reading.parts[0]

    def add(self, reading: Reading, view: View | None = None, *, probed: bool = False) -> None:
        sample = self._whole(reading)
        if view is not None and view.is_exact:
            sample = view.undo(sample, self._spacing)
        elif view is not None:
            sample = view.undo_or(sample, self._spacing, self._whole(self._baseline))
        self._statistics.update(sample.flatten(1))
        self._masks.append(_packed(hard_masks(sample.flatten(1), self._activation)))
        self.count += 1

    def classes(self) -> list[ClassStatistics]:
        values, masks = self._statistics.result(), torch.stack(self._masks, dim=1).cpu().numpy()
        baseline = self._whole(self._baseline).flatten(1).cpu()
        if not (np.isfinite(values["mean"]).all() and baseline.isfinite().all()):
            raise not_finite()
        predicted = hard_masks(baseline, self._activation).numpy()
        return [
            ClassStatistics(
                region=Region(self._shape),
                rest=background_probability(channel, self._activation),
                masks=masks[channel],
                baseline=own,
                predicted=predicted[channel],
                mass=float(own.sum(dtype=np.float64)),
                **{name: each[channel] for name, each in values.items()},
            )
            for channel, own in enumerate(baseline.numpy())
        ]


def _packed(masks: Tensor) -> Tensor:
    """``numpy.packbits`` of each row, on the masks' device."""
    if masks.is_cpu:
        return torch.from_numpy(np.packbits(masks.numpy(), axis=1))
    bits = torch.nn.functional.pad(masks.to(torch.uint8), (0, -masks.shape[1] % 8)).unflatten(1, (-1, 8))
    return (bits << torch.arange(7, -1, -1, dtype=torch.uint8, device=masks.device)).sum(dim=2, dtype=torch.uint8)


class _GrowingClass:
    """One class's statistics on the voxels where some pass has found it possible, in the order in which they joined."""

    def __init__(self, activation: Activation, channel: int) -> None:
        self.statistics = RunningStatistics(activation, compact=True)
        self.rest = background_probability(channel, activation)
        self.index = np.empty(0, np.int32)
        self.masks: list[np.ndarray] = []

    def aligned(
        self, voxels: np.ndarray, values: np.ndarray, wins: np.ndarray, scratch: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Probabilities and a mask on ``index``, which grows to hold ``voxels``. ``scratch`` is a grid of zeros."""
        scratch[self.index] = np.arange(1, len(self.index) + 1)
        places = scratch[voxels] - 1
        scratch[self.index] = 0
        new = np.flatnonzero(places < 0)
        places[new] = len(self.index) + np.arange(len(new))
        self.index = np.concatenate([self.index, voxels[new]])
        self.statistics.extend(len(new), self.rest)
        probabilities, mask = np.full(len(self.index), self.rest, np.float32), np.full(len(self.index), self.rest > 0)
        probabilities[places], mask[places] = values, wins
        return probabilities, mask


class SparseAccumulator(Accumulator):
    """Works on the host. Tiny probabilities count as 0, so the statistics are right to within `CERTAIN`."""

    def __init__(self, shape: tuple[int, ...], spacing: Sequence[float], predictor: Predictor) -> None:
        super().__init__(shape, spacing, predictor)
        self._classes: list[_GrowingClass] = []
        self._in_doubt = np.zeros(math.prod(shape), bool)
        self._room = available_bytes()

    def read(self, reading: Reading, slab: Tensor, *, with_mass: bool = False) -> None:
        done = not slab.is_cpu  # a GPU makes the probabilities itself, and is waited for once
        slab = self._predictor.probabilities(slab).cpu() if done else slab
        for chunk in slab.split(max(_CHUNK // slab[:, 0].numel(), 1), dim=1):
            probabilities = (chunk if done else self._predictor.probabilities(chunk)).flatten(1)
            if not probabilities.sum().isfinite():
                raise not_finite()
            if with_mass:
                reading.mass += probabilities.sum(dim=1).double().numpy()
            reading.parts.append(SparseProbabilities.of(probabilities, reading.voxels, self._activation))
            reading.voxels += probabilities.shape[1]
            reading.entries += reading.parts[-1].entries
            if reading.entries * _BYTES_PER_ENTRY > self._room:
                expected = reading.entries * _BYTES_PER_ENTRY * len(self._in_doubt) / reading.voxels
                raise lacks_memory(
                    "the model leaves so many classes in doubt that it needs about", expected, self._room
                )

    @staticmethod
    def _whole(reading: Reading) -> SparseProbabilities:
        if len(reading.parts) > 1:
            reading.parts = [SparseProbabilities.joined(reading.parts)]
        return reading.parts[0]

    def set_baseline(self, reading: Reading) -> None:
        super().set_baseline(reading)
        self._in_doubt[self._whole(reading).voxels] = True

    def add(self, reading: Reading, view: View | None = None, *, probed: bool = False) -> None:
        pieces, scratch = self._by_class(reading, view, probed), np.zeros(len(self._in_doubt), np.int32)
        self._classes = self._classes or [_GrowingClass(self._activation, channel) for channel in range(len(pieces))]
        for own in self._classes:
            voxels, values, wins = map(np.concatenate, zip(*pieces.pop(0), strict=True))
            probabilities, mask = own.aligned(voxels, values, wins, scratch)
            own.statistics.update(torch.from_numpy(probabilities))
            own.masks.append(np.packbits(mask))
        self.count += 1

    def _by_class(self, reading: Reading, view: View | None, probed: bool) -> list[tuple[Any, ...]]:
        """For each channel, what each part of the sample has of it. This uses the reading up, so that a large sample is
        never held in more than two forms."""
        parts: Iterable[SparseProbabilities] = [self._whole(reading)]
        if view is not None:
            assert self._baseline is not None
            parts = self._whole(reading).undone(view, self._shape, self._spacing, self._whole(self._baseline))
        reading.parts = []
        sorted_parts = []
        for part in parts:
            kept = part.only(self._in_doubt[part.voxels]) if probed else part
            self._in_doubt[kept.voxels] = True
            sorted_parts.append(list(kept.by_class(self._activation)))
        return list(zip(*sorted_parts, strict=True))

    def needed(self, view: View) -> Tensor:
        return view.needed_for(self._shape, self._spacing, np.flatnonzero(self._in_doubt))

    @property
    def share_in_doubt(self) -> float:
        return float(self._in_doubt.mean())

    def classes(self) -> list[ClassStatistics]:
        assert self._baseline is not None
        result, scratch = [], np.zeros(len(self._in_doubt), np.int32)
        unperturbed = self._whole(self._baseline).by_class(self._activation)
        for own, found, mass in zip(self._classes, unperturbed, self._baseline.mass, strict=True):
            if not len(own.index) and not len(found[0]):  # any voxel will do, so that no statistic is empty
                found = np.zeros(1, np.int32), np.array([own.rest], np.float32), np.array([own.rest > 0])
            baseline, predicted = own.aligned(*found, scratch)
            length = -(-len(own.index) // 8)
            result.append(
                ClassStatistics(
                    region=Region(self._shape, own.index),
                    rest=own.rest,
                    masks=np.stack([np.pad(each, (0, length - len(each))) for each in own.masks]),
                    baseline=baseline,
                    predicted=predicted,
                    mass=float(mass),
                    **own.statistics.result(),
                )
            )
        return result
