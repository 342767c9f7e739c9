"""``OUT/<case>/dicom``: which objects a case has, and making those that are missing or outdated."""

from pathlib import Path
from typing import Any

from monai_unc.errors import UncertaintyError
from monai_unc.export.dicom_source import Source, uid_of
from monai_unc.export.segments import segments_of
from monai_unc.files.write import whole_file
from monai_unc.runs.folder import RunFolder
from monai_unc.runs.layout import CALIBRATED_MAP, DICOM_FOLDER
from monai_unc.runs.ledger import Owner
from monai_unc.runs.records import CaseRecord
from monai_unc.scans.dicom.header import quietly, read_dataset
from monai_unc.scans.read import read_image


def export_dicom(folder: RunFolder, record: CaseRecord) -> None:
    """An object's UID follows from what it shows. So another policy renews the report, and leaves the mask."""
    if not record.series_files:
        raise UncertaintyError("the scan did not come as DICOM, so there is no study to refer to.")
    reasons = [each for each in record.reasons if each not in record.export_notes.values()]
    sizes = [(name, each.voxels) for name, each in record.classes.items()]
    mask = record.mask_origin, sorted(record.provenance.model.settings.items()), sizes
    sampled = mask, sorted(record.provenance.recipe.items())
    uids = {"seg": uid_of("seg", mask), "uncertainty": uid_of("uncertainty", sampled)}
    if record.policy_sha256:
        uids[CALIBRATED_MAP] = uid_of(CALIBRATED_MAP, sampled, record.policy_sha256)
    uids["report"] = uid_of("report", sampled, record.policy_sha256, reasons)
    paths = {name: folder.path / record.case / DICOM_FOLDER / f"{name}.dcm" for name in uids}
    with quietly():
        outdated = [name for name, path in paths.items() if not _holds(folder, path, uids[name])]
        if not outdated:
            return
        from monai_unc.export import dicom_images, dicom_report

        folder.ledger(f"{record.case}/{DICOM_FOLDER}").remove(*(paths[name] for name in outdated))
        source = Source.of(record)

        def made(name: str) -> Any:
            if name == "seg":
                return dicom_images.segmentation(source, uids[name], segments_of(folder, record))
            if name == "report":
                segmentation = read_dataset(paths["seg"], stop_before_pixels=True)
                return dicom_report.structured_report(source, uids[name], segmentation, reasons)
            values = read_image(folder.volume_file(record.case, name)).data[0]
            return dicom_images.parametric_map(source, uids[name], name, values)

        for name in outdated:
            dataset = made(name)
            with folder.writing(paths[name]) as staged, whole_file(staged) as stream:
                dataset.save_as(stream, enforce_file_format=True)


def _holds(folder: RunFolder, path: Path, uid: str) -> bool:
    return folder.owner(path) is Owner.US and read_dataset(path, specific_tags=["SOPInstanceUID"]).SOPInstanceUID == uid
