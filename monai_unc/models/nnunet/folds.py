"""Choosing the folds of a trained-model folder, and the checkpoint in each."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from monai_unc.errors import UncertaintyError

Folds = int | str | Sequence[int | str] | None

V1_CHECKPOINTS = {"final": "model_final_checkpoint.model", "best": "model_best.model"}
V2_CHECKPOINTS = {"final": "checkpoint_final.pth", "best": "checkpoint_best.pth"}


def fold_of(folder_name: str) -> str | None:
    match = re.fullmatch(r"fold_(\d+|all)|all", folder_name)
    return (match[1] or "all") if match else None


def find_checkpoints(folder: Path, names: Mapping[str, str], checkpoint: str, folds: Folds) -> dict[str, Path]:
    """Each chosen fold's checkpoint. Like nnU-Net, use ``all`` only if asked or alone: it is no member of the rest.

    Args:
        names: the files that ``final`` and ``best`` stand for.
    """
    file_name = names.get(checkpoint, checkpoint)
    if Path(file_name).name != file_name:
        raise UncertaintyError(
            f"checkpoint is {checkpoint!r}, but must be final, best or a file's name; give a path as the model itself."
        )
    present = {fold: path for path in sorted(folder.iterdir()) if path.is_dir() and (fold := fold_of(path.name))}
    if not present:
        raise UncertaintyError(f"{folder} has no fold; put each checkpoint in its folder, such as fold_0.")
    chosen = _chosen(folder, list(present), folds)
    complete = [fold for fold in present if (present[fold] / file_name).is_file()]
    if lacking := [fold for fold in chosen if fold not in complete]:
        held = [{path.name for path in present[fold].glob(f"*{Path(names['final']).suffix}")} for fold in chosen]
        short = {file: name for name, file in names.items()}
        ways = [f"--checkpoint {short.get(file, file)}" for file in sorted(set.intersection(*held))]
        ways += [f"--folds {','.join([fold for fold in complete if fold != 'all'] or complete)}"] * bool(complete)
        advice = (
            f"pass {' or '.join(ways)}"
            if ways
            else "finish the training, or pass --folds with a --checkpoint that they hold"
        )
        raise UncertaintyError(f"{folder} has no {file_name} in fold {', '.join(lacking)}; {advice}.")
    return {fold: present[fold] / file_name for fold in chosen}


def _chosen(folder: Path, present: list[str], folds: Folds) -> list[str]:
    if folds is None:
        return [fold for fold in present if fold != "all"] or present
    listed = folds if isinstance(folds, list | tuple) else str(folds).replace(",", " ").split()
    chosen = sorted({str(fold) for fold in listed})
    if not chosen or not set(chosen) <= set(present):
        raise UncertaintyError(f"folds is {folds!r}, but {folder} has only the folds {', '.join(present)}.")
    return chosen


def check_alike(folder: Path, descriptions: Mapping[str, object]) -> None:
    """The folds share one preprocessing and one set of mirrors, so they must have been trained alike."""
    first, *others = descriptions
    if other := next((fold for fold in others if descriptions[fold] != descriptions[first]), None):
        raise UncertaintyError(
            f"The folds {first} and {other} of {folder} were trained with different plans or mirrors; "
            "pass --folds with those that belong together."
        )


def first_stage(cascade: Path, expected: Path) -> Path:
    if not expected.is_dir() or expected == cascade:
        raise UncertaintyError(f"{cascade} is the second stage of a cascade, and needs its first stage in {expected}.")
    return expected
