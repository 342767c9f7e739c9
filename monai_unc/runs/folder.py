"""The output folder: what it holds, and the only ways in which its files are written and removed."""

import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import TypeVar

import numpy as np
from filelock import FileLock, Timeout

from monai_unc.errors import UncertaintyError, first_few
from monai_unc.files import WriteError, hash_files, hash_json, printable, write_text, writing
from monai_unc.io import formats
from monai_unc.io.binary import unpacked_size
from monai_unc.io.read import is_mask, read_image
from monai_unc.io.scan import Geometry
from monai_unc.io.write import write_volume
from monai_unc.machine import parallel_map
from monai_unc.records.decisions import Correction, Decisions, Entry
from monai_unc.records.migration import migrate_entries
from monai_unc.records.names import (
    CORRECTIONS_FOLDER,
    DECISIONS_FILE,
    DICOM_FOLDER,
    EVALUATION_FILE,
    LEDGER_FILE,
    LESIONS_FILE,
    LOCK_FILE,
    REPORT_FILE,
    RUN_FILE,
    SET_ASIDE,
    TABLE_FILE,
)
from monai_unc.records.results import CaseRecord, DamagedRecord, Evaluation, Record, RunRecord
from monai_unc.records.saved import SavedMaps, write_saved
from monai_unc.runs.layout import RunLayout
from monai_unc.runs.ledger import Entries, Ledger, Owner, case_entries, case_names, read_entries, run_entries
from monai_unc.runs.sharing import for_sharing
from monai_unc.runs.table import lesions_text, still_says, table_text

_Stored = TypeVar("_Stored", bound=Record)


class RunFolder(RunLayout):
    """The output folder of a run. Its files are written and removed only through their ledgers.

    A case is complete once its JSON exists, with a status other than ``failed``.

    Attributes:
        set_aside: where the files are now that this object moved out of the way.
    """

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.set_aside: list[Path] = []
        #: For each table that could not be written, why, and what to do about it.
        self._outdated_tables: dict[str, str] = {}
        #: The log as it was last read, with its file's hash. Exporting asks for it once for each case.
        self._cached_decisions: tuple[str | None, Decisions] | None = None

    def holds_a_run(self) -> bool:
        """Tell whether the folder holds a run, even if its ``run.json`` is damaged or gone."""
        run = self.path / RUN_FILE
        try:
            if read_entries(self.path) or (run.is_file() and b'"weights_sha256"' in run.read_bytes()):
                return True
            return any(map(self.stored_record, self.subfolders()))
        except OSError:
            return False

    def subfolders(self) -> list[str]:
        """List the names of all subfolders but ``set_aside``, in sorted order."""
        paths = self.path.iterdir() if self.path.is_dir() else ()
        return sorted(path.name for path in paths if path.is_dir() and path.name != SET_ASIDE)

    def written_names(self, case: str) -> list[str]:
        """List the names of the files that we wrote for a case, whatever has become of them."""
        if entries := read_entries(self.path, case):
            return list(entries.files)
        return case_names(self, case)

    def written_files(self) -> list[Path]:
        """List all that we wrote here: the run's and the cases' files, the DICOM folders, the ledgers and the lock."""
        run_names = [LEDGER_FILE, LOCK_FILE, *self.ledger().entries.files]
        case_paths = [self.path / case / name for case in self.subfolders() for name in self.written_names(case)]
        exported = (f"{case}/{DICOM_FOLDER}" for case in self.subfolders())
        case_paths += [self.path / name for name in exported if read_entries(self.path, name)]
        case_paths += [
            self.kept_correction(case, id_) for case in self.subfolders() for id_ in self.kept_corrections(case)
        ]
        return [*(self.path / name for name in run_names), *case_paths, *self.path.glob(f"*/{LEDGER_FILE}")]

    def case_names(self) -> list[str]:
        """List the cases that have a record."""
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

    def require_a_run(self) -> None:
        if not self.holds_a_run():
            raise UncertaintyError(
                f"{self.path} is not the output folder of a run (no {RUN_FILE}); give the -o of `monai-unc run`."
            )

    def finished(self) -> tuple[RunRecord, list[CaseRecord]]:
        """Return the run's record and those of its cases. Refuse a run that has not finished."""
        self.require_a_run()
        run, records = self.run_record(), list(self.records())
        if run.seconds is None or not records:
            raise UncertaintyError(f"The run in {self.path} has not finished; run it again with --resume.")
        return run, records

    def ledger(self, case: str | None = None) -> Ledger:
        """Open the ledger of a case's folder or of one within it, or by default that of the run's own files.

        It is read anew each time, as other ranks write too.
        """
        folder = self.path if case is None else self.path / case
        entries = read_entries(self.path, case)
        if entries is None and case is not None:
            entries = case_entries(self, case)
        elif entries is None:
            entries = run_entries(self) if self.holds_a_run() else Entries(files={})
        return Ledger(folder, entries, self.path, self.set_aside)

    def _ledger_of(self, path: Path) -> Ledger:
        return self.ledger(None if path.parent == self.path else path.parent.relative_to(self.path).as_posix())

    def owner(self, path: Path) -> Owner:
        return self._ledger_of(path).owner(path)

    def is_corrected(self, mask: Path) -> bool:
        """Tell whether someone has changed this mask of ours. An empty or cut file is damage, not a correction."""
        ledger = self._ledger_of(mask)
        changed = ledger.owner(mask) is Owner.SHARED and hash_files([mask]) != ledger.entries.likely_mask
        return changed and is_whole_volume(mask)

    def corrected_masks(self, case: str) -> list[Path]:
        """List the files of a case's mask that someone has changed, including its export for Slicer."""
        files = [*self.mask_files(case), self.slicer_file(case)]
        return [mask for mask in files if mask.exists() and self.is_corrected(mask)]

    def damaged_masks(self, case: str) -> list[Path]:
        """List the files of a case's mask that were cut short or emptied, as by an interrupted save.

        A file that is gone counts too, unless it is the export for Slicer or another file holds a correction.
        """
        ledger, slicer = self.ledger(case), self.slicer_file(case)
        ours = [path for path in (*self.mask_files(case), slicer) if path.name in ledger.entries.files]
        changed = [path for path in ours if ledger.owner(path) is not Owner.US and not is_whole_volume(path)]
        return [path for path in changed if path.exists() or not (path == slicer or self.corrected_masks(case))]

    def stray_masks(self, case: str) -> list[Path]:
        """List the masks that someone has saved into a case's folder under a name of their own."""
        ours = self.written_names(case)
        others = (path for path in sorted((self.path / case).glob("[!.]*")) if path.name not in ours)
        return [path for path in others if formats.ending(path) and path.is_file() and is_mask(path)]

    def changed_files_id(self, record: CaseRecord) -> str | None:
        """Identify the present state of the files that stand in for a case's mask. Return None if it has none."""
        if record.status == "failed":
            return None
        files = [*self.corrected_masks(record.case), *self.stray_masks(record.case)]
        if self.last_good_correction(record.case):
            files += self.damaged_masks(record.case)
        state = [(printable(path.name), hash_files([path])) for path in files]
        return f"{record.mask_id}-{hash_json(state)[:8]}" if files else None

    def stored_correction(self, case: str) -> Correction | None:
        """Read a case's correction as it was last measured."""
        path = self.correction_file(case)
        return Correction.load_if_whole(path) if path.exists() else None

    def last_good_correction(self, case: str) -> Path | None:
        """Find the kept copy of the case's last correction that could be used, unless it was taken back."""
        stored = self.stored_correction(case)
        path = self.kept_correction(case, stored.last_good) if stored and stored.last_good else None
        return path if path and path.is_file() else None

    def kept_corrections(self, case: str) -> list[str]:
        """List the ids of all corrections that the case has had."""
        paths = sorted((self.path / case / CORRECTIONS_FOLDER).glob("[mv]*-v*.nii.gz"))
        return [path.name.removesuffix(".nii.gz") for path in paths]

    def final_mask_file(self, case: str, ending: str = ".nii.gz") -> Path:
        """Return the file of the corrected mask, or else of the model's. The corrections must be up to date."""
        has_changed = self.correction_file(case).exists()
        return self.corrected_copy(case, ending) if has_changed else self.volume_file(case, "seg", ending)

    def measured_corrections(self, records: Iterable[CaseRecord]) -> dict[str, Correction]:
        """Give the correction of each case whose mask differs from the model's. They must be up to date."""
        stored = {record.case: self.stored_correction(record.case) for record in records if record.status != "failed"}
        return {case: correction for case, correction in stored.items() if correction and correction.differs}

    @contextmanager
    def locked(self, patience_seconds: float = 0, on_wait: Callable[[str], None] | None = None) -> Iterator[None]:
        """Lock the folder against other runs. The system lifts the lock when its process ends, however that happens."""
        lock = FileLock(self.path / LOCK_FILE, timeout=patience_seconds)
        with writing(self.path):
            self.path.mkdir(parents=True, exist_ok=True)
            with suppress(Timeout):
                lock.acquire(blocking=False)
            try:
                if not lock.is_locked:
                    if on_wait:
                        on_wait(f"Another run is writing to {self.path}; waiting up to {patience_seconds:g} s for it.")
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
        """Give the path to write one of the folder's files to; see `Ledger.writing`."""
        return self._ledger_of(path).writing(path)

    def save(self, path: Path, record: Record) -> None:
        with self.writing(path) as staged:
            record.save(staged)

    def save_run(self, run: RunRecord, **changes: object) -> None:
        """Write ``run.json`` with these fields changed. Nothing else writes that file."""
        self.save(self.path / RUN_FILE, run.model_copy(update=changes))

    def add(
        self,
        record: CaseRecord,
        volumes: Mapping[str, np.ndarray],
        geometry: Geometry,
        saved: SavedMaps,
        features: Mapping[str, np.ndarray],
    ) -> None:
        """Write a case into the locked folder: its maps, mask and statistics, and last its JSON.

        A mask that someone has corrected stays in its place. If writing fails, nothing of the case is left.
        """
        case = record.case
        corrected = self.corrected_masks(case)
        writers: dict[Path, Callable[[Path], None]] = {}
        for (kind, voxels), ending in itertools.product(volumes.items(), geometry.output_endings):
            if (path := self.volume_file(case, kind, ending)) not in corrected:
                writers[path] = partial(write_volume, voxels=voxels, geometry=geometry)
        writers[self.saved_file(case)] = partial(write_saved, saved=saved, features=features)
        writers[self.record_file(case)] = record.save
        ledger = self.ledger(case)
        if corrected and ledger.entries.mask_id != record.mask_id:  # the recorded hashes are of another mask
            ledger.update(files=ledger.entries.files | {path.name: [] for path in corrected}, likely_mask=None)
        try:
            with ledger.writing_together(list(writers), mask_of=record.mask_origin, mask_id=record.mask_id) as staged:
                list(parallel_map(lambda path: writers[path](staged[path]), writers, geometry.shape))
        except BaseException:
            self.clear(case)
            raise

    def describe_files_in_the_way(self) -> list[str]:
        """Return a sentence about the files that were moved, and one about a table that could not be replaced."""
        sentences = []
        if moved := [printable(path) for path in self.set_aside]:
            sentences.append(
                f"Files that may hold someone's changes had to make way, and are kept as {first_few(moved)}"
            )
        for name, advice in self._outdated_tables.items():
            sentences.append(
                f"{printable(self.path / name)} is out of date, because {advice} and run "
                f"`monai-unc report {printable(self.path)}`."
            )
        return sentences

    def evaluation(self) -> Evaluation | None:
        """Read the run's evaluation. Return None if it is missing, damaged or not ours."""
        path = self.path / EVALUATION_FILE
        return None if self.owner(path) is Owner.USER else Evaluation.load_if_whole(path)

    def decisions(self) -> Decisions:
        """Read the review's log, with today's ids of the masks."""
        digest = hash_files([self.path / DECISIONS_FILE])
        if digest is None or self._cached_decisions is None or self._cached_decisions[0] != digest:
            self._cached_decisions = digest, Decisions.of(migrate_entries(self.stored_entries(), self.stored_record))
        return self._cached_decisions[1]

    def stored_entries(self) -> list[Entry]:
        """Read the log's entries. A damaged or edited log is refused, since going on without it would lose it."""
        path = self.path / DECISIONS_FILE
        advice = "Restore it, or move it out of the folder and pass it or the readers' files to --decisions."
        try:
            log = Decisions.load(path) if os.path.lexists(path) else Decisions.of([])
        except DamagedRecord as error:
            raise UncertaintyError(f"{error} {advice}") from None
        if not log.is_as_written():
            raise UncertaintyError(f"{path} was changed by hand. {advice}")
        return log.entries

    def save_decisions(self, log: Decisions) -> None:
        """Save a log that holds all entries of the earlier one. One that was copied in from elsewhere is set aside."""
        path = self.path / DECISIONS_FILE
        ledger = self.ledger()
        if ledger.owner(path) is Owner.USER:
            ledger.update(files=ledger.entries.files | {DECISIONS_FILE: []})
        self.save(path, log)

    def write_table(self) -> None:
        """Write ``scores.csv``, and ``lesions.csv`` if a case has lesions.

        If one cannot be replaced, `describe_files_in_the_way` says so.
        """
        run, evaluation, log = self.run_record(), self.evaluation(), self.decisions()
        records = [for_sharing(self, run, record) for record in self.records()]
        corrections = self.measured_corrections(records)
        self._write_csv(TABLE_FILE, table_text(run, records, log, corrections, evaluation.cases if evaluation else {}))
        if not any(record.lesions for record in records):
            self.remove(LESIONS_FILE)
        elif self.owner(self.path / LESIONS_FILE) is Owner.USER:
            self._outdated_tables[LESIONS_FILE] = "a file of yours has that name; move it"
        else:
            self._write_csv(LESIONS_FILE, lesions_text(records, log, corrections))

    def _write_csv(self, name: str, text: str) -> None:
        """Write one of the run's tables, unless someone's edit of it is still up to date."""
        path = self.path / name
        with self._unless_held_open(name), writing(path):
            is_edited = self.owner(path) is Owner.SHARED and path.is_file()
            if not (is_edited and still_says(path.read_text("utf-8-sig", "replace"), text)):
                with self.writing(path) as staged:
                    write_text(staged, text)

    @contextmanager
    def _unless_held_open(self, name: str) -> Iterator[None]:
        """Suppress and remember the error of a table that another program holds open.

        Windows lets nobody replace, move or remove a file that Excel has open.
        """
        self._outdated_tables.pop(name, None)
        try:
            yield
        except WriteError as error:
            cause: BaseException = error
            while cause.__context__ and not isinstance(cause, OSError):
                cause = cause.__context__
            can_write_beside_it = (self.path / name).exists() and os.access(self.path, os.W_OK)
            if not (isinstance(cause, PermissionError) and can_write_beside_it):
                raise
            self._outdated_tables[name] = "it is open in another program such as Excel; close it"

    def remove(self, *names: str) -> None:
        """Remove these files of the run. A table that another program holds open stays."""
        tables = [name for name in names if name in (TABLE_FILE, LESIONS_FILE)]
        for name in tables:
            with self._unless_held_open(name):
                self.ledger().remove(self.path / name)
        self.ledger().remove(*(self.path / name for name in names if name not in tables))

    def remove_summaries(self) -> None:
        """Remove the tables and the page, which stand only while they cover every case as it is."""
        self.remove(TABLE_FILE, LESIONS_FILE, REPORT_FILE)

    def remove_dicom(self, case: str) -> None:
        """Remove all of a case's exported DICOM objects. One that someone has changed is set aside."""
        if (exported := self.ledger(f"{case}/{DICOM_FOLDER}")).entries.files:
            exported.remove(*(exported.folder / name for name in exported.entries.files))
            exported.close_if_empty()

    def clear(self, case: str) -> None:
        """Remove what we wrote for a case, its record first. A corrected mask and other people's files stay."""
        self.remove_dicom(case)
        ledger = self.ledger(case)
        paths = dict.fromkeys([*self.case_files(case, ()), *(ledger.folder / name for name in ledger.entries.files)])
        for mask in self.corrected_masks(case):
            del paths[mask]
        if ledger.folder.is_dir():
            ledger.remove(*paths)
            ledger.close_if_empty()


def is_whole_volume(path: Path) -> bool:
    """Tell whether a volume's file is undamaged: its gzip stream is whole, or it can be read as an image anyway."""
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
    """Tell whether the file is a model's mask as some run wrote it."""
    path = path.resolve()
    folder, case = RunFolder(path.parent.parent), path.parent.name
    if path not in folder.mask_files(case):
        return False
    entries = folder.ledger(case).entries
    if path.name not in entries.files:
        return False
    return not folder.is_corrected(path) or entries.mask_of is None  # without a record, no correction can be told
