"""Bringing the review of a run up to date that a release up to 0.4.0 has stored.

Those releases knew a mask by the bytes of its scan, and a correction by the bytes of its file. Wherever the voxels
behind such an id are still in the folder, the log gets their id in its place. An objection whose voxels are gone keeps
its id, and holds its case back until someone decides again; see `Review.doubts`.
"""

import csv
import io
import secrets
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

from monai_unc.errors import UncertaintyError
from monai_unc.files import hash_files
from monai_unc.io.identity import hash_mask
from monai_unc.io.read import read_geometry, read_mask
from monai_unc.records.decisions import Correction, Decisions, Entry
from monai_unc.records.mask_ids import corrected_mask_id, models_mask_id, names_its_voxels
from monai_unc.records.migration import former_mask_id
from monai_unc.records.names import RUN_FILE
from monai_unc.records.results import CaseRecord, RunRecord
from monai_unc.records.saved import read_maps
from monai_unc.review.corrections import correction_of, keep_correction
from monai_unc.runs.folder import RunFolder, is_whole_volume
from monai_unc.runs.ledger import is_the_models_mask
from monai_unc.runs.masks import models_mask

if TYPE_CHECKING:  # the page opens its files through this module
    from monai_unc.review.page.images import SliceImages


def migrate_review(folder: RunFolder, cases: Iterable[str] | None = None) -> None:
    """Migrate all cases of a locked folder, or only these. A folder that is up to date is not changed."""
    if not folder.holds_a_run():
        return
    logged = folder.stored_entries()
    run = RunRecord.load_if_whole(folder.path / RUN_FILE)
    if run and not (run.time or run.id):  # nothing would tell it from another run of the same model
        folder.save_run(run, id=secrets.token_hex(32))
    names = folder.case_names() if cases is None else cases
    records = {record.case: _with_its_hash(folder, record) for record in map(folder.stored_record, names) if record}
    corrections = {case: found for case, record in records.items() if (found := _old_correction(folder, record))}
    renewed = id_renewer(folder, records.values())
    entries = [entry.model_copy(update={"mask_id": renewed(entry.mask_id)}) for entry in logged]
    doubts = [doubt for case, found in corrections.items() for doubt in _unclear_entries(entries, records[case], found)]
    if entries != logged or doubts:
        folder.save_decisions(Decisions.of([*entries, *doubts]))
    for case, correction in corrections.items():  # last, because the earlier file holds the earlier id
        if correction.differs:
            keep_correction(folder, case, correction.mask_id)
        folder.save(folder.correction_file(case), correction)


def _with_its_hash(folder: RunFolder, record: CaseRecord) -> CaseRecord:
    """Store the hash of a case's mask in its record, unless the model's own voxels are gone."""
    path = folder.mask_file(record.case)
    if record.status == "ok" and not record.mask_sha256:
        with suppress(UncertaintyError):
            is_changed = folder.is_corrected(path) or not is_whole_volume(path)
            if not is_changed or read_maps(folder.saved_file(record.case)).mask is not None:
                mask, geometry = models_mask(folder, record, from_saved=is_changed)
                record = record.model_copy(update={"mask_sha256": hash_mask(mask, geometry)})
                folder.ledger(record.case).update(mask_id=record.mask_id)
                folder.save(folder.record_file(record.case), record)
    return record


def _old_correction(folder: RunFolder, record: CaseRecord) -> Correction | None:
    """Give a usable correction that 0.4.0 has measured the id of its voxels. Return None if the case has none."""
    stored = folder.stored_correction(record.case)
    if stored is None or stored.files_id or stored.problem or names_its_voxels(stored.mask_id):
        return None
    try:
        voxels, grid = read_mask(folder.corrected_copy(record.case))
    except UncertaintyError:
        return None
    if is_the_models_mask(folder, record, voxels, grid):
        return stored.model_copy(update={"mask_id": record.mask_id, "files_id": stored.mask_id})
    mask_id = corrected_mask_id(record.mask_id, hash_mask(voxels, grid))
    return stored.model_copy(update={"mask_id": mask_id, "files_id": stored.mask_id, "last_good": mask_id})


def former_ids(folder: RunFolder, record: CaseRecord) -> dict[str, str]:
    """Map the ids that 0.4.0 would give a case's masks, or did give them, to today's."""
    ids = {former_mask_id(record): record.mask_id}
    if changed := folder.corrected_masks(record.case):
        present = correction_of(folder, record)
        if not (present and present.problem):
            ids[f"{former_mask_id(record)}-{hash_files(changed)!s:.8}"] = (present or record).mask_id
    if measured := _old_correction(folder, record):
        ids[measured.files_id] = measured.mask_id
    return ids


def id_renewer(folder: RunFolder, records: Iterable[CaseRecord]) -> Callable[[str], str]:
    """Make a function from any id of a mask to today's. Of a correction that is gone, it renews the model's part."""
    by_former_id = {former_mask_id(record): record for record in records}

    @cache
    def renewed(mask_id: str) -> str:
        models_id, hyphen, rest = mask_id.partition("-")
        if (record := by_former_id.get(models_id)) is None:
            return mask_id
        return (hyphen and former_ids(folder, record).get(mask_id)) or record.mask_id + hyphen + rest

    return renewed


def is_former_release(table: Path, identity: str | None, run: RunRecord, records: Iterable[CaseRecord]) -> bool:
    """Tell whether 0.4.0 made a release of this run. It knew a run without a time only by its weights."""
    if identity != run.model_copy(update={"id": None, "time": None}).identity or not table.is_file():
        return False
    rows = csv.DictReader(io.StringIO(table.read_text("utf-8-sig", "replace")))
    released = {models_mask_id(row["mask_id"]) for row in rows if row.get("mask_id")}
    return bool(released) and released <= set(map(former_mask_id, records))


def _unclear_entries(entries: Iterable[Entry], record: CaseRecord, correction: Correction) -> Iterator[Entry]:
    """Yield against a correction each typed objection of the day or the minute in which it was saved.

    0.4.0 took such a row to be about the model's mask, though it may have been about either.
    """
    for entry in entries:
        is_meanwhile = entry.earliest <= correction.time.timestamp() <= entry.latest
        if entry.objects and entry.mask_id == record.mask_id != correction.mask_id and is_meanwhile:
            yield entry.model_copy(update={"mask_id": correction.mask_id, "is_unclear": True})


def with_directions(folder: RunFolder, case: str, views: "SliceImages") -> "SliceImages":
    """Give planes that lack it the way in which their numbers run, by which the page links them. A map's grid tells."""
    if len(views.planes) > 1 and views.planes[0].backwards is None:
        with suppress(UncertaintyError):
            towards = read_geometry(folder.volume_file(case, "uncertainty")).orientation or ""
            for plane in views.planes:
                plane.backwards = {"Axial": "S", "Coronal": "A", "Sagittal": "R"}[plane.name] in towards
    return views
