"""The JSON records of a run folder. ``docs/outputs.md`` describes each field."""

import hashlib
import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from monai_unc.errors import UncertaintyError, explain
from monai_unc.io.text import read_text
from monai_unc.io.write import write_text

FORMAT_VERSION = 1
RUN_FILE = "run.json"


class _Part(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)


class Record(_Part):
    format_version: int = FORMAT_VERSION

    @classmethod
    def load(cls, path: Path) -> Self:
        text = read_text(path)
        try:
            if (version := Record.model_validate_json(text).format_version) > FORMAT_VERSION:
                raise UncertaintyError(f"{path} has format_version {version}; upgrade monai-unc to open it.")
            return cls.model_validate_json(text)
        except ValidationError as error:
            raise UncertaintyError(f"{path} is damaged or not ours: {explain(error, cls.model_fields)}") from None

    def save(self, path: Path) -> None:
        write_text(path, self.model_dump_json(indent=2) + "\n")


class ModelRecord(_Part):
    """``settings`` is everything beside the weights that decides the model's output. A model ``reorients`` if it
    brings every scan to one axis order."""

    family: str
    weights_sha256: str
    reorients: bool
    settings: dict[str, Any]


class Provenance(_Part):
    recipe: dict[str, Any]
    model: ModelRecord
    versions: dict[str, str]
    device: str


class RunRecord(Provenance, Record):
    maps: list[str]
    policy_sha256: str | None = None
    seconds: float | None = None


class Membership(_Part):
    depth: list[float]
    lower: list[float]
    upper: list[float]


class Expected(_Part):
    dice: float
    dice_interval: tuple[float, float]
    voxels_interval: tuple[float, float]
    volume_ml_interval: tuple[float, float] | None


class ClassRecord(_Part):
    labels: list[int]
    volume_ml: float | None
    voxels: int
    fiu_od: float | None
    cv: float | None
    ape: float | None
    fiu_sq: float | None
    pairwise_dice: float | None
    soft_dice: float | None
    membership: Membership
    expected: Expected | None = None


class CaseRecord(Record):
    case: str
    source: str
    status: Literal["ok", "empty", "failed"]
    review: bool | None
    reasons: list[str]
    notes: list[str]
    scores: dict[str, float | None]
    classes: dict[str, ClassRecord] = {}
    samples: int = 0
    probed_only: float = 0.0
    orientation: str | None = None
    voxel_ml: float | None = None
    files: list[str]
    input_sha256: str | None
    prompts_sha256: str | None = None
    policy_sha256: str | None = None
    seconds: float
    provenance: Provenance


def is_run_folder(folder: Path) -> bool:
    """Whether its ``run.json`` is ours, of whatever version."""
    try:
        return '"weights_sha256"' in read_text(folder / RUN_FILE)
    except UncertaintyError:
        return False


def hash_files(paths: Iterable[Path]) -> str | None:
    """SHA-256 of the files' bytes one after another; None if one cannot be read."""
    digest = hashlib.sha256()
    try:
        for path in paths:
            with path.open("rb") as stream:
                hashlib.file_digest(stream, lambda: digest)
    except (OSError, ValueError):
        return None
    return digest.hexdigest()


def differences(before: BaseModel, now: BaseModel, *more: str) -> str:
    """Such as ``rate was 0.08 and is 0.16``, for the model, the recipe and any ``more`` fields. Empty if all agree."""
    parts = {"model", "recipe", *more}
    return "; ".join(_changes(*(each.model_dump(mode="json", include=parts) for each in (before, now))))


def _changes(before: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    changes = []
    for key in dict.fromkeys([*before, *now]):
        old, new = before.get(key), now.get(key)
        if isinstance(old, dict) and isinstance(new, dict):
            changes += _changes(old, new)
        elif old != new and key.endswith("_sha256"):
            changes.append(f"the {key.removesuffix('_sha256')} changed")
        elif old != new:
            changes.append(f"{key} was {json.dumps(old)} and is {json.dumps(new)}")
    return changes
