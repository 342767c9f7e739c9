"""Policies and recipes. They lie in the user's own folders, so each carries the record of its writing: a last key with
the hash of all before it."""

import hashlib
import itertools
import os
import re
from dataclasses import dataclass
from pathlib import Path

from monai_unc.errors import UncertaintyError
from monai_unc.files import read_json, write_text, writing
from monai_unc.records.results import SEAL
from monai_unc.runs.folder import RunFolder
from monai_unc.runs.layout import RUN_FILES


def _sealed(text: str) -> str:
    """``text`` is a JSON object on several lines."""
    body = text.rstrip().removesuffix("}").rstrip()
    return f'{body},\n  "{SEAL}": "{hashlib.sha256(body.encode()).hexdigest()}"\n}}\n'


def _is_as_written(path: Path) -> bool:
    text = path.read_bytes().decode(errors="replace")
    return not path.is_symlink() and text == _sealed(re.sub(rf',\n  "{SEAL}": "\w+"', "", text))


@dataclass(frozen=True)
class OutputFile:
    """
    Attributes:
        kind: ``policy`` or ``recipe``.
        own_key: a key that every file of this kind has.
    """

    path: Path
    kind: str
    own_key: str

    @classmethod
    def at(cls, path: Path, kind: str, own_key: str) -> "OutputFile":
        """A folder stands for the file of the usual name in it."""
        return cls(path / f"{kind}.json" if path.is_dir() else path, kind, own_key)

    def check(self, *, overwrite: bool, continuing: bool = False) -> None:
        """Refuse a path that cannot be written without harm.

        Args:
            continuing: the command goes on with the work that made the file, so it may replace it unless edited.
        """
        path, run, case = self.path, RunFolder(self.path.parent), RunFolder(self.path.resolve().parent.parent)
        name = path.resolve().parent.name
        in_case = case.holds_a_run() and case.written_names(name) and path.name == case.record_file(name).name
        if in_case or (path.name.lower() in RUN_FILES and run.holds_a_run()):
            raise UncertaintyError(f"{path} is a name that the run in that folder needs; choose another.")
        if not os.path.lexists(path):
            return
        try:
            content = read_json(path)
        except UncertaintyError:
            content = None
        if not isinstance(content, dict) or self.own_key not in content:
            raise UncertaintyError(f"{path} exists and is not a {self.kind} from monai-unc; choose another name.")
        if not overwrite and not (continuing and (SEAL not in content or _is_as_written(path))):
            raise UncertaintyError(f"{path} exists; pass --overwrite to replace it, or choose another name.")

    def write(self, text: str) -> list[str]:
        """An earlier file that may hold someone's changes is kept under another name. Returns a sentence if so."""
        path, notes = self.path, []
        with writing(path):
            if path.is_file() and not _is_as_written(path):
                names = (path.with_name(f"{path.stem}.kept{number}{path.suffix}") for number in itertools.count(1))
                kept = path.rename(next(each for each in names if not os.path.lexists(each)))
                notes.append(f"The earlier {path.name} may hold changes of yours, and is kept as {kept}.")
        write_text(path, _sealed(text))
        return notes
