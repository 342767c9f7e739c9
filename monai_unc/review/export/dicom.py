"""``OUT/<case>/dicom``: which objects a case has, and making those that are missing or outdated."""

import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from monai_unc.errors import UncertaintyError, first_line
from monai_unc.files import hash_files, require, whole_file, writing
from monai_unc.io.dicom.header import quietly, read_dataset
from monai_unc.records.names import CALIBRATED_MAP, DICOM_FOLDER
from monai_unc.records.results import CaseRecord
from monai_unc.review.export.dicom_source import SourceSeries, fit_character_set, uid_of
from monai_unc.review.export.segments import ExportedMask, MaskStatus, filled_classes, read_result, unreadable_result
from monai_unc.runs.folder import RunFolder
from monai_unc.runs.ledger import Owner

#: Part of every UID. Raise it when the same results come to be encoded differently, and stored runs are renewed.
_ENCODING = 2


def export_dicom(folder: RunFolder, mask: ExportedMask) -> None:
    """Make those of a case's objects that are missing, or that show something else than its results now do."""
    _check_exportable(mask.record)
    with quietly():
        _CaseObjects(folder, mask).update()


def write_segmentation(mask: ExportedMask, path: Path) -> None:
    """Write a mask's Segmentation by itself."""
    _check_exportable(mask.record)
    with quietly():
        source = SourceSeries.of(mask.record)
        _write(path, "seg", source, partial(_segmentation, source, mask))


def segmentation_uid(mask: ExportedMask) -> str:
    """Derive the SOP instance UID of a mask's Segmentation from a hash of what it shows."""
    is_said = mask.status.is_warning or mask.status is MaskStatus.ACCEPTED
    return uid_of("seg", _identity(mask), str(mask.status) if is_said else "")


def has_uid(path: Path, uid: str) -> bool:
    from pydicom.filereader import read_file_meta_info

    return read_file_meta_info(path).MediaStorageSOPInstanceUID == uid


def _identity(mask: ExportedMask) -> tuple[object, ...]:
    """List what tells one mask from another. It counts by its file, as a GPU gives another mask than a CPU."""
    record = mask.record
    model = record.provenance.model.model_dump(mode="json"), record.provenance.versions.get("monai-unc")
    return _ENCODING, record.mask_origin, model, list(record.class_labels.items()), hash_files([mask.path])


def _check_exportable(record: CaseRecord) -> None:
    if not record.series_files:
        raise UncertaintyError("the scan did not come as DICOM, so there is no study to refer to.")
    require("highdicom", "dicom", "it")


def _segmentation(source: SourceSeries, mask: ExportedMask) -> Any:
    from monai_unc.review.export import dicom_objects

    return dicom_objects.segmentation(source, segmentation_uid(mask), mask)


def _write(path: Path, name: str, source: SourceSeries, encode: Callable[[], Any]) -> None:
    """Build an object's dataset, and write it whole or not at all."""
    try:
        dataset = encode()
        fit_character_set(dataset, source.stack.datasets[0])
        with whole_file(path) as stream:
            dataset.save_as(stream, enforce_file_format=True)
    except (UncertaintyError, OSError, MemoryError):
        raise
    except Exception as error:  # highdicom and pydicom raise many kinds
        cause = _without_values(first_line(error), source)
        raise UncertaintyError(f"{name}.dcm cannot be encoded: {cause}.") from None


class _CaseObjects:
    """A case's DICOM objects, each known by the stem of its file's name.

    A corrected mask has only its Segmentation and its report, as the maps and the summary are about the model's mask.
    """

    def __init__(self, folder: RunFolder, mask: ExportedMask) -> None:
        record = mask.record
        self._mask, self._record, self._status = mask, record, mask.status
        self._ledger = folder.ledger(f"{record.case}/{DICOM_FOLDER}")
        self._reasons: list[str] = []
        self._maps: list[str] = []
        if not mask.is_corrected:
            self._reasons = [reason for reason in record.reasons if reason not in record.export_notes.values()]
            self._maps = ["uncertainty", CALIBRATED_MAP] if record.policy_sha256 else ["uncertainty"]
        self._volumes = {"seg": mask.path} | {name: folder.volume_file(record.case, name) for name in self._maps}
        self._uids = self._derive_uids()

    def update(self) -> None:
        """Encode and write the objects that are missing or outdated."""
        unwanted = [name for name in ("uncertainty", CALIBRATED_MAP, "summary") if name not in self._uids]
        self._ledger.remove(*map(self._path, unwanted))
        outdated = [name for name in self._uids if not self._is_current(name)]
        if not outdated:
            return
        try:
            for path in self._volumes.values():
                if not path.is_file():
                    raise unreadable_result(path)
            source = SourceSeries.of(self._record)
        except UncertaintyError as error:
            raise UncertaintyError(f"{error}{self._set_aside_verdicts(outdated)}") from None
        self._ledger.remove(*map(self._path, outdated))
        for name in outdated:
            with self._ledger.writing(self._path(name)) as staged:
                _write(staged, name, source, partial(self._encode, source, name))

    def _path(self, name: str) -> Path:
        return self._ledger.folder / f"{name}.dcm"

    def _derive_uids(self) -> dict[str, str]:
        """Derive each object's SOP instance UID from a hash of what it shows."""
        record, mask = self._record.model_dump(mode="json"), _identity(self._mask)
        uids = {"seg": segmentation_uid(self._mask)}
        for name in self._maps:
            uids[name] = uid_of(name, mask, record["provenance"]["recipe"], hash_files([self._volumes[name]]))
        results = [record[field] for field in ("review", "unfamiliar", "scores", "classes", "regions")]
        verdict = uids["seg"], list(uids.values())[-1], self._status, self._reasons, results
        return uids | {name: uid_of(name, verdict) for name in (("report", "summary") if self._maps else ("report",))}

    def _is_current(self, name: str) -> bool:
        """Tell whether an object's file is as we wrote it, and has the UID of the present results."""
        path = self._path(name)
        return self._ledger.owner(path) is Owner.US and has_uid(path, self._uids[name])

    def _set_aside_verdicts(self, outdated: list[str]) -> str:
        """Move away the objects that cannot be renewed and may state an old verdict, and say so.

        The mask and the uncertainty map are still the model's, so they stay unless the mask is doubted or corrected.
        """
        is_outdated = self._status.is_doubted or self._mask.is_corrected
        lasting = ["uncertainty"] if is_outdated else ["uncertainty", "seg"]
        paths = [self._path(name) for name in outdated if name not in lasting]
        for path in paths:
            if self._ledger.owner(path) is Owner.US:
                with writing(path):
                    self._ledger.set_aside(path)
        self._ledger.remove(*paths)
        return " The earlier objects cannot be brought up to date." if self._ledger.entries.files else ""

    def _encode(self, source: SourceSeries, name: str) -> Any:
        """Build the dataset of one object. The report refers to the Segmentation, which must be on disk by then."""
        from monai_unc.review.export import dicom_objects, dicom_summary

        uid = self._uids[name]
        if name in self._maps:
            return dicom_objects.parametric_map(source, uid, name, read_result(self._volumes[name])[0])
        if name == "report":
            segmentation = read_dataset(self._path("seg"), stop_before_pixels=True)
            return dicom_objects.structured_report(source, uid, segmentation, self._mask, self._reasons)
        if name == "seg":
            return _segmentation(source, self._mask)
        segments = self._mask.segments(filled_classes(self._record))
        shown = self._maps[-1]
        values = read_result(self._volumes[shown])[0]
        picture = dicom_summary.draw_summary(source, self._status, self._reasons, segments, shown, values)
        return dicom_summary.secondary_capture(source, uid, self._status, picture)


def _without_values(message: str, source: SourceSeries) -> str:
    """Blank out whatever a library's message quotes of the patient, the study or an image's UID."""
    words = {word for value in source.fields.values() for word in re.findall(r"\w{2,}", str(value))}
    patterns = [r"\d+(?:\.\d+){3,}", *(rf"\b{word}\b" for word in words)]
    return re.sub("|".join(patterns), "*", message, flags=re.IGNORECASE)
