"""What SimpleITK does not tell of an NRRD or MetaImage header: its units, and where and how the voxels are stored."""

import os
import re
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

_LONGEST_LINE = 2**20
_MOST_FILES = 2**16
_NUMBERED_FILES = re.compile(r"([^%]*%\d{0,2}d[^%]*?)\s+(-?\d{1,9})\s+(-?\d{1,9})\s+(-?[1-9]\d{0,8})(\s+\d)?")


@dataclass(frozen=True)
class TextHeader:
    """
    Attributes:
        fields: by name, in lower case and without spaces.
        data_files: empty if the voxels follow the header.
        size: in bytes.
    """

    is_nrrd: bool
    fields: dict[str, str]
    data_files: list[Path]
    size: int

    @classmethod
    def read(cls, path: Path) -> "TextHeader":
        """NRRD's header ends with an empty line, MetaImage's with ``ElementDataFile``."""
        fields = {}
        with path.open("rb") as stream:
            is_nrrd = stream.read(4) == b"NRRD"
            stream.seek(0)
            separator, key = (": ", "datafile") if is_nrrd else ("=", "elementdatafile")
            lines = (os.fsdecode(line.strip()) for line in iter(lambda: stream.readline(_LONGEST_LINE), b""))
            for line in lines:
                if "\0" in line or (is_nrrd and not line):
                    break
                name, _, value = line.partition(separator)
                fields[name.lower().replace(" ", "")] = value.strip()
                if key in fields and (not is_nrrd or _is_list(fields[key])):
                    break
            stated = fields.get(key, "")
            names = list(islice(lines, _MOST_FILES)) if _is_list(stated) else _names(stated)
            files = [path.parent / name for name in names if name and "\0" not in name]
            return cls(is_nrrd, fields, files if is_nrrd else list(map(_or_gzipped, files)), stream.tell())

    @property
    def units(self) -> list[str]:
        """Of the spatial axes, or none."""
        if not self.is_nrrd:
            return self.fields.get("distanceunits", "").split()
        return re.findall(r'"([^"]*)"', self.fields.get("spaceunits") or self.fields.get("units", ""))

    def is_packed(self, file: Path) -> bool:
        if self.is_nrrd:
            return self.fields.get("encoding", "").lower() in ("gzip", "gz")
        return self.fields.get("compresseddata", "").startswith(("T", "t", "1")) or (
            file.suffix == ".gz" and file in self.data_files
        )

    @property
    def is_text(self) -> bool:
        """The voxels are written as numerals."""
        encoding = self.fields.get("encoding" if self.is_nrrd else "binarydata", "")
        return encoding.lower() in ("ascii", "text", "txt", "false")


def _is_list(stated: str) -> bool:
    return stated.split()[:1] == ["LIST"]


def _names(stated: str) -> list[str]:
    if match := _NUMBERED_FILES.fullmatch(stated):
        first, last, step = map(int, match.group(2, 3, 4))
        return [match[1] % number for number in range(first, last + (1 if step > 0 else -1), step)[:_MOST_FILES]]
    return [] if stated.upper() == "LOCAL" else [stated]


def _or_gzipped(file: Path) -> Path:
    """MetaImage's reader also finds a data file that was gzipped later."""
    packed = Path(f"{file}.gz")
    return packed if packed.is_file() and not file.is_file() else file
