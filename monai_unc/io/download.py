"""Fetching what ``data_manifests/`` lists into a cache."""

import os
import shutil
import sys
from http.client import HTTPException
from pathlib import Path
from tarfile import TarError
from typing import Literal
from urllib.request import urlopen
from zipfile import BadZipFile

from filelock import FileLock
from monai.apps import check_hash, extractall
from pydantic import BaseModel
from rich.console import Console
from rich.progress import DownloadColumn, Progress

from monai_unc.errors import UncertaintyError, first_line
from monai_unc.io.records import Record
from monai_unc.io.write import partial_path, writing
from monai_unc.resources import MANIFESTS


class Checksum(BaseModel):
    algorithm: Literal["md5", "sha256"]
    value: str


class Source(BaseModel):
    """``checksum`` is None where none is published."""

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


def download(name: str) -> Path:
    """The folder with the entry's files, unpacked. It appears whole or not at all, and is fetched once."""
    entry = manifest(name)
    print(f"{entry.title}. Credit: {entry.credit}. Licence: {entry.licence}.", file=sys.stderr)
    target = cache_folder() / name
    if target.is_dir():
        return target
    staging = partial_path(target)
    with writing(target):
        target.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(target.with_name(f".{name}.lock")):
            if target.is_dir():  # another process was faster
                return target
            shutil.rmtree(staging, ignore_errors=True)
            try:
                (staging / name).mkdir(parents=True)
                for source in entry.files:
                    _fetch(source, staging / source.name)
                    _unpack(staging / source.name, staging / name)
                (staging / name).rename(target)
            finally:
                shutil.rmtree(staging, ignore_errors=True)
    return target


def _fetch(source: Source, path: Path) -> None:
    """MONAI's ``download_url`` has no time-out, and puts tens of GB into the system's temporary folder."""
    mirror = os.environ.get("MONAI_UNC_MIRROR")
    url = f"{mirror.rstrip('/')}/{source.name}" if mirror else source.url
    bar = Progress(*Progress.get_default_columns(), DownloadColumn(), console=Console(stderr=True))
    try:
        with urlopen(url, timeout=60) as response, path.open("wb") as stream, bar:
            size = int(response.headers.get("Content-Length", 0)) or None
            task = bar.add_task(source.name, total=size)
            while block := response.read(2**20):
                bar.advance(task, stream.write(block))
    except (OSError, HTTPException, ValueError) as error:
        raise UncertaintyError(
            f"Cannot download {url} ({first_line(error)}); try again, or copy the file to this machine as "
            f"FOLDER/{source.name} and set MONAI_UNC_MIRROR=file:///FOLDER."
        ) from None
    if size not in (None, path.stat().st_size):
        raise UncertaintyError(f"The download of {url} broke off; run the command again.")
    if source.checksum is None:
        print(f"No checksum is published for {source.name}, so it is not verified.", file=sys.stderr)
    elif not check_hash(path, source.checksum.value, source.checksum.algorithm):
        raise UncertaintyError(f"{url} does not have the published {source.checksum.algorithm} checksum; try again.")


def _unpack(path: Path, folder: Path) -> None:
    if path.suffix not in (".zip", ".tar"):
        path.rename(folder / path.name)
        return
    unpacked = path.with_suffix(".unpacked")
    try:
        extractall(path, unpacked, has_base=False)  # refuses links, and paths that lead outside
    except (ValueError, TarError, BadZipFile) as error:
        raise UncertaintyError(f"{path.name} cannot be unpacked: {first_line(error)}.") from None
    for each in unpacked.iterdir():
        each.replace(folder / each.name)
    path.unlink()
