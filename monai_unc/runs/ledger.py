"""The ledger: a hidden file in each folder that lists the files which we wrote there, with their hashes.

Only a file that still has its recorded hash is ever deleted. One that was changed is moved to ``set_aside``. Where a
folder has no ledger, or a damaged one, its entries are inferred from the records.
"""

import itertools
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from enum import Enum, auto
from pathlib import Path

import numpy as np

from monai_unc.errors import UncertaintyError
from monai_unc.files import WriteError, hash_files, partial_path, writing
from monai_unc.io.identity import hash_mask
from monai_unc.io.read import read_geometry, read_mask
from monai_unc.io.scan import Geometry
from monai_unc.records.migration import fits_unhashed_record
from monai_unc.records.names import (
    CALIBRATED_MAP,
    DEFAULT_MAPS,
    LEDGER_FILE,
    OPTIONAL_MAPS,
    POLICY_FILE,
    RUN_FILE,
    RUN_FILES,
    SET_ASIDE,
    VOLUME_ENDINGS,
    safe_name,
)
from monai_unc.records.results import CaseRecord, Record, RunRecord
from monai_unc.records.saved import read_maps
from monai_unc.runs.layout import RunLayout


class Owner(Enum):
    """Whose file stands at a path, as far as the folder's ledger tells."""

    NOBODY = auto()  #: there is no such file, or it is empty
    US = auto()  #: we wrote these very bytes
    SHARED = auto()  #: we wrote a file of this name, but it was changed or damaged since, or we cannot tell
    USER = auto()  #: we never wrote a file of this name


class Entries(Record):
    """The stored content of one folder's ledger.

    Attributes:
        case: whose folder this is; None for the run's own. A renamed copy of a case's folder is the user's.
        files: each file's SHA-256. There are two while a file is being replaced, and none if it is not known.
        mask_of, mask_id: identify the scan and weights that the folder's mask was made from, and its voxels.
        likely_mask: in the place of a hash that was never recorded, that of a mask which seems to be the model's.
        attempted, attempts: ``mask_of`` for a case that was begun, and how often it was begun without coming to an end.
        reached_network: the last attempt got as far as the network, and did not only wait for its turn.
    """

    case: str | None = None
    files: dict[str, list[str]]
    mask_of: str | None = None
    mask_id: str | None = None
    likely_mask: str | None = None
    attempted: str | None = None
    attempts: int = 0
    reached_network: bool = False


def read_entries(root: Path, case: str | None = None, name: str = LEDGER_FILE) -> Entries | None:
    """Read the ledger of a run's folder, or of a case's in it. Return None if it has no valid one of its own."""
    entries = Entries.load_if_whole(root / (case or "") / name)
    if entries is None or safe_name(entries.case or "") != safe_name(case or ""):
        return None
    return entries if all(file == Path(file).name != ".." for file in entries.files) else None


def _staged(path: Path) -> Path:
    """Return the hidden path at which a file is written before it takes its place."""
    return path.with_name(f".new.{path.name}")


class Ledger:
    """Writes and removes the files of ``folder``. A hash is recorded before its file appears, so a kill loses none.

    Args:
        root: the run's folder, which is ``folder`` or its parent.
        moved: receives the new path of each file that is set aside.
    """

    def __init__(self, folder: Path, entries: Entries, root: Path, moved: list[Path], name: str = LEDGER_FILE) -> None:
        self.folder = folder
        self.entries = entries
        self._file = folder / name
        self._root = root
        self._moved = moved

    def update(self, **changes: object) -> None:
        """Set these fields of the entries, and save the ledger."""
        self.entries = self.entries.model_copy(update=changes)
        self.entries.save(self._file)

    def owner(self, path: Path) -> Owner:
        plain = not path.is_symlink() and path.is_file()
        if not os.path.lexists(path) or (plain and path.stat().st_size == 0):
            return Owner.NOBODY
        if path.name not in self.entries.files:
            return Owner.USER
        hashes = self.entries.files[path.name]
        return Owner.US if hashes and plain and hash_files([path]) in hashes else Owner.SHARED

    @contextmanager
    def writing(self, path: Path) -> Iterator[Path]:
        """Give a hidden path to write to. That file then takes the place of ``path``."""
        with self.writing_together([path]) as staged:
            yield staged[path]

    @contextmanager
    def writing_together(self, paths: Sequence[Path], **changes: object) -> Iterator[dict[Path, Path]]:
        """Give a hidden path to write each file to. Those files then take their places, in the given order.

        A file that the caller takes out of the dictionary is not placed.

        Args:
            changes: other fields of the ledger to set, before the first file appears.
        """
        staged = {path: _staged(path) for path in paths}
        try:
            yield staged
            self._place(staged, changes)
        except UncertaintyError as error:
            message = str(error)
            for path, hidden in staged.items():
                message = message.replace(str(hidden), str(path))
            raise type(error)(message) from None
        finally:
            if self.folder.is_dir():
                for hidden in staged.values():
                    hidden.unlink(missing_ok=True)

    def _place(self, staged: dict[Path, Path], changes: dict[str, object]) -> None:
        """Record the new files' hashes beside those of the files that they replace, and then put them in place."""
        hashes: dict[Path, list[str | None]] = {}
        for path, hidden in staged.items():
            with writing(path):
                new_hash = hash_files([hidden])
                owner = self.owner(path)
                old_hash = hash_files([path])
                if new_hash == old_hash and owner is not Owner.SHARED:
                    continue
                if owner is Owner.USER:
                    raise in_the_way(path)
                if owner is Owner.SHARED and new_hash != old_hash:
                    self.set_aside(path)
            hashes[path] = [new_hash, old_hash] if owner is Owner.US else [new_hash]
        if hashes or changes:
            self.update(files=self.entries.files | {path.name: digests for path, digests in hashes.items()}, **changes)
        for path in hashes:
            with writing(path):
                staged[path].replace(path)
        if any(len(digests) > 1 for digests in hashes.values()):
            self.update(files=self.entries.files | {path.name: digests[:1] for path, digests in hashes.items()})

    def remove(self, *paths: Path) -> None:
        """Delete the files that are ours, set aside those that were changed, and leave the user's own."""
        recorded = [path for path in paths if path.name in self.entries.files]
        with writing(self.folder):
            for path in recorded:
                if self.owner(path) is Owner.SHARED:
                    self.set_aside(path)
                path.unlink(missing_ok=True)
            for path in paths:
                for leftover in (_staged(path), partial_path(_staged(path)), partial_path(path)):
                    leftover.unlink(missing_ok=True)
        if recorded:
            gone = {path.name for path in recorded}
            with suppress(WriteError):  # cleaning up must work on a full disk
                self.update(files={name: hashes for name, hashes in self.entries.files.items() if name not in gone})

    def close_if_empty(self) -> None:
        """Remove the ledger if it lists no existing file and no attempt, and then the folder if it is empty."""
        has_files = any(os.path.lexists(self.folder / name) for name in self.entries.files)
        if not has_files and not self.entries.attempts and self.folder.is_dir():
            with writing(self.folder):
                for path in (self._file, partial_path(self._file)):
                    path.unlink(missing_ok=True)
                if not self.folder.is_symlink() and not any(self.folder.iterdir()):
                    self.folder.rmdir()

    def set_aside(self, path: Path) -> None:
        self._moved.append(set_aside_together(self._root, [path]) / path.relative_to(self._root))


def set_aside_together(root: Path, paths: Sequence[Path]) -> Path:
    """Move files of the run in ``root`` to the first ``set_aside/<number>`` with room for all, and return that."""
    names = [path.relative_to(root) for path in paths]
    places = (root / SET_ASIDE / str(number) for number in itertools.count(1))
    place = next(place for place in places if not any(os.path.lexists(place / name) for name in names))
    for name in names:
        (place / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).rename(place / name)
    return place


def in_the_way(path: Path) -> UncertaintyError:
    """Return the error for a file of the user's that stands where we must write."""
    return UncertaintyError(f"{path} exists and belongs to no run of ours; move it, or choose another output folder.")


def run_entries(folder: RunLayout) -> Entries:
    """Infer the entries of a run's folder that has no ledger. The hashes of its files are unknown."""
    run = RunRecord.load_if_whole(folder.path / RUN_FILE)
    names = [name for name in RUN_FILES if name != POLICY_FILE or (run and run.policy_sha256)]
    return Entries(files={name: [] for name in names if (folder.path / name).exists()})


def case_names(folder: RunLayout, case: str) -> list[str]:
    """List the names of the files that we wrote into a case's folder that has no ledger.

    The case's record accounts for them. Without a record, and only in a run without ledgers, the map that is written
    first shows that the folder is a case's.
    """
    record = folder.stored_record(case)
    if record and record.case == case and record.status == "failed":
        return [folder.record_file(case).name]
    in_unrecorded_run = not (folder.path / LEDGER_FILE).is_file() and (folder.path / RUN_FILE).is_file()
    if (record and record.case == case) or (in_unrecorded_run and folder.volume_file(case, DEFAULT_MAPS[0]).is_file()):
        maps = (*DEFAULT_MAPS, *OPTIONAL_MAPS, CALIBRATED_MAP)
        copies = folder.nrrd_copies(case, maps) if folder.volume_file(case, maps[0], ".nrrd").exists() else []
        if folder.correction_file(case).exists():
            copies += [folder.correction_file(case), folder.slicer_file(case)]
            copies += [folder.models_mask_copy(case, ending) for ending in VOLUME_ENDINGS]
        return [path.name for path in (*folder.case_files(case, maps), *copies) if path.exists()]
    return []


def case_entries(folder: RunLayout, case: str) -> Entries:
    """Infer the entries of a case's folder that has no ledger. The hashes of its files are unknown."""
    files: dict[str, list[str]] = {name: [] for name in case_names(folder, case)}
    record = folder.stored_record(case)
    mask = folder.mask_file(case)
    if record is None or mask.name not in files:
        return Entries(case=case, files=files)
    likely = hash_files([mask]) if _holds_the_models_mask(folder, record) else None
    return Entries(case=case, files=files, mask_of=record.mask_origin, mask_id=record.mask_id, likely_mask=likely)


def _holds_the_models_mask(folder: RunLayout, record: CaseRecord) -> bool:
    try:
        voxels, grid = read_mask(folder.mask_file(record.case))
        geometry = read_geometry(folder.volume_file(record.case, DEFAULT_MAPS[0]))
        return grid.matches(geometry) and is_the_models_mask(folder, record, voxels, geometry)
    except UncertaintyError:
        return False


def is_the_models_mask(folder: RunLayout, record: CaseRecord, mask: np.ndarray, geometry: Geometry) -> bool:
    """Tell whether these voxels are the mask that the record describes."""
    if record.mask_sha256:
        return hash_mask(mask, geometry) == record.mask_sha256
    return fits_unhashed_record(mask, record, lambda: read_maps(folder.saved_file(record.case)))
