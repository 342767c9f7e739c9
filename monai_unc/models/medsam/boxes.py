"""Box prompts, from a CSV, a JSON file or rough masks, and the grid on which they are drawn.

``docs/medsam.md`` gives the coordinates.
"""

import math
import re
import unicodedata
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import nibabel as nib
import numpy as np
from scipy import ndimage

from monai_unc.errors import UncertaintyError, dimensions
from monai_unc.files import hash_files, hash_json, read_json
from monai_unc.io import formats
from monai_unc.io.case import Case
from monai_unc.io.dicom.read import open_stack
from monai_unc.io.dicom.stack import Stack
from monai_unc.io.labels import Labels
from monai_unc.io.naming import private_name
from monai_unc.io.scan import Geometry
from monai_unc.io.spreadsheet import ENDINGS, ListLayout, column_name, read_sheet
from monai_unc.models.segmenter import OutputClass
from monai_unc.records.names import safe_name
from monai_unc.records.results import LeftOut

#: The orientation, as in nibabel, that leaves every axis as it is.
_UNTURNED = np.array([[0, 1], [1, 1], [2, 1]])
_CORNERS = ("x0", "y0", "x1", "y1")
#: Other names for a box's columns, such as ``xmin`` and ``x_min`` for ``x0``.
_SYNONYMS = {
    **{
        f"{axis}{gap}{end}": f"{axis}{number}"
        for axis in "xy"
        for gap in ("", "_")
        for number, end in enumerate(["min", "max"])
    },
    "image": "case",
    "label": "class",
    "z": "slice",
}
#: The hash of a case's prompts names the axes in which they are read, where those may not be the scan's own.
_IN_ITKS_AXES = "in ITK's axes"
#: How a box enters that hash. Changing this would make every stored case look outdated.
_HASHED_TEXT = "Box(kind={!r}, k={!r}, x0={!r}, y0={!r}, x1={!r}, y1={!r})"
#: A number such as ``1.020``, whose point may be a decimal point or a thousands separator.
_GROUPED_OR_DECIMAL = re.compile(r"-?[1-9]\d?\.\d{3}")


@dataclass(frozen=True, eq=False)
class DrawnGrid:
    """The grid on which boxes are drawn: a scan's voxels as x, y and slice.

    A file keeps its own axes. A DICOM series, which we read in dcm2niix's order, gets back its images' columns and
    rows, with the slices along their normal.

    Attributes:
        geometry: the scan's, as we read it.
        turn: from x, y and slice to the scan's axes, as in nibabel.
        slices: for each slice index that a viewer shows, the slice of this grid.
    """

    geometry: Geometry
    turn: np.ndarray
    slices: list[int]

    @classmethod
    def of(cls, case: Case, geometry: Geometry) -> "DrawnGrid":
        if not case.series:
            return cls(geometry, _UNTURNED, list(range(geometry.shape[2])))
        stack = open_stack(case.series[0].files)
        return cls(geometry, stack.turn, _in_itks_order(stack))

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.geometry.shape[int(axis)] for axis in self.turn[:, 0])

    @property
    def from_scan(self) -> np.ndarray:
        """The 4 x 4 matrix from a voxel index of the scan to one of this grid."""
        return nib.orientations.inv_ornt_aff(self.turn, self.shape)

    def as_drawn(self, voxels: np.ndarray) -> np.ndarray:
        """Turn an array ``(i, j, k, ...)`` of the scan to this grid."""
        return nib.apply_orientation(voxels, nib.io_orientation(self.from_scan))

    def as_scan(self, voxels: np.ndarray) -> np.ndarray:
        """Turn an array ``(x, y, slice, ...)`` to the scan's grid."""
        return nib.apply_orientation(voxels, self.turn)


def _is_read_across_its_slices(case: Case) -> bool:
    """Whether the case is a DICOM series whose third axis, as we read it, lies within its images."""
    try:
        return bool(case.series) and open_stack(case.series[0].files).turn[2, 0] != 2
    except UncertaintyError:  # running the case will say why
        return False


def _in_itks_order(stack: Stack) -> list[int]:
    """Return the indices of a stack's frames in the order in which ITK reads them.

    ITK sorts a series' files along their normal, but leaves the frames of one file in their stored order.
    """
    file_places = {frame.file: place for place, frame in enumerate(stack.frames)}
    keys = [(file_places[frame.file], frame.number) for frame in stack.frames]
    return sorted(range(len(keys)), key=keys.__getitem__)


class BoxPrompt(NamedTuple):
    """A box around the voxels ``x0 <= i < x1`` and ``y0 <= j < y1`` of slice ``k``. A 2D image needs no ``k``."""

    kind: OutputClass
    k: int | None
    x0: int
    y0: int
    x1: int
    y1: int


class MaskBoxes:
    """Prompts from rough masks: a box around each connected part of each label in each slice."""

    def __init__(self, source: Path) -> None:
        self._labels = Labels(source)

    def boxes(self, case: Case, grid: DrawnGrid) -> list[BoxPrompt]:
        labels = grid.as_drawn(self._labels.read(case, grid.geometry))
        boxes = []
        for k in range(labels.shape[2]):
            for label, extent in enumerate(ndimage.find_objects(labels[..., k]), 1):
                if extent is not None:
                    parts, _ = ndimage.label(labels[..., k] == label, [[1] * 3] * 3)
                    kind = OutputClass(f"class_{label}", (label,))
                    boxes += [
                        BoxPrompt(kind, k, x.start, y.start, x.stop, y.stop) for x, y in ndimage.find_objects(parts)
                    ]
        return boxes

    def has(self, case: Case) -> bool:
        return self.digest(case) is not None

    def digest(self, case: Case) -> str | None:
        """Hash the case's mask. None if its file cannot be found."""
        try:
            digest = hash_files(formats.with_data_file(self._labels.file(case)))
        except UncertaintyError:
            return None
        return hash_json([digest, _IN_ITKS_AXES]) if _is_read_across_its_slices(case) else digest

    def unused(self, cases: Sequence[Case]) -> list[LeftOut]:
        return []


class ListedBoxes:
    """Prompts from a list of boxes, each with its case, class, slice and corners.

    Classes that are numbers keep them as labels. Names are numbered in alphabetical order over the whole file.
    """

    def __init__(
        self,
        path: Path | str,
        rows: list[tuple[str, dict[str, Any]]],
        comments: Sequence[LeftOut] = (),
        delimiter: str | None = None,
    ) -> None:
        """Check the rows, and group their boxes by case.

        Args:
            path: names the list in messages.
            rows: each box's place in the list, for messages, and its values.
            comments: the lines that were left out as comments.
            delimiter: between the columns, if the list is a text file.
        """
        self._comments = comments
        if not rows:
            raise UncertaintyError(f"{path} lists no boxes.")
        _check_decimal_points(path, rows, delimiter)
        kinds = _classes(path, {_class_name(row) for _, row in rows})
        self._boxes: dict[str, list[BoxPrompt]] = {}
        self._places: dict[str, list[str]] = {}
        for place, row in rows:
            where = f"{path}, {place}"
            if row.get("case") in (None, ""):
                raise UncertaintyError(f"{where}: the box names no case.")
            if row.get("class") in (None, "") and len(kinds) > 1:
                raise UncertaintyError(f"{where}: the box names no class.")
            x0, y0, x1, y1 = (_number(where, name, row.get(name)) for name in _CORNERS)
            if x1 <= x0 or y1 <= y0:
                raise UncertaintyError(f"{where}: x1 and y1 must exceed x0 and y0; they are corners, not sizes.")
            k = None if row.get("slice") in (None, "") else _number(where, "slice", row["slice"])
            if k is not None and k != int(k):
                raise UncertaintyError(f"{where}: slice is {k}, but must be a whole number.")
            corners = math.floor(x0), math.floor(y0), math.ceil(x1), math.ceil(y1)
            box = BoxPrompt(kinds[_class_name(row)], None if k is None else int(k), *corners)
            name = str(row["case"]).strip()
            name = formats.stem(Path(name)) if formats.ending(Path(name)) and "/" not in name else name
            self._boxes.setdefault(safe_name(name).casefold(), []).append(box)
            self._places.setdefault(safe_name(name).casefold(), []).append(where)

    def _listed_name(self, case: Case) -> str:
        """Return the case's name in the list. That may be the one which it lost for naming its patient."""
        name = case.name.casefold()
        return name if name in self._boxes else private_name(case, self._boxes) or name

    def unused(self, cases: Sequence[Case]) -> list[LeftOut]:
        """Return the rows that none of these cases takes.

        A row whose case looks like a misspelling of one of these is refused.
        """
        names = set(map(self._listed_name, cases))
        alike = {_loose_name(case.name): case.name for case in cases}
        left_out = list(self._comments)
        for name in self._boxes.keys() - names:
            if meant := alike.get(_loose_name(name)):
                raise UncertaintyError(
                    f"{self._places[name][0]}: there is a case {meant} but none {name}; correct or remove the row."
                )
        others = (place for name, places in self._places.items() if name not in names for place in places)
        return left_out + [LeftOut.of(place, "boxes of cases that are not in this batch") for place in others]

    def boxes(self, case: Case, grid: DrawnGrid) -> list[BoxPrompt]:
        """Return the case's distinct boxes, clipped to the grid and with the grid's slice indices."""
        width, height, depth = grid.shape
        boxes = []
        for box in dict.fromkeys(self._boxes.get(self._listed_name(case), [])):
            if box.k is None and depth > 1:
                raise UncertaintyError("the scan is a volume, so each of its boxes needs a slice.")
            # A margin around a structure may cross the edge; a box that lies mostly outside has other coordinates.
            inside = box._replace(
                k=box.k or 0, x0=max(box.x0, 0), y0=max(box.y0, 0), x1=min(box.x1, width), y1=min(box.y1, height)
            )
            kept = max(inside.x1 - inside.x0, 0) * max(inside.y1 - inside.y0, 0)
            if not 0 <= (box.k or 0) < depth or 2 * kept < (box.x1 - box.x0) * (box.y1 - box.y0):
                raise UncertaintyError(
                    f"the box {box[2:]} on slice {inside.k} lies outside the {dimensions(grid.shape)} voxels."
                )
            if inside.x1 <= 1 and inside.y1 <= 1:
                raise UncertaintyError("a box lies within the first voxel; coordinates are voxels, not fractions.")
            boxes.append(inside._replace(k=grid.slices[box.k or 0]))
        return boxes

    def has(self, case: Case) -> bool:
        return self._listed_name(case) in self._boxes

    def digest(self, case: Case) -> str | None:
        """Hash the case's boxes, regardless of their order."""
        boxes = sorted(_HASHED_TEXT.format(*box) for box in self._boxes.get(self._listed_name(case), []))
        return hash_json([boxes, _IN_ITKS_AXES] if case.series else boxes)


def open_boxes(source: Path) -> ListedBoxes | MaskBoxes:
    """Read prompts from a JSON file or a spreadsheet. Any other path is taken for a mask or a folder of masks."""
    if source.suffix.lower() == ".json":
        content = read_json(source)
        return ListedBoxes(source, _listed_rows(source, content.get("boxes") if isinstance(content, dict) else content))
    return _from_sheet(source) if source.suffix.lower() in ENDINGS else MaskBoxes(source)


def boxes_of_case(boxes: Any, case: Case) -> ListedBoxes:
    """Make one case's prompts from a list of boxes, which have the same keys as in a JSON file."""
    return ListedBoxes("boxes", [(place, row | {"case": case.name}) for place, row in _listed_rows("boxes", boxes)])


def _loose_name(name: str) -> tuple[str, ...]:
    """Reduce a name to its words and numbers, without case, gaps and leading zeros."""
    return tuple(part.lstrip("0") for part in re.findall(r"\d+|[^\W\d_]+", name.casefold()))


def _class_name(row: Mapping[str, Any]) -> str:
    name = row.get("class")
    return "foreground" if name in (None, "") else unicodedata.normalize("NFC", str(name).strip())


def _canonical(row: Mapping[str, Any]) -> dict[str, Any]:
    """Give a row's columns their standard names. A column that has such a name outranks its synonyms."""
    named = {column_name(key): value for key, value in row.items()}
    return {_SYNONYMS[key]: value for key, value in named.items() if key in _SYNONYMS} | named


def _from_sheet(path: Path) -> ListedBoxes:
    def is_header(names: Collection[str]) -> bool:
        return {"case", *_CORNERS} <= {_SYNONYMS.get(name, name) for name in names}

    def is_box(row: Mapping[str, str]) -> bool:
        return all(re.match(r"-?\d", _canonical(row).get(name, "")) for name in _CORNERS)

    sheet = read_sheet(path, ListLayout("case, x0, y0, x1 and y1", is_header, is_box))
    rows = [(f"line {line}", _canonical(row)) for line, row in sheet.rows]
    return ListedBoxes(path, rows, sheet.comments, sheet.delimiter)


def _listed_rows(path: Path | str, listed: Any) -> list[tuple[str, dict[str, Any]]]:
    """Pair each box of a list with its place, for messages."""
    if not isinstance(listed, list | tuple) or not all(isinstance(row, Mapping) for row in listed):
        raise UncertaintyError(f"{path} must be a list of boxes, each an object with x0, y0, x1 and y1.")
    return [(f"box {number}", _canonical(row)) for number, row in enumerate(listed, 1)]


def _check_decimal_points(path: Path | str, rows: list[tuple[str, dict[str, Any]]], delimiter: str | None) -> None:
    """Refuse ``1.020`` in a list that may have decimal commas, since it then means 1020."""
    cells = [
        (place, name, row[name].strip())
        for place, row in rows
        for name in (*_CORNERS, "slice")
        if isinstance(row.get(name), str)
    ]
    has_commas = any("," in text for _, _, text in cells)
    has_points = any("." in text and not _GROUPED_OR_DECIMAL.fullmatch(text) for _, _, text in cells)
    if has_commas or (delimiter in (";", "\t") and not has_points):
        for place, name, text in cells:
            if _GROUPED_OR_DECIMAL.fullmatch(text):
                raise UncertaintyError(
                    f"{path}, {place}: {name} is {text!r}, which could have a decimal point or a thousands separator; "
                    "write a whole number of voxels, without separators."
                )


def _number(where: str, name: str, value: Any) -> float:
    """Parse a coordinate. A decimal comma is fine, but ``1,024`` could mean two things and is refused."""
    text = re.sub(r"^(-?\d+),(\d{1,2}|\d{4,})$", r"\1.\2", str(value).strip())
    try:
        if abs(number := float(text)) < 2**31:
            return number
    except ValueError:
        pass
    raise UncertaintyError(f"{where}: {name} is {value!r}, but must be a plain number of voxels.")


def _classes(path: Path | str, names: set[str]) -> dict[str, OutputClass]:
    """Give each class name its label: the number itself if all are numbers, and else its alphabetical place."""
    numbers = {name: int(match[1]) for name in names if (match := re.fullmatch(r"(\d+)([.,]0+)?", name))}
    if len(numbers) < len(names):
        ordered = sorted(names, key=str.casefold)
        if len({re.sub(r"\W", "", unicodedata.normalize("NFKC", name).casefold()) for name in names}) < len(names):
            raise UncertaintyError(f"{path} spells a class in two ways: {', '.join(ordered)}.")
        return {name: OutputClass(name, (label,)) for label, name in enumerate(ordered, 1)}
    if not all(0 < label < 2**16 for label in numbers.values()):
        raise UncertaintyError(f"{path}: a class that is a number must be from 1 to 65535, as 0 is the background.")
    return {name: OutputClass(f"class_{label}", (label,)) for name, label in numbers.items()}
