"""Writing policies and recipes without overwriting someone's edits.

These files lie in the user's own folders, which have no ledger. So each is sealed: its last key holds the hash of all
the text before it.
"""

import hashlib
import itertools
import os
import re
from dataclasses import dataclass
from pathlib import Path

from monai_unc.errors import UncertaintyError
from monai_unc.files import read_json, write_text, writing
from monai_unc.records.names import RUN_FILES
from monai_unc.records.results import SEAL
from monai_unc.runs.folder import RunFolder


def _sealed(text: str) -> str:
    """Add the seal as the last key of ``text``, which is a JSON object on several lines."""
    body = text.rstrip().removesuffix("}").rstrip()
    return f'{body},\n  "{SEAL}": "{hashlib.sha256(body.encode()).hexdigest()}"\n}}\n'


def _is_as_written(path: Path) -> bool:
    """Tell whether the file has a seal that still fits its text."""
    text = path.read_bytes().decode(errors="replace")
    return not path.is_symlink() and text == _sealed(re.sub(rf',\n  "{SEAL}": "\w+"', "", text))


def _is_needed_by_a_run(path: Path) -> bool:
    """Tell whether the path is that of a case's record, or of one of a run's own files."""
    folder = path.resolve().parent
    run, case = RunFolder(folder.parent), folder.name
    if run.holds_a_run() and run.written_names(case) and path.name == run.record_file(case).name:
        return True
    return path.name.lower() in RUN_FILES and RunFolder(path.parent).holds_a_run()


@dataclass(frozen=True)
class OutputFile:
    """The policy or recipe file that a command is about to write.

    Attributes:
        kind: ``policy`` or ``recipe``.
        required_key: a key that every file of this kind has.
    """

    path: Path
    kind: str
    required_key: str

    @classmethod
    def at(cls, path: Path, kind: str, required_key: str) -> "OutputFile":
        """Return the output file at ``path``. A folder stands for ``<kind>.json`` in it."""
        return cls(path / f"{kind}.json" if path.is_dir() else path, kind, required_key)

    def check(self, *, overwrite: bool, continuing: bool = False) -> None:
        """Refuse a path that cannot be written without harm.

        Args:
            continuing: the command goes on with the work that made the file, so it may replace it unless edited.
        """
        path = self.path
        if _is_needed_by_a_run(path):
            raise UncertaintyError(f"{path} is a name that the run in that folder needs; choose another.")
        if not os.path.lexists(path):
            return
        try:
            content = read_json(path)
        except UncertaintyError:
            content = None
        if not isinstance(content, dict) or self.required_key not in content:
            raise UncertaintyError(f"{path} exists and is not a {self.kind} from monai-unc; choose another name.")
        if not overwrite and not (continuing and (SEAL not in content or _is_as_written(path))):
            raise UncertaintyError(f"{path} exists; pass --overwrite to replace it, or choose another name.")

    def write(self, text: str) -> list[str]:
        """Seal and write the JSON text, and return the sentences that the user should read.

        An earlier file that may hold someone's changes is kept under another name, and a sentence says so.
        """
        path, notes = self.path, []
        with writing(path):
            if path.is_file() and not _is_as_written(path):
                names = (path.with_name(f"{path.stem}.kept{number}{path.suffix}") for number in itertools.count(1))
                kept = path.rename(next(name for name in names if not os.path.lexists(name)))
                notes.append(f"The earlier {path.name} may hold changes of yours, and is kept as {kept}.")
        write_text(path, _sealed(text))
        return notes
