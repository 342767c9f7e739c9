"""The names that annotation tools give to a label image's values, in its header or in a file beside it."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from xml.etree import ElementTree

from monai_unc.errors import UncertaintyError
from monai_unc.files import read_text
from monai_unc.io import formats, picture
from monai_unc.io.binary import first_bytes

Colour = tuple[int, ...]

#: labelme and Pascal VOC give this index to the pixels that count for nothing.
VOID = 255

_MITK_GROUPS = "org.mitk.multilabel.segmentation.labelgroups"
_ITK_SNAP_TITLE = b"itk-snap label description file"
_ITK_SNAP_LINE = re.compile(r'^\s*(\d+)(?:[ \t]+[\d.]+){6}[ \t]+"(.*)"', re.MULTILINE)
_CVAT_LINE = re.compile(r"^([^#:\n][^:\n]*):\s*(\d+),\s*(\d+),\s*(\d+)", re.MULTILINE)


@dataclass(frozen=True)
class Segment:
    """The voxels of one layer that have one value. Some tools also tell a picture's segments by their ``colour``."""

    name: str
    value: int
    layer: int = 0
    colour: Colour | None = None


def header_segments(fields: Mapping[str, str]) -> list[Segment]:
    """List the segments in the header fields of an NRRD file from 3D Slicer or MITK."""
    if _MITK_GROUPS in fields:
        groups = enumerate(json.loads(fields[_MITK_GROUPS]) or ())
        return [
            Segment(label["name"], int(label["value"]), layer)
            for layer, group in groups
            for label in group.get("labels") or ()
        ]
    segments = []
    for key, text in fields.items():
        if slicer := re.fullmatch(r"(Segment(\d+))_Name", key):
            # Before version 4.11, Slicer gave each segment a layer of its own, and stated neither field.
            value = fields.get(f"{slicer[1]}_LabelValue", 1)
            layer = fields.get(f"{slicer[1]}_Layer", slicer[2])
            segments.append(Segment(text, int(value), int(layer)))
        elif older_mitk := re.fullmatch(r"org\.mitk\.label_(\d+)_\d+", key):
            properties = {entry.get("key"): entry[0].get("value", "") for entry in ElementTree.fromstring(text)}
            segments.append(Segment(properties["name"], int(properties["value"]), int(older_mitk[1])))
    return segments


class FolderLegends:
    """The files in one folder that name label values: ITK-SNAP's label descriptions, and CVAT's and labelme's lists."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def for_image(self, image: Path, case: str) -> list[Segment]:
        """Return the segments that these files name for a label image, if any."""
        if formats.READERS.get(formats.ending(image) or "") is picture and self._picture_legend:
            return self._picture_legend
        name_pattern = re.compile(rf"({re.escape(formats.stem(image))}|{re.escape(case)})([\W_]+\D*)?")
        named_alike = {
            path: legend for path, legend in self._itk_snap_legends.items() if name_pattern.fullmatch(path.stem)
        }
        legends = list((named_alike or self._itk_snap_legends).items())
        for path, legend in legends[1:]:
            if legend != legends[0][1]:
                raise UncertaintyError(
                    f"Both {legends[0][0]} and {path} could name the labels of {image.name}; keep only one."
                )
        return legends[0][1] if legends else []

    @cached_property
    def _itk_snap_legends(self) -> dict[Path, list[Segment]]:
        """The segments in each of the folder's ITK-SNAP label description files."""
        texts = (path for path in sorted(self._folder.iterdir()) if path.suffix.lower() in (".txt", ".label"))
        return {
            path: [Segment(name, int(value)) for value, name in _ITK_SNAP_LINE.findall(read_text(path))]
            for path in texts
            if path.is_file() and _ITK_SNAP_TITLE in first_bytes(path).lower()
        }

    @cached_property
    def _picture_legend(self) -> list[Segment]:
        """The segments in CVAT's ``labelmap.txt``, or else in labelme's list of names."""
        if (path := self._folder / "labelmap.txt").is_file():
            colours = {name.strip(): tuple(map(int, colour)) for name, *colour in _CVAT_LINE.findall(read_text(path))}
            order = ["background", *(name for name in colours if name != "background")]
            return [Segment(name, order.index(name), colour=colour) for name, colour in colours.items()]
        for path in (self._folder / "class_names.txt", self._folder / "label_names.txt"):
            if path.is_file():
                names = [name for line in read_text(path).splitlines() if (name := line.strip())]
                names = [name for name in names if name != "__ignore__"]
                first = 0 if any("background" in name.lower() for name in names) else 1
                return [*(Segment(name, value) for value, name in enumerate(names, first)), Segment("__ignore__", VOID)]
        return []
