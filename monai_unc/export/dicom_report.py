"""The volumes, FIU-OD, the flag and its reasons as a structured report, after template TID 1500."""

from typing import Any

import highdicom as hd
from pydicom.sr.coding import Code

from monai_unc.export.dicom_images import NO_UNITS, TISSUE, own_code, tracking_uid
from monai_unc.export.dicom_source import MAKER, Source, short_text, uid_of
from monai_unc.runs.records import ClassRecord

_ANSWERS = {
    True: Code("373066001", "SCT", "Yes"),
    False: Code("373067005", "SCT", "No"),
    None: Code("373068000", "SCT", "Undetermined"),
}
_VOLUME, _MILLILITRES = Code("118565006", "SCT", "Volume"), Code("mL", "UCUM", "mL")
_FIU_OD, _REVIEW = own_code("fiu_od", "FIU-OD"), own_code("review", "Needs review")


def _measurements(values: dict[Code, float | None]) -> list[Any]:
    return [
        hd.sr.Measurement(name, float(f"{value:.6g}"), _MILLILITRES if name == _VOLUME else NO_UNITS)
        for name, value in values.items()
        if value is not None
    ]


def _class_group(source: Source, segmentation: Any, number: int, name: str, found: ClassRecord) -> Any:
    values = {_VOLUME: found.volume_ml, _FIU_OD: found.score("fiu_od")}
    if expected := found.expected:
        values[own_code("expected_dice", "Expected Dice")] = expected.dice
        values[own_code("dice_low", "Low end of the 90% interval of Dice")] = expected.dice_interval[0]
        values[own_code("dice_high", "High end of the 90% interval of Dice")] = expected.dice_interval[1]
    series = hd.sr.SourceSeriesForSegmentation(source.images[0].SeriesInstanceUID)
    return hd.sr.VolumetricROIMeasurementsAndQualitativeEvaluations(
        hd.sr.TrackingIdentifier(tracking_uid(segmentation.SOPInstanceUID, number), short_text(name)),
        referenced_segment=hd.sr.ReferencedSegment(
            segmentation.SOPClassUID, segmentation.SOPInstanceUID, number, source_series=series
        ),
        finding_type=TISSUE,
        algorithm_id=hd.sr.AlgorithmIdentification(source.algorithm, source.version),
        measurements=_measurements(values),
        qualitative_evaluations=[hd.sr.QualitativeEvaluation(_REVIEW, _ANSWERS[found.review])],
    )


def _case_group(source: Source, uid: str, reasons: list[str]) -> Any:
    record = source.record
    answers = {_REVIEW: record.review, own_code("unfamiliar", "Unfamiliar image"): record.unfamiliar}
    group = hd.sr.MeasurementsAndQualitativeEvaluations(
        hd.sr.TrackingIdentifier(uid_of("whole mask", uid), "Whole mask"),
        measurements=_measurements({_FIU_OD: record.scores.get("fiu_od")}),
        qualitative_evaluations=[hd.sr.QualitativeEvaluation(name, _ANSWERS[each]) for name, each in answers.items()],
    )
    for reason in reasons:
        group[0].ContentSequence.append(hd.sr.TextContentItem(own_code("reason", "Reason"), reason, "CONTAINS"))
    return group


def structured_report(source: Source, uid: str, segmentation: Any, reasons: list[str]) -> Any:
    """Its observer is a device, and it is neither final nor verified."""
    device = hd.sr.DeviceObserverIdentifyingAttributes(
        uid_of(MAKER, source.algorithm), MAKER, model_name=source.algorithm
    )
    observer = hd.sr.ObserverContext(hd.sr.CodedConcept("121007", "DCM", "Device"), device)
    classes = enumerate(source.record.classes.items(), 1)
    content = hd.sr.MeasurementReport(
        hd.sr.ObservationContext(observer_device_context=observer),
        procedure_reported=Code("363679005", "SCT", "Imaging procedure"),
        imaging_measurements=[
            _case_group(source, uid, reasons),
            *(_class_group(source, segmentation, number, *each) for number, each in classes),
        ],
    )
    verdict = {True: "REVIEW", False: "not flagged", None: "not calibrated"}[source.record.review]
    identity = source.identity(uid, 4, f"Quality of the algorithm's mask: {verdict}")
    return hd.sr.ComprehensiveSR([*source.images, segmentation], content, is_complete=True, **identity)
