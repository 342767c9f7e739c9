"""The verdict, its reasons, and each segment's volume and scores as a structured report, after template TID 1500.

Slicer's QuantitativeReporting pairs the measurement groups with the segments by position, and heads its table with the
first group's items. So there is one group for each segment, all groups have the same items, and whatever concerns the
whole case stands outside them.
"""

from typing import Any

import highdicom as hd
from pydicom.sr.coding import Code
from pydicom.uid import UID

from monai_unc.export.dicom_images import NO_UNITS, TISSUE, own_code
from monai_unc.export.dicom_source import MAKER, Source, uid_of
from monai_unc.export.segments import filled_classes
from monai_unc.export.standing import Standing
from monai_unc.runs.records import CaseRecord, ClassRecord

_ANSWERS = {
    True: Code("373066001", "SCT", "Yes"),
    False: Code("373067005", "SCT", "No"),
    None: Code("373068000", "SCT", "Undetermined"),
}
_VOLUME, _MILLILITRES = Code("118565006", "SCT", "Volume"), Code("mL", "UCUM", "mL")
_FIU_OD, _REVIEW = own_code("fiu_od", "FIU-OD"), own_code("review", "Needs review")
#: OHIF shows a report's text under any title but the usual one, under which it looks only for drawn measurements.
_TITLE = own_code("quality_report", "Segmentation Quality Report")


def structured_report(source: Source, uid: str, segmentation: Any, standing: Standing, reasons: list[str]) -> Any:
    """Encode the report on a Segmentation. Its observer is a device, and it is neither final nor verified."""
    device = hd.sr.DeviceObserverIdentifyingAttributes(
        uid_of(MAKER, source.algorithm), MAKER, model_name=source.algorithm
    )
    observer = hd.sr.ObserverContext(hd.sr.CodedConcept("121007", "DCM", "Device"), device)
    content = hd.sr.MeasurementReport(
        hd.sr.ObservationContext(observer_device_context=observer),
        procedure_reported=Code("363679005", "SCT", "Imaging procedure"),
        imaging_measurements=_segment_groups(source, segmentation),
        title=_TITLE,
    )
    items = content[0].ContentSequence
    items.insert(len(items) - 1, _case_evaluations(source.record, standing, reasons))
    if source.record.status == "empty":  # Slicer loads no empty segment, and fails on a TID 1500 report without one
        del content[0].ContentTemplateSequence
    identity = source.identity(uid, 4, f"{standing}: report on the algorithm's mask")
    return hd.sr.ComprehensiveSR([*source.images, segmentation], content, is_complete=True, **identity)


def _text(name: Code, text: str) -> Any:
    printable = "".join(character if character.isprintable() else " " for character in text)
    return hd.sr.TextContentItem(name, printable, "CONTAINS")


def _case_evaluations(record: CaseRecord, standing: Standing, reasons: list[str]) -> Any:
    items = [_text(own_code("verdict", "Verdict"), standing.headline)]
    items += [_text(own_code("reason", "Reason"), reason) for reason in reasons]
    answers = {
        _REVIEW: standing.is_doubted or record.review,
        own_code("unfamiliar", "Unfamiliar image"): record.unfamiliar,
    }
    items += [hd.sr.CodeContentItem(name, _ANSWERS[answer], "CONTAINS") for name, answer in answers.items()]
    if empty := [name for name, found in record.classes.items() if not found.voxels]:
        items.append(_text(own_code("not_found", "Not in the mask"), ", ".join(empty)))
    if (score := record.scores.get("fiu_od")) is not None:
        items.append(_text(own_code("mask_fiu_od", "FIU-OD of the whole mask"), f"{score:.6g}"))
    container = hd.sr.ContainerContentItem(
        Code("C0034375", "UMLS", "Qualitative Evaluations"), is_content_continuous=False, relationship_type="CONTAINS"
    )
    container.ContentSequence = hd.sr.ContentSequence(items)
    return container


def _numbers(found: ClassRecord) -> dict[Code, float | None]:
    dice, low, high = (found.expected.dice, *found.expected.dice_interval) if found.expected else (None, None, None)
    return {
        _VOLUME: found.volume_ml,
        _FIU_OD: found.score("fiu_od"),
        own_code("risk", "Chance that the mask is bad"): found.risk,
        own_code("expected_dice", "Expected Dice"): dice,
        own_code("dice_low", "Low end of the 90% interval of Dice"): low,
        own_code("dice_high", "High end of the 90% interval of Dice"): high,
    }


def _segment_groups(source: Source, segmentation: Any) -> list[Any]:
    """Make a group for each segment. A number that only some segments have is given as text in all groups."""
    classes = [source.record.classes[name] for name in filled_classes(source.record)]
    rows = [_numbers(found) for found in classes]
    measured = [name for name in rows[0] if all(row[name] is not None for row in rows)]
    worded = [name for name in rows[0] if name not in measured and any(row[name] is not None for row in rows)]
    series = hd.sr.SourceSeriesForSegmentation(source.fields["SeriesInstanceUID"])
    groups = []
    for segment, found, row in zip(segmentation.SegmentSequence, classes, rows, strict=True):
        texts = {name: "not known" if value is None else f"{value:.6g}" for name, value in row.items()}
        group = hd.sr.VolumetricROIMeasurementsAndQualitativeEvaluations(
            hd.sr.TrackingIdentifier(segment.TrackingUID, segment.TrackingID),
            referenced_segment=hd.sr.ReferencedSegment(
                segmentation.SOPClassUID, segmentation.SOPInstanceUID, segment.SegmentNumber, source_series=series
            ),
            finding_type=TISSUE,
            algorithm_id=hd.sr.AlgorithmIdentification(source.algorithm, source.version),
            measurements=[
                hd.sr.Measurement(name, float(texts[name]), _MILLILITRES if name == _VOLUME else NO_UNITS)
                for name in measured
            ],
            qualitative_evaluations=[hd.sr.QualitativeEvaluation(_REVIEW, _ANSWERS[found.review])],
        )
        if not UID(series.value).is_valid:  # as from old systems; dcmqi would read nothing of the report
            del group[0].ContentSequence[list(group[0].ContentSequence).index(series)]
        group[0].ContentSequence.extend(_text(name, texts[name]) for name in worded)
        group[0].ContinuityOfContent = "SEPARATE"
        groups.append(group)
    return groups
