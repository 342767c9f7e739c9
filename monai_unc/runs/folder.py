"""The output folder: what it holds, and the only ways in which its files are written and removed."""

import itertools
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import TypeVar

import numpy as np
from filelock import FileLock, Timeout

from monai_unc.errors import UncertaintyError
from monai_unc.files.write import writing
from monai_unc.runs import unrecorded
from monai_unc.runs.decisions import Decisions
from monai_unc.runs.evaluation import Evaluation
from monai_unc.runs.layout import (
    DECISIONS_FILE,
    DICOM_FOLDER,
    EVALUATION_FILE,
    LEDGER_FILE,
    LOCK_FILE,
    RUN_FILE,
    SET_ASIDE,
    TABLE_FILE,
    RunLayout,
)
from monai_unc.runs.ledger import Entries, Ledger, Owner, read_entries
from monai_unc.runs.names import Case, printable
from monai_unc.runs.records import CaseRecord, DamagedRecord, Record, RunRecord, examples, hash_files
from monai_unc.runs.table import write_table
from monai_unc.scans.compressed import unpacked_size
from monai_unc.scans.formats import with_data_file
from monai_unc.scans.read import read_image
from monai_unc.scans.scan import Geometry
from monai_unc.scans.write import write_volume

_Stored = TypeVar("_Stored", bound=Record)


def hash_input(case: Case) -> str | None:
    if case.series:
        return hash_files(case.all_files)
    return hash_files(path for listed in case.files for path in with_data_file(listed))


class RunFolder(RunLayout):
    """A case is complete once its JSON stands, with a status other than ``failed``.

    Attributes:
        set_aside: where the files are now that this object moved out of the way.
    """

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.set_aside: list[Path] = []

    def holds_a_run(self) -> bool:
        """Of whatever version, and even if its ``run.json`` is damaged or gone."""
        run = self.path / RUN_FILE
        try:
            if read_entries(self.path) or (run.is_file() and b'"weights_sha256"' in run.read_bytes()):
                return True
            return any(CaseRecord.load_if_whole(self.record_file(name)) for name in self.subfolders())
        except OSError:
            return False

    def subfolders(self) -> list[str]:
        folders = self.path.iterdir() if self.path.is_dir() else ()
        return sorted(each.name for each in folders if each.is_dir() and each.name != SET_ASIDE)

    def written_names(self, case: str) -> list[str]:
        """The names of the files that we wrote for a case, whatever has become of them."""
        if entries := read_entries(self.path, case):
            return list(entries.files)
        return unrecorded.case_names(self, case, in_unrecorded_run=self._is_unrecorded())

    def written_files(self) -> list[Path]:
        own = [LEDGER_FILE, LOCK_FILE, *self.ledger().entries.files]
        of_cases = [self.path / case / name for case in self.subfolders() for name in self.written_names(case)]
        exported = (f"{case}/{DICOM_FOLDER}" for case in self.subfolders())
        of_cases += [self.path / name for name in exported if read_entries(self.path, name)]
        return [*(self.path / name for name in own), *of_cases, *self.path.glob(f"*/{LEDGER_FILE}")]

    def case_names(self) -> list[str]:
        """The cases that have a record."""
        present = [name for name in self.subfolders() if self.record_file(name).is_file()]
        return [name for name in present if self.record_file(name).name in self.written_names(name)]

    def records(self) -> Iterator[CaseRecord]:
        return (self._load(CaseRecord, self.record_file(name)) for name in self.case_names())

    def run_record(self) -> RunRecord:
        return self._load(RunRecord, self.path / RUN_FILE)

    @staticmethod
    def _load(kind: type[_Stored], path: Path) -> _Stored:
        try:
            return kind.load(path)
        except DamagedRecord:
            raise DamagedRecord(f"{path} is missing or damaged; run the batch again with --resume.") from None

    def finished(self) -> tuple[RunRecord, list[CaseRecord]]:
        """The records of a run that has come to its end."""
        if not self.holds_a_run():
            raise UncertaintyError(
                f"{self.path} is not the output folder of a run (no {RUN_FILE}); give the -o of `monai-unc run`."
            )
        run, records = self.run_record(), list(self.records())
        if run.seconds is None or not records:
            raise UncertaintyError(f"The run in {self.path} has not finished; run it again with --resume.")
        return run, records

    def _is_unrecorded(self) -> bool:
        return not (self.path / LEDGER_FILE).is_file() and (self.path / RUN_FILE).is_file()

    def ledger(self, case: str | None = None) -> Ledger:
        """Of a case's folder or one within it, or of the run's own files. It is read anew, as other ranks write too."""
        folder = self.path if case is None else self.path / case
        entries = read_entries(self.path, case)
        if entries is None and case is not None:
            entries = unrecorded.case_entries(self, case, in_unrecorded_run=self._is_unrecorded())
        elif entries is None:
            entries = unrecorded.run_entries(self) if self.holds_a_run() else Entries(files={})
        return Ledger(folder, entries, self.path, self.set_aside)

    def _ledger_of(self, path: Path) -> Ledger:
        return self.ledger(None if path.parent == self.path else path.parent.relative_to(self.path).as_posix())

    def owner(self, path: Path) -> Owner:
        return self._ledger_of(path).owner(path)

    def is_corrected(self, mask: Path) -> bool:
        """Whether someone has changed this mask of ours. An empty or cut file is damage, not a correction."""
        ledger = self._ledger_of(mask)
        changed = ledger.owner(mask) is Owner.SHARED and hash_files([mask]) != ledger.entries.likely_mask
        return changed and is_whole_volume(mask)

    def corrected_masks(self, case: str) -> list[Path]:
        return [mask for mask in self.mask_files(case) if mask.exists() and self.is_corrected(mask)]

    @contextmanager
    def locked(self, patience_seconds: float = 0) -> Iterator[None]:
        """Keep other runs out. The system lifts the lock when its process ends, however that happens."""
        lock = FileLock(self.path / LOCK_FILE, timeout=patience_seconds)
        with writing(self.path):
            self.path.mkdir(parents=True, exist_ok=True)
            try:
                lock.acquire()
            except Timeout:
                raise UncertaintyError(f"Another run is writing to {self.path}; wait for it to end.") from None
        try:
            if read_entries(self.path) is None and self.holds_a_run():
                self._write_missing_ledgers()
            yield
        finally:
            lock.release()

    def _write_missing_ledgers(self) -> None:
        for case in self.subfolders():
            if read_entries(self.path, case) is None and (ledger := self.ledger(case)).entries.files:
                ledger.update()
        self.ledger().update()

    def writing(self, path: Path) -> AbstractContextManager[Path]:
        """Gives the path to write one of the folder's files to; see `Ledger.writing`."""
        return self._ledger_of(path).writing(path)

    def save(self, path: Path, record: Record) -> None:
        with self.writing(path) as staged:
            record.save(staged)

    def save_volumes(self, case: str, volumes: Mapping[str, np.ndarray], geometry: Geometry, origin: str) -> None:
        """A mask that someone has corrected stays in its place. ``origin`` is from `mask_origin`."""
        corrected = self.corrected_masks(case)
        for (kind, voxels), ending in itertools.product(volumes.items(), geometry.output_endings):
            if (path := self.volume_file(case, kind, ending)) not in corrected:
                with self.writing(path) as staged:
                    write_volume(staged, voxels, geometry)
        self.ledger(case).update(mask_of=origin)

    def describe_set_aside(self) -> list[str]:
        """A sentence, if any file was moved."""
        moved = [printable(path) for path in self.set_aside]
        return [f"Files that may hold someone's changes had to make way, and are kept as {examples(moved)}"] * bool(
            moved
        )

    def evaluation(self) -> Evaluation | None:
        return self._if_ours(Evaluation, self.path / EVALUATION_FILE)

    def decisions(self) -> Decisions:
        return self._if_ours(Decisions, self.path / DECISIONS_FILE) or Decisions(masks={})

    def _if_ours(self, kind: type[_Stored], path: Path) -> _Stored | None:
        return None if self.owner(path) is Owner.USER else kind.load_if_whole(path)

    def write_table(self) -> None:
        records, evaluation = list(self.records()), self.evaluation()
        decisions = self.decisions().by_case(records)
        with self.writing(self.path / TABLE_FILE) as staged:
            write_table(staged, records, self.run_record().columns, decisions, evaluation.cases if evaluation else {})

    def remove(self, *names: str) -> None:
        self.ledger().remove(*(self.path / name for name in names))

    def clear(self, case: str) -> None:
        """Remove what we wrote for a case, its record first. A corrected mask and other people's files stay."""
        if (exported := self.ledger(f"{case}/{DICOM_FOLDER}")).entries.files:
            exported.remove(*(exported.folder / name for name in exported.entries.files))
            exported.close_if_empty()
        ledger = self.ledger(case)
        paths = dict.fromkeys([*self.case_files(case, ()), *(ledger.folder / name for name in ledger.entries.files)])
        for mask in self.corrected_masks(case):
            del paths[mask]
        if ledger.folder.is_dir():
            ledger.remove(*paths)
            ledger.close_if_empty()


def is_whole_volume(path: Path) -> bool:
    """Its gzip stream is whole, or it is an image all the same."""
    try:
        with path.open("rb") as stream:
            return unpacked_size(stream) > 0
    except (UncertaintyError, OSError):
        pass
    try:
        read_image(path)
    except UncertaintyError:
        return False
    return True


def is_a_runs_mask(path: Path) -> bool:
    """Whether the file is a model's mask as some run wrote it."""
    path = path.resolve()
    folder, case = RunFolder(path.parent.parent), path.parent.name
    if path not in folder.mask_files(case) or path.name not in (entries := folder.ledger(case).entries).files:
        return False
    return not folder.is_corrected(path) or entries.mask_of is None  # without a record, no correction can be told
