"""Unpacking a zip or tar file from anywhere, so that nothing lands outside its folder."""

import shutil
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from monai_unc.errors import UncertaintyError, first_line

# zipfile raises RuntimeError for a password, and NotImplementedError for a compression that it lacks.
_DAMAGE = (ValueError, EOFError, RuntimeError, tarfile.TarError, zipfile.BadZipFile, zlib.error)


class BadArchive(UncertaintyError):
    """The fault lies in the file, so there is no point in keeping it."""


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except UncertaintyError:
        raise
    except _DAMAGE as error:
        raise BadArchive(f"{path.name} cannot be unpacked ({first_line(error)}); get a new copy.") from None


def zip_members(path: Path) -> list[zipfile.ZipInfo]:
    """The files, named with forward slashes, which some Windows tools do not use."""
    with _reading(path), zipfile.ZipFile(path) as archive:
        members = archive.infolist()
    for member in members:
        member.filename = member.filename.replace("\\", "/")
    return [member for member in members if not member.is_dir()]


def unpack(path: Path, folder: Path) -> None:
    """Links, and paths that lead outside, are refused. MONAI's ``extractall`` would log to standard output."""
    from monai.apps.utils import safe_extract_member  # importing MONAI takes seconds, so only when it is needed

    folder.mkdir(parents=True, exist_ok=True)
    with _reading(path):
        if path.suffix.lower() == ".zip":
            members = zip_members(path)
            _check_room(path, folder, sum(member.file_size for member in members))
            with zipfile.ZipFile(path) as zipped:
                for member in members:
                    safe_extract_member(member, folder)
                    zipped.extract(member, folder)
            return
        with tarfile.open(path) as tar:
            _check_room(path, folder, sum(entry.size for entry in tar))
            for entry in tar:
                target = Path(safe_extract_member(entry, folder))
                if entry.isfile() and (content := tar.extractfile(entry)):
                    target.parent.mkdir(parents=True, exist_ok=True)
                    with target.open("wb") as stream:
                        shutil.copyfileobj(content, stream)


def _check_room(path: Path, folder: Path, size: int) -> None:
    if size > shutil.disk_usage(folder).free:
        raise UncertaintyError(
            f"{path.name} needs {size / 1e9:.1f} GB unpacked, more than is free; set MONAI_UNC_CACHE to a larger disk."
        )
