"""Choosing the folds of a trained-model folder."""

import re
from collections.abc import Sequence
from pathlib import Path

from monai_unc.errors import UncertaintyError

Folds = int | str | Sequence[int | str] | None


def find_checkpoints(folder: Path, file_name: str, folds: Folds) -> dict[str, Path]:
    """Each chosen fold's checkpoint. Like nnU-Net, use ``all`` only if asked or alone: it is no member of the rest."""
    present = {
        match[1] or "all": path
        for path in sorted(folder.glob(f"*/{file_name}"))
        if (match := re.fullmatch(r"fold_(\d+|all)|all", path.parent.name))
    }
    if not present:
        raise UncertaintyError(f"No fold of {folder} holds {file_name}; has its training finished?")
    if folds is None:
        return {fold: path for fold, path in present.items() if fold != "all"} or present
    listed = folds if isinstance(folds, list | tuple) else str(folds).replace(",", " ").split()
    chosen = sorted({str(fold) for fold in listed})
    if not chosen or not set(chosen) <= set(present):
        raise UncertaintyError(f"folds is {folds!r}, but {folder} has only the folds {', '.join(present)}.")
    return {fold: present[fold] for fold in chosen}


def first_stage(cascade: Path, expected: Path) -> Path:
    if not expected.is_dir() or expected == cascade:
        raise UncertaintyError(f"{cascade} is the second stage of a cascade, and needs its first stage in {expected}.")
    return expected
