"""Adding readers' lists to a run's log: which mask each row is about.

An exported row names its mask. A typed row is about the mask that its case has when the row is imported. That is
clear if the case has had no other mask, or if the row's own time is after the run first saw this one. No file's time
settles it, since copying a file changes that.
"""

from collections.abc import Sequence
from pathlib import Path

from monai_unc.errors import UncertaintyError, first_few
from monai_unc.records.decisions import UNNAMED, Decisions, Entry
from monai_unc.records.mask_ids import models_mask_id, voxels_of
from monai_unc.records.names import safe_name
from monai_unc.records.results import CaseRecord
from monai_unc.review.corrections import correction_of
from monai_unc.review.decision_list import DecisionList
from monai_unc.review.migration import id_renewer
from monai_unc.runs.folder import RunFolder


def with_lists(folder: RunFolder, paths: Sequence[Path], reader: str = "") -> tuple[Decisions, list[str]]:
    """Add the entries of these files to the run's log, without saving it.

    Args:
        paths: lists, or the ``review_decisions.json`` of another copy of the run.
        reader: the reader of the rows that name none.

    Returns:
        The log, and sentences about what in the files had no effect.
    """
    earlier = folder.decisions()
    masks = _MaskFinder(folder, earlier)
    entries, sentences = [], []
    for path in paths:
        if path.suffix.lower() == ".json":
            entries += masks.of_this_run(path, Decisions.load(path).entries)
        else:
            decision_list = DecisionList(path, reader, masks.case)
            entries += [placed for where, entry in decision_list.entries() for placed in masks.place(where, entry)]
            sentences += decision_list.describe_unread()
    log = Decisions.of([*earlier.entries, *entries])
    return log, [*sentences, *_describe_unsettled(log, masks.records, entries)]


class _MaskFinder:
    """Finds the case and the mask of the run that a row is about."""

    def __init__(self, folder: RunFolder, log: Decisions) -> None:
        self._folder, self._log, self._run = folder, log, folder.run_record()
        self.records = {record.case: record for record in folder.records()}
        self._case_of = {models_mask_id(entry.mask_id): entry.case for entry in log.entries}
        for case, record in self.records.items():
            self._case_of |= dict.fromkeys([record.mask_id, *self._run.masks_before(record)], case)
        self._renewed = id_renewer(folder, self.records.values())

    def case(self, where: str, name: str, mask_id: str) -> tuple[str, str]:
        """Return the case and the mask's id of a row, after checking one against the other.

        The id also finds a name that Excel changed, as from 007 to 7.
        """
        mask_id = self._renewed(mask_id)
        named = safe_name(name) if name and safe_name(name) in self.records else None
        case = self._case_of.get(models_mask_id(mask_id))
        if case and (named in (None, case) or (case.isdigit() and case.lstrip("0") == name)):
            return case, mask_id
        if named is None:
            raise UncertaintyError(f"{where}: the run has no case {name!r}.")
        if mask_id:
            raise UncertaintyError(
                f"{where}: the decision is about another mask than the one that case {name} has in this run; "
                "review it again, or remove the row."
            )
        return named, mask_id

    def place(self, where: str, entry: Entry) -> list[Entry]:
        """Give a row's entry once for each mask that it is about. Refuse one that accepts a failed case."""
        record = self.records.get(entry.case)
        if record is None:
            return [entry]
        if not entry.mask_id or models_mask_id(entry.mask_id) == record.mask_id:
            entry = entry.model_copy(update={"scan_sha256": record.scan_sha256})
        entries = [entry] if entry.mask_id else self._place_typed(record, entry)
        if record.status == "failed" and entry.decision == "accept" and record.mask_id in {e.mask_id for e in entries}:
            raise UncertaintyError(f"{where}: case {record.case} failed, so it has no mask to accept.")
        return entries

    def _place_typed(self, record: CaseRecord, entry: Entry) -> list[Entry]:
        """Enter a row for the present mask, and an unclear objection also for every other that the case has had."""
        present = correction_of(self._folder, record) or record
        ids = [record.mask_id, *self._run.masks_before(record), *self._folder.kept_corrections(record.case)]
        others = [mask_id for mask_id in dict.fromkeys(ids) if voxels_of(mask_id) != voxels_of(present.mask_id)]
        since = present.time.timestamp() if present.time else 0
        logged = self._log.of_case(record.case)
        imported = [other for other in logged if other.row == entry.row]
        if imported and not _may_object_anew(entry, imported, since):
            return [entry.model_copy(update=old.model_dump(include={"mask_id", "is_unclear"})) for old in imported]
        is_later = bool(entry.stated_time) and entry.earliest >= since + 1  # records drop the parts of a second
        if is_later or not (others and entry.decision):
            return [entry.model_copy(update={"mask_id": present.mask_id})]
        said_before = {(other.reader.lower(), other.decision) for other in logged}
        if not (entry.objects or entry.stated_time) and (entry.reader.lower(), entry.decision) in said_before:
            return []  # it may be an old row in a list that was saved again
        about = [present.mask_id, *others] if entry.objects else [present.mask_id]
        return [entry.model_copy(update={"mask_id": mask_id, "is_unclear": True}) for mask_id in about]

    def of_this_run(self, path: Path, entries: list[Entry]) -> list[Entry]:
        """Return the entries of another log, or refuse them if none is about a mask of this run."""
        entries = [entry.model_copy(update={"mask_id": self._renewed(entry.mask_id)}) for entry in entries]
        if not any(models_mask_id(entry.mask_id) in self._case_of for entry in entries):
            raise UncertaintyError(f"{path} holds no decision about a mask of this run.")
        return entries


def _may_object_anew(entry: Entry, imported: Sequence[Entry], since: float) -> bool:
    """Tell whether a row that was imported before may have been typed again, about a mask that dates from ``since``."""
    is_saved_again = all(other.list_saved not in (None, entry.list_saved) for other in imported)
    return entry.objects and is_saved_again and (not entry.stated_time or entry.latest >= since)


def _describe_unsettled(log: Decisions, records: dict[str, CaseRecord], entries: Sequence[Entry]) -> list[str]:
    """Name the cases in which a row without a reader or a time may have been meant to replace another, and did not."""
    unsettled = [
        entry
        for entry in entries
        if entry.decision
        and entry.case in records
        and (entry.list_sha256 or entry.within_seconds or not entry.reader)
        and any(
            other.subject == entry.subject and other.decision not in (entry.decision, "undecided")
            for other in log.review(records[entry.case], entry.mask_id).entries
        )
    ]
    sentences = []
    if cases := sorted({entry.case for entry in entries if entry.is_unclear}):
        sentences.append(
            f"The rows for {first_few(cases)} do not say which of the case's masks they are about, so they can hold "
            "a mask back but not free one. Decide in the page, or give each row the `mask_id` from scores.csv."
        )
    if cases := sorted({entry.case for entry in unsettled if not entry.reader}):
        sentences.append(
            f"A row without a reader replaces no decision, so another still stands for {first_few(cases)}. "
            f"To replace decisions that name nobody, pass --reader {UNNAMED}."
        )
    if cases := sorted({entry.case for entry in unsettled if entry.reader}):
        sentences.append(
            f"The same reader has another decision that may be the later one, so it still stands for "
            f"{first_few(cases)}. To replace it, decide in the page, or give the row a later `time`."
        )
    return sentences
