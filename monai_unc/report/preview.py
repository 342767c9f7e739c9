"""A case's PNG: its first region in each plane, and below them the other regions."""

import numpy as np
from PIL import Image, ImageDraw

from monai_unc.files.font import font
from monai_unc.policy.wording import REGION_KINDS, region_text
from monai_unc.report import colours
from monai_unc.report.images import Plane, SliceImages, decode
from monai_unc.runs.records import CaseRecord

_SIDE, _MARGIN, _HEAD, _FOOT, _NARROWEST = 320, 22, 76, 66, 640
_THUMBNAIL = 150
_TEXT, _FAINT = "#f2f4f7", "#a9b2bf"


def _panel(plane: Plane, pixels_per_mm: float, region: int = 0) -> Image.Image:
    """The slice that is nearest to this region's centre, if the case has regions."""
    width, height = np.maximum(np.multiply(plane.size, plane.spacing) * pixels_per_mm, 1).round().astype(int).tolist()
    mark = plane.regions[region] if plane.regions else None
    shown = min(plane.slices, key=lambda each: abs(each.number - mark.centre) if mark else 0)
    overlay = decode(shown.layers.calibrated_error or shown.layers.uncertainty).convert("RGBA")
    panel = (
        decode(shown.layers.scan).convert("L").resize(overlay.size)
        if shown.layers.scan
        else Image.new("L", overlay.size)
    )
    panel = Image.alpha_composite(panel.convert("RGBA"), overlay).convert("RGB")
    panel = panel.resize((width, height), Image.Resampling.BILINEAR)
    pen = ImageDraw.Draw(panel)
    for number, loops in enumerate(shown.outlines):
        for loop in loops:
            points = np.reshape(loop, (-1, 2)).cumsum(axis=0) / 2 / plane.size * panel.size
            closed = [*points.ravel().tolist(), *points[0].tolist()]
            pen.line(closed, "black", width=3)
            pen.line(closed, colours.outline_colour(number))
    if mark and mark.first <= shown.number <= mark.last:
        corners = np.reshape(mark.box, (2, 2)) / plane.size * panel.size + [[-3], [3]]
        pen.rounded_rectangle(corners.ravel().tolist(), 4, outline=colours.MARK, width=2)
    return panel


def _legend(pen: ImageDraw.ImageDraw, record: CaseRecord, views: SliceImages, top: int) -> None:
    def label(left: float, text: str, fill: str = _FAINT) -> float:
        pen.text((left, top + 7), text, fill, font(13), anchor="lm")
        return left + pen.textlength(text, font(13)) + 8

    shown = "calibrated_error" if views.policy_sha256 else "uncertainty"
    left = label(_MARGIN, f"{shown.replace('_', ' ')} 0")
    for step, rgba in enumerate(colours.scale()):
        pen.rectangle((left + 5 * step, top, left + 5 * step + 4, top + 14), tuple(rgba))
    left = label(left + 5 * colours.LEVELS + 6, f"{colours.TOPS[shown]:g}") + 10
    for number, (name, found) in enumerate(record.classes.items()):
        if found.voxels:
            left = label(left, f"\N{EM DASH} {name}", colours.outline_colour(number)) + 4
    pen.text((_MARGIN, top + 22), "Low uncertainty does not prove the mask right.", _FAINT, font(13))


def draw_preview(record: CaseRecord, views: SliceImages) -> Image.Image:
    """All planes share one scale in mm."""
    longest = max((max(np.multiply(each.size, each.spacing)) for each in views.planes), default=1)
    side = _SIDE if len(views.planes) > 1 else _NARROWEST - 2 * _MARGIN
    panels = [_panel(each, side / longest) for each in views.planes]
    tallest = max((each.height for each in panels), default=0) + 2 * _MARGIN
    width = max(sum(each.width + 2 * _MARGIN for each in panels), _NARROWEST)
    others = range(1, min((len(each.regions) for each in views.planes), default=0))
    thumbnails = [_panel(views.planes[0], (_THUMBNAIL - 10) / longest, number) for number in others]
    strip = max((each.height + 44 for each in thumbnails), default=0)
    sheet = Image.new("RGB", (width, _HEAD + tallest + strip + _FOOT), "black")
    pen = ImageDraw.Draw(sheet, "RGBA")
    score = record.scores["fiu_od"]
    summary = "empty mask" if record.status == "empty" else "" if score is None else f"FIU-OD {score:.3f}"
    if views.correction:
        summary = f"corrected mask (the model's: {summary or 'no score'})"
    pen.text((_MARGIN, 10), f"{record.case}   {summary}", _TEXT, font(17))
    if record.regions:
        pen.text((_MARGIN, 34), f"1. {region_text(record.regions[0])}", colours.MARK, font(13))
    left, middle = _MARGIN, _HEAD + tallest / 2
    for plane, panel in zip(views.planes, panels, strict=True):
        top, centre, gap = round(middle - panel.height / 2), left + panel.width / 2, _MARGIN / 2
        sheet.paste(panel, (left, top))
        if plane.count > 1:
            title = f"{plane.name} {plane.slices[0].number}/{plane.count}"
            pen.text((centre, _HEAD - 8), title, _FAINT, font(13), anchor="mm")
        sides = [(left - gap, middle), (left + panel.width + gap, middle)]
        ends = [(centre, top - gap), (centre, top + panel.height + gap)]
        for letter, place in zip(plane.letters, sides + ends, strict=False):
            pen.text(place, letter, _TEXT, font(13), anchor="mm")
        left += panel.width + 2 * _MARGIN
    for number, thumbnail in zip(others, thumbnails, strict=True):
        region, left, top = record.regions[number], _MARGIN + (number - 1) * _THUMBNAIL, _HEAD + tallest + 4
        pen.text((left, top), f"{number + 1}. {region.class_name[:16]}\n{REGION_KINDS[region.kind]}", _FAINT, font(12))
        sheet.paste(thumbnail, (left, top + 34))
    _legend(pen, record, views, _HEAD + tallest + strip + 12)
    return sheet
