"""Flagging a DICOM series that lacks slices, as its headers or its mask show. This needs no policy."""

from collections.abc import Sequence

import numpy as np
from scipy import ndimage

from monai_unc.measures.class_masks import ClassMasks
from monai_unc.policy.stored import Policy
from monai_unc.runs.records import Finding
from monai_unc.scans.scan import SeriesExtent

#: A structure that ends by itself tapers. It is cut if an end slice holds this share of its largest cross-section.
_CUT = 0.2
#: A piece with less than this share of its class is a speck, which shows nothing.
_SPECK = 0.02


def series_findings(extent: SeriesExtent, masks: ClassMasks[str]) -> list[Finding]:
    """What the headers show, and else the structures that an end of the series cuts.

    Some of a whole-body model's structures reach the ends of any complete scan. So an end counts only if it cuts at
    least half of the mask's structures, or structures that make up half of its volume.
    """
    if extent.shortfalls:
        return [
            Finding(kind="incomplete_series", measure=sign.measure, value=sign.found, typical=sign.stated)
            for sign in extent.shortfalls
        ]
    if not extent.open_ends:
        return []
    sizes = {name: size for name in masks.names if (size := masks.count(name))}
    names = []
    for end in extent.open_ends:
        cut = [name for name in sizes if _is_cut(masks, name, extent.slice_axis, end)]
        if 2 * len(cut) >= len(sizes) or 2 * sum(sizes[name] for name in cut) >= sum(sizes.values()):
            names += cut
    largest_first = sorted(dict.fromkeys(names), key=lambda name: -sizes[name])
    return [Finding(kind="cut_by_series", class_name=name) for name in largest_first]


def _is_cut(masks: ClassMasks[str], name: str, axis: int, end: int) -> bool:
    """Whether the slice ``end`` cuts through the class as a whole, or through one of its pieces."""
    box = masks.box(name)
    if box is None or not box[axis].start <= end < box[axis].stop:
        return False
    inside, end = np.moveaxis(masks.within(name, box), axis, 0), end - box[axis].start
    pieces, count = ndimage.label(inside, np.ones((3, 3, 3)))
    at_the_end = np.unique(pieces[end][inside[end]])
    areas = np.array([np.bincount(plane.ravel(), minlength=count + 1)[at_the_end] for plane in pieces])
    whole = inside.sum(axis=(1, 2))
    is_a_cut_piece = (areas[end] >= _CUT * areas.max(axis=0)) & (areas.sum(axis=0) >= _SPECK * whole.sum())
    return bool(whole[end] >= _CUT * whole.max() or is_a_cut_piece.any())


def unexplained_by(policy: Policy, findings: Sequence[Finding]) -> list[Finding]:
    """The findings without those on a structure that the image's edge also cuts in most calibration masks."""

    def is_usually_cut(name: str) -> bool:
        measured = [case.evidence.masks.classes.get(name) for case in policy.cases if case.evidence]
        cut = [measures.cut_off >= _CUT for measures in measured if measures]
        return 2 * sum(cut) > len(cut)

    return [finding for finding in findings if not (finding.class_name and is_usually_cut(finding.class_name))]
