"""Keeping folders out of a page that gets mailed. Their names often hold a patient's or a user's."""

import re
from collections.abc import Iterable
from pathlib import Path, PurePath

#: The folders of a path that begins at a root, a home, a drive or a server. A folder's name may hold spaces.
_FOLDERS = re.compile(
    r"""(?:(?<![\w.)\]])~?/(?=\S)|\b[A-Za-z]:[\\/]|\\\\)(?:[^\s\\/]+(?:(?<![:;.'")]) [^\s\\/]+)*[\\/])+(?=\S)"""
)


def without_folders(text: str, files: Iterable[str | Path] = ()) -> str:
    """Each path becomes its file's name. The folders of ``files`` are found whatever their names hold."""
    folders = {str(folder) for file in files for folder in PurePath(file).parents if folder.name}
    for folder in sorted(folders, key=len, reverse=True):
        text = re.sub(rf"(?<![\w/\\]){re.escape(folder)}(?:[\\/](?:[^\s\\/]+[\\/])*|(?P<alone>(?![\w-])))", _rest, text)
    return _FOLDERS.sub("", text)


def _rest(match: re.Match[str]) -> str:
    return "" if match["alone"] is None else "its folder"
