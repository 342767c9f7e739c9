"""Optional dependencies."""

import importlib.util
import shlex
import sys

from monai_unc.errors import UncertaintyError


def require(module: str, extra: str, subject: str = "This model") -> None:
    if importlib.util.find_spec(module) is None:
        command = shlex.join([sys.executable, "-m", "pip", "install", f"monai-unc[{extra}]"])
        raise UncertaintyError(f"{subject} needs {module}; install it with: {command}")
