"""The verdict and the first region as a Secondary Capture, which is the one object that every viewer shows."""

import textwrap
from typing import Any

import highdicom as hd
import numpy as np
from PIL import Image, ImageDraw
from pydicom.uid import ExplicitVRLittleEndian
from scipy import ndimage

from monai_unc.files import font
from monai_unc.io.dicom.header import read_dataset
from monai_unc.quality.locate import region_text
from monai_unc.review.export.dicom_objects import MAPS
from monai_unc.review.export.dicom_source import SourceSeries
from monai_unc.review.export.segments import MaskStatus, class_colour, filled_classes

_SIDE, _MARGIN = 440, 40
_WIDTH = 2 * _SIDE + 3 * _MARGIN
_MOST_REASONS, _MOST_NAMES = 4, 8
#: Rows left blank above and below, where viewers print their own text and buttons.
_BLANK_ROWS = (90, 50)
_WHITE, _GREY, _AMBER = "#ffffff", "#a9b2bf", "#ffb224"

#: A line's text, font size and colour.
_Line = tuple[str, int, str | tuple[int, int, int]]


def secondary_capture(source: SourceSeries, uid: str, status: MaskStatus, picture: np.ndarray) -> Any:
    """Encode the RGB picture from `draw_summary` as a Secondary Capture."""
    dataset: Any = hd.sc.SCImage.from_ref_dataset(
        source.images[0],
        picture,
        "RGB",
        8,
        "PATIENT",
        patient_orientation=("L", "P"),
        transfer_syntax_uid=ExplicitVRLittleEndian,
        **source.identity(uid, 0, f"{status}: summary of {source.mask_title}"),
    )
    dataset.copy_patient_and_study_information(source.images[0])
    dataset.PatientOrientation = None  # a viewer would print it around the text; the panels have their own letters
    dataset.Laterality = source.fields["Laterality"]
    dataset.ConversionType, dataset.BurnedInAnnotation = "WSD", "NO"
    return dataset


def draw_summary(
    source: SourceSeries,
    status: MaskStatus,
    reasons: list[str],
    segments: np.ndarray,
    map_name: str,
    values: np.ndarray,
) -> np.ndarray:
    """Draw in RGB the verdict and its reasons, below them one slice as a whole and enlarged, and last a legend.

    Args:
        segments: the `filled_classes` of the mask, as `segments_of` gives them.
        values: ``(i, j, k)`` of the map to show.
    """
    record = source.record
    place, box = _choose_view(source, segments)
    plane = source.stack.as_frames(segments)[place]
    masks = {}
    for index, name in enumerate(filled_classes(record)):
        mask = plane[..., index] > 0 if plane.ndim == 3 else plane == index + 1
        if mask.any():
            masks[name] = mask
    _, title, top = MAPS[map_name]
    panel = _Panel(source, place, masks, box)

    head: list[_Line] = [(status.headline, 30, _AMBER if status.is_warning else _WHITE)]
    head += [(reason, 18, _WHITE) for reason in reasons[:_MOST_REASONS]]
    if len(reasons) > _MOST_REASONS:
        head.append((f"The structured report has all {len(reasons)} reasons.", 18, _WHITE))
    if record.regions:
        head.append((f"First region, in the box: {region_text(record.regions[0])}", 18, _WHITE))
    head.append((f"Shown: {source.name_of(place)}.", 16, _GREY))
    foot: list[_Line] = [
        (f"{name}: {record.classes[name].volume_ml:.4g} mL", 16, class_colour(record, name))
        for name in list(masks)[:_MOST_NAMES]
    ]
    foot.append((f"{title} runs from clear at 0 through red to yellow at {top:g}.", 16, _GREY))
    maker = "Given from elsewhere" if source.record.given_mask else "Made by an algorithm"
    foot.append((f"{maker}, and not verified. A low value does not prove the mask right.", 16, _GREY))

    parts = [_draw_text(head), panel.draw_pair(source.stack.as_frames(values)[place] / top), _draw_text(foot)]
    return np.pad(np.concatenate([np.asarray(part) for part in parts]), [_BLANK_ROWS, (0, 0), (0, 0)])


def _choose_view(source: SourceSeries, segments: np.ndarray) -> tuple[int, tuple[slice, ...] | None]:
    """Choose the frame through the first region's centre, with the region's rows and columns in it.

    Without a region it is the frame with most of the mask, or else the middle one.
    """
    if not source.record.regions:
        areas = [np.count_nonzero(plane) for plane in source.stack.as_frames(segments)]
        middle = source.frames.index(source.stack.frames[len(areas) // 2])
        return (int(np.argmax(areas)) if any(areas) else middle), None
    region = source.record.regions[0]
    marks = np.zeros(segments.shape[:3], np.uint8)
    marks[tuple(slice(*span) for span in region.box)] = 1
    marks[tuple(region.centre_voxel)] = 2
    marks = source.stack.as_frames(marks)
    place = int(marks.max(axis=(1, 2)).argmax())
    return place, ndimage.find_objects(marks[place].clip(max=1))[0]


def _draw_text(lines: list[_Line]) -> Image.Image:
    """Draw lines of text as a strip of the picture's width, wrapping each into at most three rows."""
    rows = [
        (row, size, colour)
        for text, size, colour in lines
        for row in textwrap.wrap(text, int((_WIDTH - 2 * _MARGIN) / (0.56 * size)), max_lines=3, placeholder=" ...")
    ]
    tops = np.cumsum([_MARGIN // 2, *(size * 3 // 2 for _, size, _ in rows)]).tolist()
    strip = Image.new("RGB", (_WIDTH, tops[-1] + _MARGIN // 4))
    for (row, size, colour), top in zip(rows, tops, strict=False):
        ImageDraw.Draw(strip).text((_MARGIN, top), row, colour, font(size))
    return strip


class _Panel:
    """Draws one frame as the scanner stored it, with the segments' outlines and the region's box.

    Places are ``(row, column)`` in mm from the frame's corner.
    """

    def __init__(
        self, source: SourceSeries, place: int, masks: dict[str, np.ndarray], box: tuple[slice, ...] | None
    ) -> None:
        frame, header = source.frames[place], source.slices[place]
        stored = read_dataset(source.files[frame.file]).pixel_array.reshape(-1, header.Rows, header.Columns)
        self._scan = stored[frame.number].astype(float)  # a rescaling would not change the picture
        self._spacing = np.array(header.PixelSpacing, float)
        self._outlines = [(class_colour(source.record, name), mask) for name, mask in masks.items()]
        self._box = np.array([[span.start, span.stop] for span in box]).T * self._spacing if box else None
        self._letters = [
            ("RL", "AP", "FH")[axis][:: 1 if direction[axis] > 0 else -1]
            for direction, axis in zip(frame.directions, np.abs(frame.directions).argmax(axis=1), strict=True)
        ]

    def draw_pair(self, shares: np.ndarray) -> Image.Image:
        """Draw the whole frame, and beside it the region under a map, whose values are shares of its highest."""
        size = self._scan.shape * self._spacing
        centre, side = size / 2, size.max()
        strip = Image.new("RGB", (_WIDTH, _SIDE + _MARGIN))
        strip.paste(self._draw(centre, side, np.zeros_like(shares)), (_MARGIN, _MARGIN // 2))
        if self._box is not None:
            centre, side = self._box.mean(axis=0), np.clip(2 * np.ptp(self._box, axis=0).max(), side / 4, side)
        strip.paste(self._draw(centre, side, shares), (_SIDE + 2 * _MARGIN, _MARGIN // 2))
        across, down = _MARGIN + _SIDE / 2, (_MARGIN + _SIDE) / 2
        reach = _SIDE / 2 + _MARGIN / 4
        places = [(across - reach, down), (across + reach, down), (across, down - reach), (across, down + reach)]
        for letter, place in zip("".join(self._letters), places, strict=True):
            ImageDraw.Draw(strip).text(place, letter, _WHITE, font(16), anchor="mm")
        return strip

    def _draw(self, centre: np.ndarray, side: float, shares: np.ndarray) -> Image.Image:
        """Draw a square of this side in mm, with the contrast set by what it shows."""
        corner = centre - side / 2
        mm_per_pixel = side / _SIDE
        zoom = mm_per_pixel / self._spacing
        offset = corner / self._spacing + (zoom - 1) / 2

        def enlarged(plane: np.ndarray, order: int = 0, mode: str = "grid-constant") -> np.ndarray:
            return ndimage.affine_transform(plane, zoom, offset, (_SIDE, _SIDE), order=order, mode=mode)

        inside = enlarged(np.ones(self._scan.shape, bool))
        scan = enlarged(self._scan, 1, "nearest")
        shares = enlarged(shares).clip(0, 1)
        low, high = np.percentile(scan[inside], [0.5, 99.5])
        grey = 0.85 * np.clip((scan - low) / (high - low or 1), 0, 1)
        opacity = np.minimum(2 * shares, 0.75)[..., None]
        heat = np.stack([np.ones_like(shares), shares, np.zeros_like(shares)], axis=-1)
        pixels = (255 * ((1 - opacity) * grey[..., None] + opacity * heat)).astype(np.uint8)
        for colour, mask in self._outlines:
            mask = enlarged(mask)
            pixels[mask & ~ndimage.binary_erosion(mask, iterations=2)] = colour
        panel = Image.fromarray(pixels * inside[..., None])
        if self._box is not None:
            corners = ((self._box - corner) / mm_per_pixel + [[-4], [4]])[:, ::-1]
            ImageDraw.Draw(panel).rectangle(corners.ravel().tolist(), outline=_WHITE, width=2)
        return panel
