"""Drawing and saving a case's preview PNG and slices, so that a report needs neither inference nor the scans."""

import base64
import io
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress

import numpy as np
from PIL import Image, ImageDraw, ImageOps

from monai_unc.errors import UncertaintyError, first_line
from monai_unc.files import WriteError, font, whole_file, write_text
from monai_unc.io.case import Case, hash_input, read_first_channel
from monai_unc.io.labels import Labels
from monai_unc.io.read import UnreadableScan, read_image, read_mask
from monai_unc.io.scan import Geometry, Scan
from monai_unc.quality.locate import REGION_KINDS, region_text
from monai_unc.records.names import CALIBRATED_MAP
from monai_unc.records.results import CaseRecord
from monai_unc.review.migration import with_directions
from monai_unc.review.page import images
from monai_unc.review.page.greys import Greys
from monai_unc.review.page.images import Plane, SliceImages, decode, most_for_one_of
from monai_unc.review.page.lesions import listed_lesions
from monai_unc.review.page.slices import cut_slices
from monai_unc.runs.folder import RunFolder
from monai_unc.runs.masks import case_of, models_mask, scheme_of
from monai_unc.runs.resume import MOST_ATTEMPTS, attempt, crash_count

#: The layout of the preview, in pixels.
_SIDE, _MARGIN, _HEAD, _FOOT, _NARROWEST = 320, 22, 76, 66, 640
_THUMBNAIL = 150
_TEXT, _FAINT = "#f2f4f7", "#a9b2bf"


def _panel(plane: Plane, greys: Greys | None, pixels_per_mm: float, region: int = 0) -> Image.Image:
    """Draw the slice nearest to the centre of a region, or the plane's first slice if the case has no regions."""
    width, height = np.maximum(np.multiply(plane.size, plane.spacing) * pixels_per_mm, 1).round().astype(int).tolist()
    mark = plane.regions[region] if plane.regions else None
    shown = min(plane.slices, key=lambda image: abs(image.number - mark.centre) if mark else 0)
    overlay = decode(shown.layers.calibrated_error or shown.layers.uncertainty).convert("RGBA")
    if shown.layers.scan:
        panel = decode(shown.layers.scan).convert("L").resize(overlay.size)
        if greys:
            panel = panel.point(greys.shades())
    else:
        panel = Image.new("L", overlay.size)
    panel = Image.alpha_composite(panel.convert("RGBA"), overlay).convert("RGB")
    panel = panel.resize((width, height), Image.Resampling.BILINEAR)
    panel = ImageOps.posterize(panel, 6)  # which the eye does not see, and saves a third of the file
    pen = ImageDraw.Draw(panel)
    for number, loops in enumerate(shown.outlines):
        for loop in loops:
            points = np.reshape(loop, (-1, 2)).cumsum(axis=0) / 2 / plane.size * panel.size
            closed = [*points.ravel().tolist(), *points[0].tolist()]
            pen.line(closed, "black", width=3)
            pen.line(closed, images.outline_colour(number))
    if mark and mark.first <= shown.number <= mark.last:
        corners = np.reshape(mark.box, (2, 2)) / plane.size * panel.size + [[-3], [3]]
        pen.rounded_rectangle(corners.ravel().tolist(), 4, outline=images.MARK, width=2)
    return panel


def _legend(pen: ImageDraw.ImageDraw, record: CaseRecord, views: SliceImages, top: int) -> None:
    """Draw the map's colour scale and the classes' names, starting at the pixel row ``top``."""

    def label(left: float, text: str, fill: str = _FAINT) -> float:
        pen.text((left, top + 7), text, fill, font(13), anchor="lm")
        return left + pen.textlength(text, font(13)) + 8

    map_name = "calibrated_error" if views.policy_sha256 else "uncertainty"
    left = label(_MARGIN, f"{map_name.replace('_', ' ')} 0")
    for step, rgba in enumerate(images.scale()):
        pen.rectangle((left + 5 * step, top, left + 5 * step + 4, top + 14), tuple(rgba))
    left = label(left + 5 * images.LEVELS + 6, f"{images.TOPS[map_name]:g}") + 10
    for number, (name, class_record) in enumerate(record.classes.items()):
        if class_record.voxels:
            left = label(left, f"\N{EM DASH} {name}", images.outline_colour(number)) + 4
    pen.text((_MARGIN, top + 22), "Low uncertainty does not prove the mask right.", _FAINT, font(13))


def draw_preview(record: CaseRecord, views: SliceImages) -> Image.Image:
    """Draw a case's preview: a slice of each plane at one scale in mm, and thumbnails of its further regions."""
    longest = max((max(np.multiply(plane.size, plane.spacing)) for plane in views.planes), default=1)
    side = _SIDE if len(views.planes) > 1 else _NARROWEST - 2 * _MARGIN
    panels = [_panel(plane, views.greys, side / longest) for plane in views.planes]
    tallest = max((panel.height for panel in panels), default=0) + 2 * _MARGIN
    width = max(sum(panel.width + 2 * _MARGIN for panel in panels), _NARROWEST)
    further_regions = range(1, min((len(plane.regions) for plane in views.planes), default=0))
    thumbnail_scale = (_THUMBNAIL - 10) / longest
    thumbnails = [_panel(views.planes[0], views.greys, thumbnail_scale, number) for number in further_regions]
    strip_height = max((thumbnail.height + 44 for thumbnail in thumbnails), default=0)
    sheet = Image.new("RGB", (width, _HEAD + tallest + strip_height + _FOOT), "black")
    pen = ImageDraw.Draw(sheet, "RGBA")
    score = record.scores["fiu_od"]
    score_text = "" if score is None else f"FIU-OD {score:.3f}"
    summary = "empty mask" if record.status == "empty" else score_text
    if views.correction:
        summary = f"corrected mask (the model's: {summary or 'no score'})"
    pen.text((_MARGIN, 10), f"{record.case}   {summary}", _TEXT, font(17))
    if record.regions:
        pen.text((_MARGIN, 34), f"1. {region_text(record.regions[0])}", images.MARK, font(13))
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
    for number, thumbnail in zip(further_regions, thumbnails, strict=True):
        region = record.regions[number]
        left, top = _MARGIN + (number - 1) * _THUMBNAIL, _HEAD + tallest + 4
        pen.text((left, top), f"{number + 1}. {region.class_name[:16]}\n{REGION_KINDS[region.kind]}", _FAINT, font(12))
        sheet.paste(thumbnail, (left, top + 34))
    _legend(pen, record, views, _HEAD + tallest + strip_height + 12)
    return sheet


class NoPictures(UncertaintyError):
    """A case's pictures could not be drawn. Its results are not affected."""


@contextmanager
def drawing() -> Iterator[None]:
    """Turn any error inside into `NoPictures`, except a `WriteError`, such as from a full disk."""
    try:
        yield
    except WriteError:
        raise
    except Exception as error:
        raise NoPictures(f"The pictures cannot be shown: {first_line(error)}.") from error


def save_pictures(
    folder: RunFolder,
    record: CaseRecord,
    source: Case | Scan,
    geometry: Geometry,
    volumes: Mapping[str, np.ndarray],
    *,
    cases: int,
    labels: Labels | None = None,
    earlier: SliceImages | None = None,
    correction: str | None = None,
) -> SliceImages:
    """Cut a case's slices, save them with its preview, and return them.

    The scan is shown only while its file is still the one that was segmented, or from ``earlier`` slices. If it cannot
    be shown, nothing is saved.

    Args:
        volumes: the mask as ``seg``, and the maps.
        cases: how many cases share the page.
        correction: the mask's id, if it is a corrected one.
    """
    scan = _scan_to_show(source, record)
    truth = labels.true_mask(case_of(record), geometry, scheme_of(folder, record, volumes["seg"])) if labels else None
    views = cut_slices(
        scan.geometry if scan else geometry,
        scan,
        volumes["seg"],
        list(record.class_labels.values()),
        {name: volumes[name] for name in images.TOPS if name in volumes},
        regions=record.regions,
        wanted=_wanted_slices(record),
        reference=truth.voxels if truth else None,
        original=_original_mask(folder, record, geometry) if correction else None,
        earlier=None if scan else earlier,
        budget=most_for_one_of(cases),
    )
    policy_sha256 = record.policy_sha256 if CALIBRATED_MAP in volumes else None
    identity = {"policy_sha256": policy_sha256, "labels_sha256": _hash_labels(record, labels), "correction": correction}
    views = views.model_copy(update=identity | {"structures": record.provenance.structures})
    if views.window:
        with folder.writing(folder.preview_file(record.case)) as staged, whole_file(staged) as stream:
            draw_preview(record, views).save(stream, "PNG", compress_level=4)
        with folder.writing(folder.slices_file(record.case)) as staged:
            write_text(staged, views.model_dump_json())
    return views


def preview_address(
    record: CaseRecord, source: Case | Scan, geometry: Geometry, volumes: Mapping[str, np.ndarray]
) -> str:
    """Draw a case's preview without any file, as a PNG data URI."""
    scan, maps = _scan_to_show(source, record), {name: volumes[name] for name in images.TOPS if name in volumes}
    classes = list(record.class_labels.values())
    views = cut_slices(
        scan.geometry if scan else geometry, scan, volumes["seg"], classes, maps, regions=record.regions, budget=0
    )
    stream = io.BytesIO()
    draw_preview(record, views.model_copy(update={"policy_sha256": record.policy_sha256})).save(stream, "PNG")
    return f"data:image/png;base64,{base64.b64encode(stream.getvalue()).decode()}"


def _scan_to_show(source: Case | Scan, record: CaseRecord) -> Scan | None:
    """Read a case's first channel, unless its file is no longer the one that was segmented."""
    if isinstance(source, Scan):
        return source
    if source.files and hash_input(source) == record.input_sha256:
        with suppress(UnreadableScan, MemoryError):
            return read_first_channel(source)
    return None


def _wanted_slices(record: CaseRecord) -> dict[int, list[int]]:
    """Give for each axis the slices to fix, and then those through the lesions that the page lists."""
    wanted = {axis: [lesion.centre_voxel[axis] for lesion in listed_lesions(record)] for axis in range(3)}
    if record.slice_axis is not None:
        wanted[record.slice_axis][:0] = [found.index for found in record.slices]
    return wanted


def _hash_labels(record: CaseRecord, labels: Labels | None) -> str | None:
    return labels.digest(case_of(record)) if labels else None


def _corrected_mask(folder: RunFolder, record: CaseRecord) -> tuple[np.ndarray, Geometry]:
    """Read the mask as someone has corrected it."""
    if (correction := folder.stored_correction(record.case)) and correction.problem:
        raise UncertaintyError(correction.problem)
    return read_mask(folder.final_mask_file(record.case))


def _original_mask(folder: RunFolder, record: CaseRecord, geometry: Geometry) -> np.ndarray | None:
    """Read the model's mask of a corrected case. If it is lost, the corrected one is still worth showing."""
    with suppress(UncertaintyError, OSError):
        mask, grid = models_mask(folder, record)
        if grid.matches(geometry):
            return mask
    return None


def slices_of(
    folder: RunFolder, record: CaseRecord, cases: int, labels: Labels | None, correction: str | None
) -> SliceImages:
    """Return the saved views, or draw new ones if those lack the policy's map, the labels or the mask's correction."""
    views = SliceImages.load_if_whole(folder.slices_file(record.case))
    labels_sha256 = _hash_labels(record, labels)
    calibrated = bool(record.policy_sha256) and folder.volume_file(record.case, CALIBRATED_MAP).is_file()
    policy_sha256 = record.policy_sha256 if calibrated else None
    if (
        views
        and (views.policy_sha256, views.correction) == (policy_sha256, correction)
        and views.structures == record.provenance.structures
        and labels_sha256 in (None, views.labels_sha256)
        and not (correction and any(plane.slices[0].original is None for plane in views.planes))
    ):
        return with_directions(folder, record.case, views)
    if crash_count(folder, record.case, record.mask_origin) >= MOST_ATTEMPTS:
        raise UncertaintyError("the process was killed while it drew them")
    with attempt(folder, record.case, record.mask_origin):
        mask, geometry = _corrected_mask(folder, record) if correction else models_mask(folder, record)
        names = ["uncertainty", CALIBRATED_MAP] if calibrated else ["uncertainty"]
        volumes = {"seg": mask} | {name: read_image(folder.volume_file(record.case, name)).data[0] for name in names}
        labels = labels if labels_sha256 else None
        return save_pictures(
            folder,
            record,
            case_of(record),
            geometry,
            volumes,
            cases=cases,
            labels=labels,
            earlier=views,
            correction=correction,
        )
