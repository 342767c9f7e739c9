"""Opening the zip that either version of nnU-Net exports, which may hold several models."""

import sys
from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from zipfile import ZipInfo

from monai_unc.downloads.cache import cache_folder, locked, whole_folder
from monai_unc.errors import UncertaintyError
from monai_unc.files.archive import unpack, zip_members
from monai_unc.models.nnunet.folds import fold_of
from monai_unc.runs.records import hash_json


def is_zip(path: Path) -> bool:
    return path.is_file() and path.suffix.lower() == ".zip"


def unpacked_model(archive: Path, configuration: str | None) -> Path:
    """The chosen model's folder in the cache. All of the zip is unpacked, because a cascade needs its first stage."""
    members = zip_members(archive)
    model = _choose(archive, _models([PurePosixPath(each.filename) for each in members]), configuration)
    content = hash_json([(each.filename, each.file_size, each.CRC) for each in members])
    target = cache_folder() / "nnunet_zips" / content[:16]
    if not _holds(target, members):
        with locked(target):
            if not _holds(target, members):  # else another process was faster
                print(f"Unpacking {archive} into {target}.", file=sys.stderr)
                with whole_folder(target) as folder:
                    unpack(archive, folder)
    return target / model


def _holds(folder: Path, members: Sequence[ZipInfo]) -> bool:
    """Caches get cleaned by age, file by file, which could take away one fold."""
    sizes = {folder / each.filename: each.file_size for each in members}
    return all(path.is_file() and path.stat().st_size == size for path, size in sizes.items())


def _models(files: Sequence[PurePosixPath]) -> list[PurePosixPath]:
    """Folders of cross-validation results hold plans too, but no folds."""
    with_plans = {file.parent for file in files if file.name in ("plans.json", "plans.pkl")}
    return sorted(with_plans & {file.parent.parent for file in files if fold_of(file.parent.name)})


def _names(model: PurePosixPath) -> list[str]:
    """What a model may be called, shortest first. v2 ends its name with the configuration; v1 puts that two above."""
    configuration = model.name.rpartition("__")[2] if model.name.count("__") > 1 else model.parent.parent.name
    return [name for name in (configuration, model.name, str(model)) if name]


def _choose(archive: Path, models: Sequence[PurePosixPath], configuration: str | None) -> PurePosixPath:
    if not models:
        raise UncertaintyError(
            f"{archive} holds no nnU-Net plans with folds; unpack any other model and give its folder."
        )
    matching = [model for model in models if configuration is None or configuration in _names(model)]
    if len(matching) == 1:
        return matching[0]
    taken = [name for model in models for name in set(_names(model))]
    names = [next(name for name in _names(model) if taken.count(name) == 1 or name == str(model)) for model in models]
    count = f"{len(matching)} models" if matching else f"no model {configuration!r}"
    raise UncertaintyError(f"{archive} holds {count}; pass --configuration with one of {', '.join(names)}.")
