"""The one writer. A file appears under its name whole, or not at all."""

import gzip
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import nibabel as nib
import numpy as np

from monai_unc.errors import UncertaintyError
from monai_unc.io.nrrd_output import write_nrrd
from monai_unc.io.scan import Geometry


class WriteError(UncertaintyError):
    """No later case would fare better, so this ends the run."""


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise WriteError(f"Cannot write to {path}: {error.strerror or error}.") from None


def partial_path(path: Path) -> Path:
    """The hidden name that a file or folder has until it is whole."""
    return path.with_name(f".{path.name}.partial")


@contextmanager
def whole_file(path: Path) -> Iterator[BinaryIO]:
    """Write under a hidden name, and rename once the bytes are on the disk."""
    partial = partial_path(path)
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with partial.open("wb") as stream:
                yield stream
                stream.flush()
                os.fsync(stream.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


def write_text(path: Path, text: str, encoding: str = "utf-8") -> None:
    with whole_file(path) as stream:
        stream.write(text.encode(encoding))


def write_volume(path: Path, voxels: np.ndarray, geometry: Geometry) -> None:
    """Write ``(i, j, k)`` or ``(C, i, j, k)`` in the array's own type, with no text in the header.

    ``path`` ends in one of ``geometry.output_endings``.
    """
    if voxels.shape[-3:] != geometry.shape:
        raise ValueError(f"{path.name} has shape {voxels.shape}, but its scan has {geometry.shape}.")
    if path.suffix == ".nrrd":
        with whole_file(path) as stream:
            write_nrrd(stream, voxels, geometry)
        return
    stored = np.moveaxis(voxels, 0, -1) if voxels.ndim == 4 else voxels.reshape(geometry.shape[: geometry.dims])
    kind = nib.Nifti2Image if isinstance(geometry.header, nib.Nifti2Header) else nib.Nifti1Image
    image = kind(stored, None, geometry.header, dtype=stored.dtype)
    image.header["pixdim"][:4] = geometry.header["pixdim"][:4]
    with whole_file(path) as stream, gzip.GzipFile("", "wb", compresslevel=1, fileobj=stream, mtime=0) as packed:
        image.to_stream(packed)
