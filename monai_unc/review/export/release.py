"""``monai-unc release``: the masks of a run that may be used, and a table that accounts for every case.

The table is taken away before the first mask changes and put back after the last, so it is never wrong.
"""

import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from datetime import UTC
from functools import partial
from pathlib import Path
from typing import Any, get_args

from monai_unc.errors import UncertaintyError, first_few
from monai_unc.files import WriteError, copy_file, hash_files, printable, write_text, writing
from monai_unc.quality.policy import limits_under
from monai_unc.quality.structures import about_structures
from monai_unc.records.names import RELEASE_LEDGER_FILE, SET_ASIDE, VOLUME_ENDINGS
from monai_unc.records.results import CaseRecord, RunRecord
from monai_unc.review.audit import Audit
from monai_unc.review.bounds import Bound, Bounds
from monai_unc.review.corrections import update_corrections
from monai_unc.review.export.cases import cause_of
from monai_unc.review.export.dicom import has_uid, segmentation_uid, write_segmentation
from monai_unc.review.export.inputs import RunInputs
from monai_unc.review.export.segments import ExportedMask, unreadable_result
from monai_unc.review.migration import is_former_release
from monai_unc.review.outcomes import CaseOutcome, ReviewedCase, reviewed_cases
from monai_unc.runs.folder import RunFolder, is_whole_volume
from monai_unc.runs.judging import applied_policy
from monai_unc.runs.ledger import Entries, Ledger, Owner, in_the_way, read_entries
from monai_unc.runs.sharing import for_sharing
from monai_unc.runs.table import as_text, csv_text, listed_cells, shown_columns, still_says

RELEASE_TABLE = "released.csv"
_USABLE = ("accepted", "corrected", "unread")
_COLUMNS = ("case", "outcome", "reader", "time", "file", "maker", "flagged", "audit", "mask_id", "note", "bound")

#: Writes one of a release's files to the path that it is given.
_Writer = Callable[[Path], None]


def check_destination(folder: RunFolder, destination: Path) -> None:
    """Refuse a place for a release that is a file, or that is a run folder or lies within this one."""
    if destination.resolve().is_relative_to(folder.path.resolve()) or RunFolder(destination).holds_a_run():
        raise UncertaintyError(f"{destination} belongs to a run; give the release a folder of its own.")
    if destination.exists() and not destination.is_dir():
        raise in_the_way(destination)


def release(
    folder: RunFolder, destination: Path, *, as_dicom: bool = False, include_unchecked: bool = False
) -> list[str]:
    """Write or update the release of a finished and locked run, and return the sentences that the user should read.

    Args:
        as_dicom: also write each mask as a DICOM Segmentation. A release that has such files goes on getting them.
        include_unchecked: also release the unread masks that merely lack a bound.
    """
    run, records = folder.finished()
    update_corrections(folder, records)
    set_aside: list[Path] = []
    ledger = _open_ledger(destination, run, records, set_aside)
    as_dicom = as_dicom or any(name.endswith(".dcm") for name in ledger.entries.files)
    table = destination / RELEASE_TABLE

    reviewed, policy = reviewed_cases(folder, records), applied_policy(folder, run.policy_sha256)
    miss_rate = policy.risk.miss_rate if policy and policy.risk else None
    audit = Audit.of(run, reviewed, limits_under(policy))
    bounds, inputs = Bounds(run, len(records), miss_rate, audit, include_unchecked), RunInputs(run, records)
    cases = [_ReleasedCase(folder, case, ledger, bounds, inputs) for case in reviewed]
    writers = {path: writer for case in cases for path, writer in case.writers(as_dicom=as_dicom).items()}
    for path in (*writers, table):
        if ledger.owner(path) is Owner.USER:
            raise in_the_way(path)
    with writing(destination):
        destination.mkdir(parents=True, exist_ok=True)
    outdated = {path: writer for path, writer in writers.items() if writer}
    leaving = [destination / name for name in ledger.entries.files if writers.get(destination / name, True)]
    about_copies = _keep_last_copies(folder, ledger, leaving)
    with ledger.writing_together([*outdated, table], mask_of=run.identity) as staged:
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
    return [*about_copies, *_summary(destination, cases, set_aside, bounds)]


def _open_ledger(destination: Path, run: RunRecord, records: Sequence[CaseRecord], set_aside: list[Path]) -> Ledger:
    """Open the ledger of a release. Refuse that of another run, whose masks this one would replace or remove."""
    entries = read_entries(destination, name=RELEASE_LEDGER_FILE) or Entries(files={})
    is_ours = entries.mask_of in (None, run.identity)
    if not (is_ours or is_former_release(destination / RELEASE_TABLE, entries.mask_of, run, records)):
        raise UncertaintyError(f"{destination} holds the release of another run; choose another folder.")
    return Ledger(destination, entries, destination, set_aside, RELEASE_LEDGER_FILE)


def _keep_last_copies(folder: RunFolder, ledger: Ledger, leaving: Iterable[Path]) -> list[str]:
    """Copy those of the ``leaving`` masks into the run's ``set_aside`` that the run no longer has, as after
    ``--overwrite``. They leave the release, where they would pass for usable."""
    places = (folder.path / SET_ASIDE / str(number) / "released" for number in itertools.count(1))
    place, names = next(place for place in places if not place.exists()), []
    for path in leaving:
        case = path.name.removesuffix(".nii.gz")
        if case != path.name and ledger.owner(path) is Owner.US:
            copies = [folder.mask_file(case), folder.models_mask_copy(case)]
            copies += [folder.kept_correction(case, mask_id) for mask_id in folder.kept_corrections(case)]
            if hash_files([path]) not in (hash_files([copy]) for copy in copies):
                copy_file(path, place / path.name)
                names.append(case)
    return [
        f"The run no longer has the released masks of {first_few(names)}; they are kept in {printable(place)}."
    ] * bool(names)


class _ReleasedCase:
    """One case's files in a release, and its row in the table."""

    def __init__(
        self, folder: RunFolder, case: ReviewedCase, ledger: Ledger, bounds: Bounds, inputs: RunInputs
    ) -> None:
        self._folder, self._run, self._case, self._ledger = folder, bounds.run, case, ledger
        self.name = case.record.case
        self.outcome: CaseOutcome = case.outcome
        self.possible_names = [self.name + ending for ending in (*VOLUME_ENDINGS, ".dcm")]
        #: What went wrong with the case's files, if anything did.
        self.problem = case.why_pending if case.has_unusable_correction else ""
        #: What an unread mask goes out under, and what a pending case waits for.
        self.bound: Bound | None = None
        self.why_held = case.why_pending
        sources = self._find_sources() if self.outcome in _USABLE else {}
        if sources and (outdated := inputs.why_outdated(case.record)):
            self.outcome, self.problem = "pending", outdated
        if self.outcome == "unread":
            self.bound = bounds.of(case.record)
            if self.bound is None:
                self.outcome, self.why_held = "pending", bounds.why_held(case.record)
        self._sources = sources if self.outcome in _USABLE else {}

    def _find_sources(self) -> dict[str, Path]:
        """Find the final mask's file in each of the case's formats. If one is damaged, the case is pending."""
        written, edited = self._folder.written_names(self.name), self._folder.slicer_file(self.name)
        if edited in self._folder.damaged_masks(self.name):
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
            writers[path] = None if is_current else partial(copy_file, source)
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
        deciding = case.readers
        times = [entry.time for entry in deciding] + ([correction.time] if correction else [])
        time = max(filter(None, times), default=None if deciding else record.time)
        notes = [self.problem or self.why_held, *(entry.note or "" for entry in case.review.notes)]
        if self.outcome == "failed":
            notes += for_sharing(self._folder, self._run, record).reasons
        row: dict[str, Any] = {
            "case": as_text(self.name),
            "outcome": self.outcome,
            "reader": as_text("; ".join(dict.fromkeys(entry.reader_name for entry in deciding))),
            "time": f"{time.astimezone(UTC):%Y-%m-%dT%H:%M:%SZ}" if time else "",
            "flagged": "" if record.review is None else str(record.review).lower(),
            "audit": str(self._run.is_audited(record)).lower(),
            "note": as_text(" ".join(filter(None, notes))),
            "bound": self.bound,
        }
        if self._run.structures:
            row["structures"] = as_text("; ".join(self._run.structures))
        if self._sources:
            row |= {"file": as_text(f"{self.name}.nii.gz"), "mask_id": case.review.mask_id}
            row["maker"] = "given" if record.given_mask else "model"
            for name, part in (correction.applied_to(record) if correction else record).classes.items():
                row |= {f"voxels_{name}": part.voxels} if part.volume_ml is None else {}
                row[f"volume_ml_{name}"] = part.volume_ml
            if correction:
                row |= {f"dice_to_model_{name}": dice for name, dice in correction.dice.items()}
        return row


def _table_text(run: RunRecord, cases: Sequence[_ReleasedCase]) -> str:
    rows, listed = [case.row() for case in cases], shown_columns(run)
    taken = {*_COLUMNS, *(name for row in rows for name in row)}
    carried = [listed_cells(listed.get(case.name, {}), taken) for case in cases]
    return csv_text(_COLUMNS, [rows, carried])


def _summary(destination: Path, cases: Sequence[_ReleasedCase], set_aside: Sequence[Path], bounds: Bounds) -> list[str]:
    counts = Counter(case.outcome for case in cases)

    def listed(outcomes: Sequence[str]) -> str:
        return ", ".join(f"{counts[outcome]} {outcome}" for outcome in get_args(CaseOutcome) if outcome in outcomes)

    released = sum(counts[outcome] for outcome in get_args(CaseOutcome) if outcome in _USABLE)
    sentences = [f"{case.name}: {case.problem}" for case in cases if case.problem]
    if set_aside:
        moved = first_few([printable(path) for path in set_aside])
        sentences.append(f"Files that were changed in the release had to make way, and are kept as {moved}")
    waiting = [(case.name, case.why_held) for case in cases if case.outcome == "pending" and not case.problem]
    return [
        *sentences,
        *about_structures(bounds.run.structures),
        *bounds.sentences([case.bound for case in cases if case.bound]),
        f"{released} of {len(cases)} masks are released: {listed(_USABLE)}.",
        f"Held back: {listed(('rejected', 'pending', 'failed'))}.",
        *(
            f"  {first_few([name for name, other in waiting if other == reason], most=3)}: {reason}"
            for reason in dict.fromkeys(reason for _, reason in waiting)
        ),
        f"{printable(destination / RELEASE_TABLE)} accounts for every case.",
    ]
