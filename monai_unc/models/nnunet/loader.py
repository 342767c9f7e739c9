"""Opening an nnU-Net: a trained-model folder, one checkpoint in it, an exported zip, or a Decathlon model by name."""

import os
import sys
import zipfile
from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from typing import Any
from zipfile import ZipInfo

import torch

from monai_unc.errors import UncertaintyError
from monai_unc.files import hash_json, require, unpack, zip_members
from monai_unc.io.downloads import cache_folder, download, locked, manifest, whole_folder
from monai_unc.models.nnunet.base import NnUNet, check_orientation
from monai_unc.models.nnunet.folds import Choices, Folds, fold_of
from monai_unc.models.nnunet.inputs import channel_order
from monai_unc.models.nnunet.windows import DEFAULT_STEP
from monai_unc.models.segmenter import Segmenter, as_bool, numbered_classes

#: The models in an official archive of Decathlon weights.
_CONFIGURATIONS = ("2d", "3d_fullres", "3d_lowres", "3d_cascade_fullres")


def _is_zip(path: Path) -> bool:
    return path.is_file() and path.suffix.lower() == ".zip"


def _unpacked_model(archive: Path, configuration: str | None) -> Path:
    """Unpack an exported zip into the cache, unless it is there, and return the chosen model's folder.

    All of the zip is unpacked, because a cascade needs its first stage.
    """
    members = zip_members(archive)
    model = _choose_model(
        archive, _model_folders([PurePosixPath(member.filename) for member in members]), configuration
    )
    content = hash_json([(member.filename, member.file_size, member.CRC) for member in members])
    target = cache_folder() / "nnunet_zips" / content[:16]
    if not _is_unpacked(target, members):
        with locked(target):
            if not _is_unpacked(target, members):  # else another process was faster
                print(f"Unpacking {archive} into {target}.", file=sys.stderr)
                with whole_folder(target) as folder:
                    unpack(archive, folder)
    return target / model


def _is_unpacked(folder: Path, members: Sequence[ZipInfo]) -> bool:
    """Whether the folder has every member of the zip at its full size.

    Caches get cleaned by age, file by file, which could take away one fold.
    """
    sizes = {folder / member.filename: member.file_size for member in members}
    return all(path.is_file() and path.stat().st_size == size for path, size in sizes.items())


def _model_folders(files: Sequence[PurePosixPath]) -> list[PurePosixPath]:
    """Return the folders in a zip that have plans and folds. Those of cross-validation results have only plans."""
    with_plans = {file.parent for file in files if file.name in ("plans.json", "plans.pkl")}
    return sorted(with_plans & {file.parent.parent for file in files if fold_of(file.parent.name)})


def _model_names(model: PurePosixPath) -> list[str]:
    """Return the names by which a model in a zip may be chosen, shortest first.

    v2 ends the folder's name with the configuration; v1 puts that two folders above.
    """
    configuration = model.name.rpartition("__")[2] if model.name.count("__") > 1 else model.parent.parent.name
    return [name for name in (configuration, model.name, str(model)) if name]


def _choose_model(archive: Path, models: Sequence[PurePosixPath], configuration: str | None) -> PurePosixPath:
    """Select the one model of a zip that ``configuration`` names, or refuse with the names to choose from."""
    if not models:
        raise UncertaintyError(
            f"{archive} holds no nnU-Net plans with folds; unpack any other model and give its folder."
        )
    matching = [model for model in models if configuration is None or configuration in _model_names(model)]
    if len(matching) == 1:
        return matching[0]
    taken = [name for model in models for name in set(_model_names(model))]
    names = [
        next(name for name in _model_names(model) if taken.count(name) == 1 or name == str(model)) for model in models
    ]
    count = f"{len(matching)} models" if matching else f"no model {configuration!r}"
    raise UncertaintyError(f"{archive} holds {count}; pass --configuration with one of {', '.join(names)}.")


def is_nnunet_model(path: Path) -> bool:
    """Whether `load_nnunet` is the one to open this, or to say what is wrong with it."""
    if not path.is_file():
        return _has_plans(path)
    if _is_zip(path) or path.suffix == ".model" or _path_in_fold(path):
        return True
    return _is_v2_checkpoint(path) or (path.suffix != ".pth" and _has_plans(path.parent))


def _has_plans(folder: Path) -> bool:
    return (folder / "plans.json").is_file() or (folder / "plans.pkl").is_file()


def _path_in_fold(file: Path) -> Path | None:
    """Return the file's path in a fold of a trained-model folder, or None if it lies in none.

    The file may be a link into such a folder, or a link out of one.
    """
    paths = (file.parent.resolve() / file.name, file.resolve())
    return next((path for path in paths if fold_of(path.parent.name) and _has_plans(path.parent.parent)), None)


def _is_v2_checkpoint(file: Path) -> bool:
    """Whether the file is a checkpoint of nnU-Net v2, which its name does not tell from MedSAM's.

    This looks at the keys without unpickling them.
    """
    try:
        with zipfile.ZipFile(file) as saved:
            return any(
                b"network_weights" in saved.read(name) for name in saved.namelist() if name.endswith("/data.pkl")
            )
    except (OSError, zipfile.BadZipFile):
        return False


def load_nnunet(
    model_dir: str | os.PathLike[str],
    *,
    configuration: str | None = None,
    folds: Folds = None,
    checkpoint: str | None = None,
    trust_trainer: str | Sequence[str] | None = None,
    trust_intensities: bool = False,
    orientation: str | None = None,
    mirroring: bool = True,
    window_step: float = DEFAULT_STEP,
    device: torch.device | str = "cpu",
) -> NnUNet:
    """Open a trained nnU-Net, v1 or v2, as a `Segmenter`.

    Args:
        model_dir: the v1 or v2 folder with the plans and the folds, one checkpoint file in it, or an exported zip.
        configuration: which model of a zip that holds several, such as ``3d_fullres``.
        folds: numbers or ``all``. By default every numbered fold there is, or else ``all``.
        checkpoint: ``final`` (the default), ``best``, or the name of a file in each fold.
        trust_trainer: the name of an unknown trainer, or several, that you know to keep the network of the plans.
        trust_intensities: run scans whose values seem to have other units than the training scans'.
        orientation: the axis order that the model was trained on, such as ``RAS``, or ``stored``. By default scans
            go in as stored, and a batch of mixed orders is refused.
        mirroring: average over the mirrors that the model was trained with. False is nnU-Net's ``--disable_tta``,
            and then no sample is mirrored either.
        window_step: the largest distance between windows as a share of their size, which is nnU-Net's ``-step_size``.
        device: where the networks are put.
    """
    folder = Path(model_dir)
    if _is_zip(folder):
        folder = _unpacked_model(folder, None if configuration is None else str(configuration))
    elif configuration is not None:
        raise UncertaintyError(
            f"configuration picks a model from a zip or the official weights; leave it out for {folder}."
        )
    elif folder.is_file():
        folder, folds, checkpoint = _one_checkpoint(folder, folds, checkpoint)
    if not _has_plans(folder):
        raise UncertaintyError(not_a_model(folder))
    require("nnunetv2", "nnunet")
    from monai_unc.models.nnunet.v1 import load_v1
    from monai_unc.models.nnunet.v2 import load_v2

    load = load_v2 if (folder / "plans.json").is_file() else load_v1
    trusted = trust_trainer if isinstance(trust_trainer, list | tuple) else str(trust_trainer or "").split(",")
    choices = Choices(
        folds=folds,
        checkpoint="final" if checkpoint is None else str(checkpoint),
        trusted_trainers=tuple(name.strip() for name in trusted if name),
        trust_intensities=as_bool("trust_intensities", trust_intensities),
        orientation=check_orientation(orientation),
        mirroring=as_bool("mirroring", mirroring),
        window_step=_checked_step(window_step),
        device=torch.device(device),
    )
    return load(folder, choices)


def _checked_step(step: object) -> float:
    if isinstance(step, bool) or not isinstance(step, int | float) or not 0 < step <= 1:
        raise UncertaintyError(f"window_step is {step!r}, but must be a number over 0 and at most 1, such as 0.8.")
    return float(step)


def _one_checkpoint(file: Path, folds: Folds, checkpoint: str | None) -> tuple[Path, Folds, str]:
    """Return the model's folder, the fold and the checkpoint's name that one checkpoint file stands for."""
    placed = _path_in_fold(file)
    if file.suffix in (".json", ".pkl", ".png", ".txt") and (placed or _has_plans(file.parent)):
        raise UncertaintyError(
            f"{file} is not a checkpoint; give the folder {placed.parent.parent if placed else file.parent}."
        )
    if placed is None:
        raise UncertaintyError(
            f"{file} cannot run without its nnU-Net folder; put it in a folder such as fold_0, beside which lie "
            "plans.json and dataset.json, or v1's plans.pkl."
        )
    if folds is not None or checkpoint is not None:
        raise UncertaintyError(
            f"{file} is one checkpoint of one fold; to set folds or checkpoint, give the folder {placed.parent.parent}."
        )
    return placed.parent.parent, fold_of(placed.parent.name), placed.name


def not_a_model(folder: Path) -> str:
    """Return the message for a folder that holds no model, with the trained-model folders near it as a hint."""
    if not folder.is_dir():
        return f"The model folder {folder} does not exist."
    nearby: Sequence[Path] = [
        path.parent for depth in (1, 2, 3) for path in sorted(folder.glob("*/" * depth + "plans.*"))
    ]
    nearby = [candidate for candidate in (folder.parent, *nearby) if _has_plans(candidate)]
    hint = f"; did you mean {' or '.join(map(str, nearby[:3]))}?" if nearby else "."
    return f"{folder} is not an nnU-Net trained-model folder, which holds the plans and the folds{hint}"


def load_decathlon(
    *,
    weights: str,
    channels: Sequence[str],
    class_names: Sequence[str],
    model_dir: str | os.PathLike[str] | None = None,
    configuration: str | None = None,
    **settings: Any,
) -> Segmenter:
    """Open an nnU-Net for a task of the Medical Segmentation Decathlon, and check that it fits the task.

    Args:
        weights: the official archive's name in ``data_manifests/``, used unless ``model_dir`` is given.
        channels: the names of the task's channels, in the order that its scans have them.
        class_names: the task's labels from 1 on.
        model_dir: your own model for the task, as for `load_nnunet`, or a copy of the official archive.
        configuration: which model of the official archive, by default ``3d_fullres``, or of a zip in ``model_dir``.
        settings: those of `load_nnunet`: ``folds``, ``checkpoint``, ``trust_trainer``, ``trust_intensities``,
            ``orientation``, ``mirroring``, ``window_step`` and ``device``.
    """
    if not isinstance(channels, list | tuple):
        raise UncertaintyError(f'channels is {channels!r}, but must list their names, such as ["T2", "ADC"].')
    if model_dir is None:
        model_dir, configuration = _official_folder(weights, configuration or "3d_fullres"), None
    elif Path(model_dir).name == manifest(weights).files[0].name:
        configuration = configuration or "3d_fullres"
    model = load_nnunet(model_dir, configuration=configuration, **settings)
    if model.needs.channels != len(channels):
        raise UncertaintyError(
            f"{model_dir} takes {model.needs.channels} channel(s), but this task has {len(channels)}."
        )
    order = channel_order(model.channel_names, channels)
    if order is None:
        raise UncertaintyError(
            f"{model_dir} takes {', '.join(model.channel_names)}, but this task has {', '.join(channels)}; "
            "run it as an nnU-Net on scans with its own channels."
        )
    model.channel_names = tuple(channels)
    model.channel_order = None if list(order) == sorted(order) else order
    classes = numbered_classes(["background", *class_names])
    if model.predictor.activation == "sigmoid":
        return model  # regions keep the names that their author gave them
    if len(model.classes) != len(classes):
        raise UncertaintyError(f"{model_dir} has {len(model.classes)} labels, but this task has {len(classes)}.")
    model_initials = [kind.name[:1].lower() for kind in model.classes]
    task_initials = [kind.name[:1].lower() for kind in classes]
    # Such as TZ, PZ for peripheral_zone, transition_zone.
    if model_initials != task_initials and sorted(model_initials) == sorted(task_initials):
        raise UncertaintyError(f"{model_dir} numbers its classes otherwise than the Decathlon; run it as an nnU-Net.")
    model.classes = classes
    return model


def _official_folder(weights: str, configuration: str) -> os.PathLike[str]:
    """Download the official weights if need be, and return the folder of this configuration."""
    if configuration not in _CONFIGURATIONS:
        raise UncertaintyError(f"configuration is {configuration!r}, but must be one of {', '.join(_CONFIGURATIONS)}.")
    require("nnunetv2", "nnunet")
    try:
        archive = download(weights)
    except UncertaintyError as error:
        raise UncertaintyError(
            f"{str(error).removesuffix('.')}; your own nnU-Net can run instead, with --model-dir."
        ) from None
    for plans in sorted(archive.glob(f"**/{configuration}/*/*/plans.pkl")):
        return plans.parent
    raise UncertaintyError(f"The official weights in {archive} hold no {configuration} model.")
