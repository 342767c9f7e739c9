"""Downloading the weights and data sets that ``data_manifests/`` lists into a cache.

A transfer resumes after a dropped connection, and is verified against the manifest's checksum or else Zenodo's.
"""

import hashlib
import json
import math
import os
import re
import shutil
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from email.utils import mktime_tz, parsedate_tz
from http import HTTPStatus
from http.client import HTTPException
from importlib.metadata import version
from pathlib import Path
from typing import Any, Literal, TypeVar
from urllib.error import HTTPError, URLError
from urllib.request import Request, urlopen

from filelock import FileLock
from pydantic import BaseModel
from rich.console import Console
from rich.filesize import decimal
from rich.progress import DownloadColumn, Progress, TransferSpeedColumn

from monai_unc.errors import UncertaintyError, first_line
from monai_unc.files import MANIFESTS, BadArchive, partial_path, unpack, writing
from monai_unc.records.results import Record

#: Zenodo's address. Its API is asked for the checksums of the files that it hosts.
SITE = "https://zenodo.org"
#: Seconds before each further try. The count starts again whenever a try got further than any before it.
WAITS = (1, 2, 4, 8, 16)
#: The longest ``Retry-After`` that is waited out, in seconds.
_LONGEST_WAIT = 600
_NETWORK_ERRORS = (OSError, HTTPException)
_SECONDS_BETWEEN_LINES = 30

T = TypeVar("T")


def _request(url: str, headers: Mapping[str, str] | None = None) -> Any:
    """Open a URL under this package's own User-Agent, as Zenodo has refused those that libraries send by default."""
    return urlopen(
        Request(url, headers={"User-Agent": f"monai-unc/{version('monai-unc')}", **(headers or {})}), timeout=60
    )


def _with_retries(attempt: Callable[[], T], reached: Callable[[], int] = lambda: 0) -> T:
    """Call ``attempt``, and again after each transient network error until `WAITS` is used up.

    ``reached`` tells how far the work has got, such as the bytes received.
    """
    failures = 0
    furthest = reached()
    while True:
        try:
            return attempt()
        except _NETWORK_ERRORS as error:
            if reached() > furthest:
                failures = 0
                furthest = reached()
            if failures == len(WAITS) or not _is_transient(error):
                raise
            wait = max(WAITS[failures], _asked_wait(error))
            if wait > _LONGEST_WAIT:
                raise UncertaintyError(
                    f"The server is busy ({first_line(error)}) and asks to wait for {math.ceil(wait / 60)} minutes; "
                    "run the command again then, and the download will go on."
                ) from None
            print(f"The transfer failed ({first_line(error)}); trying again in {wait} s.", file=sys.stderr)
            time.sleep(wait)
            failures += 1


def _asked_wait(error: Exception) -> int:
    """Read the seconds that a server asks for. ``Retry-After`` holds either their number or a date."""
    asked = error.headers.get("Retry-After", "").strip() if isinstance(error, HTTPError) else ""
    if asked.isdecimal():
        return int(asked)
    date = parsedate_tz(asked)
    return math.ceil(mktime_tz(date) - time.time()) if date else 0


def _is_transient(error: Exception) -> bool:
    """Whether a network error may pass by itself, so that another try is worthwhile."""
    if isinstance(error, HTTPError):
        return error.code >= 500 or error.code in (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS)
    reason = error.reason if isinstance(error, URLError) else error
    return not isinstance(reason, str | FileNotFoundError | PermissionError | IsADirectoryError)


def _size(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0


def _fetch_rest(url: str, path: Path) -> None:
    """Try once to download the bytes that ``path`` still lacks after an earlier try or command.

    A ``.stamp`` file beside it keeps the ETag or date for ``If-Range``, so that a server whose file has changed since
    sends the new one whole.
    """
    stamp = path.with_name(f"{path.name}.stamp")
    start = _size(path)
    headers = {"Range": f"bytes={start}-"} if start else {}
    if start and _size(stamp):
        headers["If-Range"] = stamp.read_text()
    try:
        response = _request(url, headers)
    except HTTPError as error:
        if error.code != HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE or not start:
            raise
        if error.headers.get("Content-Range") != f"bytes */{start}":  # else all of it is here already
            path.unlink()
            _fetch_rest(url, path)
        return
    with response:
        start, size = _extent(response, start)
        with writing(path):
            stream = path.open("r+b" if start else "wb", buffering=0)
            stream.seek(start)
            tag = response.headers.get("ETag", "")
            stamp.write_text(tag if tag.startswith('"') else response.headers.get("Last-Modified", ""))
        with stream, _progress(path.name, start, size) as show:
            while block := response.read1(2**20):
                with writing(path):
                    while block:
                        block = block[stream.write(block) :]
                show(stream.tell())
            if size is not None and stream.tell() < size:
                raise ConnectionError(f"the connection closed after {decimal(stream.tell())} of {decimal(size)}")


def _extent(response: Any, asked_from: int) -> tuple[int, int | None]:
    """Return the offset at which a response starts, and the file's size if known. A server may ignore ``Range``."""
    if response.status != HTTPStatus.PARTIAL_CONTENT:
        length = response.headers.get("Content-Length", "")
        return 0, int(length) if length.isdigit() else None
    sent = re.fullmatch(r"bytes (\d+)-\d+/(\d+|\*)", response.headers.get("Content-Range", ""))
    if not sent or int(sent[1]) > asked_from:
        raise HTTPException("the server sent another part of the file than was asked for")
    return int(sent[1]), None if sent[2] == "*" else int(sent[2])


@contextmanager
def _progress(name: str, start: int, size: int | None) -> Iterator[Callable[[int], None]]:
    """Yield a function that shows how many bytes have arrived.

    A terminal gets a bar. Elsewhere, as in a job's log, there is a line for each tenth and at least every half minute.
    """
    resumed = f", of which {decimal(start)} are here already" if start else ""
    print(f"Downloading {name}: {decimal(size) if size else 'size unknown'}{resumed}.", file=sys.stderr)
    console = Console(stderr=True)
    if console.is_interactive:
        with Progress(*Progress.get_default_columns(), DownloadColumn(), TransferSpeedColumn(), console=console) as bar:
            task = bar.add_task(name, total=size, completed=start)
            yield lambda done: bar.update(task, completed=done)
        return
    last_tenth, last_time = 0, time.monotonic()

    def show(done: int) -> None:
        nonlocal last_tenth, last_time
        tenth = 10 * done // size if size else 0
        if tenth > last_tenth or time.monotonic() - last_time > _SECONDS_BETWEEN_LINES:
            last_tenth, last_time = tenth, time.monotonic()
            share = f" of {decimal(size)} ({100 * done // size}%)" if size else ""
            print(f"{name}: {decimal(done)}{share}", file=sys.stderr)

    yield show


def _zenodo_record_url(file_url: str) -> str | None:
    """Return the API address of the Zenodo record that holds a file, or None for a file that is not Zenodo's."""
    match = re.match(rf"{re.escape(SITE)}/records?/(\d+)/files/", file_url)
    return f"{SITE}/api/records/{match[1]}" if match else None


def _zenodo_md5(record: str, file_name: str) -> str:
    """Ask Zenodo for the MD5 of a file in a record.

    The API has had two forms: ``key`` with ``md5:VALUE``, and ``filename`` with the bare value.
    """

    def read() -> bytes:
        with _request(record, {"Accept": "application/json"}) as response:
            return response.read()

    try:
        files = json.loads(_with_retries(read))["files"]
        checksums = {file.get("key") or file["filename"]: file["checksum"] for file in files}
        md5 = checksums[file_name].removeprefix("md5:")
    except (ValueError, KeyError, TypeError, AttributeError):
        md5 = ""
    if not re.fullmatch(r"[0-9a-f]{32}", md5):
        raise HTTPException(f"{record} lists no MD5 for it")
    return md5


class Checksum(BaseModel):
    algorithm: Literal["md5", "sha256"]
    value: str

    def matches(self, path: Path) -> bool:
        """Whether a file has this checksum. MONAI's ``check_hash`` would log to standard output."""
        with path.open("rb") as stream:
            digest = hashlib.file_digest(stream, lambda: hashlib.new(self.algorithm, usedforsecurity=False))
        return digest.hexdigest() == self.value


class RemoteFile(BaseModel):
    """One file of a download. ``checksum`` is None where none is published, or where Zenodo is asked for it."""

    url: str
    name: str
    checksum: Checksum | None


class Manifest(Record):
    """An entry of ``data_manifests/``: a download's files, with their credit and licence."""

    title: str
    licence: str
    credit: str
    labels: dict[str, str]
    files: list[RemoteFile]


def manifest_names() -> list[str]:
    return sorted(path.stem for path in MANIFESTS.glob("*.json"))


def manifest(name: str) -> Manifest:
    if name not in manifest_names():
        raise UncertaintyError(f"There is no download named {name!r}; the names are {', '.join(manifest_names())}.")
    return Manifest.load(MANIFESTS / f"{name}.json")


def cache_folder() -> Path:
    """Return ``$MONAI_UNC_CACHE``, or else ``monai_unc`` in the user's cache folder."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "monai_unc"
    return Path(os.environ.get("MONAI_UNC_CACHE") or default)


@contextmanager
def locked(target: Path) -> Iterator[None]:
    """Hold a lock on a folder of the cache, so that one process at a time fills it."""
    with writing(target):
        target.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(target.with_name(f".{target.name}.lock")):
            yield


@contextmanager
def whole_folder(target: Path) -> Iterator[Path]:
    """Yield an empty hidden folder that replaces ``target`` if the block succeeds, and is removed if not."""
    staging = partial_path(target)
    shutil.rmtree(staging, ignore_errors=True)
    try:
        staging.mkdir()
        yield staging
        shutil.rmtree(target, ignore_errors=True)
        staging.rename(target)
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def download(name: str) -> Path:
    """Return the cache folder with a manifest's files, downloading and unpacking them the first time.

    The folder appears whole or not at all.
    """
    entry = manifest(name)
    print(f"{entry.title}. Credit: {entry.credit}. Licence: {entry.licence}.", file=sys.stderr)
    target = cache_folder() / name
    if target.is_dir():
        return target
    with locked(target):
        if target.is_dir():  # another process was faster
            return target
        received = target.with_name(f".{name}.received")  # outlives a failure, so that the next command resumes
        received.mkdir(exist_ok=True)
        for source in entry.files:
            _receive(source, received / source.name)
        with whole_folder(target) as folder:
            for source in entry.files:
                _install(received / source.name, folder)
        shutil.rmtree(received)
    return target


def _receive(source: RemoteFile, path: Path) -> None:
    """Download one file, from ``$MONAI_UNC_MIRROR`` if that is set, and verify its checksum if it has one.

    MONAI's ``download_url`` has no time-out, and neither it nor pooch resumes.
    """
    mirror = os.environ.get("MONAI_UNC_MIRROR")
    url = f"{mirror.rstrip('/')}/{source.name}" if mirror else source.url
    checksum, record = source.checksum, _zenodo_record_url(source.url)
    try:
        if checksum is None and record and not mirror:
            checksum = Checksum(algorithm="md5", value=_zenodo_md5(record, source.name))
        if checksum and path.is_file() and checksum.matches(path):
            return
        _with_retries(lambda: _fetch_rest(url, path), lambda: _size(path))
    except UncertaintyError:
        raise
    except (*_NETWORK_ERRORS, ValueError) as error:
        raise UncertaintyError(
            f"Cannot download {url} ({first_line(error)}); run the command again to resume, or copy the file to this "
            f"machine as FOLDER/{source.name} and set MONAI_UNC_MIRROR=file:///FOLDER."
        ) from None
    if checksum is None:
        reason = "Zenodo is not asked for the checksum of a mirror's" if record else "No checksum is published for"
        print(f"{reason} {source.name}, so it is not verified.", file=sys.stderr)
    elif checksum.matches(path):
        print(f"{source.name} has the published {checksum.algorithm} checksum.", file=sys.stderr)
    else:
        path.unlink()
        raise UncertaintyError(f"{url} does not have the published {checksum.algorithm} checksum; try again.")


def _install(path: Path, folder: Path) -> None:
    """Unpack an archive into the folder, or move any other file there. A bad archive is deleted."""
    if path.suffix not in (".zip", ".tar"):
        path.rename(folder / path.name)
        return
    try:
        unpack(path, folder)
    except BadArchive:
        path.unlink()
        raise
