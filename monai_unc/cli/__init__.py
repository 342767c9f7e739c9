"""The ``monai-unc`` command. It only parses arguments, and imports torch no sooner than a command needs it."""

from monai_unc.cli.commands import app
from monai_unc.cli.process import set_environment

set_environment()

__all__ = ["app"]
