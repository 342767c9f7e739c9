"""``<case>.npz``: what ``calibrate`` and ``evaluate`` need of a case beside its mask and its JSON."""

from collections.abc import Mapping
from pathlib import Path
from zipfile import BadZipFile, ZipFile
from zlib import error as ZlibError

import numpy as np

from monai_unc.errors import UncertaintyError, first_line
from monai_unc.files.write import whole_file
from monai_unc.runs.records import FORMAT_VERSION

Box = tuple[slice, ...]

_FEATURES = "features_"


def write_saved(path: Path, box: Box, maps: Mapping[str, np.ndarray], features: Mapping[str, np.ndarray]) -> None:
    """``maps`` are ``(i, j, k)`` or ``(classes, i, j, k)``, cropped to ``box`` of the scan's grid."""
    arrays = {
        "format_version": np.array(FORMAT_VERSION),
        "box": np.array([(side.start, side.stop) for side in box]),
        **maps,
        **{_FEATURES + name: values for name, values in features.items()},
    }
    with whole_file(path) as stream:
        np.savez_compressed(stream, allow_pickle=False, **arrays)


def _read(path: Path, *, features: bool) -> dict[str, np.ndarray]:
    try:
        with np.load(path) as stored:
            version = stored["format_version"]
            wanted = [name for name in stored if name.startswith(_FEATURES) == features]
            arrays = {name.removeprefix(_FEATURES): stored[name] for name in wanted}
    except (OSError, ValueError, KeyError, EOFError, BadZipFile, ZlibError) as error:
        raise UncertaintyError(
            f"Cannot read {path} ({first_line(error)}); run the batch again with --resume."
        ) from None
    if version > FORMAT_VERSION:
        raise UncertaintyError(f"{path} has format_version {version}; upgrade monai-unc to open it.")
    return arrays


def is_whole_saved(path: Path) -> bool:
    try:
        with ZipFile(path) as archive:
            return archive.testzip() is None
    except (OSError, EOFError, BadZipFile, ZlibError):
        return False


def read_features(path: Path) -> dict[str, np.ndarray]:
    return _read(path, features=True)


def read_maps(path: Path) -> tuple[Box, dict[str, np.ndarray]]:
    maps = _read(path, features=False)
    del maps["format_version"]
    return tuple(slice(*side) for side in maps.pop("box").tolist()), maps
