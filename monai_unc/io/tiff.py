"""Reading a TIFF picture or stack as nnU-Net does: the stored values, and a stack's spacing from a JSON file."""

import json
import re
import struct
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import tifffile

from monai_unc.errors import UncertaintyError, dimensions
from monai_unc.io.scan import LPS_TO_RAS, Geometry, ItkGrid, Scan, check_voxels

_MM_PER_RESOLUTION_UNIT = {tifffile.RESUNIT.INCH: 25.4, tifffile.RESUNIT.CENTIMETER: 10.0}


def recognises(start: bytes) -> bool:
    return start.startswith((b"II*\0", b"MM\0*", b"II+\0", b"MM\0+"))


def data_files(path: Path) -> list[Path]:
    """Find nnU-Net's spacing file, which is ``cell.json`` for ``cell_0000.tif`` and for the label ``cell.tif``."""
    for stem in (re.sub(r"_\d{4}$", "", path.stem), path.stem):
        file = path.with_name(f"{stem}.json")
        if file.is_file() and _stated_spacing(file) is not None:
            return [file]
    return []


def geometry(path: Path) -> Geometry:
    with tifffile.TiffFile(path) as file:
        return _layout(path, file)[0]


def read(path: Path) -> Scan:
    with tifffile.TiffFile(path) as file:
        grid, order = _layout(path, file)
        voxels = file.asarray()
    if voxels.dtype.kind not in "biuf":
        raise UncertaintyError("the voxels are not real numbers.")
    notes = []
    if grid.dims == 3:
        notes.append("A TIFF stack records no orientation, so it was taken as LPS.")
        if not grid.has_spacing:
            notes.append("No JSON file gives the stack's spacing, so the model took it as 1 x 1 x 1, as nnU-Net does.")
    return Scan(voxels.transpose(order).reshape(-1, *grid.shape).astype(np.float32), grid, notes)


def _stated_spacing(file: Path) -> Any:
    """Return a JSON file's ``spacing`` unchecked, or None if the file is about something else.

    A file that cannot be parsed gives a text, so that it counts as a spacing file and `_spacing` refuses it.
    """
    try:
        content = json.loads(file.read_bytes())
    except (OSError, ValueError):
        return "unreadable"
    return content.get("spacing") if isinstance(content, dict) else None


def _spacing(file: Path) -> list[float]:
    """Read a stack's spacing in the order of columns, rows and pages, which is the reverse of the JSON file's."""
    match _stated_spacing(file):
        case [_, _, _] as sizes if all(isinstance(size, int | float) and 0 < size < np.inf for size in sizes):
            return sizes[::-1]
    raise UncertaintyError(f'{file.name} must give three sizes above 0, pages first, as in {{"spacing": [2, 1, 1]}}.')


def _layout(path: Path, file: Any) -> tuple[Geometry, list[int]]:
    """Return the grid, and the stored axes in the order of channel, ``i``, ``j`` and ``k``."""
    _check_complete(file)
    series, *others = file.series
    if any(other.shape == series.shape for other in others):
        raise UncertaintyError(f"the file holds {len(file.series)} separate images; save them as one stack.")
    check_voxels(series.shape, "the header claims")
    spacing_files = data_files(path)
    channels = [axis for axis, kind in enumerate(series.axes) if kind in "SC"]
    # Unless told otherwise, tifffile labels a stack as colour if it is 3 or 4 deep or wide, and ImageJ's as channels.
    if series.ndim == 3 and (spacing_files or (series.axes == "CYX" and series.shape[0] > 4)):
        channels = []
    space = [axis for axis in reversed(range(series.ndim)) if axis not in channels]
    if len(channels) > 1 or len(space) not in (2, 3):
        raise UncertaintyError(
            f"the image is {dimensions(series.shape)} ({series.axes}); save one picture or stack for each file."
        )
    shape = tuple(series.shape[axis] for axis in space)
    itk_spacing = _itk_spacing(series.keyframe)
    if spacing_files and len(shape) == 3:
        grid = Geometry.from_affine(shape, LPS_TO_RAS @ np.diag([*_spacing(spacing_files[0]), 1]))
        return replace(grid, itk=ItkGrid(np.diag([*itk_spacing, 1, 1]))), channels + space
    in_colour = "S" in series.axes and series.keyframe.samplesperpixel in (3, 4)
    is_picture = len(shape) == 2 and (in_colour or not channels)
    return Geometry.without_spacing(shape, itk_spacing, is_picture=is_picture), channels + space


def _itk_spacing(page: Any) -> list[float]:
    """Return the pixel size in mm that ITK makes of a page's print resolution."""
    mm = _MM_PER_RESOLUTION_UNIT.get(page.tags.valueof("ResolutionUnit"))
    resolution = [page.tags.valueof(name, (0, 0)) for name in ("XResolution", "YResolution")]
    return [mm * length / pixels for pixels, length in resolution] if mm and np.all(resolution) else [1.0, 1.0]


def _check_complete(file: Any) -> None:
    """Refuse a truncated file. tifffile only logs a broken chain of pages, and returns those before the break."""
    handle, layout = file.filehandle, file.tiff
    try:
        ends = [
            start + size
            for page in file.pages
            for start, size in zip(page.dataoffsets, page.databytecounts, strict=True)
        ]
        handle.seek(file.pages.next_page_offset)
        (next_page,) = struct.unpack(layout.offsetformat, handle.read(layout.offsetsize))
    except (tifffile.TiffFileError, struct.error, ValueError, IndexError):
        ends, next_page = [], 0
    if not ends or next_page or max(ends) > handle.size:
        raise UncertaintyError("the file is truncated or damaged; copy it again.")
