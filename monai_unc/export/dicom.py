"""``OUT/<case>/dicom``: which objects a case has, and making those that are missing or outdated."""

import re
from pathlib import Path
from typing import Any

from monai_unc.errors import UncertaintyError, first_line
from monai_unc.export.dicom_source import SourceSeries, fit_character_set, uid_of
from monai_unc.export.segments import MaskStatus, filled_classes, read_result, segments_of, unreadable_result
from monai_unc.files import hash_files, require, whole_file, writing
from monai_unc.records.results import CaseRecord
from monai_unc.runs.folder import RunFolder
from monai_unc.runs.layout import CALIBRATED_MAP, DICOM_FOLDER
from monai_unc.runs.ledger import Ledger, Owner
from monai_unc.scans.dicom.header import quietly, read_dataset

#: Part of every UID. Raise it when the same results come to be encoded differently, and stored runs are renewed.
_ENCODING = 2


def export_dicom(folder: RunFolder, record: CaseRecord, status: MaskStatus) -> None:
    """Make those of a case's objects that are missing, or that show something else than its results now do."""
    if not record.series_files:
        raise UncertaintyError("the scan did not come as DICOM, so there is no study to refer to.")
    require("highdicom", "dicom", "it")
    with quietly():
        _CaseObjects(folder, record, status).update()


def withdraw_dicom(folder: RunFolder, record: CaseRecord) -> None:
    """Remove all of a case's objects. One that someone has changed is set aside."""
    ledger = _ledger(folder, record)
    if ledger.entries.files:
        ledger.remove(*(ledger.folder / name for name in ledger.entries.files))
        ledger.close_if_empty()


def _ledger(folder: RunFolder, record: CaseRecord) -> Ledger:
    return folder.ledger(f"{record.case}/{DICOM_FOLDER}")


class _CaseObjects:
    """A case's DICOM objects, each known by the stem of its file's name."""

    def __init__(self, folder: RunFolder, record: CaseRecord, status: MaskStatus) -> None:
        self._folder, self._record, self._status = folder, record, status
        self._ledger = _ledger(folder, record)
        self._reasons = [reason for reason in record.reasons if reason not in record.export_notes.values()]
        self._warning = str(status) if status.is_warning else ""
        self._maps = ["uncertainty", CALIBRATED_MAP] if record.policy_sha256 else ["uncertainty"]
        self._volumes = {name: folder.volume_file(record.case, name) for name in ("seg", *self._maps)}
        self._hashes = {name: hash_files([path]) for name, path in self._volumes.items()}
        self._uids = self._derive_uids()

    def update(self) -> None:
        """Encode and write the objects that are missing or outdated."""
        if CALIBRATED_MAP not in self._maps:
            self._ledger.remove(self._path(CALIBRATED_MAP))
        outdated = [name for name in self._uids if not self._is_current(name)]
        if not outdated:
            return
        try:
            for name, path in self._volumes.items():
                if self._hashes[name] is None:
                    raise unreadable_result(path)
            source = SourceSeries.of(self._record)
        except UncertaintyError as error:
            raise UncertaintyError(f"{error}{self._set_aside_verdicts(outdated)}") from None
        self._ledger.remove(*map(self._path, outdated))
        for name in outdated:
            try:
                dataset = self._encode(source, name)
                fit_character_set(dataset, source.stack.datasets[0])
                with self._ledger.writing(self._path(name)) as staged, whole_file(staged) as stream:
                    dataset.save_as(stream, enforce_file_format=True)
            except (UncertaintyError, OSError, MemoryError):
                raise
            except Exception as error:  # highdicom and pydicom raise many kinds
                cause = _without_values(first_line(error), source)
                raise UncertaintyError(f"{name}.dcm cannot be encoded: {cause}.") from None

    def _path(self, name: str) -> Path:
        return self._ledger.folder / f"{name}.dcm"

    def _derive_uids(self) -> dict[str, str]:
        """Derive each object's SOP instance UID from a hash of what it shows.

        The volumes count by their files, as a GPU gives other maps than a CPU.
        """
        record = self._record.model_dump(mode="json")
        provenance = record["provenance"]
        labels = list(self._record.class_labels.items())
        model = provenance["model"], provenance["versions"].get("monai-unc")
        mask = _ENCODING, self._record.mask_origin, model, labels, self._hashes["seg"]
        uids = {"seg": uid_of("seg", mask, self._warning)}
        uids |= {name: uid_of(name, mask, provenance["recipe"], self._hashes[name]) for name in self._maps}
        results = [record[field] for field in ("review", "unfamiliar", "scores", "classes", "regions")]
        verdict = uids["seg"], uids[self._maps[-1]], self._status, self._reasons, results
        return uids | {name: uid_of(name, verdict) for name in ("report", "summary")}

    def _is_current(self, name: str) -> bool:
        """Tell whether an object's file is as we wrote it, and has the UID of the present results."""
        from pydicom.filereader import read_file_meta_info

        path = self._path(name)
        is_ours = self._ledger.owner(path) is Owner.US
        return is_ours and read_file_meta_info(path).MediaStorageSOPInstanceUID == self._uids[name]

    def _set_aside_verdicts(self, outdated: list[str]) -> str:
        """Move away the objects that cannot be renewed and may state an old verdict, and say so.

        The mask and the uncertainty map are still the model's, so they stay unless a reviewer doubts the mask.
        """
        lasting = ["uncertainty"] if self._status.is_doubted else ["uncertainty", "seg"]
        paths = [self._path(name) for name in outdated if name not in lasting]
        for path in paths:
            if self._ledger.owner(path) is Owner.US:
                with writing(path):
                    self._ledger.set_aside(path)
        self._ledger.remove(*paths)
        return " The earlier objects cannot be brought up to date." if self._ledger.entries.files else ""

    def _encode(self, source: SourceSeries, name: str) -> Any:
        """Build the dataset of one object. The report refers to the Segmentation, which must be on disk by then."""
        from monai_unc.export import dicom_objects, dicom_summary

        uid = self._uids[name]
        if name in self._maps:
            return dicom_objects.parametric_map(source, uid, name, read_result(self._volumes[name])[0])
        if name == "report":
            segmentation = read_dataset(self._path("seg"), stop_before_pixels=True)
            return dicom_objects.structured_report(source, uid, segmentation, self._status, self._reasons)
        segments = segments_of(self._folder, self._record, filled_classes(self._record))
        if name == "seg":
            return dicom_objects.segmentation(source, uid, segments, self._warning)
        shown = self._maps[-1]
        values = read_result(self._volumes[shown])[0]
        picture = dicom_summary.draw_summary(source, self._status, self._reasons, segments, shown, values)
        return dicom_summary.secondary_capture(source, uid, self._status, picture)


def _without_values(message: str, source: SourceSeries) -> str:
    """Blank out whatever a library's message quotes of the patient, the study or an image's UID."""
    words = {word for value in source.fields.values() for word in re.findall(r"\w{2,}", str(value))}
    patterns = [r"\d+(?:\.\d+){3,}", *(rf"\b{word}\b" for word in words)]
    return re.sub("|".join(patterns), "*", message, flags=re.IGNORECASE)
