"""``monai-unc release``: the masks of a run that may be used, and a table that accounts for every case.

The table is taken away before the first mask changes and put back after the last, so it is never wrong.
"""

import shutil
from collections import Counter
from collections.abc import Callable, Sequence
from datetime import UTC
from functools import partial
from pathlib import Path
from typing import Any, get_args

from monai_unc.errors import UncertaintyError, first_few
from monai_unc.export.cases import cause_of
from monai_unc.export.dicom import has_uid, segmentation_uid, write_segmentation
from monai_unc.export.segments import ExportedMask, unreadable_result
from monai_unc.files import WriteError, hash_files, hash_json, printable, whole_file, write_text, writing
from monai_unc.records.results import RunRecord
from monai_unc.review.corrections import update_corrections
from monai_unc.review.outcomes import CaseOutcome, ReviewedCase, reviewed_cases
from monai_unc.runs.folder import RunFolder, is_whole_volume
from monai_unc.runs.layout import RELEASE_LEDGER_FILE, VOLUME_ENDINGS
from monai_unc.runs.ledger import Entries, Ledger, Owner, in_the_way, read_entries
from monai_unc.runs.sharing import for_sharing
from monai_unc.runs.table import as_text, csv_text, listed_cells, shown_columns, still_says

RELEASE_TABLE = "released.csv"
_USABLE = ("accepted", "corrected", "unread")
_COLUMNS = ("case", "outcome", "reader", "time", "file", "maker", "flagged", "audit", "mask_id", "note")

#: Writes one of a release's files to the path that it is given.
_Writer = Callable[[Path], None]


def check_destination(folder: RunFolder, destination: Path) -> None:
    """Refuse a place for a release that is a file, or that is a run folder or lies within this one."""
    if destination.resolve().is_relative_to(folder.path.resolve()) or RunFolder(destination).holds_a_run():
        raise UncertaintyError(f"{destination} belongs to a run; give the release a folder of its own.")
    if destination.exists() and not destination.is_dir():
        raise in_the_way(destination)


def release(folder: RunFolder, destination: Path, *, as_dicom: bool = False) -> list[str]:
    """Write or update the release of a finished and locked run, and return the sentences that the user should read.

    Args:
        as_dicom: also write each mask as a DICOM Segmentation. A release that has such files goes on getting them.
    """
    run, records = folder.finished()
    update_corrections(folder, records)
    set_aside: list[Path] = []
    ledger = _open_ledger(destination, run, {record.case for record in records}, set_aside)
    as_dicom = as_dicom or any(name.endswith(".dcm") for name in ledger.entries.files)
    table = destination / RELEASE_TABLE

    cases = [_ReleasedCase(folder, run, case, ledger) for case in reviewed_cases(folder, records)]
    writers = {path: writer for case in cases for path, writer in case.writers(as_dicom=as_dicom).items()}
    for path in (*writers, table):
        if ledger.owner(path) is Owner.USER:
            raise in_the_way(path)
    with writing(destination):
        destination.mkdir(parents=True, exist_ok=True)
    outdated = {path: writer for path, writer in writers.items() if writer}
    with ledger.writing_together([*outdated, table], mask_of=_identity(run)) as staged:
        for path, writer in outdated.items():
            writer(staged[path])
            if not staged[path].exists():  # a Segmentation that could not be made
                del staged[path], writers[path]
        text = _table_text(run, cases)
        if table.is_file() and still_says(table.read_text("utf-8-sig", "replace"), text, every_row=True):
            del staged[table]  # whatever columns the user has added stay
        else:
            ledger.remove(table)
            write_text(staged[table], text)
        names = {*ledger.entries.files, *(name for case in cases for name in case.possible_names)}
        ledger.remove(*{destination / name for name in names} - {*writers, table})
    return _summary(destination, cases, set_aside)


def _identity(run: RunRecord) -> str:
    """Hash what tells a run from others, and stays the same when it is resumed or moved."""
    return hash_json([run.model.weights_sha256, run.time and run.time.timestamp()])


def _open_ledger(destination: Path, run: RunRecord, cases: set[str], set_aside: list[Path]) -> Ledger:
    """Open the ledger of a release. Refuse that of another run, whose masks this one would replace or remove."""
    entries = read_entries(destination, name=RELEASE_LEDGER_FILE) or Entries(files={})
    known = {RELEASE_TABLE, *(case + ending for case in cases for ending in (*VOLUME_ENDINGS, ".dcm"))}
    if entries.mask_of not in (None, _identity(run)) or (run.time is None and not known.issuperset(entries.files)):
        raise UncertaintyError(f"{destination} holds the release of another run; choose another folder.")
    return Ledger(destination, entries, destination, set_aside, RELEASE_LEDGER_FILE)


class _ReleasedCase:
    """One case's files in a release, and its row in the table."""

    def __init__(self, folder: RunFolder, run: RunRecord, case: ReviewedCase, ledger: Ledger) -> None:
        self._folder, self._run, self._case, self._ledger = folder, run, case, ledger
        self.name = case.record.case
        self.outcome: CaseOutcome = case.outcome
        self.is_judged = case.record.review is not None
        self.possible_names = [self.name + ending for ending in (*VOLUME_ENDINGS, ".dcm")]
        #: What went wrong with the case's files, if anything did.
        self.problem = case.why_pending if case.has_unusable_correction else ""
        self._sources = self._find_sources() if self.outcome in _USABLE else {}

    def _find_sources(self) -> dict[str, Path]:
        """Find the final mask's file in each of the case's formats. If one is damaged, the case is pending."""
        written, edited = self._folder.written_names(self.name), self._folder.slicer_file(self.name)
        if self._folder.owner(edited) is Owner.SHARED and not is_whole_volume(edited):
            self.outcome, self.problem = "pending", f"{edited.name} was changed, and cannot be read; save it again."
            return {}
        sources = {
            ending: self._folder.final_mask_file(self.name, ending)
            for ending in VOLUME_ENDINGS
            if ending != ".nrrd" or self._folder.volume_file(self.name, "seg", ending).name in written
        }
        for path in sources.values():
            if self._folder.owner(path) is not Owner.US and not is_whole_volume(path):
                self.outcome, self.problem = "pending", str(unreadable_result(path))
                return {}
        return sources

    def writers(self, *, as_dicom: bool) -> dict[Path, _Writer | None]:
        """Give each of the case's files with the function that writes it, or with None if it is up to date."""
        writers: dict[Path, _Writer | None] = {}
        for ending, source in self._sources.items():
            path = self._ledger.folder / f"{self.name}{ending}"
            is_current = self._ledger.owner(path) is Owner.US and hash_files([path]) == hash_files([source])
            writers[path] = None if is_current else partial(_copy, source)
        if as_dicom and self._sources:
            path, mask = self._ledger.folder / f"{self.name}.dcm", ExportedMask.released(self._folder, self._case)
            is_current = self._ledger.owner(path) is Owner.US and has_uid(path, segmentation_uid(mask))
            writers[path] = None if is_current else partial(self._write_dicom, mask)
        return writers

    def _write_dicom(self, mask: ExportedMask, path: Path) -> None:
        try:
            write_segmentation(mask, path)
        except WriteError:
            raise
        except Exception as error:  # whatever goes wrong here, the NIfTI mask is not affected
            self.problem = f"The DICOM export was not made: {cause_of(error)}"

    def row(self) -> dict[str, Any]:
        """Return the case's cells. Only a released mask has a file and volumes."""
        case, record, correction = self._case, self._case.record, self._case.correction
        deciding = case.review.deciding
        times = [entry.time for entry in deciding] + ([correction.time] if correction else [])
        time = max(filter(None, times), default=None if deciding else record.time)
        notes = [self.problem or case.why_pending, *(entry.note or "" for entry in case.review.notes)]
        if self.outcome == "failed":
            notes += for_sharing(self._folder, self._run, record).reasons
        row: dict[str, Any] = {
            "case": as_text(self.name),
            "outcome": self.outcome,
            "reader": as_text("; ".join(dict.fromkeys(entry.reader_name for entry in deciding))),
            "time": f"{time.astimezone(UTC):%Y-%m-%dT%H:%M:%SZ}" if time else "",
            "flagged": str(record.review).lower() if self.is_judged else "",
            "audit": str(self._run.is_audited(record)).lower(),
            "note": as_text(" ".join(filter(None, notes))),
        }
        if self._sources:
            row |= {"file": as_text(f"{self.name}.nii.gz"), "mask_id": case.review.mask_id}
            row["maker"] = "given" if record.given_mask else "model"
            for name, part in (correction.applied_to(record) if correction else record).classes.items():
                row |= {f"voxels_{name}": part.voxels} if part.volume_ml is None else {}
                row[f"volume_ml_{name}"] = part.volume_ml
            if correction:
                row |= {f"dice_to_model_{name}": dice for name, dice in correction.dice.items()}
        return row


def _copy(source: Path, path: Path) -> None:
    with source.open("rb") as original, whole_file(path) as copy:
        shutil.copyfileobj(original, copy)


def _table_text(run: RunRecord, cases: Sequence[_ReleasedCase]) -> str:
    rows, listed = [case.row() for case in cases], shown_columns(run)
    taken = {*_COLUMNS, *(name for row in rows for name in row)}
    carried = [listed_cells(listed.get(case.name, {}), taken) for case in cases]
    return csv_text(_COLUMNS, [rows, carried])


def _summary(destination: Path, cases: Sequence[_ReleasedCase], set_aside: Sequence[Path]) -> list[str]:
    counts = Counter(case.outcome for case in cases)

    def listed(outcomes: Sequence[str]) -> str:
        return ", ".join(f"{counts[outcome]} {outcome}" for outcome in get_args(CaseOutcome) if outcome in outcomes)

    released = sum(counts[outcome] for outcome in get_args(CaseOutcome) if outcome in _USABLE)
    sentences = [f"{case.name}: {case.problem}" for case in cases if case.problem]
    if set_aside:
        moved = first_few([printable(path) for path in set_aside])
        sentences.append(f"Files that were changed in the release had to make way, and are kept as {moved}")
    if unjudged := sum(case.outcome == "unread" and not case.is_judged for case in cases):
        sentences.append(f"No policy has judged {unjudged} of the unread masks, so nothing bounds how many are bad.")
    return [
        *sentences,
        f"{released} of {len(cases)} masks are released: {listed(_USABLE)}.",
        f"Held back: {listed(('rejected', 'pending', 'failed'))}.",
        f"{printable(destination / RELEASE_TABLE)} accounts for every case.",
    ]
