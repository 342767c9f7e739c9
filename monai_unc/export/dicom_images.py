"""The mask as a Segmentation, and a map as a Parametric Map."""

from typing import Any

import highdicom as hd
import numpy as np
from pydicom.sr.coding import Code

from monai_unc.export.dicom_source import MAKER, Source, short_text, uid_of
from monai_unc.export.segments import colour

NO_UNITS = Code("1", "UCUM", "no units")
#: A class's name says nothing that a code could be sure of.
TISSUE = Code("85756007", "SCT", "Tissue")
#: For each map its series number, its title and its highest value.
MAPS = {"uncertainty": (2, "Uncertainty", 0.5), "calibrated_error": (3, "Calibrated error", 1.0)}

_LEVELS = 10_000


def own_code(name: str, meaning: str) -> Code:
    """For what no standard has a code."""
    return Code(name[:16], "99MONAIUNC", meaning)


def tracking_uid(segmentation_uid: str, number: int) -> str:
    return uid_of("segment", segmentation_uid, number)


def segmentation(source: Source, uid: str, segments: np.ndarray) -> Any:
    algorithm = hd.AlgorithmIdentificationSequence(
        source.algorithm, Code("123110", "DCM", "Artificial Intelligence"), source.version, MAKER
    )
    descriptions = [
        hd.seg.SegmentDescription(
            segment_number=number,
            segment_label=short_text(name),
            segmented_property_category=TISSUE,
            segmented_property_type=TISSUE,
            algorithm_type="AUTOMATIC",
            algorithm_identification=algorithm,
            tracking_uid=tracking_uid(uid, number),
            tracking_id=short_text(name),
            display_color=hd.color.CIELabColor.from_rgb(*colour(number - 1)),
        )
        for number, name in enumerate(source.record.classes, 1)
    ]
    return hd.seg.Segmentation(
        source.images,
        source.stack.as_frames(segments),
        "BINARY",
        descriptions,
        content_label="SEGMENTATION",
        content_description="Made by an algorithm, and not verified",
        omit_empty_frames=bool(segments.any()),
        **source.identity(uid, 1, "Mask by an algorithm, not verified"),
    )


def parametric_map(source: Source, uid: str, name: str, values: np.ndarray) -> Any:
    number, title, top = MAPS[name]
    mapping = hd.pm.RealWorldValueMapping(
        name.upper()[:16], title, NO_UNITS, (0, _LEVELS), 1 / _LEVELS, 0, quantity_definition=own_code(name, title)
    )
    dataset = hd.pm.ParametricMap(
        source.images,
        np.rint(source.stack.as_frames(values) * _LEVELS).astype(np.uint16),
        contains_recognizable_visual_features=False,
        real_world_value_mappings=[mapping],
        voi_lut_transformations=[hd.VOILUTTransformation(top * _LEVELS / 2, top * _LEVELS)],
        content_label=name.upper()[:16],
        content_description=f"{title}, made by an algorithm",
        **source.identity(uid, number, f"{title} of the algorithm's mask"),
    )
    dataset.Laterality = source.images[0].get("Laterality")  # it must be there, and is empty where it is not known
    return dataset
