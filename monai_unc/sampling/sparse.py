"""Probabilities of a large image, kept only where a class is possible at all."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from monai_unc.measures.region import CERTAIN
from monai_unc.measures.statistics import Activation
from monai_unc.sampling.view import View

#: Smaller probabilities are dropped, both before and after a view is undone.
_ABSENT = CERTAIN / 2


class SparseProbabilities:
    """
    Attributes:
        voxels: the flat positions of those that are not certain background.
        table: a row for each of them, and a column for each channel. It holds the departure from certain background,
            so the background's own column has one minus its probability.
    """

    def __init__(self, voxels: np.ndarray, table: sparse.csr_array) -> None:
        self.voxels, self.entries = voxels, table.nnz
        self._values, self._starts, self._shape = table.data, table.indptr, table.shape
        self._channels = table.indices.astype(np.min_scalar_type(table.shape[1]))  # SciPy takes four bytes for each

    @property
    def table(self) -> sparse.csr_array:
        return sparse.csr_array((self._values, self._channels.astype(self._starts.dtype), self._starts), self._shape)

    @classmethod
    def of(cls, probabilities: Tensor, first: int, activation: Activation) -> "SparseProbabilities":
        """From ``(C, n)`` on the host, for ``n`` voxels in a row from the position ``first``."""
        foreground = 1 - probabilities[0] if activation == "softmax" else probabilities.amax(dim=0)
        voxels = np.flatnonzero(foreground.numpy() > _ABSENT)
        rows = probabilities.T[torch.from_numpy(voxels)].numpy()
        if activation == "softmax":
            rows[:, 0] = 1 - rows[:, 0]
        kept, channels = np.flatnonzero(rows > _ABSENT), rows.shape[1]
        starts = np.searchsorted(kept, np.arange(len(rows) + 1) * channels).astype(np.int32)
        table = sparse.csr_array((rows.ravel()[kept], (kept % channels).astype(np.int32), starts), shape=rows.shape)
        return cls((voxels + first).astype(np.int32), table)

    @classmethod
    def joined(cls, parts: Sequence["SparseProbabilities"]) -> "SparseProbabilities":
        table = sparse.vstack([each.table for each in parts], format="csr")
        return cls(np.concatenate([each.voxels for each in parts]), table)

    def only(self, rows: np.ndarray) -> "SparseProbabilities":
        """``rows`` is boolean, with an entry for each of ``voxels``."""
        return SparseProbabilities(self.voxels[rows], self.table[np.flatnonzero(rows)])

    def undone(
        self, view: View, shape: tuple[int, ...], spacing: Sequence[float], unseen: "SparseProbabilities"
    ) -> Iterator["SparseProbabilities"]:
        """Brought back from the view in parts, as `View.undo_or` does. It interpolates by a sparse product."""
        if view.is_exact:
            indices = zip(np.unravel_index(self.voxels, shape), shape, view.matrix.diagonal(), strict=True)
            mirrored = [index if sign > 0 else size - 1 - index for index, size, sign in indices]
            yield SparseProbabilities(np.ravel_multi_index(mirrored, shape).astype(np.int32), self.table)
            return
        rows = np.zeros(math.prod(shape), np.int32)  # from 1; the table gets an empty row 0
        rows[self.voxels] = np.arange(1, len(self.voxels) + 1)
        yield unseen.only(~view.sees(shape, spacing, unseen.voxels))
        starts = np.insert(self._starts, 0, 0)
        table = sparse.csr_array((self._values, self.table.indices, starts), (len(starts) - 1, self._shape[1]))
        for voxels, corners, weights in view.sources(shape, spacing, rows.reshape(shape) > 0):
            starts = np.arange(0, corners.size + 1, corners.shape[1], dtype=np.int32)
            mixing = sparse.csr_array((weights.ravel(), rows[corners.ravel()], starts), (len(voxels), table.shape[0]))
            product = mixing @ table
            product.data[product.data <= _ABSENT] = 0
            product.eliminate_zeros()
            yield SparseProbabilities(voxels.astype(np.int32), product).only(np.diff(product.indptr) > 0)

    def by_class(self, activation: Activation) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """For each channel its voxels, its probabilities there, and whether it is their label."""
        columns, winners = self._columns(activation)
        for channel in range(self._shape[1]):
            own = slice(*columns.indptr[channel : channel + 2])
            rows, found = columns.indices[own], columns.data[own]
            yield self.voxels[rows], found, found > 0.5 if winners is None else winners[rows] == channel

    def _columns(self, activation: Activation) -> tuple[sparse.csc_array, np.ndarray | None]:
        """The probabilities themselves, and for a softmax each row's largest channel."""
        table, winners = self.table, None
        if activation == "softmax" and self.entries:
            table.data, starts = np.where(self._channels == 0, 1 - table.data, table.data), table.indptr[:-1]
            is_best = table.data == np.repeat(np.maximum.reduceat(table.data, starts), np.diff(table.indptr))
            winners = np.minimum.reduceat(np.where(is_best, self._channels, self._shape[1]), starts)
        return table.tocsc(), winners
