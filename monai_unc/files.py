"""Writing a file whole or not at all, reading text, hashing and unpacking, and finding what is installed.

The installed things are our bundles, manifests and demo scans, the font, and the optional libraries.
"""

import hashlib
import importlib.util
import json
import os
import shlex
import shutil
import sys
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cache, lru_cache, wraps
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO, TypeVar

from monai_unc.errors import UncertaintyError, first_line

if TYPE_CHECKING:
    from PIL.ImageFont import FreeTypeFont

_T = TypeVar("_T")
_PACKAGE = Path(__file__).resolve().parent
# A wheel holds these folders inside the package; a checkout holds them beside it.
_ROOT = _PACKAGE if (_PACKAGE / "bundles").is_dir() else _PACKAGE.parent

BUNDLES = _ROOT / "bundles"
MANIFESTS = _ROOT / "data_manifests"
DEMO_SCANS = _PACKAGE / "demo_scans"

# zipfile raises RuntimeError for a password, and NotImplementedError for a compression that it lacks.
_ARCHIVE_ERRORS = (ValueError, EOFError, RuntimeError, tarfile.TarError, zipfile.BadZipFile, zlib.error)


class WriteError(UncertaintyError):
    """A file cannot be written. No later case would fare better, so this ends the run."""


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn an ``OSError`` inside into a `WriteError` that names ``path``."""
    try:
        yield
    except OSError as error:
        raise WriteError(f"Cannot write to {path}: {error.strerror or error}.") from None


def partial_path(path: Path) -> Path:
    """Return the hidden name that a file or folder has until it is whole."""
    return path.with_name(f".{path.name}.partial")


@contextmanager
def whole_file(path: Path) -> Iterator[BinaryIO]:
    """Open a file for atomic writing: it has a hidden name, and is renamed once its bytes are on the disk."""
    partial = partial_path(path)
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with partial.open("wb") as stream:
                yield stream
                stream.flush()
                os.fsync(stream.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    """Write text atomically, as `whole_file` does."""
    with whole_file(path) as stream:
        stream.write(text.encode())


def copy_file(source: Path, path: Path) -> None:
    """Copy a file's bytes atomically, as `whole_file` writes them."""
    with whole_file(path) as copy, source.open("rb") as original:
        shutil.copyfileobj(original, copy)


def read_text(path: Path) -> str:
    """Read UTF-8 text, with or without a byte order mark. An unreadable file is an `UncertaintyError`."""
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise UncertaintyError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeError:
        raise UncertaintyError(f"{path} is not UTF-8 text; save it as UTF-8.") from None


def read_json(path: Path) -> Any:
    try:
        return json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise UncertaintyError(f"{path} is not valid JSON: {error.msg} at line {error.lineno}.") from None


class BadArchive(UncertaintyError):
    """An archive cannot be unpacked. The fault lies in the file, so there is no point in keeping it."""


@contextmanager
def _reading_archive(path: Path) -> Iterator[None]:
    """Turn the errors that a damaged archive causes into `BadArchive`."""
    try:
        yield
    except UncertaintyError:
        raise
    except _ARCHIVE_ERRORS as error:
        raise BadArchive(f"{path.name} cannot be unpacked ({first_line(error)}); get a new copy.") from None


def zip_members(path: Path) -> list[zipfile.ZipInfo]:
    """List the files in a zip archive, named with forward slashes, which some Windows tools do not use."""
    with _reading_archive(path), zipfile.ZipFile(path) as archive:
        members = archive.infolist()
    for member in members:
        member.filename = member.filename.replace("\\", "/")
    return [member for member in members if not member.is_dir()]


def unpack(path: Path, folder: Path) -> None:
    """Unpack a zip or tar archive into a folder. Links, and paths that lead outside, are refused.

    MONAI's ``extractall`` is not used, because it would log to standard output.
    """
    from monai.apps.utils import safe_extract_member  # importing MONAI takes seconds, so only when it is needed

    folder.mkdir(parents=True, exist_ok=True)
    with _reading_archive(path):
        if path.suffix.lower() == ".zip":
            members = zip_members(path)
            _check_disk_space(path, folder, sum(member.file_size for member in members))
            with zipfile.ZipFile(path) as zipped:
                for member in members:
                    safe_extract_member(member, folder)
                    zipped.extract(member, folder)
            return
        with tarfile.open(path) as tar:
            _check_disk_space(path, folder, sum(entry.size for entry in tar))
            for entry in tar:
                target = Path(safe_extract_member(entry, folder))
                if entry.isfile() and (content := tar.extractfile(entry)):
                    target.parent.mkdir(parents=True, exist_ok=True)
                    with target.open("wb") as stream:
                        shutil.copyfileobj(content, stream)


def _check_disk_space(path: Path, folder: Path, size: int) -> None:
    if size > shutil.disk_usage(folder).free:
        raise UncertaintyError(
            f"{path.name} needs {size / 1e9:.1f} GB unpacked, more than is free; set MONAI_UNC_CACHE to a larger disk."
        )


def require(module: str, extra: str, subject: str = "This model") -> None:
    """Refuse to go on without an optional module, and give the command that installs its ``extra``."""
    if importlib.util.find_spec(module) is None:
        command = shlex.join([sys.executable, "-m", "pip", "install", f"monai-unc[{extra}]"])
        raise UncertaintyError(f"{subject} needs {module}; install it with: {command}")


def inference_config(folder: Path) -> Path | None:
    """Return the config that makes a folder a bundle, if it has one."""
    configs = (folder / "configs" / f"inference.{ending}" for ending in ("json", "yaml", "yml"))
    return next((path for path in configs if path.is_file()), None)


def printable(text: str | Path) -> str:
    """Return a path as text that any encoder takes, even if its bytes are not UTF-8."""
    return os.fsencode(text).decode(errors="backslashreplace")


def hash_json(value: Any) -> str:
    """Return the SHA-256 of a value's JSON, with sorted keys."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def hash_files(paths: Iterable[Path]) -> str | None:
    """Return the SHA-256 of the files' bytes one after another, or None if one cannot be read."""
    digest = hashlib.sha256()
    try:
        for path in paths:
            with path.open("rb") as stream:
                hashlib.file_digest(stream, lambda: digest)
    except (OSError, ValueError):
        return None
    return digest.hexdigest()


def cached_until_changed(read: Callable[[Path], _T]) -> Callable[[Path], _T]:
    """Cache what a function reads from a file or folder, which a watcher may ask for again and again."""
    cached = lru_cache(maxsize=2**16)(lambda path, *_stamp: read(path))

    @wraps(read)
    def read_if_changed(path: Path) -> _T:
        try:
            status = path.stat()
        except OSError:
            return read(path)
        return cached(path, status.st_size, status.st_ctime_ns)

    return read_if_changed


@cache
def font(size: int) -> "FreeTypeFont":
    """Return the font of the text in our pictures. It comes with matplotlib, so it is the same on every machine."""
    import matplotlib  # these are slow to import, and most commands do not need them
    from PIL import ImageFont

    return ImageFont.truetype(Path(matplotlib.get_data_path(), "fonts", "ttf", "DejaVuSans.ttf"), size)
