"""The mask as a Segmentation, and a map as a Parametric Map."""

from typing import Any

import highdicom as hd
import numpy as np
from pydicom import Dataset
from pydicom.sr.coding import Code

from monai_unc.export.dicom_fields import short_text
from monai_unc.export.dicom_source import MAKER, Source, uid_of
from monai_unc.export.segments import class_colour, filled_classes

NO_UNITS = Code("1", "UCUM", "no units")
#: A class's name says nothing that a code could be sure of.
TISSUE = Code("85756007", "SCT", "Tissue")
#: For each map its series number, its title and its highest value.
MAPS = {"uncertainty": (2, "Uncertainty", 0.5), "calibrated_error": (3, "Calibrated error", 1.0)}


def own_code(name: str, meaning: str) -> Code:
    """Make a private code for a concept that no standard has."""
    return Code(name[:16], "99MONAIUNC", meaning)


def segmentation(source: Source, uid: str, segments: np.ndarray, warning: str) -> Any:
    """Encode the `filled_classes` of a mask. A ``warning`` leads the series description."""
    algorithm = hd.AlgorithmIdentificationSequence(
        source.algorithm, Code("123110", "DCM", "Artificial Intelligence"), source.version, MAKER
    )
    descriptions = [
        hd.seg.SegmentDescription(
            segment_number=number,
            segment_label=short_text(name) or "unnamed",
            segmented_property_category=TISSUE,
            segmented_property_type=TISSUE,
            algorithm_type="AUTOMATIC",
            algorithm_identification=algorithm,
            tracking_uid=uid_of("segment", uid, number),
            tracking_id=short_text(name) or "unnamed",
            display_color=hd.color.CIELabColor.from_rgb(*class_colour(source.record, name)),
        )
        for number, name in enumerate(filled_classes(source.record), 1)
    ]
    title = f"{warning}: mask" if warning else "Mask"
    dataset = hd.seg.Segmentation(
        source.slices,
        source.stack.as_frames(segments),
        "BINARY",
        descriptions,
        content_label="SEGMENTATION",
        content_description="Made by an algorithm, and not verified",
        omit_empty_frames=bool(segments.any()),
        **source.identity(uid, 1, f"{title} by an algorithm, not verified"),
    )
    source.refer_to_images(dataset)
    return dataset


def parametric_map(source: Source, uid: str, name: str, values: np.ndarray) -> Any:
    """Encode a map as float32, because neither dcmqi nor OHIF applies a slope to integers."""
    number, title, top = MAPS[name]
    mapping = hd.pm.RealWorldValueMapping(
        name.upper()[:16], title, NO_UNITS, (0.0, 1.0), 1.0, 0.0, quantity_definition=own_code(name, title)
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
        **source.identity(uid, number, f"{title} of the algorithm's mask"),
    )
    _sort_frames(dataset, source, pixels)
    source.refer_to_images(dataset)
    anatomy = Dataset()  # dcmqi crashes without it
    anatomy.AnatomicRegionSequence = [hd.sr.CodedConcept.from_code(TISSUE)]
    anatomy.FrameLaterality = source.fields["Laterality"] or "U"
    dataset.SharedFunctionalGroupsSequence[0].FrameAnatomySequence = [anatomy]
    return dataset


def _sort_frames(dataset: Any, source: Source, pixels: np.ndarray) -> None:
    """Order a map's frames along the slices' normal. dcmqi assumes that order, and highdicom writes the reverse."""
    groups_of = {source.place_of(groups): groups for groups in dataset.PerFrameFunctionalGroupsSequence}
    place_of = {frame: place for place, frame in enumerate(source.frames)}
    order = [place_of[frame] for frame in source.stack.frames]
    for index, place in enumerate(order, 1):
        groups_of[place].FrameContentSequence[0].DimensionIndexValues = index
    dataset.PerFrameFunctionalGroupsSequence = [groups_of[place] for place in order]
    del dataset.FloatPixelData  # so that memory never holds both orders
    dataset.FloatPixelData = b"".join(np.ascontiguousarray(pixels[place]).data for place in order)
