"""Reading and writing ``<case>.npz``, the statistics that ``calibrate`` and ``evaluate`` need of a case."""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from zipfile import ZIP_DEFLATED, BadZipFile, ZipFile
from zlib import error as ZlibError

import numpy as np

from monai_unc.errors import UncertaintyError, first_line
from monai_unc.files import whole_file
from monai_unc.metrics.boxes import Box, moved_index, whole_grid
from monai_unc.records.migration import migrate_arrays

_FORMAT_VERSION = 2
#: The saved statistics leave out the rim of the scan, and the voxels of a class, where no map exceeds this.
NEGLIGIBLE = 1e-4

_FEATURES = "features_"
_CLASS_ARRAYS = ("std", "one_pass_mask", "sampled_mask")


@dataclass(frozen=True, eq=False)
class SavedClass:
    """One foreground class's statistics, as flat arrays over the voxels where it has any doubt or mask.

    The masks are without postprocessing.

    Attributes:
        voxels: flat positions within the case's box, in rising order.
        found: whether any sample has the class there. None if the file lacks it.
    """

    voxels: np.ndarray
    std: np.ndarray
    one_pass_mask: np.ndarray
    sampled_mask: np.ndarray
    found: np.ndarray | None = None


@dataclass(frozen=True, eq=False)
class SavedMaps:
    """A case's saved statistics, on a box of the scan's grid.

    Attributes:
        maps: ``uncertainty``, ``error_probability`` and ``one_pass``, in half precision.
        mask: the delivered one, which so outlasts a correction of its file. None if the file lacks it.
    """

    box: Box
    maps: dict[str, np.ndarray]
    classes: list[SavedClass]
    mask: np.ndarray | None = None

    def in_scan(self, voxels: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
        """Convert flat positions within the box to flat positions within a scan of this shape."""
        return moved_index(voxels.astype(np.intp), self.box, whole_grid(shape))


def write_saved(path: Path, saved: SavedMaps, features: Mapping[str, np.ndarray]) -> None:
    """Write a case's statistics and features as one ``.npz`` file."""
    arrays = {
        "format_version": np.array(_FORMAT_VERSION),
        "box": np.array([(side.start, side.stop) for side in saved.box]),
        **saved.maps,
        **({} if saved.mask is None else {"mask": saved.mask}),
        **{_FEATURES + name: values for name, values in features.items()},
    }
    class_arrays = (_arrays_of(number, saved_class) for number, saved_class in enumerate(saved.classes))
    # NumPy's own writer has no level, and its default takes four times as long for a file a tenth smaller.
    with whole_file(path) as stream, ZipFile(stream, "w", ZIP_DEFLATED, compresslevel=1) as archive:
        for name, values in itertools.chain(arrays.items(), *class_arrays):
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, values, allow_pickle=False)


def _arrays_of(number: int, saved_class: SavedClass) -> Iterator[tuple[str, np.ndarray]]:
    """Yield a class's arrays, each with its name in the file."""
    yield f"steps_{number}", np.diff(saved_class.voxels, prepend=0).astype(np.int32)  # steps compress far better
    yield from ((f"{name}_{number}", getattr(saved_class, name)) for name in _CLASS_ARRAYS)
    if saved_class.found is not None:
        yield f"found_{number}", saved_class.found


def _read(path: Path, *, features: bool) -> dict[str, np.ndarray]:
    """Read either the features or all the other arrays of the file."""
    try:
        with np.load(path) as stored:
            version = stored["format_version"]
            wanted = [name for name in stored if name.startswith(_FEATURES) == features]
            arrays = {name.removeprefix(_FEATURES): stored[name] for name in wanted}
    except (OSError, ValueError, KeyError, EOFError, BadZipFile, ZlibError) as error:
        raise UncertaintyError(
            f"Cannot read {path} ({first_line(error)}); run the batch again with --resume."
        ) from None
    if version > _FORMAT_VERSION:
        raise UncertaintyError(f"{path} has format_version {version}; upgrade monai-unc to open it.")
    return arrays


def is_whole_saved(path: Path) -> bool:
    """Tell whether the file is an archive whose checksums all hold."""
    try:
        with ZipFile(path) as archive:
            return archive.testzip() is None
    except (OSError, EOFError, BadZipFile, ZlibError):
        return False


def read_features(path: Path) -> dict[str, np.ndarray]:
    return _read(path, features=True)


def read_maps(path: Path) -> SavedMaps:
    """Read a case's statistics."""
    arrays = migrate_arrays(_read(path, features=False))
    box = tuple(slice(*side) for side in arrays.pop("box").tolist())
    numbers = itertools.takewhile(lambda number: f"steps_{number}" in arrays, itertools.count())
    classes = [_take_class(arrays, number) for number in numbers]
    mask = arrays.pop("mask", None)
    return SavedMaps(box, arrays, classes, mask)


def _take_class(arrays: dict[str, np.ndarray], number: int) -> SavedClass:
    """Take one class's arrays out of those of the file."""
    fields = {name: arrays.pop(f"{name}_{number}") for name in _CLASS_ARRAYS}
    return SavedClass(arrays.pop(f"steps_{number}").cumsum(), found=arrays.pop(f"found_{number}", None), **fields)
