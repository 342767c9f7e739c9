"""The mask as a DICOM Segmentation, a map as a Parametric Map, and the verdict and volumes as a structured report.

Slicer's QuantitativeReporting pairs the measurement groups with the segments by position, and heads its table with the
first group's items. So there is one group for each segment, all groups have the same items, and whatever concerns the
whole case stands outside them.
"""

import itertools
from typing import Any

import highdicom as hd
import numpy as np
from pydicom import Dataset
from pydicom.sr.coding import Code
from pydicom.uid import UID

from monai_unc.records.results import CaseRecord, ClassRecord
from monai_unc.review.export.dicom_source import MAKER, SourceSeries, short_text, uid_of
from monai_unc.review.export.segments import ExportedMask, MaskStatus, class_colour, filled_classes

_NO_UNITS = Code("1", "UCUM", "no units")
#: A class's name says nothing that a code could be sure of.
_TISSUE = Code("85756007", "SCT", "Tissue")
#: For each map its series number, its title and its highest value.
MAPS = {"uncertainty": (2, "Uncertainty", 0.5), "calibrated_error": (3, "Calibrated error", 1.0)}


def _private_code(name: str, meaning: str) -> Code:
    """Make a private code for a concept that no standard has."""
    return Code(name[:16], "99MONAIUNC", meaning)


_ANSWERS = {
    True: Code("373066001", "SCT", "Yes"),
    False: Code("373067005", "SCT", "No"),
    None: Code("373068000", "SCT", "Undetermined"),
}
_VOLUME, _MILLILITRES = Code("118565006", "SCT", "Volume"), Code("mL", "UCUM", "mL")
_EXPECTED_VOLUMES = (
    _private_code("expected_volume", "Volume in mL, corrected for the model's bias"),
    _private_code("volume_low", "Low end of the 90% interval of the volume in mL"),
    _private_code("volume_high", "High end of the 90% interval of the volume in mL"),
)
_FIU_OD, _REVIEW = _private_code("fiu_od", "FIU-OD"), _private_code("review", "Needs review")
#: OHIF shows a report's text under any title but the usual one, under which it looks only for drawn measurements.
_TITLE = _private_code("quality_report", "Segmentation Quality Report")


def segmentation(source: SourceSeries, uid: str, mask: ExportedMask) -> Any:
    """Encode the `filled_classes` of a mask. A status that is a warning leads the series description."""
    segments, is_given = mask.segments(filled_classes(mask.record)), bool(mask.record.given_mask)
    maker = "from elsewhere" if is_given else "by an algorithm"
    algorithm = hd.AlgorithmIdentificationSequence(
        "unknown" if is_given else source.algorithm,
        Code("123110", "DCM", "Artificial Intelligence"),
        "unknown" if is_given else source.version,
        None if is_given else MAKER,
    )
    descriptions = [
        hd.seg.SegmentDescription(
            segment_number=number,
            segment_label=short_text(name) or "unnamed",
            segmented_property_category=_TISSUE,
            segmented_property_type=_TISSUE,
            algorithm_type="SEMIAUTOMATIC" if mask.is_corrected else "AUTOMATIC",
            algorithm_identification=algorithm,
            tracking_uid=uid_of("segment", uid, number),
            tracking_id=short_text(name) or "unnamed",
            display_color=hd.color.CIELabColor.from_rgb(*class_colour(source.record, name)),
        )
        for number, name in enumerate(filled_classes(source.record), 1)
    ]
    title = f"{mask.status}: mask" if mask.status.is_warning else "Mask"
    checked = "accepted by a reader" if mask.status is MaskStatus.ACCEPTED else "not verified"
    checked = "edited by a person" if mask.is_corrected else checked
    dataset = hd.seg.Segmentation(
        source.slices,
        source.stack.as_frames(segments),
        "BINARY",
        descriptions,
        content_label="SEGMENTATION",
        content_description=f"{'Given' if is_given else 'Made'} {maker}, and {checked}",
        omit_empty_frames=bool(segments.any()),
        **source.identity(uid, 1, f"{title} {maker}, {checked}"),
    )
    source.refer_to_images(dataset)
    return dataset


def parametric_map(source: SourceSeries, uid: str, name: str, values: np.ndarray) -> Any:
    """Encode a map as float32, because neither dcmqi nor OHIF applies a slope to integers."""
    number, title, top = MAPS[name]
    mapping = hd.pm.RealWorldValueMapping(
        name.upper()[:16], title, _NO_UNITS, (0.0, 1.0), 1.0, 0.0, quantity_definition=_private_code(name, title)
    )
    pixels = source.stack.as_frames(values).astype("<f4", copy=False)
    dataset = hd.pm.ParametricMap(
        source.slices,
        pixels,
        contains_recognizable_visual_features=False,
        real_world_value_mappings=[mapping],
        voi_lut_transformations=[hd.VOILUTTransformation(top / 2, top, voi_lut_function="LINEAR_EXACT")],
        content_label=name.upper()[:16],
        content_description=f"{title}, made by an algorithm",
        **source.identity(uid, number, f"{title} of {source.mask_title}"),
    )
    _sort_frames(dataset, source, pixels)
    source.refer_to_images(dataset)
    anatomy = Dataset()  # dcmqi crashes without it
    anatomy.AnatomicRegionSequence = [hd.sr.CodedConcept.from_code(_TISSUE)]
    anatomy.FrameLaterality = source.fields["Laterality"] or "U"
    dataset.SharedFunctionalGroupsSequence[0].FrameAnatomySequence = [anatomy]
    return dataset


def _sort_frames(dataset: Any, source: SourceSeries, pixels: np.ndarray) -> None:
    """Order a map's frames along the slices' normal. dcmqi assumes that order, and highdicom writes the reverse."""
    groups_of = {source.place_of(groups): groups for groups in dataset.PerFrameFunctionalGroupsSequence}
    place_of = {frame: place for place, frame in enumerate(source.frames)}
    order = [place_of[frame] for frame in source.stack.frames]
    for index, place in enumerate(order, 1):
        groups_of[place].FrameContentSequence[0].DimensionIndexValues = index
    dataset.PerFrameFunctionalGroupsSequence = [groups_of[place] for place in order]
    del dataset.FloatPixelData  # so that memory never holds both orders
    dataset.FloatPixelData = b"".join(np.ascontiguousarray(pixels[place]).data for place in order)


def structured_report(source: SourceSeries, uid: str, segmentation: Any, mask: ExportedMask, reasons: list[str]) -> Any:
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
    items.insert(len(items) - 1, _case_evaluations(source.record, mask.status, reasons))
    if source.record.status == "empty":  # Slicer loads no empty segment, and fails on a TID 1500 report without one
        del content[0].ContentTemplateSequence
    subject = "the edited mask" if mask.is_corrected else source.mask_title
    identity = source.identity(uid, 4, f"{mask.status}: report on {subject}")
    return hd.sr.ComprehensiveSR([*source.images, segmentation], content, is_complete=True, **identity)


def _text(name: Code, text: str) -> Any:
    """Make a text item of the report, with unprintable characters blanked out."""
    printable = "".join(character if character.isprintable() else " " for character in text)
    return hd.sr.TextContentItem(name, printable, "CONTAINS")


def _case_evaluations(record: CaseRecord, status: MaskStatus, reasons: list[str]) -> Any:
    """Make the report's container for what concerns the whole case, such as the verdict and its reasons."""
    items = [_text(_private_code("verdict", "Verdict"), status.headline)]
    items += [_text(_private_code("reason", "Reason"), reason) for reason in reasons]
    answers = {
        _REVIEW: status.is_doubted or record.review,
        _private_code("unfamiliar", "Unfamiliar image"): record.unfamiliar,
    }
    items += [hd.sr.CodeContentItem(name, _ANSWERS[answer], "CONTAINS") for name, answer in answers.items()]
    if empty := [name for name, class_record in record.classes.items() if not class_record.voxels]:
        items.append(_text(_private_code("not_found", "Not in the mask"), ", ".join(empty)))
    if (score := record.scores.get("fiu_od")) is not None:
        items.append(_text(_private_code("mask_fiu_od", "FIU-OD of the whole mask"), f"{score:.6g}"))
    container = hd.sr.ContainerContentItem(
        Code("C0034375", "UMLS", "Qualitative Evaluations"), is_content_continuous=False, relationship_type="CONTAINS"
    )
    container.ContentSequence = hd.sr.ContentSequence(items)
    return container


def _numbers(class_record: ClassRecord) -> dict[Code, float | None]:
    """Return a class's measurements by their codes, with None for those that it lacks."""
    expected = class_record.expected
    dice, low, high = (expected.dice, *expected.dice_interval) if expected else (None, None, None)
    volumes = (expected.volume_ml, *expected.volume_ml_interval) if expected and expected.volume_ml_interval else ()
    return {
        _VOLUME: class_record.volume_ml,
        **dict(itertools.zip_longest(_EXPECTED_VOLUMES, volumes)),
        _FIU_OD: class_record.score("fiu_od"),
        _private_code("risk", "Chance that the mask is bad"): class_record.risk,
        _private_code("expected_dice", "Expected Dice"): dice,
        _private_code("dice_low", "Low end of the 90% interval of Dice"): low,
        _private_code("dice_high", "High end of the 90% interval of Dice"): high,
    }


def _segment_groups(source: SourceSeries, segmentation: Any) -> list[Any]:
    """Make a group for each segment. A number that only some segments have is given as text in all groups."""
    classes = [source.record.classes[name] for name in filled_classes(source.record)]
    rows = [_numbers(class_record) for class_record in classes]
    as_numbers = [name for name in rows[0] if all(row[name] is not None for row in rows)]
    as_text = [name for name in rows[0] if name not in as_numbers and any(row[name] is not None for row in rows)]
    series = hd.sr.SourceSeriesForSegmentation(source.fields["SeriesInstanceUID"])
    groups = []
    for segment, class_record, row in zip(segmentation.SegmentSequence, classes, rows, strict=True):
        texts = {name: "not known" if value is None else f"{value:.6g}" for name, value in row.items()}
        group = hd.sr.VolumetricROIMeasurementsAndQualitativeEvaluations(
            hd.sr.TrackingIdentifier(segment.TrackingUID, segment.TrackingID),
            referenced_segment=hd.sr.ReferencedSegment(
                segmentation.SOPClassUID, segmentation.SOPInstanceUID, segment.SegmentNumber, source_series=series
            ),
            finding_type=_TISSUE,
            algorithm_id=hd.sr.AlgorithmIdentification(source.algorithm, source.version),
            measurements=[
                hd.sr.Measurement(
                    name, float(texts[name]), _MILLILITRES if name in (_VOLUME, *_EXPECTED_VOLUMES) else _NO_UNITS
                )
                for name in as_numbers
            ],
            qualitative_evaluations=[hd.sr.QualitativeEvaluation(_REVIEW, _ANSWERS[class_record.review])],
        )
        if not UID(series.value).is_valid:  # as from old systems; dcmqi would read nothing of the report
            del group[0].ContentSequence[list(group[0].ContentSequence).index(series)]
        group[0].ContentSequence.extend(_text(name, texts[name]) for name in as_text)
        group[0].ContinuityOfContent = "SEPARATE"
        groups.append(group)
    return groups
