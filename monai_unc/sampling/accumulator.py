"""Bringing samples back from their views into the running statistics."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from monai_unc.measures.region import Region, possible_foreground
from monai_unc.measures.statistics import RunningStatistics
from monai_unc.sampling.predictor import Predictor
from monai_unc.sampling.view import View

#: Up to this many voxels, statistics cover the whole image.
DENSE_VOXELS = 2**20


class Accumulator:
    """On a large image the statistics cover only voxels that some pass has found to be possible foreground.

    A voxel that joins late counts as exact background in the earlier samples, which is right to within `CERTAIN`.
    """

    def __init__(self, image: Tensor, spacing: Sequence[float], predictor: Predictor, *, sparse: bool = False) -> None:
        self.statistics = RunningStatistics(predictor.activation)
        self._spacing, self._predictor = spacing, predictor
        shape = tuple(image.shape[1:])
        self.region = Region(shape)
        if sparse or math.prod(shape) > DENSE_VOXELS:
            self.region = Region(shape, torch.zeros(0, dtype=torch.long, device=image.device))
            self._outside = torch.ones(math.prod(shape), dtype=torch.bool, device=image.device)
        self._output: Tensor | None = None
        self._baseline: Tensor | None = None

    def _include(self, possible: Tensor) -> None:
        assert self.region.index is not None
        (new,) = (possible.flatten() & self._outside).nonzero(as_tuple=True)
        if not len(new) and not len(self.region):
            new = new.new_zeros(1)  # any voxel will do, so that no statistic is empty
        if len(new):
            self._outside[new] = False
            self.region = Region(self.region.shape, torch.cat([self.region.index, new]))
            self.statistics.extend(len(new))
            self._baseline = None

    def set_baseline(self, output: Tensor) -> None:
        """The unperturbed output, which is left as it is."""
        self._output = output
        slabs = (self._predictor.probabilities(slab) for slab in output.split(16, dim=1))
        possible, self.baseline_mass = [], torch.zeros(len(output), dtype=torch.float64)
        for slab in slabs:
            self.baseline_mass += slab.flatten(1).sum(dim=1, dtype=torch.float64).cpu()
            possible.append(possible_foreground(slab, self._predictor.activation))
        if self.region.index is not None:
            self._include(torch.cat(possible))

    @property
    def baseline(self) -> Tensor:
        """The unperturbed probabilities ``(C, V)``."""
        assert self._output is not None
        if self._baseline is None:
            self._baseline = self._predictor.probabilities(self.region.take(self._output))
        return self._baseline

    def add(self, probabilities: Tensor, view: View | None = None, *, everywhere: bool = True) -> None:
        """
        Args:
            probabilities: ``(C, *spatial)``, as the view shows them. Voxels that it moved out take the baseline.
            everywhere: every window was run, so the region may grow.
        """
        if view is not None and view.is_exact:
            probabilities, view = view.undo(probabilities, self._spacing), None
        if self.region.index is not None and everywhere:
            possible = possible_foreground(probabilities, self._predictor.activation)
            self._include(possible if view is None else view.undo(possible[None], self._spacing)[0] > 0)
        if view is None:
            self.statistics.update(self.region.take(probabilities))
        else:
            self.statistics.update(view.undo_at(probabilities, self._spacing, self.region.index, self.baseline))
