"""A mask's shape as a coarse grid around its centre of mass, small enough to keep in a policy."""

import base64
import zlib
from collections.abc import Sequence
from functools import cached_property

import numpy as np
from pydantic import BaseModel

#: How many points of one shape are looked up in another.
_POINTS = 600


class Shape(BaseModel):
    """
    Attributes:
        corner: the first cell's centre in mm, measured from the centre of mass.
        step, cells: the size in mm and the number of the cells along each axis.
        bits: which cells are inside; packed, compressed and in base 64.
    """

    corner: tuple[float, float, float]
    step: tuple[float, float, float]
    cells: tuple[int, int, int]
    bits: str

    @classmethod
    def of(cls, mask: np.ndarray, spacing: np.ndarray, centre: np.ndarray, side: int) -> "Shape":
        """From a boolean ``(i, j, k)`` crop and its centre of mass in voxels, with at most ``side`` cells a side."""
        cells = np.minimum(mask.shape, side)
        step = np.divide(mask.shape, cells)
        coarse = mask[np.ix_(*(((np.arange(n) + 0.5) * size).astype(int) for n, size in zip(cells, step, strict=True)))]
        return cls(
            corner=((step / 2 - 0.5 - centre) * spacing).round(4).tolist(),
            step=(step * spacing).round(6).tolist(),
            cells=cells.tolist(),
            bits=base64.b64encode(zlib.compress(np.packbits(coarse).tobytes())).decode(),
        )

    @cached_property
    def _inside(self) -> np.ndarray:
        count = int(np.prod(self.cells))
        packed = zlib.decompressobj().decompress(base64.b64decode(self.bits), count // 8 + 1)
        return np.unpackbits(np.frombuffer(packed, np.uint8), count=count).reshape(self.cells).astype(bool)

    @cached_property
    def _points(self) -> np.ndarray:
        cells = np.argwhere(self._inside)
        return cells[np.linspace(0, len(cells) - 1, min(len(cells), _POINTS)).astype(int)] * self.step + self.corner

    @cached_property
    def _volume(self) -> float:
        return float(np.count_nonzero(self._inside) * np.prod(self.step))

    def _volume_within(self, other: "Shape") -> float:
        cells = np.rint((self._points - other.corner) / other.step).astype(int)
        cells = cells[((cells >= 0) & (cells < other.cells)).all(axis=1)]
        return self._volume * int(np.count_nonzero(other._inside[*cells.T])) / max(len(self._points), 1)

    @property
    def reach(self) -> np.ndarray:
        """How far in mm it extends from its centre of mass along each axis."""
        low = np.subtract(self.corner, np.divide(self.step, 2))
        return np.maximum(-low, low + np.multiply(self.step, self.cells))

    def on_grid(self, coordinates: Sequence[np.ndarray]) -> np.ndarray:
        """Which points of a grid are inside. It is given by each axis's coordinates in mm from the centre of mass."""
        sides = zip(coordinates, self.corner, self.step, self.cells, strict=True)
        cells = [np.rint((along - first) / step).astype(int).clip(-1, count) for along, first, step, count in sides]
        return np.pad(self._inside, (0, 1))[np.ix_(*cells)]

    def overlap(self, other: "Shape") -> float:
        """About the Dice of the two masks once their centres of mass coincide: 0 to 1, and the same either way."""
        total = self._volume + other._volume
        return min((self._volume_within(other) + other._volume_within(self)) / total, 1.0) if total else 0.0
