"""Fetching what ``data_manifests/`` lists into a cache."""

import hashlib
import os
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Literal

from filelock import FileLock
from pydantic import BaseModel

from monai_unc.downloads import zenodo
from monai_unc.downloads.transfer import NETWORK_ERRORS, fetch
from monai_unc.errors import UncertaintyError, first_line
from monai_unc.files.archive import BadArchive, unpack
from monai_unc.files.write import partial_path, writing
from monai_unc.resources import MANIFESTS
from monai_unc.runs.records import Record


class Checksum(BaseModel):
    algorithm: Literal["md5", "sha256"]
    value: str

    def matches(self, path: Path) -> bool:
        """MONAI's ``check_hash`` would log to standard output."""
        with path.open("rb") as stream:
            digest = hashlib.file_digest(stream, lambda: hashlib.new(self.algorithm, usedforsecurity=False))
        return digest.hexdigest() == self.value


class Source(BaseModel):
    """``checksum`` is None where none is published, or where Zenodo is asked for it."""

    url: str
    name: str
    checksum: Checksum | None


class Manifest(Record):
    title: str
    licence: str
    credit: str
    labels: dict[str, str]
    files: list[Source]


def manifest_names() -> list[str]:
    return sorted(path.stem for path in MANIFESTS.glob("*.json"))


def manifest(name: str) -> Manifest:
    if name not in manifest_names():
        raise UncertaintyError(f"There is no download named {name!r}; the names are {', '.join(manifest_names())}.")
    return Manifest.load(MANIFESTS / f"{name}.json")


def cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "monai_unc"
    return Path(os.environ.get("MONAI_UNC_CACHE") or default)


@contextmanager
def locked(target: Path) -> Iterator[None]:
    """One process at a time fills a folder of the cache."""
    with writing(target):
        target.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(target.with_name(f".{target.name}.lock")):
            yield


@contextmanager
def whole_folder(target: Path) -> Iterator[Path]:
    """An empty hidden folder that becomes ``target`` once it is filled."""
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
    """The folder with the entry's files, unpacked. It appears whole or not at all, and is fetched once."""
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


def _receive(source: Source, path: Path) -> None:
    """MONAI's ``download_url`` has no time-out, and neither it nor pooch resumes."""
    mirror = os.environ.get("MONAI_UNC_MIRROR")
    url = f"{mirror.rstrip('/')}/{source.name}" if mirror else source.url
    try:
        checksum = source.checksum or (None if mirror else _zenodos_checksum(source))
        if checksum and path.is_file() and checksum.matches(path):
            return
        fetch(url, path)
    except UncertaintyError:
        raise
    except (*NETWORK_ERRORS, ValueError) as error:
        raise UncertaintyError(
            f"Cannot download {url} ({first_line(error)}); run the command again to resume, or copy the file to this "
            f"machine as FOLDER/{source.name} and set MONAI_UNC_MIRROR=file:///FOLDER."
        ) from None
    if checksum is None:
        reason = (
            "Zenodo is not asked for the checksum of a mirror's"
            if zenodo.record_url(source.url)
            else "No checksum is published for"
        )
        print(f"{reason} {source.name}, so it is not verified.", file=sys.stderr)
    elif checksum.matches(path):
        print(f"{source.name} has the published {checksum.algorithm} checksum.", file=sys.stderr)
    else:
        path.unlink()
        raise UncertaintyError(f"{url} does not have the published {checksum.algorithm} checksum; try again.")


def _zenodos_checksum(source: Source) -> Checksum | None:
    record = zenodo.record_url(source.url)
    return Checksum(algorithm="md5", value=zenodo.listed_md5(record, source.name)) if record else None


def _install(path: Path, folder: Path) -> None:
    if path.suffix not in (".zip", ".tar"):
        path.rename(folder / path.name)
        return
    try:
        unpack(path, folder)
    except BadArchive:
        path.unlink()
        raise
