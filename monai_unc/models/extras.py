"""Optional dependencies."""

import importlib.util

from monai_unc.errors import UncertaintyError


def require(module: str, extra: str) -> None:
    if importlib.util.find_spec(module) is None:
        raise UncertaintyError(
            f'This model needs {module}; install it with pip install ".[{extra}]" in the monai-unc source folder.'
        )
