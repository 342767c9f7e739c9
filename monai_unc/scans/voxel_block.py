"""The voxels of a NIfTI or MGH file: one block at an offset, perhaps inside gzip."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from nibabel.arrayproxy import ArrayProxy
from numpy.lib.recfunctions import structured_to_unstructured

from monai_unc.errors import UncertaintyError, dimensions
from monai_unc.scans.compressed import open_unpacked, unpacked_size
from monai_unc.scans.limits import check_voxels

_MOST_DEFLATE_RATIO = 1032


@dataclass(frozen=True)
class VoxelBlock:
    """``header`` is nibabel's. Its claims are checked first, as nibabel allocates them before it reads."""

    header: Any
    path: Path
    packed: bool

    def __post_init__(self) -> None:
        check_shape(self._shape)
        if self._end > self.path.stat().st_size * (_MOST_DEFLATE_RATIO if self.packed else 2):
            raise UncertaintyError(
                f"the header claims {dimensions(self._shape)} voxels, far more than the file holds; "
                "it is truncated or damaged."
            )
        check_voxels(self._shape, "the image has")

    @property
    def _shape(self) -> tuple[int, ...]:
        return tuple(int(size) for size in self.header.get_data_shape())

    @property
    def _end(self) -> int:
        return self.header.get_data_offset() + math.prod(self._shape) * self.header.get_data_dtype().itemsize

    def read(self) -> np.ndarray:
        """``(C, i, j, k)`` in float32."""
        with self.path.open("rb") as stream:
            size = unpacked_size(stream) if self.packed else self.path.stat().st_size
        if size < self._end:
            raise UncertaintyError(
                f"the file is truncated: the header claims {dimensions(self._shape)} voxels, more than the file holds."
            )
        with open_unpacked(self.path, self.packed) as stream:
            return channels_first(ArrayProxy(stream, self.header, mmap=False))


def check_shape(shape: tuple[int, ...]) -> None:
    if len(shape) < 2 or min(shape) < 1:
        raise UncertaintyError(f"the header claims {dimensions(shape)} voxels, which is not an image.")


def channels_first(voxels: Any) -> np.ndarray:
    """From nibabel's array or proxy to ``(C, i, j, k)`` in float32. It may share an array's memory."""
    space = (*voxels.shape, 1)[:3]
    if voxels.dtype.names:  # RGB or RGBA
        voxels = structured_to_unstructured(np.asarray(voxels)).reshape(*space, -1, len(voxels.dtype.names))
    if voxels.dtype.kind not in "biuf":
        raise UncertaintyError(f"the voxels are {voxels.dtype.name}, not real numbers.")
    if sum(size > 1 for size in voxels.shape[3:]) > 1:
        raise UncertaintyError(f"the image is {dimensions(voxels.shape)}, with more than one axis beyond space.")
    return np.moveaxis(np.asarray(voxels, dtype=np.float32).reshape(*space, -1), -1, 0)
