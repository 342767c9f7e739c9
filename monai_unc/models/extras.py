"""Optional dependencies."""

import importlib.util
import shlex
import sys

from monai_unc.errors import UncertaintyError


def require(module: str, extra: str) -> None:
    if importlib.util.find_spec(module) is None:
        command = shlex.join([sys.executable, "-m", "pip", "install", f"monai-unc[{extra}]"])
        raise UncertaintyError(f"This model needs {module}; install it with: {command}")
