"""The ``monai-unc`` command. It only parses arguments, and imports torch no sooner than a command needs it."""

from monai_unc.cli.commands import app

__all__ = ["app"]
