"""Reading text and JSON files, with a sentence where that fails."""

import json
from pathlib import Path
from typing import Any

from monai_unc.errors import UncertaintyError


def read_text(path: Path) -> str:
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
